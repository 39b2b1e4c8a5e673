"""What deployment and analysis need to know about a model: its policy, and how its observations are scaled."""

import os
from typing import Any, Literal

from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_recurrent.checkpoints.other_files import read_statistics
from sb3_recurrent.checks import flag
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.vec_env.normalization import (
    ObservationScaler,
    as_vec_normalize,
    kept_statistics,
    read_normalizer,
    scales_observations,
    without_statistics,
)

Statistics = VecEnv | str | os.PathLike | Literal[False] | None
"""A `VecNormalize`, an environment that contains one, or its saved file. `None` means the model's own, and `False` none."""


def policy_of(model: Any) -> RecurrentActor:
    policy = getattr(model, "policy", model)
    if not isinstance(policy, RecurrentActor):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(
            f"`model` must be one of sb3_recurrent's models, got a {kind}. "
            "`sb3_recurrent.RecurrentPPO.load(path)` opens a saved one, sb3-contrib's too."
        )
    return policy


def had_normalized_observations(model: Any) -> bool:
    """Return whether the model was trained on observations that its environment normalised."""
    return model.requires_statistics if isinstance(model, RecurrentActor) else scales_observations(kept_statistics(model))


class Normalization(ObservationScaler):
    """The scaling that `statistics` stands for, checked against the model's observation space."""

    def __init__(self, model: Any, statistics: Statistics, allow_code: bool = False) -> None:
        self.is_left_to_caller = statistics is False and had_normalized_observations(model)
        super().__init__(_normalizer(model, statistics, flag("allow_code", allow_code)))
        adapter = policy_of(model).observation_adapter
        for key, (mean, _) in self.moments.items():
            if key not in adapter.parts or adapter.parts[key].shape != mean.shape:
                raise ValueError(
                    f"The `VecNormalize` statistics are for {f'the key {key!r}' if key else 'observations'} of shape "
                    f"{mean.shape}, but the model takes {adapter.space}. Give the ones that it was trained with. If a wrapper "
                    "such as `VecFrameStack` came after `VecNormalize`, apply both yourself, and pass `vec_normalize=False`."
                )


def _normalizer(model: Any, statistics: Statistics, allow_code: bool) -> VecNormalize | None:
    if statistics is False:
        return None
    if isinstance(statistics, str | os.PathLike):
        return read_statistics(statistics, allow_code)
    if statistics is not None:
        return read_normalizer(statistics)
    if isinstance(model, RecurrentActor) and model.requires_statistics:
        raise TypeError(
            "The policy was trained under a normalising wrapper, and lacks its statistics. Pass its model. Or pass a "
            "`VecNormalize` or its saved file as `vec_normalize`, or `vec_normalize=False` if you scale observations yourself."
        )
    kept = kept_statistics(model)
    if kept is None:
        return None
    if isinstance(kept, dict) and kept["norm_obs"] and kept.get("followed_by"):
        raise ValueError(
            f"The model was trained with `{kept['followed_by']}` around its normalising wrapper. If that changes "
            "observations, apply both yourself, and pass `vec_normalize=False`. If not, pass the `VecNormalize` or its file."
        )
    if isinstance(kept, dict):
        return as_vec_normalize(kept)
    raise ValueError(
        f"{without_statistics(kept)} Pass a `VecNormalize` or its saved file as `vec_normalize`; or `vec_normalize=False` if "
        "the observations that you give need no more scaling."
    )
