"""Between an action space and the network: `start` offsets, bounds, squashing, flattening and mixed spaces.

The network's actions are `[N, A]`, with categories counted from 0 and continuous values unclipped. A mixed space lays
its parts side by side in the space's own order.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_recurrent.envs.paths import leaves, unflatten
from sb3_recurrent.running_moments import exact_type
from sb3_recurrent.sequences import offsets
from sb3_recurrent.spaces.distributions import ActionDistribution, Bernoulli, Categorical, Combinations, Gaussian, Joint

# Squashed actions stay inside the bounds, which are infinitely far away before the tanh.
_LARGEST_SQUASHED = 0.999
_WIDE, _MEANINGLESS, _MEANINGLESS_ON_ONE_SIDE = 10, 1e5, 1e8
_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_EXPONENT = 80  # float32 ends near 88.

Array = TypeVar("Array", Tensor, np.ndarray)


class _Part(nn.Module, ABC):
    """One simple space. `choices` has the number of options in each of its columns, if they are discrete."""

    def __init__(self, space: spaces.Space, choices: Sequence[int], n_outputs: int) -> None:
        super().__init__()
        self.space, self.choices, self.n_outputs = space, list(choices), n_outputs
        self.shape = space.shape or ()
        self.width = int(np.prod(self.shape))

    @abstractmethod
    def distribution(self, outputs: Tensor, log_std: Any, mask: Tensor | None) -> ActionDistribution: ...

    @abstractmethod
    def decode(self, actions: Tensor) -> Tensor:
        """Return the network's `[N, width]` as the values that the environment takes."""

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """Return the environment's values as the network's `[N, width]`: the inverse of `decode`."""

    @abstractmethod
    def code(self, actions: Tensor) -> Tensor:
        """Return the network's `[N, width]` as `n_outputs` floats of about unit size, for the network to read."""

    def to_array(self, actions: Tensor) -> np.ndarray:
        return self.decode(actions).cpu().numpy().astype(self.space.dtype).reshape(-1, *self.shape)


class _Categories(_Part):
    start: Tensor
    is_joint = False

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete, is_joint: bool) -> None:
        choices = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        super().__init__(space, choices, sum(choices))
        self.has_offset, self.is_joint = bool(np.any(space.start)), is_joint and self.width > 1
        self.register_buffer("start", torch.tensor(np.ravel(space.start).tolist()), persistent=False)

    def distribution(self, outputs: Tensor, log_std: Any, mask: Tensor | None) -> ActionDistribution:
        if self.width == 1:
            return Categorical(outputs, mask)
        if self.is_joint:
            return Combinations(outputs, self.choices, mask)
        masks = _split(mask, self.choices)
        return Joint(list(map(Categorical, outputs.split(self.choices, dim=1), masks)), [1] * self.width)

    def decode(self, actions: Tensor) -> Tensor:
        return actions.long() + self.start if self.has_offset else actions.long()

    def encode(self, values: Tensor) -> Tensor:
        return values - self.start

    def code(self, actions: Tensor) -> Tensor:
        if self.width == 1:
            return (actions == torch.arange(self.n_outputs, device=actions.device)).float()
        codes = [actions[:, column, None] == torch.arange(n, device=actions.device) for column, n in enumerate(self.choices)]
        return torch.cat(codes, dim=1).float()


class _Bits(_Part):
    def __init__(self, space: spaces.MultiBinary) -> None:
        n_bits = int(np.prod(space.shape))
        super().__init__(space, [2] * n_bits, n_bits)

    def distribution(self, outputs: Tensor, log_std: Any, mask: Tensor | None) -> ActionDistribution:
        return Bernoulli(outputs, mask)

    def decode(self, actions: Tensor) -> Tensor:
        return actions.long()

    def encode(self, values: Tensor) -> Tensor:
        return values

    def code(self, actions: Tensor) -> Tensor:
        return actions.to(torch.float32, copy=True)


