"""No memory at all: the baseline that shows what a memory is worth."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass
from sb3_recurrent.memory.base import Lengths, Memory, State, check_lengths


class NoMemory(Memory):
    """Passes its input on, so that the heads see only the present step.

    It ignores the other kinds' options, so that a baseline differs from its agent in `memory` alone. The state is one zero for
    each sequence, `[1, B, 1]`, so that code which carries a state needs no special case.
    """

    zero: Tensor

    def __init__(self, input_size: int, *_: Any, **__: Any) -> None:
        super().__init__()
        self.output_size = input_size
        self.register_buffer("zero", torch.zeros(1, 1, 1), persistent=False)

    def initial_state(self, batch_size: int) -> State:
        return (self.zero.new_zeros(1, batch_size, 1),)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return x, (state[0].clone(),)

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        check_lengths(np.asarray(lengths), len(x))
        return self.step(x, state)

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            run.next_state[first_part] = run.state[first_part].copy()
            return x, np.copy  # torch takes a gradient for its own, and may add to it in place.

        return forward
