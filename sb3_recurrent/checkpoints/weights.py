"""Fitting saved weights, ours or sb3-contrib's, to a policy."""

from typing import Any

from torch import Tensor, nn

from sb3_recurrent.contrib.names import as_spelt_in
from sb3_recurrent.spaces.running_moments import RunningMoments, complete_old_moments


def fitting_weights(given: dict[str, Any], policy: nn.Module, exact_match: bool) -> dict[str, Any]:
    """Return the weights under the policy's names and in their saved order, checked before any of them is copied."""
    own = policy.state_dict()
    weights = {as_spelt_in(own, name): weight for name, weight in given.items()}
    for name, module in policy.named_modules():
        if isinstance(module, RunningMoments):
            complete_old_moments(weights, f"{name}.")
    for name in sorted(own.keys() - weights.keys()):
        if name.startswith("value_scale."):  # It starts as the identity, so it can be switched on for any saved model.
            weights[name] = own[name]
        elif (shared := _shared_name(name, own)) in weights:
            weights[name] = weights[shared]  # Before 1.7, SB3 listed a shared extractor only once.
    misfits = [
        f"`{name}` has another shape"
        for name, weight in own.items()
        if isinstance(weight, Tensor) and getattr(weights.get(name, weight), "shape", None) != weight.shape
    ]
    if exact_match:
        misfits += [
            f"`{name}` is {'missing' if name in own else 'not expected'}" for name in sorted(own.keys() ^ weights.keys())
        ]
    if misfits:
        raise ValueError(
            f"The saved weights do not fit this policy: {', '.join(misfits[:3])}. Keep the `policy_kwargs`, `use_sde` and "
            "`normalize_value` that they were trained with."
        )
    return weights


def _shared_name(name: str, own: dict[str, Any]) -> str:
    """Return the plain name of a weight that the actor's and the critic's extractors share. Other names pass unchanged."""
    plain = name.removeprefix("pi_").removeprefix("vf_")
    return plain if plain != name and plain in own and own[name].is_set_to(own[plain]) else name
