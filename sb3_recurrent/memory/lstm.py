"""Long short-term memory."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sb3_recurrent.memory.base import State
from sb3_recurrent.memory.long_init import slow_down_lstm
from sb3_recurrent.memory.torch_rnn import TorchRnnMemory


class LstmMemory(TorchRnnMemory):
    """`torch.nn.LSTM`, with the state `(h, c)`. `bias` and `dropout` mean what they mean there; without biases no unit is slow."""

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
