"""Checks of the tasks' and wrappers' arguments, kept here so that `envs` needs nothing from the rest of the package."""

from numbers import Real
from typing import Any

import numpy as np


def count(name: str, value: Any, low: int = 1) -> int:
    if not _number(name, value).is_integer() or value < low:
        raise ValueError(f"`{name}` must be a whole number of at least {low}, got {value!r}.")
    return int(value)


def probability(name: str, value: Any) -> float:
    if not 0 <= _number(name, value) <= 1:
        raise ValueError(f"`{name}` must be between 0 and 1, got {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")
    return bool(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` must be a number, got {value!r}.")
    return float(value)
