# The public names. Type checkers read this file, and so does `lazy_loader` in __init__.py.
from . import analysis as analysis
from . import batches as batches
from . import distributed as distributed
from . import envs as envs
from . import memory as memory
from . import policies as policies
from .algorithms.a2c import RecurrentA2C as RecurrentA2C
from .algorithms.acktr import RecurrentACKTR as RecurrentACKTR
from .algorithms.on_policy import RecurrentOnPolicyAlgorithm as RecurrentOnPolicyAlgorithm
from .algorithms.ppo import RecurrentPPO as RecurrentPPO
from .algorithms.sac import RecurrentSAC as RecurrentSAC
from .algorithms.trpo import RecurrentTRPO as RecurrentTRPO
from .analysis import probe_memory as probe_memory
from .analysis import trace as trace
from .batches import RNNStates as RNNStates
from .checks import TrainingWarning as TrainingWarning
from .deploy.agent import Agent as Agent
from .deploy.export import export_onnx as export_onnx
from .evaluation import EvalCallback as EvalCallback
from .evaluation import evaluate_policy as evaluate_policy
from .memory import Memory as Memory
from .optimizers.kfac import Kfac as Kfac
from .optimizers.soap import Soap as Soap
from .policies import RecurrentActorCriticPolicy as RecurrentActorCriticPolicy
from .policies.extractors import DenseExtractor as DenseExtractor
from .policies.extractors import WindowExtractor as WindowExtractor
from .policies.grid_extractor import GridExtractor as GridExtractor
from .policies.set_extractor import SetExtractor as SetExtractor
from .rollouts.buffer import RecurrentRolloutBuffer as RecurrentRolloutBuffer
from .schedules import DecaySchedule as DecaySchedule
from .schedules import StepSchedule as StepSchedule
from .training.learner import Learner as Learner

__version__: str
