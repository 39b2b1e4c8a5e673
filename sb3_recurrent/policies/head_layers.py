"""Compiled layers for what follows a head's last linear layer: the past actions, the distribution and the values' scale.

Each function raises `NotStock` unless its layer does what the policy does.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass, Stage
from sb3_recurrent.memory.action_history import GAIN, N_FEATURES, ActionHistory, options_of_combinations
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.sb3_base import ActorCriticBase
from sb3_recurrent.policies.value_scale import ValueScale
from sb3_recurrent.spaces.actions import _Categories, _Continuous
from sb3_recurrent.spaces.distributions import (
    ILLEGAL_LOGIT,
    Categorical,
    Combinations,
    Gaussian,
    Joint,
    Squashed,
    StateDependentGaussian,
)
from sb3_recurrent.stock import has_stock_methods, is_all_stock, is_stock, is_unpatched, require, view, weight_view

DISTRIBUTIONS = (Categorical, Combinations, Gaussian, Joint, Squashed, StateDependentGaussian)
"""Those that kernels stand in for."""
SDE_SETTINGS = {"bijector", "epsilon", "full_std", "use_expln"}


def past_actions_stage(policy: RecurrentActor) -> Stage | None:
    """Return the stage for `_with_past_actions`, if that does anything. Its layer also takes the memory's output."""
    require(has_stock_methods(policy, "_with_past_actions"))
    if policy.action_history is not None:
        return _history(policy.action_history, policy.action_adapter.choices)
    return _momentum(policy) if policy.has_momentum else None


def _history(history: ActionHistory, choices: list[int]) -> Stage:
    require(is_stock(history, ActionHistory))
    options, axes = view(history.options, -1, -1, dtype=torch.int64), set(range(1, len(choices) + 1))

    def forward(outputs: ndarray, run: Pass, memory_output: ndarray) -> tuple[ndarray, Backward]:
        features = memory_output[:, -history.output_size :].reshape(len(outputs), N_FEATURES, -1)

        def backward(dy: ndarray) -> ndarray:
            d_options = [dy.reshape(-1, *choices).sum(tuple(axes - {axis})) for axis in sorted(axes)]
            return np.concatenate([*d_options, GAIN * np.einsum("nfa,na->nf", features, dy)], 1)

        from_history = np.einsum("nf,nfa->na", outputs[:, -N_FEATURES:], features)
        return outputs.take(options, 1).sum(1) + GAIN * from_history, backward

    return Stage([], forward)


def _momentum(policy: RecurrentActor) -> Stage:
    weights, shares = [policy.action_momentum], weight_view(policy.action_momentum, -1)

    def forward(outputs: ndarray, run: Pass, memory_output: ndarray) -> tuple[ndarray, Backward]:
        previous = memory_output[:, -outputs.shape[1] :]

        def backward(dy: ndarray) -> ndarray:
            run.note(weights, [np.einsum("na,na->a", dy, previous)])
            return dy

        return outputs + shares * previous, backward

    return Stage([], forward, weights)


def values_layer(policy: ActorCriticBase) -> Layer:
    """Return the layer from the critic's last one to the values `[N]`, in reward units."""
    scale = policy.value_scale
    require(has_stock_methods(policy, "_in_reward_units") and (scale is None or is_stock(scale, ValueScale)))
    if scale is None:
        return lambda x, run: (x.reshape(-1), lambda dy: dy.reshape(x.shape))
    mean, std = view(scale.mean), view(scale.std)
    return lambda x, run: (mean + std * x.reshape(-1), lambda dy: std * dy.reshape(x.shape))


def distribution_kind(policy: RecurrentActor) -> type:
    """Return which of the `DISTRIBUTIONS` the policy has. A `Joint` one is of categories alone."""
    require(has_stock_methods(policy, "distribution_from"))
    adapter, sde = policy.action_adapter, getattr(policy, "action_dist", None)
    require(is_all_stock(adapter) and not adapter.is_mixed and all(map(is_unpatched, DISTRIBUTIONS)))
    part = adapter.parts[""]
    if type(part) is _Categories:
        return Categorical if part.width == 1 else Combinations if part.is_joint else Joint
    require(isinstance(part, _Continuous))
    if not isinstance(sde, StateDependentNoiseDistribution):
        return policy._continuous_distribution
    require(is_unpatched(type(sde)) and sde.full_std and not sde.use_expln and sde.bijector is None)
    return StateDependentGaussian


