"""`VecNormalize`'s scaling of observations, without an environment."""

import os
import pickle
import warnings
from typing import Any, Literal

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_recurrent.deploy.models import had_normalized_observations, policy_of

Statistics = VecEnv | str | os.PathLike | Literal[False] | None
"""A `VecNormalize`, an environment that contains one, or its saved file. `False` and `None` mean none; `None` may warn."""


class Normalization:
    """The statistics as they are now: later training does not change them."""

    def __init__(self, model: Any, statistics: Statistics) -> None:
        self.moments: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        """The mean and deviation of each part of the observation that is scaled, by its key in the observation adapter."""
        self.is_left_to_caller = (statistics is None or statistics is False) and had_normalized_observations(model)
        if self.is_left_to_caller and statistics is None:
            warnings.warn(
                "The model was trained under `VecNormalize`, but its statistics were not given. Pass `vec_normalize=` the "
                "wrapper or its saved file; or `vec_normalize=False` if the observations need no more scaling.",
                stacklevel=3,
            )
        if statistics is None or statistics is False or not (normalizer := read_normalizer(statistics)).norm_obs:
            return
        self.limit = normalizer.clip_obs
        running = normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}
        self.moments = {key: (rms.mean.copy(), np.sqrt(rms.var + normalizer.epsilon)) for key, rms in running.items()}
        adapter = policy_of(model).observation_adapter
        for key, (mean, _) in self.moments.items():
            if key not in adapter.parts or adapter.parts[key].shape != mean.shape:
                raise ValueError(
                    f"The `VecNormalize` statistics are for {f'the key {key!r}' if key else 'observations'} of shape "
                    f"{mean.shape}, but the model takes {adapter.space}. Give the ones that it was trained with. If a wrapper "
                    "such as `VecFrameStack` came after `VecNormalize`, apply both yourself."
                )

    def apply(self, key: str, values: Any) -> Any:
        """One part of a batch of observations, scaled: an array or a tensor."""
        if key not in self.moments:
            return values
        mean, std = self.moments[key]
        if isinstance(values, np.ndarray):
            return ((values - mean) / std).clip(-self.limit, self.limit).astype(np.float32)
        # Not every ONNX runtime has doubles, so they are used only for observations that have them.
        values = values if values.dtype == torch.float64 else values.float()
        return ((values - values.new_tensor(mean)) / values.new_tensor(std)).float().clamp(-self.limit, self.limit)


def read_normalizer(statistics: Any) -> VecNormalize:
    found = None
    if isinstance(statistics, VecEnv):
        found = unwrap_vec_normalize(statistics)
    elif isinstance(statistics, str | os.PathLike):
        statistics = os.fspath(statistics)
        with open(statistics, "rb") as file:  # `VecNormalize.load` would need an environment.
            try:
                found = pickle.load(file)
            except (pickle.UnpicklingError, EOFError):
                found = None
    if not isinstance(found, VecNormalize):
        raise TypeError(f"`vec_normalize` must be a `VecNormalize` or the file that its `save` wrote; got {statistics!r}.")
    return found
