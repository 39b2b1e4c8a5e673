"""What the classic recurrences share: layers of cells, run by a compiled kernel where one applies."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sb3_recurrent.checks import choice, count, fraction, number
from sb3_recurrent.kernels import Kernel, load_kernel
from sb3_recurrent.memory.base import Lengths, Memory, State, check_lengths
from sb3_recurrent.sequences import Packing, pack

INITS = ("long", "torch")
# Beyond these, even working out how much room a memory needs would overflow, or take minutes.
_LARGEST = {"hidden_size": 10**6, "n_layers": 1000, "window": 10**9}
_WORK_WORTH_HALVING = 5_000_000
WRONG_TYPE = (
    "The memory's input is float32, so its weights and its state must be too, on the same device and with their usual axes. "
    "If you changed their type, go back with `policy.float()`. If you replaced one, make it like the old one."
)


class StackedMemory(Memory):
    """Layers of cells whose state is `n_parts` tensors of `[n_layers, B, hidden_size]`."""

    kernel_name: ClassVar[str]
    n_parts: ClassVar[int]

    def __init__(self, hidden_size: int, n_layers: int, init: str, time_scale: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.output_size = self.hidden_size = checked_size("hidden_size", hidden_size)
        self.n_layers = checked_size("n_layers", n_layers)
        self.init = choice("init", init, INITS)
        self.time_scale = count("time_scale", time_scale, low=4)
        self.dropout = fraction("dropout", dropout)

    @abstractmethod
    def layer_weights(self, layer: int) -> Sequence[Tensor]:
        """Return one layer's weights, in the order that `cell` and the kernel take them."""

    @abstractmethod
    def cell(self, x: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
        """Run one step of one layer, whose state is `n_parts` tensors of `[E, hidden_size]`."""

    def initial_state(self, batch_size: int) -> State:
        weight = self.layer_weights(0)[0]
        return tuple(weight.new_zeros(self.n_layers, batch_size, self.hidden_size) for _ in range(self.n_parts))

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        layer_states = []
        for layer in range(self.n_layers):
            weights = self.layer_weights(layer)
            if x.dtype == torch.float32 and any(weight.dtype != x.dtype for weight in weights):
                raise TypeError(WRONG_TYPE)
            x, layer_state = self.cell(self._layer_input(x, layer), _layer_of(state, layer), weights)
            layer_states.append(layer_state)
        return x, _stack_layers(layer_states)

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        lengths = np.asarray(lengths, dtype=np.int64)
        if kernel := self._kernel_for(x):
            self._check_shapes(x, state, lengths)
            (y,), (layer_states,) = _unroll_compiled(kernel, [self], [x], [state], [pack(lengths)])
            return y, _stack_layers(layer_states)
        return self._unroll_in_torch(x, state, lengths)

    @classmethod
    def unroll_many(
        cls, memories: Sequence[Memory], inputs: Sequence[Tensor], states: Sequence[State], lengths: np.ndarray
    ) -> list[Tensor]:
        stacks = cast(Sequence[StackedMemory], memories)
        runs = list(zip(stacks, inputs, states, strict=True))
        kernel = stacks[0]._kernel_for(inputs[0])
        if not all(stacks[0]._is_like(stack) and stack._kernel_for(x) is kernel for stack, x, _ in runs[1:]):
            return [type(stack).unroll_many([stack], [x], [state], lengths)[0] for stack, x, state in runs]
        if not kernel:
            return [stack._outputs_in_torch(x, state, lengths) for stack, x, state in runs]
        for stack, x, state in runs:
            stack._check_shapes(x, state, lengths)
        if len(runs) == 1 and len(lengths) > 1 and stacks[0]._work(inputs[0]) > _WORK_WORTH_HALVING:
            return [stacks[0]._outputs_in_halves(kernel, inputs[0], states[0], lengths)]
        return _unroll_compiled(kernel, stacks, inputs, states, [pack(lengths)] * len(runs))[0]

    def _outputs_in_halves(self, kernel: Kernel, x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        """Return the outputs, running the sequences in two halves so that a lone memory uses a second core."""
        ends = lengths.cumsum()[:-1]
        n_first = int(np.abs(ends - len(x) / 2).argmin()) + 1
        states = list(zip(*(part.tensor_split([n_first], dim=1) for part in state), strict=True))
        packings = [pack(half) for half in np.split(lengths, [n_first])]
        return torch.cat(_unroll_compiled(kernel, [self, self], x.tensor_split([int(ends[n_first - 1])]), states, packings)[0])

    def _is_like(self, other: Memory) -> bool:
        """Return whether one call can run both. A user may have replaced one memory of a pair."""
        return type(other) is type(self) and other.n_layers == self.n_layers

    def _work(self, x: Tensor) -> int:
        """Return the number of multiplications for each gate of the first layer."""
        return len(x) * self.hidden_size * (x.shape[1] + self.hidden_size)

    def _kernel_for(self, x: Tensor) -> Kernel | None:
        return load_kernel(self.kernel_name) if x.is_cpu and x.dtype == torch.float32 else None

    def _unroll_in_torch(self, x: Tensor, state: State, lengths: np.ndarray) -> tuple[Tensor, State]:
        return Memory.unroll(self, x, state, lengths)

    def _outputs_in_torch(self, x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        return self._unroll_in_torch(x, state, lengths)[0]

    def _check_shapes(self, x: Tensor, state: State, lengths: np.ndarray) -> None:
        """Raise an error that names the usual mistakes of shape.

        The kernel itself refuses any other shape that does not fit.
        """
        check_width(x, self.layer_weights(0)[0].shape[1])
        check_lengths(lengths, len(x))
        shape = (self.n_layers, len(lengths), self.hidden_size)
        if (shapes := [part.shape for part in state]) != [shape] * self.n_parts:
            raise ValueError(f"The state must be {self.n_parts} tensor(s) of shape {shape}, got {shapes}.")

    def _layer_input(self, x: Tensor, layer: int) -> Tensor:
        return functional.dropout(x, self.dropout, self.training) if layer and self.dropout else x


def checked_size(name: str, value: int, low: int = 1) -> int:
    return int(number(name, count(name, value, low), low, _LARGEST[name]))


def check_width(x: Tensor | np.ndarray, input_size: int) -> None:
    if x.shape[1:] != (input_size,):
        raise ValueError(
            f"The memory takes [N, {input_size}] but got {list(x.shape)}. An extractor must return `features_dim` columns."
        )


def _unroll_compiled(
    kernel: Kernel,
    stacks: Sequence[StackedMemory],
    inputs: Sequence[Tensor],
    states: Sequence[State],
    packings: Sequence[Packing],
) -> tuple[list[Tensor], list[list[State]]]:
    """Return each memory's outputs, and its final state layer by layer. One call runs a layer of all the memories."""
    outputs = list(inputs)
    finals: list[list[State]] = [[] for _ in stacks]
    for layer in range(stacks[0].n_layers):
        lanes = [
            (stack._layer_input(x, layer), *_layer_of(state, layer), *stack.layer_weights(layer))
            for stack, x, state in zip(stacks, outputs, states, strict=True)
        ]
        try:
            results = kernel.run(packings, lanes, n_outputs=1 + stacks[0].n_parts)
        except TypeError as error:  # numba's own error only lists the types that it got.
            raise TypeError(WRONG_TYPE) from error
        for lane, (y, *final) in enumerate(results):
            outputs[lane] = y
            finals[lane].append(tuple(final))
    return outputs, finals


def _layer_of(state: State, layer: int) -> State:
    return tuple(part[layer] for part in state)


def _stack_layers(layer_states: Sequence[State]) -> State:
    if len(layer_states) == 1:
        return tuple(part.unsqueeze(0) for part in layer_states[0])
    return tuple(torch.stack(parts) for parts in zip(*layer_states, strict=True))
