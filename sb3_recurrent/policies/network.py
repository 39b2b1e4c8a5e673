"""The policy's computation: one step in collection, whole sequences in training."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn

from sb3_recurrent.batches import RNNStates, SequenceBatch
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import Step, reset_where
from sb3_recurrent.policies.compiled_heads import CompiledHeads, Head
from sb3_recurrent.policies.construction import PolicyModules
from sb3_recurrent.policies.distributions import ActionDistribution, FromSb3, Noise, Squashed, StateDependentGaussian

_STOCK_DISTRIBUTIONS = (
    sb3_distributions.CategoricalDistribution,
    sb3_distributions.DiagGaussianDistribution,
    sb3_distributions.StateDependentNoiseDistribution,
    sb3_distributions.MultiCategoricalDistribution,
    sb3_distributions.BernoulliDistribution,
)


class Decision(NamedTuple):
    """One step of `E` environments."""

    actions: Tensor
    values: Tensor
    log_probs: Tensor
    states: RNNStates


class Evaluation(NamedTuple):
    """`[N]` of each, for a batch's real steps. Where the entropy has no closed form it is estimated by `-log_prob`."""

    values: Tensor
    log_prob: Tensor
    entropy: Tensor


class PolicyNetwork(PolicyModules):
    _training_heads: CompiledHeads | None = None

    @contextmanager
    def _compiled_for_training(self) -> Iterator[None]:
        """Look at the heads once for a whole update, rather than for each minibatch."""
        self._training_heads = self._compile_heads()
        try:
            yield
        finally:
            del self._training_heads

    def initial_states(self, n_envs: int) -> RNNStates:
        device = self.device
        states = [tuple(part.detach().to(device) for part in memory.initial_state(n_envs)) for memory in self.memories]
        return RNNStates(states[0], states[-1])

    def reset_states(self, states: RNNStates, episode_starts: np.ndarray, initial: RNNStates) -> RNNStates:
        """`states`, with `initial` for the environments whose episode starts now."""
        if not (self.reset_memory and episode_starts.any()):
            return states
        starts = torch.as_tensor(episode_starts, dtype=torch.bool, device=initial.pi[0].device)
        pi = reset_where(starts, initial.pi, states.pi)
        return RNNStates(pi, pi if self.critic_memory is None else reset_where(starts, initial.vf, states.vf))

    def act(self, obs: Any, states: RNNStates, masks: Tensor | None, noise: Noise) -> Decision:
        """Sample one step's actions, from states that have been reset where they should be."""
        recalled, critic_input, states = self._step_memories([memory.step for memory in self.memories], obs, states)
        distribution = self.action_distribution(recalled, masks)
        actions = distribution.sample(noise)
        return Decision(actions, self._values(critic_input), distribution.log_prob(actions), states)

    def step_actor(self, obs: Any, state: State, masks: Tensor | None = None) -> tuple[ActionDistribution, State]:
        """One step of the actor alone, which needs no critic-only keys."""
        recalled, state = self.actor_memory.step(self._actor_features(obs), state)
        return self.action_distribution(recalled, masks), state

    def step_critic(self, obs: Any, state: State) -> Tensor:
        """The values `[E, 1]` of one step, from the critic's state."""
        return self._step_critic(self.memories[-1].step, obs, state)

    def evaluate_sequences(self, batch: SequenceBatch) -> Evaluation:
        """Replay a batch with the current weights. This is the one method that PPO and A2C train through."""
        features, memories = self._features(batch.observations), self.memories
        n = len(memories)
        recalled = type(memories[0]).unroll_many(memories, features[:n], batch.states[:n], batch.lengths)
        critic_input = self._critic_input(features[1], recalled[0]) if n == 1 else recalled[1]
        distribution, values = self._read_heads(recalled[0], critic_input, batch.fields.get("action_masks"))
        log_prob, entropy = distribution.log_prob(batch.actions), distribution.entropy()
        return Evaluation(values.squeeze(1), log_prob, -log_prob if entropy is None else entropy)

    def replay_actor(self, batch: SequenceBatch, twice_differentiable: bool = False) -> ActionDistribution:
        """The actor's half of `evaluate_sequences`. Fused kernels have no second derivative; a loop over `step` does."""
        memory, features = self.actor_memory, self._actor_features(batch.observations)
        if twice_differentiable:
            recalled, _ = Memory.unroll(memory, features, batch.states.pi, batch.lengths)
        else:
            (recalled,) = type(memory).unroll_many([memory], [features], [batch.states.pi], batch.lengths)
        return self.action_distribution(recalled, batch.fields.get("action_masks"))

    def replay_critic(self, batch: SequenceBatch) -> Tensor:
        """The critic's half of `evaluate_sequences`: the values `[N]`."""
        memory, features = self.memories[-1], self._features(batch.observations)[1]
        if self.critic is not None:
            return self._values(self.critic(features)).squeeze(1)
        (recalled,) = type(memory).unroll_many([memory], [features], [batch.states.vf], batch.lengths)
        return self._values(self._critic_input(features, recalled)).squeeze(1)

    def final_states(self, batch: SequenceBatch) -> RNNStates:
        """The states after each sequence's last step."""
        runs = zip(self.memories, self._features(batch.observations), batch.states, strict=False)
        finals = [memory.unroll(features, state, batch.lengths)[1] for memory, features, state in runs]
        return RNNStates(finals[0], finals[-1])

    def action_distribution(self, recalled: Tensor, masks: Tensor | None) -> ActionDistribution:
        """The distribution over legal actions, given the output `[N, F]` of the actor's memory."""
        latent = self.mlp_extractor.forward_actor(recalled)
        if self._has_own_distribution():
            if masks is not None:
                raise ValueError("A custom SB3 distribution cannot be masked. Override `action_distribution` instead.")
            own = copy.copy(self._get_action_dist_from_latent(latent))  # SB3 refills one object for every call.
            return FromSb3(own, is_scalar=isinstance(self.action_space, spaces.Discrete))
        return self._distribution(self.action_net(latent), latent, masks)

    @torch.no_grad()
    def draw_noise(self, n_envs: int, generator: torch.Generator) -> Noise:
        """The randomness for `act`, with fresh exploration matrices under gSDE."""
        if not isinstance(self.action_dist, sb3_distributions.StateDependentNoiseDistribution):
            return Noise(generator)
        if self._has_own_distribution():
            self.reset_noise(n_envs)
        std = self.action_dist.get_std(self.log_std)
        return Noise(generator, std.new_empty(n_envs, *std.shape).normal_(generator=generator).mul_(std))

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """The features of raw observations: one tensor, or the actor's and the critic's if each has its own extractor."""
        encoded = self.observation_adapter.encode(obs)
        if self.share_features_extractor:
            return (self.features_extractor if features_extractor is None else features_extractor)(encoded)
        return self.pi_features_extractor(self._actor_view(encoded)), self.vf_features_extractor(encoded)

    def _step_memories(self, steps: Sequence[Step], obs: Any, states: RNNStates) -> tuple[Tensor, Tensor, RNNStates]:
        """The inputs of the actor's and the critic's heads, and the next states, given how to step each memory."""
        actor_features, critic_features = self._features(obs)
        recalled, pi = steps[0](actor_features, states.pi)
        if len(steps) == 1:
            return recalled, self._critic_input(critic_features, recalled), RNNStates(pi, pi)
        critic_input, vf = steps[1](critic_features, states.vf)
        return recalled, critic_input, RNNStates(pi, vf)

    def _step_critic(self, step: Step, obs: Any, state: State) -> Tensor:
        features = self._features(obs)[1]
        if self.critic is not None:
            return self._values(self.critic(features))
        recalled, _ = step(features, state)
        return self._values(self._critic_input(features, recalled))

    def _read_heads(self, recalled: Tensor, critic_input: Tensor, masks: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        heads = self._training_heads
        if heads is None or not heads.weights.are_unmoved():
            return self.action_distribution(recalled, masks), self._values(critic_input)
        outputs, values, latent = heads(recalled, critic_input)
        return self._distribution(outputs, latent, masks), self._in_reward_units(values)

    def _compile_heads(self) -> CompiledHeads | None:
        """The heads as they are now, if compiled code would do exactly what they do."""
        mlp = self.mlp_extractor
        is_overridden = overrides(self, "action_distribution") or self._has_own_distribution()
        if is_overridden or type(mlp) is not MlpExtractor or getattr(self.action_dist, "learn_features", False):
            return None
        actor, critic = Head.of(mlp.policy_net, self.action_net), Head.of(mlp.value_net, self.value_net)
        return CompiledHeads(actor, critic) if actor and critic and type(self.action_net) is nn.Linear else None

    def _distribution(self, outputs: Tensor, latent: Tensor, masks: Tensor | None) -> ActionDistribution:
        sde = self.action_dist
        if not isinstance(sde, sb3_distributions.StateDependentNoiseDistribution):
            return self.action_adapter.distribution(outputs, self._parameters.get("log_std"), masks)
        gaussian = StateDependentGaussian(outputs, latent, sde.get_std(self.log_std), sde.epsilon)
        return gaussian if sde.bijector is None else Squashed(gaussian, sde.bijector)

    def _features(self, obs: Any) -> tuple[Tensor, Tensor]:
        features = self.extract_features(obs)
        return (features, features) if self.share_features_extractor else features

    def _actor_features(self, obs: Any) -> Tensor:
        if self.critic_only_keys:
            return self.pi_features_extractor(self.observation_adapter.encode(self._actor_view(obs)))
        return self._features(obs)[0]

    def _actor_view(self, obs: Any) -> Any:
        hidden = self.critic_only_keys
        return {key: part for key, part in obs.items() if key not in hidden} if hidden else obs

    def _critic_input(self, features: Tensor, recalled: Tensor) -> Tensor:
        if self.critic is not None:
            return self.critic(features)
        return recalled.detach() if self._options.critic == "detached" else recalled

    def _values(self, critic_input: Tensor) -> Tensor:
        return self._in_reward_units(self.value_net(self.mlp_extractor.forward_critic(critic_input)))

    def _in_reward_units(self, values: Tensor) -> Tensor:
        return values if self.value_scale is None else self.value_scale(values)

    def _has_own_distribution(self) -> bool:
        is_overridden = overrides(self, "_get_action_dist_from_latent")
        return is_overridden or type(self.action_dist) not in _STOCK_DISTRIBUTIONS


def overrides(policy: PolicyNetwork, method: str, base: type[PolicyNetwork] = PolicyNetwork) -> bool:
    """Whether a subclass, or an assignment to the policy itself, has replaced this method of `base`."""
    return method in vars(policy) or getattr(type(policy), method) is not getattr(base, method)
