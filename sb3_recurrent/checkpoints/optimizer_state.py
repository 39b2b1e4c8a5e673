"""Optimizer state by parameter name. Positions differ between one group and two, and between us and sb3-contrib."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

# How a step is computed belongs to the optimizer at hand, not to the file.
_IMPLEMENTATION = ("params", "fused", "foreach", "capturable", "differentiable")


def with_names(optimizer: Optimizer, module: nn.Module) -> dict[str, Any]:
    """The optimizer's state dict, with torch's own `param_names` entry in each group."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    state_dict = optimizer.state_dict()
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        saved["param_names"] = [
            names.get(parameter, f"unnamed {at}") for at, parameter in zip(saved["params"], group["params"], strict=True)
        ]
    return state_dict


def load_by_name(
    saved: dict[str, Any], optimizer: Optimizer, module: nn.Module, weight_order: Sequence[str]
) -> dict[str, Any]:
    """`saved` renumbered for `optimizer`. Without names, its parameters are taken to be in the order of the saved weights."""
    own_names = dict(module.named_parameters())
    unnamed = iter([name for name in weight_order if name in own_names] or own_names)
    found = {}
    for group in saved["param_groups"]:
        for position, name in zip(group["params"], group.get("param_names", unnamed), strict=False):
            found[name] = group, saved["state"].get(position)

    state, groups = {}, []
    for group in with_names(optimizer, module)["param_groups"]:
        settings: dict[str, Any] = {}
        for position, name in zip(group["params"], group.pop("param_names"), strict=True):
            settings, moments = found.get(name, (settings, None))
            if moments is not None:
                state[position] = copy.deepcopy(moments)  # torch would share them with the model that they came from.
        groups.append(group | {key: value for key, value in settings.items() if key in group and key not in _IMPLEMENTATION})
    return {"state": state, "param_groups": groups}
