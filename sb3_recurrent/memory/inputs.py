"""Memories without weights, which add to the input of others: its change, a clock, and a delay of one step."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass, check_width
from sb3_recurrent.memory.base import Lengths, Memory, State
from sb3_recurrent.running_moments import LIMIT, RunningMoments
from sb3_recurrent.sequences import offsets, step_numbers, take, to_device
from sb3_recurrent.stock import view

PERIODS = (8, 32, 128, 512)
_FAINTEST = 1e-3


class Change(Memory):
    """Puts before its input how the first `width` columns have changed since the last step, standardised.

    Where the input holds positions, these are the velocities. A memory could learn to subtract, but slowly, since a change is
    small beside the input itself. The state is `[1, B, width + 1]`: those columns, and a 1 once there has been a step.
    """

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.output_size, self.width, self.moments = width + input_size, width, RunningMoments((width,))

    def initial_state(self, batch_size: int) -> State:
        return (self.moments.mean.new_zeros(1, batch_size, self.width + 1),)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self._with_change(x, state[0][0]), (self._states_after(x).unsqueeze(0),)

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        before, final = _one_step_late(self._states_after(x), state[0][0], lengths)
        return self._with_change(x, before), (final.unsqueeze(0),)

    def take_in(self, x: np.ndarray, is_first: np.ndarray) -> None:
        """Update the statistics with consecutive inputs `[N, F]`, of which those that are `is_first` begin a sequence."""
        changes = np.diff(x[:, : self.width], axis=0)[~is_first[1:]]
        if len(changes):
            self.moments.update(changes)

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        moments, width, kernel = self.moments, self.width, layers.kernel("inputs")
        origin, mean, std = (view(tensor, width) for tensor in (moments.origin, moments.mean, moments.std))
        knee = view(moments.knee)

        def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            changes, state = kernel.changes(x, np.ascontiguousarray(run.state[first_part][0]), run.lengths, origin)
            y, needs_dx = (
                np.concatenate([kernel.standardized(changes, mean, std, knee[()], LIMIT), x], 1),
                x is not run.constant,
            )
            run.next_state[first_part], run.constant = state[None], None if needs_dx else y
            return y, lambda dy: dy[:, width:]

        return forward

    def _states_after(self, x: Tensor) -> Tensor:
        return functional.pad(x.detach()[:, : self.width], (0, 1), value=1)

    def _with_change(self, x: Tensor, before: Tensor) -> Tensor:
        """No gradient passes through the change. It would be magnified as much as the change is."""
        change = (x.detach()[:, : self.width] - before[:, :-1]) * before[:, -1:]
        return torch.cat([self.moments.compressed(self.moments(change)), x], dim=1)


class SmoothChange(Change):
    """A `Change` that fades out the columns whose values jump about, since their change is no velocity but more noise.

    A column counts in full if the correlation of its consecutive values is 0.5 or more, and not at all if it is 0 or less.
    """

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__(input_size, width)
        self.input_moments = RunningMoments((width,))

    def take_in(self, x: np.ndarray, is_first: np.ndarray) -> None:
        if is_first[1:].all():
            return
        super().take_in(x, is_first)
        self.input_moments.update(x[:, : self.width])
        correlation = 1 - (self.moments.measured_std / self.input_moments.std).square() / 2
        self.moments.std.div_((2 * correlation).clamp(_FAINTEST, 1))  # Each update sets `std` anew.


class Clock(Memory):
    """Puts the time before its input: a flag for the first step, then sines and cosines of the steps so far.

    The state is `(n_steps,)`, of shape `[1, B]`. Without any `periods` there is only the flag.
    """

    PERIOD = max(PERIODS)
    readings: Tensor

    def __init__(self, input_size: int, periods: tuple[int, ...] = PERIODS) -> None:
        super().__init__()
        times = torch.arange(self.PERIOD + 1, dtype=torch.float64).unsqueeze(1)
        phases = 2 * math.pi * times / torch.tensor(periods)
        is_first = times == 0
        # Row 0 is the first step's alone. Later steps go round the rows from 1 on.
        readings = torch.cat([is_first, phases.sin(), phases.cos()], dim=1).to(torch.get_default_dtype())
        self.register_buffer("readings", readings, persistent=False)
        self.output_size = input_size + readings.shape[1]

    def initial_state(self, batch_size: int) -> State:
        return (self.readings.new_zeros(1, batch_size, dtype=torch.int64),)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self._with_time(x, state[0][0]), (state[0] + 1,)

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        lengths = np.asarray(lengths, dtype=np.int64)
        starts = take(state[0][0], np.repeat(np.arange(len(lengths)), lengths))
        times = starts + to_device(step_numbers(lengths), x.device)
        return self._with_time(x, times), (state[0] + to_device(lengths, x.device),)

    def rewound(self, state: State, length: Tensor, kept: Tensor) -> State:
        return (kept.expand_as(state[0]),)

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        readings, kernel = view(self.readings, self.PERIOD + 1, -1), layers.kernel("inputs")

        def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            y = kernel.with_time(x, readings, run.counted_on(run.state[first_part][0]))
            run.next_state[first_part] = run.state[first_part] + 1
            run.constant = y if x is run.constant else None
            return y, lambda dy: dy[:, readings.shape[1] :]

        return forward

    def _with_time(self, x: Tensor, times: Tensor) -> Tensor:
        rows = ((times - 1) % self.PERIOD + 1) * (times > 0)
        return torch.cat([self.readings.index_select(0, rows), x], dim=1)


class Delay(Memory):
    """Passes the last `n_delayed` columns of its input on one step late, and the others at once.

    The state is those columns, `[1, B, n_delayed]`. A caller that learns them only after the step, as an agent does its own
    action, leaves them out of `x` and then writes them into the state.
    """

    empty: Tensor

    def __init__(self, input_size: int, n_delayed: int) -> None:
        super().__init__()
        self.output_size, self.widths = input_size, [input_size - n_delayed, n_delayed]
        self.register_buffer("empty", torch.zeros(1, 1, n_delayed), persistent=False)

    def initial_state(self, batch_size: int) -> State:
        return (self.empty.repeat(1, batch_size, 1),)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        now, later = self._split(x)
        return torch.cat([now, state[0][0]], dim=1), (later.unsqueeze(0),)

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        now, later = self._split(x)
        delayed, final = _one_step_late(later, state[0][0], lengths)
        return torch.cat([now, delayed], dim=1), (final.unsqueeze(0),)

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        """The delayed columns are an agent's actions, and so are unknown at a single step."""
        width = self.widths[0]

        def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            (before,) = run.state[first_part]
            check_width(x, width if run.rollout else self.output_size)
            if run.rollout:
                y, run.next_state[first_part] = np.concatenate([x, before], 1), np.zeros((1, *before.shape), np.float32)
            else:
                y = x.copy()
                y[1:, width:], y[run.times == 0, width:] = x[:-1, width:], before
            run.constant = y if x is run.constant else None
            needs_dx = run.constant is None

            def backward(dy: np.ndarray) -> np.ndarray:
                dx = dy.copy()
                dx[:-1, width:], dx[run.lengths.cumsum() - 1, width:] = dy[1:, width:], 0
                return dx

            return y, backward if needs_dx else np.asarray

        return forward

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        width = self.widths[0]
        return (x, x.new_zeros(x.shape[0], self.widths[1])) if x.shape[1] == width else (x[:, :width], x[:, width:])


def _one_step_late(x: Tensor, first: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
    """Return for each step the row of `x` before its own, or its sequence's row of `first`; and each sequence's last row."""
    lengths = np.asarray(lengths, dtype=np.int64)
    rows = np.arange(-1, len(x) - 1)
    rows[offsets(lengths)] = len(x) + np.arange(len(lengths))
    return take(torch.cat([x, first]), rows), take(x, lengths.cumsum() - 1)
