"""Action masks, in sb3-contrib's convention: one truth value for each option of each discrete column."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import EXPECTED_METHOD_NAME
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_recurrent.envs.nested import flatten, unknown_paths
from sb3_recurrent.policies.actions import ActionAdapter


def offers_masks(env: VecEnv) -> bool:
    """Whether the environments have masks. It is an error if only some do, as theirs would be ignored."""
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
    """Each environment's current mask, as it gives it."""
    method = _batch_method(env)
    return list(method()) if method else env.env_method(EXPECTED_METHOD_NAME)


def _batch_method(env: VecEnv) -> Callable[[], Any] | None:
    """The `action_masks` of a `VecEnv` itself or of a wrapper around it, where `env_method` would not reach it."""
    while isinstance(env, VecEnvWrapper) and not hasattr(type(env), EXPECTED_METHOD_NAME):
        env = env.venv
    if hasattr(type(env), EXPECTED_METHOD_NAME) and (isinstance(env, VecEnvWrapper) or not _forwards_masks(env)):
        return getattr(env, EXPECTED_METHOD_NAME)
    return None


def _forwards_masks(env: VecEnv) -> bool:
    """Whether `env_method` gives masks. A natively vectorised environment's may be a stub, and so may its `get_attr`."""
    try:
        if not env.has_attr("no_environment_has_this"):
            return env.has_attr(EXPECTED_METHOD_NAME)
        masks = env.env_method(EXPECTED_METHOD_NAME)
    except (NotImplementedError, AttributeError):
        return False
    return masks is not None and any(mask is not None for mask in masks)


def _which_have_masks(env: VecEnv) -> list[bool]:
    """One by one, where that can be asked: `has_attr` answers only for all together."""
    if isinstance(env, SubprocVecEnv):
        return [_worker_has_masks(remote) for remote in env.remotes]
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


def check_masks(adapter: ActionAdapter, masks: Any, n_envs: int, row_name: str = "environment") -> np.ndarray:
    """One mask for each environment, as `[E, options]` in which every discrete column has a legal option."""
    if not adapter.choices:
        raise ValueError(f"Got action masks, but the action space {adapter.space} has no discrete part.")
    rows = [_flat_mask(adapter, mask) for mask in masks]
    if len(rows) != n_envs:
        raise ValueError(f"Got {len(rows)} action masks for {n_envs} observations. Pass one mask for each {row_name}.")
    n_options = sum(adapter.choices)
    for index, row in enumerate(rows):
        if len(row) != n_options:
            raise ValueError(
                f"The action mask of {row_name} {index} has {len(row)} entries, but {adapter.space} needs {n_options}: "
                "one for each option of each discrete part, and two for each bit."
            )
    given = np.stack(rows)
    legal = given.astype(bool)
    if given.dtype != bool and (is_odd := legal != given).any():
        raise ValueError(
            f"The action mask of {row_name} {np.argwhere(is_odd)[0, 0]} holds {given[is_odd][0]}. It must hold True or 1 "
            "where an option is legal, else False or 0."
        )
    has_option = np.logical_or.reduceat(legal, adapter.first_options, axis=1)
    if not has_option.all():
        index, column = np.argwhere(~has_option)[0]
        where = f" for discrete part {column} of the action" if len(adapter.choices) > 1 else ""
        raise ValueError(
            f"{row_name.capitalize()} {index} has no legal action{where}. Leave one option open, or end the episode a "
            "step earlier."
        )
    return legal


def are_legal(adapter: ActionAdapter, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """`[N]`: whether flat masks allow the network's actions."""
    is_discrete = np.repeat([bool(part.choices) for part in adapter.parts.values()], adapter.widths)
    options = adapter.first_options + actions[:, is_discrete].astype(np.int64)
    return np.asarray(np.take_along_axis(masks, options, axis=1).all(axis=1))


def _flat_mask(adapter: ActionAdapter, mask: Any) -> np.ndarray:
    """One environment's mask as a vector.

    It may come in pieces: an array for each column of a MultiDiscrete, or a mixed space's own form, in which a part
    that is left out or `None` is unrestricted.
    """
    if isinstance(mask, list) and any(piece is None for piece in mask):
        mask = tuple(mask)
    is_by_part = isinstance(mask, Mapping) or (isinstance(mask, tuple) and not all(map(np.isscalar, mask)))
    if not (adapter.is_mixed and is_by_part):
        return _joined(mask, adapter.choices)
    if unknown := unknown_paths(adapter.space, mask):
        raise ValueError(f"The action mask has the parts {unknown}, but the action space has {list(adapter.parts)}.")
    given, pieces = flatten(adapter.space, mask), []
    for key, part in adapter.parts.items():
        n_options = sum(part.choices)
        piece = np.ones(n_options, bool) if given.get(key) is None else _joined(given[key], part.choices)
        if len(piece) != n_options:
            raise ValueError(f"The action mask's part {key!r} has {len(piece)} entries; {part.space} needs {n_options}.")
        pieces.append(piece)
    return np.concatenate(pieces)


def _joined(mask: Any, choices: list[int]) -> np.ndarray:
    if not (isinstance(mask, tuple | list) and len(mask) > 0 and np.ndim(mask[0]) > 0):
        return np.ravel(mask)
    pieces = [np.ravel(piece) for piece in mask]
    sizes = [len(piece) for piece in pieces]
    # The total alone would let pieces in the wrong order mask the wrong options. A single column may come as a board's rows.
    if len(choices) > 1 and not set(accumulate(sizes)) <= {0, *accumulate(choices)}:
        raise ValueError(f"The action mask's pieces have {sizes} entries, but the action's columns have {choices} options.")
    return np.concatenate(pieces)
