"""What deployment and analysis need to know about a model."""

from typing import Any

from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.vec_env.kept_statistics import kept_statistics, scales_observations


def policy_of(model: Any) -> RecurrentActorCriticPolicy:
    policy = getattr(model, "policy", model)
    if not isinstance(policy, RecurrentActorCriticPolicy):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(
            f"`model` must be one of sb3_recurrent's models, got a {kind}. "
            "`sb3_recurrent.RecurrentPPO.load(path)` opens a saved one, sb3-contrib's too."
        )
    return policy


def had_normalized_observations(model: Any) -> bool:
    """Return whether the model was trained on observations that its environment normalised."""
    return scales_observations(kept_statistics(model))
