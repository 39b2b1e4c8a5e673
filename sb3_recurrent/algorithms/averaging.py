"""The option `average_weights`: a model trains with its latest weights, and is left with their mean to play."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.algorithms.model import RecurrentModel
from sb3_recurrent.checkpoints.savable import RunState
from sb3_recurrent.training.weight_average import WeightAverage

# A long mean would lag behind an agent that improves fast, as one does that has met a new task.
_SHARE_IN_THIS_ENV = 1 / 2
# But one update can undo an easy task, which the next learns again. So from the fourth on, a mean spans at least two.
_LEAST_SPAN = 2


class AveragingModel(RecurrentModel):
    """Puts the mean weights into the policy when `learn` reaches its total or is interrupted, and the latest when it goes on.

    A callback that stops training may have judged the latest weights, so then those stay.
    """

    _of_this_process = (*RecurrentModel._of_this_process, "_weight_average")
    _averaged_share: ClassVar[float] = 1 / 8
    """The most of the model's life that the mean spans, since a young agent improves fast too."""
    average_weights = 0
    _n_averaged = 0
    """The updates since the model got its environment."""

    @cached_property
    def _weight_average(self) -> WeightAverage:
        return WeightAverage()

    @contextmanager
    def _averaging(self, n_updates: int, n_in_life: float) -> Iterator[None]:
        """Take the weights into the mean after a block of `n_updates`, by whose end the model has had `n_in_life`."""
        if not (self.average_weights and n_updates):
            yield
            return
        self._weight_average.forget_changed(self.policy)
        try:
            yield
        finally:
            self._n_averaged += n_updates
            span = max(self._averaged_share * n_in_life, min(n_in_life / 2, _LEAST_SPAN))
            span = min(span, _SHARE_IN_THIS_ENV * self._n_averaged, self.average_weights)
            self._weight_average.add(self.policy, span / n_updates)

    def _leave_mean_if_done(self) -> None:
        """An algorithm calls this before `on_training_end`, so that callbacks see the mean there."""
        if self.average_weights and self.num_timesteps >= self._total_timesteps:
            self._weight_average.swap_to_mean(self.policy)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        if self.average_weights and self.num_timesteps < total_timesteps:
            self._weight_average.swap_to_latest(self.policy)
        return total_timesteps, callback

    def _on_interrupt(self) -> None:
        self._weight_average.swap_to_mean(self.policy)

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
