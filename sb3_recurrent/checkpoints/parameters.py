"""Fitting saved state dicts, ours or sb3-contrib's, to a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sb3_recurrent.checkpoints.archive import read_parameters
from sb3_recurrent.checkpoints.optimizer_state import matched_by_name
from sb3_recurrent.checkpoints.weights import fitting_weights
from sb3_recurrent.checks import flag
from sb3_recurrent.contrib.foreign_policies import adopt
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.files import File, name_of
from sb3_recurrent.vec_env.normalization import hand_over_statistics


@contextmanager
def misfit_named(file: File) -> Iterator[None]:
    """Name the file in an error about tensors that came from it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name_of(file)} does not fit the model. {error}") from error


def fitting_parameters(model: Any, load_path_or_dict: Any, exact_match: bool, allow_code: bool) -> dict[str, Any]:
    """Return the state dicts of a dict or a file, checked, and named and ordered as the model's own are.

    A file's weights come with the statistics that they were trained under, which the model takes.
    """
    connection.wait_until_written(load_path_or_dict)
    if isinstance(load_path_or_dict, dict):
        return _fitted(model, dict(load_path_or_dict), exact_match)
    params, attributes = read_parameters(load_path_or_dict, flag("allow_code", allow_code))
    with misfit_named(load_path_or_dict):
        params = _fitted(model, params, exact_match)
    if "_normalization" in attributes:
        model._normalization = attributes["_normalization"]
        if model.env is not None:
            hand_over_statistics(model._normalization, model.env)
    return params


def _fitted(model: Any, params: dict[str, Any], exact_match: bool) -> dict[str, Any]:
    expected = set(model._get_torch_save_params()[0])
    if exact_match and params.keys() != expected:
        raise ValueError(
            f"{type(model).__name__} has the state dicts {sorted(expected)}, but got {sorted(params)}. Use the class that "
            "saved them; or, to take only some, `set_parameters(..., exact_match=False)`."
        )
    policy, weights = model._uncompiled_policy, {}
    adopt(policy)  # A subclass's own `_setup_model` may have built it.
    if "policy" in params:
        weights = fitting_weights(params["policy"], policy, exact_match)
        prefix = "" if policy is model.policy else "_orig_mod."
        params["policy"] = {prefix + name: weight for name, weight in weights.items()}
    if "policy.optimizer" in params:
        params["policy.optimizer"] = matched_by_name(params["policy.optimizer"], policy.optimizer, policy, list(weights))
    return params
