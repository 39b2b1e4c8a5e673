"""A running mean and deviation that rare huge readings do not move. They are saved with a policy's weights."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LIMIT = 10.0
"""No standardised value is larger than this."""
_KNEE = 5.0

_FENCE = 8  # A value is an outlier beyond this many reaches: for a normal distribution, 16 deviations.
_RARE_SHARE, _FIRST_RARE_SHARE = 0.05, 0.25  # The first batch has no history to be compared with, so it is trusted less.
_STEPS_PER_DOUBLING = 512
_SCALES_PER_REACH = 32
_FAR_FROM_ZERO = 4096  # In reaches. There float32 has about three digits left for what varies.
_FARTHEST = 2**62  # Of an origin, which int64 must hold too.
_LEAST_CHANGE = 1e-14  # A simulator's zero may jitter by as much.

_WIDE_TYPES = {torch.float64: torch.float64, torch.uint64: torch.float64}
_WIDE_TYPES |= dict.fromkeys([torch.int64, torch.int32, torch.uint32], torch.int64)


@cache
def exact_type(dtype: Any) -> type[np.generic]:
    """Return float32 if it holds every number of this NumPy type, and otherwise int64 or float64."""
    return next((wide for wide in (np.float32, np.int64) if np.can_cast(dtype, wide)), np.float64)


class RunningMoments(nn.Module):
    """Standardises values, entry by entry, by the mean and deviation of those that `update` has been given.

    Each entry also has a *reach*: how far from the mean its values usually go. The reach at most doubles or halves in one
    update, so it follows a lasting change and not a burst. Values far beyond it are left out of the statistics. It also
    bounds the scale from below, for an entry that has been constant and so has no deviation.
    """

    origin: Tensor
    """Where `mean` is counted from. It is 0, except for entries so far from 0 that float32 would lose what varies."""
    mean: Tensor
    std: Tensor
    """What values are divided by: `measured_std`, or the floor that `reach` sets."""
    measured_std: Tensor
    reach: Tensor
    count: Tensor
    knee: Tensor
    """The standardised size beyond which `compressed` grows only logarithmically."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.tensor(0))
        for name in "origin", "measured_std", "reach":
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("knee", torch.tensor(_KNEE))

    def forward(self, values: Tensor) -> Tensor:
        dtype = _WIDE_TYPES.get(values.dtype, torch.float32)
        centered = (values.to(dtype) - self.origin.to(dtype)).to(self.mean.dtype) - self.mean
        return centered / self.std

    def compressed(self, standardized: Tensor) -> Tensor:
        """Bring standardised values within `LIMIT`. Clipping would make all rare large values alike, whatever they mean."""
        inner = standardized.clamp(-self.knee, self.knee)
        excess = standardized - inner
        return (inner + 0.5 * excess.sign() * excess.abs().log1p()).clamp(-LIMIT, LIMIT)

    @torch.no_grad()
    def update(self, values: np.ndarray) -> None:
        """Take in `values` `[N, ...]`."""
        n_new, n_old = len(values), int(self.count)
        buffers = self.origin, self.mean, self.measured_std, self.reach
        origin, mean, std, reach = (buffer.cpu().double().numpy().ravel() for buffer in buffers)
        rows = np.ascontiguousarray(values.reshape(n_new, -1).T, exact_type(values.dtype))  # One row for each entry.
        if rows.dtype.kind == "f":  # A user's extractor may clean entries that are not finite.
            rows = np.where(np.isfinite(rows), rows, (origin + mean).astype(rows.dtype)[:, None])
        median = np.partition(rows, n_new // 2)[:, n_new // 2]
        n_varying = _n_varying(rows, median)

        if n_old == 0:
            reach = _first_reach(rows, median, n_varying)
            unit = np.where(n_varying > _FIRST_RARE_SHARE * n_new, reach, np.minimum(reach, 1))  # It may yet move finely.
            origin = np.where(np.abs(median) > _FAR_FROM_ZERO * unit, median, 0).clip(-_FARTHEST, _FARTHEST).astype(np.float32)
            mean = _from_origin(median, origin)
        deviations = _from_origin(rows, origin[:, None]) - mean[:, None]
        if n_old > 0:
            reach = _next_reach(reach, deviations, n_varying, was_constant=std == 0)

        is_usual = np.abs(deviations) <= _FENCE * np.maximum(reach, std)[:, None]
        deviations = np.where(is_usual, deviations, 0)
        weight = 1 / np.maximum(n_old + is_usual.sum(1), 1)  # Of each value.
        shift = weight * deviations.sum(1)
        variance = weight * (n_old * std**2 + np.square(deviations).sum(1)) - shift**2
        results = origin, mean + shift, np.sqrt(variance.clip(min=0)), reach
        for buffer, result in zip(buffers, results, strict=True):
            buffer.copy_(torch.from_numpy(result).float().reshape(buffer.shape))
        self.std.copy_(self.measured_std.maximum(self.reach / _SCALES_PER_REACH))
        self.count += n_new

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        complete_old_moments(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        complete_old_moments(state["_buffers"], "")
        super().__setstate__(state)


def complete_old_moments(tensors: dict[str, Any], prefix: str) -> None:
    """Add what a `RunningMoments` of release 0.2 lacks, with the values under which it standardises as it did."""
    std = tensors.get(f"{prefix}std")
    if isinstance(std, Tensor):
        added = {"origin": torch.zeros_like(std), "measured_std": std.clone(), "reach": 2 * std, "knee": std.new_tensor(LIMIT)}
        for name, value in added.items():
            tensors.setdefault(prefix + name, value)


def _from_origin(values: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Subtract in the values' own type, as `forward` does, and return float64."""
    dtype = np.int64 if values.dtype.kind == "i" else np.float64
    return (values - origin.astype(dtype)).astype(np.float64)


def _n_varying(rows: np.ndarray, median: np.ndarray) -> np.ndarray:
    """Count the values in each row that differ from its median by more than rounding explains."""
    rounding = 2 * np.finfo(rows.dtype).eps * np.abs(median) if rows.dtype.kind == "f" else np.zeros(len(rows))
    return (np.abs(_from_origin(rows, median[:, None])) > np.maximum(rounding, _LEAST_CHANGE)[:, None]).sum(1)


def _usual_reach(deviations: np.ndarray, n_varying: np.ndarray, rare_share: float) -> np.ndarray:
    """Return each row's largest deviation, apart from its rare ones. Flags are rare, so half of what varies stays."""
    n_rare = np.minimum(np.ceil(rare_share * deviations.shape[1]).astype(int), n_varying // 2)
    return np.sort(np.abs(deviations))[np.arange(len(deviations)), -1 - n_rare]


def _first_reach(rows: np.ndarray, median: np.ndarray, n_varying: np.ndarray) -> np.ndarray:
    """An entry that has not shown its unit is measured against its own size, or against 1."""
    reach = _usual_reach(_from_origin(rows, median[:, None]), n_varying, _FIRST_RARE_SHARE)
    assumed = _SCALES_PER_REACH * np.abs(median).clip(1, np.finfo(np.float32).max / _SCALES_PER_REACH)
    is_sparse = n_varying <= _FIRST_RARE_SHARE * rows.shape[1]
    return np.select([n_varying < 2, is_sparse], [assumed, np.minimum(reach, assumed)], reach)


def _next_reach(reach: np.ndarray, deviations: np.ndarray, n_varying: np.ndarray, was_constant: np.ndarray) -> np.ndarray:
    """Move towards the batch's reach. A batch in which an entry stood still says nothing about how finely it moves."""
    factor = 2 ** min(deviations.shape[1] / _STEPS_PER_DOUBLING, 1)
    # A flag that is raised for the first time, by as much as the unit that was assumed, stands out at once.
    least = np.where(n_varying > 0, reach / np.where(was_constant, _SCALES_PER_REACH, factor), reach)
    return _usual_reach(deviations, n_varying, _RARE_SHARE).clip(least, reach * factor)
