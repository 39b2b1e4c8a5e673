"""The zip's `data` member: an entry for each attribute, as SB3 writes it, with any plain form beside the pickle."""

import base64
import io
import operator
import pickle
import pkgutil
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.utils import FloatSchedule

from sb3_recurrent.checkpoints import plain
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.pickles.allow_list import read_pickle
from sb3_recurrent.pickles.classes import check_kinds, public_classes
from sb3_recurrent.pickles.limits import Budget, NeedsCode, OverLimit
from sb3_recurrent.pickles.unpickling import ForeignCode, Unpickler

THIS_PYTHON = "{}.{}".format(*sys.version_info)
# `load` rebuilds `lr_schedule`. `_last_lstm_states` is sb3-contrib's, which never reads it back, and may be bound to a GPU.
_NEVER_READ = ("lr_schedule", "_last_lstm_states")
# Without these, the next `learn` only starts new episodes and new statistics for the log.
_DISPENSABLE = ("ep_info_buffer", "ep_success_buffer", "_last_obs", "_last_episode_starts")
# Without these, the weights would not give the saved model's actions.
_NEEDED_TO_PREDICT = ("policy_class", "policy_kwargs", "observation_space", "action_space", "_normalization")


def to_entries(attributes: dict[str, Any], schedule_names: Collection[str]) -> dict[str, Any]:
    return {
        name: value if plain.is_json(value) else _entry(name, value, name in schedule_names)
        for name, value in attributes.items()
    }


def _entry(name: str, value: Any, is_schedule: bool) -> Any:
    unwrapped = value.value_schedule if type(value) is FloatSchedule else value
    if isinstance(unwrapped, Withheld | TableSchedule):
        return unwrapped.entry
    try:
        pickled = _dumps(value)
    except Exception as error:
        raise TypeError(
            f"The model's `{name}` cannot be pickled ({error}), so nothing was saved. "
            f"Leave it out with `save(path, exclude=[{name!r}])`."
        ) from error
    entry = {":type:": type(value).__qualname__, ":serialized:": base64.b64encode(pickled).decode()}
    if name == "policy_class":  # Tools such as model hubs tell a recurrent model by it.
        entry["__module__"] = value.__module__
    try:
        entry[":plain:"] = plain.encode(value)
    except plain.NotPlain:
        if is_schedule or (isinstance(value, FloatSchedule) and name not in _NEVER_READ):
            entry |= _table(pickled)
    return entry


def _table(pickled: bytes) -> dict[str, Any]:
    """Return a schedule's values as a part of its entry; or nothing, if it is no function of the progress alone."""
    with suppress(Exception):  # It is the user's code, and must not cost them the save.
        schedule = Unpickler(pickled, copies_classes=True).load()  # A copy, since calls may change its state.
        points = table_points().tolist()
        backwards = [float(schedule(left)) for left in reversed(points)]
        values = [float(schedule(left)) for left in points]
        if values == backwards[::-1]:
            return {":table:": plain.encode(np.array(values))}
    return {}


def from_entries(entries: dict[str, Any], replacements: dict[str, Any], *, allow_code: bool, python: str) -> dict[str, Any]:
    """Return the attributes. An entry that has a replacement is not looked at.

    One that cannot be read is an error if `predict` needs it, and otherwise `Withheld`.

    Args:
        python: The minor version that the file was saved under.
    """
    attributes, budget = {}, Budget()
    for name, entry in entries.items():
        if name in _NEVER_READ:
            continue
        if name in replacements:
            attributes[name] = replacements[name]
        elif not (isinstance(entry, dict) and ":serialized:" in entry):
            attributes[name] = entry
        else:
            entry = {":python:": python} | entry  # It may be saved again, unread, under another version.
            try:
                attributes[name] = _value(name, entry, allow_code, budget)
            except Exception as error:
                refusal = f"{_problem(name, error, allow_code)}, or {how_to_supply([name])}"
                if name in _NEEDED_TO_PREDICT:
                    raise ValueError(refusal) from error
                if name not in _DISPENSABLE:
                    attributes[name] = Withheld(entry, refusal)
    return attributes


def _value(name: str, entry: dict[str, Any], allow_code: bool, budget: Budget) -> Any:
    if not allow_code:
        value = _without_code(entry, budget)
        check_kinds({name: value})
        return value
    if ":plain:" in entry:
        with suppress(plain.NotPlain, NeedsCode):
            return plain.decode(entry[":plain:"])
    try:
        return Unpickler(base64.b64decode(entry[":serialized:"]), entry[":python:"] == THIS_PYTHON).load()
    except (ForeignCode, ImportError, AttributeError):
        with suppress(NeedsCode):
            return _without_code(entry, budget)
        raise


def _without_code(entry: dict[str, Any], budget: Budget) -> Any:
    if ":plain:" in entry:
        with suppress(plain.NotPlain):  # A later release may know more built-in parts.
            return plain.decode(entry[":plain:"])
    if ":table:" in entry:
        return TableSchedule(np.asarray(plain.decode(entry[":table:"]), float).ravel(), entry)
    return read_pickle(base64.b64decode(entry[":serialized:"]), budget)


def _problem(name: str, error: Exception, allow_code: bool) -> str:
    """Return why an entry could not be read, and the first way out."""
    subject, cause = f"The saved `{name}`", f"({type(error).__name__}: {error})"
    if isinstance(error, NeedsCode):
        return error.refusal(subject)
    if isinstance(error, OverLimit):
        return f"{subject} was not read. {str(error).removesuffix('.')}"
    if isinstance(error, ForeignCode):
        return f"{subject} holds code from another version of Python, which cannot run here. Open it under that version"
    if allow_code and isinstance(error, ImportError | AttributeError):
        return f"{subject} needs code that is not there {cause}. Install or define it"
    return (
        f"{subject} is damaged, or needs other versions of Python or its libraries {cause}. "
        "Compare them with `print_system_info=True`"
    )


def how_to_supply(names: list[str]) -> str:
    return f"supply the value yourself: `load(path, custom_objects={{{', '.join(f'{name!r}: ...' for name in names)}}})`."


class Withheld:
    """Stands in for a value that `predict` may not need. Any use of it raises the error that `load` put off."""

    def __init__(self, entry: Any, refusal: str) -> None:
        self.entry, self.refusal = entry, refusal

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self.refusal)

    __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = __float__ = __array__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # `copy` and `pickle` ask for these.
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return f"<not read: {self.refusal}>"


@dataclass(eq=False)
class TableSchedule:
    """Stands in for a schedule that is code: it draws straight lines between values at equal steps of progress."""

    values: np.ndarray = field(repr=False)
    """From the end of training, where no progress remains, to its start."""
    entry: Any = field(repr=False)

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, table_points(len(self.values)), self.values))


def table_points(n_points: int = 1001) -> np.ndarray:
    return np.arange(n_points) / (n_points - 1)


class _MemoryKinds:
    """Unpickles as `MEMORY_KINDS`, where the built-in memories have their only public names."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("sb3_recurrent.memory.MEMORY_KINDS",)


class _Pickler(cloudpickle.Pickler):
    """Names our classes by their public paths, and binds no tensor to a device."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._lookups: dict[int, tuple[Any, ...]] = {
            **{id(kind): (operator.getitem, (_MemoryKinds(), name)) for name, kind in MEMORY_KINDS.items()},
            **{id(kind): (pkgutil.resolve_name, (path,)) for path, kind in reversed(public_classes().items())},
        }

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            if isinstance(value, torch.nn.Parameter):
                return torch.nn.Parameter, (value.detach().cpu(), value.requires_grad)
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return self._lookups.get(id(value)) or super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
