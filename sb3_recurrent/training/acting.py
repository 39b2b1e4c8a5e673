"""A policy's part in collection: sampling actions, and for an actor-critic policy valuing observations."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.batches import RNNStates, as_tensors
from sb3_recurrent.fast.act import FastActing, Move
from sb3_recurrent.fast.prediction import fastest_step
from sb3_recurrent.memory import State
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.spaces.masks import refuse_illegal
from sb3_recurrent.training.lasting_noise import LastingNoise


class ActorCriticActing:
    """The `Acting` of one rollout. Where it can, `FastActing` computes what the torch code here does.

    Args:
        seed: Of the actions' randomness.
        sde_sample_freq: Under gSDE, the steps between draws of the exploration noise. -1 draws it once.
        lasting_noise: The source of the continuous actions' noise, if that is not independent from step to step.
    """

    def __init__(
        self,
        policy: RecurrentActorCriticPolicy,
        n_envs: int,
        seed: int,
        sde_sample_freq: int,
        is_watched: bool,
        lasting_noise: LastingNoise | None = None,
    ) -> None:
        self.policy = policy.for_collection()  # Itself, unless it was written for sb3-contrib.
        self.is_watched = is_watched
        self._n_envs, self._sde_sample_freq, self._device = n_envs, sde_sample_freq, policy.device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._fast = FastActing(self.policy, n_envs, is_watched)
        self._noise = self._draw_noise()
        self._lasting_noise, self._n_moves = lasting_noise, 0

    def move(self, obs: Any, starts: np.ndarray, states: RNNStates, masks: np.ndarray | None) -> Move:
        """Reset the states where an episode starts, and sample the actions."""
        if self._sde_sample_freq > 0 and self._n_moves > 0 and self._n_moves % self._sde_sample_freq == 0:
            self._noise = self._draw_noise()
        if self._lasting_noise is not None:
            self._noise = Noise(self._generator, normal=self._lasting_noise.draw(starts))
        self._n_moves += 1
        return self._fast.move(obs, starts, states, masks, self._noise) or self._move(obs, starts, states, masks)

    @torch.no_grad()
    def _move(self, obs: Any, starts: np.ndarray, states: RNNStates, masks: np.ndarray | None) -> Move:
        policy, device = self.policy, self._device
        obs_tensor = as_tensors(obs, device)
        mask_tensor = None if masks is None else torch.as_tensor(masks, device=device)
        states = policy.reset_states(states, starts, self._initial_states)
        sampled, values, log_probs, next_states = policy.act(obs_tensor, states, mask_tensor, self._noise)
        refuse_illegal(policy.action_adapter, sampled, mask_tensor)
        return Move(
            obs_tensor=obs_tensor,
            episode_starts=torch.from_numpy(starts.astype(np.float32)).to(device),
            masks=mask_tensor,
            states=states,
            lstm_states=next_states,
            sampled=sampled,
            actions=policy.action_adapter.shaped(sampled.cpu().numpy()),
            clipped_actions=policy.action_adapter.to_env(sampled),
            values=values,
            log_probs=log_probs,
        )

    @torch.no_grad()
    def values(self, obs: Any, states: RNNStates, starts: np.ndarray | None = None) -> Tensor:
        """Return the critic's values `[B, 1]`, after resetting the states where an episode `starts`."""
        values = self._fast.values(obs, states.vf, starts)
        if values is not None:
            return values
        if starts is not None:
            states = self.policy.reset_states(states, starts, self._initial_states)
        return self.policy.step_critic(as_tensors(obs, self._device), states.vf)

    def final_states(self, states: RNNStates) -> RNNStates:
        return self._fast.cleared(states)

    def _draw_noise(self) -> Noise:
        return self._fast.draw_noise(self._generator) or self.policy.draw_noise(self._n_envs, self._generator)

    @cached_property
    def _initial_states(self) -> RNNStates:
        return self.policy.initial_states(self._n_envs)


class ActorActing:
    """The `Acting` of one rollout, for a policy whose critics play no part in it."""

    is_watched = True

    def __init__(self, policy: RecurrentActor, n_envs: int, seed: int) -> None:
        self.policy, self._n_envs, self._device = policy, n_envs, policy.device
        self._noise = Noise(torch.Generator(self._device).manual_seed(seed))

    @torch.no_grad()
    def move(self, obs: Any, starts: np.ndarray, states: RNNStates, masks: np.ndarray | None) -> Move:
        """Reset the states where an episode starts, and sample the actions."""
        policy, adapter, device = self.policy, self.policy.action_adapter, self._device
        obs_tensor, mask_tensor = as_tensors(obs, device), None if masks is None else torch.as_tensor(masks, device=device)
        if starts.any():
            states = policy.reset_states(states, starts, policy.initial_states(self._n_envs))
        result = fastest_step(policy, obs, states.pi, masks, self._noise)
        sampled, log_probs, state = result or self._step(obs_tensor, states.pi, mask_tensor)
        refuse_illegal(adapter, sampled, mask_tensor)
        return Move(
            obs_tensor=obs_tensor,
            episode_starts=starts,
            masks=mask_tensor,
            states=states,
            lstm_states=RNNStates(state, state),
            sampled=sampled,
            actions=adapter.shaped(sampled.cpu().numpy()),
            clipped_actions=adapter.to_env(sampled),
            values=None,
            log_probs=log_probs,
        )

    def _step(self, obs: Any, state: State, masks: Tensor | None) -> tuple[Tensor, Tensor, State]:
        policy = self.policy
        memory_output, state = policy.memories[0].step(policy.extract_actor_features(obs), state)
        distribution = policy.action_distribution(memory_output, masks)
        sampled = distribution.sample(self._noise)
        return sampled, distribution.log_prob(sampled), policy.remember_action(state, sampled)

    def final_states(self, states: RNNStates) -> RNNStates:
        return states
