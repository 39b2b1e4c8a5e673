"""The memory states of a rollout. Minibatch cuts move every epoch, so any step may have to start a sequence."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.batches import RNNStates, as_array
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import reset_where, select_states
from sb3_recurrent.sequences import Sequences, offsets, step_numbers

_ARRAY_TYPES = (torch.float32, torch.int64)


class StateStore:
    """One record for each step and memory; the memory decides what a record is."""

    def __init__(self, memories: Sequence[Memory], n_steps: int, n_envs: int, device: torch.device) -> None:
        self.memories, self.n_envs = memories, n_envs
        self.records = [
            tuple(
                part.new_zeros((len(part), n_steps * n_envs, *part.shape[2:]), device=device) for part in _one_record(memory)
            )
            for memory in memories
        ]
        self.first: list[State] = []

    @cached_property
    def slots(self) -> list[list[Any]]:
        """Views `[T, layers, E, ...]` of the records: arrays where NumPy can read them, as its calls cost less."""
        views = [[part.unflatten(1, (-1, self.n_envs)).transpose(0, 1) for part in records] for records in self.records]
        return [[part.numpy() if part.is_cpu and part.dtype in _ARRAY_TYPES else part for part in parts] for parts in views]

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would copy each view, and multiprocessing moves the records from under them.
        vars(self).pop("slots", None)
        return vars(self)

    @staticmethod
    def bytes_per_step(memories: Sequence[Memory]) -> int:
        return sum(part.nbytes for memory in memories for part in _one_record(memory))

    def as_array(self, memory: int, part: int) -> np.ndarray:
        """Return one part of a memory's records as `[T, layers, E, ...]`."""
        return self.records[memory][part].unflatten(1, (-1, self.n_envs)).transpose(0, 1).cpu().numpy()

    def add(self, step: int, states: RNNStates) -> None:
        """Store the states that went into a step. Those of the built-in memories may be arrays."""
        if step == 0:
            self.first = [tuple(part if isinstance(part, Tensor) else torch.from_numpy(part) for part in it) for it in states]
        for memory, slots, state in zip(self.memories, self.slots, states, strict=False):
            for slot, part in zip(slots, memory.record(state), strict=True):
                slot[step] = as_array(part) if type(slot) is np.ndarray else torch.as_tensor(part)

    @torch.no_grad()
    def apply_resets(self, resets: np.ndarray) -> None:
        """Make the state at each reset `[T, E]` the initial one, whichever was added."""
        is_reset = torch.as_tensor(resets, device=self.records[0][0].device)
        for index, memory in enumerate(self.memories):
            initial = tuple(part.to(is_reset.device) for part in memory.initial_state(1))
            self.first[index] = reset_where(is_reset[0], initial, self.first[index])
            for stored, fresh in zip(self.records[index], memory.record(initial), strict=True):
                stored[:, is_reset.flatten()] = fresh

    def starting_states(self, sequences: Sequences) -> RNNStates:
        states = [
            memory.restore(first, records, sequences.steps, sequences.envs)
            for memory, first, records in zip(self.memories, self.first, self.records, strict=False)
        ]
        return RNNStates(states[0], states[-1])

    def refreshed_states(
        self, batches: list[Sequences], resets: np.ndarray, advance: Callable[[Sequences, RNNStates], RNNStates]
    ) -> list[RNNStates]:
        """Return each batch's starting states, recomputed by `advance`, which runs sequences from given states to their ends.

        Sequences that continue one another form a chain, from a reset or the rollout's start. All chains advance together,
        one link at a time, and no call is larger than a batch.
        """
        everything = Sequences(*map(np.concatenate, zip(*batches, strict=True)))
        states = self.starting_states(everything)
        in_time = np.lexsort((everything.steps, everything.envs))
        envs, steps, _ = everything.select(in_time)
        depths = step_numbers(np.diff(np.flatnonzero((steps == 0) | resets[steps, envs]), append=len(steps)))
        for depth in range(1, depths.max() + 1):
            links = np.flatnonzero(depths == depth)
            calls = offsets(everything.lengths[in_time[links - 1]]) // batches[0].lengths.sum()
            for chunk in np.split(links, np.flatnonzero(np.diff(calls)) + 1):
                sources, targets = in_time[chunk - 1], in_time[chunk]
                for state, final in zip(states, advance(everything.select(sources), _select(states, sources)), strict=True):
                    for part, refreshed in zip(state, final, strict=True):
                        part[:, targets] = refreshed
        borders = np.cumsum([len(batch.lengths) for batch in batches])
        return [_select(states, columns) for columns in np.split(np.arange(borders[-1]), borders[:-1])]


def _one_record(memory: Memory) -> State:
    return tuple(part.detach() for part in memory.record(memory.initial_state(1)))


def _select(states: RNNStates, columns: np.ndarray) -> RNNStates:
    return RNNStates(select_states(states.pi, columns), select_states(states.vf, columns))
