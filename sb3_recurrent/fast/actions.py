"""Choosing actions and decoding them, on arrays. The random numbers are those that the distributions in torch draw."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, from_numpy

from sb3_recurrent.kernels.layers import Layers, Rollout
from sb3_recurrent.memory.action_history import options_of_combinations
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.head_layers import distribution_kind
from sb3_recurrent.policies.sac_policy import HIGHEST_LOG_STD
from sb3_recurrent.spaces.distributions import (
    ILLEGAL_LOGIT,
    Categorical,
    Combinations,
    Gaussian,
    Joint,
    Noise,
    Squashed,
    positive_uniform,
)
from sb3_recurrent.stock import NotStock, view, weight_view

_STEPS_DRAWN_AHEAD, _MOST_DRAWN_AHEAD = 32, 2**16
_Fill = Callable[[Tensor, Noise], Any]


class Actions:
    """The policy's own distribution and action adapter behind arrays. The subclasses do without torch's overhead."""

    def __init__(self, policy: RecurrentActor) -> None:
        self._policy, self.shaped = policy, policy.action_adapter.shaped

    def choose(
        self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None, rollout: Rollout
    ) -> tuple[ndarray, ndarray]:
        """Return samples `[E, A]`, or without `noise` the likeliest actions; and their log-probabilities `[E]`."""
        with torch.no_grad():
            legal = None if masks is None else from_numpy(masks)
            distribution = self._policy.distribution_from(from_numpy(outputs), from_numpy(latent), legal)
            actions = distribution.mode() if noise is None else distribution.sample(noise)
            return actions.numpy(), distribution.log_prob(actions).numpy()

    def draw_noise(self, n_envs: int, generator: torch.Generator, rollout: Rollout) -> Noise:
        return self._policy.draw_noise(n_envs, generator)

    def code(self, actions: ndarray) -> ndarray:
        return self._policy.action_adapter.code(from_numpy(actions)).numpy()

    def to_env(self, actions: ndarray) -> ndarray:
        return self._policy.action_adapter.to_env(from_numpy(actions))


def actions_of(policy: RecurrentActor, layers: Layers) -> Actions:
    """Return the fastest `Actions` for the policy."""
    try:
        kind, width = distribution_kind(policy), policy.action_adapter.code_size
        if kind in (Categorical, Joint):
            return _Discrete(policy, layers)
        if kind is Combinations:
            return _Combinations(policy, layers)
        if kind is Squashed:
            return _Squashed(policy)
        return _Gaussian(policy, layers, width) if kind is Gaussian else _StateDependent(policy, layers, width)
    except NotStock:
        return Actions(policy)


class _Discrete(Actions):
    """For one column of categories, or several."""

    def __init__(self, policy: Any, layers: Layers) -> None:
        super().__init__(policy)
        self._part = part = policy.action_adapter.parts[""]
        self._start = view(part.start, part.width, dtype=torch.int64)
        self._borders = np.cumsum(part.choices)[:-1].tolist()
        self._columns = np.repeat(np.arange(part.width), part.choices)
        self._options = np.concatenate([np.arange(n) for n in part.choices])
        self._categorical, self._one_hot = layers.kernel("categorical").sample_categorical, layers.kernel("inputs").one_hot

    def choose(
        self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None, rollout: Rollout
    ) -> tuple[ndarray, ndarray]:
        if outputs.shape[1] != len(self._options):
            return super().choose(outputs, latent, masks, noise, rollout)
        logits = outputs if masks is None else np.where(masks, outputs, ILLEGAL_LOGIT)
        columns = [column.copy() for column in np.split(logits, self._borders, 1)] if self._borders else [logits]
        uniform = _uniform(noise, rollout, columns)
        if not self._borders:
            return self._categorical(logits, uniform[0])
        actions, log_probs = zip(*map(self._categorical, columns, uniform), strict=True)
        return np.concatenate(actions, 1), np.add.reduce(log_probs)

    def code(self, actions: ndarray) -> ndarray:
        return self._one_hot(actions, self._columns, self._options)

    def to_env(self, actions: ndarray) -> ndarray:
        part = self._part
        return (actions + self._start if part.has_offset else actions).astype(part.space.dtype).reshape(-1, *part.shape)


class _Combinations(_Discrete):
    """For columns that are chosen together."""

    def __init__(self, policy: Any, layers: Layers) -> None:
        super().__init__(policy, layers)
        self._entries = options_of_combinations(self._part.choices)
        self._table = (self._entries - self._entries[:, :1]).T.astype(np.int64, "C")

    def choose(
        self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None, rollout: Rollout
    ) -> tuple[ndarray, ndarray]:
        logits = outputs if masks is None else np.where(masks[:, self._entries].all(1), outputs, ILLEGAL_LOGIT)
        numbers, log_probs = self._categorical(logits, *_uniform(noise, rollout, [logits]))
        return self._table[numbers[:, 0]], log_probs


class _Box(Actions):
    """Decodes continuous actions."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self._part: Any = policy.action_adapter.parts[""]
        self._low, self._high = view(self._part.low, self._part.width), view(self._part.high, self._part.width)

    def code(self, actions: ndarray) -> ndarray:
        return self._part.code_within(actions, self._low, self._high)

    def to_env(self, actions: ndarray) -> ndarray:
        part = self._part
        values = part.within(actions.astype(part.bounds[0].dtype, copy=False), *part.bounds)
        return values.astype(part.space.dtype, copy=False).reshape(-1, *part.shape)


