"""`policy.predict`: from the arrays that users pass, through one step of the actor, to an action and a state."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from sb3_recurrent.batches import as_tensors
from sb3_recurrent.memory.base import reset_where
from sb3_recurrent.policies.cleaning import cleans
from sb3_recurrent.policies.modes import without_tf32
from sb3_recurrent.policies.prediction import OUTPUT_NOT_FINITE, check_action_masks, check_episode_start, check_state
from sb3_recurrent.spaces.masks import refuse_illegal


def predict_in_torch(
    policy: Any, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
) -> tuple[Any, tuple[np.ndarray, ...]]:
    """Return the policy's action and next state. `fast/predict.py` does the same in NumPy."""
    if policy.training:
        policy.set_training_mode(False)
    batch, is_batch = policy.observation_adapter.to_batch(observation, policy.critic_only_keys, partial(cleans, policy))
    n_envs = len(next(iter(batch.values())) if isinstance(batch, dict) else batch)
    starts = check_episode_start(episode_start, n_envs)
    memory_state = initial = policy.initial_states(n_envs).pi
    device = initial[0].device
    if state is not None:
        memory_state = check_state(state, initial)
        if policy.reset_memory and starts.any():
            memory_state = reset_where(torch.as_tensor(starts, device=device), initial, memory_state)
    masks = check_action_masks(policy, action_masks, n_envs, is_batch)
    with torch.no_grad(), without_tf32(device):
        distribution, memory_state = policy.step_actor(as_tensors(batch, device), memory_state, masks)
        chosen = policy._choose(distribution, n_envs, deterministic)
        if not math.isfinite(distribution.log_prob(chosen).sum()):
            raise ValueError(OUTPUT_NOT_FINITE)
        refuse_illegal(policy.action_adapter, chosen, masks)
        actions, memory_state = policy.action_adapter.to_env(chosen), policy.remember_action(memory_state, chosen)
    next_state = tuple(part.cpu().numpy() for part in memory_state)
    policy._dropped_state_watch.note(state is None and not starts.all(), next_state[0])
    if is_batch:
        return actions, next_state
    return (actions[0] if policy.action_adapter.is_mixed else actions.squeeze(0)), next_state
