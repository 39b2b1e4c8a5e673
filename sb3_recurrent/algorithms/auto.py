"""The settings of `RecurrentPPO.auto` and `RecurrentSAC`. They are ordinary arguments, and depend only on the spaces."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_recurrent.algorithms.arguments import auto_n_steps, checked
from sb3_recurrent.algorithms.building import POLICY_NAMES
from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import count, dictionary, flag
from sb3_recurrent.devices import announce_device, faster_device
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.envs.nested import Flattening, lists_in
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.optimizers.soap import Soap
from sb3_recurrent.policies.extractors import DenseExtractor, WindowExtractor
from sb3_recurrent.policies.grid_extractor import GridExtractor, grids_in
from sb3_recurrent.policies.options import MemoryOptions, is_memoryless
from sb3_recurrent.policies.sac_policy import RecurrentSACCnnPolicy, RecurrentSACMultiInputPolicy, RecurrentSACPolicy
from sb3_recurrent.policies.set_extractor import SetExtractor
from sb3_recurrent.schedules import DecaySchedule
from sb3_recurrent.spaces.actions import ActionAdapter, has_wide_range
from sb3_recurrent.spaces.grids import is_surely_grid
from sb3_recurrent.spaces.observations import ObservationAdapter, flat_space, holds_floats, is_large_image
from sb3_recurrent.vec_env.wrapping import copies_of, flat_env, is_maker, make_env, one_of

N_ENVS = 16
_BATCH_SIZE, _EARLY_STEPS = 512, 16_384
_MOST_INPUTS_WITH_CHANGE = 128
_MANY = range(5, 257)  # Of fewer actions the memory keeps track by itself, and more would take long.
_WIDTH, _WINDOW, _N_SAC_MAXIMA = 64, 128, 16
_LEAST_ENV_BYTES, _LEAST_STEP_BYTES = 4096, 32
_STOCK_EXTRACTORS = (
    FlattenExtractor,
    CombinedExtractor,
    NatureCNN,
    DenseExtractor,
    WindowExtractor,
    GridExtractor,
    SetExtractor,
)
_STOCK_POLICIES = (*POLICY_NAMES.values(), RecurrentSACPolicy, RecurrentSACCnnPolicy, RecurrentSACMultiInputPolicy)


def auto_setup(
    env: Any, n_envs: int | None, env_kwargs: dict[str, Any] | None, given: dict[str, Any], n_workers: int | None = None
) -> dict[str, Any]:
    """Return all of the constructor's arguments: the settings, the environments, and unless it is `given` the device."""
    env = auto_env(env, n_envs, env_kwargs, given, n_workers=n_workers)
    arguments = auto_arguments(flat_env(env, Flattening.of(given)), given)
    if arguments.get("device", "auto") == "auto":
        arguments["device"] = faster_device(env.observation_space, arguments["policy_kwargs"], arguments["policy"])
        if arguments.get("verbose") != 0 and connection.rank == 0:
            announce_device(arguments["device"])
    return arguments | {"env": env}


def auto_env(
    env: Any,
    n_envs: int | None,
    env_kwargs: dict[str, Any] | None = None,
    given: dict[str, Any] | None = None,
    default_n_envs: int = N_ENVS,
    n_workers: int | None = None,
) -> gym.Env | VecEnv:
    """Return `n_envs` copies of an environment that is given by its id or by a function. Any other is taken as it is.

    `given` holds the user's other arguments, which decide how observations are made flat and how many copies fit in memory.
    """
    env_kwargs = dictionary("env_kwargs", env_kwargs)
    n_workers = None if n_workers is None else count("n_workers", n_workers, low=0)
    if (isinstance(env, str) and env in POLICY_NAMES) or (isinstance(env, type) and issubclass(env, BasePolicy)):
        raise TypeError("`auto` chooses the policy itself. Give the environment first: `RecurrentPPO.auto(env)`.")
    if isinstance(env, list | tuple):
        raise TypeError("`env` must not be a list. Give one function that makes an environment, with `n_envs`, or a `VecEnv`.")
    if isinstance(env, str) or is_maker(env):
        n_envs = default_n_envs if n_envs is None else count("n_envs", n_envs)
        flattening = Flattening.of(given or {})
        first = one_of(env, env_kwargs, flattening)
        _require_room(first, n_envs, given or {})
        return copies_of(env, n_envs, flattening, env_kwargs, first, n_workers)
    env = make_env(env)
    for name, value in ("env_kwargs", env_kwargs), ("n_workers", n_workers):
        if value:
            raise ValueError(f"`{name}` needs an id or a function as `env`. This environment has been made already.")
    if n_envs is not None and count("n_envs", n_envs) != getattr(env, "num_envs", 1):
        raise ValueError(f"`n_envs={n_envs}` needs an id or a function as `env`, since an environment cannot be copied.")
    return env


