"""Evaluating in a task whose episodes may never end."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    is_vecenv_wrapped,
    unwrap_vec_normalize,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_recurrent.checks import warn_user
from sb3_recurrent.vec_env.gymnasium_vector import was_resetting
from sb3_recurrent.vec_env.workers import WorkerVecEnv

COMMANDS_MAX_STEPS = 100_000
_PATIENCE = 10_000


def warn_if_endless(n_steps: int, max_steps: float | None) -> None:
    """Say what to do once an episode has lasted very long, unless it is soon cut off. Call it at each of its steps."""
    if n_steps == _PATIENCE and (max_steps or math.inf) >= COMMANDS_MAX_STEPS:
        warn_user(
            f"An episode of the evaluation has not ended in {_PATIENCE:,} steps. If this task never ends, say where to cut "
            "it off: with `max_steps=1000`, for example, in `evaluate_policy` and `EvalCallback`; with `--max-steps` "
            "in `evaluate` and `compare`; and with `--eval-max-steps` in `train`."
        )


def is_monitored(env: VecEnv) -> bool:
    return is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0]


def give_up_games(env: VecEnv) -> None:
    """Make the next `reset` start new games. Under SB3's `EpisodicLifeEnv` it would go on with those in progress."""
    if isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv | WorkerVecEnv) and env.has_attr("was_real_done"):
        env.env_method("set_wrapper_attr", "was_real_done", True)
        if not all(env.get_attr("was_real_done")):  # Gymnasium 1.0 passes over the outermost wrapper.
            env.set_attr("was_real_done", True)


def return_so_far(env: VecEnv, index: int, total: float) -> float:
    """Return what an episode in progress has earned. A `Monitor` knows that better than `total`, which wrappers may change."""
    has_record = env.env_is_wrapped(Monitor)[0] and env.has_attr("get_episode_rewards") and env.has_attr("rewards")
    return float(sum(env.get_attr("rewards", index)[0]) if has_record else total)


class StepLimit(VecEnvWrapper):
    """Ends each episode of SB3's `evaluate_policy` after at most `max_steps`, with its return so far.

    A `VecEnv` resets all its environments or none. So one that was cut off waits until no other has an episode that counts.
    SB3 counts only the endings that have statistics, if it believes that there is a `Monitor`.

    Args:
        n_episodes: How many episodes the evaluation wants.
    """

    def __init__(self, venv: VecEnv, max_steps: int, n_episodes: int) -> None:
        super().__init__(venv)
        self._max_steps, self._is_monitored = max_steps, is_monitored(venv)
        self._n_wanted = (n_episodes + np.arange(self.num_envs)) // self.num_envs  # As SB3 shares them out.

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [is_wrapped or wrapper_class is Monitor for is_wrapped in self.venv.env_is_wrapped(wrapper_class, indices)]

    def reset(self) -> Any:
        self._totals, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._is_waiting = np.zeros(self.num_envs, bool)
        give_up_games(self.venv)
        return self.venv.reset()

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        normalizer = unwrap_vec_normalize(self.venv) if self._is_monitored else None
        self._totals += rewards if normalizer is None else normalizer.get_original_reward()
        self._lengths += ~was_resetting(self.venv)
        dones = dones & ~self._is_waiting
        for index in np.flatnonzero(~self._is_waiting & (dones | (self._lengths >= self._max_steps))).tolist():
            self._note_ending(index, infos[index], has_ended=bool(dones[index]))
            dones[index] = True
        if self._is_waiting.any() and (self._is_waiting | (self._n_wanted <= 0)).all() and (self._n_wanted > 0).any():
            infos = [info if done else {} for info, done in zip(infos, dones, strict=True)]
            obs, dones = self.reset(), np.ones(self.num_envs, bool)
        return obs, rewards, dones, infos

    def _note_ending(self, index: int, info: dict[str, Any], has_ended: bool) -> None:
        total, length = float(self._totals[index]), int(self._lengths[index])
        if has_ended and not self._is_monitored:
            info["episode"] = {"r": total, "l": length}
        elif not (has_ended and "episode" in info):
            if length < self._max_steps:  # It has only lost a life.
                return
            info["episode"], self._is_waiting[index] = {"r": return_so_far(self.venv, index, total), "l": length}, True
        self._n_wanted[index] -= 1
        self._totals[index] = self._lengths[index] = 0
