"""Between an observation space and the network: nesting, `start` offsets, one-hot codes, images, grids and lists."""

from collections.abc import Callable, Collection, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, maybe_transpose
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import Tensor, nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import all_finite, flag, or_word
from sb3_recurrent.envs.lists import ARRAY_SPACES, PaddedList
from sb3_recurrent.envs.nested import Flattening, unreadable
from sb3_recurrent.envs.paths import flatten, is_nested, leaves
from sb3_recurrent.running_moments import LIMIT, RunningMoments
from sb3_recurrent.spaces.grids import Grid, bounds_of

SMALLEST_CNN_IMAGE = 36
"""The fewest pixels a side that SB3's `NatureCNN` can read."""
_Categorical = spaces.Discrete | spaces.MultiDiscrete
IsCleaned = Callable[[Any], bool] | None
"""Says whether the policy makes finite features of a batch that holds NaN or infinity."""


def flat_space(space: spaces.Space) -> spaces.Space:
    """Return the space as a model's own `VecEnv` shows it: at most one level of Dict, and lists padded.

    Flattened images have their channels first.
    """
    if not is_nested(space):
        return Flattening().space(space)

    def channels_first(part: Any) -> spaces.Space:
        is_last = is_image_space(part) and not is_image_space_channels_first(part)
        return VecTransposeImage.transpose_space(part) if is_last else part

    return spaces.Dict({key: channels_first(part) for key, part in leaves(Flattening().space(space)).items()})


def is_large_image(space: spaces.Space) -> bool:
    """Return whether the space holds images that SB3's `NatureCNN` can read, with the channels first or last."""
    return is_image_space(space) and sorted(space.shape or ())[1] >= SMALLEST_CNN_IMAGE


def holds_floats(space: spaces.Space) -> bool:
    return np.issubdtype(space.dtype, np.floating)


class _Part(nn.Module):
    """A Box or MultiBinary space."""

    is_scaled = False

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.space = self.network_space = space
        self.shape = space.shape or ()

    def encode(self, values: Tensor) -> Tensor:
        return values.float()

    def faults(self, values: np.ndarray) -> np.ndarray | None:
        """Return which entries the network cannot take, or `None` if it can take all."""
        return None if values.dtype.kind != "f" or all_finite(values) else ~np.isfinite(values)


class _Scalar(_Part):
    """A Box of shape (), which SB3's extractors cannot flatten. They are shown one of shape (1,)."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.network_space = spaces.flatten_space(space)

    def encode(self, values: Tensor) -> Tensor:
        return values.float().reshape(-1, 1)


class _Standardized(_Part):
    """A Box whose entries the network sees in deviations from their running means."""

    is_scaled = True

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.network_space = spaces.Box(-LIMIT, LIMIT, self.shape or (1,))
        self.moments = RunningMoments(self.shape)

    def encode(self, values: Tensor) -> Tensor:
        standardized = self.moments.compressed(self.moments(values))
        return standardized if self.shape else standardized.reshape(-1, 1)

    def samples(self, values: np.ndarray) -> np.ndarray:
        """Return what the statistics take in of a batch."""
        return values


class _StandardizedGrid(_Standardized):
    """All cells share each channel's statistics, so that a thing looks the same wherever it is."""

    def __init__(self, space: spaces.Box, grid: Grid) -> None:
        super().__init__(space)
        self.grid = grid
        self.moments = RunningMoments((grid.n_channels, 1, 1) if grid.channel_axis == 0 else (grid.n_channels,))

    def samples(self, values: np.ndarray) -> np.ndarray:
        return self.grid.with_channels_last(values).reshape(-1, self.grid.n_channels)


class _StandardizedList(_Standardized):
    """All things share their statistics, and empty places stay 0."""

    def __init__(self, space: PaddedList) -> None:
        super().__init__(space)
        self.network_space, self.moments = space, RunningMoments((self.shape[1] - 1,))

    def encode(self, values: Tensor) -> Tensor:
        is_present = values[:, :, :1].float()
        return torch.cat([is_present, is_present * super().encode(values[:, :, 1:])], 2)

    def samples(self, values: np.ndarray) -> np.ndarray:
        return values[values[:, :, 0] > 0, 1:]


class _Image(_Part):
    is_scaled = True

    def encode(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True).div_(255)


