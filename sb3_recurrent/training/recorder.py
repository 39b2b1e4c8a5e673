"""Putting the collector's steps into a replay buffer."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_recurrent.rollouts.experience import Step
from sb3_recurrent.rollouts.replay import RecurrentReplayBuffer
from sb3_recurrent.spaces.observations import ObservationAdapter
from sb3_recurrent.training.collector import Collector, Endings, Transition
from sb3_recurrent.vec_env.gymnasium_vector import was_resetting
from sb3_recurrent.vec_env.normalization import ObservationScaler


class Recorder:
    """Stores one rollout's steps in the environment's own units, since `VecNormalize`'s statistics move on."""

    def __init__(self, buffer: RecurrentReplayBuffer, collector: Collector, adapter: ObservationAdapter) -> None:
        self._buffer, self._collector, self._adapter = buffer, collector, adapter
        self._normalizer = unwrap_vec_normalize(collector.env)
        self._scaler = ObservationScaler(self._normalizer)
        """What the last observations were scaled by."""
        if any(mean.shape != adapter.parts[key].shape for key, (mean, _) in self._scaler.moments.items()):
            raise ValueError(
                "A wrapper around `VecNormalize` changes the observations' shape, so the replay buffer cannot scale them "
                "anew. Make it the outermost wrapper, as in `VecNormalize(VecFrameStack(env, 4))`, or leave it out."
            )

    def store(self, step: Transition, endings: Endings) -> None:
        obs = self._raw(step.obs)
        self._scaler = ObservationScaler(self._normalizer)
        next_obs = self._raw(step.new_obs)
        if endings.truncated:
            for key, final in self._raw(self._collector.final_observations(step, endings.truncated)).items():
                next_obs[key] = next_obs[key].copy()
                next_obs[key][endings.truncated] = final
        rewards = step.rewards if self._normalizer is None else self._normalizer.get_original_reward()
        is_terminal = np.zeros(len(rewards), bool)
        is_terminal[endings.terminated] = True
        stored = Step(obs, step.starts, step.action_masks, step.move.actions, rewards, is_terminal, next_obs)
        self._buffer.add(stored, step.move.states.pi, envs=np.flatnonzero(~was_resetting(self._collector.env)))

    def _raw(self, obs: Any) -> dict[str, np.ndarray]:
        parts = self._adapter.to_parts(obs).items()
        return {key: self._scaler.undo(key, values, self._adapter.parts[key].space.dtype) for key, values in parts}
