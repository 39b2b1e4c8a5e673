"""Fast recurrent agents for Stable-Baselines3.

Importing the package registers its tasks. The other names are imported on first use, since they need torch, which takes
seconds that neither a task nor `sb3-recurrent --help` should wait.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_recurrent import envs

import_module(f"{__name__}.moved").keep_importable()

__version__ = "0.2.0"

__all__ = [
    "Agent",
    "DenseExtractor",
    "EvalCallback",
    "Kfac",
    "Learner",
    "Memory",
    "RNNStates",
    "RecurrentA2C",
    "RecurrentACKTR",
    "RecurrentActorCriticPolicy",
    "RecurrentOnPolicyAlgorithm",
    "RecurrentPPO",
    "RecurrentRolloutBuffer",
    "RecurrentTRPO",
    "Soap",
    "StepSchedule",
    "TrainingWarning",
    "WindowExtractor",
    "distributed",
    "envs",
    "evaluate_policy",
    "export_onnx",
    "probe_memory",
    "trace",
]

_HOMES = {
    "Agent": "deploy.agent",
    "EvalCallback": "evaluation",
    "DenseExtractor": "policies.dense",
    "Kfac": "optimizers.kfac",
    "Learner": "training.learner",
    "Memory": "memory",
    "RNNStates": "batches",
    "RecurrentA2C": "algorithms.a2c",
    "RecurrentACKTR": "algorithms.acktr",
    "RecurrentActorCriticPolicy": "policies",
    "RecurrentOnPolicyAlgorithm": "algorithms.base",
    "RecurrentPPO": "algorithms.ppo",
    "RecurrentRolloutBuffer": "rollouts.buffer",
    "RecurrentTRPO": "algorithms.trpo",
    "Soap": "optimizers.soap",
    "StepSchedule": "schedules",
    "TrainingWarning": "checks",
    "WindowExtractor": "policies.window",
    "evaluate_policy": "evaluation",
    "export_onnx": "deploy.export",
    "probe_memory": "analysis",
    "trace": "analysis",
}
_PUBLIC_MODULES = ("analysis", "batches", "distributed", "memory", "policies")

if TYPE_CHECKING:
    from sb3_recurrent import distributed
    from sb3_recurrent.algorithms.a2c import RecurrentA2C
    from sb3_recurrent.algorithms.acktr import RecurrentACKTR
    from sb3_recurrent.algorithms.base import RecurrentOnPolicyAlgorithm
    from sb3_recurrent.algorithms.ppo import RecurrentPPO
    from sb3_recurrent.algorithms.trpo import RecurrentTRPO
    from sb3_recurrent.analysis import probe_memory, trace
    from sb3_recurrent.batches import RNNStates
    from sb3_recurrent.checks import TrainingWarning
    from sb3_recurrent.deploy.agent import Agent
    from sb3_recurrent.deploy.export import export_onnx
    from sb3_recurrent.evaluation import EvalCallback, evaluate_policy
    from sb3_recurrent.memory import Memory
    from sb3_recurrent.optimizers.kfac import Kfac
    from sb3_recurrent.optimizers.soap import Soap
    from sb3_recurrent.policies import RecurrentActorCriticPolicy
    from sb3_recurrent.policies.dense import DenseExtractor
    from sb3_recurrent.policies.window import WindowExtractor
    from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
    from sb3_recurrent.schedules import StepSchedule
    from sb3_recurrent.training.learner import Learner
else:

    def __getattr__(name: str) -> Any:
        if name in _PUBLIC_MODULES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
