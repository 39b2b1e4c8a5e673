"""Reading `VecNormalize`'s statistics, and applying its formula without an environment."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize


def observation_statistics(normalizer: VecNormalize) -> dict[str, RunningMeanStd]:
    """Return the live statistics of each part of the observation, by key. A simple space's one key is empty."""
    statistics = vars(normalizer).get("obs_rms", {})  # It is missing with `norm_obs=False`.
    return statistics if isinstance(statistics, dict) else {"": statistics}


class ObservationScaler:
    """Scales observations as a `VecNormalize` does now: later training does not change it. With `None` it scales nothing."""

    def __init__(self, normalizer: VecNormalize | None) -> None:
        self.moments: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        """The mean and standard deviation of each part that is scaled."""
        if normalizer is not None and normalizer.norm_obs:
            self.limit = normalizer.clip_obs
            for key, statistics in observation_statistics(normalizer).items():
                self.moments[key] = statistics.mean.copy(), np.sqrt(statistics.var + normalizer.epsilon)

    def apply(self, key: str, values: Any) -> Any:
        """Scale one part of a batch of observations, given as an array or as a tensor."""
        if key not in self.moments:
            return values
        mean, std = self.moments[key]
        if isinstance(values, np.ndarray):
            return ((values - mean) / std).clip(-self.limit, self.limit).astype(np.float32)
        # Not every ONNX runtime has doubles, so they are used only for observations that float32 would round.
        values = values.double() if values.dtype != torch.float32 and values.element_size() > 2 else values.float()
        return ((values - values.new_tensor(mean)) / values.new_tensor(std)).float().clamp(-self.limit, self.limit)


def read_normalizer(statistics: Any) -> VecNormalize:
    """Return the `VecNormalize` in a `VecEnv`."""
    found = unwrap_vec_normalize(statistics) if isinstance(statistics, VecEnv) else None
    if not isinstance(found, VecNormalize):
        raise TypeError(f"`vec_normalize` must be a `VecNormalize` or the file that its `save` wrote; got {statistics!r}.")
    return found
