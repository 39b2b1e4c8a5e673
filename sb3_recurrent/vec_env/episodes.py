"""Playing episodes, and reading what environments report of the finished ones in `info["episode"]`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize

from sb3_recurrent.vec_env.gymnasium_vector import GymnasiumVecEnv, was_resetting

_SMALL_RETURN = 1e-3  # Below this, six places keep fewer than four digits.


class Outcome(NamedTuple):
    """What one step of `E` environments led to."""

    episode_starts: np.ndarray
    """Whether this was the first step of each environment's episode."""
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    is_real: np.ndarray
    """False where the step only reset the environment. It then pays nothing and ends no episode."""


def play(env: VecEnv, act: Callable[[Any, np.ndarray], np.ndarray]) -> Iterator[Outcome]:
    """Reset the environments, then step them for as long as the caller iterates. `act(obs, episode_starts)` chooses."""
    obs, starts = env.reset(), np.ones(env.num_envs, dtype=bool)
    while True:
        obs, rewards, dones, infos = env.step(act(obs, starts))
        is_real = ~was_resetting(env)
        yield Outcome(starts, rewards * is_real, dones & is_real, infos, is_real)
        starts = dones


def own_number(value: Any, index: int, n_envs: int) -> Any:
    """Return an environment's number from a value in its `info`, which may hold those of all; or `None` if there is none."""
    value = value.tolist() if hasattr(value, "tolist") else value  # An array or a tensor, on any device.
    if isinstance(value, list) and len(value) in (1, n_envs):
        value = value[index if len(value) == n_envs else 0]
    return value if isinstance(value, int | float) else None


def reported_episode(info: dict[str, Any], index: int, n_envs: int, is_done: bool) -> dict[str, Any] | None:
    """Return the episode that `info` reports, with plain numbers as its return `"r"` and length `"l"`; or `None`."""
    report = info.get("episode")
    if not isinstance(report, Mapping):  # An environment may use the key for its own ends.
        return None
    score, length = (own_number(report.get(key), index, n_envs) for key in ("r", "l"))
    is_running_total = not is_done and not np.isscalar(report.get("r"))  # ManiSkill gives all environments' at every step.
    if score is None or length is None or is_running_total:
        return None
    return {**report, "r": score, "l": length}


def restore_small_return(env: VecEnv, index: int, info: dict[str, Any]) -> None:
    """Put the exact return into `info["episode"]` if it is small. SB3's `Monitor` rounds it to six places."""
    report, inner = info.get("episode"), env.unwrapped
    if not (isinstance(report, dict) and isinstance(report.get("r"), float) and abs(report["r"]) < _SMALL_RETURN):
        return
    if isinstance(inner, DummyVecEnv | SubprocVecEnv | GymnasiumVecEnv) and inner.has_attr("get_episode_rewards"):
        if isinstance(inner, GymnasiumVecEnv):  # It asks all its environments at once.
            returns = inner.env_method("get_episode_rewards")[index]
        else:
            (returns,) = inner.env_method("get_episode_rewards", indices=index)
        # Another wrapper may have written the report.
        if isinstance(returns, list) and returns and isinstance(returns[-1], float) and round(returns[-1], 6) == report["r"]:
            report["r"] = returns[-1]


class RewardMeter:
    """Adds up the rewards of real steps, as they were before any `VecNormalize`."""

    def __init__(self) -> None:
        self._total, self.n_steps = 0.0, 0

    def add(self, env: VecEnv, rewards: np.ndarray) -> None:
        normalizer = unwrap_vec_normalize(env)
        self._total += sum((rewards if normalizer is None else normalizer.old_reward).tolist())
        self.n_steps += len(rewards) - int(np.count_nonzero(was_resetting(env)))

    def take_mean(self) -> float:
        """Return the mean, and start afresh."""
        mean, self._total, self.n_steps = self._total / self.n_steps, 0.0, 0
        return mean


class SmallReturns:
    """Applies `restore_small_return` in training, where it pays.

    A worker process answers with all its returns so far. That would slow down a task that often earns exactly 0, so workers
    are asked only once some reward has been a fraction.
    """

    _is_worth_asking = False

    def restore(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if not self._is_worth_asking:
            normalizer = unwrap_vec_normalize(env)
            rewards = rewards if normalizer is None else normalizer.get_original_reward()
            self._is_worth_asking = isinstance(env.unwrapped, DummyVecEnv) or bool((rewards % 1).any())
        if self._is_worth_asking:
            for index in dones.nonzero()[0].tolist():
                restore_small_return(env, index, infos[index])
