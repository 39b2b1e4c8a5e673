"""Play a fixed sequence of actions with nothing to go by but memory."""

import re

import numpy as np
from gymnasium import spaces

from sb3_recurrent.envs._task import SmallTask


class ActionSequence(SmallTask):
    """The observation never changes, and the actions must spell `sequence`, one digit each.

    A right action earns 1, and the last one 100. A wrong action earns -10 and ends the episode.
    """

    def __init__(self, sequence: str = "010101", render_mode: str | None = None) -> None:
        if not isinstance(sequence, str):
            raise TypeError(f"`sequence` must be text such as '010101' (in YAML, put it in quotes), got {sequence!r}.")
        if not re.fullmatch("[0-9]+", sequence):
            raise ValueError(f"`sequence` must be one or more digits, such as '010101', got {sequence!r}.")
        self.sequence = sequence
        self._actions = [int(digit) for digit in sequence]
        super().__init__(spaces.Box(0, 1, (1,), np.float32), max(*self._actions, 1) + 1, render_mode)

    def _observe(self) -> np.ndarray:
        return np.array([1], np.float32)

    def _act(self, action: int) -> tuple[float, bool, bool]:
        if action != self._actions[self._time]:
            return -10.0, True, False
        if self._time + 1 == len(self._actions):
            return 100.0, True, False
        return 1.0, False, False
