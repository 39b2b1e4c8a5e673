"""The policy of `RecurrentSAC`: one memory, an actor, and critics that value actions.

observation -> features_extractor -> actor_memory -+-> critics, predictor          these train the memory
                                                   +-> mlp_extractor -> action_net        this only reads it
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import TanhBijector
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.batches import ReplayBatch, SequenceBatch
from sb3_recurrent.checks import count, flag, known_names, or_word
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.kernels.layers import Layers
from sb3_recurrent.memory import State
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.memory.inputs import Change, Clock
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.optimizers.soap import Soap
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.critics import BoxValues, ChoiceValues, PolicyValues, Run, new_critic
from sb3_recurrent.policies.features import fastest_features
from sb3_recurrent.policies.options import MemoryOptions, is_memoryless
from sb3_recurrent.policies.sb3_options import (
    checked_sb3_kwargs,
    default_extractor,
    observation_adapter,
    require_room_for_heads,
)
from sb3_recurrent.policies.stacks import Unroll, compiled_memory, compiled_side_by_side, has_stock_actor_head, watch_policy
from sb3_recurrent.policies.value_scale import ValueScale
from sb3_recurrent.running_moments import RunningMoments
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.distributions import ActionDistribution, Gaussian, Squashed
from sb3_recurrent.stock import Watch

SAC_POLICY_OPTIONS = (
    *("net_arch", "activation_fn", "n_critics", "predict_step", "normalize_observations", "normalize_images", "scale_actions"),
    *("features_extractor_class", "features_extractor_kwargs", "optimizer_class", "optimizer_kwargs"),
    *("memory", "memory_kwargs", "lstm_hidden_size", "n_lstm_layers", "lstm_kwargs", "reset_memory", "encoder_size"),
    *("previous_action", "clock", "observation_change", "rewind_memory"),
)
HIGHEST_LOG_STD = 0.5


class _Compiled(NamedTuple):
    """The policy's parts as functions, with kernels in place of the modules that are stock."""

    features: Callable[[Any], tuple[Tensor, Tensor]]
    memory: Unroll
    actor: Run | None
    critics: Run
    target_critics: Run
    predictor: Run


