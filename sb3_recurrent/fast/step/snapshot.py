"""Views of a policy's weights as arrays, and a cheap way to tell that they still stand for the policy."""

import operator
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sb3_recurrent.fast.stock import NotStock, classes_of, is_unmodified, is_unpatched, require
from sb3_recurrent.hooks import BOOKKEEPING, HAS_MEMBER_TABLES, forward_hook_tables, global_forward_hook_tables

M = TypeVar("M", bound=nn.Module)


class Snapshot:
    """Notes every module and weight that a stand-in has looked at, whether it could use them or not.

    A view follows any change that is made in place, such as an optimizer's step. `is_current` notices all others.
    """

    def __init__(self) -> None:
        # Each group of lists goes together. They are flat, so that C can run through them.
        self._modules: list[nn.Module] = []
        self._types: list[type] = []

        self._counted: list[Mapping[Any, Any]] = []
        self._sizes: list[int] = []

        self._tables: list[Mapping[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []

        self._tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []

        self._unpatched: dict[type, bool] = {}
        self.watch_sizes(*global_forward_hook_tables())

    def is_current(self) -> bool:
        """Return whether nothing has been hooked, patched, assigned or moved since it was noted."""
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
        """Return whether the weights are still where the views point."""
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def watch_sizes(self, *tables: Mapping[Any, Any]) -> None:
        """Notice if one of these dicts gains or loses an entry."""
        self._counted += tables
        self._sizes += map(len, tables)

    def watch_values(self, table: Mapping[Any, Any], keys: Collection[Any] | None = None) -> None:
        """Notice that, and also if a value is replaced: any value, or those of `keys`."""
        keys = table if keys is None else keys
        self.watch_sizes(table)
        self._tables += [table] * len(keys)
        self._keys += keys
        self._values += map(table.__getitem__, keys)

    def watch_class(self, kind: type) -> None:
        self.watch_values(vars(kind), [name for name in vars(kind) if not name.startswith("__")])

    def watch(self, module: nn.Module) -> None:
        require(HAS_MEMBER_TABLES)
        self._watch_type(module)
        self.watch_sizes(*forward_hook_tables(module))
        self.watch_values(vars(module), vars(module).keys() - BOOKKEEPING)
        self.watch_values(module._modules)
        for table in module._parameters, module._buffers:
            if table:
                self.watch_values(table)

    def stock(self, module: Any, kind: type[M]) -> M:
        """Return the module, which must be of exactly this class, with no hook and no method assigned."""
        if type(module) is not kind:  # Its attributes may be anything, as TorchScript's are.
            self._watch_type(module)
            raise NotStock
        self.watch(module)
        require(is_unmodified(module))
        for parent in classes_of(kind):
            self.stock_class(parent)
        return module

    def stock_class(self, kind: type) -> None:
        """Require that no method has been assigned to the class itself."""
        if kind not in self._unpatched:
            self.watch_class(kind)
            self._unpatched[kind] = is_unpatched(kind)
        require(self._unpatched[kind])

    def array(self, module: nn.Module, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> np.ndarray:
        """Return a view of a watched module's parameter or buffer, which must be contiguous, on the CPU and of this shape."""
        tensor: Any = module._parameters.get(name, module._buffers.get(name))
        require(
            type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and (tensor.is_cpu or tensor.is_cuda)
        )
        alias = tensor.detach()
        self._tensors.append(tensor)
        self._aliases.append(alias)
        self._addresses.append(tensor.data_ptr())
        require(alias.is_cpu and alias.dtype is dtype and alias.shape == shape and alias.is_contiguous())
        return alias.numpy()

    def _watch_type(self, module: Any) -> None:
        self._modules.append(module)
        self._types.append(type(module))
