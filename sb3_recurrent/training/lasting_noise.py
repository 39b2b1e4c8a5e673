"""Exploration noise that lasts, for continuous actions."""

import math

import numpy as np

_CORRELATION = 0.95  # From one step to the next. The noise then lasts for about 20 steps.
_TURN = 1024  # Steps. Long enough for an episode to get somewhere.


class LastingNoise:
    """Draws a standard normal for each environment and action. In a `share` of the environments it changes only slowly.

    Noise that is drawn afresh at each step averages out before it has moved anything heavy, so the agent never finds a
    reward that lies far away. Noise that lasts does, but it is too coarse for reaching or hopping. So the environments take
    turns with it. Any one draw is distributed as before, and training treats it as independent, as it does gSDE's.

    Args:
        time: How many steps each environment has taken in the model's life.
    """

    def __init__(self, share: float, n_envs: int, width: int, time: int, seed: int) -> None:
        self._share, self._time, self._rng = share, time, np.random.default_rng(seed)
        self._last = self._rng.standard_normal((n_envs, width), np.float32)
        self._start_turn()

    def draw(self) -> np.ndarray:
        """Return the next step's noise `[E, width]`."""
        if self._time % _TURN == 0:
            self._start_turn()
        self._time += 1
        self._last = self._kept * self._last + self._added * self._rng.standard_normal(self._last.shape, np.float32)
        return self._last

    def _start_turn(self) -> None:
        places = self._time // _TURN + np.arange(len(self._last))[:, None]
        has_turn = np.ceil((places + 1) * self._share) > np.ceil(places * self._share)
        self._kept = np.where(has_turn, _CORRELATION, 0).astype(np.float32)
        self._added = np.where(has_turn, math.sqrt(1 - _CORRELATION**2), 1).astype(np.float32)
