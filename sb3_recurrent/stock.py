"""Telling whether a part of a model is *stock*: as the library built it, so that a stand-in computes the same."""

import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sb3_recurrent.hooks import BOOKKEEPING, HAS_MEMBER_TABLES, global_hook_tables, has_hooks, hook_tables

T = TypeVar("T")
_OUR_PACKAGES = (__name__.partition(".")[0], "stable_baselines3", "torch")


class NotStock(Exception):
    """Code on arrays would not do exactly what this part of a policy does."""


def require(condition: object) -> None:
    if not condition:
        raise NotStock


def is_stock(part: Any, kind: type) -> bool:
    """Return whether `part` is of exactly this class, with no hook, and no method assigned to it or to its classes."""
    return type(part) is kind and _has_stock_class(part) and is_unmodified(part)


def is_all_stock(module: nn.Module) -> bool:
    """Return whether a module and all within it are stock, whichever of the libraries' classes they have."""
    return all(is_stock(part, type(part)) for part in module.modules())


def is_unmodified(part: Any) -> bool:
    """Return whether the object itself has no hook and no method assigned."""
    return not (isinstance(part, nn.Module) and has_hooks(part)) and _methods(type(part)).isdisjoint(vars(part))  # type: ignore[arg-type]


def is_unpatched(kind: type) -> bool:
    """Return whether all of a class's own methods are the libraries'."""
    members = (member.__func__ if isinstance(member, classmethod) else member for member in vars(kind).values())
    return all(is_ours(it) for it in filter(callable, members) if not isinstance(it, type | staticmethod))


def is_ours(function: Any) -> bool:
    """Return whether a function or method was written in our package or in one that it builds on."""
    # A decorated function has the decorator's globals and its own module. Either may be the user's.
    modules = getattr(function, "__globals__", {}).get("__name__"), getattr(function, "__module__", None)
    return all(str(module).partition(".")[0] in _OUR_PACKAGES for module in modules)


def has_stock_methods(part: Any, *names: str) -> bool:
    """Return whether these methods and properties are the libraries' own: not overridden, patched or assigned."""
    members = [getattr(type(part), name) for name in names]
    return vars(part).keys().isdisjoint(names) and all(is_ours(getattr(member, "fget", member)) for member in members)


def view(tensor: Any, *shape: int, dtype: torch.dtype = torch.float32) -> np.ndarray:
    """Return a tensor as an array that shares its memory, and so follows the optimizer. A `shape` of -1 takes any length."""
    require(_has_address(tensor) and tensor.is_cpu and tensor.dtype is dtype and tensor.is_contiguous())
    require(tensor.ndim == len(shape) and all(size in (-1, own) for size, own in zip(shape, tensor.shape, strict=True)))
    return tensor.detach().numpy()


def weight_view(weight: Any, *shape: int) -> np.ndarray:
    """Return a `view` of a parameter. A weight that is computed, as by `parametrize`, would leave its view behind."""
    require(type(weight) is nn.Parameter)
    return view(weight, *shape)


class Watch:
    """A cheap way to tell that modules are still as they were: not hooked, patched, replaced or moved.

    A change that is made in place, such as an optimizer's step, does not count, since a `view` follows it.
    """

    def __init__(self) -> None:
        # Each group of lists goes together. They are flat, so that C can run through them.
        self._modules: list[Any] = []
        self._types: list[type] = []

        self._counted: list[Mapping[Any, Any]] = []
        self._sizes: list[int] = []

        self._tables: list[Mapping[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []

        self._tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []

        self._classes: set[type] = set()
        self.add_sizes(*global_hook_tables())

    def is_current(self) -> bool:
        try:
            return (
                list(map(len, self._counted)) == self._sizes
                and all(map(operator.is_, map(operator.getitem, self._tables, self._keys), self._values))
                and list(map(type, self._modules)) == self._types
                and self.is_unmoved()
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            )
        except KeyError:
            return False

    def is_unmoved(self) -> bool:
        """Return whether the weights are still where their views point."""
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def add_trees(self, *modules: Any) -> None:
        """Watch the modules and all within them. One of a user's own class is called anyway, and may change as it likes."""
        for module in modules:
            if isinstance(module, nn.Module) and _has_stock_class(module) and module not in self._modules:
                self.add(module)
                self.add_trees(*module.children())

    def add(self, module: nn.Module) -> None:
        """Watch the module's classes, attributes and own tensors, and which children it has."""
        require(HAS_MEMBER_TABLES)
        self._modules.append(module)
        self._types.append(type(module))
        self.add_classes(type(module))
        self.add_sizes(*hook_tables(module))
        self.add_values(vars(module), vars(module).keys() - BOOKKEEPING)
        for table in module._modules, module._parameters, module._buffers:
            if table or table is module._modules:
                self.add_values(table, table.keys())
        for tensor in filter(_has_address, [*module._parameters.values(), *module._buffers.values()]):
            self._tensors.append(tensor)  # type: ignore[arg-type]
            self._aliases.append(tensor.detach())  # type: ignore[union-attr]  # It keeps the address from being used again.
            self._addresses.append(tensor.data_ptr())  # type: ignore[union-attr]

    def add_classes(self, kind: type) -> None:
        for parent in set(classes_of(kind)) - self._classes:
            self._classes.add(parent)
            self.add_values(vars(parent), [name for name in vars(parent) if not name.startswith("__")])

    def add_sizes(self, *tables: Mapping[Any, Any]) -> None:
        """Notice if one of these dicts gains or loses an entry."""
        self._counted += tables
        self._sizes += map(len, tables)

    def add_values(self, table: Mapping[Any, Any], keys: Collection[Any]) -> None:
        """Notice if a dict gains or loses an entry, or gets another object under one of these keys."""
        self.add_sizes(table)
        self._tables += [table] * len(keys)
        self._keys += keys
        self._values += map(table.__getitem__, keys)


class StandIns:
    """Keeps each stand-in for as long as what it stands for is unchanged. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self._built: dict[Hashable, tuple[Any, Watch]] = {}
        self._checked: set[Hashable] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def get(self, key: Hashable, build: Callable[[Watch], T]) -> tuple[T | None, Watch]:
        """Return what `build` makes, or `None` if that raises `NotStock`; and the watch that it has filled."""
        built = self._built.get(key)
        is_checked = self._checked is not None and key in self._checked
        if built is None or not (built[1].is_unmoved() if is_checked else built[1].is_current()):
            watch = Watch()
            try:
                built = build(watch), watch
            except NotStock:
                built = None, watch
            self._built[key] = built
        if self._checked is not None:
            self._checked.add(key)
        return built

    @contextmanager
    def checked_once(self) -> Iterator[None]:
        """Look each stand-in's modules over only at its first use, in code that may move weights but changes nothing else."""
        self._checked = set()
        try:
            yield
        finally:
            self._checked = None


def _has_address(tensor: Any) -> bool:
    """Lazy, sparse and fake tensors have none."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and (tensor.is_cpu or tensor.is_cuda)


def _has_stock_class(part: Any) -> bool:
    return all(map(is_unpatched, classes_of(type(part))))


def classes_of(kind: type) -> list[type]:
    """Return the class and its parents, less those that every module has."""
    return [parent for parent in kind.__mro__ if parent not in nn.Module.__mro__]


@cache
def _methods(kind: type) -> frozenset[str]:
    routines = inspect.getmembers(kind, inspect.isroutine)
    return frozenset(name for name, routine in routines if not isinstance(routine, cached_property))
