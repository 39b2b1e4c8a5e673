"""Fitting saved weights and optimizer state, ours or sb3-contrib's, to a policy."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_recurrent.checks import warn_user
from sb3_recurrent.contrib.zips import as_spelt_in
from sb3_recurrent.files import File, name_of
from sb3_recurrent.running_moments import RunningMoments, complete_old_moments

# How a step is computed belongs to the optimizer at hand, not to the file.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable", "initial_lr"}


@contextmanager
def misfit_named(file: File) -> Iterator[None]:
    """Name the file in an error about tensors that came from it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name_of(file)} does not fit the model. {error}") from error


def fitting_weights(given: dict[str, Any], policy: nn.Module, exact_match: bool) -> dict[str, Any]:
    """Return the weights under the policy's names and in their saved order, checked before any of them is copied."""
    own = policy.state_dict()
    weights = {as_spelt_in(own, name): weight for name, weight in given.items()}
    for name, module in policy.named_modules():
        if isinstance(module, RunningMoments):
            complete_old_moments(weights, f"{name}.")
    for name in sorted(own.keys() - weights.keys()):
        shared = _shared_name(name, own)
        if name.startswith("value_scale."):  # It starts as the identity, so it can be switched on for any saved model.
            weights[name] = own[name]
        elif shared in weights:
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


# Optimizer state goes by name. Positions differ between one group and two, and between us and sb3-contrib.


def with_names(optimizer: Optimizer, module: nn.Module) -> dict[str, Any]:
    """Return the optimizer's state dict, with torch's own `param_names` entry in each group."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    state_dict = optimizer.state_dict()
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        saved["param_names"] = [
            names.get(parameter, f"unnamed {at}") for at, parameter in zip(saved["params"], group["params"], strict=True)
        ]
    return state_dict


def fitting_optimizer_state(
    saved: dict[str, Any], optimizer: Optimizer, module: nn.Module, weight_order: Sequence[str]
) -> dict[str, Any]:
    """Return `saved` renumbered for `optimizer`. Without names, its parameters are in the order of the saved weights."""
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
    """Return the names of the saved weights, less buffers and the further names of a shared extractor."""
    parameters = dict(module.named_parameters())
    others = module.state_dict().keys() - parameters.keys()
    return [name for name in weight_order if name not in others] or list(parameters)


def _by_name(saved: dict[str, Any], order: list[str]) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """Return each parameter's settings and moments; nothing, if it cannot be told which parameter is which."""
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
