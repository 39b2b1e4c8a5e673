"""The algorithms' arguments, checked in one place that the constructor, `load` and `learn` all pass through."""

import math
import os
from functools import partial
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_recurrent.checks import Check, choice, count, flag, fraction, number, or_word, positive
from sb3_recurrent.envs.nested import checked_keys
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer

AUTO_ROLLOUT_SIZE, _FEWEST_AUTO_STEPS = 2048, 128
_non_negative: Check = partial(number, low=0)


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _schedule(check: Check) -> Check:
    """Extend a check to schedules: a function of the progress that remains, or rl-zoo's `lin_0.01`, which falls to 0."""

    def check_schedule(name: str, value: Any) -> Any:
        if isinstance(value, str) and value.startswith("lin_"):
            return LinearSchedule(check(name, value.removeprefix("lin_")), 0.0, 1.0)
        return value if callable(value) else check(name, value)

    return check_schedule


def _limit(check: Check) -> Check:
    return lambda name, value: value if value == math.inf else check(name, value)


def _up_to(high: int) -> Check:
    return lambda name, value: int(number(name, count(name, value, low=0), 0, high))


def _instance(kind: Any, described: str) -> Check:
    def check_instance(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"`{name}` must be {described}, got {value!r}.")
        return value

    return check_instance


def _buffer_class(name: str, value: Any) -> type[RecurrentRolloutBuffer] | None:
    if value is not None and not (isinstance(value, type) and issubclass(value, RecurrentRolloutBuffer)):
        raise TypeError(f"`{name}` must be a subclass of `sb3_recurrent.RecurrentRolloutBuffer`, got {value!r}.")
    return value


def _train_freq(name: str, value: Any) -> int | list[Any]:
    """Return a number of steps, or a count and its unit as a list, which is saved without a pickle."""
    if not isinstance(value, tuple | list):
        return count(name, value)
    if len(value) != 2:
        raise ValueError(f"`{name}` must be a number of steps, or a pair such as `(1, 'episode')`; got {value!r}.")
    return [count(name, value[0]), choice(name, getattr(value[1], "value", value[1]), ("step", "episode"))]


SCHEDULES = (
    "learning_rate",
    "critic_learning_rate",
    "clip_range",
    "clip_range_vf",
    "ent_coef",
    "action_std",
    "min_action_std",
)
CHECKS: dict[str, Check] = {
    "learning_rate": _schedule(_non_negative),
    "critic_learning_rate": _optional(_schedule(_non_negative)),
    "n_steps": or_word("auto", count),
    "batch_size": _optional(count),
    "n_epochs": count,
    "early_steps": partial(count, low=0),
    "settle_after": _optional(partial(count, low=0)),
    "average_weights": partial(count, low=0),
    "sequence_length": _optional(count),
    "gamma": fraction,
    "gae_lambda": or_word("auto", fraction),
    "clip_range": _schedule(_limit(_non_negative)),
    "clip_range_vf": _optional(_schedule(_limit(positive))),
    "ent_coef": _schedule(number),
    "action_std": _optional(_schedule(positive)),
    "min_action_std": _optional(_schedule(_non_negative)),
    "vf_coef": _non_negative,
    "max_grad_norm": _limit(positive),
    "target_kl": _optional(_limit(_non_negative)),
    "rms_prop_eps": positive,
    "use_rms_prop": flag,
    "vf_fisher_coef": _non_negative,
    "kfac_clip": positive,
    "kfac_update": count,
    "cg_max_steps": count,
    "cg_damping": _non_negative,
    "line_search_shrinking_factor": lambda name, value: fraction(name, positive(name, value)),
    "line_search_max_iter": count,
    "n_critic_updates": count,
    "sub_sampling_factor": count,
    "normalize_advantage": or_word("rollout", flag),
    "normalize_value": or_word("balanced", flag),
    "refresh_states": flag,
    "bootstrap_time_limits": or_word("auto", flag),
    "lasting_noise": fraction,
    "ignore_keys": checked_keys,
    "max_entities": count,
    "use_sde": flag,
    "sde_sample_freq": partial(count, low=-1),
    "_stats_window_size": _optional(_up_to(10**18)),
    "seed": _optional(_up_to(2**32 - 1)),
    "tensorboard_log": _optional(_instance(str | os.PathLike, "the path of a folder")),
    "policy_kwargs": _instance(dict, "a dict"),
    "rollout_buffer_class": _buffer_class,
    "rollout_buffer_kwargs": _instance(dict, "a dict"),
}
OFF_POLICY_CHECKS: dict[str, Check] = CHECKS | {
    "buffer_size": or_word("auto", _up_to(2**31 - 1)),
    "learning_starts": partial(count, low=0),
    "batch_size": count,
    "tau": fraction,
    "td_lambda": fraction,
    "train_freq": _train_freq,
    "gradient_steps": or_word("auto", partial(count, low=-1)),
    "ent_coef": or_word("auto", _non_negative),
    "target_update_interval": count,
    "target_entropy": or_word("auto", number),
    "sequence_length": count,
    "context_length": partial(count, low=0),
}


def checked(name: str, value: Any, checks: dict[str, Check] = CHECKS) -> Any:
    """Return an attribute's value, checked if it is an argument."""
    return checks[name](name.lstrip("_"), value) if name in checks else value


def auto_n_steps(n_envs: int) -> int:
    """Return what `n_steps="auto"` stands for. Fewer than 128 steps would keep the gradient from reaching far back."""
    return max(AUTO_ROLLOUT_SIZE // n_envs, _FEWEST_AUTO_STEPS)


def check_action_std(action_std: Any) -> None:
    if callable(action_std) and action_std(0.0) <= 0:
        raise ValueError("`action_std` must stay above 0 to the end. Give it a floor, as in `LinearSchedule(0.5, 0.05, 1.0)`.")
