"""The algorithms' mathematics, as pure functions of tensors `[N]`.

`log_ratio` is `log r`, where `r` is an action's probability under the present policy over that under the one that took it.
"""

import math

from torch import Tensor
from torch.nn import functional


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


def lambda_targets(
    rewards: Tensor, values: Tensor, next_values: Tensor, discounts: Tensor, traces: Tensor, n_steps: int
) -> Tensor:
    """Return `G = r + gamma (V(s') + lambda (G' - Q(s', a')))`, the target of Q(lambda) (Harutyunyan et al., 2016).

    `values` are the `Q` of the actions taken. Taking them off leaves a step no blame for an old policy's later mistakes.
    `traces` holds each step's lambda, and is 0 unless the next entry is the next step. No target spans more than `n_steps`.
    """
    errors = total = rewards + discounts * next_values - values
    decays = discounts * traces
    for _ in range(n_steps - 1):
        total = errors.addcmul(decays, total.roll(-1, dims=-1))
    return values + total


def bellman_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Return half the mean squared error of each critic's `values` `[critics, N]`. Beyond 10 it grows only linearly."""
    return len(values) * functional.huber_loss(values, targets.expand_as(values), delta=10)


def soft_policy_loss(values: Tensor, entropy: Tensor, temperature: float) -> Tensor:
    """Return `-mean(Q + alpha H)`, which SAC's actor minimises (Haarnoja et al., 2018)."""
    return -values.add(entropy, alpha=temperature).mean()


def soft_choice_loss(log_probs: Tensor, option_values: Tensor, temperature: float) -> Tensor:
    """Return `alpha` times the cross-entropy from `softmax(Q / alpha)` to a discrete policy. Both tensors are `[N, options]`.

    That softmax minimises `soft_policy_loss` too, but there a policy that is sure of a wrong option has next to no gradient.
    This loss is not enough alone: it counts how often an option is the best, and not how much it loses when it is not.
    """
    return -temperature * ((option_values / max(temperature, 1e-8)).softmax(1) * log_probs).sum(1).mean()
