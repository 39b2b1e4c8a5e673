"""The replay buffer: the steps of off-policy learning, served as sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from sb3_recurrent.batches import ReplayBatch, RNNStates, SequenceBatch, as_tensors
from sb3_recurrent.memory import State
from sb3_recurrent.memory.base import select_states
from sb3_recurrent.rollouts.experience import Experience, Step
from sb3_recurrent.running_moments import exact_type
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter

STATE_EVERY = 16
"""The steps of an episode between two stored states."""
_MOST_DRAWS = 100
_CONTEXT_SKEW = 4  # Half of all contexts ask for under a sixteenth of `context_length`.
_MOST_STATES_AT_ONCE, _MOST_BYTES_AT_ONCE = 64, 2**20

Scale = Callable[[str, np.ndarray], np.ndarray]
"""Turns one part of a batch of stored observations into what the policy takes."""


class _Draw(NamedTuple):
    """The rows `[B, ...]` of a batch's contexts and of its runs, each with which of them are there."""

    context: np.ndarray
    in_context: np.ndarray
    run: np.ndarray
    in_run: np.ndarray
    is_trained: np.ndarray
    """Which of a run's rows start a transition. The others only end one."""


class RecurrentReplayBuffer:
    """The latest `buffer_size` observations of all environments, with what was done after each.

    A sequence starts at an episode's start or at a stored state. The weights that wrote a state grow old, so
    `refresh_states` computes it anew.

    Args:
        initial_state: The memory's, for one environment.
        reset_memory: Whether an episode's start clears the memory, and so ends a sequence.
    """

    def __init__(
        self,
        buffer_size: int,
        observations: ObservationAdapter,
        actions: ActionAdapter,
        initial_state: State,
        reset_memory: bool = True,
    ) -> None:
        self.buffer_size, self.device = buffer_size, initial_state[0].device
        self.experience = Experience(buffer_size, observations.part_spaces(), actions, reset_memory)
        self._is_dict = observations.is_dict
        self._states = _StateRing(buffer_size // STATE_EVERY + 1, initial_state)
        self._state_numbers = np.zeros(buffer_size, np.int64)
        """For each row that has a stored state, that state's number."""
        self._n_refreshed = 0

    @staticmethod
    def bytes_per_step(observations: ObservationAdapter, actions: ActionAdapter, initial_state: State) -> int:
        state_bytes = sum(part.nbytes for part in initial_state) + 8
        return Experience.bytes_per_row(observations.part_spaces(), actions) + 8 + state_bytes // STATE_EVERY

    def size(self) -> int:
        """Return how many transitions it holds."""
        return self.experience.n_steps

    @property
    def full(self) -> bool:
        return self.experience.end >= self.buffer_size

    # Storing.

    def add(self, step: Step, state: State, envs: np.ndarray) -> None:
        """Store the step of the environments `envs`. The memory's `state` went into it."""
        rows = np.array([self.experience.add(step, env, unknown_time=STATE_EVERY) for env in envs.tolist()], np.int64)
        needs_state = self._has_state(rows)
        if needs_state.any():
            numbers = self._number_states(rows[needs_state])
            self._states.write(numbers, select_states(state, envs[needs_state]))

    def compute_states(
        self, first_row: int, advance: Callable[[SequenceBatch], State], empty_at: Callable[[int], State], scale: Scale
    ) -> None:
        """Give states to the rows from `first_row` on, which came without any. Each is computed from the one before it.

        Where the ring has lost an episode's start, the oldest state is `empty_at` its time.
        """
        rows = self.experience.steps_from(first_row)
        rows = rows[self._has_state(rows)]
        numbers, times = self._number_states(rows), self.experience.times[rows % self.buffer_size]
        for index in np.flatnonzero(~self._steps_into(rows)[1]):
            self._states.write(numbers[[index]], empty_at(int(times[index])))
        in_time = np.argsort(times, kind="stable")
        for alike in np.split(rows[in_time], np.flatnonzero(np.diff(times[in_time])) + 1):
            self._recompute(alike, advance, scale)

    def refresh_states(self, n_states: int, advance: Callable[[SequenceBatch], State], scale: Scale) -> None:
        """Compute the next `n_states` stored states in turn anew. `advance` returns the states after a batch's sequences."""
        rows = self._states.rows[: self._states.end]
        places = (self._n_refreshed + np.arange(min(n_states, len(rows)))) % max(len(rows), 1)
        self._n_refreshed = int(places[-1]) + 1 if len(places) else 0
        self._recompute(rows[places], advance, scale)

    def _has_state(self, rows: np.ndarray) -> np.ndarray:
        times = self.experience.times[rows % self.buffer_size]
        return (times % STATE_EVERY == 0) & (times > 0)

    def _number_states(self, rows: np.ndarray) -> np.ndarray:
        numbers = self._state_numbers[rows % self.buffer_size] = self._states.reserve(rows)
        return numbers

    def _steps_into(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows `[B, STATE_EVERY]` from the state before each row's own, and whether those are all there."""
        earlier, is_there = self.experience.rows_before(rows, np.full(len(rows), STATE_EVERY))
        return earlier, (is_there.sum(1) == STATE_EVERY) & self._can_start(earlier[:, 0])

    @torch.no_grad()
    def _recompute(self, rows: np.ndarray, advance: Callable[[SequenceBatch], State], scale: Scale) -> None:
        rows = rows[rows >= self.experience.first]
        earlier, is_whole = self._steps_into(rows)
        rows, earlier = rows[is_whole], earlier[is_whole]
        # Large batches of images would leave the heap in pieces.
        bytes_per_state = STATE_EVERY * sum(part[0].nbytes for part in self.experience.observations.values())
        n_at_once = min(_MOST_BYTES_AT_ONCE // bytes_per_state + 1, _MOST_STATES_AT_ONCE)
        for first in range(0, len(rows), n_at_once):
            own = slice(first, first + n_at_once)
            batch = self._sequences(earlier[own], np.ones(earlier[own].shape, bool), scale)
            self._states.write(self._state_numbers[rows[own] % self.buffer_size], advance(batch))

    # Serving.

    def sample(
        self, batch_size: int, sequence_length: int, context_length: int, rng: np.random.Generator, scale: Scale
    ) -> ReplayBatch:
        """Draw `batch_size` transitions, each of the buffer's as likely as any other.

        They come in runs of up to `sequence_length`. Before its run a sequence has a context of up to `context_length` steps,
        and as many more as lead back to a stored state. Most contexts are short, which is cheap, and a few are long.
        """
        experience = self.experience
        context, in_context, run, in_run, is_trained = self._draw(batch_size, sequence_length, context_length, rng)
        rows, is_used = np.hstack([context, run]), np.hstack([in_context, in_run])
        is_head_row = np.hstack([np.zeros_like(in_context), in_run])[is_used]
        steps, before = run[is_trained] % self.buffer_size, np.flatnonzero(is_trained[in_run])
        masks = experience.masks
        fields = {
            "rows": np.flatnonzero(is_head_row),
            "before": before,
            "after": before + ~experience.is_terminal[steps],
            "actions": experience.actions[steps],
            "rewards": experience.rewards[steps],
            "is_terminal": experience.is_terminal[steps],
            "goes_on": np.roll(is_trained, -1, axis=1)[is_trained],
        }
        legal = None if masks is None else as_tensors(masks[run[in_run] % self.buffer_size], self.device)
        return ReplayBatch(self._sequences(rows, is_used, scale), action_masks=legal, **as_tensors(fields, self.device))

    def observations(self, rows: np.ndarray, scale: Scale) -> Any:
        """Return the observations of these rows as the policy takes them."""
        parts = {}
        for key, stored in self.experience.observations.items():
            values = scale(key, stored.take(rows % self.buffer_size, 0))
            parts[key] = values if values.dtype == np.uint8 else values.astype(exact_type(values.dtype), copy=False)
        return parts if self._is_dict else parts[""]

    def _draw(self, batch_size: int, sequence_length: int, context_length: int, rng: np.random.Generator) -> _Draw:
        experience, firsts = self.experience, np.zeros(0, np.int64)
        n_rows = 3 * batch_size // 2 + sequence_length  # Each brings one transition on average, so one draw mostly suffices.
        for _ in range(_MOST_DRAWS):
            # Episodes are cut into runs at fixed steps. With runs that start anywhere, an episode's first steps would be rare.
            rows = rng.integers(experience.first, experience.end, n_rows)
            firsts = np.append(firsts, rows[experience.starts_run(rows, sequence_length)])
            times = experience.times[firsts % self.buffer_size]
            least_lengths = (context_length * rng.random(len(firsts)) ** _CONTEXT_SKEW).astype(np.int64)
            times_of_states = (times - least_lengths).clip(0) // STATE_EVERY * STATE_EVERY
            context, in_context = experience.rows_before(firsts, times - times_of_states)
            run, is_step = experience.runs_from(firsts, sequence_length)
            is_usable = is_step & self._can_start(np.hstack([context, run])[:, 0])[:, None]
            if is_usable.sum() >= batch_size:
                is_trained = is_usable & (is_usable.cumsum().reshape(run.shape) <= batch_size)
                in_run = is_trained.copy()
                in_run[:, 1:] |= (is_trained & ~experience.is_terminal[run % self.buffer_size])[:, :-1]
                return _Draw(*(part[is_trained[:, 0]] for part in (context, in_context, run, in_run, is_trained)))
        raise ValueError("The replay buffer holds too few whole sequences. Raise `buffer_size` or `learning_starts`.")

    def _can_start(self, rows: np.ndarray) -> np.ndarray:
        """Return whether these rows are still there, and have an empty memory or a stored state."""
        places = rows % self.buffer_size
        has_state = self._has_state(rows) & (self._state_numbers[places] >= self._states.first)
        return (rows >= self.experience.first) & ((self.experience.times[places] == 0) | has_state)

    def _sequences(self, rows: np.ndarray, is_used: np.ndarray, scale: Scale) -> SequenceBatch:
        """Return the used `rows` `[B, T]` as sequences. The first column has each one's first row, used or not."""
        places, steps = rows[:, 0] % self.buffer_size, rows[is_used]
        state = self._states.read(self._state_numbers[places], is_empty=self.experience.times[places] == 0)
        fields = {
            "observations": self.observations(steps, scale),
            "actions": self.experience.actions[steps % self.buffer_size],
        }
        tensors = {name: as_tensors(field, self.device) for name, field in fields.items()}
        return SequenceBatch(tensors, RNNStates(state, state), is_used.sum(1))


class _StateRing:
    """The latest `capacity` stored states, by their running numbers. One more place holds the initial state."""

    def __init__(self, capacity: int, initial: State) -> None:
        self._capacity, self.end = capacity, 0
        self._parts = tuple(part.new_empty(len(part), capacity + 1, *part.shape[2:]) for part in initial)
        self._initial = initial
        self._put(np.array([capacity]), initial)
        self.rows = np.zeros(capacity, np.int64)
        """The row that each state goes into."""

    @property
    def first(self) -> int:
        return max(self.end - self._capacity, 0)

    def reserve(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers of new states for these rows. Each is the initial state until it is written."""
        numbers = np.arange(self.end, self.end + len(rows))
        self.rows[numbers % self._capacity], self.end = rows, self.end + len(rows)
        self.write(numbers, self._initial)
        return numbers

    def write(self, numbers: np.ndarray, state: State) -> None:
        self._put(numbers % self._capacity, state)

    def read(self, numbers: np.ndarray, is_empty: np.ndarray) -> State:
        places = torch.as_tensor(np.where(is_empty, self._capacity, numbers % self._capacity), device=self._parts[0].device)
        return tuple(part.index_select(1, places) for part in self._parts)

    def _put(self, places: np.ndarray, state: State) -> None:
        for stored, part in zip(self._parts, state, strict=True):
            stored[:, places] = part
