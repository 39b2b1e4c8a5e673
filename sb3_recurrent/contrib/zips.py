"""Zips that SB3's and sb3-contrib's own algorithms wrote."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.patch_gym import _convert_space

# Their files do not name the algorithm, so the first of these attributes that one has gives it away.
_TELLTALES = {
    "cg_max_steps": "TRPO",
    "n_delta": "ARS",
    "top_quantiles_to_drop_per_net": "TQC",
    "n_quantiles": "QRDQN",
    "exploration_fraction": "DQN",
    "target_entropy": "SAC or CrossQ",
    "policy_delay": "TD3 or DDPG",
    "clip_range": "PPO",
    "gae_lambda": "A2C",
}


def require_recurrent(name: str, entries: dict[str, Any], weights: dict[str, Any]) -> None:
    """Refuse a file that has neither sb3-contrib's LSTM nor one of our memories."""
    if any(weight.startswith(("lstm_actor.", "actor_memory.")) for weight in weights):
        return
    algorithm = next((algorithm for telltale, algorithm in _TELLTALES.items() if telltale in entries), None)
    if algorithm == "PPO" and "maskable" in str(entries.get("policy_class")):
        algorithm = "MaskablePPO"
    model = f"a plain {algorithm} model" if algorithm else "a model of another algorithm"
    raise ValueError(f"{name} holds {model}, which has no memory. Open it with that algorithm's own `load`.")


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


def _counted_from_zero(space: Any) -> Any:
    if type(space) is spaces.Dict:
        return spaces.Dict([(key, _counted_from_zero(part)) for key, part in space.items()])
    if not np.any(getattr(space, "start", 0)):
        return space
    space = copy.copy(space)
    space.start = space.start * 0
    return space
