"""The loop that plays episodes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.vec_env.gymnasium_vector import was_resetting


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
