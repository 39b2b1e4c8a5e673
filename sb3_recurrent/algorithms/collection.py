"""Collecting rollouts, and keeping the model in step with its environments."""

from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.algorithms.environments import EnvironmentFault, check_step, statistics_protected
from sb3_recurrent.algorithms.team import Alone
from sb3_recurrent.batches import RNNStates, map_parts
from sb3_recurrent.memory.base import select_states
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.policies.compiled_act import fastest_act
from sb3_recurrent.policies.masks import check_masks, offers_masks, read_masks
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer

NO_RESET_WHILE_LEARNING = (
    "`set_env` cannot reset the environment during `learn`. Stop `learn` with the callback, call `set_env`, and go on with "
    "`learn(..., reset_num_timesteps=False)`."
)


class Position(NamedTuple):
    """Where the environments are, and what the agent remembers on arriving there."""

    obs: Any
    """`None` where that is unknown, which makes the next `learn` reset them."""
    episode_starts: Any
    states: RNNStates


class CollectingAlgorithm(OnPolicyAlgorithm):
    policy: RecurrentActorCriticPolicy
    rollout_buffer: RecurrentRolloutBuffer
    _rng: np.random.Generator
    _last_lstm_states: RNNStates
    # Callbacks expect `_last_obs` to be what the agent acted on, so during a step it lags behind the environments.
    _ahead: Position | None = None
    _team = Alone()
    """The ranks that train together, for as long as `learn` runs."""

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RecurrentRolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer, or return `False` if a callback stops training. However it ends, learning can go on afterwards."""
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        if self._last_obs is None:
            raise ValueError(NO_RESET_WHILE_LEARNING)
        try:
            with statistics_protected(env):
                if not self._team.collect(self, lambda: self._collect_steps(env, callback, rollout_buffer, n_rollout_steps)):
                    return False
        finally:
            self._catch_up()
        obs, dones, states = self._position
        with torch.no_grad():
            states = self.policy.reset_states(states, dones, self.policy.initial_states(env.num_envs))
            values = self.policy.step_critic(obs_as_tensor(obs, self.device), states.vf)
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        callback.on_rollout_end()
        return True

    def _collect_steps(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RecurrentRolloutBuffer, n_rollout_steps: int
    ) -> bool:
        # Callbacks read these locals by sb3-contrib's names.
        policy, device, generator = self.policy, self.device, self._new_generator()
        observation_adapter, action_adapter = policy.observation_adapter, policy.action_adapter
        act, initial_states = fastest_act(policy), policy.initial_states(env.num_envs)
        for n_steps in range(n_rollout_steps):
            if n_steps == 0 or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0):
                noise = policy.draw_noise(env.num_envs, generator)
            obs, starts, states = self._position
            obs, starts = map_parts(np.copy, obs), starts.copy()  # A VecEnv may write its next step into the same arrays.
            obs_tensor = obs_as_tensor(obs, device)
            episode_starts = torch.from_numpy(starts.astype(np.float32)).to(device)
            action_masks = check_masks(action_adapter, read_masks(env), env.num_envs) if policy.requires_masks else None
            with torch.no_grad():
                states = policy.reset_states(states, starts, initial_states)
                masks = None if action_masks is None else torch.as_tensor(action_masks, device=device)
                sampled, values, log_probs, lstm_states = act(obs_tensor, states, masks, noise)
                actions, clipped_actions = action_adapter.shaped(sampled.cpu().numpy()), action_adapter.to_env(sampled)
            self._check_outputs(log_probs)

            self._ahead = Position(None, starts, states)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs * self._team.size
            check_step(env, observation_adapter, self.num_timesteps, new_obs, rewards)
            self._ahead = Position(new_obs, dones, lstm_states)

            callback.update_locals(locals())
            if not callback.on_step():
                return False
            self._update_info_buffer(infos, dones)
            if dones.any():
                rewards = self._bootstrap_time_limits(rewards, dones, infos, lstm_states)
            extras = {} if action_masks is None else {"action_masks": action_masks}
            rollout_buffer.add(obs, actions, rewards, starts, values, log_probs, states, **extras)
            self._catch_up()
        return True

    @torch.no_grad()
    def _bootstrap_time_limits(
        self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict], states: RNNStates
    ) -> np.ndarray:
        """An episode that was cut short would have gone on: add the value of its last observation, with the unreset state."""
        cut_short = [
            env
            for env in np.flatnonzero(dones)
            if infos[env].get("TimeLimit.truncated") and infos[env].get("terminal_observation") is not None
        ]
        if not cut_short:
            return rewards
        adapter = self.policy.observation_adapter
        finals = [adapter.to_parts(infos[env]["terminal_observation"]) for env in cut_short]
        obs = adapter.from_parts({key: np.stack([final[key] for final in finals]) for key in adapter.parts})
        if fault := adapter.find_fault(obs):
            raise EnvironmentFault(int(cut_short[fault[0]]), self.num_timesteps, f"the episode's last {fault[1]}")
        values = self.policy.step_critic(obs_as_tensor(obs, self.device), select_states(states.vf, np.array(cut_short)))
        rewards = rewards.astype(np.float32)
        rewards[cut_short] += self.gamma * values.cpu().numpy().ravel()
        return rewards

    def _check_outputs(self, log_probs: torch.Tensor) -> None:
        if not (finite := np.isfinite(log_probs.cpu().numpy())).all():
            raise ValueError(
                f"In environment {finite.argmin()}, at timestep {self.num_timesteps:,}, the policy's output is not finite. "
                "No action was sent. Scale very large observations (`VecNormalize`), and check any custom extractor or memory."
            )

    def _env_has_masks(self) -> bool:
        return self.env is not None and bool(self.policy.action_adapter.choices) and offers_masks(self.env)

    def _new_generator(self) -> torch.Generator:
        """All of a model's randomness flows from `_rng`, whose state is small and the same on every device."""
        return torch.Generator(self.device).manual_seed(int(self._rng.integers(2**63)))

    @property
    def _position(self) -> Position:
        return self._ahead or Position(self._last_obs, self._last_episode_starts, self._last_lstm_states)

    def _catch_up(self) -> None:
        self._last_obs, self._last_episode_starts, self._last_lstm_states = self._position
        self._ahead = None