class _Squashed(_Box):
    """For SAC's tanh of a Gaussian."""

    def choose(
        self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None, rollout: Rollout
    ) -> tuple[ndarray, ndarray]:
        mean, spread = outputs[:, : self._part.width], outputs[:, self._part.width :]
        normal, log_std = _standard_normal(noise, rollout, mean.shape), HIGHEST_LOG_STD - np.logaddexp(0, -spread)
        unsquashed = mean + normal * np.exp(log_std)
        log_slope = 2 * (math.log(2) - np.logaddexp(unsquashed, -unsquashed))
        return np.tanh(unsquashed), -(0.5 * (normal**2 + math.log(2 * math.pi)) + log_std + log_slope).sum(1)


class _Gaussian(_Box):
    """For independent normals, whose `log_std` has the shape `std_shape`. It is a matrix under gSDE."""

    _kernel_name = "gaussian"

    def __init__(self, policy: Any, layers: Layers, *std_shape: int) -> None:
        super().__init__(policy)
        self._log_std, self._kernel = weight_view(policy.log_std, *std_shape), layers.kernel(self._kernel_name)

    def choose(
        self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None, rollout: Rollout
    ) -> tuple[ndarray, ndarray]:
        return self._kernel.sample_gaussian(outputs, self._log_std, _standard_normal(noise, rollout, outputs.shape))


class _StateDependent(_Gaussian):
    """For gSDE."""

    _kernel_name = "state_dependent"

    def __init__(self, policy: Any, layers: Layers, width: int) -> None:
        super().__init__(policy, layers, -1, width)
        self._epsilon = float(policy.action_dist.epsilon)

    def draw_noise(self, n_envs: int, generator: torch.Generator, rollout: Rollout) -> Noise:
        (normal,) = _draw(_normal, Noise(generator), rollout, [(n_envs, *self._log_std.shape)])
        exploration = normal * np.exp(self._log_std)
        noise = Noise(generator, from_numpy(exploration))
        rollout.kept[self] = noise, exploration
        return noise

    def choose(
        self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None, rollout: Rollout
    ) -> tuple[ndarray, ndarray]:
        drawn, exploration = rollout.kept.get(self, (False, None))
        if noise is not drawn:
            exploration = np.zeros_like(self._log_std) if noise is None else noise.exploration.numpy(force=True)
        if exploration.ndim == 2:
            exploration = exploration[None].repeat(len(outputs), 0)
        return self._kernel.sample_state_dependent(outputs, np.exp(self._log_std), latent, self._epsilon, exploration)


def _standard_normal(noise: Noise | None, rollout: Rollout, shape: tuple[int, ...]) -> ndarray:
    """Return a normal number for each action. Without `noise` they are 0, which chooses the likeliest."""
    if noise is None:
        return np.zeros(shape, np.float32)
    return _draw(_normal, noise, rollout, [shape])[0] if noise.normal is None else noise.normal


def _uniform(noise: Noise | None, rollout: Rollout, columns: list[ndarray]) -> list[ndarray]:
    """Return a uniform number for each logit. Without `noise` they are all alike, which chooses the likeliest option."""
    if noise is None:
        return [np.full(column.shape, 0.5, np.float32) for column in columns]
    return _draw(positive_uniform, noise, rollout, [column.shape for column in columns])


def _draw(fill: _Fill, noise: Noise, rollout: Rollout, shapes: Sequence[tuple[int, ...]]) -> list[ndarray]:
    """Return one step's random numbers, an array for each shape.

    Where nobody watches a rollout, nothing else can come to need its generator. The same calls are then made for many steps
    in a row, while torch's code is in the processor's cache, which takes a fraction of the time.
    """
    drawn = rollout.kept.setdefault(fill, [])
    if not drawn:
        n_steps = 1 if rollout.is_watched else min(_STEPS_DRAWN_AHEAD, 1 + _MOST_DRAWN_AHEAD // sum(map(math.prod, shapes)))
        drawn += [[np.empty(shape, np.float32) for shape in shapes] for _ in range(n_steps)]
        for arrays in reversed(drawn):
            for array in arrays:
                fill(from_numpy(array), noise)
    return drawn.pop()


def _normal(out: Tensor, noise: Noise) -> Tensor:
    return out.normal_(generator=noise.generator)
