"""Asking the environments for their action masks."""

from collections.abc import Callable
from typing import Any

from sb3_contrib.common.maskable.utils import EXPECTED_METHOD_NAME
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_recurrent.vec_env.gymnasium_vector import GymnasiumVecEnv
from sb3_recurrent.vec_env.workers import WorkerVecEnv


def offers_masks(env: VecEnv) -> bool:
    """Return whether the environments have masks. It is an error if only some do, as theirs would be ignored."""
    if _batch_method(env):
        return True
    has_masks = _which_have_masks(env.unwrapped)
    if any(has_masks) and not all(has_masks):
        raise ValueError(
            f"Environment {has_masks.index(True)} has `action_masks()`, but environment {has_masks.index(False)} has not. "
            "Give it one too, all true if every action is legal there."
        )
    return _forwards_masks(env)


def read_masks(env: VecEnv) -> list[Any]:
    """Return each environment's current mask, as it gives it."""
    method = _batch_method(env)
    return list(method()) if method else env.env_method(EXPECTED_METHOD_NAME)


def _batch_method(env: VecEnv) -> Callable[[], Any] | None:
    """Return the `action_masks` of a `VecEnv` itself or of a wrapper around it, where `env_method` would not reach it."""
    while isinstance(env, VecEnvWrapper) and not hasattr(type(env), EXPECTED_METHOD_NAME):
        env = env.venv
    if hasattr(type(env), EXPECTED_METHOD_NAME) and (isinstance(env, VecEnvWrapper) or not _forwards_masks(env)):
        return getattr(env, EXPECTED_METHOD_NAME)
    return None


def _forwards_masks(env: VecEnv) -> bool:
    """Return whether `env_method` gives masks.

    A natively vectorised environment's may be a stub, and so may its `get_attr`.
    """
    try:
        if not env.has_attr("no_environment_has_this"):
            return env.has_attr(EXPECTED_METHOD_NAME)
        masks = env.env_method(EXPECTED_METHOD_NAME)
    except (NotImplementedError, AttributeError):
        return False
    return masks is not None and any(mask is not None for mask in masks)


def _which_have_masks(env: VecEnv) -> list[bool]:
    """Return whether each environment has masks, where they can be asked one by one.

    `has_attr` answers only for all together.
    """
    if isinstance(env, GymnasiumVecEnv):
        return env.which_have(EXPECTED_METHOD_NAME)
    if isinstance(env, SubprocVecEnv):
        return [_worker_has_masks(remote) for remote in env.remotes]
    if isinstance(env, WorkerVecEnv):
        return env.from_each_worker(_which_have_masks)
    singles = env.envs if isinstance(env, DummyVecEnv) else []
    has_masks = [single.has_wrapper_attr(EXPECTED_METHOD_NAME) for single in singles]
    if any(has_masks) and not callable(env.get_attr(EXPECTED_METHOD_NAME, has_masks.index(True))[0]):
        raise TypeError("The environment's `action_masks` must be a method that returns the mask, not the mask itself.")
    return has_masks


def _worker_has_masks(remote: Any) -> bool:
    remote.send(("has_attr", EXPECTED_METHOD_NAME))
    while not isinstance(reply := remote.recv(), bool):  # After an interrupt, the step's late reply comes first.
        pass
    return reply
