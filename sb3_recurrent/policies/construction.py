"""Building the policy's modules: extractor, memories and heads."""

import inspect
import itertools
import math
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import count, flag, known_names, number, suggestion
from sb3_recurrent.memory import Memory
from sb3_recurrent.policies.actions import ActionAdapter
from sb3_recurrent.policies.observations import ObservationAdapter
from sb3_recurrent.policies.options import CONTRIB_OPTIONS, MEMORY_OPTIONS, MemoryOptions
from sb3_recurrent.policies.value_scale import ValueScale

_SB3_OPTIONS = tuple(inspect.signature(ActorCriticPolicy.__init__).parameters)[4:]
_SMALLEST_IMAGE = 36
_SB3_FLAGS = ("ortho_init", "full_std", "use_expln", "squash_output", "share_features_extractor", "normalize_images")


class PolicyModules(ActorCriticPolicy):
    """SB3's actor-critic with memories between the extractor and the heads."""

    _default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    _default_memory: ClassVar[str] = "lstm"
    _outermost_kwargs: dict[str, Any] | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A subclass may fix some arguments itself, so `load` must repeat what it was given and not what it passed on."""
        policy = super().__new__(cls)
        vars(policy)["_outermost_kwargs"] = kwargs if len(args) <= 3 else None
        return policy

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *args: Any,
        normalize_value: bool = False,
        requires_masks: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs = dict(zip(_SB3_OPTIONS + CONTRIB_OPTIONS, args, strict=False), **kwargs)
        known_names("`policy_kwargs` key", kwargs, _SB3_OPTIONS + MEMORY_OPTIONS)
        self._given_kwargs = kwargs
        self._options = options = MemoryOptions.from_policy_kwargs(kwargs, self._default_memory)
        sb3_kwargs = _checked_sb3_kwargs({"features_extractor_class": self._default_extractor} | kwargs, options)
        is_stock_cnn = sb3_kwargs["features_extractor_class"] in (NatureCNN, CombinedExtractor)
        observations = ObservationAdapter(
            observation_space, sb3_kwargs.get("normalize_images", True), channels_last=is_stock_cnn
        )
        actions = ActionAdapter(action_space, sb3_kwargs.get("squash_output", False))
        _check_spaces(observations, actions, sb3_kwargs, options)

        self._actor_space = observations.network_space(without=options.critic_only_keys)
        self._n_deviations = sum(actions.continuous_widths) if actions.is_mixed else None
        super().__init__(observations.network_space(), actions.sb3_space, lr_schedule, **sb3_kwargs)
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_adapter, self.action_adapter = observations, actions
        self.value_scale = ValueScale() if normalize_value else None
        self.requires_masks = requires_masks
        self.lstm_kwargs = kwargs.get("lstm_kwargs") or {}
        if self.use_sde:
            self.reset_noise()  # SB3's first draw is part of a graph, which would keep the policy from being copied.

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        # SB3 makes the actor's first, then the critic's if it has its own.
        space = self._actor_space if self.features_extractor is None else self.observation_space
        return self.features_extractor_class(space, **self.features_extractor_kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        mode, critic_inputs = self._options.critic, self.vf_features_extractor.features_dim
        self.actor_memory = self._options.build(self.features_dim)
        self.lstm_output_dim = self.actor_memory.output_size
        self.critic_memory = self._options.build(critic_inputs) if mode == "separate" else None
        self.critic = nn.Linear(critic_inputs, self.lstm_output_dim) if mode == "none" else None
        super()._build(lr_schedule)
        if self._n_deviations is not None:
            # SB3 took a mixed space's head for one Gaussian, and gave the logits deviations too.
            del self.log_std
            if self._n_deviations:
                self.log_std = nn.Parameter(torch.full((self._n_deviations,), float(self.log_std_init)))
            self.optimizer.param_groups[0]["params"] = list(self.parameters())

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = MlpExtractor(self.lstm_output_dim, self.net_arch, self.activation_fn, self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        # With these, a parent class can load the policy too.
        implied = {"features_extractor_class": self.features_extractor_class, "memory": self._default_memory}
        flags = {"normalize_value": self.value_scale is not None, "requires_masks": self.requires_masks}
        return {
            **{name: value for name, value in implied.items() if name not in self._given_kwargs},
            **(self._given_kwargs if self._outermost_kwargs is None else self._outermost_kwargs),
            **{name: True for name, is_set in flags.items() if is_set},
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
        }

    @property
    def memories(self) -> list[Memory]:
        """The actor's memory, and the critic's if it has its own."""
        return [self.actor_memory] if self.critic_memory is None else [self.actor_memory, self.critic_memory]

    @property
    def reset_memory(self) -> bool:
        """Whether an episode's start clears the memory."""
        return self._options.reset

    @property
    def critic_only_keys(self) -> tuple[str, ...]:
        return self._options.critic_only_keys

    def critic_parameters(self) -> list[nn.Parameter]:
        """The parameters that no action depends on."""
        extractor = None if self.share_features_extractor else self.vf_features_extractor
        modules = [extractor, self.critic_memory, self.critic, getattr(self.mlp_extractor, "value_net", None), self.value_net]
        return [parameter for module in modules if module is not None for parameter in module.parameters()]


