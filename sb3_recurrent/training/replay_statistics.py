"""The statistics that follow a replay buffer: of observations and their changes, of rewards, and of episodes' lengths."""

import math

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_recurrent.memory.inputs import Change
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.policies.sac_policy import RecurrentSACPolicy
from sb3_recurrent.policies.value_scale import warn_of_outliers
from sb3_recurrent.rollouts.replay import RecurrentReplayBuffer, Scale
from sb3_recurrent.vec_env.normalization import observation_statistics

_ROWS_AT_ONCE, _RECENT_ROWS = 2048, 8192


class ReplayStatistics:
    """Takes each of a buffer's rows into the policy's running statistics, once."""

    def __init__(self, buffer: RecurrentReplayBuffer) -> None:
        self.buffer, self.n_rows_seen = buffer, 0
        self._waiting = np.zeros(0, np.int64)
        """The rows that have been seen, but had no action yet."""
        self._fence = self._bound = math.inf

    def take_in_new_rows(self, policy: RecurrentSACPolicy, scale: Scale, keeps_moments: bool = False) -> np.ndarray:
        """Update the statistics, and return the places of the rows that have got an action since the last call."""
        experience = self.buffer.experience
        waited = self._waiting[(self._waiting >= experience.first) & experience.has_action(self._waiting)]
        rows = np.concatenate([waited, experience.steps_from(self.n_rows_seen)])
        self.n_rows_seen, self._waiting = experience.end, experience.present_rows()
        if not keeps_moments:
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                self._update_moments(policy, rows[first : first + _ROWS_AT_ONCE], scale)
        counter = policy.stage(StepCounter)
        if counter is not None:
            counter.longest.clamp_(min=int(experience.times[rows % experience.capacity].max(initial=-1)) + 1)
        recent = experience.steps_from(experience.end - _RECENT_ROWS) % experience.capacity
        self._fence, self._bound = policy.value_scale.outlier_limits(
            experience.rewards[recent], experience.is_terminal[recent]
        )
        if (np.abs(experience.rewards[recent]) > self._fence).any():
            warn_of_outliers()
        return rows % experience.capacity

    def teach(self, normalizer: VecNormalize, first_row: int) -> None:
        """Take the rows from `first_row` on, which did not come through the `normalizer`, into its statistics."""
        experience = self.buffer.experience
        places = experience.steps_from(first_row) % experience.capacity
        for key, statistics in observation_statistics(normalizer).items() if normalizer.norm_obs else ():
            for first in range(0, len(places), _ROWS_AT_ONCE):
                statistics.update(experience.observations[key][places[first : first + _ROWS_AT_ONCE]].astype(float))

    def bounded(self, rewards: Tensor) -> Tensor:
        """Return a batch's rewards, with the rare ones that dwarf all usual ones bounded. The buffer keeps them in full."""
        return rewards.where(rewards.abs() <= self._fence, rewards.clamp(-self._bound, self._bound))

    def _update_moments(self, policy: RecurrentSACPolicy, rows: np.ndarray, scale: Scale) -> None:
        experience = self.buffer.experience
        places = rows % experience.capacity
        for key in policy.observation_adapter.running_moments():
            policy.observation_adapter.take_in(key, scale(key, experience.observations[key][places]))
        policy.reward_moments.update(experience.rewards[places])
        ahead = experience.ahead[places]
        if policy.stage(Change) is not None and ahead.any():
            pairs = np.stack([rows, rows + ahead], axis=1)[ahead > 0].ravel()
            policy.take_in_changes(self.buffer.observations(pairs, scale), is_first=np.arange(len(pairs)) % 2 == 0)
