"""Choosing actions and decoding them, on arrays. The random numbers are those that the distributions in torch draw."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import Tensor, from_numpy

from sb3_recurrent.fast.step import arithmetic
from sb3_recurrent.fast.step.layers import Layers
from sb3_recurrent.fast.stock import NotStock, require
from sb3_recurrent.policies.policy import RecurrentActorCriticPolicy
from sb3_recurrent.spaces.actions import ActionAdapter, _Categories, _Continuous
from sb3_recurrent.spaces.distributions import ILLEGAL_LOGIT, Noise, positive_uniform

_STEPS_DRAWN_AHEAD, _MOST_DRAWN_AHEAD = 32, 2**16


class _Draws:
    """Random numbers for one step at a time, as a list of arrays.

    Where nobody watches a rollout, nothing else can come to need its generator. The same calls are then made for many steps
    in a row, while torch's code is in the processor's cache, which takes a fraction of the time.
    """

    def __init__(self, layers: Layers, fill: Callable[[Tensor, Noise], Any]) -> None:
        self._n_steps = _STEPS_DRAWN_AHEAD if layers.rollout and not layers.rollout.is_watched else 1
        self._fill, self._drawn = fill, list[list[ndarray]]()

    def take(self, noise: Noise, *shapes: tuple[int, ...]) -> list[ndarray]:
        if self._n_steps == 1:
            return self._draw(noise, shapes)
        if not self._drawn:
            n_steps = min(self._n_steps, 1 + _MOST_DRAWN_AHEAD // sum(map(math.prod, shapes)))
            self._drawn = [self._draw(noise, shapes) for _ in range(n_steps)][::-1]
        return self._drawn.pop()

    def _draw(self, noise: Noise, shapes: Sequence[tuple[int, ...]]) -> list[ndarray]:
        arrays = [np.empty(shape, np.float32) for shape in shapes]
        for array in arrays:
            self._fill(from_numpy(array), noise)
        return arrays


def _normal(out: Tensor, noise: Noise) -> Tensor:
    return out.normal_(generator=noise.generator)


class Actions:
    """The policy's own distribution and action adapter behind arrays. The subclasses do without torch's overhead."""

    def __init__(self, policy: RecurrentActorCriticPolicy) -> None:
        self._policy, self.shaped = policy, policy.action_adapter.shaped

    def choose(self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None) -> tuple[ndarray, ndarray]:
        """Return samples `[E, A]`, and their log-probabilities `[E]`. Outside a rollout, no `noise` gives the likeliest."""
        with torch.no_grad():
            legal = None if masks is None else from_numpy(masks)
            distribution = self._policy._distribution(from_numpy(outputs), from_numpy(latent), legal)
            actions = distribution.mode() if noise is None else distribution.sample(noise)
            return actions.numpy(), distribution.log_prob(actions).numpy()

    def draw_noise(self, n_envs: int, generator: torch.Generator) -> Noise:
        return self._policy.draw_noise(n_envs, generator)

    def code(self, actions: ndarray) -> ndarray:
        return self._policy.action_adapter.code(from_numpy(actions)).numpy()

    def to_env(self, actions: ndarray) -> ndarray:
        return self._policy.action_adapter.to_env(from_numpy(actions))


def actions_of(policy: RecurrentActorCriticPolicy, layers: Layers, n_latent: int, n_outputs: int) -> Actions:
    """Return the fastest `Actions` for a head with these numbers of inputs and outputs."""
    try:
        adapter = layers.snapshot.stock(policy.action_adapter, ActionAdapter)
        layers.snapshot.watch_values(adapter.parts)
        require(not adapter.is_mixed and adapter.code_size == n_outputs)
        if type(adapter.parts[""]) is _Categories:
            return _Discrete(policy, layers)
        if isinstance(policy.action_dist, StateDependentNoiseDistribution):
            return _StateDependent(policy, layers, n_latent, n_outputs)
        return _Box(policy, layers, n_outputs)
    except NotStock:
        return Actions(policy)


class _Discrete(Actions):
    """For one column of categories, or several."""

    def __init__(self, policy: RecurrentActorCriticPolicy, layers: Layers) -> None:
        super().__init__(policy)
        self._part = part = layers.snapshot.stock(policy.action_adapter.parts[""], _Categories)
        self._start = layers.snapshot.array(part, "start", part.width, dtype=torch.int64)
        self._borders, self._draws = np.cumsum(part.choices)[:-1].tolist(), _Draws(layers, positive_uniform)
        self._columns = np.repeat(np.arange(part.width), part.choices)
        self._options = np.concatenate([np.arange(n) for n in part.choices])
        self._categorical, self._one_hot = layers.fastest(arithmetic.categorical), layers.fastest(arithmetic.one_hot)

    def choose(self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None) -> tuple[ndarray, ndarray]:
        logits = outputs if masks is None else np.where(masks, outputs, ILLEGAL_LOGIT)
        if not self._borders:
            return self._categorical(logits, None if noise is None else self._draws.take(noise, logits.shape)[0])
        columns = [column.copy() for column in np.split(logits, self._borders, 1)]
        uniform = [None] * len(columns) if noise is None else self._draws.take(noise, *[column.shape for column in columns])
        actions, log_probs = zip(*map(self._categorical, columns, uniform), strict=True)
        return np.concatenate(actions, 1), np.add.reduce(log_probs)

    def code(self, actions: ndarray) -> ndarray:
        return self._one_hot(actions, self._columns, self._options)

    def to_env(self, actions: ndarray) -> ndarray:
        part = self._part
        return (actions + self._start if part.has_offset else actions).astype(part.space.dtype).reshape(-1, *part.shape)


class _Box(Actions):
    """For independent normals, whose `log_std` has the shape `std_shape`. It is a matrix under gSDE."""

    def __init__(self, policy: RecurrentActorCriticPolicy, layers: Layers, *std_shape: int) -> None:
        super().__init__(policy)
        self._part = part = layers.snapshot.stock(policy.action_adapter.parts[""], _Continuous)
        self._low, self._high = (layers.snapshot.array(part, name, part.width) for name in ("low", "high"))
        self._log_std = layers.snapshot.array(policy, "log_std", *std_shape)
        self._draws = _Draws(layers, _normal)
        self._sample: Any = layers.fastest(arithmetic.gaussian if len(std_shape) == 1 else arithmetic.state_dependent)

    def choose(self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None) -> tuple[ndarray, ndarray]:
        return self._sample(outputs, self._log_std, None if noise is None else self._draws.take(noise, outputs.shape)[0])

    def code(self, actions: ndarray) -> ndarray:
        span = self._high - self._low
        return 2 * (self._decode(actions, self._low, self._high) - self._low) / np.where(span > 0, span, 1) - 1

    def to_env(self, actions: ndarray) -> ndarray:
        part = self._part
        values = self._decode(actions.astype(part.bounds[0].dtype, copy=False), *part.bounds)
        return values.astype(part.space.dtype, copy=False).reshape(-1, *part.shape)

    def _decode(self, actions: ndarray, low: ndarray, high: ndarray) -> ndarray:
        actions = low + 0.5 * (actions + 1) * (high - low) if self._part.is_squashed else actions
        actions = np.minimum(np.maximum(actions, low), high)
        return np.rint(actions) if self._part.is_whole else actions


class _StateDependent(_Box):
    """For gSDE."""

    def __init__(self, policy: RecurrentActorCriticPolicy, layers: Layers, *std_shape: int) -> None:
        layers.snapshot.stock_class(StateDependentNoiseDistribution)
        super().__init__(policy, layers, *std_shape)

    def draw_noise(self, n_envs: int, generator: torch.Generator) -> Noise:
        if not self._is_plain():
            return super().draw_noise(n_envs, generator)
        (normal,) = self._draws.take(Noise(generator), (n_envs, *self._log_std.shape))
        return Noise(generator, from_numpy(normal * np.exp(self._log_std)))

    def choose(self, outputs: ndarray, latent: ndarray, masks: ndarray | None, noise: Noise | None) -> tuple[ndarray, ndarray]:
        sde: Any = self._policy.action_dist
        if sde.bijector is not None or not self._is_plain():
            return Actions.choose(self, outputs, latent, masks, noise)
        exploration = None if noise is None else noise.exploration.numpy(force=True)
        return self._sample(outputs, latent, self._log_std, exploration, float(sde.epsilon))

    def _is_plain(self) -> bool:
        """Return whether the deviations are `exp(log_std)`."""
        sde: Any = self._policy.action_dist
        return sde.full_std and not sde.use_expln
