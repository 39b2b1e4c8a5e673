"""What SuperSuit's `VecEnv` leaves out: marking time limits, and taking a seed."""

from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


def complete_supersuit(env: VecEnv) -> None:
    """Put `_Games` under SuperSuit's wrapper, which is the one `VecEnvWrapper` that holds a Gymnasium vector environment."""
    while isinstance(env, VecEnvWrapper):
        if isinstance(env.venv, VectorEnv) and not isinstance(env.venv, _Games):
            env.venv = _Games(env.venv)
        env = env.venv


class _Games(VectorWrapper):
    """Has the methods that SuperSuit's wrapper calls."""

    env: Any
    _seed: int | None = None

    def seed(self, seed: int | None = None) -> None:
        self._seed = seed

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        pending, self._seed = self._seed, None
        return self.env.reset(seed=pending if seed is None else seed, options=options)

    def step_async(self, actions: Any) -> None:
        self.env.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, infos = self.env.step_wait()
        for index in truncated.nonzero()[0]:
            infos[index] = infos[index] | {"TimeLimit.truncated": not terminated[index]}
        return obs, rewards, terminated, truncated, infos

    def env_is_wrapped(self, wrapper_class: type) -> list[bool]:
        return self.env.env_is_wrapped(wrapper_class)
