"""The settings of `RecurrentPPO.auto`. They are ordinary arguments, and depend only on the spaces."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_recurrent.algorithms.arguments import auto_n_steps, checked
from sb3_recurrent.algorithms.building import POLICY_NAMES
from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import count, dictionary, flag
from sb3_recurrent.devices import announce_device, faster_device
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.envs.nested import leaves
from sb3_recurrent.optimizers.soap import Soap
from sb3_recurrent.policies.extractors import DenseExtractor, WindowExtractor
from sb3_recurrent.policies.options import MemoryOptions, is_memoryless
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter, is_large_image
from sb3_recurrent.vec_env.wrapping import copies_of, is_maker, make_env, one_of

N_ENVS = 16
_BATCH_SIZE = 512
_WIDTH, _WINDOW = 64, 128
_LEAST_ENV_BYTES, _LEAST_STEP_BYTES = 4096, 32
_STOCK_EXTRACTORS = (FlattenExtractor, CombinedExtractor, NatureCNN, DenseExtractor, WindowExtractor)


def auto_setup(env: Any, n_envs: int | None, env_kwargs: dict[str, Any] | None, given: dict[str, Any]) -> dict[str, Any]:
    """Return all of the constructor's arguments: the settings, the environments, and unless it is `given` the device."""
    env = auto_env(env, n_envs, env_kwargs, given)
    arguments = auto_arguments(env, given)
    if arguments.get("device", "auto") == "auto":
        arguments["device"] = faster_device(env.observation_space, arguments["policy_kwargs"], arguments["policy"])
        if arguments.get("verbose") != 0 and connection.rank == 0:
            announce_device(arguments["device"])
    return arguments | {"env": env}


def auto_env(
    env: Any, n_envs: int | None, env_kwargs: dict[str, Any] | None = None, given: dict[str, Any] | None = None
) -> gym.Env | VecEnv:
    """Return `n_envs` copies of an environment that is given by its id or by a function. Any other is taken as it is.

    `given` holds the user's other arguments, which decide how many copies fit in memory.
    """
    env_kwargs = dictionary("env_kwargs", env_kwargs)
    if (isinstance(env, str) and env in POLICY_NAMES) or (isinstance(env, type) and issubclass(env, BasePolicy)):
        raise TypeError("`auto` chooses the policy itself. Give the environment first: `RecurrentPPO.auto(env)`.")
    if isinstance(env, list | tuple):
        raise TypeError("`env` must not be a list. Give one function that makes an environment, with `n_envs`, or a `VecEnv`.")
    if isinstance(env, str) or is_maker(env):
        n_envs = N_ENVS if n_envs is None else count("n_envs", n_envs)
        first = one_of(env, env_kwargs)
        _require_room(first, n_envs, given or {})
        return copies_of(env, n_envs, env_kwargs, first)
    env = make_env(env)
    if env_kwargs:
        raise ValueError("`env_kwargs` needs an id or a function as `env`. This environment has been made already.")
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
    if arguments["policy"] == _policy_name(env.observation_space):  # Another policy may have other memories.
        MemoryOptions.from_policy_kwargs(arguments["policy_kwargs"], "lstm").require_room_for_states(n_envs, host)


