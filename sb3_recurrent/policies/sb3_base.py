"""Fitting our actor into SB3's `ActorCriticPolicy`: building in its hooks, and honouring its distribution objects."""

import copy
import inspect
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_recurrent.checks import flag, known_names, or_word
from sb3_recurrent.kernels.layers import FirstColumns
from sb3_recurrent.memory import Memory
from sb3_recurrent.memory.action_history import N_FEATURES
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.auxiliary_losses import RewardPredictor
from sb3_recurrent.policies.options import CONTRIB_OPTIONS, MEMORY_OPTIONS, MemoryOptions
from sb3_recurrent.policies.sb3_options import (
    SB3_OPTIONS,
    checked_sb3_kwargs,
    default_extractor,
    observation_adapter,
    require_room_for_heads,
)
from sb3_recurrent.policies.value_scale import ValueScale
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.distributions import ActionDistribution, FromSb3, Noise, Squashed, StateDependentGaussian
from sb3_recurrent.stock import has_stock_methods

POLICY_OPTIONS = SB3_OPTIONS + MEMORY_OPTIONS + ("normalize_observations", "scale_actions", "predict_reward")
_STOCK_DISTRIBUTIONS = (
    sb3_distributions.CategoricalDistribution,
    sb3_distributions.DiagGaussianDistribution,
    sb3_distributions.MultiCategoricalDistribution,
    sb3_distributions.BernoulliDistribution,
    StateDependentNoiseDistribution,
)