class _Continuous(_Part):
    low: Tensor
    high: Tensor
    """The bounds in float32, for the network's own view of an action."""

    def __init__(self, space: spaces.Box, is_squashed: bool) -> None:
        super().__init__(space, [], int(np.prod(space.shape)))
        self.is_squashed, self.is_whole = is_squashed, not np.issubdtype(space.dtype, np.floating)
        if np.any(self.bounds[0] > self.bounds[1]):
            raise ValueError(f"The bounds of {space} are too close together for their size. Count the action from 0.")
        for name, bound in zip(("low", "high"), self.bounds, strict=True):
            self.register_buffer(name, torch.tensor(bound.clip(-_LARGEST, _LARGEST), dtype=torch.float32), persistent=False)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds `[width]` that the environment's actions are computed with: in float64, unless float32 holds them."""
        space: Any = self.space
        dtype = np.float32 if exact_type(space.dtype) is np.float32 else np.float64
        low, high = space.low.ravel().astype(dtype), space.high.ravel().astype(dtype)
        # Even float64 rounds the largest whole numbers, and that must be inwards. Python compares them exactly.
        low = np.where(low.astype(object) < space.low.ravel().astype(object), np.nextafter(low, np.inf), low)
        high = np.where(high.astype(object) > space.high.ravel().astype(object), np.nextafter(high, -np.inf), high)
        return np.nan_to_num(low, neginf=-_LARGEST), np.nan_to_num(high, posinf=_LARGEST)

    def distribution(self, outputs: Tensor, log_std: Any, mask: Tensor | None) -> ActionDistribution:
        return Gaussian(outputs, log_std)

    def decode(self, actions: Tensor) -> Tensor:
        low, high = map(torch.from_numpy, self.bounds)
        return self.within(actions.cpu().to(torch.promote_types(actions.dtype, low.dtype)), low, high)

    def within(self, actions: Array, low: Array, high: Array) -> Array:
        """Scale, clip and round the network's actions to these bounds."""
        actions = (low + 0.5 * (actions + 1) * (high - low) if self.is_squashed else actions).clip(low, high)
        return actions.round() if self.is_whole else actions

    def is_scalable(self) -> bool:
        return bool((2 * (self.high - self.low)).isfinite().all())

    def encode(self, values: Tensor) -> Tensor:
        if not self.is_squashed:
            return values
        return _in_unit_range(values, self.low, self.high).clamp(-_LARGEST_SQUASHED, _LARGEST_SQUASHED)

    def code(self, actions: Tensor) -> Tensor:
        return self.code_within(actions, self.low, self.high)

    def code_within(self, actions: Array, low: Array, high: Array) -> Array:
        return _in_unit_range(self.within(actions, low, high), low, high)


class _Unbounded(_Continuous):
    """A Box that is not scaled, with entries that lack a bound. The network reads those on a logarithmic scale."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space, is_squashed=False)
        self.is_open = _is_open(space)

    def is_scalable(self) -> bool:
        return bool((2 * (self.high - self.low)).isfinite()[~self.is_open].all())

    def code_within(self, actions: Array, low: Array, high: Array) -> Array:
        library, is_open = _beside(actions, self.is_open)
        values = self.within(actions, low, high)
        return library.where(is_open, library.arcsinh(values), _in_unit_range(values, low, high))


class _Logarithmic(_Continuous):
    """A scaled Box whose `is_wide` entries have no bounds, or bounds far from 0, which often only stand for "any".

    The action for the network's `u` is then `sinh(k u)`: fine near 0, and still reaching the bounds. Bounds from 100,000 on
    say nothing about the scale, so they get the curve of 100. If a single bound rules 0 out, the curve starts there.
    """

    def __init__(self, space: spaces.Box, is_wide: np.ndarray) -> None:
        super().__init__(space, is_squashed=True)
        self.origin = np.where(_is_open(space), np.clip(0, *self.bounds), 0).astype(np.float32)
        reach = np.maximum(-self.bounds[0], self.bounds[1]).clip(min=1)
        reach = np.where(reach < _MEANINGLESS, reach, 100)
        self.steepness = np.where(is_wide, np.arcsinh(reach), 0).astype(np.float32)
        """`k` of each entry. It is 0 for one that is scaled evenly."""

    def within(self, actions: Array, low: Array, high: Array) -> Array:
        library, steepness, origin = _beside(actions, self.steepness, self.origin)
        growth = library.exp((steepness * actions).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))  # ONNX lacks float64's sinh.
        evenly = low + (actions.clip(-1, 1) + 1) * (high / 2 - low / 2)
        actions = library.where(steepness > 0, origin + (growth - 1 / growth) / 2, evenly).clip(low, high)
        return actions.round() if self.is_whole else actions

    def is_scalable(self) -> bool:
        return bool((2 * (self.high - self.low)).isfinite()[self.steepness == 0].all())

    def encode(self, values: Tensor) -> Tensor:
        return self._straightened(values, super().encode(values))

    def code_within(self, actions: Array, low: Array, high: Array) -> Array:
        values = self.within(actions, low, high)
        return self._straightened(values, _in_unit_range(values, low, high))

    def _straightened(self, values: Array, evenly: Array) -> Array:
        """Return the network's actions for these values, given those of the entries that are scaled `evenly`."""
        library, steepness, origin = _beside(values, self.steepness, self.origin)
        return library.where(steepness > 0, library.arcsinh(values - origin) / (steepness + (steepness == 0)), evenly)


