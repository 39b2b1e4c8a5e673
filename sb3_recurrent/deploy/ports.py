"""The inputs through which an exported graph takes the observation, and how a file describes its spaces."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from sb3_recurrent.envs.lists import PaddedList
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.spaces.observations import ObservationAdapter


class Port(NamedTuple):
    """One input, for `E` environments `[E, *shape]`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: dict[str, Any]
    """Where an observation has its value, as the file's metadata says it."""


class ArrayInput:
    """A part of the observation that is an array.

    Args:
        is_transposed: Whether it is an image that comes with its channels last.
        is_scaled: Whether the caller has applied a `VecNormalize`, which gives float32 whatever its space says.
    """

    def __init__(self, key: str, space: spaces.Space, is_transposed: bool, is_scaled: bool) -> None:
        shape, self._is_transposed = space.shape or (), is_transposed
        is_float = is_scaled and isinstance(space, spaces.Box) and not is_image_space(space)
        dtype = torch.float32 if is_float else torch_dtype(space)
        self.ports = [Port(key or "obs", (*shape[1:], shape[0]) if is_transposed else shape, dtype, {"path": key})]

    def read(self, values: Tensor) -> Tensor:
        return values.permute(0, 3, 1, 2) if self._is_transposed else values


class ListInput:
    """A list: its length, and each part of its things, with any values in the empty places."""

    def __init__(self, key: str, space: PaddedList) -> None:
        name, source = key or "obs", {"path": key, "stacked": space.is_stacked}
        self._space, self._parts = space, leaves(space.item_space)
        self._things = ObservationAdapter(spaces.Dict([(f"/{path}", part) for path, part in self._parts.items()]))
        self.ports = [Port(f"len({name})", (), torch.int64, source | {"part": next(iter(self._parts)), "length": True})]
        for path, part in self._parts.items():
            shape = space.max_entities, *(part.shape or ())
            self.ports.append(Port(f"{name}/{path}" if path else name, shape, torch_dtype(part), source | {"part": path}))

    def read(self, lengths: Tensor, *parts: Tensor) -> Tensor:
        """Return what `PaddedList.pad` makes of the lists."""
        n_places, dtype = self._space.max_entities, torch_dtype(self._space)
        is_present = (torch.arange(n_places) < lengths.unsqueeze(1)).unsqueeze(2)
        columns = [is_present.to(dtype)]
        for (path, space), values in zip(self._parts.items(), parts, strict=True):
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                values = self._things.parts[f"/{path}"].encode(values.flatten(0, 1))
            columns.append(values.reshape(-1, n_places, spaces.flatdim(space)).to(dtype))
        return torch.where(is_present, torch.cat(columns, 2), 0)


def action_form(space: spaces.Space, name: str = "action") -> Any:
    """Return how an action is put together: an output's name, `{"dict": [[key, form], ...]}` or `{"tuple": [form, ...]}`."""
    if isinstance(space, spaces.Dict):
        return {"dict": [[key, action_form(part, f"{name}/{key}")] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [action_form(part, f"{name}/{index}") for index, part in enumerate(space)]}
    return name


def torch_dtype(space: spaces.Space) -> torch.dtype:
    return getattr(torch, np.dtype(space.dtype).name)  # Without a tensor, on which torch 2.8's exporter would fail.
