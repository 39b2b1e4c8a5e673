"""What the command does to environments: exact reports of episodes, parts that can be stacked, workers, and closing."""

import random
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from multiprocessing import forkserver
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_recurrent.checks import warn_user
from sb3_recurrent.cli.helper_processes import start_elsewhere
from sb3_recurrent.vec_env.worker_choice import choose_workers, seconds_per_step
from sb3_recurrent.vec_env.workers import WorkerVecEnv, await_or_kill, worker_context


class ExactMonitor(Monitor):
    """A `Monitor` that does not round returns to six decimals, which makes a small one 0.

    It takes over the environment and the file of one that the zoo has made, since that takes no other class.
    """

    def __init__(self, replaced: Monitor) -> None:
        vars(self).update(vars(replaced))
        self._writer, self.results_writer = replaced.results_writer, None

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            info["episode"]["r"] = self.episode_returns[-1]
            if self._writer:
                self._writer.write_row(info["episode"])
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        super().close()
        if self._writer:
            self._writer.close()


class ReportCutEpisodes(gym.wrappers.RecordEpisodeStatistics):
    """Reports the episodes that a wrapper above the `Monitor` ends. SB3's evaluation would wait for a report forever."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env, stats_key="cut episode")

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            info = {"episode": info.pop("cut episode")} | info
        return obs, reward, terminated, truncated, info


class OneHotParts(gym.ObservationWrapper):
    """Turns each part of a flat observation that is not such a Box into a vector: one-hot, if the part is discrete."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        is_dict = isinstance(space, spaces.Dict)
        self.observation_space = spaces.Dict([(key, _box(part)) for key, part in space.items()]) if is_dict else _box(space)  # type: ignore[attr-defined]

    def observation(self, observation: Any) -> Any:
        space = self.env.observation_space
        if isinstance(space, spaces.Dict):
            return {key: _array(part, observation[key]) for key, part in space.items()}
        return _array(space, observation)


def _can_stack(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and bool(space.shape)


def _box(space: spaces.Space) -> spaces.Space:
    return space if _can_stack(space) else spaces.flatten_space(space)


def _array(space: spaces.Space, value: Any) -> Any:
    return value if _can_stack(space) else spaces.flatten(space, value)


def start_workers(env_fns: list[Callable[[], gym.Env]], n_workers: int) -> WorkerVecEnv:
    """Return the environments in workers that import nothing from the working folder, on Python 3.10 too."""
    worker_context()  # It tells the fork server what to import.
    start_elsewhere(forkserver.ensure_running)
    return WorkerVecEnv(env_fns, n_workers)


def workers_for(make_spare: Callable[..., VecEnv], cleanup: ExitStack, n_envs: int, n_timesteps: int, n_cores: int) -> int:
    """Return how many workers a run should have, by timing a spare environment. A slow one is then tried in a worker.

    Any error gives 0. One that arises here, training will meet and explain; and not every environment can run in a worker.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        spare = make_spare()
        cleanup.callback(close_environment, spare)  # Only after the run, since the copies may share a connection.
        if n_workers := choose_workers(spare, n_envs, n_timesteps, n_cores):
            with closing(make_spare(vec_env_cls=start_workers, vec_env_kwargs={"n_workers": 1})) as trial:
                seconds_per_step(trial)
        return n_workers
    except Exception:
        return 0
    finally:  # The number of timed steps varies, and must not move the run's random numbers.
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def close_environment(env: VecEnv) -> None:
    """Close an environment. A failure is only a warning, so that it does not hide what ended the run."""
    try:
        if isinstance(workers := env.unwrapped, SubprocVecEnv) and not workers.closed:
            _end_workers(workers)
        env.close()
    except Exception as error:
        warn_user(f"The environment failed to close ({type(error).__name__}: {error}).")


def _end_workers(workers: SubprocVecEnv) -> None:
    """Ask each worker to close, and kill those that do not in time.

    SB3's `close` stops at the first dead worker. After an interrupted step it waits for replies already read.
    """
    for remote in workers.remotes:
        with suppress(OSError):
            remote.send(("close", None))
    await_or_kill(workers.processes)
    for remote in workers.remotes:
        remote.close()
    workers.closed = True
