"""Fast recurrent agents for Stable-Baselines3."""

from sb3_recurrent import distributed, envs
from sb3_recurrent.algorithms.a2c import RecurrentA2C
from sb3_recurrent.algorithms.base import RecurrentOnPolicyAlgorithm
from sb3_recurrent.algorithms.ppo import RecurrentPPO
from sb3_recurrent.algorithms.trpo import RecurrentTRPO
from sb3_recurrent.analysis import probe_memory, trace
from sb3_recurrent.batches import RNNStates
from sb3_recurrent.deploy import Agent, export_onnx
from sb3_recurrent.evaluation import EvalCallback, evaluate_policy
from sb3_recurrent.memory import Memory
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.policies.window import WindowExtractor
from sb3_recurrent.rollouts import RecurrentRolloutBuffer
from sb3_recurrent.schedules import StepSchedule

__version__ = "0.1.0"

__all__ = [
    "Agent",
    "EvalCallback",
    "Memory",
    "RNNStates",
    "RecurrentA2C",
    "RecurrentActorCriticPolicy",
    "RecurrentOnPolicyAlgorithm",
    "RecurrentPPO",
    "RecurrentRolloutBuffer",
    "RecurrentTRPO",
    "StepSchedule",
    "WindowExtractor",
    "distributed",
    "envs",
    "evaluate_policy",
    "export_onnx",
    "probe_memory",
    "trace",
]
