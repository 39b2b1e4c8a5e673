"""Long short-term memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.memory.base import State, Step
from sb3_recurrent.memory.long_init import slow_down_lstm
from sb3_recurrent.memory.stacked import check_width
from sb3_recurrent.memory.torch_rnn import TorchRnnMemory


class LstmMemory(TorchRnnMemory):
    """`torch.nn.LSTM`, with the state `(h, c)`. `bias` and `dropout` are torch's; without biases no unit is slow."""

    kernel_name = "lstm"
    n_parts = 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 256,
        n_layers: int = 1,
        init: str = "long",
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(hidden_size, n_layers, init, dropout)
        self.rnn = nn.LSTM(input_size, self.hidden_size, self.n_layers, bias=bias, dropout=self.dropout)
        if init == "long" and bias:
            for layer in range(self.n_layers):
                slow_down_lstm(*self.layer_weights(layer)[:3])

    def cell(self, x: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
        h, c = torch.lstm_cell(x, state, *weights)
        return h, (h, c)

    def inference_step(self) -> Step:
        if not (self._kernel_for(self.layer_weights(0)[0]) and all(weight.is_contiguous() for weight in self.parameters())):
            return self.step
        cell = load_compiled("lstm_step").cell
        layers = [[weight.detach().numpy() for weight in self.layer_weights(layer)] for layer in range(self.n_layers)]

        def step(x: Tensor, state: State) -> tuple[Tensor, State]:
            y, h, c = (np.ascontiguousarray(tensor.numpy(), np.float32) for tensor in (x, *state))
            check_width(y, self.rnn.input_size)
            next_h, next_c = np.empty_like(h), np.empty_like(c)
            for layer, weights in enumerate(layers):
                cell(y, h[layer], c[layer], next_h[layer], next_c[layer], *weights)
                y = next_h[layer]
            return torch.from_numpy(y), (torch.from_numpy(next_h), torch.from_numpy(next_c))

        return step
