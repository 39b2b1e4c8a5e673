"""Schedules. As in SB3, they are called with the share of the present `learn` that remains, from 1 down to 0."""

import math
from dataclasses import dataclass, field

from sb3_recurrent.checks import number, positive


@dataclass
class StepSchedule:
    """Start at `start`, and drop by `decrement` after each share `every` of training, down to `floor`.

    `StepSchedule(0.6, decrement=0.1, every=0.25, floor=0.4)` gives 0.6, 0.5, 0.4 and 0.4 over the four quarters.
    """

    start: float
    decrement: float
    every: float
    floor: float

    def __post_init__(self) -> None:
        self.start = number("start", self.start)
        self.decrement = number("decrement", self.decrement, low=0)
        self.every = number("every", positive("every", self.every), 0, 1)
        self.floor = number("floor", self.floor, high=self.start)

    def __call__(self, progress_remaining: float) -> float:
        # The margin keeps rounding from delaying a drop that is due exactly now.
        n_drops = math.floor((1 - progress_remaining) / self.every + 1e-9)
        return max(self.start - n_drops * self.decrement, self.floor)


@dataclass
class DecaySchedule:
    """Fall from `start` as the model ages: to a half after `halved_at` steps, a third after twice as many, and so on.

    A model's age counts the steps of all its calls of `learn`. So this needs no budget, and training can stop and go on at
    any time. The value never falls below `floor`.
    """

    start: float
    halved_at: float
    floor: float = 0.0
    age: int = field(default=0, init=False, repr=False, compare=False)
    """The model keeps it up to date."""

    def __post_init__(self) -> None:
        self.start = number("start", self.start)
        self.halved_at = positive("halved_at", self.halved_at)
        self.floor = number("floor", self.floor, high=self.start)

    def __call__(self, progress_remaining: float) -> float:
        return max(self.start / (1 + self.age / self.halved_at), self.floor)
