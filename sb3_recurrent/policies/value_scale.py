"""Value normalisation that preserves the critic's outputs (PopArt: van Hasselt et al., 2016)."""

import numpy as np
import torch
from torch import Tensor, nn

from sb3_recurrent.checks import warn_user

# Returns drift as the policy learns, so old ones fade: the past counts for at most this many steps or rollouts, if more.
_MAX_PAST_STEPS, _MAX_PAST_ROLLOUTS = 10_000, 10
_MIN_STD, _MIN_RELATIVE_STD, _TINY = 1e-2, 1e-3, 1e-8
_FENCE = 1000  # In usual rewards, and at least in units of 1: a goal of 100 among costs of 0.01 is an ordinary task.
_BOUND = 5  # In usual rewards.


class ValueScale(nn.Module):
    """The critic's head predicts `(value - mean) / std`, for a running mean and deviation of the returns.

    With `is_balanced`, for `normalize_value="balanced"`, the deviation's floor does not depend on the rewards' unit.
    """

    is_balanced = False
    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, is_balanced: bool = False) -> None:
        super().__init__()
        self.is_balanced = is_balanced
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("std", torch.tensor(1.0))
        self.register_buffer("count", torch.tensor(0.0))

    @property
    def mode(self) -> bool | str:
        """The value of `normalize_value` that this was built for."""
        return "balanced" if self.is_balanced else True

    def forward(self, normalized: Tensor) -> Tensor:
        return self.mean.addcmul(normalized, self.std)

    def standardized(self, values: Tensor) -> Tensor:
        """Return values in the head's units: the inverse of calling the scale."""
        return (values - self.mean) / self.std

    @torch.no_grad()
    def update(self, mean: float, variance: float, count: int, *heads: nn.Linear) -> None:
        """Take in the moments of `count` returns, and rescale the `heads` so that no value in reward units changes."""
        old_mean, old_std = self.mean.item(), self.std.item()
        past = min(self.count.item(), max(_MAX_PAST_STEPS, _MAX_PAST_ROLLOUTS * count))
        weight = count / (past + count)
        variance = (1 - weight) * old_std**2 + weight * variance + weight * (1 - weight) * (mean - old_mean) ** 2
        mean = old_mean + weight * (mean - old_mean)
        floor = max(_MIN_RELATIVE_STD * abs(mean), _TINY) if self.is_balanced else _MIN_STD
        self.mean.fill_(mean)
        self.std.fill_(max(variance**0.5, floor))
        self.count.fill_(past + count)
        for head in heads:
            head.weight.mul_(old_std / self.std)
            head.bias.mul_(old_std).add_(old_mean - self.mean).div_(self.std)

    def bound_outliers(self, rewards: np.ndarray, starts: np.ndarray) -> None:
        """Bring rare rewards that dwarf all usual ones down to a few times those, in place. Both arrays are `[T, E]`.

        One such reward would set the scale, and bury all others. Bounded, it is still the largest, so the agent seeks or
        avoids it. If it keeps coming, the scale grows with it, until it counts in full.
        """
        is_last = np.zeros(rewards.shape, bool)
        is_last[:-1] = starts[1:]
        fence, bound = self.outlier_limits(rewards, is_last)
        if (np.abs(rewards) > fence).any():
            np.clip(rewards, -bound, bound, out=rewards)
            warn_of_outliers()

    def outlier_limits(self, rewards: np.ndarray, is_last: np.ndarray) -> tuple[float, float]:
        """Return the size beyond which a reward is an outlier among these, and the size that it should count as."""
        sizes, mean = np.abs(rewards), abs(self.mean.item())
        std = self.std.item() if self.count > 0 else 0  # Before the first update it says nothing about the rewards' unit.
        # A size is usual if 1% of the steps have it, or half of those that pay anything, or 5% of those that end an episode.
        groups = [(sizes, 0.99), (sizes[sizes > 0], 0.5), (sizes[is_last], 0.95)]
        # The deviation votes too, so that a single reward is no majority.
        usual = max(std, *(np.quantile(np.append(group, std), share, method="lower") for group, share in groups))
        fence = _FENCE * max(usual, mean, 1)
        # A step's return is about half of its episode's, and a goal must outweigh the costs of a whole one.
        return float(fence), float(max(_BOUND * usual, 2 * mean, sizes[sizes <= fence].max(initial=0)) or 1)


def warn_of_outliers() -> None:
    warn_user(
        f"A few rewards are over {_FENCE:,} times the usual ones. While they are rare, they count as only a few times. "
        "If they are glitches, mend the environment. If they are meant in full, make them smaller."
    )