def auto_arguments(env: gym.Env | VecEnv, given: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments for `env`'s spaces: those `given`, and ours for the rest."""
    given = dict(given)
    policy_kwargs = dictionary("policy_kwargs", given.pop("policy_kwargs", None))
    is_continuous = [isinstance(part, spaces.Box) for part in leaves(env.action_space).values()]
    use_sde, policy = flag("use_sde", given.get("use_sde", False)), given.get("policy")
    policy_class = POLICY_NAMES.get(policy) if isinstance(policy, str) else policy
    if "normalize_observations" not in policy_kwargs:
        policy_kwargs["normalize_observations"] = _what_to_standardize(policy_kwargs)
    has_fixed_memory = getattr(policy_class, "_default_memory", "lstm") != "lstm"
    n_steps = checked("n_steps", given.get("n_steps", "auto"))
    arguments = {
        "policy": _policy_name(env.observation_space),
        "n_steps": "auto",
        # A gradient reaches no further back than a minibatch is long, so that must grow with a user's `n_steps`.
        "batch_size": max(_BATCH_SIZE, 1 if n_steps == "auto" else n_steps),
        "n_epochs": 3,
        # With continuous actions the higher rate can lose a solved task. The rate does not fall to 0, or a `learn` of one
        # rollout would train nothing.
        "learning_rate": LinearSchedule(4e-3 if any(is_continuous) else 6e-3, 2e-4, 1.0),
        "ent_coef": 0.0 if all(is_continuous) else LinearSchedule(0.02, 0.0, 1.0),
        "target_kl": 0.2,  # Ten times a usual update's: it stops only one that runs away.
        "gae_lambda": "auto",
        "normalize_advantage": "rollout",
        "normalize_value": "balanced",
        "bootstrap_time_limits": "auto",
        "policy_kwargs": _policy_kwargs(is_continuous, _n_inputs(env), use_sde, has_fixed_memory, policy_kwargs),
    }
    return arguments | given


def _policy_name(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return "MultiInputLstmPolicy"
    return "CnnLstmPolicy" if is_large_image(space) else "MlpLstmPolicy"


def _n_inputs(env: gym.Env | VecEnv) -> int:
    """Return how many numbers an observation and an action have, with each category as a one-hot code."""
    observations, actions = ObservationAdapter(env.observation_space), ActionAdapter(env.action_space)
    return spaces.flatdim(observations.network_space()) + actions.code_size


def _what_to_standardize(policy_kwargs: dict[str, Any]) -> bool | str:
    """Return `normalize_observations`. A user's own extractor may look up whole numbers, so it gets those as they are."""
    return True if policy_kwargs.get("features_extractor_class", FlattenExtractor) in _STOCK_EXTRACTORS else "floats"


def _policy_kwargs(
    is_continuous: list[bool], n_inputs: int, use_sde: bool, has_fixed_memory: bool, given: dict[str, Any]
) -> dict[str, Any]:
    # The last action and the time are small memories too, so an agent without a memory gets them only if the user asks.
    remembers = not is_memoryless(given.get("memory"))
    ours: dict[str, Any] = {
        "scale_actions": True,
        "previous_action": remembers or given.get("action_momentum") is not None,
        "clock": remembers,
        "memory": ["gru", "transformer", "sums"],
        "net_arch": [2 * _WIDTH],
        "activation_fn": nn.ReLU,
        "predict_reward": not all(is_continuous),
        "optimizer_class": Soap,
    }
    # Where the user has made a choice in other words, or one that ours cannot go with, ours is left out.
    can_carry_on = all(
        (ours | given)[name] == "log" or flag(name, (ours | given)[name]) for name in ("previous_action", "scale_actions")
    )
    if any(is_continuous) and can_carry_on and not use_sde:
        ours |= {"action_momentum": 0.9, "log_std_init": -0.5}
    if use_sde:
        ours["log_std_init"] = -2.0  # gSDE adds up the noise of every hidden unit.
    if any(is_continuous) and given.get("optimizer_class", Soap) is Soap:
        # The small costs of moving are learnt at once. They must not end exploration before it has found any reward.
        ours["optimizer_kwargs"] = {"warmup_steps": 300}
    shares_extractor = flag("share_features_extractor", given.get("share_features_extractor", True))
    has_own_inputs = given.get("critic_only_keys") or not shares_extractor
    if not (has_own_inputs or given.keys() & {"shared_lstm", "enable_critic_lstm"}):
        ours["critic_memory"] = "shared"
    if given.get("lstm_kwargs"):
        ours["memory"][0] = "lstm"
    if has_fixed_memory:
        del ours["memory"]
    kinds = given.get("memory", ours.get("memory", "lstm"))
    kinds = kinds if isinstance(kinds, list | tuple) else [kinds]
    # A transformer passes its input on to the heads too, so beside one an encoder helps only by narrowing a wide input.
    ours["encoder_size"] = None if "transformer" in kinds and n_inputs <= _WIDTH else _WIDTH
    ours["memory_kwargs"] = {"window": _WINDOW} if "transformer" in kinds else {}
    if "lstm_hidden_size" not in given and any(isinstance(kind, str) for kind in kinds):
        ours["memory_kwargs"]["hidden_size"] = _WIDTH
    merged = {name: value | dictionary(name, given.get(name)) for name, value in ours.items() if isinstance(value, dict)}
    return ours | given | merged