def _beside(values: Array, *constants: np.ndarray) -> tuple[Any, ...]:
    """Return torch or NumPy, whichever `values` belong to, and the constants in its form."""
    if isinstance(values, Tensor):
        return torch, *(torch.tensor(constant, device=values.device) for constant in constants)
    return np, *constants


def _is_open(space: spaces.Box) -> np.ndarray:
    """Return which entries lack a bound."""
    return (np.isinf(space.low) | np.isinf(space.high)).ravel()


def _is_wide(space: spaces.Box) -> np.ndarray:
    """Return which entries reach far to both sides of 0, or from about 0 to a bound that nobody means."""
    below, above = -space.low.ravel().astype(float), space.high.ravel().astype(float)
    nearer, farther = np.minimum(below, above), np.maximum(below, above)
    return (nearer >= _WIDE) | ((nearer >= -1) & (farther >= _MEANINGLESS_ON_ONE_SIDE))


def has_wide_range(space: spaces.Space) -> bool:
    """Return whether `scale_actions="log"` puts any entry of an action on that scale."""
    return any(isinstance(part, spaces.Box) and (_is_open(part) | _is_wide(part)).any() for part in leaves(space).values())


def _in_unit_range(values: Array, low: Array, high: Array) -> Array:
    return (values - low) / (high / 2 - low / 2 + (high == low)) - 1  # In halves, since the range may overflow.


def _part_for(key: str, space: spaces.Space, is_squashed: bool, is_logarithmic: bool, is_joint: bool) -> _Part:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _Categories(space, is_joint)
    if isinstance(space, spaces.MultiBinary):
        return _Bits(space)
    if isinstance(space, spaces.Box):
        is_wide = _is_open(space) | (is_logarithmic & _is_wide(space))
        if not is_wide.any():
            return _Continuous(space, is_squashed)
        return _Logarithmic(space, is_wide) if is_squashed else _Unbounded(space)
    place = f", as under the key {key!r}," if key else ""
    raise TypeError(
        f"Actions of {space}{place} are not supported. Use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of "
        "them."
    )


def _split(tensor: Tensor | None, widths: list[int]) -> Sequence[Tensor | None]:
    return [None] * len(widths) if tensor is None else tensor.split(widths, dim=-1)


