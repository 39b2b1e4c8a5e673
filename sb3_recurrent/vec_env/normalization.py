"""The statistics that an environment normalises with: reading and applying them, and the model's copy of them.

The copy is the attribute `_normalization`, which is saved with the rest. It is a dict of plain values, with the attributes of
a `VecNormalize` and `followed_by`. Where no copy could be made it is the wrapper's name, and without a wrapper it is `None`.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorActionWrapper, VectorRewardWrapper, VectorWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
    unwrap_vec_normalize,
)

from sb3_recurrent.checks import warn_user
from sb3_recurrent.envs.nested import FlattenNestedObservation
from sb3_recurrent.vec_env.gymnasium_vector import GymnasiumVecEnv
from sb3_recurrent.vec_env.workers import WorkerVecEnv
from sb3_recurrent.vec_env.wrapping import _VecFlattenNested

Kept = dict[str, Any] | str | None

_ATTRIBUTES: tuple[str, ...] = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_ATTRIBUTES += ("observation_space", "action_space")
_GYMNASIUMS = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
_LEAVE_OBSERVATIONS = (
    *(gym.ActionWrapper, gym.RewardWrapper, VectorActionWrapper, VectorRewardWrapper, Monitor, FlattenNestedObservation),
    *(gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, gym.wrappers.RecordVideo),
    *(gym.wrappers.NormalizeReward, gym.wrappers.RecordEpisodeStatistics),
    *(gym.wrappers.vector.NormalizeReward, gym.wrappers.vector.RecordEpisodeStatistics, gym.wrappers.vector.DictInfoToList),
    *(VecMonitor, VecCheckNan, VecVideoRecorder, VecTransposeImage, _VecFlattenNested, VecNormalize),
)
_HANDED_OVER: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
"""The statistics that a wrapper was given, with their count at that time. While that stays, they are not its own."""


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

    def undo(self, key: str, values: np.ndarray, dtype: Any) -> np.ndarray:
        """Return one part of a batch of scaled observations in its own units and type. What was clipped stays so."""
        if key not in self.moments:
            return values
        mean, std = self.moments[key]
        raw = mean + std * values
        return (raw if np.issubdtype(dtype, np.floating) else raw.round()).astype(dtype)


def read_normalizer(statistics: Any) -> VecNormalize:
    """Return the `VecNormalize` in a `VecEnv`."""
    found = unwrap_vec_normalize(statistics) if isinstance(statistics, VecEnv) else None
    if not isinstance(found, VecNormalize):
        raise TypeError(f"`vec_normalize` must be a `VecNormalize` or the file that its `save` wrote; got {statistics!r}.")
    return found


def kept_statistics(model: Any) -> Kept:
    """Return a copy of what the model's environment normalises with; or else of what it was last trained under."""
    if not isinstance(model, BaseAlgorithm):
        return None
    # `_last_original_obs` is the only sign of `VecNormalize` in files without a copy.
    sign = None if model._last_original_obs is None else "VecNormalize"
    kept = vars(model).get("_normalization", sign)
    if model.env is None:
        return kept
    if isinstance(kept, dict) and any(_is_borrowed(own) for _, own in _live_statistics(model.env)):
        return kept  # Another model may have lent them since.
    return _copy_from(model.env) or kept


def scales_observations(kept: Kept) -> bool:
    """Return whether observations were normalised. A wrapper that is known only by its name is taken to have done so."""
    return kept["norm_obs"] if isinstance(kept, dict) else kept is not None


def as_vec_normalize(kept: dict[str, Any]) -> VecNormalize:
    """Return the copy as `VecNormalize.load` would, before it is given its environment."""
    state = {name: kept[name] for name in _ATTRIBUTES}
    state |= {"training": True, "ret_rms": _running(kept["ret_rms"]), "old_reward": np.array([])}
    if statistics := {key: _running(moments) for key, moments in kept["obs_rms"].items()}:
        state["obs_rms"] = statistics.get("", statistics)
    normalizer = VecNormalize.__new__(VecNormalize)
    normalizer.__setstate__(state)
    return normalizer


def check_copy(kept: Kept) -> None:
    """Raise an error if the copy that a file holds is not whole."""
    try:
        if isinstance(kept, dict):
            as_vec_normalize(kept)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"The saved `_normalization` is damaged ({error!r}). Use another copy of the file.") from error


def frozen_normalizer(kept: Kept) -> VecNormalize | None:
    """Return a `VecNormalize` that applies the copy and never changes it, or `None` if observations were not normalised."""
    if not scales_observations(kept):
        return None
    if not isinstance(kept, dict):
        raise ValueError(f"{without_statistics(kept)} Load it with an environment that is wrapped as in training.")
    normalizer = as_vec_normalize(kept)
    normalizer.training = False
    return normalizer


