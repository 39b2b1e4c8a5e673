"""Our algorithms under rl-zoo's names. The zoo has no plugin hook, so its tables are changed in place."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stable_baselines3.common.utils import LinearSchedule

from sb3_recurrent.algorithms.a2c import RecurrentA2C
from sb3_recurrent.algorithms.acktr import RecurrentACKTR
from sb3_recurrent.algorithms.on_policy import RecurrentOnPolicyAlgorithm
from sb3_recurrent.algorithms.ppo import RecurrentPPO
from sb3_recurrent.algorithms.trpo import RecurrentTRPO
from sb3_recurrent.cli import search
from sb3_recurrent.evaluation import EvalCallback
from sb3_recurrent.extras import require
from sb3_recurrent.optimizers.soap import Soap
from sb3_recurrent.policies.extractors import DenseExtractor, WindowExtractor
from sb3_recurrent.schedules import StepSchedule


class _Algorithm(NamedTuple):
    model_class: type[RecurrentOnPolicyAlgorithm]
    search_space: Callable[[Any], None]


DEFAULT_ALGORITHM = "ppo_lstm"
ALGORITHMS = {
    "ppo_lstm": _Algorithm(RecurrentPPO, search.ppo_space),
    "a2c_lstm": _Algorithm(RecurrentA2C, search.a2c_space),
    "trpo_lstm": _Algorithm(RecurrentTRPO, search.trpo_space),
    "acktr_lstm": _Algorithm(RecurrentACKTR, search.acktr_space),
}
"""Each also has a file `hyperparams/NAME.yml`."""
ENTRY_NAMES = {known.__name__: known for known in (DenseExtractor, WindowExtractor, LinearSchedule, StepSchedule, Soap)}
"""What the Python in an entry may use, beside the zoo's own names."""


def register() -> None:
    """Give the zoo our algorithms, their search spaces, our extractors, and evaluation that carries action masks."""
    algorithms = require("rl_zoo3", "zoo").ALGOS
    from rl_zoo3 import callbacks, exp_manager, hyperparams_opt

    for name, algorithm in ALGORITHMS.items():
        algorithms[name] = algorithm.model_class
        hyperparams_opt.HYPERPARAMS_SAMPLER[name] = partial(search.sample, algorithm.search_space)
        hyperparams_opt.HYPERPARAMS_CONVERTER[name] = search.to_arguments

    class TrialEvalCallback(callbacks.TrialEvalCallback, EvalCallback):
        pass

    vars(exp_manager).update(ENTRY_NAMES, EvalCallback=EvalCallback, TrialEvalCallback=TrialEvalCallback)
