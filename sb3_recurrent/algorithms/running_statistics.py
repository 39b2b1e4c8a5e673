"""Pooling `VecNormalize`'s statistics over ranks."""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize


def running_statistics(normalizer: VecNormalize | None) -> list[RunningMeanStd]:
    if normalizer is None:
        return []
    observations = vars(normalizer).get("obs_rms", {})
    return [normalizer.ret_rms, *(observations.values() if isinstance(observations, dict) else [observations])]


def overwrite(statistic: RunningMeanStd, source: RunningMeanStd) -> None:
    vars(statistic).update(vars(source.copy()))


class RolloutStatistics:
    """`VecNormalize`'s statistics, which start a rollout the same on every rank and then follow that rank's environments."""

    def __init__(self, normalizer: VecNormalize | None) -> None:
        self._normalizer = normalizer
        self._starts = [statistic.copy() for statistic in running_statistics(normalizer)]

    def gains(self) -> list[np.ndarray]:
        """For each, the count, sum and sum of squares of the samples since the start, measured from the mean at the start."""
        gains = []
        for start, now in zip(self._starts, running_statistics(self._normalizer), strict=True):
            shift = now.mean - start.mean
            squares = now.count * (now.var + shift**2) - start.count * start.var
            gains.append(np.concatenate([[now.count - start.count], np.ravel(now.count * shift), np.ravel(squares)]))
        return gains

    def replace_gains(self, gains: np.ndarray) -> None:
        for start, now in zip(self._starts, running_statistics(self._normalizer), strict=True):
            (count,), moments, gains = np.split(gains, [1, 1 + 2 * start.mean.size])
            if count > 0:
                shift, mean_square = moments.reshape(2, *start.mean.shape) / count
                overwrite(now, start)
                now.update_from_moments(start.mean + shift, np.maximum(mean_square - shift**2, 0), count)
