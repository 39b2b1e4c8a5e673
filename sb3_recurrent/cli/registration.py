"""Our algorithms under rl-zoo's names. The zoo has no plugin hook, so its tables are changed in place."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import sb3_recurrent
from sb3_recurrent.cli import search
from sb3_recurrent.extras import require


class _Algorithm(NamedTuple):
    model_class: type[sb3_recurrent.RecurrentOnPolicyAlgorithm]
    search_space: Callable[[Any], None]


DEFAULT_ALGORITHM = "ppo_lstm"
ALGORITHMS = {
    "ppo_lstm": _Algorithm(sb3_recurrent.RecurrentPPO, search.ppo_space),
}
"""Each also has a file `hyperparams/NAME.yml`."""


def register() -> None:
    """Give the zoo our algorithms, their search spaces, and evaluation that carries action masks."""
    algorithms = require("rl_zoo3", "zoo").ALGOS
    from rl_zoo3 import callbacks, exp_manager, hyperparams_opt

    for name, algorithm in ALGORITHMS.items():
        algorithms[name] = algorithm.model_class
        hyperparams_opt.HYPERPARAMS_SAMPLER[name] = partial(search.sample, algorithm.search_space)
        hyperparams_opt.HYPERPARAMS_CONVERTER[name] = search.to_arguments

    class TrialEvalCallback(callbacks.TrialEvalCallback, sb3_recurrent.EvalCallback):
        pass

    vars(exp_manager).update(EvalCallback=sb3_recurrent.EvalCallback, TrialEvalCallback=TrialEvalCallback)
