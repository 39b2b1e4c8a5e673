"""Exploration noise that lasts, for continuous actions."""

import math

import numpy as np

_CORRELATION = 0.95  # From one step to the next. The noise then lasts for about 20 steps.
_TURN = 1024  # Steps. Long enough for an episode to get somewhere.
_USUAL_PART, _GROWN_AT, _OPENING = 0.25, 100_000, 256
_WEIGHT = 0.3


class LastingNoise:
    """Draws a standard normal for each environment and action, of which a part changes only slowly.

    Noise that is drawn afresh at each step averages out before it has moved anything heavy, so the agent never finds a
    reward that lies far away. Noise that lasts does, but it is too coarse for reaching or hopping. So the environments take
    turns: in a `share` of them all of the noise lasts. In the others a quarter of its variance does, once the model has had
    the time to learn an easy task, and only in an episode's first 256 steps: an agent that falls early needs a new move, and
    one that goes on needs precision. Any one draw is distributed as before, and training treats it as independent, as it
    does gSDE's.

    Args:
        age: The steps of the model's life.
        time: How many of those each environment has taken.
        slow: The slow part `[E, width]`. It changes in place, so that it can last from one rollout to the next.
        episode_steps: How many steps each environment's episode has had. It changes in place too.
    """

    def __init__(self, share: float, age: int, time: int, slow: np.ndarray, episode_steps: np.ndarray, seed: int) -> None:
        self._share, self._time, self._rng = share, time, np.random.default_rng(seed)
        self._usual_part = _USUAL_PART * min(age / _GROWN_AT, 1)
        self._slow, self._episode_steps = slow, episode_steps
        self._start_turn()

    def draw(self, starts: np.ndarray) -> np.ndarray:
        """Return the next step's noise `[E, width]`, given where an episode starts."""
        if self._time % _TURN == 0:
            self._start_turn()
        self._time += 1
        drift, fresh = self._rng.standard_normal((2, *self._slow.shape), np.float32)
        self._slow[:] = _CORRELATION * self._slow + math.sqrt(1 - _CORRELATION**2) * drift
        self._episode_steps[:] = np.where(starts, 1, self._episode_steps + 1)
        usual_part = self._usual_part * (self._episode_steps <= _OPENING)
        slow_part = np.where(self._has_turn, 1, usual_part).astype(np.float32)[:, None]
        return np.sqrt(slow_part) * self._slow + np.sqrt(1 - slow_part) * fresh

    def _start_turn(self) -> None:
        places = self._time // _TURN + np.arange(len(self._slow))
        self._has_turn = np.ceil((places + 1) * self._share) > np.ceil(places * self._share)
        # Where all the noise lasts, a step gets the credit for its neighbours' noise too, and would outweigh the others.
        self.actor_weights = np.where(self._has_turn, _WEIGHT, 1).astype(np.float32)
        """How much each environment's last step should count in the actor's loss."""
