"""The actor-critic policy: observation, features, memory, heads.

It runs in two ways. `act` takes one step `[E, ...]` of each environment, in collection. `evaluate_sequences` replays the
steps `[N, ...]` of whole sequences, in training. The actor's half is in `actor.py`, and `sb3_base.py` builds the modules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import Tensor, nn

from sb3_recurrent.batches import Decision, Evaluation, RNNStates, SequenceBatch
from sb3_recurrent.contrib.mixins import ContribMethods
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.kernels.layers import Layers
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import Step
from sb3_recurrent.policies.auxiliary_losses import auxiliary_losses_of
from sb3_recurrent.policies.features import fastest_features
from sb3_recurrent.policies.sb3_base import ActorCriticBase
from sb3_recurrent.policies.stacks import ACTOR, CRITIC, Replayed, Stacks, watch_policy
from sb3_recurrent.spaces.distributions import ActionDistribution, Noise
from sb3_recurrent.stock import Watch


class RecurrentActorCriticPolicy(ContribMethods, ActorCriticBase):  # type: ignore[misc]
    """An actor and a critic that remember: extractor, memory, then heads.

    It takes the arguments of SB3's `ActorCriticPolicy`, and:

    - `memory`: `"lstm"`, `"gru"`, `"ln_lstm"`, `"linear"`, `"transformer"`, `"sums"`, `"none"`, or a `Memory` subclass.
      A list of them puts several memories side by side.
    - `memory_kwargs`: `hidden_size`, `n_layers`, `init`, and what the kind adds.
    - `critic_memory`: `"separate"`; `"shared"` (both losses train it); `"detached"` (only the actor's does); `"none"`.
    - `reset_memory`: whether an episode's start clears the memory.
    - `critic_only_keys`: keys of a Dict observation that only the critic sees.
    - `normalize_observations`: standardise Box observations, except large images, by statistics that the policy keeps.
      `"floats"` also leaves out Boxes of whole numbers.
    - `scale_actions`: let the network's continuous actions from -1 to 1 stand for the range between the space's bounds.
      With `"log"`, wide ranges around 0 are on a logarithmic scale.
    - `previous_action`, `clock`: give the memory the last action, or the time since the episode began, as further inputs.
      `clock="start"` only marks the first step.
    - `action_momentum`: the share of the previous continuous action that is at first added to the next one's mean.
    - `observation_change`: give the memory the features' standardised change since the last step as a further input.
      `observation_change="smooth"` fades it out for the features that jump about.
    - `action_history`: keep for each action whether, how often and how lately it was taken, and let that move its logit.
    - `rewind_memory`: in play, wind the memory back whenever it is as old as the longest episode of training.
    - `encoder_size`: the width of a layer before the memory, whose output the heads read too.
    - `predict_reward`: also train the actor to predict the reward of its action.

    sb3-contrib's `lstm_hidden_size`, `n_lstm_layers`, `lstm_kwargs`, `shared_lstm` and `enable_critic_lstm` work too.

    `forward`, `get_distribution`, `predict_values` and `evaluate_actions` take what sb3-contrib's do: `B` runs of equal
    length, one after another, a state for each, and a flag for each step that starts an episode.
    """

    # Collection: one step of each environment.

    def act(self, obs: Any, states: RNNStates, masks: Tensor | None, noise: Noise) -> Decision:
        """Sample one step's actions. `states` has already been reset where an episode starts."""
        actor_input, critic_input, states = self._step_memories([memory.step for memory in self.memories], obs, states)
        distribution = self.action_distribution(actor_input, masks)
        actions = distribution.sample(noise)
        values = self._values(critic_input)
        return Decision(actions, values, distribution.log_prob(actions), self.remember_in_both(states, actions))

    def step_critic(self, obs: Any, state: State) -> Tensor:
        """Run the critic alone for one step, and return the values `[E, 1]`."""
        features = self.extract_feature_pair(obs)[1]
        return self._values(self._critic_input(features, lambda: self.memories[-1].step(features, state)[0]))

    def _step_memories(self, steps: Sequence[Step], obs: Any, states: RNNStates) -> tuple[Tensor, Tensor, RNNStates]:
        """Return the inputs of the actor's and the critic's heads, and the next states. `steps` steps each memory."""
        actor_features, critic_features = self.extract_feature_pair(obs)
        actor_output, pi = steps[0](actor_features, states.pi)
        critic_output, vf = (actor_output, pi) if len(steps) == 1 else steps[1](critic_features, states.vf)
        return actor_output, self._critic_input(critic_features, lambda: critic_output), RNNStates(pi, vf)

    # The parts, in the order in which an observation passes them.

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """Return the features of raw observations: one tensor, or a pair if actor and critic each have an extractor."""
        if self.share_features_extractor:
            return super().extract_features(obs, features_extractor)
        encoded = self.observation_adapter.encode(obs)
        return self.pi_features_extractor(self._actor_view(encoded)), self.vf_features_extractor(encoded)

    def extract_actor_features(self, obs: Any) -> Tensor:
        if self.critic_only_keys:  # The observation may lack them, so the critic's extractor cannot run.
            return self.pi_features_extractor(self.observation_adapter.encode(self._actor_view(obs)))
        return self.extract_feature_pair(obs)[0]

    @property
    def memories(self) -> list[Memory]:
        """The actor's memory, and the critic's if it has its own."""
        return self._called_if_needed([memory for memory in (self.actor_memory, self.critic_memory) if memory is not None])

    def _critic_input(self, features: Tensor, memory_output: Callable[[], Tensor]) -> Tensor:
        """Return what the critic's head reads, by the option `critic_memory`. A critic with no memory runs none."""
        if self.critic is not None:
            return self.critic(features)
        return memory_output().detach() if self.critic_mode == "detached" else memory_output()

    def _values(self, critic_input: Tensor) -> Tensor:
        return self._in_reward_units(self.value_net(self.mlp_extractor.forward_critic(critic_input)))

    def _in_reward_units(self, values: Tensor) -> Tensor:
        return values if self.value_scale is None else self.value_scale(values)

    def critic_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that no action depends on."""
        extractor = None if self.share_features_extractor else self.vf_features_extractor
        modules = [extractor, self.critic_memory, self.critic, getattr(self.mlp_extractor, "value_net", None), self.value_net]
        return [parameter for module in modules if module is not None for parameter in module.parameters()]

    # Training: whole sequences. `Stacks` runs the same memories and heads, with kernels in place of stock modules.

    def evaluate_sequences(self, batch: SequenceBatch) -> Evaluation:
        """Replay a batch with the current weights. PPO, A2C and ACKTR train through this method."""
        stacks, extract_feature_pair = self._compiled()
        actor_features, critic_features = extract_feature_pair(batch.observations)
        inputs = {ACTOR: self.memory_input(actor_features, batch), CRITIC: critic_features}
        if self.critic_memory is not None:
            inputs[CRITIC] = self.memory_input(critic_features, batch)
        actor, critic = stacks.replay(inputs, batch, with_terms=True)
        values = critic.terms[0] if critic.terms else self._replayed_values(critic).flatten()
        if actor.terms:
            evaluation = Evaluation(values, *actor.terms)
        else:
            evaluation = Evaluation.of(self._replayed_distribution(actor, batch), values, batch.actions)
        evaluation.auxiliary_losses = self._auxiliary_losses(actor, batch)
        return evaluation

    def replay_actor(self, batch: SequenceBatch, twice_differentiable: bool = False) -> ActionDistribution:
        """Replay a batch through the actor alone, and return its distribution at each step.

        `twice_differentiable` loops over the memory's `step`, since its faster ways have no second derivative.
        """
        features = self.extract_actor_features(batch.observations)
        if twice_differentiable:
            ((memory_output, _),) = self.unroll_memories([features], batch, by_steps=True)
            return self.action_distribution(memory_output, batch.fields.get("action_masks"))
        stacks, _ = self._compiled()
        (actor,) = stacks.replay({ACTOR: self.memory_input(features, batch)}, batch)
        return self._replayed_distribution(actor, batch)

    def replay_critic(self, batch: SequenceBatch) -> Tensor:
        """Replay a batch through the critic alone, and return the values `[N]`."""
        features = self.extract_feature_pair(batch.observations)[1]
        x = self.memory_input(features, batch) if self.critic is None else features
        stacks, _ = self._compiled()
        (critic,) = stacks.replay({CRITIC: x}, batch)
        return self._replayed_values(critic).squeeze(1)

    def replay_by_steps(self, batch: SequenceBatch) -> tuple[ActionDistribution, Tensor]:
        """Return the distribution and the values `[N]` of a batch, by a call of each module and without any kernel."""
        features = self.extract_feature_pair(batch.observations)
        outputs = [output for output, _ in self.unroll_memories(features, batch, by_steps=True)]
        distribution = self.action_distribution(outputs[0], batch.fields.get("action_masks"))
        return distribution, self._values(self._critic_input(features[1], lambda: outputs[-1])).flatten()

    def final_states(self, batch: SequenceBatch) -> RNNStates:
        """Return the states after each sequence's last step."""
        states = [state for _, state in self.unroll_memories(self.extract_feature_pair(batch.observations), batch)]
        return RNNStates(states[0], states[-1])

    def _compiled(self) -> tuple[Stacks, Callable[[Any], tuple[Tensor, Tensor]]]:
        """Return the memories and heads, and `extract_feature_pair`, with kernels in place of the modules that are stock."""

        def build(watch: Watch) -> Any:
            watch_policy(watch, self, *self.children())
            layers = Layers(load_compiled)
            return Stacks(self, layers), fastest_features(self, layers)

        # `torch.compile` cannot trace kernels.
        compiled = None if torch.compiler.is_compiling() else self.stand_ins.get(("replay", self.training), build)[0]
        return compiled or (Stacks(self, Layers(lambda name: None)), self.extract_feature_pair)

    def _replayed_distribution(self, actor: Replayed, batch: SequenceBatch) -> ActionDistribution:
        masks = batch.fields.get("action_masks")
        if actor.latent is None or actor.head is None:
            return self.action_distribution(actor.memory, masks)
        return self.distribution_from(self._with_past_actions(actor.head, actor.memory), actor.latent, masks)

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


RecurrentActorCriticPolicy._count_as_sb3_contribs(RecurrentActorCriticCnnPolicy, RecurrentMultiInputActorCriticPolicy)
