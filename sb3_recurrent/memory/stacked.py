"""What the classic recurrences share: layers of cells, run by a compiled kernel where one applies."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sb3_recurrent.checks import choice, count, fraction, number
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.kernels.autograd import run_kernel
from sb3_recurrent.kernels.layers import Layer, Layers, chain, check_width
from sb3_recurrent.memory.base import Lengths, Memory, State, check_lengths
from sb3_recurrent.sequences import pack
from sb3_recurrent.stock import require

INITS = ("long", "torch")
# Beyond these, even working out how much room a memory needs would overflow, or take minutes.
_LARGEST = {"hidden_size": 10**6, "n_sums": 10**6, "n_maxima": 10**6, "n_layers": 1000, "window": 10**9}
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
        lengths, kernel = np.asarray(lengths, dtype=np.int64), self._kernel_for(x)
        if not kernel:
            return self._unroll_in_torch(x, state, lengths)
        self._check_shapes(x, state, lengths)
        constants, layer_states = (*pack(lengths), *self._kernel_settings()), []
        for layer in range(self.n_layers):
            inputs = self._layer_input(x, layer), *_layer_of(state, layer), *self.layer_weights(layer)
            try:
                x, *layer_state = run_kernel(kernel, constants, inputs, n_outputs=1 + self.n_parts)
            except TypeError as error:  # numba's own error only lists the types that it got.
                raise TypeError(WRONG_TYPE) from error
            layer_states.append(tuple(layer_state))
        return x, _stack_layers(layer_states)

    def _unroll_outputs(self, x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        return self.unroll(x, state, lengths)[0] if self._kernel_for(x) else self._outputs_in_torch(x, state, lengths)

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        require(not (self.training and self._dropout() and self.n_layers > 1))
        parts = range(first_part, first_part + self.n_parts)
        recurrence = partial(layers.recurrence, self.kernel_name, self._kernel_settings())
        return chain(*(recurrence(self.layer_weights(layer), parts, layer) for layer in range(self.n_layers)))

    def _kernel_settings(self) -> tuple[int, ...]:
        return ()

    def _kernel_for(self, x: Tensor) -> Any:
        return load_compiled(self.kernel_name) if x.is_cpu and x.dtype == torch.float32 else None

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
        return functional.dropout(x, self._dropout(), self.training) if layer and self._dropout() else x

    def _dropout(self) -> float:
        return self.dropout


def checked_size(name: str, value: int, low: int = 1) -> int:
    return int(number(name, count(name, value, low), low, _LARGEST[name]))


def _layer_of(state: State, layer: int) -> State:
    return tuple(part[layer] for part in state)


def _stack_layers(layer_states: Sequence[State]) -> State:
    if len(layer_states) == 1:
        return tuple(part.unsqueeze(0) for part in layer_states[0])
    return tuple(torch.stack(parts) for parts in zip(*layer_states, strict=True))
