"""The rollout buffer."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import get_device
from torch import Tensor

from sb3_recurrent.batches import RNNStates, SequenceBatch, as_array, as_tensors, map_parts
from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.contrib.mixins import ContribBuffer
from sb3_recurrent.memory import Memory
from sb3_recurrent.rollouts.states import StateStore
from sb3_recurrent.running_moments import exact_type
from sb3_recurrent.sequences import Sequences, cut, shuffle, to_device

_SCALAR_FIELDS = ("rewards", "episode_starts", "values", "log_probs", "advantages", "returns")
_LOWEST_LAMBDA, _STEERING_LAMBDA, _HIGHEST_LAMBDA = 0.3, 0.9, 0.95
_BYTES_AHEAD = 2**20


class RecurrentRolloutBuffer(ContribBuffer, RolloutBuffer):  # type: ignore[misc]
    """One rollout of any observation space, served as shuffled sequences.

    As in SB3, whose GAE it inherits, the fields are NumPy arrays `[T, E, ...]` that callbacks may read and edit. They keep
    that shape during training. Images stay uint8.

    Args:
        memories: The actor's memory, and the critic's if it has its own.
        reset_memory: Whether an episode's start clears the memory, and so ends a sequence.
    """

    observations: Any
    gae_lambda: Any
    last_gae_lambda = math.nan
    """The lambda that the present advantages were computed with."""
    keeps_states = False
    """Whether the state at an episode's start is stored as it was added, for a policy that does its own resetting."""
    is_resetting: np.ndarray | None = None
    """`[T, E]`: the steps that only reset a `gymnasium.vector` environment. Each is an episode that is not served."""

    memories = property(lambda self: self._states.memories)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        *,
        memories: Sequence[Memory],
        reset_memory: bool = True,
    ) -> None:
        device = get_device(device)
        _require_room(buffer_size, n_envs, observation_space, action_space, memories, device)
        self.reset_memory = reset_memory
        self._states = StateStore(memories, buffer_size, n_envs, device)
        self._tensors: dict[str, Any] = {}
        self.extras: dict[str, np.ndarray] = {}
        """Further fields, by the names that `add` was given."""
        super().__init__(buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs)

    def reset(self) -> None:
        # The old arrays go first, so that two rollouts never take up memory at once. A callback may still hold them.
        self.observations, self._tensors, self.extras = None, {}, {}
        shape, space = (self.buffer_size, self.n_envs), self.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else space
        self.observations = map_parts(self._empty_observations, parts)
        self.actions = np.zeros((*shape, self.action_dim), _stored_type(self.action_space))
        for name in _SCALAR_FIELDS:
            setattr(self, name, np.zeros(shape, np.float32))
        self.pos, self.full = 0, False

    def add(
        self,
        obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: Tensor,
        log_prob: Tensor,
        lstm_states: RNNStates,
        **extras: np.ndarray,
    ) -> None:
        """Store one step of each environment. `lstm_states` are the states that went into the step."""
        step = self.pos
        if isinstance(obs, dict):
            self.observations = {key: _with_step(stored, step, obs[key]) for key, stored in self.observations.items()}
        else:
            self.observations = _with_step(self.observations, step, obs)
        self.actions[step] = action.reshape(self.n_envs, -1)
        self.rewards[step], self.episode_starts[step] = reward, episode_start
        self.values[step], self.log_probs[step] = as_array(value).ravel(), as_array(log_prob)
        self._states.add(step, lstm_states)
        for name, values in extras.items():
            if name not in self.extras:
                self.extras[name] = np.zeros((self.buffer_size, *values.shape), values.dtype)
            self.extras[name][step] = values
        self.pos += 1
        self.full = self.pos == self.buffer_size
        if self.full and not self.keeps_states:
            self._states.apply_resets(self._resets())

    def compute_returns_and_advantage(self, last_values: Tensor, dones: np.ndarray) -> None:
        """Run SB3's GAE. With `gae_lambda="auto"` it runs twice, as its advantages for a lambda of 0 are the TD errors."""
        given = self.gae_lambda
        try:
            if given == "auto":
                self.gae_lambda = 0
                super().compute_returns_and_advantage(last_values, dones)
                errors, rewards = map(self.real, (self.advantages, self.extras.get("rewards", self.rewards)))
                self.gae_lambda = choose_gae_lambda(errors, rewards, is_steering=self.actions.dtype.kind == "f")
            super().compute_returns_and_advantage(last_values, dones)
        finally:
            self.last_gae_lambda, self.gae_lambda = self.gae_lambda, given
        self.forget_tensors()

    def stored_states(self, part: int) -> np.ndarray:
        """Return one part `[T, layers, E, ...]` of the records of the actor's memory."""
        return self._states.as_array(0, part)

    def minibatches(
        self,
        batch_size: int | None = None,
        *,
        sequence_length: int | None = None,
        rng: np.random.Generator | None = None,
        refresh: Callable[[SequenceBatch], RNNStates] | None = None,
    ) -> Iterator[SequenceBatch]:
        """Serve one epoch: every step once, in batches of `batch_size` real steps.

        Args:
            batch_size: `None` gives the whole rollout at once.
            sequence_length: The most steps in one sequence.
            rng: Shuffles the sequences. By default one is seeded from NumPy's global generator.
            refresh: Gives a batch's final states. With it, starting states are recomputed rather than read from storage.
        """
        if not self.full:
            raise ValueError(
                f"The buffer holds {self.pos} of {self.buffer_size} steps. Collect a whole rollout before training."
            )
        resets = self._resets()
        rng = rng or np.random.default_rng(np.random.randint(2**31))
        sequences = cut(resets, sequence_length)
        if self.is_resetting is not None:
            sequences = sequences.select(~self.is_resetting[sequences.steps, sequences.envs])
        batches = shuffle(sequences, batch_size or resets.size, rng)
        if refresh is None:
            states: Iterable[RNNStates] = map(self._states.starting_states, batches)
        else:
            states = self._states.refreshed_states(batches, resets, lambda *run: refresh(self._batch(*run)))
        return _gathered_ahead(map(self._batch, batches, states))

    def real(self, field: np.ndarray) -> np.ndarray:
        """Return a field `[T, E, ...]` as `[N, ...]`, without any resetting steps."""
        return field.reshape(-1, *field.shape[2:]) if self.is_resetting is None else field[~self.is_resetting]

    def forget_tensors(self) -> None:
        """The fields may have been edited since they were last served."""
        self._tensors = {}

    def _resets(self) -> np.ndarray:
        return self.episode_starts != 0 if self.reset_memory else np.zeros(self.episode_starts.shape, bool)

    def _empty_observations(self, space: Any) -> np.ndarray:
        return np.zeros((self.buffer_size, self.n_envs, *space.shape), _stored_type(space))

    def _batch(self, sequences: Sequences, states: RNNStates) -> SequenceBatch:
        if not self._tensors:
            self._tensors = {name: map_parts(self._flat_tensor, field) for name, field in self._training_fields().items()}
        rows = to_device(sequences.rows(self.n_envs), self.device)
        fields = {name: map_parts(lambda part: part.index_select(0, rows), field) for name, field in self._tensors.items()}
        return SequenceBatch(fields, states, sequences.lengths)

    def _training_fields(self) -> dict[str, Any]:
        advantages = self.advantages
        if "actor_weights" in self.extras:
            mean = self.real(advantages).mean()
            advantages = mean + self.extras["actor_weights"] * (advantages - mean)
        return {
            "observations": self.observations,
            "actions": self.actions,
            "old_values": self.values,
            "old_log_prob": self.log_probs,
            "advantages": advantages,
            "returns": self.returns,
            "episode_starts": self.episode_starts,
            **self.extras,
        }

    def _flat_tensor(self, array: np.ndarray) -> Tensor:
        """`[T * E, ...]` on the device: one transfer for each rollout, and on the CPU no copy at all."""
        return as_tensors(array, self.device).flatten(0, 1)


