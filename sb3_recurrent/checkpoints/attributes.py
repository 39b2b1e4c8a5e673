"""The zip's `data` member: an entry for each attribute, as SB3 writes it, with any plain form beside the pickle."""

import base64
from contextlib import suppress
from typing import Any

from sb3_recurrent.checkpoints import pickling, plain

# `load` makes the first anew. The second is sb3-contrib's, which never reads it back, and may be bound to a GPU.
_NEVER_READ = ("lr_schedule", "_last_lstm_states")
# Without these, the next `learn` only starts new episodes and new statistics for the log.
_DISPENSABLE = ("ep_info_buffer", "ep_success_buffer", "_last_obs", "_last_original_obs", "_last_episode_starts")

_MISSING = ("needs code that is not there", "Install or define it")
_UNREADABLE = ("is damaged, or needs other versions of Python or its libraries", "Compare them with `print_system_info=True`")


def to_entries(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value if plain.is_json(value) else _entry(name, value) for name, value in attributes.items()}


def _entry(name: str, value: Any) -> dict[str, Any]:
    try:
        pickled = pickling.dumps(value)
    except Exception as error:
        raise TypeError(
            f"The model's `{name}` cannot be pickled ({error}), so nothing was saved. "
            f"Leave it out with `save(path, exclude=[{name!r}])`."
        ) from error
    entry = {":type:": type(value).__qualname__, ":serialized:": base64.b64encode(pickled).decode()}
    with suppress(plain.NotPlain):
        entry[":plain:"] = plain.encode(value)
    return entry


def from_entries(entries: dict[str, Any], replacements: dict[str, Any], allow_code: bool) -> dict[str, Any]:
    """The attributes. An entry that has a replacement is not looked at."""
    attributes, refused = {}, []
    for name, entry in entries.items():
        if name in _NEVER_READ:
            continue
        try:
            attributes[name] = replacements[name] if name in replacements else _value(entry, allow_code)
        except plain.NotPlain:
            if name not in _DISPENSABLE:
                refused.append(name)
        except Exception as error:
            is_missing = allow_code and isinstance(error, ImportError | AttributeError)
            problem, fix = _MISSING if is_missing else _UNREADABLE
            raise ValueError(
                f"The saved `{name}` {problem} ({type(error).__name__}: {error}). {fix}, or {how_to_supply([name])}"
            ) from error
    if refused:
        raise ValueError(
            f"Reading the saved {', '.join(f'`{name}`' for name in refused)} would run code from the file, which "
            f"`allow_code=False` forbids. Use a plain `load` if you trust the file, or {how_to_supply(refused)}"
        )
    return attributes


def _value(entry: Any, allow_code: bool) -> Any:
    if not (isinstance(entry, dict) and ":serialized:" in entry):
        return entry
    if ":plain:" in entry:
        with suppress(plain.NotPlain):  # A later release may know more built-in parts.
            return plain.decode(entry[":plain:"])
    if not allow_code:
        raise plain.NotPlain
    return pickling.loads(base64.b64decode(entry[":serialized:"]))


def how_to_supply(names: list[str]) -> str:
    return f"supply the value yourself: `load(path, custom_objects={{{', '.join(f'{name!r}: ...' for name in names)}}})`."
