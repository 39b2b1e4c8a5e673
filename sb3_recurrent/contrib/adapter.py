"""Collecting, training and predicting through a policy's own `forward`, `evaluate_actions` and the like.

They get what sb3-contrib gives them: states that have not been reset, a flag at each episode's start, and padded batches.
"""

import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_recurrent.batches import Decision, Evaluation, RNNStates, SequenceBatch
from sb3_recurrent.contrib.buffers import in_contrib_layout, padded_rows
from sb3_recurrent.hooks import may_have_own_hooks
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.prediction import check_action_masks, check_episode_start, check_state, count_envs
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.spaces.masks import refuse_illegal
from sb3_recurrent.stock import has_stock_methods
from sb3_recurrent.torch_modes import without_tf32

_MASKED_METHODS = ("forward", "evaluate_actions", "get_distribution", "_predict")
HOW_TO_PORT = (
    "Derive the policy from `sb3_recurrent.RecurrentActorCriticPolicy`, and make the change in `extract_features`, "
    "`_build_mlp_extractor`, `action_distribution` or a `Memory` subclass: see 'A policy' in docs/extending.md."
)


class Adaptable:
    """A mixin of each policy that may have such methods. It answers for them, so that no caller needs to look."""

    def own_contrib_methods(self) -> list[str]:
        """Return the names of those of sb3-contrib's methods that the policy does not take from us."""
        raise NotImplementedError

    def for_training(self) -> Any:
        """Return what evaluates batches: the policy, or its adapter."""
        return ContribAdapter(self) if self.own_contrib_methods() else self

    def for_collection(self: Any) -> Any:
        """Return what acts in a rollout: the policy, or its adapter. A hook on the policy needs that too, to run."""
        needs_forward = self.own_contrib_methods() or (may_have_own_hooks(self) and has_stock_methods(self, "act"))
        return ContribAdapter(self) if needs_forward else self

    def stored_memories(self: Any) -> list[Memory]:
        """Return the memories whose states the buffer keeps. Own methods may use the critic's state for anything."""
        memories = self.memories
        return [memories[0], memories[-1]] if self.own_contrib_methods() else memories

    def resets_own_states(self: Any) -> bool:
        """Return whether the buffer should keep the states from before each reset, which only whole records allow."""
        return bool(self.own_contrib_methods()) and all(type(memory).record is Memory.record for memory in self.memories)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """Return the action for one observation or a batch of them, and the state to pass to the next call."""
        if self.own_contrib_methods():
            return ContribAdapter(self).predict(observation, state, episode_start, deterministic, action_masks)
        return super().predict(observation, state, episode_start, deterministic, action_masks=action_masks)

    def has_finite_features(self, obs: Any) -> bool:
        return bool(self.own_contrib_methods()) or super().has_finite_features(obs)  # A `forward` is judged by its output.

    def is_plain(self) -> bool:
        return not self.own_contrib_methods() and super().is_plain()

    def refuse_bypass(self, what: str) -> None:
        names = self.own_contrib_methods()
        if names:
            raise TypeError(
                f"{what} does not work with {type(self).__name__}, since it would bypass the policy's own `{names[0]}`. "
                f"{HOW_TO_PORT}"
            )

    def require_mask_arguments(self) -> None:
        for name in _MASKED_METHODS:
            if not _takes_masks(self, name):
                raise TypeError(
                    f"The actions have masks, but `{name}` of {type(self).__name__} takes no `action_masks`, so the policy "
                    "would play illegal actions. Derive it from `sb3_recurrent.RecurrentActorCriticPolicy`, and let each of "
                    "its own methods take `**kwargs` and pass them on. If it masks its actions in another way, rename the "
                    "environment's `action_masks()`."
                )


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

    def act(self, obs: Any, states: RNNStates, masks: Tensor | None, noise: Noise) -> Decision:
        actions, values, log_probs, states = self._policy(obs, states, self._take_starts(states.pi), **_as_keyword(masks))
        return Decision(actions.reshape(len(values), -1), values, log_probs.flatten(), RNNStates(*map(tuple, states)))

    def step_critic(self, obs: Any, state: State) -> Tensor:
        return self._policy.predict_values(obs, state, self._take_starts(state))

    @torch.no_grad()
    def draw_noise(self, n_envs: int, generator: torch.Generator) -> Noise:
        if self._policy.use_sde:
            self._policy.reset_noise(n_envs)
        return Noise()

    def evaluate_sequences(self, batch: SequenceBatch) -> Evaluation:
        padded = in_contrib_layout(batch)
        is_real = padded.mask != 0
        actions = padded.actions.flatten() if isinstance(self._policy.action_space, spaces.Discrete) else padded.actions
        masks = batch.fields.get("action_masks")
        if masks is not None:
            masks = ~padded_rows(~masks, batch.lengths)  # Every action is legal in the padding.
        values, log_prob, entropy = self._policy.evaluate_actions(
            padded.observations, actions, padded.lstm_states, padded.episode_starts, **_as_keyword(masks)
        )
        return Evaluation(values.flatten()[is_real], log_prob[is_real], None if entropy is None else entropy[is_real])

    @torch.no_grad()
    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        policy = self._policy
        policy.set_training_mode(False)
        obs, is_batch = policy.obs_to_tensor(observation)
        n_envs = count_envs(obs)
        initial = policy.initial_states(n_envs).pi
        state = initial if state is None else check_state(state, initial)
        self._starts = check_episode_start(episode_start, n_envs)
        legal = check_action_masks(action_masks, policy.action_adapter, policy.requires_masks, n_envs, is_batch)
        masks = None if legal is None else torch.as_tensor(legal, device=policy.device)
        if masks is not None:
            policy.require_mask_arguments()
        starts = self._take_starts(state)
        with without_tf32(starts.device):
            chosen, state = policy._predict(
                obs, lstm_states=state, episode_starts=starts, deterministic=deterministic, **_as_keyword(masks)
            )
        refuse_illegal(policy.action_adapter, chosen, masks)
        actions = policy.action_adapter.to_env(chosen.reshape(n_envs, -1))
        return actions if is_batch else policy.action_adapter.unbatched(actions), tuple(part.cpu().numpy() for part in state)

    def _take_starts(self, state: State) -> Tensor:
        starts, self._starts = self._starts, None
        flags = np.zeros(state[0].shape[1]) if starts is None else starts
        return torch.tensor(flags, dtype=torch.float32, device=state[0].device)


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
