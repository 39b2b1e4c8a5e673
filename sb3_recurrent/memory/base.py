"""The interface that every memory implements."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_recurrent.kernels.layers import Layer, Layers
from sb3_recurrent.sequences import invert, pack, take
from sb3_recurrent.stock import NotStock

State = tuple[Tensor, ...]
"""What a memory carries from step to step: tensors of any dtype, with the batch on axis 1."""

Step = Callable[[Tensor, State], tuple[Tensor, State]]
Lengths = np.ndarray | Tensor | Sequence[int]


class Memory(nn.Module, ABC):
    """A function of a sequence so far. It knows nothing of episodes: no sequence that it is given contains a reset.

    A memory is built as `cls(input_size, **memory_kwargs)`. A subclass supplies `output_size`, `initial_state` and `step`.
    The other methods have defaults that work, and are there to be made faster or leaner.
    """

    output_size: int

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Fall back to the plain loop when a subclass overrides `step`, `cell` or `unroll`.

        An inherited fast `unroll`, `unroll_many` or `inference_step` would ignore the override.
        """
        super().__init_subclass__(**kwargs)
        with_mixins = itertools.takewhile(lambda parent: parent is cls or not issubclass(parent, Memory), cls.__mro__)
        own = {name for parent in with_mixins for name in vars(parent)}
        if cls.__module__.startswith(f"{__package__}.") or not own & {"step", "cell", "unroll"}:
            return
        for name in {"unroll", "unroll_many", "inference_step", "_unroll_outputs"} - own:
            setattr(cls, name, vars(Memory)[name])

    @abstractmethod
    def initial_state(self, batch_size: int) -> State:
        """Return the state before a first step. It is a constant: no gradient reaches it."""

    @abstractmethod
    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Read one step `[E, F]` of each sequence; return `[E, output_size]` and a new state, leaving the old one as it is.

        Write it in plain torch, without branches on values: it is what ONNX exports and second derivatives go through.
        """

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        """Read the real steps `[N, F]` of `B` sequences, one sequence after another, each from its own starting state.

        Returns the outputs `[N, output_size]` and each sequence's state after its last step.
        """
        order, rows, sizes = pack(np.asarray(lengths))
        state = select_states(state, order)
        outputs, finished = [], []
        for x_now, still_running in zip(take(x, rows).split(sizes.tolist()), [*sizes[1:], 0], strict=True):
            y, state = self.step(x_now, state)
            outputs.append(y)
            if still_running < len(x_now):
                finished.append(tuple(part[:, still_running:] for part in state))
                state = tuple(part[:, :still_running] for part in state)
        return take(torch.cat(outputs), invert(rows)), select_states(join_states(finished[::-1]), invert(order))

    @classmethod
    def unroll_many(
        cls, memories: Sequence["Memory"], inputs: Sequence[Tensor], states: Sequence[State], lengths: np.ndarray
    ) -> list[Tensor]:
        """Return only the outputs of like memories over the same sequences.

        That is all that training needs. It calls this for memories that are not built in, and on a GPU.
        """
        return [memory._unroll_outputs(x, state, lengths) for memory, x, state in zip(memories, inputs, states, strict=True)]

    def _unroll_outputs(self, x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        """Return `unroll`'s outputs alone, which can be cheaper."""
        return self.unroll(x, state, lengths)[0]

    def inference_step(self) -> Step:
        """Return a function that does what `step` does, for one rollout: in evaluation mode and without gradients.

        Collection on the CPU asks a custom memory for it. The built-in kinds have compiled steps of their own.
        """
        return self.step

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        """Return the compiled layer that does what `unroll` and `step` do. Only the built-in kinds have one.

        Args:
            first_part: Where this memory's parts begin in the pass's state.
        """
        raise NotStock

    def _cache_parts(self) -> list[int]:
        """Return the parts of the state that are a transformer's cache. The part after a cache counts its slots in use."""
        return []

    def rewound(self, state: State, length: Tensor, kept: Tensor) -> State:
        """Return a state after `length` steps as it might be after only `kept`, with what it remembers left in it.

        The option `rewind_memory` calls this. Only a memory whose state drifts with the length needs to change it.
        """
        return state

    def record(self, state: State) -> State:
        """Return what to store of `state` at each step so that `restore` can rebuild it, with the batch on axis 1."""
        return state

    def restore(self, first: State, records: State, steps: np.ndarray, columns: np.ndarray) -> State:
        """Return the states that went into step `steps[b]` of batch column `columns[b]`, as one batch.

        `first` is the whole state that went into step 0. `records` holds `record` of the state that went into each step,
        after any reset, joined along axis 1: step `t` of column `e` is at `t * E + e`.
        """
        return select_states(records, steps * first[0].shape[1] + columns)


def check_lengths(lengths: np.ndarray, n_steps: int) -> None:
    counts = lengths.tolist()  # For a few numbers, Python's own functions are faster.
    if min(counts, default=0) < 1 or sum(counts) != n_steps:
        raise ValueError(f"`lengths` must be positive and add up to the {n_steps} steps given, got {lengths}.")


def select_states(state: State, columns: np.ndarray) -> State:
    return tuple(take(part, columns, axis=1) for part in state)


def join_states(states: Sequence[State]) -> State:
    return tuple(torch.cat(parts, dim=1) for parts in zip(*states, strict=True))


def reset_where(starts: Tensor, initial: State, state: State) -> State:
    """Return `initial` in the columns where `starts` `[E]` is true, and `state` in the others."""
    return tuple(
        torch.where(starts.reshape(1, -1, *[1] * (part.ndim - 2)), fresh, part)
        for fresh, part in zip(initial, state, strict=True)
    )
