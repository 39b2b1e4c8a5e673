"""`policy.predict` on arrays. It takes the kernels that are loaded or cached, and so never waits for the compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from sb3_recurrent.checks import all_finite
from sb3_recurrent.fast.network import Actor, Arrays, as_features
from sb3_recurrent.kernels import LOADED, load_cached, load_compiled
from sb3_recurrent.kernels.layers import Layers, Rollout
from sb3_recurrent.memory import State
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.stacks import watch_policy
from sb3_recurrent.prediction import OUTPUT_NOT_FINITE, check_action_masks, check_episode_start, check_state, count_envs
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.stock import Watch, has_stock_methods, require

Predict = Callable[..., tuple[Any, Arrays]]
_CPU = torch.device("cpu")


def fastest_predict(policy: RecurrentActor) -> Predict:
    """Return a function that does what `policy.predict` does, for one call."""
    if RecurrentActor not in type(policy).__mro__:  # `isinstance` would let sb3-contrib's pass.
        return policy.predict
    if policy.training and has_stock_methods(policy, "predict"):
        policy.set_training_mode(False)  # As `predict` would.
    return policy.stand_ins.get("predict", partial(_build, policy))[0] or policy.predict


def fastest_step(
    policy: RecurrentActor, obs: Any, state: State, masks: ndarray | None, noise: Noise
) -> tuple[Tensor, Tensor, State] | None:
    """Sample actions in collection. Return them, their log-probabilities and the next state; or `None` if torch must."""
    actor = policy.stand_ins.get("step", partial(_watched_actor, policy, load_compiled))[0]
    if actor is None:
        return None
    arrays, n_envs = tuple(part.numpy() for part in state), count_envs(obs)
    with np.errstate(all="ignore"):
        features = _features(policy, actor, obs, n_envs)
        if features is None or not actor.memory.fits(arrays, n_envs):
            return None
        actions, log_probs, arrays, _ = actor.step(features, arrays, masks, noise, Rollout())
    return torch.from_numpy(actions), torch.from_numpy(log_probs), tuple(map(torch.from_numpy, arrays))


def _build(policy: RecurrentActor, watch: Watch) -> Predict:
    actor = _watched_actor(policy, load_cached, watch)
    require(has_stock_methods(policy, "predict", "choose_actions"))
    return partial(_predict, policy, actor)


def _watched_actor(policy: RecurrentActor, load: Callable[[str], Any], watch: Watch) -> Actor:
    trunk = policy.observation_adapter, policy.features_extractor, policy.actor_memory
    watch_policy(watch, policy, *trunk, policy.action_net, policy.action_adapter)
    watch.add(policy.mlp_extractor)
    watch.add_trees(getattr(policy.mlp_extractor, "policy_net", None))
    try:
        actor = Actor(policy, Layers(load))
    finally:
        watch.add_sizes(LOADED)  # Training may yet compile what is missing.
    require(actor.memory.is_compiled)
    return actor


def _predict(
    policy: RecurrentActor,
    actor: Actor,
    observation: Any,
    state: Any,
    episode_start: Any,
    deterministic: bool,
    action_masks: Any = None,
) -> tuple[Any, Arrays]:
    batch, is_batch = policy.observation_adapter.to_batch(observation, policy.critic_only_keys, policy.has_finite_features)
    n_envs = count_envs(batch)
    starts = check_episode_start(episode_start, n_envs)
    arrays = actor.memory.initial_state(n_envs) if state is None else _checked_state(policy, actor, state, n_envs)
    if state is not None and actor.resets_memory and (envs := starts.nonzero()[0].tolist()):
        arrays = actor.memory.reset(arrays, envs, clears_caches=True)
    masks = check_action_masks(action_masks, policy.action_adapter, policy.requires_masks, n_envs, is_batch)
    with np.errstate(all="ignore"):  # torch does not warn either.
        if (features := _features(policy, actor, batch, n_envs)) is None:
            return policy.predict(observation, state, episode_start, deterministic, action_masks=action_masks)
        noise = None if deterministic else policy.prediction_noise(n_envs)
        chosen, log_probs, arrays, _ = actor.step(features, actor.rewound_where_due(arrays), masks, noise, Rollout())
        if not all_finite(log_probs):
            raise ValueError(OUTPUT_NOT_FINITE)
        actions = actor.actions.to_env(chosen)
    policy.dropped_state_watch.note(state is None and not starts.all(), arrays[0])
    return actions if is_batch else policy.action_adapter.unbatched(actions), arrays


def _checked_state(policy: RecurrentActor, actor: Actor, state: Any, n_envs: int) -> Arrays:
    """Return a state as `predict` gave it. Any other is converted, or refused, as in torch."""
    is_plain = type(state) is tuple and all(type(part) is ndarray and part.flags.carray for part in state)
    if is_plain and actor.memory.fits(state, n_envs):
        return state
    return tuple(np.ascontiguousarray(part.numpy(force=True)) for part in check_state(state, policy.initial_states(n_envs).pi))


def _features(policy: RecurrentActor, actor: Actor, batch: Any, n_envs: int) -> ndarray | None:
    if actor.features is not None:
        return actor.features(batch)
    with torch.no_grad():
        return as_features(policy.extract_actor_features(obs_as_tensor(batch, _CPU)), n_envs)
