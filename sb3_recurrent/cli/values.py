"""An entry's values: reading text as a number or as Python, merging changes, and choosing another memory."""

import argparse
import ast
import copy
import inspect
import re
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import load_env_creator
from rl_zoo3 import exp_manager

from sb3_recurrent.algorithms.arguments import SCHEDULES
from sb3_recurrent.checks import NUMBER_TEXT, choice, count, flag, read_number
from sb3_recurrent.cli.registration import ENTRY_NAMES
from sb3_recurrent.cli.trust import COMPONENTS, OWN, Trust
from sb3_recurrent.memory import MEMORY_KINDS

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_ZOO_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
_DICTS = ("policy_kwargs", "rollout_buffer_kwargs", "replay_buffer_kwargs", "monitor_kwargs", "normalize")
_SYNONYMS = {"lstm_hidden_size": "hidden_size", "n_lstm_layers": "n_layers"}
"""sb3-contrib's names in `policy_kwargs`, and ours in its `memory_kwargs`."""
_PYTHON_NAMES = vars(exp_manager) | ENTRY_NAMES | {"torch": torch}
_SMALL_MEMORIES = {"action_momentum": None} | dict.fromkeys(
    ["previous_action", "clock", "observation_change", "action_history"], False
)


def tidied(key: str, value: Any, env_id: str, trust: Trust = OWN) -> Any:
    """Return the value as a clean file would have it, which is how the run's `config.yml` keeps it."""
    if key in COMPONENTS and value is not None:
        return [_component(item, key, trust) for item in value] if isinstance(value, list) else _component(value, key, trust)
    value = trust.built(key, value)
    if key == "env_kwargs":
        creator = gym.spec(env_id).entry_point
        return _arguments_of([load_env_creator(creator) if isinstance(creator, str) else creator, gym.make], value, key)
    if key in _ZOO_COUNTS:
        return count(key, value)
    if key == "policy" and not isinstance(value, str):
        raise TypeError(f"`policy` must be a name such as MlpLstmPolicy, or a class's dotted path; got {value!r}.")
    return _unquoted(value, key)


def evaluated(key: str, value: Any, trust: Trust = OWN) -> Any:
    """Return a tidied value as the algorithm takes it, with its Python run and its classes imported.

    It leaves the zoo no text to evaluate, and no module to import that `trust` has not seen.
    """
    if key in _DICTS and isinstance(value, str):
        value = trust.evaluate(key, value, _PYTHON_NAMES)
    if key == "policy" and "." in value:
        trust.find_class(key, value)
    if key == "normalize" and not isinstance(value, dict):
        return flag(key, value)
    if key in _DICTS and not isinstance(value, dict | None):
        raise TypeError(f"`{key}` must be indented lines of `key: value`, or a quoted `dict(...)`; got {value!r}.")
    if isinstance(value, dict) and key != "env_kwargs":
        return _options(value, "", trust)
    is_sacs_own = key == "ent_coef" and str(value).startswith("auto")
    if key in SCHEDULES and isinstance(value, str) and not value.startswith("lin_") and not is_sacs_own:
        if not re.match(r"\s*(lambda\b|[\w.]+\()", value):
            raise ValueError(f"`{key}` must be a number such as 0.001, `lin_0.001`, or a schedule in Python; got {value!r}.")
        return trust.evaluate(key, value, _PYTHON_NAMES)
    return _class(key, value, trust)


def merged(key: str, written: Any, change: Any) -> Any:
    """Return an entry's value after a change. A dict keeps its other keys, at any depth, unless the change is empty."""
    if key not in (*_DICTS, "env_kwargs") or not (written and change):
        return change
    old, new = _as_dict(key, written), _as_dict(key, change)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return change
    return _overlaid(_without_synonyms(old, new) if key == "policy_kwargs" else old, new)


