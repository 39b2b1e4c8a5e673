"""Taking what environments return as `DummyVecEnv` would, and naming what cannot be taken."""

import linecache
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    is_vecenv_wrapped,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)
from torch import Tensor

from sb3_recurrent.envs.nested import lists_in
from sb3_recurrent.envs.paths import leaves

STEP_RULE = "`step` must return `(observation, reward, terminated, truncated, info)`"
RESET_RULE = "`reset` must return `(observation, info)`"
_RULES = (
    f"{STEP_RULE}, and {RESET_RULE}. The observation must fit its space, the reward must be one number, `info` must be a "
    "dict that can be copied, and `terminated` and `truncated` must each be true or false."
)
# The code that takes an environment's results apart before they reach us.
_LIBRARIES = (
    "stable_baselines3.common.monitor",
    "stable_baselines3.common.vec_env",
    "gymnasium.core",
    "gymnasium.vector",
    "gymnasium.wrappers",
    "rl_zoo3",
    "sb3_recurrent.vec_env.copies",
)
_UNPACKING = re.compile(r"step|step_wait|reset|_save_obs|_copy|_stack_obs|_add_info|_?concatenate\w*")


class Slip(ValueError):
    """An environment returned something of the wrong kind or shape."""


class StepReader:
    """Gives any `VecEnv`'s results the types and shapes of `DummyVecEnv`'s. Those that have them pass as they are."""

    def __init__(self, env: VecEnv) -> None:
        self._n_envs, self._is_dict = env.num_envs, isinstance(env.observation_space, spaces.Dict)
        self._parts = leaves(env.observation_space)
        self._is_normalized = is_vecenv_wrapped(env, VecNormalize)  # It gives float32, whatever the space says.
        self._usual_forms: list[Any] | None = None
        """The shapes and types of the last step's arrays, once converted. Arrays that have them need no other check."""

    def step(self, result: Any) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        if not isinstance(result, tuple | list) or len(result) != 4:
            raise Slip(f"A `VecEnv`'s `step` must return `(observations, rewards, dones, infos)`; got {_described(result)}.")
        obs, rewards, dones, infos = result
        if not isinstance(infos, list | tuple) or len(infos) != self._n_envs:
            raise Slip(f"A `VecEnv`'s `infos` must be a list with a dict for each environment; got {_described(infos)}.")
        for info in infos:
            if not isinstance(info, dict):
                raise Slip(f"Each environment's `info` must be a dict; got {_described(info)}.")
        forms = [(part.shape, part.dtype) for part in (obs, rewards, dones) if type(part) is np.ndarray]
        if forms != self._usual_forms:
            obs = self.observations(obs)
            rewards, dones = one_each("reward", rewards, self._n_envs, np.float32), one_each("done", dones, self._n_envs, bool)
            self._usual_forms = None if self._is_dict else [(part.shape, part.dtype) for part in (obs, rewards, dones)]
        return obs, rewards, dones, list(infos)

    def observations(self, obs: Any) -> Any:
        """Return the observations `[E, ...]`, cast and broadcast to the space."""
        if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict | list):
            raise Slip("A `VecEnv`'s `reset` must return the observations alone, without `info`.")
        batch = {key: self._as_batch(key, _part_of(obs, key, self._parts), self._n_envs) for key in self._parts}
        return batch if self._is_dict else batch[""]

    def last_observations(self, infos: list[dict[str, Any]]) -> Any:
        """Return the `terminal_observation`s as a batch. No `VecEnv` converts them."""
        batch = {}
        for key in self._parts:
            values = [_part_of(info["terminal_observation"], key, self._parts) for info in infos]
            batch[key] = np.concatenate([self._as_batch(key, _numbers(_name(key), value)[None], 1) for value in values])
        return batch if self._is_dict else batch[""]

    def _as_batch(self, key: str, values: Any, n_envs: int) -> np.ndarray:
        space: Any = self._parts[key]
        dtypes = (space.dtype, np.float32) if self._is_normalized else (space.dtype,)
        if isinstance(values, np.ndarray) and values.shape == (n_envs, *space.shape) and values.dtype in dtypes:
            return values
        return _converted(key, space, values, n_envs)


def one_each(name: str, values: Any, n_envs: int, dtype: Any) -> np.ndarray:
    """Return an array `[E]` of this type, such as the rewards."""
    if isinstance(values, np.ndarray) and values.shape == (n_envs,) and values.dtype == dtype:
        return values
    array = _numbers(f"The {name}", values)
    if array.size != n_envs:
        raise Slip(f"There must be one {name} for each of the {n_envs} environments; got the shape {array.shape}.")
    return array.reshape(-1).astype(dtype)


def _name(key: str | None) -> str:
    return f"The observation's {key!r}" if key else "The observation"


def _part_of(obs: Any, key: str, parts: Mapping[str, spaces.Space]) -> Any:
    if key and not (isinstance(obs, Mapping) and key in obs):
        raise Slip(f"The observation must be a dict with the keys {list(parts)}, but lacks {key!r}; got {_described(obs)}.")
    return obs[key] if key else obs


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError):
        raise Slip(f"{name} must be numbers; got {_described(value)}.") from None


