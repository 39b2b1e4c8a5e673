"""Long short-term memory with layer normalisation inside the cell."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.checks import count
from sb3_recurrent.memory.base import State
from sb3_recurrent.memory.long_init import DEFAULT_TIME_SCALE, add_latches, favour_input, n_latches, slow_forget_biases
from sb3_recurrent.memory.stacked import StackedMemory


class LnLstmMemory(StackedMemory):
    """An LSTM that normalises its gates and what it shows of its cells, with the state `(h, c)`.

        i, f, g, o = LayerNorm(W_ih x + b + W_hh h)
        c' = sigmoid(f) c + sigmoid(i) tanh(g)
        h' = sigmoid(o) tanh(LayerNorm(c'))

    The gates' terms are normalised as one sum. Normalising `W_ih x` alone would hide how large an observation is.
    """

    kernel_name = "ln_lstm"
    n_parts = 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 256,
        n_layers: int = 1,
        init: str = "long",
        time_scale: int = DEFAULT_TIME_SCALE,
    ) -> None:
        hidden_size = count("hidden_size", hidden_size, low=2)  # A single cell would normalise to a constant.
        super().__init__(hidden_size, n_layers, init, time_scale)
        input_sizes = [input_size] + [self.hidden_size] * (self.n_layers - 1)
        self.layers = nn.ModuleList(_Layer(size, self.hidden_size, init, self.time_scale) for size in input_sizes)

    def layer_weights(self, layer: int) -> Sequence[Tensor]:
        return cast(_Layer, self.layers[layer]).weights()

    def cell(self, x: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
        (h, c), (weight_ih, bias, weight_hh, gate_gain, gate_bias, cell_gain, cell_bias) = state, weights
        gates = functional.linear(x, weight_ih, bias) + functional.linear(h, weight_hh)
        i, f, g, o = functional.layer_norm(gates, gate_gain.shape, gate_gain, gate_bias).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * functional.layer_norm(c, cell_gain.shape, cell_gain, cell_bias).tanh()
        return h, (h, c)


class _Layer(nn.Module):
    """One layer's weights."""

    def __init__(self, input_size: int, hidden_size: int, init: str, time_scale: int) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.gate_norm = nn.LayerNorm(4 * hidden_size)
        self.cell_norm = nn.LayerNorm(hidden_size)
        # Without a sizeable bias, faint inputs leave the normalisation to amplify `W_hh h` until the layer is chaotic.
        nn.init.uniform_(self.input.bias, -1, 1)
        if init == "long":
            self._slow_down(time_scale)

    def weights(self) -> list[Tensor]:
        """Return the weights in the order that the cell takes them."""
        norms = [self.gate_norm.weight, self.gate_norm.bias, self.cell_norm.weight, self.cell_norm.bias]
        return [self.input.weight, self.input.bias, self.recurrent.weight, *norms]

    @torch.no_grad()
    def _slow_down(self, time_scale: int) -> None:
        forget = slow_forget_biases(self.recurrent.in_features, time_scale)
        favour_input(self.input.weight, self.recurrent.weight, len(forget))
        before_norm, after_norm = (part.bias.unflatten(0, (4, -1))[:, : len(forget)] for part in (self.input, self.gate_norm))
        before_norm.zero_()
        after_norm[1] = forget
        # This keeps slow cells about as large as fast ones, which they would otherwise drown in the normalisation.
        after_norm[0] = -0.5 * forget
        add_latches(self.input.weight, self.gate_norm.bias, time_scale, n_gates=4, keep_gate=1, write_gate=0)
        # The normalisation shrinks a trigger's large weights, which then would not open the latch.
        self.gate_norm.weight.unflatten(0, (4, -1))[:2, : n_latches(self.recurrent.in_features)] = 2
