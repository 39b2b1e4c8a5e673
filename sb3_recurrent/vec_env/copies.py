"""The copies that `auto` steps in the learner's own process, and noticing when workers would be faster."""

import time
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent.capacity import count_cores
from sb3_recurrent.checks import warn_user

_SECONDS_TO_JUDGE = 20
_SECONDS_PER_EXCHANGE = 2e-4  # What one step's messages to and from a worker add.
_LEAST_GAIN = 1.3
_MOSTLY_WAITING = 0.25  # As a share of the time in which the simulators use the processor.


class Copies(DummyVecEnv):
    """A `DummyVecEnv` that measures what share of a run its steps take."""

    _has_judged = False
    _last_time: float | None = None
    _n_steps, _total, _stepping, _computing = 0, 0.0, 0.0, 0.0

    def start_timing(self) -> None:
        """Count the time from now on, in addition to that of earlier calls of `learn`."""
        self._last_time = time.perf_counter()

    def step_wait(self) -> Any:
        if self._last_time is None or self._has_judged:
            return super().step_wait()
        wall, processor = time.perf_counter(), time.process_time()
        result = super().step_wait()
        self._n_steps += 1
        now = time.perf_counter()
        self._total, self._stepping, self._last_time = self._total + now - self._last_time, self._stepping + now - wall, now
        self._computing += time.process_time() - processor
        return result

    def advise_workers(self) -> None:
        """Once the run has lasted long enough to tell, say if workers would help."""
        if self._has_judged or self._total < _SECONDS_TO_JUDGE:
            return
        self._has_judged, total = True, self._total
        n_workers, gain = best_workers(self.num_envs, count_cores(), self._n_steps, total, self._stepping, self._computing)
        if gain >= _LEAST_GAIN:
            warn_user(
                f"The environments take {self._stepping / total:.0%} of the time. With `auto(..., n_workers={n_workers})` "
                f"training would be about {gain:.1f} times as fast. The script must then build the "
                'model under `if __name__ == "__main__":`. `n_workers=0` keeps one process, without this advice.'
            )


def best_workers(
    n_envs: int, n_cores: int, n_steps: int, total: float, stepping: float, computing: float
) -> tuple[int, float]:
    """Return the fastest number of workers, and how many times as fast the run would have been with them.

    Args:
        total: The run's seconds. The environments took `stepping` of them, and used the processor for `computing`.
    """

    def seconds(n_workers: int) -> float:
        fullest = -(-n_envs // n_workers) / n_envs
        simulating = max(stepping * fullest, computing / n_cores)
        return total - stepping + simulating + n_steps * _SECONDS_PER_EXCHANGE * (1 + n_workers / 4)

    most = n_envs if computing < _MOSTLY_WAITING * stepping else min(n_envs, n_cores)
    best = min(range(1, most + 1), key=seconds)
    return best, total / seconds(best)
