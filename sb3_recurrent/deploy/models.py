"""What deployment and analysis need to know about a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sb3_recurrent.policies import RecurrentActorCriticPolicy


def policy_of(model: Any) -> RecurrentActorCriticPolicy:
    policy = getattr(model, "policy", model)
    if not isinstance(policy, RecurrentActorCriticPolicy):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(
            f"`model` must be one of sb3_recurrent's models, got a {kind}. "
            "`sb3_recurrent.RecurrentPPO.load(path)` opens a saved one, sb3-contrib's too."
        )
    return policy


def critic_only_keys(policy: RecurrentActorCriticPolicy) -> tuple[str, ...]:
    return policy._options.critic_only_keys


def had_normalized_observations(model: Any) -> bool:
    """Whether the model was trained under `VecNormalize`. A loaded one cannot tell whether that scaled only the rewards."""
    if (normalizer := getattr(model, "_vec_normalize_env", None)) is not None:
        return normalizer.norm_obs
    return getattr(model, "_last_original_obs", None) is not None


@contextmanager
def evaluation_mode(policy: RecurrentActorCriticPolicy) -> Iterator[None]:
    was_training = policy.training
    policy.set_training_mode(False)
    try:
        yield
    finally:
        policy.set_training_mode(was_training)