class _Categories(_Part):
    columns: Tensor
    symbols: Tensor

    def __init__(self, space: _Categorical) -> None:
        super().__init__(space)
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        self.low, self.high = space.start, space.start + (counts - 1)
        sizes = np.ravel(counts).tolist()
        fix = "Give the observation as a Box, or split it into parts with `MultiDiscrete`."
        require_capacity(100 * sum(sizes), torch.device("cpu"), f"The one-hot code of {space}", fix)
        self.network_space = spaces.Discrete(sizes[0]) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete(sizes)
        # Entry j of the one-hot code says whether the observation's entry `columns[j]` equals `symbols[j]`.
        starts = np.ravel(space.start).tolist()
        symbols = [symbol for start, size in zip(starts, sizes, strict=True) for symbol in range(start, start + size)]
        self.register_buffer("symbols", torch.tensor(symbols), persistent=False)
        self.register_buffer("columns", torch.tensor(np.repeat(range(len(sizes)), sizes)), persistent=False)

    def encode(self, values: Tensor) -> Tensor:
        return (values.reshape(values.shape[0], -1).index_select(1, self.columns) == self.symbols).float()

    def faults(self, values: np.ndarray) -> np.ndarray | None:
        if self.shape == () and values.dtype.kind == "i":  # For a few numbers, Python's own comparisons are faster.
            numbers = values.ravel().tolist()
            if numbers and int(self.low) <= min(numbers) and max(numbers) <= int(self.high):
                return None
        valid = (values >= self.low) & (values <= self.high)
        if values.dtype.kind == "f":
            valid &= values == np.floor(values)
        return None if np.count_nonzero(valid) == valid.size else ~valid


class _GridOfKinds(_Categories):
    """A grid whose whole numbers reach the extractor as they are, even if it is an image or MultiDiscrete."""

    def __init__(self, space: spaces.Space, low: Any, high: Any) -> None:
        _Part.__init__(self, space)
        self.low, self.high = low, high
        self.network_space = spaces.Box(int(np.min(low)), int(np.max(high)), self.shape, np.int64)

    def encode(self, values: Tensor) -> Tensor:
        return values.float()

    def faults(self, values: np.ndarray) -> np.ndarray | None:
        """A Box may exceed its bounds, as any other may."""
        return (_Categories if isinstance(self.space, spaces.MultiDiscrete) else _Part).faults(self, values)


class ObservationAdapter(nn.Module):
    """An observation space as the network sees it.

    With `standardize` it keeps running statistics of its Boxes; with `"floats"`, only of those that hold floats. `grids`
    are the parts that the extractor reads as such, by key.
    """

    def __init__(
        self,
        space: spaces.Space,
        normalize_images: bool = True,
        standardize: bool | str = False,
        grids: Mapping[str, Grid] | None = None,
    ) -> None:
        super().__init__()
        standardize = or_word("floats", flag)("normalize_observations", standardize)
        self.user_space, self.space = space, flat_space(space)
        self.normalize_images = normalize_images
        self.is_dict = isinstance(self.space, spaces.Dict)
        self.parts = {
            key: _part_for(key, part, normalize_images, standardize, (grids or {}).get(key))
            for key, part in leaves(self.space).items()
        }
        self.part_modules = nn.ModuleList(self.parts.values())  # So that their tensors follow the policy's device.

    def network_space(self, without: Collection[str] = ()) -> spaces.Space:
        """Return the space that a feature extractor is built for."""
        if not self.is_dict:
            return self.parts[""].network_space
        return spaces.Dict([(key, part.network_space) for key, part in self.parts.items() if key not in without])

    def part_spaces(self, without: Collection[str] = ()) -> dict[str, spaces.Space]:
        return {key: part.space for key, part in self.parts.items() if key not in without}

    def running_moments(self) -> dict[str, RunningMoments]:
        """Return the statistics of each part that is standardised, by key."""
        return {key: part.moments for key, part in self.parts.items() if isinstance(part, _Standardized)}

    def take_in(self, key: str, values: np.ndarray) -> None:
        """Update the statistics of a part that is standardised, with a batch of its values."""
        part: Any = self.parts[key]
        samples = part.samples(values)
        if len(samples):
            part.moments.update(samples)

    def to_parts(self, obs: Any) -> dict[str, Any]:
        """Return an observation of the flat space, by key. A simple space's one key is empty."""
        return obs if self.is_dict else {"": obs}

    def from_parts(self, parts: dict[str, Any]) -> Any:
        return parts if self.is_dict else parts[""]

    def encode(self, obs: Any) -> Any:
        """Return a batch of observations as the floats that a feature extractor takes."""
        if self.is_dict:
            return {key: self.parts[key].encode(values) for key, values in obs.items()}
        return self.parts[""].encode(obs)

    def find_fault(self, obs: Any, is_cleaned: IsCleaned = None) -> tuple[int, str] | None:
        """Return a batch's first row with NaN, an infinity or an unknown category, and a phrase that describes it."""
        for key, values in self.to_parts(obs).items():
            if (faults := self.parts[key].faults(values)) is not None:
                if is_cleaned and not isinstance(self.parts[key], _Categories) and is_cleaned(obs):
                    continue
                row, *index = np.argwhere(faults)[0].tolist()
                place = (f"[{key!r}]" if key else "") + (str(index) if index else "")
                return row, f"observation{place} is {values[(row, *index)]}, which {self.parts[key].space} does not allow"
        return None

    def to_batch(self, obs: Any, optional_keys: Collection[str] = (), is_cleaned: IsCleaned = None) -> tuple[Any, bool]:
        """Return a user's observation, or batch of them, as a checked batch; and whether it was a batch already.

        It is converted as a `VecEnv` converts it in training: cast to the space's type, and broadcast to its shape.
        """
        given = self._by_key(obs)
        if missing := [key for key in self.parts if key not in given and key not in optional_keys]:
            raise ValueError(f"The observation lacks {missing}. The model's observation space is {self.user_space}.")
        arrays = {key: self._as_array(key, given[key]) for key in self.parts if key not in optional_keys}
        batch_shapes = {key: values.shape[: values.ndim - len(self.parts[key].shape)] for key, values in arrays.items()}
        batch_shape, *others = sorted(set(batch_shapes.values()))
        if others not in ([], [(1,)]):  # One environment may give a part in an array of one.
            raise ValueError(f"The observation's parts are for different numbers of environments: {batch_shapes}.")
        batch = self.from_parts({key: values if batch_shapes[key] else values[None] for key, values in arrays.items()})
        if fault := self.find_fault(batch, is_cleaned):
            raise ValueError(f"In environment {fault[0]}, {fault[1]}.")
        return batch, bool(batch_shape)

    def _by_key(self, obs: Any) -> dict[str, Any]:
        space = self.user_space
        if isinstance(self.space, PaddedList):  # A list of two dicts is no `(obs, info)` pair.
            return {"": obs}
        is_pair = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
        if is_pair and not any(key.startswith("1/") for key in self.parts):
            raise ValueError(
                "Got the `(obs, info)` pair that Gymnasium's `reset()` returns. Unpack it: `obs, info = env.reset()`."
            )
        if not self.is_dict:
            return {"": obs}
        if not isinstance(obs, dict | tuple | list):
            raise TypeError(f"Got an observation of type {type(obs).__name__}, but the model's observation space is {space}.")
        return flatten(space, obs) | obs if isinstance(obs, dict) else flatten(space, tuple(obs))

    def _as_array(self, key: str, value: Any) -> np.ndarray:
        part = self.parts[key]
        name = f"observation[{key!r}]" if key else "The observation"
        value = value.numpy(force=True) if isinstance(value, Tensor) else value
        values = part.space.pad_one_or_each(value, name) if isinstance(part.space, PaddedList) else np.asarray(value)
        if values.dtype == object and all(isinstance(entry, Number | np.bool_) for entry in values.flat):
            values = values.astype(np.float64)  # Such as a row of a pandas table.
        if values.dtype.kind not in "biuf":
            raise TypeError(f"{name} must be numbers, for {part.space}; got {type(value).__name__}.")
        if values.ndim in (3, 4):
            values = maybe_transpose(values, part.space)
        if part.shape not in (values.shape, values.shape[1:]) or not values.size:
            values = _broadcast(values, part.shape, name)
        return _cast(values, part.space)


