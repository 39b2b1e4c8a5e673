"""Zips that SB3's and sb3-contrib's own algorithms wrote."""

import copy
from collections.abc import Collection, Container
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_recurrent.contrib.names import module_paths, renamed


def require_recurrent(name: str, weights: dict[str, Any]) -> None:
    """Refuse a file that has neither sb3-contrib's LSTM nor one of our memories."""
    if not any(weight.startswith(("lstm_actor.", "actor_memory.")) for weight in weights):
        raise ValueError(f"{name} holds a model without a memory, such as SB3's PPO. Open it with its algorithm's own `load`.")


def adopt(data: dict[str, Any], supplied: Collection[str]) -> None:
    """Bring the attributes of sb3-contrib's RecurrentPPO up to date, so that the model acts as it did there."""
    if isinstance(data.get("policy_kwargs"), dict):
        data["policy_kwargs"] = {key: value for key, value in data["policy_kwargs"].items() if key != "device"}
    for name in data.keys() & {"observation_space", "action_space"}:
        space = _convert_space(data[name])  # Gym's, from `custom_objects` or of a class of the user's.
        data[name] = space if name in supplied else _counted_from_zero(space)


def refuse_other_start(env: VecEnv, data: dict[str, Any]) -> None:
    """Raise an error if the environment's spaces differ from the model's only in a `start`, which sb3-contrib ignores."""
    for name in "observation_space", "action_space":
        space = getattr(env, name)
        if space != data[name] and _counted_from_zero(space) == data[name]:
            raise ValueError(
                f"The model counts from 0, as sb3-contrib always does, but the environment's `{name}` is {space}. Declare "
                f"that with `start=0`; or, to shift the model's numbers, pass `custom_objects={{{name!r}: env.{name}}}`."
            )


def as_spelt_in(own_names: Container[str], saved_name: str) -> str:
    """Return the name that a policy with `own_names` has for a saved weight."""
    for listed, path in module_paths().items():
        for name in renamed(saved_name, {listed: path}), renamed(saved_name, {path: listed}):
            if name in own_names:
                return name
    return saved_name


def _counted_from_zero(space: Any) -> Any:
    if type(space) is spaces.Dict:
        return spaces.Dict([(key, _counted_from_zero(part)) for key, part in space.items()])
    if not np.any(getattr(space, "start", 0)):
        return space
    space = copy.copy(space)
    space.start = space.start * 0
    return space
