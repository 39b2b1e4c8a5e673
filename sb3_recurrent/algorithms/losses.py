"""The algorithms' mathematics, as pure functions of tensors `[N]`.

`log_ratio` is `log r`, where `r` is an action's probability under the present policy over that under the one that took it.
"""

import math

from torch import Tensor


def policy_gradient_loss(log_prob: Tensor, advantages: Tensor) -> Tensor:
    """Return `-mean(A log p)`, whose gradient is minus the policy gradient (Williams, 1992)."""
    return -(advantages * log_prob).mean()


def surrogate(log_ratio: Tensor, advantages: Tensor) -> Tensor:
    """Return `mean(r A)`, the objective that TRPO maximises (Schulman et al., 2015)."""
    return (log_ratio.exp() * advantages).mean()


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """Return `mean(min(r A, clip(r, 1 - e, 1 + e) A))`, the objective that PPO maximises (Schulman et al., 2017).

    That minimum is `min(r A, A + e |A|)`: a step can gain at most the share `e` of its advantage's size.
    """
    if clip_range == math.inf:
        return surrogate(log_ratio, advantages)
    return (log_ratio.exp() * advantages).clamp(max=advantages.add(advantages.abs(), alpha=clip_range)).mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """Return `mean(r - 1 - log r)`, an estimate of `KL(old || new)` that is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()
