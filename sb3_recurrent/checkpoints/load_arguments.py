"""What `load` makes of its caller's changes and a file's attributes, before any model is built."""

import inspect
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_recurrent.checkpoints.attributes import Withheld, how_to_supply
from sb3_recurrent.checks import count, known_names, verbosity
from sb3_recurrent.contrib.zips import refuse_other_start
from sb3_recurrent.envs.nested import Flattening, with_max_entities
from sb3_recurrent.pickles.limits import WAY_OUT
from sb3_recurrent.spaces.observations import flat_space
from sb3_recurrent.vec_env.wrapping import copies_of, is_maker, one_of, refuse_other_count, require_spaces, wrap_env

_ESSENTIALS = {"policy_class": object, "observation_space": spaces.Space, "action_space": spaces.Space, "n_envs": object}
# The parts that SB3 makes. An `env` given as text, for one, would import a module of the file's choosing.
_SB3S_PARTS = ("env", "policy", "rollout_buffer", "_vec_normalize_env", "_logger", "_custom_logger")


def screen_attributes(
    algorithm: type[BaseAlgorithm], data: dict[str, Any], given: dict[str, Any], own_parts: tuple[str, ...] = ()
) -> dict[str, Withheld]:
    """Keep a file that may run no code from replacing the model's methods and parts, or choosing where it writes.

    Return what was taken out of `data` and should be saved again.
    """
    parts = _SB3S_PARTS + own_parts
    unread = {name: data.pop(name) for name in parts if isinstance(data.get(name), Withheld)}
    for name in data.keys() - given.keys():
        on_class = inspect.getattr_static(algorithm, name, None)
        is_method = hasattr(on_class, "__get__") and not isinstance(on_class, cached_property)  # That one only holds a value.
        if name in parts or name.startswith("__") or is_method:
            raise ValueError(f"The file would replace the model's own `{name}`. {WAY_OUT}, or {how_to_supply([name])}")
    aside = {"env": unread["env"]} if "env" in unread else {}  # The others are made anew in any case.
    folder = data.get("tensorboard_log")
    if "tensorboard_log" not in given and folder is not None and not _holds_runs(folder):
        data["tensorboard_log"] = None
        advice = f"The saved `tensorboard_log`, {folder}, holds no runs here, so nothing is written to it."
        aside["tensorboard_log"] = Withheld(str(folder), f"{advice} To log, pass `tensorboard_log` to `load`.")
    return aside


def _holds_runs(folder: Any) -> bool:
    """Return whether TensorBoard's runs already lie in a folder of this machine: then the user chose it, and not the file."""
    is_local = isinstance(folder, str | os.PathLike) and not str(folder).replace("\\", "/").startswith("//")
    return is_local and os.path.isdir(folder) and any(Path(folder).glob("*/events.out.tfevents.*"))


def merged_attributes(
    algorithm: type[BaseAlgorithm], saved: dict[str, Any], given: dict[str, Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Return the attributes of the model to be. As in SB3, `custom_objects` may hold names that mean nothing to it."""
    known = argument_names(algorithm) | saved.keys() | _ESSENTIALS.keys()
    options = inspect.signature(algorithm.load).parameters.keys() - {"kwargs"}  # To suggest for a misspelt one.
    known_names("argument of `load`", keywords, known | options)
    if (keywords.get("policy_kwargs", saved.get("policy_kwargs")) or {}) != (saved.get("policy_kwargs") or {}):
        raise ValueError(
            f"`policy_kwargs={keywords['policy_kwargs']}` differs from the saved {saved.get('policy_kwargs')}. Leave it "
            "out; or, if the weights still fit, pass it as `custom_objects=dict(policy_kwargs=...)`."
        )
    data = saved | {name: given[name] for name in (known & given.keys()) - saved.keys()}
    if "stats_window_size" in data:
        data["_stats_window_size"] = data.pop("stats_window_size")
    data.pop("device", None)
    for name, kind in _ESSENTIALS.items():
        if name not in data or not isinstance(data[name], kind):
            raise ValueError(f"The file has no usable `{name}`. Use another copy of it, or {how_to_supply([name])}")
    if "max_entities" in given:
        data["observation_space"] = with_max_entities(data["observation_space"], Flattening.of(data).max_entities)
    timesteps = count("num_timesteps", data.get("num_timesteps", 0), low=0)
    return data | {
        "verbose": verbosity(data.get("verbose", 0)),
        "n_envs": count("n_envs", data["n_envs"]),
        "num_timesteps": timesteps,
        "age": count("age", data.get("age", timesteps), low=0),
    }


def take_env(
    data: dict[str, Any], env: Any, force_reset: bool, has_given_count: bool, env_kwargs: dict[str, Any], n_workers: int | None
) -> Any:
    """Return the given environment, checked, and bring the attributes into line with it; or else return any saved one."""
    saved_env = data.pop("env", None)
    is_copied = is_maker(env) or (isinstance(env, str) and (has_given_count or n_workers is not None))
    if (env_kwargs or n_workers) and not (isinstance(env, str) or is_maker(env)):
        raise ValueError(f"`{'env_kwargs' if env_kwargs else 'n_workers'}` needs an id or a function as `env`.")
    if env is None:
        return saved_env
    flattening = Flattening.of(data)
    if is_copied:
        env = copies_of(env, data["n_envs"], flattening, env_kwargs, n_workers=n_workers)
    elif env_kwargs:
        env = one_of(env, env_kwargs, flattening)
    env = wrap_env(env, flattening, data["verbose"])
    refuse_other_start(env, data)
    require_spaces(env, flat_space(data["observation_space"]), data["action_space"])
    if force_reset:
        data["_last_obs"] = None
    else:
        refuse_other_count(env.num_envs, data["n_envs"])
    data["n_envs"] = env.num_envs
    return env


def argument_names(algorithm: type[BaseAlgorithm]) -> set[str]:
    """Return the names that `load` can change: those that our constructors and a user's take, but not SB3's."""
    parents = [parent for parent in algorithm.__mro__ if issubclass(parent, BaseAlgorithm)]
    subclasses = [vars(parent) for parent in parents if not parent.__module__.startswith("stable_baselines3.")]
    constructors = [members["__init__"] for members in subclasses if "__init__" in members]
    parameters = [parameter for init in constructors for parameter in inspect.signature(init).parameters.values()]
    named = {it.name for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)}
    return named - {"self", "policy", "env", "device", "_init_setup_model"} | {"stats_window_size"}
