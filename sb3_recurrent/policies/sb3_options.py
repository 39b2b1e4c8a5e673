"""Checking the options of SB3's policies, and whether a policy's options suit its spaces."""

import inspect
import itertools
import math
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import count, dictionary, flag, known_names, number, suggestion
from sb3_recurrent.envs.nested import lists_in
from sb3_recurrent.policies.grid_extractor import GridExtractor, grids_in
from sb3_recurrent.policies.options import MemoryOptions
from sb3_recurrent.policies.set_extractor import SetExtractor
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import SMALLEST_CNN_IMAGE, ObservationAdapter, flat_space

SB3_OPTIONS = tuple(inspect.signature(ActorCriticPolicy.__init__).parameters)[4:]  # After `self`, the spaces and the schedule.
_MOST_ACTIONS_WITH_HISTORY = 4096
_SB3_FLAGS = ("ortho_init", "full_std", "use_expln", "squash_output", "share_features_extractor", "normalize_images")


def default_extractor(usual: type, space: spaces.Space) -> type:
    """Return the extractor of a policy that is given none: its `usual` one, unless that is SB3's and there is a list."""
    return SetExtractor if usual in (FlattenExtractor, CombinedExtractor) and lists_in(flat_space(space)) else usual


def observation_adapter(space: spaces.Space, sb3_kwargs: dict[str, Any], standardize: bool | str) -> ObservationAdapter:
    """Return the adapter that shows observations as the extractor in `sb3_kwargs` needs them."""
    extractor, given = sb3_kwargs["features_extractor_class"], sb3_kwargs.get("features_extractor_kwargs") or {}
    reads_grids = isinstance(extractor, type) and issubclass(extractor, GridExtractor)
    grids = grids_in(flat_space(space), given.get("channels_last"), given.get("keys")) if reads_grids else None
    return ObservationAdapter(space, sb3_kwargs.get("normalize_images", True), standardize, grids)


def checked_sb3_kwargs(given: dict[str, Any], options: MemoryOptions) -> dict[str, Any]:
    # SB3 writes into the dicts that it is given.
    kwargs = {name: dict(value) if isinstance(value, dict) else value for name, value in given.items() if name in SB3_OPTIONS}
    kwargs |= {name: flag(name, kwargs[name]) for name in _SB3_FLAGS if name in kwargs}
    dictionary("optimizer_kwargs", kwargs.get("optimizer_kwargs"))
    if "log_std_init" in kwargs:
        kwargs["log_std_init"] = number("log_std_init", kwargs["log_std_init"])
    if kwargs.get("net_arch") is not None:
        kwargs["net_arch"] = _checked_net_arch(kwargs["net_arch"])
    for name, example in ("activation_fn", "nn.ReLU"), ("features_extractor_class", "NatureCNN"), ("optimizer_class", "Adam"):
        if name in kwargs and (not callable(kwargs[name]) or isinstance(kwargs[name], nn.Module)):
            raise TypeError(f"`{name}` must be a class, such as `{example}` without quotes or brackets; got {kwargs[name]!r}.")
    if kwargs.get("squash_output") and not kwargs.get("use_sde"):
        raise ValueError("`squash_output=True` needs `use_sde=True`. Without it, actions are clipped to the space's bounds.")
    if options.critic_only_keys:
        kwargs["share_features_extractor"] = False
    if options.critic_shares_memory and not kwargs.get("share_features_extractor", True):
        cause = "`critic_only_keys`" if options.critic_only_keys else "`share_features_extractor=False`"
        raise ValueError(
            f"With `critic_memory={options.critic!r}` the critic reads the actor's memory, so it cannot have inputs of its "
            f"own ({cause}) without leaking them to the actor. Use `critic_memory='separate'` or `'none'`."
        )
    return kwargs


def _checked_net_arch(net_arch: Any) -> list[int] | dict[str, Any]:
    if isinstance(net_arch, list) and net_arch and isinstance(net_arch[0], dict):
        (net_arch,) = net_arch  # How SB3 spelt it before 1.8.
    if isinstance(net_arch, dict):
        known_names("`net_arch` key", net_arch, ("pi", "vf", "qf"))  # Scripts share one with SAC, and SB3 passes over `qf`.
        return {head: _checked_net_arch(widths) for head, widths in net_arch.items()}
    if not isinstance(net_arch, list | tuple):
        raise TypeError(f"`net_arch` must be a list of widths, or a dict with such a list for each head; got {net_arch!r}.")
    return [count("net_arch", width) for width in net_arch]


