"""Callbacks that would silently spoil a run, or do nothing in it."""

import math
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.logger import HParam, Logger
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_recurrent.checks import warn_user
from sb3_recurrent.vec_env.sharing import share_simulators


def check_callbacks(callback: Any, env: VecEnv, uses_masks: bool) -> None:
    for evaluator in _evaluators(callback):
        if uses_masks and not getattr(evaluator, "carries_masks_and_state", False):
            raise ValueError(
                f"The environment has action masks, but {type(evaluator).__name__} does not pass both them and the state "
                "to the agent. Use `from sb3_recurrent import EvalCallback`, which takes the same arguments."
            )
        lacks_normalizer = unwrap_vec_normalize(env) is not None and unwrap_vec_normalize(evaluator.eval_env) is None
        if lacks_normalizer and type(evaluator) is EvalCallback and 0 < evaluator.eval_freq < math.inf:
            raise ValueError(
                "The model trains under `VecNormalize`, and SB3's `EvalCallback` fails on an environment without one. Use "
                "`from sb3_recurrent import EvalCallback`, which applies the model's statistics."
            )
    if evaluators_in(env, callback):
        warn_user(
            "The evaluation callback uses the training environment, so each evaluation cuts the training episodes short. "
            "Give the callback an environment of its own."
        )


def evaluators_in(env: VecEnv, callback: Any) -> list[EvalCallback]:
    """Return the callbacks, at any depth, that evaluate in this environment."""
    return [evaluator for evaluator in _evaluators(callback) if share_simulators(evaluator.eval_env, env)]


def end_timed_evaluations(callback: Any) -> None:
    """Tell the evaluators inside an `EveryNTimesteps` that training has ended, which it does not pass on."""
    for timer in _walk(callback):
        if isinstance(timer, EveryNTimesteps):
            for evaluator in _evaluators(timer):
                evaluator.on_training_end()


def warn_if_never_due(callback: Any, n_calls: int, steps_per_call: int, timestep: int) -> None:
    """Warn of each checkpoint or evaluation that cannot come due.

    Args:
        n_calls: How often `callback` will be called, at most.
        steps_per_call: How many timesteps lie between two calls.
        timestep: The model's before the first call.
    """
    if isinstance(callback, EveryNTimesteps):
        name, period = "n_steps", math.ceil(callback.n_steps / steps_per_call)
        first = math.ceil((callback.last_time_trigger + callback.n_steps - timestep) / steps_per_call)
    elif isinstance(callback, CheckpointCallback | EvalCallback):
        name = "eval_freq" if isinstance(callback, EvalCallback) else "save_freq"
        period = getattr(callback, name)
        first = period - callback.n_calls % period if 0 < period < math.inf else 0
    else:
        name, period, first = "", 1, 1
    if not 0 < period < math.inf:  # It is switched off.
        return
    if first <= n_calls:
        n_due = 1 + int((n_calls - max(first, 1)) // period)
        for child in _children(callback):
            warn_if_never_due(child, n_due, steps_per_call * period, timestep)
    elif any(isinstance(it, CheckpointCallback | EvalCallback) for it in _walk(callback)):
        warn_user(_never_due(callback, name, n_calls, steps_per_call))


def _never_due(callback: Any, name: str, n_calls: int, steps_per_call: int) -> str:
    given, n_steps = getattr(callback, name), n_calls * steps_per_call
    problem = f"{type(callback).__name__} with `{name}={given}` never comes due in the {n_steps:,} steps of this `learn`."
    tenth = max(n_calls // 10, 1)
    if isinstance(callback, EveryNTimesteps):
        return f"{problem} Use a new one with `{name}={tenth * steps_per_call}`."
    as_steps = max(int(given // steps_per_call), 1)
    better = as_steps if as_steps <= n_calls else tenth
    return (
        f"{problem} It counts calls, of which there are {n_calls:,}. Use `{name}={better}`, which is once in "
        f"{better * steps_per_call:,} steps."
    )


def describe_schedules(logger: Logger) -> None:
    """Turn the schedules in a recorded `HParam` into text. TensorBoard refuses them, and `auto`'s learning rate is one."""
    for record in logger.name_to_value.values():
        if isinstance(record, HParam):
            record.hparam_dict = {name: repr(it) if callable(it) else it for name, it in record.hparam_dict.items()}


def _evaluators(callback: Any) -> list[EvalCallback]:
    return [it for it in _walk(callback) if isinstance(it, EvalCallback)]


def _walk(callback: Any) -> Iterator[Any]:
    yield callback
    for child in _children(callback):
        yield from _walk(child)


def _children(callback: Any) -> list[Any]:
    listed = callback if isinstance(callback, list) else getattr(callback, "callbacks", [])
    nested = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return [child for child in (*listed, *nested) if child is not None]
