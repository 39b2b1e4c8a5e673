"""Action masks, in sb3-contrib's convention: one truth value for each option of each discrete column."""

from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import EXPECTED_METHOD_NAME, is_masking_supported
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.policies.actions import ActionAdapter


def offers_masks(env: VecEnv) -> bool:
    try:
        return is_masking_supported(env)
    except NotImplementedError:  # A natively vectorised environment need not have attributes.
        return False


def read_masks(env: VecEnv) -> list[Any]:
    """Each environment's current mask, as it gives it."""
    return env.env_method(EXPECTED_METHOD_NAME)


def check_masks(adapter: ActionAdapter, masks: Any, n_envs: int, row_name: str = "environment") -> np.ndarray:
    """One mask for each environment, as `[E, options]` in which every discrete column has a legal option."""
    if not adapter.choices:
        raise ValueError(f"Got action masks, but the action space {adapter.space} has no discrete part.")
    rows = [adapter.flatten_mask(mask) for mask in masks]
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