def require_room_for_heads(n_inputs: int, net_arch: list[int] | dict[str, list[int]]) -> None:
    heads = [net_arch.get(name, []) if isinstance(net_arch, dict) else net_arch for name in ("pi", "vf")]
    n_weights = sum(int(a) * b for widths in heads for a, b in itertools.pairwise([n_inputs, *widths]))
    require_capacity(16 * n_weights, torch.device("cpu"), "The heads' weights, gradients and moments", "Narrow `net_arch`.")


def check_spaces(
    observations: ObservationAdapter, actions: ActionAdapter, kwargs: dict[str, Any], options: MemoryOptions
) -> None:
    _check_extractor(observations, kwargs)
    _require_room_for_actions(actions, kwargs.get("net_arch"))
    if kwargs.get("use_sde") and not isinstance(actions.space, spaces.Box):
        raise ValueError(f"`use_sde=True` needs a Box action space, got {actions.space}.")
    is_scaled = all(getattr(part, "is_squashed", True) for part in actions.parts.values())
    if options.action_momentum is not None and not (options.previous_action and is_scaled):
        raise ValueError("`action_momentum` needs `previous_action=True` and `scale_actions=True` in `policy_kwargs`.")
    if options.action_history:
        _check_action_history(actions, options)
    if options.previous_action or (is_scaled and not kwargs.get("squash_output")):  # SB3's own option takes any bounds.
        actions.require_scalable()
    _check_critic_only_keys(options.critic_only_keys, list(observations.parts) if observations.is_dict else [])


def _check_action_history(actions: ActionAdapter, options: MemoryOptions) -> None:
    if not isinstance(actions.space, spaces.Discrete | spaces.MultiDiscrete):
        raise ValueError(f"`action_history` needs Discrete or MultiDiscrete actions, got {actions.space}.")
    if not options.previous_action or options.action_momentum is not None:
        raise ValueError("`action_history` needs `previous_action=True` in `policy_kwargs`, and no `action_momentum`.")
    n_actions = math.prod(actions.choices)
    if n_actions > _MOST_ACTIONS_WITH_HISTORY:
        raise ValueError(
            f"`action_history` serves at most {_MOST_ACTIONS_WITH_HISTORY:,} actions, but got {actions.space}. Switch it off."
        )


def _require_room_for_actions(actions: ActionAdapter, net_arch: Any) -> None:
    widths = net_arch.get("pi") if isinstance(net_arch, dict) else net_arch
    n_weights = (widths[-1] if widths else 64) * actions.code_size
    what = f"The last layer for {actions.space}, with its gradients and moments,"
    fix = "Narrow `net_arch`, or split the action into parts with `MultiDiscrete`."
    require_capacity(16 * n_weights, torch.device("cpu"), what, fix)


def _check_extractor(observations: ObservationAdapter, kwargs: dict[str, Any]) -> None:
    extractor, space = kwargs.get("features_extractor_class", FlattenExtractor), observations.space
    if extractor in (FlattenExtractor, NatureCNN) and observations.is_dict:
        raise ValueError(f"Dict and Tuple observations need `MultiInputLstmPolicy`; got {observations.user_space}.")
    if extractor is CombinedExtractor and not observations.is_dict:
        raise ValueError(
            f"`MultiInputLstmPolicy` is for Dict observations. For {space} use `MlpLstmPolicy` or `CnnLstmPolicy`."
        )
    if extractor not in (NatureCNN, CombinedExtractor):
        return
    extractor_kwargs = kwargs.get("features_extractor_kwargs") or {}
    is_normalized = bool(extractor_kwargs.get("normalized_image")) or not kwargs.get("normalize_images", True)
    shown = [part.network_space for part in observations.parts.values()]
    images = [part for part in shown if is_image_space(part, normalized_image=is_normalized)]
    if extractor is NatureCNN and not images:
        raise ValueError(
            f"`CnnLstmPolicy` needs uint8 images from 0 to 255, got {space}. Use `MlpLstmPolicy`, or for scaled images with "
            "the channels first pass `policy_kwargs=dict(normalize_images=False)`."
        )
    for image in images:
        if min((image.shape or ())[1:]) < SMALLEST_CNN_IMAGE:
            raise ValueError(
                f"SB3's NatureCNN needs images of at least {SMALLEST_CNN_IMAGE} pixels a side, got {image}. Pass "
                "`sb3_recurrent.GridExtractor` as `features_extractor_class` in `policy_kwargs`, or use `auto`."
            )


def _check_critic_only_keys(hidden: tuple[str, ...], keys: list[str]) -> None:
    for key in hidden:
        if key not in keys:
            raise ValueError(
                f"`critic_only_keys` names {key!r}, but the observation's keys are {keys}.{suggestion(key, keys)}"
            )
    if keys and set(keys) <= set(hidden):
        raise ValueError("`critic_only_keys` names every key of the observation. Leave the actor at least one.")