def _require_room(env: gym.Env, n_envs: int, given: dict[str, Any]) -> None:
    """Raise an error if `n_envs` copies of `env` cannot fit. The model checks too, but only once they have all been made."""
    arguments, host = auto_arguments(env, given), torch.device("cpu")
    parts = leaves(env.observation_space).values()
    observation_bytes = sum(math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts)
    n_steps = auto_n_steps(n_envs) if arguments["n_steps"] == "auto" else count("n_steps", arguments["n_steps"])
    rollout_bytes = n_steps * (observation_bytes + _LEAST_STEP_BYTES)
    what = f"n_envs={n_envs:,} environments with their rollout"
    require_capacity(n_envs * (_LEAST_ENV_BYTES + rollout_bytes), host, what, "Lower `n_envs` or `n_steps`.")
    if arguments["policy"] == policy_name_for(env.observation_space):  # Another policy may have other memories.
        MemoryOptions.from_policy_kwargs(arguments["policy_kwargs"], "lstm").require_room_for_states(n_envs, host)


def auto_arguments(env: gym.Env | VecEnv, given: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments for `env`'s spaces: those `given`, and ours for the rest.

    Where the user has made a choice in other words, or one that ours cannot go with, ours is left out.
    """
    given = {"policy": policy_name_for(env.observation_space)} | given
    policy_kwargs = dictionary("policy_kwargs", given.pop("policy_kwargs", None))
    is_continuous = [isinstance(part, spaces.Box) for part in leaves(env.action_space).values()]
    use_sde, n_steps = flag("use_sde", given.get("use_sde", False)), checked("n_steps", given.get("n_steps", "auto"))
    has_plain_noise = any(is_continuous) and not use_sde
    is_logarithmic = policy_kwargs.get("scale_actions", "log") == "log" and has_wide_range(env.action_space)
    ours = {
        "n_steps": "auto",
        # A gradient reaches no further back than a minibatch is long, so that must grow with a user's `n_steps`.
        "batch_size": max(_BATCH_SIZE, 1 if n_steps == "auto" else n_steps),
        "n_epochs": 4 if any(is_continuous) else 3,
        "early_steps": 0 if given.keys() & {"batch_size", "n_epochs", "learning_rate"} else _EARLY_STEPS,
        "settle_after": _EARLY_STEPS if _has_sensors(env) else None,
        "learning_rate": DecaySchedule(_first_rate(env, any(is_continuous)), halved_at=150_000, floor=2e-4),
        "ent_coef": 0.0 if all(is_continuous) else DecaySchedule(0.02, halved_at=50_000, floor=0.01),
        "target_kl": 0.2,  # Ten times a usual update's: it stops only one that runs away.
        "average_weights": 8,
        "gamma": 0.995,
        "gae_lambda": "auto",
        "normalize_advantage": "rollout",
        "normalize_value": "balanced",
        "lasting_noise": 1 / 16 if has_plain_noise else 0.0,
        # On a logarithmic scale, only a small deviation reaches small actions.
        "min_action_std": DecaySchedule(0.55, 300_000) if has_plain_noise and not is_logarithmic else None,
    }
    policy = POLICY_NAMES.get(given["policy"]) if isinstance(given["policy"], str) else given["policy"]
    options = _head_options(any(is_continuous), use_sde) | _input_options(env, policy, policy_kwargs)
    options |= _memory_options(_is_wide(env), any(is_continuous), policy, policy_kwargs)
    options["memory_kwargs"] |= dictionary("memory_kwargs", policy_kwargs.pop("memory_kwargs", None))
    options |= policy_kwargs
    ours["bootstrap_time_limits"] = False if _plays_to_the_limit(env, options) else "auto"
    return ours | {"policy_kwargs": options} | given


def _first_rate(env: gym.Env | VecEnv, is_continuous: bool) -> float:
    """A few symbols give clean gradients, and what must be remembered of them is found sooner with large steps."""
    if is_continuous:
        return 2e-3
    return 3e-3 if _has_sensors(env) or _is_wide(env) else 6e-3


def sac_policy_options(env: VecEnv, policy: type, policy_kwargs: Any) -> dict[str, Any]:
    """Return the `policy_kwargs` of `RecurrentSAC`: those given, and ours for the rest."""
    given = dictionary("policy_kwargs", policy_kwargs)
    options = _input_options(env, policy, given) | {"scale_actions": "log"}
    cell = "lstm" if given.get("lstm_kwargs") else "gru"
    # On few episodes a cell alone misses the event that a later choice depends on, and a few maxima find it.
    # With many maxima, or any sums, it learns to steer a body more slowly.
    has_maxima = "memory" not in given and not isinstance(env.action_space, spaces.Box)
    options["memory"] = given.get("memory", [cell, "sums"] if has_maxima else cell)
    # Steps that are replayed many times are learnt by heart from whatever noise tells them apart.
    options["observation_change"] = options["observation_change"] and "smooth"
    del options["action_history"]
    memory_kwargs = _usual_size(options["memory"], given) | ({"n_sums": 0, "n_maxima": _N_SAC_MAXIMA} if has_maxima else {})
    memory_kwargs |= dictionary("memory_kwargs", given.get("memory_kwargs"))
    return options | given | {"memory_kwargs": memory_kwargs}


def clock_for(env: gym.Env | VecEnv) -> bool | str:
    """Return the option `clock`. With a whole one, a body learns a move for each moment, and no gait or balance that lasts."""
    is_continuous = all(isinstance(part, spaces.Box) for part in leaves(env.action_space).values())
    return "start" if is_continuous or _has_sensors(env) else True


def _has_sensors(env: gym.Env | VecEnv) -> bool:
    """Return whether an observation has floats whose range is wider than that of flags and one-hot codes."""
    return any(np.abs([part.low, part.high]).max(initial=0) > 1 for part in _float_boxes(env))


def _float_boxes(env: gym.Env | VecEnv) -> list[spaces.Box]:
    return [part for part in leaves(env.observation_space).values() if isinstance(part, spaces.Box) and holds_floats(part)]


def _plays_to_the_limit(env: gym.Env | VecEnv, options: dict[str, Any]) -> bool:
    """Return whether a time limit should count as a true end: in a game of symbols, for an agent that knows the time.

    Paid for what would have followed, it would learn to save its rewards for the last steps, where they seem to last.
    """
    has_images = any(map(is_large_image, leaves(env.observation_space).values()))
    return options["clock"] is True and options.get("reset_memory", True) and not (has_images or _float_boxes(env))


def policy_name_for(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return "MultiInputLstmPolicy"
    return "CnnLstmPolicy" if is_large_image(space) else "MlpLstmPolicy"


def _n_inputs(env: gym.Env | VecEnv) -> int:
    """Return how many numbers an observation and an action have, with each category as a one-hot code."""
    observations, actions = ObservationAdapter(env.observation_space), ActionAdapter(env.action_space)
    return spaces.flatdim(observations.network_space()) + actions.code_size


def _is_wide(env: gym.Env | VecEnv) -> bool:
    """Return whether the memory's input would be wider than the memory. The features of a grid or a list are."""
    return _n_inputs(env) > _WIDTH or bool(_extractor_options(env.observation_space))


def _extractor_options(space: spaces.Space) -> dict[str, Any]:
    """Return the extractor for lists, or else for the grids that gain from it; and nothing for other observations."""
    space = flat_space(space)
    if lists_in(space):
        return {"features_extractor_class": SetExtractor}
    keys = [key for key, part in leaves(space).items() if is_surely_grid(part) and not is_large_image(part)]
    if not keys:
        return {}
    only_some = {"features_extractor_kwargs": {"keys": keys}} if keys != list(grids_in(space)) else {}
    return {"features_extractor_class": GridExtractor} | only_some


def _head_options(is_continuous: bool, use_sde: bool) -> dict[str, Any]:
    options = {"net_arch": [2 * _WIDTH], "activation_fn": nn.ReLU, "predict_reward": True, "optimizer_class": Soap}
    if is_continuous:
        options |= {"scale_actions": "log", "log_std_init": -2.0 if use_sde else -0.5}  # gSDE adds up many units' noise.
    return options


def _input_options(env: gym.Env | VecEnv, policy: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return what the memory reads. These inputs are small memories too, so an agent without a memory gets none."""
    remembers, is_stock_policy = not is_memoryless(given.get("memory")), policy in _STOCK_POLICIES
    leaves_extractor_to_us = is_stock_policy and not given.keys() & {"features_extractor_class", "features_extractor_kwargs"}
    extractor = _extractor_options(env.observation_space) if leaves_extractor_to_us else {}
    # A policy class of the user's may bring an extractor of its own.
    has_stock_extractor = is_stock_policy and given.get("features_extractor_class", FlattenExtractor) in _STOCK_EXTRACTORS
    actions, has_lists = ActionAdapter(env.action_space), bool(lists_in(env.observation_space))
    is_narrow = (
        "features_extractor_class" not in given | extractor and not has_lists and _n_inputs(env) <= _MOST_INPUTS_WITH_CHANGE
    )
    has_many_actions = (
        isinstance(actions.space, spaces.Discrete | spaces.MultiDiscrete) and math.prod(actions.choices) in _MANY
    )
    can_have_history = is_stock_policy and given.get("previous_action", True) and not given.get("action_momentum")
    return extractor | {
        # A user's own extractor may look up whole numbers, so it gets those as they are.
        "normalize_observations": True if has_stock_extractor else "floats",
        "observation_change": remembers and bool(_float_boxes(env)) and is_narrow,
        "previous_action": remembers or given.get("action_momentum") is not None,
        "clock": remembers and clock_for(env),
        "action_history": bool(remembers and has_many_actions and can_have_history),
        "rewind_memory": remembers,
    }


def _memory_options(is_wide: bool, is_continuous: bool, policy: Any, given: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if getattr(policy, "_default_memory", "lstm") == "lstm":  # Other policies' names say which memory they have.
        options["memory"] = ["lstm" if given.get("lstm_kwargs") else "gru", "transformer", "sums"]
    shares_extractor = flag("share_features_extractor", given.get("share_features_extractor", True))
    if shares_extractor and not given.get("critic_only_keys") and not given.keys() & {"shared_lstm", "enable_critic_lstm"}:
        options["critic_memory"] = "shared"
    kinds = given.get("memory", options.get("memory", "lstm"))
    kinds = kinds if isinstance(kinds, list | tuple) else [kinds]
    # A transformer passes its input on to the heads too, so beside one an encoder helps only by narrowing a wide input.
    options["encoder_size"] = None if "transformer" in kinds and not is_wide else _WIDTH
    options["memory_kwargs"] = {"window": _WINDOW} if "transformer" in kinds else {}
    options["memory_kwargs"] |= _usual_size(kinds, given)
    has_maxima = dictionary("memory_kwargs", given.get("memory_kwargs")).get("n_maxima") != 0
    if is_continuous and "sums" in kinds and "memory" not in given and has_maxima:
        # A sum that feeds a force is an integrator. It can make a drift grow too slowly for training to see.
        options["memory_kwargs"]["n_sums"] = 0
    return options


def _usual_size(memory: Any, given: dict[str, Any]) -> dict[str, int]:
    """Return the `memory_kwargs` for our size, unless the user gives one, or gives every memory as a class with its own."""
    has_name = any(isinstance(kind, str) for kind in (memory if isinstance(memory, list | tuple) else [memory]))
    return {"hidden_size": _WIDTH} if has_name and "lstm_hidden_size" not in given else {}