def _broadcast(values: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return one environment's values in their space's shape."""
    broadcast = np.empty(shape, values.dtype)
    try:
        broadcast[...] = values
    except ValueError:
        batch_shape = ", ".join(["n_envs", *map(str, shape)])
        raise ValueError(f"{name} has shape {values.shape}, but the model takes {shape} or a batch ({batch_shape}).") from None
    return broadcast


def _cast(values: np.ndarray, space: Any) -> np.ndarray:
    """Return a copy in the space's type. torch takes neither read-only arrays nor negative strides."""
    if values.dtype == space.dtype:
        return values.copy()
    with np.errstate(all="ignore"):
        cast = values.astype(space.dtype, "C")
    if cast.dtype.kind == "f" or np.array_equal(cast, values // 1 if is_image_space(space) else values):
        return cast
    return values.copy()  # `VecNormalize` makes fractions of whole numbers, and a category that is wrong must be named.


def _part_for(key: str, space: spaces.Space, normalize_images: bool, standardize: bool | str, grid: Grid | None) -> _Part:
    if not isinstance(space, ARRAY_SPACES):
        raise unreadable(key, space)
    if grid and grid.kinds:
        return _GridOfKinds(space, *bounds_of(space))
    if isinstance(space, _Categorical):
        return _Categories(space)
    is_chosen = holds_floats(space) if standardize == "floats" else standardize
    if isinstance(space, PaddedList) and is_chosen:
        return _StandardizedList(space)
    if isinstance(space, spaces.Box) and is_chosen and grid:
        return _StandardizedGrid(space, grid)
    if isinstance(space, spaces.Box) and is_chosen and not is_large_image(space):
        return _Standardized(space)
    if isinstance(space, spaces.Box) and not space.shape:
        return _Scalar(space)
    return _Image(space) if normalize_images and is_image_space(space) else _Part(space)
