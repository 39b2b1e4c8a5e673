"""A gated linear recurrence: its gates read the input alone, so all steps can be computed at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.memory.base import State
from sb3_recurrent.memory.long_init import DEFAULT_TIME_SCALE, slow_down_cells, slow_forget_biases
from sb3_recurrent.memory.stacked import StackedMemory
from sb3_recurrent.sequences import step_numbers, take, to_device


class LinearMemory(StackedMemory):
    """A recurrence that is linear in its state `(c,)`.

        i, f, g, o = W x + b
        c' = sigmoid(f) c + sigmoid(i) tanh(g)
        y = sigmoid(o) tanh(c')

    The state is only ever multiplied by a number below 1, so neither it nor a gradient can explode.
    """

    kernel_name = "linear"
    n_parts = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 256,
        n_layers: int = 1,
        init: str = "long",
        time_scale: int = DEFAULT_TIME_SCALE,
    ) -> None:
        super().__init__(hidden_size, n_layers, init, time_scale)
        input_sizes = [input_size] + [self.hidden_size] * (self.n_layers - 1)
        self.layers = nn.ModuleList(nn.Linear(size, 4 * self.hidden_size) for size in input_sizes)
        if init == "long":
            for layer in range(self.n_layers):
                weight, bias = self.layer_weights(layer)
                _slow_down(weight, bias, self.time_scale)

    def layer_weights(self, layer: int) -> Sequence[Tensor]:
        linear = self.layers[layer]
        return [linear.weight, linear.bias]  # type: ignore[list-item]

    def cell(self, x: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
        kept, written, shown = _gates(x, weights)
        c = kept * state[0] + written
        return shown * c.tanh(), (c,)

    def _unroll_in_torch(self, x: Tensor, state: State, lengths: np.ndarray) -> tuple[Tensor, State]:
        finals = []
        for layer, first in enumerate(state[0]):
            kept, written, shown = _gates(x, self.layer_weights(layer))
            c = _parallel_scan(kept, written, first, lengths)
            x = shown * c.tanh()
            finals.append(take(c, lengths.cumsum() - 1))
        return x, (torch.stack(finals),)


def _gates(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the share of the state that is kept, what is written to it, and the share that is shown."""
    i, f, g, o = functional.linear(x, *weights).chunk(4, dim=1)
    return f.sigmoid(), i.sigmoid() * g.tanh(), o.sigmoid()


def _parallel_scan(kept: Tensor, written: Tensor, first: Tensor, lengths: np.ndarray) -> Tensor:
    """Compute `c[t] = kept[t] c[t - 1] + written[t]` over real steps `[N, H]`, each sequence from its row of `first`.

    Each row holds the joint effect of the last `span` steps, and every round doubles the span. There is no division or
    logarithm, so a product too small for a float just becomes zero.
    """
    times = to_device(step_numbers(lengths), kept.device).unsqueeze(1)
    for span in (2**power for power in range(int(lengths.max() - 1).bit_length())):
        in_sequence = times >= span
        written = written + kept * torch.where(in_sequence, written.roll(span, 0), 0)
        kept = kept * torch.where(in_sequence, kept.roll(span, 0), 1)
    return written + kept * take(first, np.repeat(np.arange(len(lengths)), lengths))


@torch.no_grad()
def _slow_down(weight: Tensor, bias: Tensor, time_scale: int) -> None:
    forget = slow_forget_biases(len(bias) // 4, time_scale)
    nn.init.normal_(weight.unflatten(0, (4, -1))[:, : len(forget)], std=weight.shape[1] ** -0.5)
    slow_down_cells(weight, bias, forget, time_scale)
