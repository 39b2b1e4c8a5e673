"""Running sums and maxima of learned features: a memory that counts, and that never forgets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.memory.base import State
from sb3_recurrent.memory.long_init import DEFAULT_TIME_SCALE
from sb3_recurrent.memory.stacked import StackedMemory, checked_size
from sb3_recurrent.sequences import group_by_length, invert, pad, take, unpad

SUM_SCALE = 0.25


class SumsMemory(StackedMemory):
    """`n_sums` units add up a feature of the input, and `n_maxima` keep the largest value that one has had.

        a, b = W x + bias
        sums' = sums + a
        maxima' = max(maxima, b)
        y = asinh(sums' / 4), maxima'

    By default each number is half of `hidden_size`. The state is one tensor, the sums and then the maxima. The `asinh` keeps
    the output small in long episodes. A layer does not know the order of the steps, so it serves best beside another memory.
    `init` and `time_scale` change nothing.
    """

    kernel_name = "sums"
    n_parts = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 256,
        n_layers: int = 1,
        init: str = "long",
        time_scale: int = DEFAULT_TIME_SCALE,
        n_sums: int | None = None,
        n_maxima: int | None = None,
    ) -> None:
        hidden_size = checked_size("hidden_size", hidden_size)
        n_sums = (hidden_size + 1) // 2 if n_sums is None else checked_size("n_sums", n_sums, low=0)
        n_maxima = hidden_size // 2 if n_maxima is None else checked_size("n_maxima", n_maxima, low=0)
        if not n_sums + n_maxima:
            raise ValueError("`n_sums` and `n_maxima` are both 0. Raise one, or leave 'sums' out of `memory`.")
        super().__init__(n_sums + n_maxima, n_layers, init, time_scale)
        self.n_sums = n_sums
        input_sizes = [input_size] + [self.hidden_size] * (self.n_layers - 1)
        self.layers = nn.ModuleList(nn.Linear(size, self.hidden_size) for size in input_sizes)

    def layer_weights(self, layer: int) -> Sequence[Tensor]:
        linear = self.layers[layer]
        return [linear.weight, linear.bias]  # type: ignore[list-item]

    def cell(self, x: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
        (sums, maxima), (terms, candidates) = self._split(state[0]), self._split(functional.linear(x, *weights))
        # As in `cummax`, a tie goes to the later step and NaN stays.
        maxima = torch.where((candidates >= maxima) | candidates.isnan(), candidates, maxima)
        running = torch.cat([sums + terms, maxima], dim=1)
        return self._output(running), (running,)

    def rewound(self, state: State, length: Tensor, kept: Tensor) -> State:
        sums, maxima = self._split(state[0])
        return (torch.cat([sums * (kept / length), maxima], dim=2),)

    def _unroll_in_torch(self, x: Tensor, state: State, lengths: np.ndarray) -> tuple[Tensor, State]:
        self._check_shapes(x, state, lengths)
        groups, finals = group_by_length(lengths), []
        in_given_order = invert(np.concatenate([group.rows for group in groups]))
        for layer, first in enumerate(state[0]):
            features, results = functional.linear(x, *self.layer_weights(layer)), []
            for members, rows in groups:
                padded = torch.cat([take(first, members)[None], pad(take(features, rows), lengths[members])])
                terms, candidates = self._split(padded)
                results.append(unpad(torch.cat([terms.cumsum(0), _running_maxima(candidates)], dim=2)[1:], lengths[members]))
            running = take(torch.cat(results), in_given_order)
            finals.append(take(running, lengths.cumsum() - 1))
            x = self._output(running)
        return x, (torch.stack(finals),)

    def _kernel_settings(self) -> tuple[int, ...]:
        return (self.n_sums,)

    def _split(self, units: Tensor) -> tuple[Tensor, Tensor]:
        return units[..., : self.n_sums], units[..., self.n_sums :]

    def _output(self, running: Tensor) -> Tensor:
        sums, maxima = self._split(running)
        return torch.cat([(SUM_SCALE * sums).asinh(), maxima], dim=1)


def _running_maxima(candidates: Tensor) -> Tensor:
    """Return the maxima along the first axis, with a gradient that adds up in a fixed order, so that a seed repeats."""
    maxima, times = candidates.cummax(0)
    if candidates.is_cpu:  # Here the gradient of `cummax` does so. On CUDA only that of indexing does.
        return maxima
    columns = candidates.flatten(1)
    return columns[times.flatten(1), torch.arange(columns.shape[1], device=times.device)].view_as(maxima)
