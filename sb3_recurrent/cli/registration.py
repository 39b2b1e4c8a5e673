"""Our algorithms as rl-zoo knows them: a name for `--algo`, and the space that `train --optimize` searches.

A space draws from an Optuna trial, in the zoo's spellings: `x_pow` and `one_minus_x`. None touches `policy_kwargs`, which the
zoo would replace whole. Only `memory_space` varies the memory, and its draws are merged into the entry's own options.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stable_baselines3.common.utils import LinearSchedule

from sb3_recurrent.algorithms.a2c import RecurrentA2C
from sb3_recurrent.algorithms.acktr import RecurrentACKTR
from sb3_recurrent.algorithms.auto import N_ENVS
from sb3_recurrent.algorithms.model import RecurrentModel
from sb3_recurrent.algorithms.off_policy import RecurrentOffPolicyAlgorithm
from sb3_recurrent.algorithms.ppo import RecurrentPPO
from sb3_recurrent.algorithms.sac import RecurrentSAC
from sb3_recurrent.algorithms.trpo import RecurrentTRPO
from sb3_recurrent.evaluation import EvalCallback
from sb3_recurrent.extras import require
from sb3_recurrent.optimizers.soap import Soap
from sb3_recurrent.policies.extractors import DenseExtractor, WindowExtractor
from sb3_recurrent.schedules import DecaySchedule, StepSchedule

_MEMORIES = ("lstm", "gru", "ln_lstm", "linear", "transformer", "gru+transformer+sums")
_MEMORY_PARAMS = ("memory", "memory_size_pow")


def ppo_space(trial: Any) -> None:
    _shared_space(trial, n_steps_pow=(5, 10))
    _gradient_space(trial)
    trial.suggest_int("batch_size_pow", 6, 10)
    trial.suggest_categorical("n_epochs", [2, 5, 10, 20])
    trial.suggest_categorical("clip_range", [0.1, 0.2, 0.3, 0.4])


def a2c_space(trial: Any) -> None:
    _shared_space(trial, n_steps_pow=(3, 8))
    _gradient_space(trial)
    trial.suggest_categorical("normalize_advantage", [False, True])


def trpo_space(trial: Any) -> None:
    _shared_space(trial, n_steps_pow=(6, 11))
    trial.suggest_int("batch_size_pow", 6, 10)
    trial.suggest_float("target_kl", 1e-3, 0.1, log=True)
    trial.suggest_int("cg_max_steps", 5, 25)
    trial.suggest_int("n_critic_updates", 5, 20)


def acktr_space(trial: Any) -> None:
    _shared_space(trial, n_steps_pow=(3, 8), learning_rate=(0.01, 1.0))
    trial.suggest_float("ent_coef", 1e-6, 0.1, log=True)
    trial.suggest_float("kfac_clip", 1e-4, 1e-2, log=True)
    trial.suggest_float("vf_coef", 0.1, 1.0)


def sac_space(trial: Any) -> None:
    trial.suggest_int("sequence_length_pow", 1, 4)
    trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True)
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_int("batch_size_pow", 6, 9)
    trial.suggest_float("tau", 0.005, 0.05, log=True)


def memory_space(trial: Any, kinds: list[str]) -> None:
    """Draw one of `kinds`, or of the usual ones if there are none, and a size."""
    if trial.suggest_categorical("memory", kinds or _MEMORIES) != "none":
        trial.suggest_int("memory_size_pow", 5, 8)


def chosen_memory(sampled_params: dict[str, Any]) -> tuple[str, int | None]:
    power = sampled_params.get("memory_size_pow")
    return sampled_params["memory"], power and 2**power


def _shared_space(trial: Any, n_steps_pow: tuple[int, int], learning_rate: tuple[float, float] = (3e-5, 5e-3)) -> None:
    trial.suggest_int("n_steps_pow", *n_steps_pow)
    trial.suggest_int("sequence_length_pow", 3, n_steps_pow[1])
    trial.suggest_float("one_minus_gamma", 1e-4, 0.1, log=True)
    trial.suggest_float("one_minus_gae_lambda", 1e-3, 0.2, log=True)
    trial.suggest_float("learning_rate", *learning_rate, log=True)


def _gradient_space(trial: Any) -> None:
    trial.suggest_float("ent_coef", 1e-6, 0.1, log=True)
    trial.suggest_float("max_grad_norm", 0.3, 2)


def sample(space: Callable[[Any], None], trial: Any, *_: Any) -> dict[str, Any]:
    space(trial)
    arguments = to_arguments(trial.params)
    for name in sorted(arguments.keys() - trial.params.keys()):
        trial.set_user_attr(name, arguments[name])  # The report then has them as they are written in YAML.
    return arguments


def to_arguments(sampled_params: dict[str, Any]) -> dict[str, Any]:
    arguments = {}
    for name, value in sampled_params.items():
        if name in _MEMORY_PARAMS:
            continue
        if name.endswith("_pow"):
            arguments[name.removesuffix("_pow")] = 2**value
        elif name.startswith("one_minus_"):
            arguments[name.removeprefix("one_minus_")] = 1 - value
        else:
            arguments[name] = value
    if "sequence_length" in arguments:  # No sequence is longer than the rollout or the minibatch that holds it.
        limits = ("sequence_length", "n_steps", "batch_size")
        arguments["sequence_length"] = min(arguments[name] for name in limits if name in arguments)
    return arguments


class _Algorithm(NamedTuple):
    model_class: type[RecurrentModel]
    search_space: Callable[[Any], None]
    auto_defaults: dict[str, int] | None = None


DEFAULT_ALGORITHM = "ppo_lstm"
ALGORITHMS = {
    "ppo_lstm": _Algorithm(RecurrentPPO, ppo_space, {"n_envs": N_ENVS, "n_timesteps": 300_000}),
    "sac_lstm": _Algorithm(RecurrentSAC, sac_space, {"n_envs": 1, "n_timesteps": 50_000}),
    "a2c_lstm": _Algorithm(RecurrentA2C, a2c_space),
    "trpo_lstm": _Algorithm(RecurrentTRPO, trpo_space),
    "acktr_lstm": _Algorithm(RecurrentACKTR, acktr_space),
}
"""Each also has a file `hyperparams/NAME.yml`."""
ENTRY_NAMES = {
    known.__name__: known for known in (DenseExtractor, WindowExtractor, LinearSchedule, StepSchedule, DecaySchedule, Soap)
}
"""What the Python in an entry may use, beside the zoo's own names."""