def _gathered_ahead(batches: Iterator[SequenceBatch]) -> Iterator[SequenceBatch]:
    """Gather several small batches in a row. That takes a fraction of the time, since the code stays in the cache."""
    waiting, n_bytes = [], 0
    for batch in batches:
        waiting.append(batch)
        observations = batch.observations.values() if isinstance(batch.observations, dict) else [batch.observations]
        n_bytes += sum(part.nbytes for part in (*observations, *batch.states.pi))
        if n_bytes > _BYTES_AHEAD:
            yield from waiting
            waiting, n_bytes = [], 0
    yield from waiting


def _with_step(stored: np.ndarray, step: int, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and stored.dtype.kind != "f":  # VecNormalize makes fractions of a space of whole numbers.
        stored = stored.astype(np.float32)
    stored[step] = values.reshape(stored.shape[1:])
    return stored


def _stored_type(space: spaces.Space) -> type[np.generic]:
    """Return a type that torch takes, and that rounds nothing: wide numbers are centred before they become float32."""
    if space.dtype == np.uint8 and isinstance(space, spaces.Box):
        return np.uint8
    return np.int64 if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else exact_type(space.dtype)


def _require_room(
    n_steps: int,
    n_envs: int,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    memories: Sequence[Memory],
    device: torch.device,
) -> None:
    parts = [*observation_space.values()] if isinstance(observation_space, spaces.Dict) else [observation_space]
    field_bytes = sum(math.prod(part.shape or ()) * np.dtype(_stored_type(part)).itemsize for part in [*parts, action_space])
    step_bytes = field_bytes + 4 * len(_SCALAR_FIELDS) + StateStore.bytes_per_step(memories)
    what = f"A rollout of n_steps={n_steps:,} in {n_envs:,} environment(s)"
    live_bytes = sum(part.nbytes for memory in memories for part in memory.initial_state(1))
    n_bytes = n_envs * (n_steps * step_bytes + live_bytes)
    require_capacity(n_bytes, device, what, "Lower `n_steps`, the number of environments or the memory's size.")


def choose_gae_lambda(td_errors: np.ndarray, rewards: np.ndarray, is_steering: bool = False) -> float:
    """Return the usual 0.95, unless surprising rewards come at nearly every step.

    An advantage adds up about `1 / (1 - lambda)` TD errors. If each step has a surprising reward of its own, as in a quiz,
    the later ones only bury the action's. If surprises are rare, or come from the critic's changes of mind, a long sum adds
    little noise and protects against the critic's mistakes.

    The errors' kurtosis is about the number of steps for each surprise. Their squared correlation with the rewards is the
    share of the surprise that the rewards explain. The sum's length is half of the first, divided by the second.

    An agent that `is_steering`, with more than a choice among categories, surprises its critic with each action's noise. Its
    sum is also no longer than the steps for each surprise, or 10.
    """
    errors, rewards = (values.astype(float) - values.mean(dtype=float) for values in (td_errors, rewards))
    if not (errors.any() and rewards.any() and np.isfinite(errors).all()):
        return _HIGHEST_LAMBDA
    kurtosis = np.mean(errors**4) / errors.var() ** 2
    reward_share = np.mean(errors * rewards) ** 2 / (errors.var() * rewards.var())
    highest = np.clip(1 - 1 / kurtosis, _STEERING_LAMBDA, _HIGHEST_LAMBDA) if is_steering else _HIGHEST_LAMBDA
    return float(np.clip(1 - 2 * reward_share / kurtosis, _LOWEST_LAMBDA, highest))
