"""Stopping at an observation or reward that cannot be learnt from, such as NaN, and at a worker that has died."""

import copy
import multiprocessing.connection
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_recurrent.checks import all_finite
from sb3_recurrent.spaces.observations import IsCleaned, ObservationAdapter
from sb3_recurrent.vec_env.gymnasium_vector import GymnasiumVecEnv
from sb3_recurrent.vec_env.normalization import observation_statistics
from sb3_recurrent.vec_env.slips import RESET_RULE, STEP_RULE


class EnvironmentFault(ValueError):
    """An environment returned a number that cannot be learnt from."""

    def __init__(self, env_index: int, timestep: int, fault: str) -> None:
        super().__init__(
            f"In environment {env_index}, at timestep {timestep:,}, {fault}. Training has stopped with the weights intact. "
            "Mend the environment; `learn` will then reset it and go on."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def check_step(
    env: VecEnv,
    adapter: ObservationAdapter,
    timestep: int,
    obs: Any,
    rewards: np.ndarray | None = None,
    is_cleaned: IsCleaned = None,
) -> None:
    """Raise an `EnvironmentFault` that names the first environment with a bad observation or reward."""
    if fault := _find_fault(adapter, obs, rewards):
        if _has_sound_statistics(env) and not (fault := _find_fault(adapter, obs, rewards, is_cleaned)):
            return
        # VecNormalize spreads one environment's NaN to all of them, so the culprit is in what it was given.
        if normalizer := unwrap_vec_normalize(env):
            raw_rewards = None if rewards is None else normalizer.get_original_reward()
            fault = _find_fault(adapter, normalizer.get_original_obs(), raw_rewards) or fault
        raise EnvironmentFault(fault[0], timestep, fault[1])


def _has_sound_statistics(env: VecEnv) -> bool:
    """Return whether `VecNormalize`'s statistics, if any, are finite.

    No extractor can undo a NaN in them, which blanks that entry for ever.
    """
    normalizer = unwrap_vec_normalize(env)
    return not normalizer or all(np.isfinite(it.var).all() for it in observation_statistics(normalizer).values())


def _find_fault(
    adapter: ObservationAdapter, obs: Any, rewards: np.ndarray | None, is_cleaned: IsCleaned = None
) -> tuple[int, str] | None:
    if rewards is not None and not all_finite(np.asarray(rewards)):
        env = int(np.isfinite(rewards).argmin())
        return env, f"the reward is {rewards[env]}"
    return adapter.find_fault(obs, is_cleaned)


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


@contextmanager
def dead_worker_named(env: VecEnv) -> Iterator[None]:
    """Say which worker of a `SubprocVecEnv` or an `AsyncVectorEnv` has ended, where Python reports only a broken pipe."""
    try:
        yield
    except (EOFError, ConnectionError) as error:
        inner = env.unwrapped
        workers = getattr(inner.env.unwrapped if isinstance(inner, GymnasiumVecEnv) else inner, "processes", [])
        ended = multiprocessing.connection.wait([worker.sentinel for worker in workers], 1) if workers else []
        for index, worker in enumerate(workers):
            if worker.sentinel in ended:
                worker.join(1)
                raise type(error)(
                    f"The worker process of environment {index} has ended, with the exit code {worker.exitcode}. Look for its "
                    "error above; a negative code is a signal, and -9 often means that RAM ran out. If the error is SB3's, "
                    f"check the environment: {STEP_RULE}, with one number as the reward and a dict as `info`, and "
                    f"{RESET_RULE}. The weights are intact: `save` them, or go on after `set_env` with new environments."
                ) from error
        raise
