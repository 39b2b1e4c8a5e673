"""Copies of an environment that are stepped one after another."""

import time
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_IMMUTABLE = frozenset([bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64])


class EpisodeRecord(Monitor):
    """A `Monitor` that `Copies` writes to, so that steps need not pass through it. It keeps no file."""

    def end_episode(self) -> dict[str, Any]:
        """Add the episode in progress to the finished ones, and return its `info["episode"]`."""
        total, length, seconds = sum(self.rewards), len(self.rewards), time.time() - self.t_start
        self.episode_returns.append(total)
        self.episode_lengths.append(length)
        self.episode_times.append(seconds)
        return {"r": total, "l": length, "t": seconds}


class Copies(DummyVecEnv):
    """A `DummyVecEnv` that copies only what an environment could change later.

    SB3's `deepcopy` of every observation and `info` takes longer than a small task's step.
    """

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones, infos = np.empty(self.num_envs, np.float32), np.zeros(self.num_envs, bool), []
        for index, env in enumerate(self.envs):
            if type(env) is EpisodeRecord:
                obs, reward, terminated, truncated, info = env.env.step(self.actions[index])
                env.rewards.append(float(reward))
                env.total_steps += 1
            else:
                obs, reward, terminated, truncated, info = env.step(self.actions[index])
            rewards[index], info = reward, {key: _copy(value) for key, value in info.items()}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[index], info["terminal_observation"] = True, _copy(obs)
                if type(env) is EpisodeRecord:
                    info["episode"] = env.end_episode()
                obs, self.reset_infos[index] = env.reset()
            self._save_obs(index, obs)
            infos.append(info)
        self.buf_rews[:], self.buf_dones[:], self.buf_infos = rewards, dones, infos
        return self._obs_from_buf(), rewards, dones, infos

    def _obs_from_buf(self) -> Any:
        return self.buf_obs[None].copy() if self.keys == [None] else super()._obs_from_buf()  # type: ignore[index]


def _copy(value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)
