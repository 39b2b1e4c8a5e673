"""`policy.predict` on arrays. It takes the kernels that are loaded or cached, and so never waits for the compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.utils import obs_as_tensor

from sb3_recurrent.checks import all_finite
from sb3_recurrent.fast.network import Actor, Arrays, as_features, has_stock_methods
from sb3_recurrent.kernels import LOADED, load_cached
from sb3_recurrent.kernels.layers import Layers, Rollout
from sb3_recurrent.policies.policy import RecurrentActorCriticPolicy, overrides
from sb3_recurrent.prediction import OUTPUT_NOT_FINITE, check_action_masks, check_episode_start, check_state
from sb3_recurrent.stock import StandIns, Watch, require

Predict = Callable[..., tuple[Any, Arrays]]
_CPU = torch.device("cpu")
_MOST_ENVS = 256  # Beyond that the arithmetic counts, and torch has more threads for it.
FastPredict = StandIns  # Pickles of models and agents from release 0.2 name it.


def fastest_predict(policy: Any) -> Predict:
    """Return a function that does what `policy.predict` does, for one call."""
    if RecurrentActorCriticPolicy not in type(policy).__mro__:  # `isinstance` would let sb3-contrib's pass.
        return policy.predict
    if policy.training and not overrides(policy, "predict"):
        policy.set_training_mode(False)  # As `predict` would.
    return policy._stand_ins.get("predict", partial(_build, policy))[0] or policy.predict


def _build(policy: RecurrentActorCriticPolicy, watch: Watch) -> Predict:
    critics = policy.critic_memory, policy.critic, policy.value_net, policy.mlp_extractor, policy.value_scale
    policy._add_to(watch, policy.actor_memory, *(module for module in policy.children() if module not in critics))
    watch.add(policy.mlp_extractor)
    watch.add_trees(getattr(policy.mlp_extractor, "policy_net", None))
    require(has_stock_methods(policy, "predict", "_choose"))
    try:
        actor = Actor(policy, Layers(load_cached))
    finally:
        watch.add_sizes(LOADED)  # Training may yet compile what is missing.
    require(actor.memory.is_compiled)
    return partial(_predict, policy, actor)


def _predict(
    policy: RecurrentActorCriticPolicy,
    actor: Actor,
    observation: Any,
    state: Any,
    episode_start: Any,
    deterministic: bool,
    action_masks: Any = None,
) -> tuple[Any, Arrays]:
    batch, is_batch = policy.observation_adapter.to_batch(observation, policy.critic_only_keys, policy._has_finite_features)
    n_envs = len(next(iter(batch.values())) if isinstance(batch, dict) else batch)
    if n_envs > _MOST_ENVS:
        return policy.predict(observation, state, episode_start, deterministic, action_masks=action_masks)
    starts = check_episode_start(episode_start, n_envs)
    arrays = actor.memory.initial_state(n_envs) if state is None else _checked_state(policy, actor, state, n_envs)
    if state is not None and actor.resets_memory and (envs := starts.nonzero()[0].tolist()):
        arrays = actor.memory.reset(arrays, envs, clears_caches=True)
    masks = check_action_masks(policy, action_masks, n_envs, is_batch)
    with np.errstate(all="ignore"):  # torch does not warn either.
        if (features := _features(policy, actor, batch, n_envs)) is None:
            return policy.predict(observation, state, episode_start, deterministic, action_masks=action_masks)
        noise = None if deterministic else policy._prediction_noise(n_envs)
        legal = None if masks is None else masks.numpy()
        chosen, log_probs, arrays, _ = actor.step(features, arrays, legal, noise, Rollout())
        if not all_finite(log_probs):
            raise ValueError(OUTPUT_NOT_FINITE)
        actions = actor.actions.to_env(chosen)
    policy._dropped_state_watch.note(state is None and not starts.all(), arrays[0])
    if is_batch:
        return actions, arrays
    return (actions[0] if policy.action_adapter.is_mixed else actions.squeeze(0)), arrays


def _checked_state(policy: RecurrentActorCriticPolicy, actor: Actor, state: Any, n_envs: int) -> Arrays:
    """Return a state as `predict` gave it. Any other is converted, or refused, as in torch."""
    is_plain = type(state) is tuple and all(type(part) is ndarray and part.flags.carray for part in state)
    if is_plain and actor.memory.fits(state, n_envs):
        return state
    return tuple(np.ascontiguousarray(part.numpy(force=True)) for part in check_state(state, policy.initial_states(n_envs).pi))


def _features(policy: RecurrentActorCriticPolicy, actor: Actor, batch: Any, n_envs: int) -> ndarray | None:
    if actor.features is not None:
        return actor.features(batch)
    with torch.no_grad():
        return as_features(policy._actor_features(obs_as_tensor(batch, _CPU)), n_envs)
