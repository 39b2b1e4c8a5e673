"""Small checks of user input. Each returns the value as the rest of the code wants it, or raises an error that names it."""

import difflib
import inspect
import itertools
import math
import re
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

Check = Callable[[str, Any], Any]

NUMBER_TEXT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
"""A number as people write it: `64`, `100_000`, `.5`, `3e-4`."""


class TrainingWarning(UserWarning):
    """`learn` has measured something that is likely to keep the agent from learning. Training goes on."""


def read_number(text: str) -> int | float:
    """Return the value of a `NUMBER_TEXT`: an int if it is whole, unless it is written like `2.0`."""
    with suppress(ValueError):
        return int(text)  # Exactly, however large.
    value = float(text)
    is_written_as_float = "." in text and "e" not in text.lower()
    return int(value) if value.is_integer() and abs(value) < 2**53 and not is_written_as_float else value


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return a finite number in `[low, high]`. Text counts too, since YAML reads `3e-4` as text."""
    try:
        if isinstance(value, bool):
            raise TypeError
        result = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be a number, got {value!r}.") from None
    except OverflowError:
        result = math.inf
    if not math.isfinite(result):
        raise ValueError(f"`{name}` must be a finite number, got {value!r}.")
    if not low <= result <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"`{name}` must be {bounds}, got {value!r}.")
    return result


def positive(name: str, value: Any) -> float:
    if (result := number(name, value)) <= 0:
        raise ValueError(f"`{name}` must be greater than 0, got {value!r}.")
    return result


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def count(name: str, value: Any, low: int = 1) -> int:
    """Return a whole number of at least `low`, however it is written: `128`, `128.0`, `"1e5"`."""
    if not (result := number(name, value, low)).is_integer():
        raise ValueError(f"`{name}` must be a whole number, got {value!r}.")
    return int(result)


def verbosity(value: Any) -> int:
    """Return `verbose` as an int. It is checked first because wrapping the environment prints. -1 passes, as in SB3."""
    return value if isinstance(value, int) else count("verbose", value, low=0)


def flag(name: str, value: Any) -> bool:
    """Return a truth value. The text `"False"` would be true to Python, so text is read for what it says."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"`{name}` must be True or False, got {value!r}.")


def or_word(word: str, check: Check) -> Check:
    """Return a check that also takes this word."""

    def check_or_word(name: str, value: Any) -> Any:
        if isinstance(value, str) and value == word:
            return word
        try:
            return check(name, value)
        except TypeError as error:
            raise TypeError(f"{error} It may also be {word!r}.") from None

    return check_or_word


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.{suggestion(value, choices)}"
        )
    return value


def dictionary(name: str, value: Any) -> dict[str, Any]:
    """Return a copy of a dict, or an empty one for `None`."""
    if value is not None and not isinstance(value, dict):
        raise TypeError(f"`{name}` must be a dict, got {value!r}.")
    return dict(value or {})


def all_finite(values: np.ndarray) -> bool:
    """Return whether an array has neither NaN nor an infinity. For a few numbers, Python's own sum is the faster test."""
    return (values.size <= 256 and math.isfinite(sum(values.ravel().tolist()))) or bool(np.isfinite(values).all())


def warn_user(text: str, category: type[Warning] = UserWarning) -> None:
    """Give advice, at the nearest line that is neither ours nor SB3's, which is the one that the user can change.

    A filter that makes warnings errors only shows it, since advice must not end a run. Some packages set one on import.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = itertools.takewhile(
        lambda name: name.partition(".")[0] in (__package__, "stable_baselines3", "contextlib"), modules
    )
    depth = len(list(inside))
    try:
        warnings.warn(text, category, stacklevel=1 + depth)
    except category as warning:
        caller = traceback.extract_stack(limit=1 + depth)[0]
        warnings.showwarning(warning, category, caller.filename, caller.lineno or 0)


def known_names(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" The choices are: {', '.join(sorted(known))}."
            raise TypeError(f"Unknown {what} `{name}`.{hint}")


def suggestion(misspelt: Any, known: Collection[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(misspelt).lower(), list(by_lower_case), n=1)
    return f" Did you mean `{by_lower_case[matches[0]]}`?" if matches else ""
