"""The actor's share of PPO's loss, from its last hidden layer on, with the gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray
from torch import from_numpy

from sb3_recurrent.fast.stock import NotStock, is_all_stock
from sb3_recurrent.fast.update.layers import Layer, Pass, dense, kernels, views
from sb3_recurrent.policies.policy import RecurrentActorCriticPolicy
from sb3_recurrent.policies.reward_predictor import HUBER_DELTA
from sb3_recurrent.spaces.distributions import ILLEGAL_LOGIT

Steps = dict[str, ndarray]
"""A minibatch's fields, or some rows of them, with `log_ratio` and `entropy` to write to."""
_Surrogate = Callable[[ndarray, ndarray, Steps, Pass, tuple[Any, ...]], tuple[float, ndarray]]


class ActorLoss:
    """Turns the last hidden layer into the clipped surrogate and the loss of `predict_reward`."""

    def __init__(self, policy: RecurrentActorCriticPolicy, clip_range: float, ent_coef: float) -> None:
        self._output, self._settings = dense(policy.action_net), (clip_range, ent_coef)
        self._surrogate = _surrogate_for(policy)
        self._momentum = [] if policy._options.action_momentum is None else [policy.action_momentum]
        self._shares = views(self._momentum)
        if any(share.shape != policy.action_net.bias.shape for share in self._shares):
            raise NotStock
        self._reward_head: Layer | None = None
        if policy.predicts_reward:
            predictor = policy.reward_predictor
            if not is_all_stock(predictor):
                raise NotStock
            self._reward_head, self._reward_moments = dense(predictor.linear), predictor.moments

    def __call__(
        self, latent: ndarray, memory_output: ndarray, steps: Steps, run: Pass, n_steps: int
    ) -> tuple[float, float, ndarray]:
        """Return the surrogate, the reward's loss and the gradient of `latent`. Means are over `n_steps`."""
        outputs, backward = self._output(latent, run)
        previous_actions = memory_output[:, -outputs.shape[1] :]
        for share in self._shares:
            outputs = outputs + share * previous_actions
        shared = (steps["old_log_prob"], steps["advantages"], steps["log_ratio"], steps["entropy"], *self._settings, n_steps)
        surrogate, d_outputs = self._surrogate(outputs, latent, steps, run, shared)
        if self._momentum:
            run.note(self._momentum, [(d_outputs * previous_actions).sum(0)])
        d_latent = backward(d_outputs)
        if self._reward_head is None:
            return surrogate, 0.0, d_latent

        predictions, backward = self._reward_head(latent, run)
        rewards = self._reward_moments(from_numpy(steps["rewards"])).numpy()
        errors = np.einsum("nc,nc->n", predictions, steps["action_codes"]) - rewards
        slopes = errors.clip(-HUBER_DELTA, HUBER_DELTA)
        d_latent += backward(steps["action_codes"] * (slopes / n_steps)[:, None])
        return surrogate, float((slopes * (errors - 0.5 * slopes)).sum()) / n_steps, d_latent


def _surrogate_for(policy: RecurrentActorCriticPolicy) -> _Surrogate:
    """Return a function from the actor's outputs to the surrogate, and to their gradient in the whole loss."""
    space, sde = policy.action_adapter.space, policy.action_dist
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _categorical(np.cumsum([0, *policy.action_adapter.choices], dtype=np.int64))
    if not isinstance(space, spaces.Box):
        raise NotStock
    log_std, weight = views([policy.log_std, policy.action_net.weight])
    n_outputs, n_latent = weight.shape
    if not hasattr(sde, "latent_sde_dim") and log_std.shape == (n_outputs,):
        return _gaussian(policy.log_std, log_std)
    is_plain_sde = hasattr(sde, "latent_sde_dim") and not any(
        vars(sde)[it] for it in ("use_expln", "bijector", "learn_features")
    )
    if is_plain_sde and log_std.shape == (n_latent, n_outputs):
        return _state_dependent(policy.log_std, log_std, vars(sde)["epsilon"])
    raise NotStock


def _categorical(edges: ndarray) -> _Surrogate:
    kernel = kernels("ppo_categorical").categorical

    def surrogate(logits: ndarray, latent: ndarray, steps: Steps, run: Pass, shared: tuple[Any, ...]) -> tuple[float, ndarray]:
        actions, masks = np.asarray(steps["actions"], np.int64), steps.get("action_masks")
        if masks is None:
            return kernel(logits, edges, actions, *shared)
        value, d_logits = kernel(np.where(masks, logits, ILLEGAL_LOGIT), edges, actions, *shared)
        return value, np.where(masks, d_logits, 0)

    return surrogate


def _gaussian(weight: Any, log_std: ndarray) -> _Surrogate:
    kernel = kernels("ppo_gaussian").gaussian

    def surrogate(mean: ndarray, latent: ndarray, steps: Steps, run: Pass, shared: tuple[Any, ...]) -> tuple[float, ndarray]:
        value, d_mean, d_log_std = kernel(mean, log_std[None].repeat(len(mean), 0), steps["actions"], *shared)
        run.note([weight], [d_log_std.sum(0)])
        return value, d_mean

    return surrogate


def _state_dependent(weight: Any, log_std: ndarray, epsilon: float) -> _Surrogate:
    """gSDE's variance is a linear layer on the squared hidden units, with the weights `exp(2 log_std)`."""
    kernel, linear, bias = kernels("ppo_gaussian").gaussian, kernels("dense"), np.full(log_std.shape[1], epsilon, np.float32)

    def surrogate(mean: ndarray, latent: ndarray, steps: Steps, run: Pass, shared: tuple[Any, ...]) -> tuple[float, ndarray]:
        squares, weights = latent * latent, np.exp(2 * log_std.T, order="C")
        variance = linear.forward(squares, weights, bias, linear.LINEAR)
        value, d_mean, d_log_deviation = kernel(mean, 0.5 * np.log(variance), steps["actions"], *shared)
        _, d_weights, _ = linear.backward(squares, weights, variance, d_log_deviation / variance, linear.LINEAR, False)
        run.note([weight], [np.multiply(d_weights.T, weights.T, order="C")])
        return value, d_mean

    return surrogate
