"""Building the policy's modules: extractor, memories and heads."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_recurrent.checks import known_names
from sb3_recurrent.memory import Memory
from sb3_recurrent.policies.actions import ActionAdapter
from sb3_recurrent.policies.observations import ObservationAdapter
from sb3_recurrent.policies.options import CONTRIB_OPTIONS, MEMORY_OPTIONS, MemoryOptions
from sb3_recurrent.policies.sb3_options import SB3_OPTIONS, check_spaces, checked_sb3_kwargs
from sb3_recurrent.policies.value_scale import ValueScale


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
        training_span: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs = dict(zip(SB3_OPTIONS + CONTRIB_OPTIONS, args, strict=False), **kwargs)
        known_names("`policy_kwargs` key", kwargs, SB3_OPTIONS + MEMORY_OPTIONS)
        self._given_kwargs = kwargs
        self._options = options = MemoryOptions.from_policy_kwargs(kwargs, self._default_memory, training_span)
        sb3_kwargs = checked_sb3_kwargs({"features_extractor_class": self._default_extractor} | kwargs, options)
        is_stock_cnn = sb3_kwargs["features_extractor_class"] in (NatureCNN, CombinedExtractor)
        observations = ObservationAdapter(
            observation_space, sb3_kwargs.get("normalize_images", True), channels_last=is_stock_cnn
        )
        actions = ActionAdapter(action_space, sb3_kwargs.get("squash_output", False))
        check_spaces(observations, actions, sb3_kwargs, options)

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
