"""Action distributions in few operations, over actions stored as `[N, A]`. They draw from the generator they are given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.distributions import Distribution, TanhBijector, kl_divergence
from torch import Tensor
from torch.nn import functional

from sb3_recurrent.memory.action_history import options_of_combinations

# Far enough down that its probability is exactly 0, and finite so that 0 * log(0) is 0 too.
ILLEGAL_LOGIT = -1e9
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_TINY = torch.finfo(torch.float32).tiny


class Noise(NamedTuple):
    """Where a sample's randomness comes from."""

    generator: torch.Generator | None = None
    """`None` is torch's global one."""
    exploration: Any = None
    """gSDE's matrices, `[E, latent, A]` or one `[latent, A]` for all."""
    normal: Any = None
    """An array `[E, A]` of standard normal numbers for a `Gaussian` to use, in place of new ones."""


def positive_uniform(out: Tensor, noise: Noise) -> Tensor:
    """Fill `out` from (0, 1). An exact 0 would rule out an option, even the only legal one."""
    return out.uniform_(_TINY, 1, generator=noise.generator)


def _uniform_from(normal: Tensor) -> Tensor:
    """Return the normal distribution's quantiles, far enough below 1 that rounding cannot reach it."""
    return (0.5 + 0.5 * torch.erf(normal / math.sqrt(2))).clamp(0.0, 1 - 1e-6)


class ActionDistribution(ABC):
    """One distribution for each of `N` steps. Actions are `[N, A]`; the other results are `[N]`."""

    @abstractmethod
    def sample(self, noise: Noise) -> Tensor:
        """Draw an action for each step, from `noise.generator`."""

    @abstractmethod
    def mode(self) -> Tensor:
        """Return the likeliest actions."""

    def from_normal(self, normal: Tensor) -> Tensor:
        """Return the sample that standard normal numbers `[N, A]` stand for. This is how an exported agent samples."""
        raise TypeError(f"A {type(self).__name__} has no `from_normal`, so only its likeliest actions can be exported.")

    @abstractmethod
    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-probability, or log-density, of each step's action."""

    @abstractmethod
    def entropy(self) -> Tensor | None:
        """Return the entropy, or `None` if it has no closed form."""

    @abstractmethod
    def kl_divergence(self, other: Any) -> Tensor:
        """Return `KL(self || other)`, for another distribution from the same policy."""


class Categorical(ActionDistribution):
    """One of several options, from `logits` `[N, options]`. Those where `mask` is false get the probability 0."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        self._logits = logits if mask is None else torch.where(mask, logits, ILLEGAL_LOGIT)

    @cached_property
    def log_probs(self) -> Tensor:
        return self._logits.log_softmax(1)

    def sample(self, noise: Noise) -> Tensor:
        """Draw `argmax(p / e)`, which is distributed as `p` if each `e` is exponential. With `u` uniform, `e = -log(u)`."""
        log_uniform = positive_uniform(torch.empty_like(self.log_probs), noise).log_()
        return (self.log_probs.exp() / log_uniform).argmin(1, keepdim=True)

    def from_normal(self, normal: Tensor) -> Tensor:
        cumulative = self.log_probs.exp().cumsum(1)
        return (cumulative <= _uniform_from(normal) * cumulative[:, -1:]).long().sum(1, keepdim=True)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(1, keepdim=True)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(1, actions.long()).squeeze(1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(1)

    def kl_divergence(self, other: "Categorical") -> Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum(1)


class Bernoulli(ActionDistribution):
    """Independent bits. A mask `[N, 2 * A]` says for each bit whether 0 and whether 1 is legal."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        if mask is not None:
            logits = torch.where(mask[:, 1::2], torch.where(mask[:, 0::2], logits, -ILLEGAL_LOGIT), ILLEGAL_LOGIT)
        self.logits = logits

    def sample(self, noise: Noise) -> Tensor:
        return torch.empty_like(self.logits).uniform_(generator=noise.generator).lt_(self.logits.sigmoid())

    def from_normal(self, normal: Tensor) -> Tensor:
        return (_uniform_from(normal) < self.logits.sigmoid()).to(self.logits.dtype)

    def mode(self) -> Tensor:
        return (self.logits > 0).to(self.logits.dtype)

    def log_prob(self, actions: Tensor) -> Tensor:
        return functional.logsigmoid((2 * actions - 1) * self.logits).sum(1)

    def entropy(self) -> Tensor:
        return self._cross_entropy(self)

    def kl_divergence(self, other: "Bernoulli") -> Tensor:
        return self._cross_entropy(other) - self.entropy()

    def _cross_entropy(self, other: "Bernoulli") -> Tensor:
        ones, zeros = ((sign * self.logits).sigmoid() * functional.logsigmoid(sign * other.logits) for sign in (1, -1))
        return -(ones + zeros).sum(1)


