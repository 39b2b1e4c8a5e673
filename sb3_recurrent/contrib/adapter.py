"""Collecting, training and predicting through a policy's own `forward`, `evaluate_actions` and the like.

They get what sb3-contrib gives them: states that have not been reset, a flag at each episode's start, and padded batches.
"""

import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_recurrent.batches import RNNStates, SequenceBatch
from sb3_recurrent.contrib.buffers import in_contrib_layout
from sb3_recurrent.contrib.methods import own_methods
from sb3_recurrent.hooks import may_have_own_hooks
from sb3_recurrent.memory import State
from sb3_recurrent.prediction import check_action_masks, check_episode_start, check_state
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.spaces.masks import refuse_illegal
from sb3_recurrent.torch_modes import without_tf32

_MASKED_METHODS = ("forward", "evaluate_actions", "get_distribution", "_predict")


class ContribAdapter:
    """Stands in for such a policy, with the methods that our own code calls."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._starts: np.ndarray | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def reset_states(self, states: RNNStates, episode_starts: np.ndarray, initial: RNNStates) -> RNNStates:
        """Leave the resetting to the policy, which gets the flags with its next step."""
        self._starts = episode_starts
        return states

    def act(self, obs: Any, states: RNNStates, masks: Tensor | None, noise: Noise) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        actions, values, log_probs, states = self._policy(obs, states, self._take_starts(states.pi), **_as_keyword(masks))
        return actions.reshape(len(values), -1), values, log_probs.flatten(), RNNStates(*map(tuple, states))

    def step_critic(self, obs: Any, state: State) -> Tensor:
        return self._policy.predict_values(obs, state, self._take_starts(state))

    @torch.no_grad()
    def draw_noise(self, n_envs: int, generator: torch.Generator) -> Noise:
        if self._policy.use_sde:
            self._policy.reset_noise(n_envs)
        return Noise()

    def evaluate_sequences(self, batch: SequenceBatch) -> tuple[Tensor, Tensor, Tensor]:
        padded = in_contrib_layout(batch)
        is_real = padded.mask != 0
        actions = padded.actions.flatten() if isinstance(self._policy.action_space, spaces.Discrete) else padded.actions
        masks = _in_padded_rows(batch.fields.get("action_masks"), is_real)
        values, log_prob, entropy = self._policy.evaluate_actions(
            padded.observations, actions, padded.lstm_states, padded.episode_starts, **_as_keyword(masks)
        )
        return values.flatten()[is_real], log_prob[is_real], (-log_prob if entropy is None else entropy)[is_real]

    @torch.no_grad()
    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        policy = self._policy
        policy.set_training_mode(False)
        obs, is_batch = policy.obs_to_tensor(observation)
        n_envs = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        initial = policy.initial_states(n_envs).pi
        state = initial if state is None else check_state(state, initial)
        self._starts = check_episode_start(episode_start, n_envs)
        masks = check_action_masks(policy, action_masks, n_envs, is_batch)
        if masks is not None:
            require_mask_arguments(policy)
        starts = self._take_starts(state)
        with without_tf32(starts.device):
            chosen, state = policy._predict(
                obs, lstm_states=state, episode_starts=starts, deterministic=deterministic, **_as_keyword(masks)
            )
        refuse_illegal(policy.action_adapter, chosen, masks)
        actions = policy.action_adapter.to_env(chosen.reshape(n_envs, -1))
        if not is_batch:
            actions = actions[0] if policy.action_adapter.is_mixed else actions.squeeze(0)
        return actions, tuple(part.cpu().numpy() for part in state)

    def _take_starts(self, state: State) -> Tensor:
        starts, self._starts = self._starts, None
        flags = np.zeros(state[0].shape[1]) if starts is None else starts
        return torch.tensor(flags, dtype=torch.float32, device=state[0].device)


def for_collection(policy: Any) -> Any:
    """Return the policy, or its adapter if collection must call `forward`: for an override, or for a hook on the policy."""
    needs_forward = own_methods(policy) or (may_have_own_hooks(policy) and not policy._overrides("act"))
    return ContribAdapter(policy) if needs_forward else policy


def takes_masks(policy: Any) -> bool:
    """Return whether `action_masks` can be passed to each of the policy's methods that choose or evaluate actions."""
    return all(_takes_masks(policy, name) for name in _MASKED_METHODS)


def require_mask_arguments(policy: Any) -> None:
    """Raise an error unless the policy can be given action masks. Without them it would play illegal actions."""
    if names := [name for name in _MASKED_METHODS if not _takes_masks(policy, name)]:
        raise TypeError(
            f"The actions have masks, but `{names[0]}` of {type(policy).__name__} takes no `action_masks`, so the policy "
            "would play illegal actions. Derive it from `sb3_recurrent.RecurrentActorCriticPolicy`, and let each of its own "
            "methods take `**kwargs` and pass them on. If it masks its actions in another way, rename the environment's "
            "`action_masks()`."
        )


def refuse_own_methods(policy: Any, what: str) -> None:
    """Raise an error if `what` would bypass a method of the policy's own."""
    if names := own_methods(policy):
        raise TypeError(
            f"{what} does not work with {type(policy).__name__}, since it would bypass the policy's own `{names[0]}`. "
            f"{HOW_TO_PORT}"
        )


HOW_TO_PORT = (
    "Derive the policy from `sb3_recurrent.RecurrentActorCriticPolicy`, and make the change in `extract_features`, "
    "`_build_mlp_extractor`, `action_distribution` or a `Memory` subclass: see 'A policy' in docs/extending.md."
)


def _in_padded_rows(masks: Tensor | None, is_real: Tensor) -> Tensor | None:
    """Spread action masks over a padded batch. Every action is legal in the padding."""
    if masks is None:
        return None
    padded = masks.new_ones(len(is_real), masks.shape[1])
    padded[is_real] = masks
    return padded


def _as_keyword(masks: Tensor | None) -> dict[str, Tensor]:
    return {} if masks is None else {"action_masks": masks}


def _takes_masks(policy: Any, name: str) -> bool:
    """Follow `**kwargs` from each override to the method that it overrides."""
    for owner in policy, *type(policy).__mro__:
        if name in vars(owner):
            parameters = inspect.signature(getattr(owner, name)).parameters
            if "action_masks" in parameters:
                return True
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
                return False
    return False
