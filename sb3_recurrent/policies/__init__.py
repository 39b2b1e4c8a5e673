"""The policy classes, under sb3-contrib's names, and the types that their methods take and return."""

from sb3_recurrent.batches import Decision, Evaluation
from sb3_recurrent.policies.auxiliary_losses import AuxiliaryLoss
from sb3_recurrent.policies.policy import (
    CnnLnLstmPolicy,
    MlpLnLstmPolicy,
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)
from sb3_recurrent.policies.sac_policy import RecurrentSACCnnPolicy, RecurrentSACMultiInputPolicy, RecurrentSACPolicy
from sb3_recurrent.spaces.distributions import ActionDistribution, Bernoulli, Categorical, Gaussian, Joint, Noise

MlpLstmPolicy = RecurrentActorCriticPolicy
CnnLstmPolicy = RecurrentActorCriticCnnPolicy
MultiInputLstmPolicy = RecurrentMultiInputActorCriticPolicy

__all__ = [
    "ActionDistribution",
    "AuxiliaryLoss",
    "Bernoulli",
    "Categorical",
    "CnnLnLstmPolicy",
    "CnnLstmPolicy",
    "Decision",
    "Evaluation",
    "Gaussian",
    "Joint",
    "MlpLnLstmPolicy",
    "MlpLstmPolicy",
    "MultiInputLstmPolicy",
    "Noise",
    "RecurrentActorCriticCnnPolicy",
    "RecurrentActorCriticPolicy",
    "RecurrentMultiInputActorCriticPolicy",
    "RecurrentSACCnnPolicy",
    "RecurrentSACMultiInputPolicy",
    "RecurrentSACPolicy",
]