def auto_defaults(algo: str) -> dict[str, int]:
    """Return what an entry with `auto: true` may leave out. It is empty for an algorithm that has no `auto`."""
    return (algo in ALGORITHMS and ALGORITHMS[algo].auto_defaults) or {}


def is_our_off_policy(algo: str) -> bool:
    return algo in ALGORITHMS and issubclass(ALGORITHMS[algo].model_class, RecurrentOffPolicyAlgorithm)


def register() -> None:
    """Give the zoo our algorithms, their search spaces, our extractors, and evaluation that carries action masks.

    The zoo has no plugin hook, so its tables are changed in place.
    """
    algorithms = require("rl_zoo3", "zoo").ALGOS
    from rl_zoo3 import callbacks, exp_manager, hyperparams_opt

    for name, algorithm in ALGORITHMS.items():
        algorithms[name] = algorithm.model_class
        hyperparams_opt.HYPERPARAMS_SAMPLER[name] = partial(sample, algorithm.search_space)
        hyperparams_opt.HYPERPARAMS_CONVERTER[name] = to_arguments

    class TrialEvalCallback(callbacks.TrialEvalCallback, EvalCallback):
        def __init__(self, eval_env: Any, trial: Any, **kwargs: Any) -> None:
            super().__init__(eval_env, trial, **kwargs)
            self.max_steps = getattr(trial, "eval_max_steps", None)  # The zoo passes nothing else of ours on.

    vars(exp_manager).update(ENTRY_NAMES, EvalCallback=EvalCallback, TrialEvalCallback=TrialEvalCallback)