class Gaussian(ActionDistribution):
    """Independent normals; `log_std` is `[A]` or `[N, A]`."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self, noise: Noise) -> Tensor:
        if noise.normal is None:
            normal = torch.empty_like(self.mean).normal_(generator=noise.generator)
        else:
            normal = self.mean.new_tensor(noise.normal)
        return self.mean.addcmul(normal, self.log_std.exp())

    def from_normal(self, normal: Tensor) -> Tensor:
        return self.mean + normal * self.log_std.exp()

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        deviations = (actions - self.mean) / self.log_std.exp()
        return -_HALF_LOG_TWO_PI * self.mean.shape[1] - self.log_std.addcmul(deviations, deviations, value=0.5).sum(1)

    def entropy(self) -> Tensor:
        return self.log_std.expand_as(self.mean).sum(1) + (0.5 + _HALF_LOG_TWO_PI) * self.mean.shape[1]

    def kl_divergence(self, other: "Gaussian") -> Tensor:
        log_ratio = self.log_std - other.log_std
        distance = (self.mean - other.mean) / other.log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + distance.square() - 1) - log_ratio).sum(1)


class StateDependentGaussian(Gaussian):
    """gSDE: the noise is `latent @ exploration`, for a matrix whose entries have the deviations `weight_std`."""

    def __init__(self, mean: Tensor, latent: Tensor, weight_std: Tensor, epsilon: float) -> None:
        self.mean, self.latent, self.weight_std, self.epsilon = mean, latent.detach(), weight_std, epsilon

    @cached_property
    def log_std(self) -> Tensor:  # type: ignore[override]
        return 0.5 * (self.latent.square() @ self.weight_std.square() + self.epsilon).log()

    def sample(self, noise: Noise) -> Tensor:
        return self.mean + (self.latent.unsqueeze(1) @ noise.exploration).squeeze(1)


class Squashed(ActionDistribution):
    """The tanh of a Gaussian."""

    def __init__(self, gaussian: Gaussian, bijector: TanhBijector) -> None:
        self.gaussian, self.bijector = gaussian, bijector

    def sample(self, noise: Noise) -> Tensor:
        return self.gaussian.sample(noise).tanh()

    def sample_with_entropy(self, noise: Noise) -> tuple[Tensor, Tensor]:
        """Draw actions, and estimate the entropy from them. Both stay differentiable where the tanh rounds to 1."""
        unsquashed = self.gaussian.sample(noise)
        log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
        return unsquashed.tanh(), self.gaussian.entropy() + log_slope.sum(1)

    def from_normal(self, normal: Tensor) -> Tensor:
        return self.gaussian.from_normal(normal).tanh()

    def mode(self) -> Tensor:
        return self.gaussian.mode().tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        unsquashed = self.bijector.inverse(actions)
        return self.gaussian.log_prob(unsquashed) - self.bijector.log_prob_correction(unsquashed).sum(1)

    def entropy(self) -> None:
        return None

    def kl_divergence(self, other: "Squashed") -> Tensor:
        return self.gaussian.kl_divergence(other.gaussian)


class Joint(ActionDistribution):
    """Independent parts side by side, each `widths[i]` columns of the action."""

    def __init__(self, parts: Sequence[ActionDistribution], widths: Sequence[int]) -> None:
        self.parts, self.widths = parts, list(widths)

    def sample(self, noise: Noise) -> Tensor:
        normals = [None] * len(self.parts) if noise.normal is None else np.split(noise.normal, np.cumsum(self.widths)[:-1], 1)
        samples = [part.sample(noise._replace(normal=normal)) for part, normal in zip(self.parts, normals, strict=True)]
        return torch.cat(samples, dim=1)

    def from_normal(self, normal: Tensor) -> Tensor:
        columns = normal.split(self.widths, dim=1)
        return torch.cat([part.from_normal(column) for part, column in zip(self.parts, columns, strict=True)], dim=1)

    def mode(self) -> Tensor:
        return torch.cat([part.mode() for part in self.parts], dim=1)

    def log_prob(self, actions: Tensor) -> Tensor:
        columns = actions.split(self.widths, dim=1)
        return _total([part.log_prob(column) for part, column in zip(self.parts, columns, strict=True)])

    def entropy(self) -> Tensor | None:
        entropies = [entropy for part in self.parts if (entropy := part.entropy()) is not None]
        return _total(entropies) if len(entropies) == len(self.parts) else None

    def kl_divergence(self, other: "Joint") -> Tensor:
        return _total([part.kl_divergence(theirs) for part, theirs in zip(self.parts, other.parts, strict=True)])


class Combinations(ActionDistribution):
    """Several columns of categories that are chosen together, from `logits` with one entry for each combination.

    The last column changes fastest among them. A `mask` has an entry for each option of each column, as for `Joint`.
    """

    def __init__(self, logits: Tensor, choices: Sequence[int], mask: Tensor | None = None) -> None:
        self.choices = list(choices)
        options = torch.tensor(options_of_combinations(choices).T, device=logits.device)
        self._table = options - options[0]
        self._strides = self._table.new_tensor([math.prod(choices[column + 1 :]) for column in range(len(choices))])
        self.categorical = Categorical(logits, None if mask is None else mask[:, options].all(2))

    def sample(self, noise: Noise) -> Tensor:
        return self._table[self.categorical.sample(noise).squeeze(1)]

    def from_normal(self, normal: Tensor) -> Tensor:
        return self._table[self.categorical.from_normal(normal[:, :1]).squeeze(1)]

    def mode(self) -> Tensor:
        return self._table[self.categorical.mode().squeeze(1)]

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.categorical.log_prob((actions.long() * self._strides).sum(1, keepdim=True))

    def entropy(self) -> Tensor:
        return self.categorical.entropy()

    def kl_divergence(self, other: "Combinations") -> Tensor:
        return self.categorical.kl_divergence(other.categorical)


class FromSb3(ActionDistribution):
    """A distribution of the user's own, in SB3's interface. It samples from torch's global generator."""

    def __init__(self, distribution: Distribution, is_scalar: bool) -> None:
        self.distribution, self.is_scalar = distribution, is_scalar

    def sample(self, noise: Noise) -> Tensor:
        return self._columns(self.distribution.sample())

    def mode(self) -> Tensor:
        return self._columns(self.distribution.mode())

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.distribution.log_prob(actions.squeeze(1) if self.is_scalar else actions)

    def entropy(self) -> Tensor | None:
        return self.distribution.entropy()

    def kl_divergence(self, other: "FromSb3") -> Tensor:
        return self._columns(kl_divergence(self.distribution, other.distribution)).sum(1)

    @staticmethod
    def _columns(values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], -1)


def _total(terms: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum(0)
