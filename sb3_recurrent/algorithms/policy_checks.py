"""Which policy class an algorithm's `policy` argument means, and whether training would honour it."""

import inspect
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import choice, warn_user
from sb3_recurrent.hooks import has_own_hooks
from sb3_recurrent.policies.adapter import refuse_own_methods
from sb3_recurrent.policies.called_memory import check_memory_hooks
from sb3_recurrent.policies.contrib import own_methods
from sb3_recurrent.policies.foreign import adopt, is_foreign
from sb3_recurrent.policies.options import MemoryOptions
from sb3_recurrent.policies.policy import (
    POLICY_OPTIONS,
    CnnLnLstmPolicy,
    MlpLnLstmPolicy,
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
    overrides,
)
from sb3_recurrent.spaces.actions import ActionAdapter

_CONTRIB_MODULE = "sb3_contrib.common.recurrent.policies"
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


def resolve_policy_class(policy: Any, names: dict[str, type[BasePolicy]]) -> Any:
    """Return our class for a name or for one of sb3-contrib's stock policies. Subclasses of either pass unchanged."""
    if isinstance(policy, str):
        return names[choice("policy", policy, names)]
    if getattr(policy, "__module__", None) == _CONTRIB_MODULE:
        return {ours.__name__: ours for ours in POLICY_NAMES.values()}[policy.__name__]
    if not (is_foreign(policy) or (isinstance(policy, type) and issubclass(policy, RecurrentActorCriticPolicy))):
        raise TypeError(
            "`policy` must be a name such as 'MlpLstmPolicy', or a subclass of `sb3_recurrent.RecurrentActorCriticPolicy` or "
            f"of sb3-contrib's class of that name; got {policy!r}."
        )
    return getattr(policy, "_own_class", policy)


def build_policy(model: Any) -> Any:
    """Return the model's policy, on its device."""
    kind, options = model.policy_class, {"use_sde": model.use_sde} | model._policy_options()
    if is_foreign(kind) and options.pop("normalize_value", False):
        raise TypeError(f"`normalize_value` does not work with {kind.__name__}, which derives from sb3-contrib's policy.")
    if kind in POLICY_NAMES.values():
        MemoryOptions.from_policy_kwargs(options, kind._default_memory).require_room_for_states(model.n_envs, model.device)
    _require_room_for_actions(model, options)
    policy = kind(model.observation_space, model.action_space, model.lr_schedule, **options).to(model.device)
    adopt(policy, options)
    return policy


def _require_room_for_actions(model: Any, options: dict[str, Any]) -> None:
    """Each step of a minibatch has a row as long as the action has options, several times over. So may each stored state."""
    n_steps, is_input = model.n_steps * model.n_envs, bool(options.get("previous_action"))
    batch_size = min(getattr(model, "batch_size", None) or n_steps, n_steps)
    n_rows = 12 * batch_size + n_steps if is_input else 4 * batch_size
    what = f"Training on the actions of {model.action_space}"
    fix = "Lower `n_steps` and `batch_size`, or split a choice among many into parts with `MultiDiscrete`."
    require_capacity(4 * n_rows * ActionAdapter(model.action_space).code_size, model.device, what, fix)


def check_policy(model: Any) -> None:
    """Raise an error, or warn, if the model would not honour a change that was made to its policy."""
    policy = model.policy
    if own_methods(policy):
        for name in "normalize_value", "refresh_states":
            if getattr(model, name):
                refuse_own_methods(policy, f"`{name}`")
        for name in "previous_action", "predict_reward":
            if model.policy_kwargs.get(name):
                refuse_own_methods(policy, f"`{name}`")
        if model._algorithm_name() == "RecurrentTRPO":
            refuse_own_methods(policy, "TRPO")
    if is_foreign(type(policy)):
        return
    _check_hooks(policy)
    has_own_features = overrides(policy, "extract_features")
    if policy.critic_only_keys and has_own_features:
        raise TypeError(
            f"{type(policy).__name__} overrides `extract_features`, which could leak `critic_only_keys`. "
            "Use a `features_extractor_class`."
        )
    gets_float32 = type(policy.features_extractor) in (FlattenExtractor, NatureCNN, CombinedExtractor) and not has_own_features
    if gets_float32 and (dtype := next(policy.parameters()).dtype) != torch.float32:
        raise TypeError(f"The policy's weights are {dtype}, but observations reach it as float32. Call `policy.float()`.")


def _check_hooks(policy: RecurrentActorCriticPolicy) -> None:
    for memory in policy.actor_memory, policy.critic_memory:
        if memory is not None:
            check_memory_hooks(memory)
    if has_own_hooks(policy) and overrides(policy, "act") and not own_methods(policy):
        warn_user("A hook on the policy does not run, since its own `act` takes the place of `forward`.")


def takes_any_keyword(policy_class: type) -> bool:
    """Return whether a keyword of ours can reach our constructor. A subclass may list only sb3-contrib's."""
    if is_foreign(policy_class):
        return False
    subclasses = itertools.takewhile(lambda kind: kind is not RecurrentActorCriticPolicy, policy_class.__mro__)
    return all(inspect.getfullargspec(vars(kind)["__init__"]).varkw for kind in subclasses if "__init__" in vars(kind))


def refuse_policy_options(names: Iterable[str], arguments: Collection[str]) -> None:
    """Raise an error for a name that is an option of the policy, and not one of the algorithm's `arguments`."""
    for name in names:
        if name in POLICY_OPTIONS and name not in arguments:
            raise TypeError(f"`{name}` is an option of the policy. Put it inside `policy_kwargs`.")
