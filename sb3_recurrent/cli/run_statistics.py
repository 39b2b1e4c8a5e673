"""Which `VecNormalize` statistics belong to a model.

Our zips hold a copy. Other models have a file in their run's folder: the zoo keeps one, which the final model's statistics
overwrite, and `train` adds one for each checkpoint and the best model.
"""

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_recurrent.checkpoints.other_files import read_statistics, saved_statistics
from sb3_recurrent.checks import known_names, warn_user
from sb3_recurrent.cli.trust import Trust, listed

# The options of `VecNormalize` that may change between runs, and those that say which observations the network gets scaled.
_ADJUSTABLE = ("training", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
_LEARNT_WITH = ("norm_obs", "norm_obs_keys")


class Statistics(NamedTuple):
    normalizer: VecNormalize
    """It has no environment."""
    source: Path

    @classmethod
    def of_file(cls, path: Path, allow_code: bool) -> "Statistics":
        return cls(read_statistics(path, allow_code), path)

    def around(self, env: VecEnv) -> VecNormalize:
        """Wrap an environment in a copy of them."""
        normalizer = object.__new__(type(self.normalizer))  # `copy` fails on a wrapper that wraps nothing.
        vars(normalizer).update(copy.deepcopy(vars(self.normalizer)))
        try:
            normalizer.set_venv(env)
        except (AssertionError, ValueError) as error:
            raise ValueError(f"The statistics in {self.source} are for other observations ({error}).") from error
        return normalizer


def has_normalizing_wrapper(entry: dict[str, Any], trust: Trust) -> bool:
    """Return whether an entry lists a wrapper that normalises. `load` gives the zip's copy of the statistics to that one."""
    classes = [trust.component(key, item)[0] for key in ("env_wrapper", "vec_env_wrapper") for item in listed(entry, key)]
    return any(isinstance(kind, type) and issubclass(kind, (NormalizeObservation, VecNormalize)) for kind in classes)


def find_statistics(model_path: Path, settings_folder: Path | None, allow_code: bool, use_zip: bool) -> Statistics | None:
    """Return the zip's copy; or else the model's own file; or else its run's, with a warning; or else `None`."""
    if use_zip and (in_zip := saved_statistics(model_path, allow_code)) is not None:
        return Statistics(in_zip, model_path)
    if (own := statistics_file(model_path)).is_file():
        return Statistics.of_file(own, allow_code)
    if settings_folder is None or not (of_run := settings_folder / "vecnormalize.pkl").is_file():
        return None
    warn_user(f"{model_path} has no {own.name}, so {of_run} is used. It may be from another time in the run.")
    return Statistics.of_file(of_run, allow_code)


def statistics_file(model_path: Path) -> Path:
    """Return where a run keeps the statistics of one of its models."""
    if model_path.name == "best_model.zip":
        return model_path.with_name("best_model_vecnormalize.pkl")
    if checkpoint := re.fullmatch(r"(.+)_(\d+_steps)\.zip", model_path.name):  # As `CheckpointCallback` names them.
        return model_path.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl")
    return model_path.with_suffix("") / "vecnormalize.pkl"


def apply_options(normalizer: VecNormalize, options: dict[str, Any]) -> None:
    """Give saved statistics the options of an entry's `normalize`. Warn about those that the network could not follow."""
    known_names("key of `normalize`", options, _ADJUSTABLE + _LEARNT_WITH)
    for name, value in options.items():
        if name in _ADJUSTABLE:
            setattr(normalizer, name, value)
        elif value is not None and value != (saved := getattr(normalizer, name)):
            warn_user(f"`normalize` has `{name}={value}`, but the model was trained with {saved}, which stays.")
