"""Getting a user's environment ready, and checking what it returns."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from sb3_recurrent.envs.nested import FlattenNestedObservation, flatten, is_nested, leaves
from sb3_recurrent.policies.observations import ObservationAdapter


def make_env(env: Any, verbose: int = 0) -> Any:
    """The environment that `env` is or names, if it is of a kind that can be used."""
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            "Got a `gymnasium.vector` environment, but SB3 has vectorised environments of its own. Pass one of those:\n"
            "    from stable_baselines3.common.env_util import make_vec_env\n"
            f"    env = make_vec_env({getattr(env.spec, 'id', 'YourEnv-v0')!r}, n_envs={env.num_envs})"
        )
    env = maybe_make_env(env, verbose)
    if isinstance(env, type) or not hasattr(env, "observation_space"):
        raise TypeError(f"`env` must be a Gymnasium environment, its id, or an SB3 `VecEnv`; got {env!r}.")
    return env


def wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """SB3's wrappers, around observations of at most one level of Dict."""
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


class EnvironmentFault(ValueError):
    """An environment returned a number that cannot be learnt from."""

    def __init__(self, env_index: int, timestep: int, fault: str) -> None:
        super().__init__(
            f"In environment {env_index}, at timestep {timestep:,}, {fault}. Training has stopped with the weights intact. "
            "Mend the environment; `learn` will then reset it and go on."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def check_step(env: VecEnv, adapter: ObservationAdapter, timestep: int, obs: Any, rewards: np.ndarray | None = None) -> None:
    if fault := _find_fault(adapter, obs, rewards):
        # VecNormalize spreads one environment's NaN to all of them, so the culprit is in what it was given.
        if normalizer := unwrap_vec_normalize(env):
            raw_rewards = None if rewards is None else normalizer.get_original_reward()
            fault = _find_fault(adapter, normalizer.get_original_obs(), raw_rewards) or fault
        raise EnvironmentFault(fault[0], timestep, fault[1])


def _find_fault(adapter: ObservationAdapter, obs: Any, rewards: np.ndarray | None) -> tuple[int, str] | None:
    if rewards is not None and not (finite := np.isfinite(rewards)).all():
        return int(finite.argmin()), f"the reward is {rewards[finite.argmin()]}"
    return adapter.find_fault(obs)


@contextmanager
def statistics_protected(env: VecEnv) -> Iterator[None]:
    """Put `VecNormalize`'s statistics back after a fault, which by then has turned them into NaN."""
    normalizer = unwrap_vec_normalize(env)
    attributes = vars(normalizer) if normalizer else {}
    before: dict[str, Any] = {name: copy.deepcopy(attributes[name]) for name in ("obs_rms", "ret_rms") if name in attributes}
    try:
        yield
    except EnvironmentFault:
        attributes.update(before)
        raise


def drain_replies(env: VecEnv) -> None:
    """After an interrupted step, take the workers' late replies, which `reset` would mistake for its own."""
    inner: Any = env.unwrapped
    if getattr(inner, "waiting", False) and hasattr(inner, "remotes"):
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
