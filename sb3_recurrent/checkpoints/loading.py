"""From a checkpoint to a model."""

import math
from collections import deque
from typing import Any

import torch
from stable_baselines3.common.save_util import recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info, set_random_seed

from sb3_recurrent.batches import RNNStates
from sb3_recurrent.checkpoints.archive import Checkpoint, read_checkpoint
from sb3_recurrent.checkpoints.attributes import SCHEDULES, Withheld
from sb3_recurrent.checkpoints.load_arguments import merged_attributes, refuse_misspelt_options, refuse_shadowing, set_aside
from sb3_recurrent.checkpoints.parameters import misfit_named
from sb3_recurrent.checks import count, flag, known_names, warn_user
from sb3_recurrent.contrib.zips import refuse_other_start
from sb3_recurrent.devices import faster_device
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.files import File
from sb3_recurrent.spaces.observations import flat_space
from sb3_recurrent.vec_env.normalization import hand_over_statistics
from sb3_recurrent.vec_env.wrapping import refuse_other_count, wrap_env

_BUFFER_SETTINGS = ("rollout_buffer_class", "rollout_buffer_kwargs")


def load_model(
    cls: Any,
    path: File,
    env: GymEnv | None,
    device: torch.device | str,
    custom_objects: dict[str, Any] | None,
    print_system_info: bool,
    force_reset: bool,
    allow_code: bool,
    kwargs: dict[str, Any],
) -> Any:
    """Build a model of the class `cls` from a file. The arguments are those of its `load`."""
    force_reset, allow_code = flag("force_reset", force_reset), flag("allow_code", allow_code)
    if not isinstance(custom_objects, dict | None):
        raise TypeError(f"`custom_objects` must be a dict of values by attribute, got {custom_objects!r}.")
    refuse_misspelt_options(cls, kwargs)
    if print_system_info:
        print("== CURRENT SYSTEM INFO ==")
        get_system_info()
    given = (custom_objects or {}) | {name: value for name, value in kwargs.items() if name != "policy_kwargs"}
    connection.wait_until_written(path)
    checkpoint = read_checkpoint(
        path, cls._algorithm_name(), given, allow_code=allow_code, print_system_info=print_system_info
    )
    aside = {}
    if not allow_code:
        aside = set_aside(checkpoint.data, given)
        refuse_shadowing(cls, checkpoint.data.keys() - given.keys())
    data = merged_attributes(cls, checkpoint.data, given, kwargs)
    memory, random_state = data.pop("_live_memory", None), data.pop("_random_state", None)
    requires_masks, saved_env = data.pop("_requires_masks", False), data.pop("env", None)
    if isinstance(saved_env, Withheld):
        aside["env"], saved_env = saved_env, None
    later = _take_withheld_settings(data)
    if env is not None:
        env = wrap_env(env, data["verbose"])
        refuse_other_start(env, data)
        check_for_correct_spaces(env, flat_space(data["observation_space"]), data["action_space"])
        if not force_reset:
            refuse_other_count(env.num_envs, data["n_envs"])
        data |= {"n_envs": env.num_envs, "_last_obs": None if force_reset else data.get("_last_obs")}

    if device == "auto":
        device = faster_device(data["observation_space"], data.get("policy_kwargs"), data["policy_class"])
    model = cls(policy=data.pop("policy_class"), env=saved_env if env is None else env, device=device, _init_setup_model=False)
    vars(model).update(data, _set_aside=aside)
    _set_up_loaded(model, keep_env_seed=not force_reset and "seed" not in given)
    _restore_episode_log(model)
    with misfit_named(path):
        _restore_tensors(model, checkpoint)
    model.policy.requires_masks = bool(requires_masks)
    _restore_position(model, memory)
    if random_state is not None and "seed" not in given:
        _restore_random_state(model, random_state)
    vars(model).update(later)
    if model.env is not None:
        hand_over_statistics(data.get("_normalization"), model.env)
    return model


def _take_withheld_settings(data: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the unread settings that building a model would use. It is built with their defaults."""
    names = [name for name in SCHEDULES if isinstance(data.get(name), Withheld)]
    if any(isinstance(data.get(name), Withheld) for name in _BUFFER_SETTINGS):
        names += [name for name in _BUFFER_SETTINGS if name in data]
    return {name: data.pop(name) for name in names}


def _set_up_loaded(model: Any, keep_env_seed: bool) -> None:
    """Build the policy and buffer. A run that goes on keeps its environment's seed, or it would replay old episodes."""
    if not keep_env_seed or model.seed is None:
        model._setup_model()
        return
    seed, model.seed = count("seed", model.seed, low=0), None
    set_random_seed(seed, using_cuda=model.device.type == "cuda")
    model._setup_model()
    model.seed = seed


def _restore_tensors(model: Any, checkpoint: Checkpoint) -> None:
    model.set_parameters(checkpoint.params, device=model.device)
    known_names("saved tensor", checkpoint.variables, model._get_torch_save_params()[1])
    for name, variable in checkpoint.variables.items():
        if variable is not None:
            recursive_setattr(model, f"{name}.data", variable.data.to(model.device))
    model._apply_action_std()
    if model.use_sde:
        model.policy.reset_noise()


def _restore_position(model: Any, memory: Any) -> None:
    """Keep the saved observations only with the memory that belongs to them. Otherwise `learn` starts new episodes."""
    obs, starts, initial = position = model._position
    model._start_new_episodes()
    if obs is None or connection.rank:  # The saved episodes are rank 0's.
        return
    has_memory = _shapes(memory) == [[part.shape for part in state] for state in initial]
    if has_memory and _shapes(starts) == (model.n_envs,) and _fits_environments(model, obs):
        pi, vf = (tuple(map(torch.Tensor.new_tensor, *pair)) for pair in zip(initial, memory, strict=True))
        model._move_to(position._replace(states=RNNStates(pi, vf)))
    elif model.env is not None:
        warn_user(
            "The file holds no memory for the episodes in progress (sb3-contrib's never do), so `learn` will reset the "
            "environment in spite of `force_reset=False`."
        )


def _fits_environments(model: Any, obs: Any) -> bool:
    adapter = model.policy.observation_adapter
    arrays = adapter.to_parts(obs)
    sizes = {key: model.n_envs * math.prod(part.shape) for key, part in adapter.parts.items()}
    return isinstance(arrays, dict) and sizes == {key: getattr(array, "size", None) for key, array in arrays.items()}


def _restore_episode_log(model: Any) -> None:
    for name in "ep_info_buffer", "ep_success_buffer":
        saved = getattr(model, name)
        setattr(model, name, deque(saved if isinstance(saved, deque) else (), maxlen=model._stats_window_size))


def _restore_random_state(model: Any, state: Any) -> None:
    try:
        model._rng.bit_generator.state = state
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise ValueError(f"The saved `_random_state` is damaged ({error!r}). Pass a `seed` to `load`.") from error


def _shapes(value: Any) -> Any:
    return [_shapes(item) for item in value] if isinstance(value, list) else getattr(value, "shape", None)
