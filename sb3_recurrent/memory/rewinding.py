"""Playing for longer than any episode of training.

A clock, a running sum or a half-filled window then reaches states that the agent has never seen, and it fails. So a memory
that has run for as long as the longest episode of training is *rewound*: made to look as it might at an earlier step.
"""

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass
from sb3_recurrent.memory.base import Lengths, Memory, State, reset_where
from sb3_recurrent.memory.inputs import PERIODS
from sb3_recurrent.sequences import to_device


class StepCounter(Memory):
    """Passes its input on, and counts the steps. The state is the count, `[1, B]`."""

    longest: Tensor
    """The highest count that training has reached; 0 before any."""
    jumps: Tensor

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.output_size = input_size
        self.register_buffer("longest", torch.tensor(0))
        self.register_buffer("jumps", torch.tensor([1, 2, 4, *PERIODS]), persistent=False)

    def initial_state(self, batch_size: int) -> State:
        return (self.longest.new_zeros(1, batch_size),)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return x, (state[0] + 1,)

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        return x, (state[0] + to_device(np.asarray(lengths, dtype=np.int64), x.device),)

    def rewound(self, state: State, length: Tensor, kept: Tensor) -> State:
        return (kept.expand_as(state[0]),)

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            run.next_state[first_part] = run.state[first_part] + 1
            return x, np.asarray

        return forward

    def rewind_where_due(self, memory: Memory, state: State, counts: Tensor) -> State:
        """Return the state of a `memory` that this is part of, rewound where its `counts` `[E]` have reached `longest`.

        It goes back by at most half, and by one of the clock's periods, so that the clock's faster hands do not jump.
        """
        jump = torch.where(2 * self.jumps <= self.longest, self.jumps, 1).max()
        length = self.longest.clamp(min=1)
        is_due = (counts >= length) & (self.longest > 0)
        return reset_where(is_due, memory.rewound(state, length, length - jump), state)
