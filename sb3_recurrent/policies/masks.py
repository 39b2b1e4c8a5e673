"""Action masks, in sb3-contrib's convention: one truth value for each option of each discrete column."""

from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import EXPECTED_METHOD_NAME, is_masking_supported
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.policies.actions import ActionAdapter
from sb3_recurrent.sequences import offsets


def offers_masks(env: VecEnv) -> bool:
    try:
        return is_masking_supported(env)
    except NotImplementedError:  # A natively vectorised environment need not have attributes.
        return False


def read_masks(env: VecEnv) -> list[Any]:
    """Each environment's current mask, as it gives it."""
    return env.env_method(EXPECTED_METHOD_NAME)


def check_masks(adapter: ActionAdapter, masks: Any, n_envs: int) -> np.ndarray:
    """One mask for each environment, as `[E, options]` in which every discrete column has a legal option."""
    if not adapter.choices:
        raise ValueError(f"Got action masks, but the action space {adapter.space} has no discrete part.")
    rows = [adapter.flatten_mask(mask) for mask in masks]
    if len(rows) != n_envs:
        raise ValueError(f"Got {len(rows)} action masks for {n_envs} observations. Pass one mask for each environment.")
    for env, row in enumerate(rows):
        if len(row) != sum(adapter.choices):
            raise ValueError(
                f"The action mask of environment {env} has {len(row)} entries, but {adapter.space} needs {sum(adapter.choices)}: "
                "one for each option of each discrete part, and two for each bit."
            )
    given = np.stack(rows)
    legal = given.astype(bool)
    if given.dtype != bool and (legal != given).any():
        raise ValueError(
            f"An action mask must hold True or 1 where an option is legal, else False or 0; got {given[legal != given][0]}."
        )
    has_option = np.logical_or.reduceat(legal, offsets(np.array(adapter.choices)), axis=1)
    if not has_option.all():
        env, column = np.argwhere(~has_option)[0]
        where = f" for discrete part {column} of the action" if len(adapter.choices) > 1 else ""
        raise ValueError(
            f"Environment {env} has no legal action{where}. Leave one option open, or end the episode a step earlier."
        )
    return legal
