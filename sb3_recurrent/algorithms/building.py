"""Building an actor-critic policy, and checking that training would honour what a script did to it."""

import inspect
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import choice, warn_user
from sb3_recurrent.hooks import has_forward_pre_hooks, has_own_hooks
from sb3_recurrent.memory import MEMORY_KINDS, Memory
from sb3_recurrent.memory.attention import WindowAttention
from sb3_recurrent.policies.options import MemoryOptions
from sb3_recurrent.policies.policy import (
    CnnLnLstmPolicy,
    MlpLnLstmPolicy,
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)
from sb3_recurrent.policies.sb3_base import POLICY_OPTIONS
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.stock import has_stock_methods

_READING_KINDS = (MEMORY_KINDS["ln_lstm"], MEMORY_KINDS["linear"], MEMORY_KINDS["sums"])
POLICY_NAMES: dict[str, type[BasePolicy]] = {
    "MlpLstmPolicy": RecurrentActorCriticPolicy,
    "CnnLstmPolicy": RecurrentActorCriticCnnPolicy,
    "MultiInputLstmPolicy": RecurrentMultiInputActorCriticPolicy,
    "MlpLnLstmPolicy": MlpLnLstmPolicy,
    "CnnLnLstmPolicy": CnnLnLstmPolicy,
    "MlpPolicy": RecurrentActorCriticPolicy,
    "CnnPolicy": RecurrentActorCriticCnnPolicy,
    "MultiInputPolicy": RecurrentMultiInputActorCriticPolicy,
}


def resolve_policy_class(policy: object, names: dict[str, type[BasePolicy]]) -> type[BasePolicy]:
    """Return the class for a name. A subclass of our policy passes unchanged."""
    if isinstance(policy, str):
        return names[choice("policy", policy, names)]
    if not (isinstance(policy, type) and issubclass(policy, RecurrentActorCriticPolicy)):
        raise TypeError(
            "`policy` must be a name such as 'MlpLstmPolicy', or a subclass of `sb3_recurrent.RecurrentActorCriticPolicy` or "
            f"of sb3-contrib's class of that name; got {policy!r}."
        )
    return policy


def build_policy(kind: Any, arguments: tuple[Any, ...], options: dict[str, Any], n_envs: int, device: torch.device) -> Any:
    """Return `kind(*arguments, **options)` on the device, unless the states of `n_envs` environments cannot fit there."""
    if kind in POLICY_NAMES.values():
        MemoryOptions.from_policy_kwargs(options, kind._default_memory).require_room_for_states(n_envs, device)
    return kind(*arguments, **options).to(device)


def require_room_for_actions(space: spaces.Space, n_steps: int, batch_size: int, is_input: bool, device: torch.device) -> None:
    """Each step of a minibatch has a row as long as the action has options, several times over. So may each stored state."""
    n_rows = 12 * batch_size + n_steps if is_input else 4 * batch_size
    fix = "Lower `n_steps` and `batch_size`, or split a choice among many into parts with `MultiDiscrete`."
    require_capacity(4 * n_rows * ActionAdapter(space).code_size, device, f"Training on the actions of {space}", fix)


def check_policy(policy: RecurrentActorCriticPolicy) -> None:
    """Raise an error, or warn, if training would not honour a change that was made to the policy."""
    if RecurrentActorCriticPolicy not in type(policy).__mro__:  # It runs none of our code.
        return
    for memory in policy.actor_memory, policy.critic_memory:
        if memory is not None:
            _check_hooks(memory)
    has_own_features = not has_stock_methods(policy, "extract_features")
    if policy.critic_only_keys and has_own_features:
        raise TypeError(
            f"{type(policy).__name__} overrides `extract_features`, which could leak `critic_only_keys`. "
            "Use a `features_extractor_class`."
        )
    gets_float32 = type(policy.features_extractor) in (FlattenExtractor, NatureCNN, CombinedExtractor) and not has_own_features
    dtype = next(policy.parameters()).dtype
    if gets_float32 and dtype != torch.float32:
        raise TypeError(f"The policy's weights are {dtype}, but observations reach it as float32. Call `policy.float()`.")


def _check_hooks(memory: nn.Module) -> None:
    """Raise an error for a hook on a layer whose weights the memory reads without calling it.

    A hook on a `Memory` itself only gets a warning: it has no `forward` to hook, and scripts hook every module to debug.
    """
    for module in memory.modules():
        if type(module) in _READING_KINDS:
            layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.LayerNorm)]
            is_skipped = any(map(has_own_hooks, layers))
        else:
            has_weights = bool(list(module.parameters(recurse=False)))
            is_skipped = isinstance(module, Memory | WindowAttention) and has_weights and has_forward_pre_hooks(module)
        if is_skipped:
            raise TypeError(
                f"A hook in the {type(module).__name__} would never run, since its weights are read without a call of "
                "`forward`. For `prune` or the old `weight_norm`, use `torch.nn.utils.parametrize` instead. To see or change "
                "what the memory gives, hook `mlp_extractor.policy_net`."
            )
        if isinstance(module, Memory | WindowAttention) and has_own_hooks(module):
            warn_user("A hook on the memory does not run, since a memory has no `forward`. Hook `mlp_extractor.policy_net`.")


def takes_any_keyword(policy_class: type) -> bool:
    """Return whether a keyword of ours can reach our constructor. A subclass may list only sb3-contrib's."""
    subclasses = itertools.takewhile(lambda kind: kind is not RecurrentActorCriticPolicy, policy_class.__mro__)
    return all(inspect.getfullargspec(vars(kind)["__init__"]).varkw for kind in subclasses if "__init__" in vars(kind))


def refuse_policy_options(names: Iterable[str], arguments: Collection[str], options: Collection[str] = POLICY_OPTIONS) -> None:
    """Raise an error for a name that is an option of the policy, and not one of the algorithm's `arguments`."""
    for name in names:
        if name in options and name not in arguments:
            raise TypeError(f"`{name}` is an option of the policy. Put it inside `policy_kwargs`.")