def distribution_stage(policy: ActorCriticBase, layers: Layers) -> Stage:
    """Return the stage from the actor's outputs to the log-probabilities and entropies `[N]`.

    Its layer also takes the actions, the last hidden layer, and any masks.
    """
    kind, n_outputs = distribution_kind(policy), policy.action_adapter.code_size
    require(kind is not Joint)
    if kind is Categorical:
        return _categorical(layers.kernel("categorical"))
    if kind is Combinations:
        return _combinations(policy.action_adapter.choices, layers.kernel("categorical"))
    if kind is Gaussian:
        return _gaussian(policy.log_std, weight_view(policy.log_std, n_outputs), layers.kernel("gaussian"))
    epsilon = float(policy.action_dist.epsilon)  # type: ignore[attr-defined]
    return _state_dependent(
        policy.log_std, weight_view(policy.log_std, -1, n_outputs), epsilon, layers.kernel("state_dependent")
    )


def _categorical(kernel: Any) -> Stage:
    def forward(outputs: ndarray, run: Pass, actions: ndarray, _: ndarray, masks: ndarray | None = None) -> tuple[Any, ...]:
        logits = outputs if masks is None else np.where(masks, outputs, ILLEGAL_LOGIT)
        actions = actions.astype(np.int64, copy=False)
        log_prob, entropy, *saved = kernel.categorical(logits, actions)

        def backward(*gradients: ndarray | None) -> ndarray:
            d_logits = kernel.categorical_backward(actions, *saved, *_filled(gradients, len(outputs)))
            return d_logits if masks is None else d_logits * masks

        return log_prob, entropy, backward

    return Stage([], forward)


def _combinations(choices: list[int], kernel: Any) -> Stage:
    categorical: Any = _categorical(kernel).layer
    options = options_of_combinations(choices)

    def forward(outputs: ndarray, run: Pass, actions: ndarray, latent: ndarray, masks: ndarray | None = None) -> Any:
        numbers = np.ravel_multi_index(tuple(actions.astype(np.int64).T), choices)[:, None]
        return categorical(outputs, run, numbers, latent, None if masks is None else masks[:, options].all(1))

    return Stage([], forward)


def _gaussian(weight: Any, log_std: ndarray, kernel: Any) -> Stage:
    def forward(mean: ndarray, run: Pass, actions: ndarray, *_: ndarray) -> tuple[Any, ...]:
        log_prob, entropy, *saved = kernel.gaussian(mean, log_std[None], actions.astype(np.float32, copy=False))

        def backward(*gradients: ndarray | None) -> ndarray:
            d_mean, d_log_std = kernel.gaussian_backward(*saved, *_filled(gradients, len(mean)))
            run.note([weight], d_log_std)
            return d_mean

        return log_prob, entropy, backward

    return Stage([], forward, [weight])


def _state_dependent(weight: Any, log_std: ndarray, epsilon: float, kernel: Any) -> Stage:
    def forward(mean: ndarray, run: Pass, actions: ndarray, latent: ndarray, *_: ndarray) -> tuple[Any, ...]:
        std = np.exp(log_std)
        log_prob, entropy, *saved = kernel.state_dependent(mean, std, latent, epsilon, actions.astype(np.float32, copy=False))

        def backward(*gradients: ndarray | None) -> ndarray:
            d_mean, d_std = kernel.state_dependent_backward(std, latent, *saved, *_filled(gradients, len(mean)))
            run.note([weight], [d_std * std])
            return d_mean

        return log_prob, entropy, backward

    return Stage([], forward, [weight])


def _filled(gradients: tuple[ndarray | None, ...], n_rows: int) -> list[ndarray]:
    """Put zeros for the gradient of an output that the loss does not depend on."""
    return [np.zeros(n_rows, np.float32) if gradient is None else gradient for gradient in gradients]