class RecurrentSACPolicy(RecurrentActor):
    """An actor and critics that share one memory. The heads read its output beside its input.

    It takes these options of `RecurrentActorCriticPolicy`: those of the extractor, the memory and the optimizer,
    `activation_fn`, `normalize_observations`, `scale_actions`, `reset_memory`, `encoder_size`, `previous_action`, `clock`,
    `observation_change` and `rewind_memory`. And:

    - `net_arch`: the hidden layers of the actor and of each critic, or `dict(pi=[...], qf=[...])`.
    - `n_critics`: how many critics there are.
    - `predict_step`: also train the memory to predict each step's reward, and with `observation_change` the change.
    """

    _default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    _default_memory: ClassVar[str] = "lstm"
    _continuous_distribution = Squashed
    log_temperature: Tensor
    """Of the entropy's weight, in the units of `value_scale`."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        requires_masks: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
            raise TypeError(
                f"RecurrentSAC takes Box, Discrete or MultiDiscrete actions, got {action_space}. `RecurrentPPO` takes these."
            )
        known_names("`policy_kwargs` key", kwargs, SAC_POLICY_OPTIONS)
        self._given_kwargs = kwargs
        options = MemoryOptions.from_policy_kwargs(kwargs | {"critic_memory": "shared"}, self._default_memory)
        options = replace(options, passes_input=not is_memoryless(options.kind))
        extractor = default_extractor(self._default_extractor, observation_space)
        defaults = {"features_extractor_class": extractor, "optimizer_class": Soap}
        sb3_kwargs = checked_sb3_kwargs(defaults | kwargs, options)
        net_arch, activation = sb3_kwargs.pop("net_arch", None), sb3_kwargs.pop("activation_fn", nn.SiLU)
        observations = observation_adapter(observation_space, sb3_kwargs, kwargs.get("normalize_observations", False))
        actions = ActionAdapter(action_space, is_squashed=True, is_logarithmic=_is_logarithmic(kwargs))
        super().__init__(observations, actions, options, **sb3_kwargs)
        self.requires_masks = requires_masks

        self.features_extractor = self.make_features_extractor()
        self.actor_memory = self.make_memory(self.features_extractor.features_dim)
        self._build_actor(_widths(net_arch, "pi"), activation)
        self._build_critics(_widths(net_arch, "qf"), activation, count("n_critics", kwargs.get("n_critics", 2)))
        self.predictor = self._new_predictor(activation) if flag("predict_step", kwargs.get("predict_step", True)) else None
        self.value_scale, self.reward_moments = ValueScale(is_balanced=True), RunningMoments(())
        # It starts high, until the critics know something; but not so that many columns' entropy drowns the rewards.
        self.register_buffer("log_temperature", torch.tensor(-math.log(self.action_values.n_columns)))

        targets = set(self.target_critics.parameters())
        weights = [weight for weight in self.parameters() if weight not in targets]
        self.optimizer = self.optimizer_class(weights, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _build_actor(self, widths: list[int], activation: type[nn.Module]) -> None:
        n_inputs, actions = self.actor_memory.output_size, self.action_adapter
        require_room_for_heads(n_inputs, widths)
        self.mlp_extractor = MlpExtractor(n_inputs, {"pi": widths, "vf": []}, activation, "cpu")
        self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, actions.code_size * (1 if actions.choices else 2))
        for weight in self.action_net.parameters():
            nn.init.zeros_(weight)  # So the first actions are random ones, whatever the observations' units.

    def _build_critics(self, widths: list[int], activation: type[nn.Module], n_critics: int) -> None:
        self.action_values = (ChoiceValues if self.action_adapter.choices else BoxValues)(self.action_adapter)
        n_inputs, n_outputs = self.actor_memory.output_size + self.action_values.n_inputs, self.action_values.n_outputs
        require_room_for_heads(n_critics * n_inputs, [n_critics * width for width in widths])
        self.critics = nn.ModuleList(new_critic(n_inputs, widths, n_outputs, activation) for _ in range(n_critics))
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)

    def _new_predictor(self, activation: type[nn.Module]) -> nn.Module:
        change = self.stage(Change)
        n_inputs, n_outputs = (
            self.actor_memory.output_size + self.action_adapter.code_size,
            1 + (change.width if change else 0),
        )
        return nn.Sequential(nn.Linear(n_inputs, 128), activation(), nn.Linear(128, n_outputs))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return self._given_kwargs | {
            "features_extractor_class": self.features_extractor_class,
            "requires_masks": self.requires_masks,
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
        }

    def distribution_from(self, outputs: Tensor, latent: Tensor, masks: Tensor | None) -> ActionDistribution:
        """Return categories for logits; or the tanh of a Gaussian, for means and then deviations."""
        if self.action_adapter.choices:
            return super().distribution_from(outputs, latent, masks)
        mean, spread = outputs.chunk(2, dim=1)
        return Squashed(Gaussian(mean, HIGHEST_LOG_STD + functional.logsigmoid(spread)), TanhBijector())

    # Training. Each method runs the modules above, with kernels in place of those that are stock.

    def replay(self, batch: ReplayBatch) -> tuple[Tensor, Tensor]:
        """Read a batch's sequences, and return the features and the memory's output at its `rows`."""
        compiled, sequences = self._compiled(), batch.sequences
        features = compiled.features(sequences.observations)[0]
        latent = compiled.memory(self.memory_input(features, sequences), sequences.states.pi, sequences.lengths)
        return features.detach().index_select(0, batch.rows), latent.index_select(0, batch.rows)

    def values_of_actions(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Return each critic's value of the actions, `[critics, N]`."""
        return self.action_values.of_actions(self._compiled().critics, latent, actions)

    def values_of_policy(self, latent: Tensor, masks: Tensor | None) -> PolicyValues:
        """Return what the target critics make of what the actor would do."""
        compiled = self._compiled()
        if compiled.actor is None:
            distribution = self.action_distribution(latent, masks)
        else:
            distribution = self.distribution_from(compiled.actor(latent)[0], latent, masks)
        return self.action_values.of_policy(compiled.target_critics, latent, distribution)

    def prediction_loss(self, features: Tensor, latent: Tensor, batch: ReplayBatch) -> Tensor | float:
        """Return how badly the reward and the observation's change are predicted from `latent`, at each transition's start.

        Values are guesses that build on each other. These targets are exact, so the memory learns sooner what it must keep.
        """
        if self.predictor is None:
            return 0.0
        (predicted,) = self._compiled().predictor(torch.cat([latent, self.action_adapter.code(batch.actions)], 1))
        loss = functional.huber_loss(predicted[:, 0], self.reward_moments(batch.rewards), delta=10)
        change = self.stage(Change)
        if change is None:
            return loss
        changes = change.moments.compressed(change.moments(features[batch.after] - features[batch.before]))
        return loss + ((predicted[:, 1:] - changes).square() * ~batch.is_terminal[:, None]).mean()

    def final_state(self, batch: SequenceBatch) -> State:
        """Return the state after each sequence's last step."""
        return self.unroll_memories([self.extract_features(batch.observations)], batch)[0][1]

    def empty_state(self, time: int) -> State:
        """Return the state of a memory that holds nothing, but knows that its episode has had `time` steps."""
        memory = self.actor_memory
        members = memory.members if isinstance(memory, CompositeMemory) else [memory]
        parts = [(member, part) for member in members for part in member.initial_state(1)]
        return tuple(part + time if isinstance(member, Clock | StepCounter) else part for member, part in parts)

    def _compiled(self) -> _Compiled:
        def build(watch: Watch) -> _Compiled:
            watch_policy(watch, self, *self.children())
            layers, actor = Layers(load_compiled), nn.Sequential(self.mlp_extractor.policy_net, self.action_net)
            return _Compiled(
                fastest_features(self, layers),
                compiled_memory(self.actor_memory, layers),
                compiled_side_by_side([actor], layers) if has_stock_actor_head(self) else None,
                compiled_side_by_side(list(self.critics), layers),
                compiled_side_by_side(list(self.target_critics), layers),
                compiled_side_by_side([] if self.predictor is None else [self.predictor], layers),
            )

        return self.stand_ins.get(("replay", self.training), build)[0]  # type: ignore[return-value]


class RecurrentSACCnnPolicy(RecurrentSACPolicy):
    """For images, read by SB3's `NatureCNN`."""

    _default_extractor = NatureCNN


class RecurrentSACMultiInputPolicy(RecurrentSACPolicy):
    """For Dict and Tuple observations, read by SB3's `CombinedExtractor`."""

    _default_extractor = CombinedExtractor


def _widths(net_arch: Any, head: str) -> list[int]:
    if net_arch is None:
        return [128, 128]
    if isinstance(net_arch, dict) and head not in net_arch:
        raise ValueError(f"`net_arch` must be a list of widths or `dict(pi=[...], qf=[...])`, got {net_arch!r}.")
    return net_arch[head] if isinstance(net_arch, dict) else net_arch


def _is_logarithmic(kwargs: dict[str, Any]) -> bool:
    scale = or_word("log", flag)("scale_actions", kwargs.get("scale_actions", True))
    if not scale:
        raise ValueError(
            'RecurrentSAC always scales continuous actions to their bounds. Set `scale_actions` to True or "log".'
        )
    return scale == "log"
