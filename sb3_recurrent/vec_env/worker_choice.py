"""Telling from the cost of a step whether worker processes would make training faster, and how many."""

import time
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.capacity import count_cores
from sb3_recurrent.checks import warn_user
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.spaces.masks import check_masks
from sb3_recurrent.vec_env.copies import Copies
from sb3_recurrent.vec_env.masks import offers_masks, read_masks

_SECONDS_TO_JUDGE = 20
_SECONDS_PER_EXCHANGE = 2e-4  # What one step's messages to and from a worker add.
_LEAST_GAIN, _MOST_WAITING_WORKERS = 1.3, 16
_MOSTLY_WAITING = 0.25  # As a share of the time in which the simulators use the processor.
_SECONDS_TO_MEASURE, _MOST_STEPS_TO_MEASURE = 0.3, 200
_SECONDS_TO_START, _LEARNERS_SECONDS_PER_STEP = 10, 1e-4


class TimedCopies(Copies):
    """Copies that measure what share of a run their steps take."""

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
            # A simulator that seems to wait may compute in a process of its own, and then the cores limit the gain.
            how_near = "up to" if n_workers > count_cores() else "about"
            warn_user(
                f"The environments take {self._stepping / total:.0%} of the time. With `auto(..., n_workers={n_workers})` "
                f"training would be {how_near} {gain:.1f} times as fast. The script must then build the "
                'model under `if __name__ == "__main__":`. `n_workers=0` keeps one process, without this advice.'
            )


def choose_workers(env: VecEnv, n_envs: int, n_timesteps: int, n_cores: int) -> int:
    """Time a few random steps of one `env`, and return how many workers a run in `n_envs` like it should have; perhaps 0."""
    stepping, computing = (n_timesteps * seconds for seconds in seconds_per_step(env))
    total = stepping + n_timesteps * _LEARNERS_SECONDS_PER_STEP
    n_workers, gain = best_workers(n_envs, n_cores, n_timesteps // n_envs, total, stepping, computing)
    return n_workers if total >= _LEAST_GAIN * (total / gain + _SECONDS_TO_START) else 0


def seconds_per_step(env: VecEnv) -> np.ndarray:
    """Return the mean seconds of a step on the clock and on the processor, without the first, which may compile or load."""
    adapter, noise = ActionAdapter(env.action_space, is_squashed=True, is_logarithmic=True), Noise(torch.Generator())
    outputs, log_std = torch.zeros(1, adapter.code_size), torch.zeros(sum(adapter.continuous_widths))
    has_masks = bool(adapter.choices) and offers_masks(env)

    def timed_step() -> tuple[float, float]:
        masks = torch.from_numpy(check_masks(adapter, read_masks(env), 1)) if has_masks else None
        actions = adapter.to_env(adapter.distribution(outputs, log_std, masks).sample(noise))
        wall, processor = time.perf_counter(), time.process_time()
        env.step(actions)
        return time.perf_counter() - wall, time.process_time() - processor

    env.reset()
    timed_step()
    deadline, times = time.perf_counter() + _SECONDS_TO_MEASURE, [timed_step()]
    while len(times) < _MOST_STEPS_TO_MEASURE and time.perf_counter() < deadline:
        times.append(timed_step())
    return np.mean(times, axis=0)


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

    most = min(n_envs, max(n_cores, _MOST_WAITING_WORKERS) if computing < _MOSTLY_WAITING * stepping else n_cores)
    best = min(range(1, most + 1), key=seconds)
    return best, total / seconds(best)