class ActorCriticBase(RecurrentActor, ActorCriticPolicy):
    """The modules of `RecurrentActorCriticPolicy`. SB3's constructor makes the extractors, and then calls `_build`."""

    _default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    _default_memory: ClassVar[str] = "lstm"
    _outermost_kwargs: dict[str, Any] | None
    critic_memory: Memory | None
    critic: nn.Module | None
    """With `critic_memory="none"`, the layer that takes the memory's place."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Note the caller's keywords for `save`. A subclass may add some on the way, which `load` must not repeat."""
        policy = super().__new__(cls)
        vars(policy)["_outermost_kwargs"] = kwargs if len(args) <= 3 else None
        return policy

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *args: Any,
        normalize_value: bool | str = False,
        requires_masks: bool = False,
        training_span: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._given_kwargs = kwargs = dict(zip(SB3_OPTIONS + CONTRIB_OPTIONS, args, strict=False), **kwargs)
        known_names("`policy_kwargs` key", kwargs, POLICY_OPTIONS)
        options = MemoryOptions.from_policy_kwargs(kwargs, self._default_memory, training_span)
        extractor = default_extractor(self._default_extractor, observation_space)
        sb3_kwargs = checked_sb3_kwargs({"features_extractor_class": extractor} | kwargs, options)
        observations = observation_adapter(observation_space, sb3_kwargs, kwargs.get("normalize_observations", False))
        scale = or_word("log", flag)("scale_actions", kwargs.get("scale_actions", False))
        is_scaled = bool(scale) or sb3_kwargs.get("squash_output", False)
        actions = ActionAdapter(action_space, is_scaled, is_logarithmic=scale == "log", is_joint=options.action_history)
        self._n_deviations = sum(actions.continuous_widths) if actions.is_mixed else None

        super().__init__(observations, actions, options, lr_schedule=lr_schedule, **sb3_kwargs)
        self._finish_building(lr_schedule)
        self._squash_output = self.squash_output  # A subclass's `_build` may have set it.
        self.requires_masks = requires_masks
        self.lstm_kwargs = kwargs.get("lstm_kwargs") or {}

        self.value_scale = ValueScale(is_balanced=normalize_value == "balanced") if normalize_value else None
        if normalize_value == "balanced":
            nn.init.zeros_(self.value_net.weight)  # Random first values would drown small rewards.
            nn.init.zeros_(self.value_net.bias)
        if flag("predict_reward", kwargs.get("predict_reward", False)):
            is_continuous = [not part.choices for part in actions.parts.values() for _ in range(part.n_outputs)]
            self.reward_predictor = RewardPredictor(self.mlp_extractor.latent_dim_pi, is_continuous)
            self.optimizer.param_groups[0]["params"] += self.reward_predictor.parameters()
        if options.action_momentum is not None:
            # Only continuous actions start with any. Discrete ones may learn to repeat themselves.
            weights = [0.0 if part.choices else options.action_momentum for part in actions.parts.values()]
            widths = [part.n_outputs for part in actions.parts.values()]
            self.action_momentum = nn.Parameter(torch.tensor(np.repeat(weights, widths).tolist()))
            self.optimizer.param_groups[0]["params"].append(self.action_momentum)
        if self.use_sde:
            self.reset_noise()  # SB3's first draw is part of a graph, which would keep the policy from being copied.

    def _build(self, lr_schedule: Schedule) -> None:
        self._build_memories()
        super()._build(lr_schedule)
        self._stock_optimizer = self.optimizer
        if self.action_history is not None:
            self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, self._action_code_size + N_FEATURES)
            self.init_weights(self.action_net, gain=0.01)
        if self._n_deviations is not None:
            # SB3 took a mixed space's head for one Gaussian, and gave the logits deviations too.
            del self.log_std
            if self._n_deviations:
                self.log_std = nn.Parameter(torch.full((self._n_deviations,), float(self.log_std_init)))
            self.optimizer.param_groups[0]["params"] = list(self.parameters())

    def _build_memories(self) -> None:
        if hasattr(self, "actor_memory"):  # Scripts call `_build` again for new heads.
            return
        n_critic_features = self.vf_features_extractor.features_dim
        self.actor_memory = self.make_memory(self.features_dim)
        self.lstm_output_dim = self.actor_memory.output_size
        self.critic_memory = self.make_memory(n_critic_features) if self.critic_mode == "separate" else None
        self.critic = nn.Linear(n_critic_features, self.lstm_output_dim) if self.critic_mode == "none" else None

    @cached_property
    def lstm_output_dim(self) -> int:
        """The width of the heads' input. A subclass's own `_build` may ask for it before there is a memory."""
        self._build_memories()
        return self.actor_memory.output_size

    def _build_mlp_extractor(self) -> None:
        require_room_for_heads(self.lstm_output_dim, self.net_arch)
        history = self.action_history
        n_inputs = self.lstm_output_dim - (0 if history is None else history.output_size)
        self.mlp_extractor = MlpExtractor(n_inputs, self.net_arch, self.activation_fn, self.device)
        if history is not None:  # It goes straight to the logits.
            self.mlp_extractor.policy_net.insert(0, FirstColumns(n_inputs))
            self.mlp_extractor.value_net.insert(0, FirstColumns(n_inputs))

    def _finish_building(self, lr_schedule: Schedule) -> None:
        """Supply what a subclass's `_build` leaves out, since in sb3-contrib the LSTMs and the optimizer come after it."""
        had_memories, optimizer = hasattr(self, "actor_memory"), vars(self).get("optimizer")
        is_stock = optimizer is vars(self).pop("_stock_optimizer", None)
        self._build_memories()
        if optimizer is None or not had_memories:
            self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        elif is_stock and len(optimizer.param_groups) == 1:
            optimizer.param_groups[0]["params"] = list(self.parameters())

    def _get_constructor_parameters(self) -> dict[str, Any]:
        # With these, a parent class can load the policy too.
        implied = {"features_extractor_class": self.features_extractor_class, "memory": self._default_memory}
        flags = {"normalize_value": self.value_scale and self.value_scale.mode, "requires_masks": self.requires_masks}
        return {
            **{name: value for name, value in implied.items() if name not in self._given_kwargs},
            **(self._given_kwargs if self._outermost_kwargs is None else self._outermost_kwargs),
            **{name: value for name, value in flags.items() if value},
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
        }

    @property
    def critic_mode(self) -> str:
        """The option `critic_memory`."""
        return self._options.critic

    @property
    def predicts_reward(self) -> bool:
        return isinstance(getattr(self, "reward_predictor", None), RewardPredictor)

    # SB3's `action_dist`. It is called only if it is a user's own, and otherwise just holds gSDE's settings and noise.

    def is_plain(self) -> bool:
        return not self._has_own_distribution()

    def _has_own_distribution(self) -> bool:
        methods = ["_get_action_dist_from_latent", "reset_noise"] if self.use_sde else ["_get_action_dist_from_latent"]
        is_patched = any(map(inspect.isroutine, vars(self.action_dist).values()))
        return is_patched or type(self.action_dist) not in _STOCK_DISTRIBUTIONS or not has_stock_methods(self, *methods)

    def action_distribution(self, memory_output: Tensor, masks: Tensor | None) -> ActionDistribution:
        """Return the distribution over legal actions, given the output `[N, F]` of the actor's memory."""
        if not self._has_own_distribution():
            return super().action_distribution(memory_output, masks)
        if masks is not None:
            raise ValueError("A custom SB3 distribution cannot be masked. Override `action_distribution` instead.")
        own = self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(memory_output))
        return FromSb3(copy.copy(own), isinstance(self.action_space, spaces.Discrete))  # SB3 refills one object for all calls.

    def distribution_from(self, outputs: Tensor, latent: Tensor, masks: Tensor | None) -> ActionDistribution:
        sde = self.action_dist
        if not isinstance(sde, StateDependentNoiseDistribution):
            return super().distribution_from(outputs, latent, masks)
        gaussian = StateDependentGaussian(outputs, latent, sde.get_std(self.log_std), sde.epsilon)
        return gaussian if sde.bijector is None else Squashed(gaussian, sde.bijector)

    @torch.no_grad()
    def draw_noise(self, n_envs: int, generator: torch.Generator | None) -> Noise:
        """Return the randomness for `act`, with fresh exploration matrices under gSDE."""
        if not isinstance(self.action_dist, StateDependentNoiseDistribution):
            return Noise(generator)
        if self._has_own_distribution():
            self.reset_noise(n_envs)
        std = self.action_dist.get_std(self.log_std)
        return Noise(generator, std.new_empty(n_envs, *std.shape).normal_(generator=generator).mul_(std))

    @torch.no_grad()
    def reset_noise(self, n_envs: int = 1) -> None:
        """Draw the gSDE noise that `predict` and `forward` use. Collection has its own."""
        super().reset_noise(n_envs)

    def prediction_noise(self, n_envs: int) -> Noise:
        if not self.use_sde:
            return Noise()
        sde: Any = self.action_dist
        exploration = sde.exploration_matrices if len(sde.exploration_matrices) == n_envs else sde.exploration_mat
        return Noise(exploration=exploration.to(self.log_std.device))

    @property
    def _squash_output(self) -> bool:
        """SB3's switch for actions from -1 to 1, which a subclass with a squashed distribution sets by hand."""
        return vars(self)["_squash_output"]

    @_squash_output.setter
    def _squash_output(self, is_on: bool) -> None:
        vars(self)["_squash_output"] = is_on
        if is_on and hasattr(self, "action_adapter"):
            self.action_adapter = ActionAdapter(self.action_space, is_squashed=True).to(self.device)
