"""The policy: observation, features, memory, heads.

It runs in two ways. `act` takes one step `[E, ...]` of each environment, in collection. `evaluate_sequences` replays the
steps `[N, ...]` of whole sequences, in training.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from torch import Tensor, nn

from sb3_recurrent.batches import RNNStates, SequenceBatch, as_tensors
from sb3_recurrent.checks import flag, known_names
from sb3_recurrent.contrib.adapter import ContribAdapter, refuse_own_methods
from sb3_recurrent.contrib.called_memory import called_if_needed
from sb3_recurrent.contrib.foreign_policies import count_as_sb3_contribs
from sb3_recurrent.contrib.methods import ContribMethods, own_methods
from sb3_recurrent.files import File
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.kernels.layers import Layers
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import Step, reset_where
from sb3_recurrent.pickles.policy_file import read_policy, write_policy
from sb3_recurrent.policies.auxiliary_losses import RewardPredictor, auxiliary_losses_of
from sb3_recurrent.policies.convolutions import fastest_features
from sb3_recurrent.policies.extractors import extractor_for
from sb3_recurrent.policies.options import (
    CONTRIB_OPTIONS,
    MEMORY_OPTIONS,
    SB3_OPTIONS,
    MemoryOptions,
    check_spaces,
    checked_sb3_kwargs,
    require_room_for_heads,
)
from sb3_recurrent.policies.stacks import ACTOR, CRITIC, DISTRIBUTIONS, Replayed, Stacks
from sb3_recurrent.policies.value_scale import ValueScale
from sb3_recurrent.prediction import DroppedStateWatch, predict_in_torch
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.distributions import ActionDistribution, FromSb3, Noise, Squashed, StateDependentGaussian
from sb3_recurrent.spaces.observations import ObservationAdapter
from sb3_recurrent.stock import StandIns, Watch
from sb3_recurrent.torch_modes import evaluation_mode

SelfPolicy = TypeVar("SelfPolicy", bound="RecurrentActorCriticPolicy")

_SWITCHES = ("normalize_observations", "scale_actions", "predict_reward")
POLICY_OPTIONS = SB3_OPTIONS + MEMORY_OPTIONS + _SWITCHES
_STOCK_DISTRIBUTIONS = (
    sb3_distributions.CategoricalDistribution,
    sb3_distributions.DiagGaussianDistribution,
    sb3_distributions.StateDependentNoiseDistribution,
    sb3_distributions.MultiCategoricalDistribution,
    sb3_distributions.BernoulliDistribution,
)


class Decision(NamedTuple):
    """What `act` returns, for one step of `E` environments."""

    actions: Tensor
    """`[E, A]`, with categories counted from 0 and continuous values unclipped."""
    values: Tensor
    """`[E, 1]`."""
    log_probs: Tensor
    """`[E]`."""
    states: RNNStates
    """The memories' states after this step."""


class _Terms(NamedTuple):
    values: Tensor
    log_prob: Tensor
    entropy: Tensor


class Evaluation(_Terms):
    """What `evaluate_sequences` returns. It unpacks as `values, log_prob, entropy`: `[N]` of each, for a batch's steps."""

    auxiliary_losses: Mapping[str, Tensor] = MappingProxyType({})
    """The policy's further terms for the loss, by name."""

    @classmethod
    def of(cls, distribution: ActionDistribution, values: Tensor, actions: Tensor) -> "Evaluation":
        """Evaluate `actions` under `distribution`. An entropy that has no closed form is estimated by `-log_prob`."""
        log_prob, entropy = distribution.log_prob(actions), distribution.entropy()
        return cls(values.flatten(), log_prob, -log_prob if entropy is None else entropy)