def _checked_sb3_kwargs(given: dict[str, Any], options: MemoryOptions) -> dict[str, Any]:
    # SB3 writes into the dicts that it is given.
    kwargs = {name: dict(value) if isinstance(value, dict) else value for name, value in given.items() if name in _SB3_OPTIONS}
    kwargs |= {name: flag(name, kwargs[name]) for name in _SB3_FLAGS if name in kwargs}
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
    if options.critic in ("shared", "detached") and not kwargs.get("share_features_extractor", True):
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
        known_names("`net_arch` key", net_arch, ("pi", "vf"))
        return {head: _checked_net_arch(widths) for head, widths in net_arch.items()}
    if not isinstance(net_arch, list | tuple):
        raise TypeError(f"`net_arch` must be a list of widths or `dict(pi=[...], vf=[...])`, got {net_arch!r}.")
    widths = [count("net_arch", width) for width in net_arch]
    n_weights = sum(map(math.prod, itertools.pairwise([1, *widths])))
    require_capacity(16 * n_weights, torch.device("cpu"), "A head's weights, gradients and moments", "Narrow `net_arch`.")
    return widths


def _check_spaces(
    observations: ObservationAdapter, actions: ActionAdapter, kwargs: dict[str, Any], options: MemoryOptions
) -> None:
    extractor, space = kwargs["features_extractor_class"], observations.space
    if extractor in (FlattenExtractor, NatureCNN) and observations.is_dict:
        raise ValueError(f"Dict and Tuple observations need `MultiInputLstmPolicy`; got {observations.user_space}.")
    if extractor is CombinedExtractor and not observations.is_dict:
        raise ValueError(
            f"`MultiInputLstmPolicy` is for Dict observations. For {space} use `MlpLstmPolicy` or `CnnLstmPolicy`."
        )
    is_normalized = not kwargs.get("normalize_images", True) or (kwargs.get("features_extractor_kwargs") or {}).get(
        "normalized_image"
    )
    if extractor is NatureCNN and not is_image_space(space, normalized_image=bool(is_normalized)):
        raise ValueError(
            f"`CnnLstmPolicy` needs uint8 images from 0 to 255, got {space}. Use `MlpLstmPolicy`, or for scaled images with "
            "the channels first pass `policy_kwargs=dict(normalize_images=False)`."
        )
    for image in (part.space for part in observations.parts.values()) if extractor in (NatureCNN, CombinedExtractor) else ():
        if is_image_space(image, normalized_image=bool(is_normalized)) and min((image.shape or ())[1:]) < _SMALLEST_IMAGE:
            raise ValueError(
                f"SB3's NatureCNN needs images of at least {_SMALLEST_IMAGE} pixels a side, got {image}. Flatten the "
                "observation and use `MlpLstmPolicy`, or pass a smaller network as `features_extractor_class`."
            )
    if kwargs.get("use_sde") and not isinstance(actions.space, spaces.Box):
        raise ValueError(f"`use_sde=True` needs a Box action space, got {actions.space}.")
    keys = list(observations.parts) if observations.is_dict else []
    for key in options.critic_only_keys:
        if key not in keys:
            raise ValueError(
                f"`critic_only_keys` names {key!r}, but the observation's keys are {keys}.{suggestion(key, keys)}"
            )
    if keys and set(keys) <= set(options.critic_only_keys):
        raise ValueError("`critic_only_keys` names every key of the observation. Leave the actor at least one.")
