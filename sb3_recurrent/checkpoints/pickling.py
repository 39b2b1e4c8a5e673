"""Pickles that name our classes by their public paths and hold no device."""

import io
import operator
import pickle
import pkgutil
from typing import Any

import cloudpickle
import torch

from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.pickles.built_ins import public_classes


class _MemoryKinds:
    """Unpickles as `MEMORY_KINDS`, where the built-in memories have their only public names."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("sb3_recurrent.memory.MEMORY_KINDS",)


class _Pickler(cloudpickle.Pickler):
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


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
