"""Telling whether a part of a model is *stock*: as the library built it, so that a stand-in computes the same."""

import inspect
from functools import cache, cached_property
from typing import Any

from torch import nn

from sb3_recurrent.hooks import has_hooks

HEAD_METHODS = ("action_distribution", "_with_momentum", "_distribution", "_critic_input", "_values", "_in_reward_units")
"""The policy's methods after the memory. Neither a compiled step nor a compiled minibatch calls them."""
_OUR_PACKAGES = (__name__.partition(".")[0], "stable_baselines3", "torch")


class NotStock(Exception):
    """Code on arrays would not do exactly what this part of a policy does."""


def require(condition: object) -> None:
    if not condition:
        raise NotStock


def is_stock(part: Any, kind: type) -> bool:
    """Return whether `part` is of exactly this class, with no hook, and no method assigned to it or to its classes."""
    return type(part) is kind and all(map(is_unpatched, classes_of(kind))) and is_unmodified(part)


def is_all_stock(module: nn.Module) -> bool:
    """Return whether a module and all within it are stock, whichever of the libraries' classes they have."""
    return all(is_stock(part, type(part)) for part in module.modules())


def is_unmodified(part: Any) -> bool:
    """Return whether the object itself has no hook and no method assigned."""
    return not (isinstance(part, nn.Module) and has_hooks(part)) and _methods(type(part)).isdisjoint(vars(part))  # type: ignore[arg-type]


def is_unpatched(kind: type) -> bool:
    """Return whether all of a class's own methods are the libraries'."""
    return all(is_ours(it) for it in filter(callable, vars(kind).values()) if not isinstance(it, type | staticmethod))


def is_ours(function: Any) -> bool:
    """Return whether a function or method was written in our package or in one that it builds on."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _OUR_PACKAGES


def classes_of(kind: type) -> list[type]:
    """Return the class and its parents, less those that every module has."""
    return [parent for parent in kind.__mro__ if parent not in nn.Module.__mro__]


@cache
def _methods(kind: type) -> frozenset[str]:
    routines = inspect.getmembers(kind, inspect.isroutine)
    return frozenset(name for name, routine in routines if not isinstance(routine, cached_property))