def hand_over_statistics(kept: Kept, env: VecEnv) -> None:
    """Give the copy to the environment's normalising wrappers, unless they have statistics of their own."""
    if not isinstance(kept, dict):
        return
    pairs = [(own, kept["obs_rms"].get(key)) for key, own in _live_statistics(env)]
    pairs += [(normalizer.ret_rms, kept["ret_rms"]) for normalizer in _vec_normalizers(env)]
    for own, moments in pairs:
        if moments is None or np.shape(own.mean) != np.shape(moments["mean"]):
            continue
        was_only_reset = 1 <= own.count < env.num_envs + 1
        if _is_new(own) or was_only_reset or _is_borrowed(own):
            vars(own).update(vars(_running(moments)))
            _HANDED_OVER[own] = own.count


def normalized_as_in_training(model: Any, env: VecEnv, *, training: bool = False) -> VecEnv:
    """Return `env` with the statistics that the model was trained under, in a new `VecNormalize` if it has no such wrapper.

    Args:
        training: Whether a new wrapper goes on updating the statistics, and scales the rewards as it did.
    """
    kept = kept_statistics(model)
    hand_over_statistics(kept, env)
    if not scales_observations(kept) or _vec_normalizers(env) or _gymnasium_normalizers(env) or _normalizes_in_workers(env):
        return env
    if not isinstance(kept, dict):
        raise ValueError(
            f"{without_statistics(kept)} This environment has no such wrapper. Wrap it as in training, for example with "
            "`VecNormalize.load(path, env)`; or in `VecNormalize(env, norm_obs=False)` if observations need no scaling."
        )
    follower = kept.get("followed_by", "")
    if follower in _changing_wrappers(env, env.unwrapped):  # A new wrapper would come after it, and not before.
        raise ValueError(_wrap_in_order(f"`{follower}`"))
    normalizer = as_vec_normalize(kept)
    if isinstance(env.observation_space, gym.spaces.Dict):  # The other parts are the environment's: images may be transposed.
        scaled = {key: kept["observation_space"][key] for key in kept["obs_rms"]}
        normalizer.observation_space = gym.spaces.Dict(list((dict(env.observation_space) | scaled).items()))
    try:
        normalizer.set_venv(env)
    except (AssertionError, ValueError) as error:
        raise ValueError(_wrap_in_order("a wrapper such as `VecFrameStack`")) from error
    normalizer.training, normalizer.norm_reward = training, training and normalizer.norm_reward
    return normalizer


def statistics_to_keep(env: VecEnv) -> Kept:
    """Return what a model should remember when it starts to train in `env`. Unlike a save, this may question the workers."""
    is_out_of_reach = _normalizes_in_workers(env) and not _gymnasium_normalizers(env)
    kept = "NormalizeObservation" if is_out_of_reach else _copy_from(env)
    if isinstance(kept, str):
        warn_user(
            f"The statistics of `{kept}` cannot be saved with the model: it is in another process, under a wrapper that "
            "may change observations, or has its own formula. `Agent` and export will refuse the model. Normalise last, with "
            "SB3's `VecNormalize`."
        )
    return kept


def without_statistics(wrapper: Any) -> str:
    """Return the start of an error for a model that knows only the name of its wrapper."""
    return f"The model was trained under `{wrapper}`, and has no copy of the statistics."


def _wrap_in_order(follower: str) -> str:
    return (
        f"The model was trained with {follower} around its normalising wrapper. Wrap this environment in the same order. "
        "A new `VecNormalize` gets the model's statistics."
    )


def _copy_from(env: VecEnv) -> Kept:
    """Return a copy of the statistics, if the environment has any that have seen data or are meant to stay as they are."""
    normalizers = _vec_normalizers(env)
    scaling = [normalizer for normalizer in normalizers if normalizer.norm_obs]
    if wrappers := _gymnasium_normalizers(env):
        return "NormalizeObservation" if scaling else _copy_of_gymnasiums(wrappers, env)
    if not normalizers:
        return None
    normalizer = (scaling or normalizers)[0]
    kind, statistics = type(normalizer), observation_statistics(normalizer)
    has_own_formula = any(
        getattr(kind, name) is not getattr(VecNormalize, name) for name in ("normalize_obs", "_normalize_obs")
    )
    if len(scaling) > 1 or has_own_formula:
        return kind.__name__
    if normalizer.training and scaling and all(map(_is_new, statistics.values())):
        return None
    return {name: vars(normalizer).get(name) for name in _ATTRIBUTES} | {
        "obs_rms": {key: _moments(part) for key, part in statistics.items()},
        "ret_rms": _moments(normalizer.ret_rms),
        "followed_by": next(_changing_wrappers(env, normalizer), None),
    }


