"""Values as plain JSON, which can be read without running code and outlives the libraries' own pickles.

Numbers, text, `None` and lists stand for themselves. Anything else is `{tag: [arguments]}`, with one of the tags below.
"""

import base64
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_recurrent.envs.lists import PaddedList
from sb3_recurrent.pickles.classes import ZOO_SCHEDULE, ZooSchedule, harmless_classes
from sb3_recurrent.pickles.limits import MAX_DEPTH
from sb3_recurrent.schedules import DecaySchedule, StepSchedule

# The `data` document and an attribute's entry take two levels of their own.
_MAX_LEVELS = MAX_DEPTH - 2


class NotPlain(Exception):
    """The value has no plain form."""


class _Form(NamedTuple):
    kind: type
    take_apart: Callable[[Any], Any]
    build: Callable[..., Any]


def _pairs(mapping: Any) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _numeric(dtype: Any) -> np.dtype:
    if np.dtype(dtype).kind not in "biuf":
        raise NotPlain(f"an array of {dtype}")
    return np.dtype(dtype)


def _array_parts(array: np.ndarray) -> list[Any]:
    return [_numeric(array.dtype).str, list(array.shape), base64.b64encode(array.tobytes()).decode()]


def _array(dtype: str, shape: list[int], content: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(content, validate=True), _numeric(dtype)).reshape(shape).copy()


def _discrete(n: np.integer, start: np.integer) -> spaces.Space:
    dtype: dict[str, Any] = {} if n.dtype == np.int64 else {"dtype": n.dtype}  # Early Gymnasium has no such argument.
    return spaces.Discrete(int(n), start=int(start), **dtype)


def _class_name(kind: type) -> list[str]:
    for name, harmless in harmless_classes().items():
        if kind is harmless:
            return [name]
    raise NotPlain(f"the class {kind.__qualname__}")


def _named_class(name: str) -> type:
    classes = harmless_classes()
    if name not in classes:
        raise NotPlain(f"the class {name}")
    return classes[name]


# Files hold these tags and the order of their arguments: add to them, but never change one.
_FORMS = {
    "tuple": _Form(tuple, list, lambda *items: items),
    "dict": _Form(dict, _pairs, lambda *pairs: dict(pairs)),
    "OrderedDict": _Form(OrderedDict, _pairs, lambda *pairs: OrderedDict(pairs)),
    "set": _Form(set, list, lambda *items: set(items)),
    "deque": _Form(deque, lambda queue: [list(queue), queue.maxlen], deque),
    "path": _Form(type(Path()), lambda path: [path.as_posix()], Path),
    "array": _Form(np.ndarray, _array_parts, _array),
    "scalar": _Form(np.generic, lambda scalar: _array_parts(np.asarray(scalar)), lambda *parts: _array(*parts)[()]),
    "class": _Form(type, _class_name, _named_class),
    "Box": _Form(spaces.Box, _fields("low", "high"), lambda low, high: spaces.Box(low, high, low.shape, low.dtype)),
    "Discrete": _Form(spaces.Discrete, _fields("n", "start"), _discrete),
    "MultiDiscrete": _Form(
        spaces.MultiDiscrete, _fields("nvec", "start"), lambda nvec, start: spaces.MultiDiscrete(nvec, nvec.dtype, start=start)
    ),
    "MultiBinary": _Form(spaces.MultiBinary, _fields("n"), lambda n: spaces.MultiBinary(n)),
    "Dict": _Form(spaces.Dict, _pairs, lambda *pairs: spaces.Dict([tuple(pair) for pair in pairs])),
    "Tuple": _Form(spaces.Tuple, list, lambda *parts: spaces.Tuple(parts)),
    "PaddedList": _Form(PaddedList, _fields("item_space", "is_stacked", "max_entities"), PaddedList),
    "FloatSchedule": _Form(FloatSchedule, _fields("value_schedule"), FloatSchedule),
    "ConstantSchedule": _Form(ConstantSchedule, _fields("val"), ConstantSchedule),
    "LinearSchedule": _Form(LinearSchedule, _fields("start", "end", "end_fraction"), LinearSchedule),
    "SimpleLinearSchedule": _Form(ZooSchedule, _fields("initial_value"), ZooSchedule),
    "StepSchedule": _Form(StepSchedule, _fields("start", "decrement", "every", "floor"), StepSchedule),
    "DecaySchedule": _Form(DecaySchedule, _fields("start", "halved_at", "floor"), DecaySchedule),
}
_TAGS = {form.kind: tag for tag, form in _FORMS.items()}
_ATOMS = (type(None), bool, int, float, str)


def is_json(value: Any, levels: int = _MAX_LEVELS) -> bool:
    """Return whether JSON gives the value back as it is. It turns a tuple into a list, and a number as a key into text."""
    if type(value) is dict:
        has_text_keys = all(type(key) is str and not key.startswith(":") for key in value)
        return has_text_keys and is_json(list(value.values()), levels)
    if type(value) is list:
        return levels > 0 and all(is_json(item, levels - 1) for item in value)
    return type(value) in _ATOMS


def encode(value: Any, levels: int = _MAX_LEVELS) -> Any:
    if type(value) in _ATOMS:
        return value
    if levels <= 0:
        raise NotPlain("a value that is nested too deeply")
    if type(value) is list:
        return [encode(item, levels - 1) for item in value]
    tag = _TAGS.get(_kind_of(value))
    if tag is None:
        raise NotPlain(f"an object of the type {type(value).__qualname__}")
    return {tag: encode(_FORMS[tag].take_apart(value), levels - 1)}


def _kind_of(value: Any) -> type:
    """Return the type that selects a value's plain form.

    As a rule it is the exact type: a subclass of a space or a schedule may behave differently, and has to be pickled.
    """
    if (type(value).__module__, type(value).__name__) == ZOO_SCHEDULE:
        return ZooSchedule
    return next((family for family in (type, np.generic) if isinstance(value, family)), type(value))


def decode(plain: Any) -> Any:
    if isinstance(plain, list):
        return [decode(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    ((tag, arguments),) = plain.items()
    if tag not in _FORMS:
        raise NotPlain(f"an object of the type {tag}")
    return _FORMS[tag].build(*decode(arguments))