class RecurrentActorCriticPolicy(ContribMethods, ActorCriticPolicy):  # type: ignore[misc]
    """An actor and a critic that remember: extractor, memory, then heads.

    It takes the arguments of SB3's `ActorCriticPolicy`, and:

    - `memory`: `"lstm"`, `"gru"`, `"ln_lstm"`, `"linear"`, `"transformer"`, `"sums"`, `"none"`, or a `Memory` subclass.
      A list of them puts several memories side by side.
    - `memory_kwargs`: `hidden_size`, `n_layers`, `init`, and what the kind adds.
    - `critic_memory`: `"separate"`; `"shared"` (both losses train it); `"detached"` (only the actor's does); `"none"`.
    - `reset_memory`: whether an episode's start clears the memory.
    - `critic_only_keys`: keys of a Dict observation that only the critic sees.
    - `normalize_observations`: standardise Box observations, except large images, by statistics that the policy keeps.
    - `scale_actions`: let the network's continuous actions from -1 to 1 stand for the range between the space's bounds.
    - `previous_action`, `clock`: give the memory the last action, or the time since the episode began, as further inputs.
    - `action_momentum`: the share of the previous continuous action that is at first added to the next one's mean.
    - `encoder_size`: the width of a layer before the memory, whose output the heads read too.
    - `predict_reward`: also train the actor to predict the reward of its action.

    sb3-contrib's `lstm_hidden_size`, `n_lstm_layers`, `lstm_kwargs`, `shared_lstm` and `enable_critic_lstm` work too.

    `forward`, `get_distribution`, `predict_values` and `evaluate_actions` take what sb3-contrib's do: `B` runs of equal
    length, one after another, a state for each, and a flag for each step that starts an episode.
    """

    _default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    _default_memory: ClassVar[str] = "lstm"
    critic: Any
    _outermost_kwargs: dict[str, Any] | None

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
        kwargs = dict(zip(SB3_OPTIONS + CONTRIB_OPTIONS, args, strict=False), **kwargs)
        known_names("`policy_kwargs` key", kwargs, POLICY_OPTIONS)
        is_on = {name: flag(name, kwargs.get(name, False)) for name in _SWITCHES}
        self._given_kwargs = kwargs
        self._options = options = MemoryOptions.from_policy_kwargs(kwargs, self._default_memory, training_span)
        sb3_kwargs = checked_sb3_kwargs({"features_extractor_class": self._default_extractor} | kwargs, options)
        observations = ObservationAdapter(
            observation_space,
            sb3_kwargs.get("normalize_images", True),
            standardize=is_on["normalize_observations"],
        )
        actions = ActionAdapter(action_space, is_on["scale_actions"] or sb3_kwargs.get("squash_output", False))
        check_spaces(observations, actions, sb3_kwargs, options)

        self._actor_space = observations.network_space(without=options.critic_only_keys)
        self._action_code_size = actions.code_size
        self._n_deviations = sum(actions.continuous_widths) if actions.is_mixed else None
        super().__init__(observations.network_space(), actions.sb3_space, lr_schedule, **sb3_kwargs)
        self._finish_building(lr_schedule)
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_adapter, self.action_adapter = observations, actions
        self._squash_output = self.squash_output  # A subclass's `_build` may have set it.
        self.value_scale = ValueScale(is_balanced=normalize_value == "balanced") if normalize_value else None
        if normalize_value == "balanced":
            nn.init.zeros_(self.value_net.weight)  # Random first values would drown small rewards.
            nn.init.zeros_(self.value_net.bias)
        if is_on["predict_reward"]:
            self.reward_predictor = RewardPredictor(self.mlp_extractor.latent_dim_pi, actions.code_size)
            self.optimizer.param_groups[0]["params"] += self.reward_predictor.parameters()
        if options.action_momentum is not None:
            # Only continuous actions start with any. Discrete ones may learn to repeat themselves.
            weights = [0.0 if part.choices else options.action_momentum for part in actions.parts.values()]
            widths = [part.n_outputs for part in actions.parts.values()]
            self.action_momentum = nn.Parameter(torch.tensor(np.repeat(weights, widths).tolist()))
            self.optimizer.param_groups[0]["params"].append(self.action_momentum)
        self.requires_masks = requires_masks
        self.lstm_kwargs = kwargs.get("lstm_kwargs") or {}
        if self.use_sde:
            self.reset_noise()  # SB3's first draw is part of a graph, which would keep the policy from being copied.

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        # SB3 makes the actor's first, then the critic's if it has its own.
        space = self._actor_space if self.features_extractor is None else self.observation_space
        return extractor_for(self.features_extractor_class, space)(space, **self.features_extractor_kwargs)

    def _build_memories(self) -> None:
        if hasattr(self, "actor_memory"):  # Scripts call `_build` again for new heads.
            return
        mode, critic_inputs = self._options.critic, self.vf_features_extractor.features_dim
        self.actor_memory = self._options.build(self.features_dim, self._action_code_size)
        self.lstm_output_dim = self.actor_memory.output_size
        self.critic_memory = self._options.build(critic_inputs, self._action_code_size) if mode == "separate" else None
        self.critic = nn.Linear(critic_inputs, self.lstm_output_dim) if mode == "none" else None

    @cached_property
    def lstm_output_dim(self) -> int:
        """The width of the heads' input. A subclass's own `_build` may ask for it before there is a memory."""
        self._build_memories()
        return self.actor_memory.output_size

    def _build(self, lr_schedule: Schedule) -> None:
        self._build_memories()
        super()._build(lr_schedule)
        self._stock_optimizer = self.optimizer
        if self._n_deviations is not None:
            # SB3 took a mixed space's head for one Gaussian, and gave the logits deviations too.
            del self.log_std
            if self._n_deviations:
                self.log_std = nn.Parameter(torch.full((self._n_deviations,), float(self.log_std_init)))
            self.optimizer.param_groups[0]["params"] = list(self.parameters())

    def _finish_building(self, lr_schedule: Schedule) -> None:
        """Supply what a subclass's `_build` leaves out, since in sb3-contrib the LSTMs and the optimizer come after it."""
        had_memories, optimizer = hasattr(self, "actor_memory"), vars(self).get("optimizer")
        is_stock = optimizer is vars(self).pop("_stock_optimizer", None)
        self._build_memories()
        if optimizer is None or not had_memories:
            self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        elif is_stock and len(optimizer.param_groups) == 1:
            optimizer.param_groups[0]["params"] = list(self.parameters())

    def _build_mlp_extractor(self) -> None:
        require_room_for_heads(self.lstm_output_dim, self.net_arch)
        self.mlp_extractor = MlpExtractor(self.lstm_output_dim, self.net_arch, self.activation_fn, self.device)

    @property
    def memories(self) -> list[Memory]:
        """The actor's memory, and the critic's if it has its own."""
        return called_if_needed([memory for memory in (self.actor_memory, self.critic_memory) if memory is not None])

    @property
    def _squash_output(self) -> bool:
        """SB3's switch for actions from -1 to 1, which a subclass with a squashed distribution sets by hand."""
        return vars(self)["_squash_output"]

    @_squash_output.setter
    def _squash_output(self, is_on: bool) -> None:
        vars(self)["_squash_output"] = is_on
        if is_on and hasattr(self, "action_adapter"):
            self.action_adapter = ActionAdapter(self.action_space, is_squashed=True).to(self.device)

    @property
    def reset_memory(self) -> bool:
        """Whether an episode's start clears the memory."""
        return self._options.reset

    @property
    def predicts_reward(self) -> bool:
        return isinstance(getattr(self, "reward_predictor", None), RewardPredictor)

    @property
    def critic_only_keys(self) -> tuple[str, ...]:
        return self._options.critic_only_keys

    def critic_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that no action depends on."""
        extractor = None if self.share_features_extractor else self.vf_features_extractor
        modules = [extractor, self.critic_memory, self.critic, getattr(self.mlp_extractor, "value_net", None), self.value_net]
        return [parameter for module in modules if module is not None for parameter in module.parameters()]

    # Collection: one step of each environment.

    def initial_states(self, n_envs: int) -> RNNStates:
        """Return the states of empty memories."""
        device = self.device
        states = [tuple(part.detach().to(device) for part in memory.initial_state(n_envs)) for memory in self.memories]
        return RNNStates(states[0], states[-1])

    def reset_states(self, states: RNNStates, episode_starts: np.ndarray, initial: RNNStates) -> RNNStates:
        """Return `states`, with `initial` for the environments whose episode starts now."""
        if not (self.reset_memory and episode_starts.any()):
            return states
        starts = torch.as_tensor(episode_starts, dtype=torch.bool, device=initial.pi[0].device)
        pi = reset_where(starts, initial.pi, states.pi)
        return RNNStates(pi, pi if self.critic_memory is None else reset_where(starts, initial.vf, states.vf))

    def act(self, obs: Any, states: RNNStates, masks: Tensor | None, noise: Noise) -> Decision:
        """Sample one step's actions. `states` has already been reset where an episode starts."""
        actor_input, critic_input, states = self._step_memories([memory.step for memory in self.memories], obs, states)
        distribution = self.action_distribution(actor_input, masks)
        actions = distribution.sample(noise)
        return Decision(
            actions, self._values(critic_input), distribution.log_prob(actions), self._remember_in_both(states, actions)
        )

    def step_actor(self, obs: Any, state: State, masks: Tensor | None = None) -> tuple[ActionDistribution, State]:
        """Run the actor alone for one step, and return its distribution and next state. It needs no critic-only keys."""
        refuse_own_methods(self, "Exporting or tracing")
        memory_output, state = self.memories[0].step(self._actor_features(obs), state)
        return self.action_distribution(memory_output, masks), state

    def remember_action(self, state: State, actions: Tensor) -> State:
        """Return the state after a step, with the actions `[E, A]` that were then chosen, if `previous_action` is on."""
        return (*state[:-1], self.action_adapter.code(actions).unsqueeze(0)) if self._options.previous_action else state

    def _remember_in_both(self, states: RNNStates, actions: Tensor) -> RNNStates:
        if not self._options.previous_action:
            return states
        pi = self.remember_action(states.pi, actions)
        return RNNStates(pi, (*states.vf[:-1], pi[-1]))

    def step_critic(self, obs: Any, state: State) -> Tensor:
        """Run the critic alone for one step, and return the values `[E, 1]`."""
        features = self._features(obs)[1]
        return self._values(self._critic_input(features, lambda: self.memories[-1].step(features, state)[0]))

    @torch.no_grad()
    def draw_noise(self, n_envs: int, generator: torch.Generator) -> Noise:
        """Return the randomness for `act`, with fresh exploration matrices under gSDE."""
        if not isinstance(self.action_dist, sb3_distributions.StateDependentNoiseDistribution):
            return Noise(generator)
        if self._has_own_distribution():
            self.reset_noise(n_envs)
        std = self.action_dist.get_std(self.log_std)
        return Noise(generator, std.new_empty(n_envs, *std.shape).normal_(generator=generator).mul_(std))

    def _step_memories(self, steps: Sequence[Step], obs: Any, states: RNNStates) -> tuple[Tensor, Tensor, RNNStates]:
        """Return the inputs of the actor's and the critic's heads, and the next states. `steps` steps each memory."""
        actor_features, critic_features = self._features(obs)
        actor_output, pi = steps[0](actor_features, states.pi)
        critic_output, vf = (actor_output, pi) if len(steps) == 1 else steps[1](critic_features, states.vf)
        return actor_output, self._critic_input(critic_features, lambda: critic_output), RNNStates(pi, vf)

    # Training: whole sequences.

    def evaluate_sequences(self, batch: SequenceBatch) -> Evaluation:
        """Replay a batch with the current weights. PPO, A2C and ACKTR train through this method."""
        stacks, compute_features = self._compiled()
        features = compute_features(batch.observations)
        inputs = {ACTOR: self._memory_input(features[0], batch), CRITIC: features[1]}
        if self.critic_memory is not None:
            inputs[CRITIC] = self._memory_input(features[1], batch)
        actor, critic = stacks.replay(inputs, batch.states, batch.lengths)
        log_prob, entropy = stacks.log_prob_and_entropy(self._replayed_distribution(actor, batch), batch.actions)
        evaluation = Evaluation(self._replayed_values(critic).flatten(), log_prob, -log_prob if entropy is None else entropy)
        evaluation.auxiliary_losses = self._auxiliary_losses(actor, batch)
        return evaluation

    def replay_actor(self, batch: SequenceBatch, twice_differentiable: bool = False) -> ActionDistribution:
        """Replay a batch through the actor alone, and return its distribution at each step.

        `twice_differentiable` loops over the memory's `step`, since its faster ways have no second derivative.
        """
        x = self._memory_input(self._actor_features(batch.observations), batch)
        if twice_differentiable:
            actor = Replayed(Memory.unroll(self.memories[0], x, batch.states.pi, batch.lengths)[0])
        else:
            (actor,) = self._compiled()[0].replay({ACTOR: x}, batch.states, batch.lengths)
        return self._replayed_distribution(actor, batch)

    def replay_critic(self, batch: SequenceBatch) -> Tensor:
        """Replay a batch through the critic alone, and return the values `[N]`."""
        features = self._features(batch.observations)[1]
        x = self._memory_input(features, batch) if self.critic is None else features
        (critic,) = self._compiled()[0].replay({CRITIC: x}, batch.states, batch.lengths)
        return self._replayed_values(critic).squeeze(1)

    def final_states(self, batch: SequenceBatch) -> RNNStates:
        """Return the states after each sequence's last step."""
        runs = zip(self.memories, self._features(batch.observations), batch.states, strict=False)
        finals = [
            memory.unroll(self._memory_input(features, batch), state, batch.lengths)[1] for memory, features, state in runs
        ]
        return RNNStates(finals[0], finals[-1])

    def _compiled(self) -> tuple[Stacks, Callable[[Any], tuple[Tensor, Tensor]]]:
        """Return the memories and heads, and `_features`, with kernels in place of the modules that are stock."""

        def build(watch: Watch) -> Any:
            self._add_to(watch, *self.children())
            return Stacks(self, Layers(load_compiled)), fastest_features(self)

        # `torch.compile` cannot trace kernels.
        compiled = None if torch.compiler.is_compiling() else self._stand_ins.get(("replay", self.training), build)[0]
        return compiled or (Stacks(self, Layers(lambda name: None)), self._features)

    def _add_to(self, watch: Watch, *modules: Any) -> None:
        """Have the watch notice a change to the policy itself, or to these of its modules."""
        watch.add(self)
        for kind in type(self.action_dist), *DISTRIBUTIONS:
            watch.add_classes(kind)
        watch.add_sizes(vars(self.action_dist))
        watch.add_trees(*modules)

    @cached_property
    def _stand_ins(self) -> StandIns:
        return StandIns()

    def _memory_input(self, features: Tensor, batch: SequenceBatch) -> Tensor:
        """With `previous_action`, append each step's action. The memory passes it on one step late."""
        return torch.cat([features, self.action_adapter.code(batch.actions)], 1) if self._options.previous_action else features

    def _replayed_distribution(self, actor: Replayed, batch: SequenceBatch) -> ActionDistribution:
        masks = batch.fields.get("action_masks")
        if actor.latent is None or actor.head is None:
            return self.action_distribution(actor.memory, masks)
        return self._distribution(self._with_momentum(actor.head, actor.memory), actor.latent, masks)

    def _replayed_values(self, critic: Replayed) -> Tensor:
        if critic.head is None:
            return self._values(self._critic_input(critic.memory, lambda: critic.memory))
        return self._in_reward_units(critic.head)

    def _auxiliary_losses(self, actor: Replayed, batch: SequenceBatch) -> dict[str, Tensor]:
        losses = [loss for loss in auxiliary_losses_of(self) if batch.fields.keys() >= set(loss.fields)]
        if not losses:
            return {}
        latent = self.mlp_extractor.forward_actor(actor.memory) if actor.latent is None else actor.latent
        action_codes = self.action_adapter.code(batch.actions)
        return {loss.name: loss(latent.clone(), action_codes, batch) for loss in losses}  # Each may change it in place.

    # Before the memory: features. After it: heads.

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """Return the features of raw observations: one tensor, or a pair if actor and critic each have an extractor."""
        encoded = self.observation_adapter.encode(obs)
        if self.share_features_extractor:
            return (self.features_extractor if features_extractor is None else features_extractor)(encoded)
        return self.pi_features_extractor(self._actor_view(encoded)), self.vf_features_extractor(encoded)

    def _features(self, obs: Any) -> tuple[Tensor, Tensor]:
        """Return the actor's features and the critic's."""
        features = self.extract_features(obs)
        return (features, features) if self.share_features_extractor else features

    def _actor_features(self, obs: Any) -> Tensor:
        if self.critic_only_keys:
            return self.pi_features_extractor(self.observation_adapter.encode(self._actor_view(obs)))
        return self._features(obs)[0]

    @torch.no_grad()
    def _has_finite_features(self, obs: Any) -> bool:
        """Return whether the extractors cope with a batch of arrays that holds NaN or infinity, as by `nan_to_num`."""
        if own_methods(self):  # Its own `forward` is judged later, by its output.
            return True
        tensors = as_tensors(obs, self.device)
        with evaluation_mode(self):
            lacks_keys = any(key not in obs for key in self.critic_only_keys)
            features = [self._actor_features(tensors)] if lacks_keys else self._features(tensors)
        return all(part.isfinite().all() for part in features)

    def _actor_view(self, obs: Any) -> Any:
        hidden = self.critic_only_keys
        return {key: part for key, part in obs.items() if key not in hidden} if hidden else obs

    def action_distribution(self, memory_output: Tensor, masks: Tensor | None) -> ActionDistribution:
        """Return the distribution over legal actions, given the output `[N, F]` of the actor's memory."""
        latent = self.mlp_extractor.forward_actor(memory_output)
        if self._has_own_distribution():
            if masks is not None:
                raise ValueError("A custom SB3 distribution cannot be masked. Override `action_distribution` instead.")
            own = copy.copy(self._get_action_dist_from_latent(latent))  # SB3 refills one object for every call.
            return FromSb3(own, is_scalar=isinstance(self.action_space, spaces.Discrete))
        return self._distribution(self._with_momentum(self.action_net(latent), memory_output), latent, masks)

    def _with_momentum(self, outputs: Tensor, memory_output: Tensor) -> Tensor:
        """With `action_momentum`, add a learned share of the previous action, which ends the memory's output.

        Noise that is drawn afresh at each step averages out before it has moved anything heavy. This makes it last.
        """
        if self._options.action_momentum is None:
            return outputs
        return outputs + self.action_momentum * memory_output.detach()[:, -outputs.shape[1] :]

    def _distribution(self, outputs: Tensor, latent: Tensor, masks: Tensor | None) -> ActionDistribution:
        sde = self.action_dist
        if not isinstance(sde, sb3_distributions.StateDependentNoiseDistribution):
            return self.action_adapter.distribution(outputs, getattr(self, "log_std", None), masks)
        gaussian = StateDependentGaussian(outputs, latent, sde.get_std(self.log_std), sde.epsilon)
        return gaussian if sde.bijector is None else Squashed(gaussian, sde.bijector)

    def _overrides(self, method: str) -> bool:
        return overrides(self, method)

    def _has_own_distribution(self) -> bool:
        is_overridden = overrides(self, "_get_action_dist_from_latent")
        is_patched = any(map(inspect.isroutine, vars(self.action_dist).values()))
        has_own_noise = self.use_sde and overrides(self, "reset_noise")
        return is_overridden or is_patched or has_own_noise or type(self.action_dist) not in _STOCK_DISTRIBUTIONS

    def _critic_input(self, features: Tensor, memory_output: Callable[[], Tensor]) -> Tensor:
        """Return what the critic's head reads, by the option `critic_memory`. A critic with no memory runs none."""
        if self.critic is not None:
            return self.critic(features)
        return memory_output().detach() if self._options.critic == "detached" else memory_output()

    def _values(self, critic_input: Tensor) -> Tensor:
        return self._in_reward_units(self.value_net(self.mlp_extractor.forward_critic(critic_input)))

    def _in_reward_units(self, values: Tensor) -> Tensor:
        return values if self.value_scale is None else self.value_scale(values)

    # Using a trained policy.

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """Return the action for one observation or a batch of them, and the state to pass to the next call."""
        if own_methods(self):
            return ContribAdapter(self).predict(observation, state, episode_start, deterministic, action_masks)
        return predict_in_torch(self, observation, state, episode_start, deterministic, action_masks)

    def _choose(self, distribution: ActionDistribution, n_rows: int, deterministic: bool) -> Tensor:
        return distribution.mode() if deterministic else distribution.sample(self._prediction_noise(n_rows))

    def _prediction_noise(self, n_rows: int) -> Noise:
        if not self.use_sde:
            return Noise()
        sde: Any = self.action_dist
        exploration = sde.exploration_matrices if len(sde.exploration_matrices) == n_rows else sde.exploration_mat
        return Noise(exploration=exploration.to(self.log_std.device))

    @cached_property
    def _dropped_state_watch(self) -> DroppedStateWatch:
        return DroppedStateWatch()

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        batch, is_batch = self.observation_adapter.to_batch(observation, is_cleaned=self._has_finite_features)
        return as_tensors(batch, self.device), is_batch

    @torch.no_grad()
    def reset_noise(self, n_envs: int = 1) -> None:
        """Draw the gSDE noise that `predict` and `forward` use. Collection has its own."""
        super().reset_noise(n_envs)

    def save(self, path: File) -> None:
        """Save the policy alone. If saving fails, a file that was at `path` is untouched."""
        write_policy(path, self._get_constructor_parameters(), self.state_dict())

    @classmethod
    def load(
        cls: type[SelfPolicy], path: File, device: torch.device | str = "auto", *, allow_code: bool = False
    ) -> SelfPolicy:
        """Open the file of `save`. No code from it runs, unless `allow_code` is true."""
        arguments, weights = read_policy(path, allow_code)
        policy = cls(**arguments)
        policy.load_state_dict(weights)
        return policy.to(get_device(device))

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


class RecurrentActorCriticCnnPolicy(RecurrentActorCriticPolicy):
    """For images, read by SB3's `NatureCNN`."""

    _default_extractor = NatureCNN


class RecurrentMultiInputActorCriticPolicy(RecurrentActorCriticPolicy):
    """For Dict and Tuple observations, read by SB3's `CombinedExtractor`."""

    _default_extractor = CombinedExtractor


class MlpLnLstmPolicy(RecurrentActorCriticPolicy):
    """`MlpLstmPolicy` with layer normalisation inside the cell."""

    _default_memory = "ln_lstm"


class CnnLnLstmPolicy(RecurrentActorCriticCnnPolicy):
    """`CnnLstmPolicy` with layer normalisation inside the cell."""

    _default_memory = "ln_lstm"


count_as_sb3_contribs(RecurrentActorCriticPolicy, RecurrentActorCriticCnnPolicy, RecurrentMultiInputActorCriticPolicy)


def overrides(policy: RecurrentActorCriticPolicy, method: str) -> bool:
    """Return whether a subclass, or an assignment to the policy itself, has replaced this method."""
    return method in vars(policy) or getattr(type(policy), method) is not getattr(RecurrentActorCriticPolicy, method)
