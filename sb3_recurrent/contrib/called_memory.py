"""A memory that calls its recurrent module, for one that a script has replaced or hooked. The built-in kinds only read it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_recurrent.hooks import has_hooks
from sb3_recurrent.memory import MEMORY_KINDS, Memory, State
from sb3_recurrent.sequences import pad, unpad

_TORCH_KINDS = (MEMORY_KINDS["lstm"], MEMORY_KINDS["gru"])


class CalledMemory(Memory):
    """Any module that is called as `nn.LSTM` or `nn.GRU` is, and has their `num_layers` and `hidden_size`.

    As in sb3-contrib, the state is by default a pair `(h, c)` whatever the module is.
    """

    def __init__(self, rnn: Any, n_parts: int = 2) -> None:
        super().__init__()
        if not (hasattr(rnn, "num_layers") and hasattr(rnn, "hidden_size")):
            raise TypeError(
                f"A {type(rnn).__name__} in the LSTM's place needs the attributes `num_layers` and `hidden_size`, which give "
                "its state's shape. For a state of another form, pass a `Memory` subclass as `policy_kwargs=dict(memory=...)`."
            )
        self.rnn, self.n_parts, self.output_size = rnn, n_parts, rnn.hidden_size

    def initial_state(self, batch_size: int) -> State:
        like = next(self.parameters(), torch.zeros(0))
        return tuple(like.new_zeros(self.rnn.num_layers, batch_size, self.rnn.hidden_size) for _ in range(self.n_parts))

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, state = call_rnn(self.rnn, x[None], state)
        return y[0], state

    @classmethod
    def unroll_many(
        cls, memories: Sequence[Memory], inputs: Sequence[Tensor], states: Sequence[State], lengths: np.ndarray
    ) -> list[Tensor]:
        runs = zip(memories, inputs, states, strict=True)
        return [unpad(call_rnn(memory.rnn, pad(x, lengths), state)[0], lengths) for memory, x, state in runs]


def call_rnn(rnn: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    """Run a recurrent module on `[T, B, F]`. One that has no cell state passes `c` on unchanged."""
    is_batch_first = getattr(rnn, "batch_first", False)
    x, state = x.transpose(0, 1) if is_batch_first else x, tuple(part.contiguous() for part in state)
    if isinstance(rnn, nn.GRU | nn.RNN):
        y, h = rnn(x, state[0])
        state = (h, *state[1:])
    else:
        y, state = rnn(x, state)
    return y.transpose(0, 1) if is_batch_first else y, tuple(state)


def called_if_needed(memories: list[Any]) -> list[Memory]:
    """Return the memories; or views that call their modules, if one must be called. They run together, so all are alike."""
    for memory in memories:
        if type(memory) is CalledMemory or (type(memory) in _TORCH_KINDS and _must_be_called(memory.rnn)):
            return [CalledMemory(it.rnn, it.n_parts) if type(it) in _TORCH_KINDS else it for it in memories]
    return memories


def _must_be_called(rnn: nn.Module) -> bool:
    return has_hooks(rnn) or not isinstance(rnn, nn.RNNBase)  # Quantisation swaps in a class of its own.


def with_module(memory: Any, rnn: Any) -> Memory:
    """Return a memory that runs `rnn`: the same one, with its kernels, if `rnn` differs from its own only in the weights."""
    if type(memory) in _TORCH_KINDS and type(rnn) is type(memory.rnn) and rnn.extra_repr() == memory.rnn.extra_repr():
        memory.rnn = rnn
        return memory
    return CalledMemory(rnn)


def runner_of(memory: Any) -> Any:
    """Return what `_process_sequence` is given: the torch module, unless the memory is more than that."""
    return memory.rnn if type(memory) in (*_TORCH_KINDS, CalledMemory) else memory
