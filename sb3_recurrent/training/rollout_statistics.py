"""The statistics that follow the rollouts: of rewards, returns and advantages before an update, and of observations after."""

from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_recurrent.batches import map_parts
from sb3_recurrent.distributed.ranks import Ranks
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.memory.inputs import Change
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer

_LEAST_ADVANTAGE_SCALE = 0.1  # As a share of the returns' deviation.


class RolloutStatistics:
    """Takes each rollout, with those of any other ranks, into the policy's running statistics, and measures its advantages."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.advantage_mean, self.advantage_scale = 0.0, 1.0

    def before_update(
        self, policy: RecurrentActorCriticPolicy, buffer: RecurrentRolloutBuffer, logger: Logger, needs_advantages: bool
    ) -> None:
        """Bring the scales of the reward predictor's and the critic's targets up to date, and measure the advantages."""
        if policy.predicts_reward:
            policy.reward_predictor.moments.update(self._of_all_ranks(buffer, buffer.extras["rewards"]))
        scale: Any = policy.value_scale
        if scale is not None:
            returns = self._of_all_ranks(buffer, buffer.returns).astype(float)
            scale.update(returns.mean(), returns.var(), len(returns), policy.value_net)
            logger.record("train/return_mean", scale.mean.item())
            logger.record("train/return_std", scale.std.item())
        is_balanced = scale is not None and scale.is_balanced
        if is_balanced or needs_advantages:
            advantages = self._of_all_ranks(buffer, buffer.advantages).astype(float)
            # A rollout in which little happened must not move the policy as far as one that found a large reward.
            floor = _LEAST_ADVANTAGE_SCALE * scale.std.item() if is_balanced else 0
            self.advantage_mean, self.advantage_scale = float(advantages.mean()), max(float(advantages.std()), floor)

    def after_update(self, policy: RecurrentActorCriticPolicy, buffer: RecurrentRolloutBuffer) -> None:
        """Take in the observations. Until now their statistics stood still, so that the rollout replayed exactly."""
        adapter = policy.observation_adapter
        for key in adapter.running_moments():
            adapter.take_in(key, self._of_all_ranks(buffer, adapter.to_parts(buffer.observations)[key]))
        memory = policy.memories[0]
        if isinstance(memory, CompositeMemory):
            self._update_stages(policy, memory, buffer)

    def _update_stages(
        self, policy: RecurrentActorCriticPolicy, memory: CompositeMemory, buffer: RecurrentRolloutBuffer
    ) -> None:
        """Take in the observations' changes and the episodes' lengths, for the options that need them."""
        if policy.stage(Change) is not None:
            is_first = buffer.episode_starts.T.astype(bool)
            is_first[:, 0] = True
            in_order = map_parts(lambda part: part.swapaxes(0, 1).reshape(-1, *part.shape[2:]), buffer.observations)
            policy.take_in_changes(in_order, is_first.ravel())
        counter = policy.stage(StepCounter)
        if counter is not None:
            counts = buffer.stored_states(memory.first_stage_part)
            counter.longest.clamp_(min=int(self._of_all_ranks(buffer, counts[:, 0]).max()) + 1)

    def _of_all_ranks(self, buffer: RecurrentRolloutBuffer, field: np.ndarray) -> np.ndarray:
        """Return the real steps `[N, ...]` of one of the buffer's fields, followed by those of any other ranks."""
        return self._ranks.concatenate(buffer.real(field))
