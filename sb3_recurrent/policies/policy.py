"""The public policies: `predict`, and sb3-contrib's methods as thin adapters."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.utils import get_device, obs_as_tensor
from torch import Tensor, nn

from sb3_recurrent.batches import RNNStates, SequenceBatch
from sb3_recurrent.files import File
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import reset_where, select_states
from sb3_recurrent.policies.distributions import ActionDistribution, Noise
from sb3_recurrent.policies.masks import check_masks
from sb3_recurrent.policies.network import PolicyNetwork
from sb3_recurrent.policies.policy_file import read_policy, write_policy
from sb3_recurrent.policies.prediction import MASKS_REQUIRED, DroppedStateWatch, check_episode_start, check_state
from sb3_recurrent.sequences import cut

SelfPolicy = TypeVar("SelfPolicy", bound="RecurrentActorCriticPolicy")


class RecurrentActorCriticPolicy(PolicyNetwork):
    """An actor and a critic that remember: extractor, memory, then heads.

    It takes the arguments of SB3's `ActorCriticPolicy`, and:

    - `memory`: `"lstm"`, `"gru"`, `"ln_lstm"`, `"linear"`, `"transformer"`, or a `Memory` subclass.
    - `memory_kwargs`: `hidden_size`, `n_layers`, `init`, and what the kind adds.
    - `critic_memory`: `"separate"`; `"shared"` (both losses train it); `"detached"` (only the actor's does); `"none"`.
    - `reset_memory`: whether an episode's start clears the memory.
    - `critic_only_keys`: keys of a Dict observation that only the critic sees.

    sb3-contrib's `lstm_hidden_size`, `n_lstm_layers`, `lstm_kwargs`, `shared_lstm` and `enable_critic_lstm` work too.

    `forward`, `get_distribution`, `predict_values` and `evaluate_actions` take what sb3-contrib's do: `B` runs of equal
    length, one after another, a state for each, and a flag for each step that starts an episode.
    """

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """The action for one observation or a batch of them, and the state to pass to the next call."""
        if self.training:
            self.set_training_mode(False)
        batch, is_batch = self.observation_adapter.to_batch(observation, optional_keys=self.critic_only_keys)
        n_envs = len(next(iter(batch.values())) if isinstance(batch, dict) else batch)
        starts = check_episode_start(episode_start, n_envs)
        memory_state = initial = self.initial_states(n_envs).pi
        device = initial[0].device
        if state is not None:
            memory_state = check_state(state, initial)
            if self.reset_memory and starts.any():
                memory_state = reset_where(torch.as_tensor(starts, device=device), initial, memory_state)
        masks = self._given_masks(action_masks, n_envs, is_batch)
        with torch.no_grad():
            distribution, memory_state = self.step_actor(obs_as_tensor(batch, device), memory_state, masks)
            chosen = self._choose(distribution, n_envs, deterministic)
            if not math.isfinite(distribution.log_prob(chosen).sum()):
                raise ValueError(
                    "The policy's output is not finite: either its state holds NaN (pass None) or its weights do."
                )
            actions = self.action_adapter.to_env(chosen)
        next_state = tuple(part.cpu().numpy() for part in memory_state)
        self._dropped_state_watch.note(state is None and not starts.all(), next_state[0])
        if is_batch:
            return actions, next_state
        return (actions[0] if self.action_adapter.is_mixed else actions.squeeze(0)), next_state

    def forward(
        self,
        obs: Any,
        lstm_states: RNNStates,
        episode_starts: Tensor,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        """Actions, values `[N, 1]`, log-probabilities and the next states."""
        steps = [partial(self._recall, memory, episode_starts=episode_starts) for memory in self.memories]
        recalled, critic_input, states = self._step_memories(steps, obs, lstm_states)
        distribution = self.action_distribution(recalled, self._given_masks(action_masks, len(recalled)))
        actions = self._choose(distribution, len(recalled), deterministic)
        return (self.action_adapter.shaped(actions), self._values(critic_input), distribution.log_prob(actions), states)

    def get_distribution(
        self, obs: Any, lstm_states: State, episode_starts: Tensor, *, action_masks: Any = None
    ) -> tuple[Any, State]:
        """SB3's distribution object for the actions (ours if they are mixed or masked), and the actor's next state."""
        recalled, state = self._recall(self.actor_memory, self._actor_features(obs), lstm_states, episode_starts)
        masks = self._given_masks(action_masks, len(recalled))
        if self.action_adapter.is_mixed or masks is not None:
            return self.action_distribution(recalled, masks), state
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(recalled)), state

    def predict_values(self, obs: Any, lstm_states: State, episode_starts: Tensor) -> Tensor:
        """The values `[N, 1]`, from the critic's state."""
        return self._step_critic(partial(self._recall, self.memories[-1], episode_starts=episode_starts), obs, lstm_states)

    def evaluate_actions(
        self, obs: Any, actions: Tensor, lstm_states: RNNStates, episode_starts: Tensor, *, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Values `[N, 1]`, log-probabilities and entropies."""
        lengths, pi, _ = self._cut_runs(self.actor_memory, lstm_states.pi, episode_starts)
        _, vf, _ = self._cut_runs(self.memories[-1], lstm_states.vf, episode_starts)
        fields = {"observations": obs, "actions": actions.reshape(len(actions), -1)}
        if (masks := self._given_masks(action_masks, len(actions))) is not None:
            fields["action_masks"] = masks
        values, log_prob, entropy = self.evaluate_sequences(SequenceBatch(fields, RNNStates(pi, vf), lengths))
        return values.unsqueeze(1), log_prob, entropy

    def _predict(
        self, observation: Any, lstm_states: State, episode_starts: Tensor, deterministic: bool = False
    ) -> tuple[Tensor, State]:
        recalled, state = self._recall(self.actor_memory, self._actor_features(observation), lstm_states, episode_starts)
        distribution = self.action_distribution(recalled, self._given_masks(None, len(recalled)))
        return self.action_adapter.shaped(self._choose(distribution, len(recalled), deterministic)), state

    def _process_sequence(
        self, features: Tensor, lstm_states: State, episode_starts: Tensor, lstm: nn.LSTM
    ) -> tuple[Tensor, State]:
        memory = self.actor_memory if lstm is self.lstm_actor else self.memories[-1]
        return self._recall(memory, features, lstm_states, episode_starts)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("lstm_actor", "lstm_critic"):
            raise TypeError(
                f"`{name}` cannot be replaced. To copy weights use `policy.{name}.load_state_dict(other.state_dict())`; for "
                "another recurrence, pass a `Memory` subclass as `policy_kwargs=dict(memory=...)`."
            )
        super().__setattr__(name, value)

    def save(self, path: File) -> None:
        """Save the policy alone. If saving fails, a file that was at `path` is untouched."""
        write_policy(path, self._get_constructor_parameters(), self.state_dict())

    @classmethod
    def load(cls: type[SelfPolicy], path: File, device: torch.device | str = "auto") -> SelfPolicy:
        arguments, weights = read_policy(path)
        policy = cls(**arguments)
        policy.load_state_dict(weights)
        return policy.to(get_device(device))

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        batch, is_batch = self.observation_adapter.to_batch(observation)
        return obs_as_tensor(batch, self.device), is_batch

    @torch.no_grad()
    def reset_noise(self, n_envs: int = 1) -> None:
        """Draw the gSDE noise that `predict` and `forward` use. Collection has its own."""
        super().reset_noise(n_envs)

    @property
    def lstm_actor(self) -> nn.LSTM:
        """The actor's `torch.nn.LSTM`, in an LSTM policy."""
        return cast(nn.LSTM, self.actor_memory.rnn)

    @property
    def lstm_critic(self) -> nn.LSTM | None:
        """The critic's `torch.nn.LSTM`, if it has its own."""
        return None if self.critic_memory is None else cast(nn.LSTM, self.critic_memory.rnn)

    @property
    def lstm_hidden_state_shape(self) -> tuple[int, ...]:
        return tuple(self.actor_memory.initial_state(1)[0].shape)

    @property
    def shared_lstm(self) -> bool:
        return self._options.critic in ("shared", "detached")

    @property
    def enable_critic_lstm(self) -> bool:
        return self.critic_memory is not None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[prefix + our_weight_name(key.removeprefix(prefix))] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @cached_property
    def _dropped_state_watch(self) -> DroppedStateWatch:
        return DroppedStateWatch()

    def _given_masks(self, action_masks: Any, n_envs: int, is_batch: bool = True) -> Tensor | None:
        if action_masks is None:
            if self.requires_masks:
                raise ValueError(MASKS_REQUIRED)
            return None
        is_one = not is_batch or isinstance(action_masks, dict) or (n_envs == 1 and len(action_masks) != 1)
        masks = check_masks(self.action_adapter, [action_masks] if is_one else action_masks, n_envs)
        return torch.as_tensor(masks, device=self.device)

    def _choose(self, distribution: ActionDistribution, n_rows: int, deterministic: bool) -> Tensor:
        if deterministic:
            return distribution.mode()
        if not self.use_sde:
            return distribution.sample(Noise())
        sde: Any = self.action_dist
        exploration = sde.exploration_matrices if len(sde.exploration_matrices) == n_rows else sde.exploration_mat
        return distribution.sample(Noise(exploration=exploration.to(self.device)))

    def _recall(
        self, memory: Memory, features: Tensor, state: Sequence[Tensor], episode_starts: Tensor
    ) -> tuple[Tensor, State]:
        if len(features) == state[0].shape[1]:  # One step of each run, without a branch on values, so that it can be traced.
            initial = tuple(part.to(features.device) for part in memory.initial_state(features.shape[0]))
            state = reset_where(episode_starts != 0, initial, tuple(state)) if self.reset_memory else tuple(state)
            return memory.step(features, state)
        lengths, starting, last_of_run = self._cut_runs(memory, state, episode_starts)
        recalled, final = memory.unroll(features, starting, lengths)
        return recalled, select_states(final, last_of_run)

    def _cut_runs(
        self, memory: Memory, state: Sequence[Tensor], episode_starts: Tensor
    ) -> tuple[np.ndarray, State, np.ndarray]:
        """Runs with resets inside, as sequences: their lengths, their starting states, and which is the last of each run."""
        n_runs, device = state[0].shape[1], state[0].device
        resets = (episode_starts.reshape(n_runs, -1).T.cpu().numpy() != 0) & self.reset_memory
        runs, steps, lengths = cut(resets)
        initial = tuple(part.to(device) for part in memory.initial_state(len(runs)))
        starting = reset_where(torch.as_tensor(resets[steps, runs], device=device), initial, select_states(tuple(state), runs))
        return lengths, starting, np.bincount(runs).cumsum() - 1


class RecurrentActorCriticCnnPolicy(RecurrentActorCriticPolicy):
    """For images, read by SB3's `NatureCNN`."""

    _default_extractor = NatureCNN


class RecurrentMultiInputActorCriticPolicy(RecurrentActorCriticPolicy):
    """For Dict and Tuple observations, read by SB3's `CombinedExtractor`."""

    _default_extractor = CombinedExtractor


class MlpLnLstmPolicy(RecurrentActorCriticPolicy):
    """`MlpLstmPolicy` with layer normalisation inside the cell."""

    _default_memory = "ln_lstm"


class CnnLnLstmPolicy(RecurrentActorCriticCnnPolicy):
    """`CnnLstmPolicy` with layer normalisation inside the cell."""

    _default_memory = "ln_lstm"


def our_weight_name(name: str) -> str:
    """Our name for a weight of sb3-contrib's policy. Our own names pass unchanged."""
    for theirs, ours in ("lstm_actor.", "actor_memory.rnn."), ("lstm_critic.", "critic_memory.rnn."):
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name