def _copy_of_gymnasiums(wrappers: list[Any], env: VecEnv) -> Kept:
    """Return the statistics of all the environments together, as a `VecNormalize` that does the same would have them."""
    for layers in _gymnasium_layers(env):
        outermost = next(filter(_may_change_observations, layers), None)
        if type(outermost) not in _GYMNASIUMS:  # The statistics alone might not give what the policy saw.
            return "NormalizeObservation"
    if all(_is_new(wrapper.obs_rms) for wrapper in wrappers):
        return None
    pooled = _running(_moments(wrappers[0].obs_rms))
    for wrapper in wrappers[1:]:
        pooled.combine(wrapper.obs_rms)
    options = {"norm_obs": True, "norm_reward": False, "clip_obs": np.inf, "clip_reward": np.inf, "gamma": 0.99}
    return options | {
        "epsilon": wrappers[0].epsilon,
        "norm_obs_keys": None,
        "observation_space": gym.spaces.Box(-np.inf, np.inf, pooled.mean.shape, np.float32),
        "action_space": env.action_space,
        "obs_rms": {"": _moments(pooled)},
        "ret_rms": _moments(RunningMeanStd()),
        "followed_by": next(_changing_wrappers(env, env.unwrapped), None),
    }


def _changing_wrappers(env: VecEnv, inner: VecEnv) -> Iterator[str]:
    """Yield the names of the `VecEnv` wrappers around `inner` that may change its observations."""
    while isinstance(env, VecEnvWrapper) and env is not inner:
        if not isinstance(env, _LEAVE_OBSERVATIONS):
            yield type(env).__name__
        env = env.venv


def _may_change_observations(wrapper: Any) -> bool:
    base = gym.Wrapper if isinstance(wrapper, gym.Wrapper) else VectorWrapper
    only_forwards = type(wrapper).step is base.step and type(wrapper).reset is base.reset
    return not (only_forwards or isinstance(wrapper, _LEAVE_OBSERVATIONS))


def _moments(statistics: Any) -> dict[str, Any]:
    return {"mean": np.array(statistics.mean), "var": np.array(statistics.var), "count": float(statistics.count)}


def _running(moments: dict[str, Any]) -> RunningMeanStd:
    statistics = RunningMeanStd()
    statistics.mean, statistics.var, statistics.count = np.array(moments["mean"]), np.array(moments["var"]), moments["count"]
    return statistics


def _is_new(statistics: Any) -> bool:
    return bool(statistics.count < 1 and not np.any(statistics.mean) and np.all(statistics.var == 1))


def _is_borrowed(statistics: Any) -> bool:
    return _HANDED_OVER.get(statistics) == statistics.count


def _live_statistics(env: VecEnv) -> list[tuple[str, Any]]:
    """Return the statistics of observations in all the environment's wrappers, each with its key."""
    gymnasiums = [("", wrapper.obs_rms) for wrapper in _gymnasium_normalizers(env)]
    return gymnasiums + [pair for normalizer in _vec_normalizers(env) for pair in observation_statistics(normalizer).items()]


def _vec_normalizers(env: VecEnv) -> list[VecNormalize]:
    normalizer = unwrap_vec_normalize(env)
    return [] if normalizer is None else [normalizer, *_vec_normalizers(normalizer.venv)]


def _gymnasium_normalizers(env: VecEnv) -> list[Any]:
    """Return Gymnasium's normalising wrappers, as far as they are in this process."""
    found = {id(layer): layer for layers in _gymnasium_layers(env) for layer in layers if isinstance(layer, _GYMNASIUMS)}
    return list(found.values())


def _gymnasium_layers(env: VecEnv) -> list[list[Any]]:
    """Return the Gymnasium wrappers that each environment's observations pass through, the outermost first."""
    inner: Any = env.unwrapped
    shared: list[Any] = []
    if isinstance(inner, GymnasiumVecEnv):
        shared, inner = list(_wrappers(inner.env)), inner.env.unwrapped
    if not isinstance(inner, DummyVecEnv | SyncVectorEnv):
        return [shared]
    return [[*shared, *_wrappers(single)] for single in inner.envs]


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env


def _normalizes_in_workers(env: VecEnv) -> bool:
    inner = env.unwrapped
    runner = inner.env.unwrapped if isinstance(inner, GymnasiumVecEnv) else inner
    return isinstance(runner, SubprocVecEnv | WorkerVecEnv | AsyncVectorEnv) and inner.has_attr("obs_rms")