def _converted(key: str, space: Any, values: Any, n_envs: int) -> np.ndarray:
    given, batch = _numbers(_name(key), values), np.empty((n_envs, *space.shape), space.dtype)
    if given.shape[:1] != (n_envs,):
        raise Slip(f"{_name(key)} must have a row for each of the {n_envs} environments; got the shape {given.shape}.")
    try:
        with np.errstate(all="ignore"):  # What the cast spoils is named below, or as NaN or infinity.
            for index in range(n_envs):
                batch[index, ...] = given[index]
    except ValueError:
        raise Slip(f"{_name(key)} has the shape {given.shape[1:]}, but its space is {space}.") from None
    if batch.dtype.kind != "f":
        _check_nothing_is_lost(key, space, given)
    return batch


def _check_nothing_is_lost(key: str | None, space: Any, given: np.ndarray) -> None:
    """Raise an error if the space's whole numbers cannot hold the values. Bright pixels may lose a fraction of a shade."""
    with np.errstate(invalid="ignore"):
        kept = given.astype(space.dtype)
    is_lost = kept != given
    if is_lost.any() and is_image_space(space) and given.max() > 1:
        is_lost = kept != np.trunc(given)
    if is_lost.any():
        raise Slip(
            f"{_name(key)} holds {given[is_lost][0]}, which its space {space} would turn into the {space.dtype} "
            f"{kept[is_lost][0]}. Declare a Box with `dtype=np.float32`, or return whole numbers that fit."
        )


def check_reset(env: VecEnv) -> None:
    """Raise an error if `reset` gave a bare observation of two entries, which SB3 takes for `(observation, info)`."""
    inner = env.unwrapped
    for info in getattr(inner, "reset_infos", ()):
        if not isinstance(info, Mapping | None):
            raise Slip(f"The environment's {RESET_RULE}, where `info` is a dict; got {_described(info)} in its place.")


def check_stacking(env: VecEnv) -> None:
    """Raise an error if `VecFrameStack` would store `VecNormalize`'s fractions as the space's whole numbers."""
    stack = unwrap_vec_wrapper(env, VecFrameStack)
    normalizer = None if stack is None else unwrap_vec_normalize(stack)
    if stack is None or normalizer is None or not normalizer.norm_obs:
        return
    scaled_keys = normalizer.norm_obs_keys or [""]  # A simple space's one key is empty.
    for key, part in leaves(stack.observation_space).items():
        if key in scaled_keys and not np.issubdtype(part.dtype, np.floating):
            raise Slip(
                f"{_name(key)} is scaled by `VecNormalize`, and `VecFrameStack` would then cut it to {part.dtype}. Stack "
                "first, as in `VecNormalize(VecFrameStack(env, n))`, or declare a Box with `dtype=np.float32`."
            )


def check_scaled_parts(env: VecEnv, ignored_paths: list[str]) -> None:
    """Raise an error if `VecNormalize` scales a part that is then left out, or a list, whose empty places it would fill."""
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None or not normalizer.norm_obs:
        return
    for key in set(normalizer.norm_obs_keys or ()) & set(ignored_paths):
        raise ValueError(
            f"`ignore_keys` leaves {key!r} out, but `VecNormalize` scales it. Name the others in `norm_obs_keys`."
        )
    for key in lists_in(normalizer.observation_space).keys() & (normalizer.norm_obs_keys or [""]):
        raise ValueError(
            f"{_name(key)} is a list, which `VecNormalize` cannot scale. Leave it out, with `norm_obs_keys` or "
            "`norm_obs=False`. `policy_kwargs=dict(normalize_observations=True)` scales lists too."
        )


@contextmanager
def slips_named(env: VecEnv) -> Iterator[None]:
    """Name the slips that SB3's and Gymnasium's own code would trip over, or hide, before the results reach us."""
    inner = env.unwrapped
    has_whole_numbers = isinstance(inner, DummyVecEnv) and any(it.dtype.kind != "f" for it in inner.buf_obs.values())
    is_watching = has_whole_numbers and "_save_obs" not in vars(inner)  # An evaluation may run inside `learn`.
    if is_watching:
        vars(inner)["_save_obs"] = partial(_save_whole_numbers, inner)
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        line = _unpacking_line(error)
        if line is None:
            raise
        raise Slip(f"The environment's results could not be taken, in `{line}`: {error}. {_RULES}") from error
    finally:
        if is_watching:
            del vars(inner)["_save_obs"]


def _save_whole_numbers(env: Any, index: int, obs: Any) -> None:
    """Stand in for the method in which `DummyVecEnv` casts an observation, after which its fractions are gone.

    A wrapper around each environment would see them too, but would hide the environment's attributes from callbacks.
    """
    type(env)._save_obs(env, index, obs)
    if type(obs) is int:
        return
    for key, stored in env.buf_obs.items():
        value = obs if key is None else obs[key]
        if stored.dtype.kind != "f" and type(value) is not int and getattr(value, "dtype", None) != stored.dtype:
            space = env.observation_space if key is None else env.observation_space[key]
            _check_nothing_is_lost(key, space, _numbers(_name(key), value))


def _unpacking_line(error: Exception) -> str | None:
    """Return the line at which a library failed to unpack an environment's results; `None` if the error arose elsewhere."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if not (module.startswith(("numpy", "torch", "copy")) or code.co_name.startswith("<")):
            line = linecache.getline(code.co_filename, number).strip()
            is_unpacking = module.startswith(_LIBRARIES) and _UNPACKING.fullmatch(code.co_name)
            return line if is_unpacking and not line.startswith("raise") else None
    return None


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_described(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} values"
    return f"{type(value).__name__} of shape {tuple(value.shape)}" if getattr(value, "shape", None) else repr(value)
