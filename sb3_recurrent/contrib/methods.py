"""sb3-contrib's methods and names, for scripts that use them. Training calls the methods only if one is overridden.

sb3-contrib passes `B` *runs* of equal length, one after another. Unlike our sequences, a run may have resets inside.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_recurrent.batches import Evaluation, RNNStates, SequenceBatch
from sb3_recurrent.contrib.adapter import Adaptable
from sb3_recurrent.contrib.called_memory import call_rnn, called_if_needed, runner_of, with_module
from sb3_recurrent.contrib.foreign_policies import count_as_sb3_contribs
from sb3_recurrent.contrib.names import lstm_paths, module_paths, rename_keys, renamed
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import reset_where, select_states
from sb3_recurrent.sequences import cut
from sb3_recurrent.spaces.distributions import ActionDistribution
from sb3_recurrent.stock import has_stock_methods

_METHODS = ("forward", "evaluate_actions", "get_distribution", "predict_values", "_predict", "_process_sequence")


class ContribMethods(Adaptable):
    """A mixin of `RecurrentActorCriticPolicy`. It has no state of its own."""

    critic: nn.Module | None
    _called_if_needed = staticmethod(called_if_needed)
    _count_as_sb3_contribs: Any = classmethod(count_as_sb3_contribs)

    def own_contrib_methods(self) -> list[str]:
        kind, assigned = type(self), vars(self)
        return [name for name in _METHODS if name in assigned or getattr(kind, name) is not getattr(ContribMethods, name)]

    def forward(
        self: Any,
        obs: Any,
        lstm_states: Any = None,
        episode_starts: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        """Return actions, values `[N, 1]`, log-probabilities and the next states."""
        if lstm_states is None or episode_starts is None:
            raise TypeError(
                "A recurrent policy takes `lstm_states` and `episode_starts` with the observations. SB3's own algorithms "
                "pass neither: train it with `sb3_recurrent.RecurrentPPO`, or another of that package's algorithms."
            )
        distribution, values, states = self._run_both(obs, lstm_states, episode_starts, action_masks)
        actions = self.choose_actions(distribution, len(values), deterministic)
        return (
            self.action_adapter.shaped(actions),
            values,
            distribution.log_prob(actions),
            self.remember_in_both(states, actions),
        )

    def get_distribution(
        self: Any, obs: Any, lstm_states: State, episode_starts: Tensor, *, action_masks: Any = None
    ) -> tuple[Any, State]:
        """Return SB3's distribution object for the actions, or ours if SB3 has none for them, and the actor's next state."""
        features = self.extract_actor_features(obs)
        memory_output, state = self._run_memory(self.actor_memory, features, lstm_states, episode_starts)
        masks = _checked_masks(self, action_masks, len(memory_output))
        if self.action_history and masks is None and isinstance(self.action_space, spaces.Discrete):
            return self.action_dist.proba_distribution(self.action_distribution(memory_output, None).log_probs), state
        if self.action_adapter.is_mixed or masks is not None or self.has_momentum or self.action_history:
            return self.action_distribution(memory_output, masks), state
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(memory_output)), state

    def predict_values(self: Any, obs: Any, lstm_states: State, episode_starts: Tensor) -> Tensor:
        """Return the values `[N, 1]`, from the critic's state."""
        memory, features = self.memories[-1], self.extract_feature_pair(obs)[1]
        return self._values(
            self._critic_input(features, lambda: self._run_memory(memory, features, lstm_states, episode_starts)[0])
        )

    def evaluate_actions(
        self: Any, obs: Any, actions: Tensor, lstm_states: RNNStates, episode_starts: Tensor, *, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return values `[N, 1]`, log-probabilities and entropies."""
        actions = actions.reshape(len(actions), -1)
        needs_sequences = self.remembers_action or not has_stock_methods(self, "evaluate_sequences")
        if "_process_sequence" in self.own_contrib_methods() or not needs_sequences:
            distribution, values, _ = self._run_both(obs, lstm_states, episode_starts, action_masks)
            _, log_prob, entropy = Evaluation.of(distribution, values, actions)
            return values, log_prob, entropy
        resets = self._resets(episode_starts)
        lengths, pi, _ = _cut_runs(self.actor_memory, lstm_states.pi, resets)
        _, vf, _ = _cut_runs(self.memories[-1], lstm_states.vf, resets)
        fields = {"observations": obs, "actions": actions}
        if (masks := _checked_masks(self, action_masks, len(actions))) is not None:
            fields["action_masks"] = masks
        values, log_prob, entropy = self.evaluate_sequences(SequenceBatch(fields, RNNStates(pi, vf), lengths))
        return values.unsqueeze(1), log_prob, entropy

    def _predict(
        self: Any,
        observation: Any,
        lstm_states: State,
        episode_starts: Tensor,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Tensor, State]:
        n_rows, lstm_states = len(episode_starts), self.rewound_where_due(lstm_states)
        if "get_distribution" in self.own_contrib_methods():
            extras = {} if action_masks is None else {"action_masks": action_masks}
            distribution, state = self.get_distribution(observation, lstm_states, episode_starts, **extras)
        else:
            features = self.extract_actor_features(observation)
            memory_output, state = self._run_memory(self.actor_memory, features, lstm_states, episode_starts)
            distribution = self.action_distribution(memory_output, _checked_masks(self, action_masks, n_rows))
        if not isinstance(distribution, ActionDistribution):
            return distribution.get_actions(deterministic=deterministic), state
        actions = self.choose_actions(distribution, n_rows, deterministic)
        return self.action_adapter.shaped(actions), self.remember_action(state, actions)

    @staticmethod
    def _process_sequence(features: Tensor, lstm_states: State, episode_starts: Tensor, lstm: Any) -> tuple[Tensor, State]:
        """Run `lstm`, a torch module or a `Memory`, over the runs. Return its outputs `[N, F]` and each run's last state."""
        run = _run_memory if isinstance(lstm, Memory) else _run_module
        return run(lstm, features, tuple(lstm_states), episode_starts)

    def _run_both(
        self: Any, obs: Any, states: RNNStates, episode_starts: Tensor, action_masks: Any
    ) -> tuple[ActionDistribution, Tensor, RNNStates]:
        steps = [partial(self._run_memory, memory, episode_starts=episode_starts) for memory in self.memories]
        memory_output, critic_input, states = self._step_memories(steps, obs, states)
        distribution = self.action_distribution(memory_output, _checked_masks(self, action_masks, len(memory_output)))
        return distribution, self._values(critic_input), states

    def _run_memory(self: Any, memory: Memory, features: Tensor, state: State, episode_starts: Tensor) -> tuple[Tensor, State]:
        if self.remembers_action and len(features) != state[0].shape[1]:
            raise ValueError("With `previous_action`, each step needs the last one's action. Call the policy step by step.")
        return self._process_sequence(features, state, self._resets(episode_starts), runner_of(memory))

    def _resets(self: Any, episode_starts: Tensor) -> Tensor:
        return episode_starts if self.reset_memory else torch.zeros_like(episode_starts)

    # Attributes.

    @property
    def lstm_actor(self: Any) -> nn.LSTM:
        """The actor's `torch.nn.LSTM`, in an LSTM policy. Another module may be assigned."""
        return cast(nn.LSTM, self.actor_memory.rnn)

    @property
    def lstm_critic(self: Any) -> nn.LSTM | None:
        """The critic's `torch.nn.LSTM`, if it has its own."""
        return None if self.critic_memory is None else cast(nn.LSTM, self.critic_memory.rnn)

    @property
    def lstm_hidden_state_shape(self: Any) -> tuple[int, ...]:
        return tuple(self.actor_memory.initial_state(1)[0].shape)

    @property
    def shared_lstm(self: Any) -> bool:
        return self._options.critic_shares_memory

    @property
    def enable_critic_lstm(self: Any) -> bool:
        return self.critic_memory is not None

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "lstm_actor":
            self.actor_memory = with_module(getattr(self, "actor_memory", None), value)
        elif name == "lstm_critic":
            self.critic_memory = None if value is None else with_module(getattr(self, "critic_memory", None), value)
            if value is not None:
                self.critic, self._options = None, replace(self._options, critic="separate")
            elif self._options.critic == "separate":
                self._options = replace(self._options, critic="detached")
        elif name == "shared_lstm":
            if value and getattr(self, "critic", None) is not None:  # As in sb3-contrib, a critic's own LSTM comes first.
                self.critic, self._options = None, replace(self._options, critic="detached")
        elif name not in ("enable_critic_lstm", "lstm_hidden_state_shape"):  # These only describe the modules.
            super().__setattr__(name, value)

    # The weights' names.

    def named_modules(self: Any, memo: Any = None, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        """torch derives the names of `named_parameters` and `named_buffers` from these."""
        paths = lstm_paths(self, f"{prefix}." if prefix else "")
        return ((renamed(name, paths), module) for name, module in super().named_modules(memo, prefix, *args, **kwargs))

    def state_dict(self: Any, *, prefix: str = "", **kwargs: Any) -> dict[str, Any]:
        state_dict = super().state_dict(prefix=prefix, **kwargs)
        rename_keys(state_dict, prefix, lstm_paths(self, prefix))
        return state_dict

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        rename_keys(state_dict, prefix, module_paths(prefix))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _checked_masks(policy: Any, masks: Any, n_rows: int) -> Tensor | None:
    """Return the masks as `[N, options]`. Training passes them in that form, which a user may not use for a Dict's."""
    is_joined = isinstance(masks, Tensor) and masks.dtype is torch.bool and policy.action_adapter.is_mixed
    if is_joined and masks.shape == (n_rows, sum(policy.action_adapter.choices)):
        return masks
    return policy.masks_to_tensor(masks, n_rows)


def _run_module(rnn: nn.Module, features: Tensor, state: State, resets: Tensor) -> tuple[Tensor, State]:
    """Call the module once for each stretch of time in which no run is reset."""
    n_runs = state[0].shape[1]
    steps = features.reshape(n_runs, -1, features.shape[-1]).transpose(0, 1)
    resets = resets.reshape(n_runs, -1).T != 0
    # A single step needs no look at the values, so that it can be traced.
    later = [] if len(steps) == 1 else (resets[1:].any(1).nonzero().flatten() + 1).tolist()
    outputs = []
    for start, end in itertools.pairwise([0, *later, len(steps)]):
        state = reset_where(resets[start], tuple(map(torch.zeros_like, state)), state)
        output, state = call_rnn(rnn, steps[start:end], state)
        outputs.append(output)
    return torch.cat(outputs).transpose(0, 1).flatten(0, 1), state


def _run_memory(memory: Memory, features: Tensor, state: State, resets: Tensor) -> tuple[Tensor, State]:
    if len(features) == state[0].shape[1]:  # One step of each run, without a branch on values, so that it can be traced.
        initial = tuple(part.to(features.device) for part in memory.initial_state(features.shape[0]))
        return memory.step(features, reset_where(resets != 0, initial, state))
    lengths, starting, last_of_run = _cut_runs(memory, state, resets)
    memory_output, final = memory.unroll(features, starting, lengths)
    return memory_output, select_states(final, last_of_run)


def _cut_runs(memory: Memory, state: Sequence[Tensor], resets: Tensor) -> tuple[np.ndarray, State, np.ndarray]:
    """Cut runs at their resets. Return the sequences' lengths and starting states, and which is the last of each run."""
    n_runs, device = state[0].shape[1], state[0].device
    is_reset = resets.reshape(n_runs, -1).T.cpu().numpy() != 0
    runs, steps, lengths = cut(is_reset)
    initial = tuple(part.to(device) for part in memory.initial_state(len(runs)))
    starting = reset_where(torch.as_tensor(is_reset[steps, runs], device=device), initial, select_states(tuple(state), runs))
    return lengths, starting, np.bincount(runs).cumsum() - 1
