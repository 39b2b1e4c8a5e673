"""Turning what a user passes as `env` into a `VecEnv` that is ready to be reset."""

import warnings
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_recurrent.envs.nested import FlattenNestedObservation, flatten, is_nested, leaves
from sb3_recurrent.vec_env.gymnasium_vector import GymnasiumVecEnv, drain_workers


def make_env(env: Any, verbose: int = 0) -> Any:
    """Return the environment that `env` is or names. Raise an error for a kind that cannot be used."""
    if isinstance(env, gym.vector.VectorEnv):
        return GymnasiumVecEnv.of(env)
    if isinstance(env, str):
        with warnings.catch_warnings():  # It is SB3 that asks for pictures, and not the user.
            warnings.filterwarnings("ignore", ".*render_mode='rgb_array' that is not in the possible render_modes")
            env = maybe_make_env(env, verbose)
    if not isinstance(env, type | VecEnv | gym.Env) and hasattr(env, "possible_agents"):
        raise TypeError(
            "Got a PettingZoo game, which has several agents. Let one policy play them all, each as one environment:\n"
            "    env = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env)\n"
            "    env = supersuit.concat_vec_envs_v1(env, 1, base_class='stable_baselines3')\n"
            "For a turn-based game, write a Gymnasium environment whose `step` also plays the opponents' moves: see "
            "examples/self_play.py."
        )
    if isinstance(env, type) or not hasattr(env, "observation_space"):
        fix = " SB3's `make_vec_env(env, n_envs)` makes one from a class or a function." if callable(env) else ""
        raise TypeError(f"`env` must be a Gymnasium environment, its id, or an SB3 `VecEnv`; got {env!r}.{fix}")
    return env if isinstance(env, VecEnv) else _patch_env(env)  # As in SB3, shimmy converts an OpenAI Gym environment.


def wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """Flatten nested observations to one level of Dict, then apply SB3's usual wrappers."""
    env = make_env(env, verbose)
    if is_nested(env.observation_space):
        env = _VecFlattenNested(env) if isinstance(env, VecEnv) else FlattenNestedObservation(env)
    return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)


class _VecFlattenNested(VecEnvWrapper):
    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, observation_space=spaces.Dict(leaves(venv.observation_space)))

    def reset(self) -> Any:
        return flatten(self.venv.observation_space, self.venv.reset())

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = flatten(self.venv.observation_space, info["terminal_observation"])
        return flatten(self.venv.observation_space, obs), rewards, dones, infos


def drain_replies(env: VecEnv) -> None:
    """Read the workers' late replies to an interrupted step, which `reset` would mistake for its own."""
    inner: Any = env.unwrapped
    if isinstance(inner, GymnasiumVecEnv) and isinstance(inner.env.unwrapped, gym.vector.AsyncVectorEnv):
        drain_workers(inner.env.unwrapped)
    elif getattr(inner, "waiting", False) and hasattr(inner, "remotes"):
        # Some replies have been read and some not. Whatever comes before the answer to one more question is stale.
        for remote in inner.remotes:
            remote.send(("has_attr", "reset"))
            while remote.recv() is not True:
                pass
        inner.waiting = False


def refuse_other_count(n_envs: int, n_envs_before: int) -> None:
    if n_envs != n_envs_before:
        raise ValueError(
            f"`force_reset=False` goes on with the {n_envs_before} environment(s) that the model had, but got {n_envs}. "
            "Use `force_reset=True`."
        )
