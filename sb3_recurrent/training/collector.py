"""Stepping the policy and the environments."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_recurrent.batches import RNNStates, as_array, as_tensors, map_parts
from sb3_recurrent.checks import all_finite
from sb3_recurrent.contrib.adapter import for_collection
from sb3_recurrent.fast.act import FastActing, Move
from sb3_recurrent.memory.base import select_states
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.spaces.masks import check_masks, refuse_illegal
from sb3_recurrent.training.time_limits import TimeLimits
from sb3_recurrent.vec_env.faults import EnvironmentFault, check_step
from sb3_recurrent.vec_env.masks import read_masks
from sb3_recurrent.vec_env.slips import StepReader


class Position(NamedTuple):
    """Where the environments are: what the agent needs in order to take its next step."""

    obs: Any
    """`None` if that is unknown, which makes the next `learn` reset the environments."""
    episode_starts: Any
    states: RNNStates
    """The memories' states after the last step, not yet reset where an episode starts."""


class Transition(NamedTuple):
    """One step of `E` environments. Callbacks read the fields as locals, so the names are sb3-contrib's."""

    obs: Any
    starts: np.ndarray
    """Whether each environment's episode starts with `obs`."""
    action_masks: np.ndarray | None
    obs_tensor: Any
    episode_starts: Tensor
    masks: Tensor | None
    """The first three again, on the policy's device."""
    states: RNNStates
    """The memories' states that went into the step."""
    lstm_states: RNNStates
    """Those that came out of it."""
    sampled: Tensor
    actions: np.ndarray
    """The same, in the action space's shape."""
    clipped_actions: np.ndarray
    """As the environments took them."""
    values: Tensor
    log_probs: Tensor
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


class Collector:
    """Steps the policy and the environments through one rollout, and keeps track of their `position`.

    Args:
        generator: The source of the actions' randomness.
        sde_sample_freq: Under gSDE, the steps between draws of the exploration noise. -1 draws it once.
        is_watched: Whether a user's code is handed each step. If not, a `Transition` may hold arrays in place of tensors.
    """

    def __init__(
        self,
        policy: RecurrentActorCriticPolicy,
        env: VecEnv,
        position: Position,
        generator: torch.Generator,
        sde_sample_freq: int,
        is_watched: bool = True,
    ) -> None:
        self._is_cleaned = policy._has_finite_features
        policy = for_collection(policy)  # Itself, unless it was written for sb3-contrib.
        self.policy, self.env, self.is_watched = policy, env, is_watched
        self._reader = StepReader(env)
        self.position = position._replace(obs=self._reader.observations(position.obs))
        self._generator, self._sde_sample_freq = generator, sde_sample_freq
        self._fast = FastActing(policy, env.num_envs, is_watched)  # Where it can, it does what the torch code here does.
        self._device, self._observation_adapter = policy.device, policy.observation_adapter
        self._noise = self._draw_noise()
        self._n_steps = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Become `None` in a copy or a pickle: a model that a callback copies is not in the middle of a rollout."""
        return type(None), ()

    def step(self, timestep: int) -> Transition:
        """Choose an action for each environment and take it. `timestep` is for error messages."""
        policy, env = self.policy, self.env
        if self._sde_sample_freq > 0 and self._n_steps > 0 and self._n_steps % self._sde_sample_freq == 0:
            self._noise = self._draw_noise()
        self._n_steps += 1

        obs, starts, states = self.position
        obs, starts = map_parts(np.copy, obs), starts.copy()  # A VecEnv may write its next step into the same arrays.
        masks = check_masks(policy.action_adapter, read_masks(env), env.num_envs) if policy.requires_masks else None
        move = self._fast.move(obs, starts, states, masks, self._noise) or self._move(obs, starts, states, masks)
        _check_finite(move.log_probs, timestep)

        self.position = Position(None, starts, states)  # If the step fails halfway, the environments must be reset.
        new_obs, rewards, dones, infos = self._reader.step(env.step(move.clipped_actions))
        check_step(env, self._observation_adapter, timestep, new_obs, rewards, self._is_cleaned)
        self.position = Position(new_obs, dones, move.lstm_states)
        return Transition(obs, starts, masks, *move, new_obs, rewards, dones, infos)

    @torch.no_grad()
    def _move(self, obs: Any, starts: np.ndarray, states: RNNStates, masks: np.ndarray | None) -> Move:
        """Reset the states where an episode starts, and sample the actions."""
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

    def bootstrapped_rewards(self, step: Transition, gamma: float, timestep: int, time_limits: TimeLimits) -> np.ndarray:
        """Return the step's rewards. Where a time limit ended an episode, add the discounted value of its last observation."""
        truncated = [
            env
            for env in step.dones.nonzero()[0].tolist()
            if step.infos[env].get("TimeLimit.truncated") and step.infos[env].get("terminal_observation") is not None
        ]
        if not (truncated and time_limits.bootstrap):
            return step.rewards
        obs = self._reader.last_observations([step.infos[env] for env in truncated])
        if fault := self.policy.observation_adapter.find_fault(obs, self._is_cleaned):
            raise EnvironmentFault(truncated[fault[0]], timestep, f"the episode's last {fault[1]}")
        # The last observation belongs to the old episode, so the critic reads it with a state that has not been reset.
        state = select_states(step.lstm_states.vf, np.array(truncated))
        if (values := self._fast.values(obs, state)) is None:
            with torch.no_grad():
                values = self.policy.step_critic(as_tensors(obs, self._device), state)
        rewards = step.rewards.astype(np.float32)
        rewards[truncated] += gamma * values.cpu().numpy().ravel().clip(max=time_limits.highest_value)
        return rewards

    def cut_episodes(self) -> np.ndarray:
        """Reset the environments, and return the values `[E]` of the episodes that this cuts short; 0 where one has ended."""
        _, starts, states = self.position
        values = np.where(starts, 0, as_array(self.next_values()).ravel())
        self.position = Position(None, starts, states)
        self.position = Position(self._reader.observations(self.env.reset()), np.ones_like(starts), states)
        return values

    def final_position(self) -> Position:
        """Return the position to keep after the rollout."""
        return self.position._replace(states=self._fast.cleared(self.position.states))

    @torch.no_grad()
    def next_values(self) -> Tensor:
        """Return the values `[E, 1]` of the present position, from which the rollout's returns are bootstrapped."""
        obs, starts, states = self.position
        if (values := self._fast.values(obs, states.vf, starts)) is not None:
            return values
        states = self.policy.reset_states(states, starts, self._initial_states)
        return self.policy.step_critic(as_tensors(obs, self._device), states.vf)

    def _draw_noise(self) -> Noise:
        return self._fast.draw_noise(self._generator) or self.policy.draw_noise(self.env.num_envs, self._generator)

    @cached_property
    def _initial_states(self) -> RNNStates:
        return self.policy.initial_states(self.env.num_envs)


def _check_finite(log_probs: Tensor, timestep: int) -> None:
    if not all_finite(values := as_array(log_probs)):
        raise ValueError(
            f"In environment {np.isfinite(values).argmin()}, at timestep {timestep:,}, the policy's output is not finite. "
            "No action was sent. Look for huge observations, and check any custom extractor or memory."
        )
