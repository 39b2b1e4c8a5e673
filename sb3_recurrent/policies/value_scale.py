"""Value normalisation that preserves the critic's outputs (PopArt: van Hasselt et al., 2016)."""

import numpy as np
import torch
from torch import Tensor, nn

# Returns drift as the policy learns, so old ones fade: the past counts for at most this many steps or rollouts, if more.
_MAX_PAST_STEPS, _MAX_PAST_ROLLOUTS = 10_000, 10
_MIN_STD, _MIN_RELATIVE_STD, _TINY = 1e-2, 1e-3, 1e-8
_MOST_GROWTH, _FENCE = 2, 8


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

    def take_in(self, returns: np.ndarray, rewards: np.ndarray, head: nn.Linear) -> float:
        """Update with a rollout, so that one huge reward changes little, and return the deviation that counts it in full.

        The deviation can do little more than double. So it follows large rewards that come again, and soon forgets a glitch.
        """
        returns, old_mean, old_std = returns.astype(float), self.mean.item(), self.std.item()
        _, full_std = self._pooled(returns.mean(), returns.var(), len(returns))
        if self.count == 0:
            returns = _without_outliers(returns, rewards)
        elif old_std > self._floor(0) * 1.01 and full_std > _MOST_GROWTH * old_std:  # At the floor, nothing has happened yet.
            returns = old_mean + (returns - old_mean) * _MOST_GROWTH * old_std / full_std
        self.update(returns.mean(), returns.var(), len(returns), head)
        return max(full_std, self.std.item())

    @torch.no_grad()
    def update(self, mean: float, variance: float, count: int, head: nn.Linear) -> None:
        """Take in the moments of `count` returns, and rescale `head` so that no value in reward units changes."""
        old_mean, old_std = self.mean.item(), self.std.item()
        mean, std = self._pooled(mean, variance, count)
        self.mean.fill_(mean)
        self.std.fill_(max(std, self._floor(mean)))
        self.count.fill_(self._past(count) + count)
        head.weight.mul_(old_std / self.std)
        head.bias.mul_(old_std).add_(old_mean - self.mean).div_(self.std)

    def _pooled(self, mean: float, variance: float, count: int) -> tuple[float, float]:
        """Return the mean and deviation of the past and the new returns together."""
        old_mean, old_std = self.mean.item(), self.std.item()
        weight = count / (self._past(count) + count)
        pooled = (1 - weight) * old_std**2 + weight * variance + weight * (1 - weight) * (mean - old_mean) ** 2
        return old_mean + weight * (mean - old_mean), pooled**0.5

    def _past(self, count: int) -> float:
        return min(self.count.item(), max(_MAX_PAST_STEPS, _MAX_PAST_ROLLOUTS * count))

    def _floor(self, mean: float) -> float:
        return max(_MIN_RELATIVE_STD * abs(mean), _TINY) if self.is_balanced else _MIN_STD


def _without_outliers(returns: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Leave out the returns that are far from most others, by far more than a usual reward."""
    distances = np.abs(returns - np.median(returns))
    usual_reward = np.quantile(np.abs(rewards[rewards != 0]), 0.5, method="lower") if rewards.any() else np.inf
    return returns[distances <= _FENCE * max(np.quantile(distances, 0.75), usual_reward)]
