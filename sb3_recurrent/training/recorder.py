"""Putting the collector's steps into a replay buffer."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from sb3_recurrent.rollouts.experience import Step
from sb3_recurrent.rollouts.replay import RecurrentReplayBuffer
from sb3_recurrent.spaces.observations import ObservationAdapter
from sb3_recurrent.training.collector import Collector, Endings, Transition
from sb3_recurrent.vec_env.gymnasium_vector import was_resetting
from sb3_recurrent.vec_env.normalization import ObservationScaler


class _Unscaling:
    """What a `VecNormalize` knows of its last step: the statistics that it scaled by, and what it was given."""

    def __init__(self, normalizer: VecNormalize | None, adapter: ObservationAdapter) -> None:
        self.scaler, self._adapter = ObservationScaler(normalizer), adapter
        self.rewards = None if normalizer is None else normalizer.get_original_reward()
        given = normalizer.get_original_obs() if normalizer is not None and hasattr(normalizer, "old_obs") else {}
        self._given = given if isinstance(given, dict) else {"": given}

    def observations(self, obs: Any) -> dict[str, np.ndarray]:
        """Return the parts in the environment's units. Inverting the scaling is the second choice, as it cannot unclip."""
        raw: dict[str, Any] = {}
        for key, values in self._adapter.to_parts(obs).items():
            given = self._given.get(key) if key in self.scaler.moments else None
            is_source = (
                given is not None and given.shape == values.shape and np.allclose(self.scaler.apply(key, given), values)
            )
            raw[key] = given if is_source else self.scaler.undo(key, values, self._adapter.parts[key].space.dtype)
        return raw


class Recorder:
    """Stores one rollout's steps in the environment's own units, since `VecNormalize`'s statistics move on."""

    def __init__(self, buffer: RecurrentReplayBuffer, collector: Collector, adapter: ObservationAdapter) -> None:
        self._buffer, self._collector, self._adapter = buffer, collector, adapter
        self._normalizer = unwrap_vec_normalize(collector.env)
        self._before = self._after = _Unscaling(self._normalizer, adapter)
        collector.after_step = self._note_scaling

    def store(self, step: Transition, endings: Endings) -> None:
        obs, next_obs = self._before.observations(step.obs), self._after.observations(step.new_obs)
        if endings.truncated:
            finals = self._after.observations(self._collector.final_observations(step, endings.truncated))
            for key, final in finals.items():
                next_obs[key] = next_obs[key].copy()
                next_obs[key][endings.truncated] = final
        rewards = step.rewards if self._after.rewards is None else self._after.rewards
        is_terminal = np.zeros(len(rewards), bool)
        is_terminal[endings.terminated] = True
        stored = Step(obs, step.starts, step.action_masks, step.move.actions, rewards, is_terminal, next_obs)
        self._buffer.add(stored, step.move.states.pi, envs=np.flatnonzero(~was_resetting(self._collector.env)))
        self._before = _Unscaling(self._normalizer, self._adapter)  # Anew, since a callback may have reset the environments.

    def _note_scaling(self) -> None:
        self._after = _Unscaling(self._normalizer, self._adapter)


def require_rescalable(scaler: ObservationScaler, adapter: ObservationAdapter) -> None:
    """Raise an error unless stored observations have the shapes that the `scaler`'s statistics have."""
    if any(mean.shape != adapter.parts[key].shape for key, (mean, _) in scaler.moments.items()):
        raise ValueError(
            "A wrapper around `VecNormalize` changes the observations' shape, so the replay buffer cannot scale them "
            "anew. Make it the outermost wrapper, as in `VecNormalize(VecFrameStack(env, 4))`, or leave it out: SAC "
            "standardises observations itself. In a YAML entry, set `normalize: false`."
        )