def _without_synonyms(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the old `policy_kwargs` without the options that the new ones give under their other name."""
    kept = copy.deepcopy(old)
    for theirs, ours in _SYNONYMS.items():
        if theirs in new:
            (kept.get("memory_kwargs") or {}).pop(ours, None)
        if ours in (new.get("memory_kwargs") or {}):
            kept.pop(theirs, None)
    return kept


def _as_dict(key: str, value: Any) -> Any:
    is_python = key in _DICTS and isinstance(value, str) and value.lower() not in _WORDS
    return OWN.evaluate(key, value, _PYTHON_NAMES) if is_python else value


def _overlaid(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict) and new):
        return new
    return old | {name: _overlaid(old.get(name), value) for name, value in new.items()}


def _options(value: Any, key: str, trust: Trust) -> Any:
    """Convert indented keys at any depth to Python's values: classes for their names, and tuples for `*_keywords`."""
    if isinstance(value, dict):
        return {name: _options(item, str(name), trust) for name, item in value.items()}
    if key == "memory" and isinstance(value, list):
        return [_class(key, item, trust) for item in value]
    return tuple(value) if key.endswith("_keywords") and isinstance(value, list) else _class(key, value, trust)


def _unquoted(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _unquoted(item, str(name)) for name, item in value.items()}
    if key.endswith(("_keys", "_keywords")):  # These hold names, even where a Tuple's are digits.
        return [str(name) for name in value] if isinstance(value, list) else value
    if isinstance(value, list):
        return [_unquoted(item, key) for item in value]
    if isinstance(value, str) and NUMBER_TEXT.fullmatch(value.strip()):
        return read_number(value)
    if isinstance(value, str) and key not in ("memory", "critic_memory"):  # For these, "none" is a name.
        return _WORDS.get(value.lower(), value)
    return value


def _component(item: Any, key: str, trust: Trust) -> Any:
    """Check and tidy a wrapper or callback."""
    found, arguments = trust.component(key, item)
    name = next(iter(item)) if isinstance(item, dict) else item
    name = name if isinstance(name, str) else found
    return {name: _arguments_of([found], arguments, key)} if isinstance(item, dict) else name


def _arguments_of(functions: list[Any], arguments: Any, key: str) -> dict[str, Any]:
    """Return the arguments, unquoted only where a function's signature shows a number or a flag.

    A user's class may want the text "0101".
    """
    if not isinstance(arguments, dict | None):
        raise TypeError(f"`{key}` needs indented lines of `name: value`; got {arguments!r}.")
    numeric = {
        name
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if isinstance(parameter.default, int | float) or re.search(r"\b(int|float|bool)\b", str(parameter.annotation))
    }
    return {name: _unquoted(value) if name in numeric else value for name, value in (arguments or {}).items()}


def _class(key: str, value: Any, trust: Trust) -> Any:
    """Resolve a name where a class is due: `nn.ReLU`, `WindowExtractor` or `my_package.MyMemory`."""
    if not isinstance(value, str) or not (key.endswith(("_class", "_fn")) or (key == "memory" and "." in value)):
        return value
    is_known_name = value.partition(".")[0] in _PYTHON_NAMES
    return trust.evaluate(key, value, _PYTHON_NAMES) if is_known_name else trust.find_class(key, value)


def memory_name(text: str) -> str:
    """Parse a kind of memory for argparse, or several side by side: `gru+sums`."""
    try:
        kinds = [choice("memory", kind, MEMORY_KINDS) for kind in text.split("+")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if len(kinds) > 1 and "none" in kinds:  # A search would stop only at the trial that drew it.
        raise argparse.ArgumentTypeError(f"`none` cannot stand beside another memory, as in {text!r}")
    return "+".join(kinds)


def with_memory(values: dict[str, Any], name: str, size: int | None = None) -> dict[str, Any]:
    """Return the keys to change in an entry's `values`, for it to have the memory `name`, with `size` units if given."""
    written, kinds = values.get("policy_kwargs") or {}, name.split("+")
    given = evaluated("policy_kwargs", written)
    options: dict[str, Any] = {"memory": kinds if len(kinds) > 1 else name}
    if name == "none":
        options |= {key: off for key, off in _SMALL_MEMORIES.items() if given.get(key, off) is not off}
    else:
        known = {option for kind in kinds for option in inspect.signature(MEMORY_KINDS[kind]).parameters}
        kept = {key: value for key, value in (given.get("memory_kwargs") or {}).items() if key in known}
        if size and "lstm_hidden_size" in given:
            options["lstm_hidden_size"] = size
        if size and ("lstm_hidden_size" not in given or "hidden_size" in kept):
            kept["hidden_size"] = size
        if kept != (given.get("memory_kwargs") or {}):
            options["memory_kwargs"] = kept
        if given.get("lstm_kwargs") and "lstm" not in kinds:
            options["lstm_kwargs"] = None
    changes: dict[str, Any] = {
        "policy_kwargs": _with_keywords(written, options) if isinstance(written, str) else written | options
    }
    if values.get("policy") in ("MlpLnLstmPolicy", "CnnLnLstmPolicy"):  # These names fix the memory.
        changes["policy"] = values["policy"].replace("LnLstm", "Lstm")
    return changes


def _with_keywords(code: str, options: dict[str, Any]) -> str:
    """Return Python for the dict that `code` makes, with these options. It stays text, since it may name any object."""
    call: Any = ast.parse(code.strip(), mode="eval").body
    if not (isinstance(call, ast.Call) and ast.unparse(call.func) == "dict" and all(word.arg for word in call.keywords)):
        call = ast.Call(ast.Name("dict"), [call], [])
    call.keywords = [word for word in call.keywords if word.arg not in options]
    call.keywords += [ast.keyword(name, ast.parse(repr(value), mode="eval").body) for name, value in options.items()]
    return ast.unparse(call)
