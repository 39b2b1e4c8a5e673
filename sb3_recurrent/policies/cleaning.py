"""Telling whether a policy copes with NaN or infinity in an observation, as one with `nan_to_num` in its extractor does."""

from typing import Any

import torch

from sb3_recurrent.batches import as_tensors
from sb3_recurrent.policies.contrib import own_methods
from sb3_recurrent.policies.modes import evaluation_mode


@torch.no_grad()
def cleans(policy: Any, obs: Any) -> bool:
    """Return whether the features of a batch are finite. A policy with its own `forward` is judged later, by its output."""
    if own_methods(policy):
        return True
    tensors = as_tensors(obs, policy.device)
    with evaluation_mode(policy):
        lacks_keys = any(key not in obs for key in policy.critic_only_keys)
        features = [policy._actor_features(tensors)] if lacks_keys else policy._features(tensors)
    return all(part.isfinite().all() for part in features)