class ActionAdapter(nn.Module):
    """An action space as the network sees it: simple parts side by side.

    With `is_squashed`, the network's continuous actions from -1 to 1 stand for the range between the space's bounds, and with
    `is_logarithmic` wide ranges are on that scale. With `is_joint`, the head has a logit for each combination of categories.
    """

    def __init__(
        self, space: spaces.Space, is_squashed: bool = False, is_logarithmic: bool = False, is_joint: bool = False
    ) -> None:
        super().__init__()
        self.space = space
        self.is_mixed = isinstance(space, spaces.Dict | spaces.Tuple)
        self.parts = {key: _part_for(key, part, is_squashed, is_logarithmic, is_joint) for key, part in leaves(space).items()}
        if not self.parts:
            raise ValueError(f"The action space {space} is empty.")
        self.part_modules = nn.ModuleList(self.parts.values())  # So that their tensors follow the policy's device.
        self.widths = [part.width for part in self.parts.values()]
        self.continuous_widths = [0 if part.choices else part.width for part in self.parts.values()]
        self.choices = [n for part in self.parts.values() for n in part.choices]
        """The number of options in each discrete column. A mask has one entry for each option."""
        self.first_options = offsets(np.array(self.choices, dtype=np.int64))
        """Where each discrete column's entries begin in a mask."""

    @property
    def sb3_space(self) -> spaces.Space:
        """A space that SB3 takes, for which it builds a head with the right number of outputs."""
        if self.is_mixed:
            return spaces.Box(-1, 1, (self.code_size,))
        if isinstance(self.space, spaces.MultiDiscrete):
            return spaces.MultiDiscrete(self.choices)
        return spaces.MultiBinary(self.widths[0]) if isinstance(self.space, spaces.MultiBinary) else self.space

    @property
    def device(self) -> torch.device:
        """Where the tensors that it is given must be."""
        return next(self.buffers(), torch.empty(0)).device

    @property
    def code_size(self) -> int:
        return sum(part.n_outputs for part in self.parts.values())

    @property
    def stored_space(self) -> spaces.Box:
        """The shape and type of the network's actions."""
        dtype = np.int64 if all(isinstance(part, _Categories) for part in self.parts.values()) else np.float32
        return spaces.Box(-np.inf, np.inf, (sum(self.widths),), dtype)

    def require_scalable(self) -> None:
        """Raise an error for bounds that overflow float32 when they are mapped to -1 and 1."""
        for part in self.parts.values():
            if isinstance(part, _Continuous) and not part.is_scalable():
                raise ValueError(f"The range of {part.space} is too wide to scale. Give the Box the range that makes sense.")

    def distribution(self, outputs: Tensor, log_std: Tensor | None, masks: Tensor | None) -> ActionDistribution:
        """Return the distribution that the head's `outputs` stand for, over legal actions only."""
        if not self.is_mixed:
            return self.parts[""].distribution(outputs, log_std, masks)
        parts = self.parts.values()
        shares = zip(
            outputs.split([part.n_outputs for part in parts], dim=1),
            _split(log_std, self.continuous_widths),
            _split(masks, [sum(part.choices) for part in parts]),
            strict=True,
        )
        return Joint([part.distribution(*share) for part, share in zip(parts, shares, strict=True)], self.widths)

    def shaped(self, actions: Array) -> Array:
        """Return the network's actions in the space's shape, as SB3's policies and callbacks have them."""
        return actions if self.is_mixed else actions.reshape(-1, *self.parts[""].shape)

    def decode(self, actions: Tensor) -> dict[str, Tensor]:
        """Return the environment's values `[N, *shape]` for each part, by path. A simple space's one path is empty."""
        columns = actions.split(self.widths, dim=1) if self.is_mixed else [actions]
        return {
            key: part.decode(column).reshape(-1, *part.shape)
            for (key, part), column in zip(self.parts.items(), columns, strict=True)
        }

    def code(self, actions: Tensor) -> Tensor:
        """Return the actions `[N, A]` as an input `[N, code_size]`: one-hot categories, bits, and the rest from -1 to 1."""
        if not self.is_mixed:
            return self.parts[""].code(actions)
        columns = actions.split(self.widths, dim=1)
        return torch.cat([part.code(column) for part, column in zip(self.parts.values(), columns, strict=True)], dim=1)

    def to_env(self, actions: Tensor) -> np.ndarray:
        """Return what a `VecEnv` takes: entry `e` is environment `e`'s action, in the space's own form."""
        if not self.is_mixed:
            return self.parts[""].to_array(actions)
        columns = zip(self.parts.items(), actions.split(self.widths, dim=1), strict=True)
        values = {key: part.to_array(column) for (key, part), column in columns}
        env_actions = np.empty(len(actions), dtype=object)
        for env in range(len(actions)):
            # A Discrete's value is a scalar, but a Box of shape () holds an array.
            row = {key: part[env] if self.parts[key].choices else part[env, ...] for key, part in values.items()}
            env_actions[env] = unflatten(self.space, row)
        return env_actions

    def unbatched(self, env_actions: np.ndarray) -> Any:
        """Return the action in `to_env`'s result for one environment."""
        return env_actions[0] if self.is_mixed else env_actions.squeeze(0)

    def encode(self, values: dict[str, Tensor]) -> Tensor:
        """Return the environment's values, given by path, as the network's actions `[N, A]`: the inverse of `decode`."""
        return torch.cat([part.encode(values[key].reshape(-1, part.width)) for key, part in self.parts.items()], dim=1)
