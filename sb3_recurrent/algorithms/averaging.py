"""The option `average_weights`: a model trains with its latest weights, and is left with their mean to play."""

from functools import cached_property
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.algorithms.on_policy import RecurrentOnPolicyAlgorithm
from sb3_recurrent.checkpoints.savable import RunState
from sb3_recurrent.training.weight_average import WeightAverage

# A long mean would lag behind an agent that improves fast, as a young one does, and one that has met a new task.
_SHARE_OF_LIFE, _SHARE_IN_THIS_ENV = 1 / 8, 1 / 2


class AveragingAlgorithm(RecurrentOnPolicyAlgorithm):
    """Puts the mean weights into the policy when `learn` reaches its total or is interrupted, and the latest when it goes on.

    A callback that stops training may have judged the latest weights, so then those stay.
    """

    _of_this_process = (*RecurrentOnPolicyAlgorithm._of_this_process, "_weight_average")
    average_weights = 0
    _n_averaged = 0
    """The updates since the model got its environment."""

    @cached_property
    def _weight_average(self) -> WeightAverage:
        return WeightAverage()

    def train(self) -> None:
        """Run one `update`, and take its weights into the mean."""
        if not self.average_weights:
            return super().train()
        self._weight_average.forget_changed(self.policy)
        try:
            super().train()
        finally:
            self._n_averaged += 1
            n_rollouts = self.age / (self.n_steps * self.n_envs * self._ranks.size)
            span = min(self.average_weights, _SHARE_OF_LIFE * n_rollouts, _SHARE_IN_THIS_ENV * self._n_averaged)
            self._weight_average.add(self.policy, span)
        if self.num_timesteps >= self._total_timesteps:  # Here, so that `on_training_end` sees the mean.
            self._weight_average.swap_to_mean(self.policy)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        if self.average_weights and self.num_timesteps < total_timesteps:
            self._weight_average.swap_to_latest(self.policy)
        return total_timesteps, callback

    def _learn(self, *args: Any) -> None:
        try:
            super()._learn(*args)
        except KeyboardInterrupt:
            self._weight_average.swap_to_mean(self.policy)
            raise

    def _prepare_for(self, env: VecEnv) -> None:
        super()._prepare_for(env)
        self._n_averaged = 0

    def _restore_run(self, run: RunState) -> None:
        super()._restore_run(run)
        if run.obs is None:
            self._n_averaged = 0

    def _history(self) -> dict[str, Any]:
        return super()._history() | ({"weight_average": self._weight_average.pairs} if self.average_weights else {})

    def _take_history(self, saved: dict[str, Any]) -> None:
        super()._take_history(saved)
        self._weight_average.take(saved.get("weight_average", {}) if self.average_weights else {})
