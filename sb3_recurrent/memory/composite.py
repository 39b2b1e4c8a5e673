"""Several memories as one."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass, chain, side_by_side
from sb3_recurrent.memory.base import Lengths, Memory, State, Step


class CompositeMemory(Memory):
    """Memories side by side, which read one input and whose outputs are joined.

        x -> stages -> encoder -+-> memories[0] -+
                                +-> memories[1] -+-> y
                                +----------------+

    The state is the memories' states, the tail's and then the stages', in one tuple.

    Args:
        stages: Memories that the input passes through first, one after another.
        encoder: A module without a state. If there is one, its output is also the first part of `y`.
        input_size: The width of what the memories read.
        n_passed: This many last columns of the stages' output are also the last part of `y`.
        tail: A memory that those columns go through on their way.
    """

    def __init__(
        self,
        stages: Sequence[Memory],
        encoder: nn.Module | None,
        memories: Sequence[Memory],
        input_size: int,
        n_passed: int = 0,
        tail: Memory | None = None,
    ) -> None:
        super().__init__()
        self.stages, self.encoder, self.memories = nn.ModuleList(stages), encoder, nn.ModuleList(memories)
        self.n_passed, self.tails = n_passed, nn.ModuleList([] if tail is None else [tail])
        n_last = n_passed if tail is None else tail.output_size
        self.output_size = (0 if encoder is None else input_size) + sum(memory.output_size for memory in memories) + n_last
        self._state_slices = _slices([len(member.initial_state(1)) for member in self.members])
        self._record_slices = _slices([len(member.record(member.initial_state(1))) for member in self.members])

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_modules"].setdefault("tails", nn.ModuleList())  # Release 0.2 pickled none.
        super().__setstate__(state)

    @property
    def members(self) -> list[Memory]:
        """The memories, any tail and the stages, in the order of their states."""
        children: Any = self._modules  # This runs at every step, and looking up a module as an attribute is slow.
        return [*children["memories"], *children["tails"], *children["stages"]]

    @property
    def first_stage_part(self) -> int:
        """Where the stages' parts begin, in the state and in a record alike. It counts from the end."""
        return self._state_slices[-len(self.stages)].start - self._state_slices[-1].stop

    def initial_state(self, batch_size: int) -> State:
        return tuple(part for member in self.members for part in member.initial_state(batch_size))

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self._run([member.step for member in self.members], x, state)

    def inference_step(self) -> Step:
        return partial(self._run, [member.inference_step() for member in self.members])

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        return self._run([partial(member.unroll, lengths=lengths) for member in self.members], x, state)

    def _unroll_outputs(self, x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        def outputs_only(member: Memory, x: Tensor, state: State) -> tuple[Tensor, State]:
            return type(member).unroll_many([member], [x], [state], lengths)[0], ()

        return self._run([partial(outputs_only, member) for member in self.members], x, state)[0]

    def rewound(self, state: State, length: Tensor, kept: Tensor) -> State:
        members = zip(self.members, self._state_slices, strict=True)
        return tuple(part for member, own in members for part in member.rewound(state[own], length, kept))

    def record(self, state: State) -> State:
        records: State = ()
        for member, own in zip(self.members, self._state_slices, strict=True):
            records += member.record(state[own])
        return records

    def restore(self, first: State, records: State, steps: np.ndarray, columns: np.ndarray) -> State:
        restored: State = ()
        for member, own_state, own_record in zip(self.members, self._state_slices, self._record_slices, strict=True):
            restored += member.restore(first[own_state], records[own_record], steps, columns)
        return restored

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        members = zip(self.members, self._state_slices, strict=True)
        compiled = [member._compiled(layers, first_part + own.start) for member, own in members]
        first_tail, first_stage = len(self.memories), len(self.memories) + len(self.tails)
        memories, tails, stages = compiled[:first_tail], compiled[first_tail:first_stage], compiled[first_stage:]
        if self.encoder is None:
            body = side_by_side(*memories)
        else:
            body = chain(layers.whole(self.encoder), side_by_side(chain(), *memories))
        return chain(*stages, side_by_side(body, chain(_last_columns(self.n_passed), *tails)) if self.n_passed else body)

    def _cache_parts(self) -> list[int]:
        members = zip(self.members, self._state_slices, strict=True)
        return [own.start + part for member, own in members for part in member._cache_parts()]

    def _run(self, runs: Sequence[Step], x: Tensor, state: State) -> tuple[Tensor, State]:
        """Pass `x` through the members, given how to run each: for one step, or over whole sequences."""
        states = [tuple(state[own]) for own in self._state_slices]
        n_memories = len(self.memories)
        for index in range(n_memories + len(self.tails), len(runs)):
            x, states[index] = runs[index](x, states[index])
        outputs, passed = [], [x[:, -self.n_passed :]] if self.n_passed else []
        if self.tails:
            passed[0], states[n_memories] = runs[n_memories](passed[0], states[n_memories])
        if self.encoder is not None:
            x = self.encoder(x)
            outputs.append(x)
        for index in range(n_memories):
            y, states[index] = runs[index](x, states[index])
            outputs.append(y)
        return torch.cat(outputs + passed, dim=1), tuple(itertools.chain(*states))


def _last_columns(n_columns: int) -> Layer:
    def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
        def backward(dy: np.ndarray) -> np.ndarray:
            dx = np.zeros_like(x)
            dx[:, -n_columns:] = dy
            return dx

        return x[:, -n_columns:], backward

    return forward


def _slices(sizes: list[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))
