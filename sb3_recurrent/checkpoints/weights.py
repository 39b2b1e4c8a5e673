"""Fitting saved weights, ours or sb3-contrib's, to a policy."""

from typing import Any

from torch import Tensor, nn

from sb3_recurrent.policies.policy import our_weight_name


def fitting_weights(given: dict[str, Any], policy: nn.Module, exact_match: bool) -> dict[str, Any]:
    """The weights under our names and in their saved order, checked before any of them is copied."""
    own = policy.state_dict()
    weights = {our_weight_name(name): weight for name, weight in given.items()}
    for name in sorted(own.keys() - weights.keys()):
        if name.startswith("value_scale."):  # It starts as the identity, so it can be switched on for any saved model.
            weights[name] = own[name]
        elif name.startswith(("pi_", "vf_")) and name[3:] in weights and own[name].is_set_to(own.get(name[3:], Tensor())):
            weights[name] = weights[name[3:]]  # Before 1.7, SB3 listed a shared extractor only once.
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
