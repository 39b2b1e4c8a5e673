"""Noticing that evaluation has played in the training environment, which loses the episodes in progress."""

from typing import Any

from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


def share_simulators(env: VecEnv, other: VecEnv) -> bool:
    """Return whether stepping one moves the other, as when both wrap the same Gymnasium environment."""
    return bool(_simulators(env) & _simulators(other))


def _simulators(env: VecEnv) -> set[int]:
    inner = env.unwrapped
    return {id(single.unwrapped) for single in inner.envs} if isinstance(inner, DummyVecEnv) else {id(inner)}


class ResetWatch:
    """Tells whether anyone but the learner has reset the training environment."""

    def __init__(self) -> None:
        self.last_obs: Any = None
        """The observations at which the learner left it."""
        self._evaluators: list[EvalCallback] = []
        self._env: VecEnv | None = None
        self._seeds: Any = None
        self._n_evaluations = 0
        self._is_reported = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model takes no callbacks along."""
        return type(self), ()

    def start(self, env: VecEnv, evaluators: list[EvalCallback]) -> None:
        """Watch from here on. `evaluators` play in the environment, perhaps through a `VecEnv` of their own."""
        self._evaluators = evaluators
        self._env, self._n_evaluations, self._is_reported = env.unwrapped, self._count_evaluations(), False
        self.pass_over_step()

    def pass_over_step(self) -> None:
        """Do not count a reset within the learner's own step: a `VecEnv` may begin its next episodes by calling `reset`."""
        self._seeds = getattr(self._env, "_seeds", None)

    def report(self) -> None:
        self._is_reported = True

    def has_seen_reset(self) -> bool:
        # A `VecEnv` has no count of its resets, but each leaves it a new list of seeds, all `None`.
        seeds: Any = getattr(self._env, "_seeds", None)
        was_reset = seeds is not self._seeds and seeds[0] is None
        return was_reset or self._is_reported or self._count_evaluations() != self._n_evaluations

    def _count_evaluations(self) -> int:
        return sum(evaluator.n_calls // evaluator.eval_freq for evaluator in self._evaluators if evaluator.eval_freq > 0)
