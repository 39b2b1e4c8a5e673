"""A policy's features by compiled code: for an extractor that only flattens, and for SB3's `NatureCNN`."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from sb3_recurrent.batches import map_parts
from sb3_recurrent.kernels.layers import Layers
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.convolutions import convolved_features
from sb3_recurrent.running_moments import LIMIT, exact_type
from sb3_recurrent.spaces import observations
from sb3_recurrent.stock import NotStock, has_stock_methods, is_all_stock, require, view

_FEATURE_METHODS = ("extract_features", "extract_feature_pair", "extract_actor_features")


def fastest_features(policy: RecurrentActor, layers: Layers) -> Callable[[Any], tuple[Tensor, Tensor]]:
    """Return a function that does what `policy.extract_feature_pair` does, while the policy's modules stay as they are."""
    flattened = flat_features(policy, layers) if policy.device.type == "cpu" else None
    if flattened is None:
        return convolved_features(policy)
    part = policy.observation_adapter.parts.get("")
    if type(part) is observations._Part and len(part.shape) == 1:  # A vector is its own features.
        return lambda obs: (obs.float(),) * 2

    def features(obs: Any) -> tuple[Tensor, Tensor]:
        if any(part.requires_grad for part in (obs.values() if isinstance(obs, dict) else [obs])):
            return policy.extract_feature_pair(obs)
        with np.errstate(all="ignore"):  # torch does not warn either.
            shared = torch.from_numpy(flattened(map_parts(Tensor.numpy, obs)))
        return shared, shared

    return features


def flat_features(policy: RecurrentActor, layers: Layers) -> Callable[[Any], ndarray] | None:
    """Return `extractor(adapter.encode(obs))` as a function of a batch of arrays; `None` unless it only flattens."""
    adapter, extractor = policy.observation_adapter, cast(Any, policy.features_extractor)
    try:
        require(policy.share_features_extractor and has_stock_methods(policy, *_FEATURE_METHODS))
        require(type(extractor) is (CombinedExtractor if adapter.is_dict else FlattenExtractor))
        require(is_all_stock(adapter) and is_all_stock(extractor))
        if not adapter.is_dict:
            return _flattened(adapter.parts[""], extractor.flatten, layers)
        require(extractor.extractors.keys() == adapter.parts.keys())
        parts = [(key, _flattened(adapter.parts[key], flatten, layers)) for key, flatten in extractor.extractors.items()]
        return lambda obs: np.concatenate([flattened(obs[key]) for key, flattened in parts], 1)
    except NotStock:
        return None


def _flattened(part: Any, flatten: Any, layers: Layers) -> Callable[[ndarray], ndarray]:
    require(type(flatten) is nn.Flatten and (flatten.start_dim, flatten.end_dim) == (1, -1))

    def rows(values: ndarray, dtype: Any = np.float32) -> ndarray:
        return values.astype(dtype, "C").reshape(len(values), -1)

    if type(part) is observations._Image:
        return lambda values: rows(values) / 255
    if type(part) is observations._Categories:
        columns, symbols = view(part.columns, -1, dtype=torch.int64), view(part.symbols, -1, dtype=torch.int64)
        one_hot = layers.kernel("inputs").one_hot
        return lambda values: one_hot(rows(values, np.int64), columns, symbols)
    if type(part) is observations._Standardized:
        moments, standardized = part.moments, layers.kernel("inputs").standardized
        origin, mean, std = (view(tensor, *part.shape) for tensor in (moments.origin, moments.mean, moments.std))
        settings = mean.reshape(-1), std.reshape(-1)
        knee = view(moments.knee)
        return lambda values: standardized(rows(values - origin.astype(exact_type(values.dtype))), *settings, knee[()], LIMIT)
    require(type(part) in (observations._Part, observations._Scalar))
    return rows
