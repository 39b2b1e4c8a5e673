"""Optimizer state by parameter name. Positions differ between one group and two, and between us and sb3-contrib."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_recurrent.checks import warn_user
from sb3_recurrent.contrib.names import as_spelt_in

# How a step is computed belongs to the optimizer at hand, not to the file.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable", "initial_lr"}


def with_names(optimizer: Optimizer, module: nn.Module) -> dict[str, Any]:
    """The optimizer's state dict, with torch's own `param_names` entry in each group."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    state_dict = optimizer.state_dict()
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        saved["param_names"] = [
            names.get(parameter, f"unnamed {at}") for at, parameter in zip(saved["params"], group["params"], strict=True)
        ]
    return state_dict


def matched_by_name(
    saved: dict[str, Any], optimizer: Optimizer, module: nn.Module, weight_order: Sequence[str]
) -> dict[str, Any]:
    """`saved` renumbered for `optimizer`. Without names, its parameters are taken to be in the order of the saved weights."""
    own_names = dict(module.named_parameters())
    try:
        found = _by_name(saved, _parameter_order(module, weight_order))
        found = {as_spelt_in(own_names, name): entry for name, entry in found.items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The saved optimizer state is damaged ({error!r}).") from error
    own_settings = optimizer.param_groups[0].keys() - _NOT_SETTINGS
    # Releases of torch add settings, but only another kind of optimizer both adds some and lacks some.
    if not found or any(theirs.keys() - own_settings and own_settings - theirs.keys() for theirs, _ in found.values()):
        warn_user("The saved optimizer is of another kind or has other parameters, so ours starts afresh.")
        found = {}

    state, groups = {}, []
    for group, live in zip(with_names(optimizer, module)["param_groups"], optimizer.param_groups, strict=True):
        settings: dict[str, Any] = {}
        for position, name, parameter in zip(group["params"], group.pop("param_names"), live["params"], strict=True):
            settings, moments = found.get(name, (settings, {}))
            if moments:
                state[position] = {key: _own_copy(name, key, value, parameter, group) for key, value in moments.items()}
        groups.append(group | {key: value for key, value in settings.items() if key in group})
    return {"state": state, "param_groups": groups}


def _parameter_order(module: nn.Module, weight_order: Sequence[str]) -> list[str]:
    """The saved weights, less buffers and the further names of a shared extractor."""
    parameters = dict(module.named_parameters())
    others = module.state_dict().keys() - parameters.keys()
    return [name for name in weight_order if name not in others] or list(parameters)


def _by_name(saved: dict[str, Any], order: list[str]) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """Each parameter's settings and moments; nothing, if it cannot be told which parameter is which."""
    groups = saved["param_groups"]
    if all("param_names" in group for group in groups):
        order = [name for group in groups for name in group["param_names"]]
    states = [
        ({key: group[key] for key in group.keys() - _NOT_SETTINGS}, {**saved["state"].get(position, {})})
        for group in groups
        for position in group["params"]
    ]
    return dict(zip(order, states, strict=True)) if len(order) == len(states) else {}


def _own_copy(name: str, key: str, value: Any, parameter: Tensor, group: dict[str, Any]) -> Any:
    """torch would share a moment with the model that it came from, and its fused steps trust a moment's shape and strides."""
    if isinstance(value, Tensor) and key != "step" and value.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    if "fused" in group and isinstance(value, Tensor) and (key != "step" or value.numel() != 1):
        raise ValueError(f"The saved optimizer state does not fit this policy: `{key}` of `{name}` has another shape.")
    return copy.deepcopy(value)
