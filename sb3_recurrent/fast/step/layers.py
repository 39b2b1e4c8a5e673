"""A policy's layers without a state, as functions of arrays: the features, the encoder and the heads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_recurrent.fast.step import arithmetic
from sb3_recurrent.fast.step.arithmetic import LAYER_NORM_EPSILON, LINEAR, RELU, TANH, F
from sb3_recurrent.fast.step.snapshot import Snapshot
from sb3_recurrent.fast.stock import NotStock, require
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.spaces import observations
from sb3_recurrent.spaces.observations import ObservationAdapter
from sb3_recurrent.spaces.running_moments import LIMIT, RunningMoments, exact_type

_ACTIVATIONS = {nn.ReLU: RELU, nn.Tanh: TANH}
_ROWS_WORTH_PANELS = 4  # As in `dense.forward`, so that a rollout rounds alike with a callback and without.


class Rollout(NamedTuple):
    n_envs: int
    is_watched: bool
    """Whether a user's code runs between steps. If none does, work can be done once for many steps."""


class Layer(NamedTuple):
    """A function whose result is a new contiguous float32 array `[E, width]`."""

    run: Callable[[Any], ndarray]
    width: int


class Layers:
    """Turns stock modules into functions of arrays. Any other module raises `NotStock`.

    The functions read the weights where they lie, except that a rollout which nobody watches lays its matrices out once.
    Each method is told the `width` of the input, and requires weights of exactly the shapes that go with it.
    """

    def __init__(self, snapshot: Snapshot, rollout: Rollout | None) -> None:
        self.snapshot, self.rollout = snapshot, rollout

    def fastest(self, function: F) -> F:
        """Return one of the functions in `arithmetic`, or in a rollout its kernel."""
        return arithmetic.kernel_for(function) if self.rollout else function

    def affine(self, weight: ndarray, bias: ndarray, activation: int = LINEAR) -> Layer:
        linear, rollout = self.fastest(arithmetic.linear), self.rollout
        is_worth_it = rollout and not rollout.is_watched and rollout.n_envs >= _ROWS_WORTH_PANELS
        if not (is_worth_it and load_compiled("dense") and (kernel := load_compiled("dense_step"))):
            return Layer(lambda x: linear(x, weight, bias, activation), len(bias))
        panels, from_panels = kernel.laid_out(weight), kernel.forward

        def run(x: ndarray) -> ndarray:
            if len(x) < _ROWS_WORTH_PANELS:
                return linear(x, weight, bias, activation)
            return from_panels(x, panels, bias, activation)

        return Layer(run, len(bias))

    def linear(self, module: Any, width: int, n_outputs: int | None = None, activation: int = LINEAR) -> Layer:
        module, array = self.snapshot.stock(module, nn.Linear), self.snapshot.array
        n_outputs = module.out_features if n_outputs is None else n_outputs
        return self.affine(array(module, "weight", n_outputs, width), array(module, "bias", n_outputs), activation)

    def layer_norm(self, module: Any, width: int) -> Layer:
        module = self.snapshot.stock(module, nn.LayerNorm)
        require(module.eps == LAYER_NORM_EPSILON and module.normalized_shape == (width,))
        gain, bias = (self.snapshot.array(module, name, width) for name in ("weight", "bias"))
        normalized = self.fastest(arithmetic.normalized)
        return Layer(lambda x: normalized(x) * gain + bias, width)

    def chain(self, module: Any, width: int) -> Layer:
        """Return a layer or a `Sequential` of them, as the function of its input. An empty one returns that input."""
        modules, runs = list(self._in_order(module)), []
        while modules:
            module = modules.pop(0)
            if type(module) is nn.SiLU:
                self.snapshot.stock(module, nn.SiLU)
                run: Any = self.fastest(arithmetic.silu)
            elif type(module) is nn.LayerNorm:
                run, width = self.layer_norm(module, width)
            elif modules and (kind := type(modules[0])) in _ACTIVATIONS:
                self.snapshot.stock(modules.pop(0), kind)
                run, width = self.linear(module, width, activation=_ACTIVATIONS[kind])
            else:
                run, width = self.linear(module, width)
            runs.append(run)

        def run_all(x: ndarray) -> ndarray:
            for run in runs:
                x = run(x)
            return x

        return Layer(runs[0] if len(runs) == 1 else run_all, width)

    def features(self, adapter: Any, extractor: Any) -> Callable[[Any], ndarray]:
        """Return `extractor(adapter.encode(obs))` as a function of a batch, for an extractor that only flattens."""
        adapter = self.snapshot.stock(adapter, ObservationAdapter)
        self.snapshot.watch_values(adapter.parts)
        if not adapter.is_dict:
            return self._flattened(adapter.parts[""], self.snapshot.stock(extractor, FlattenExtractor).flatten)
        by_key = self.snapshot.stock(self.snapshot.stock(extractor, CombinedExtractor).extractors, nn.ModuleDict)
        require(by_key.keys() == adapter.parts.keys())
        parts = [(key, self._flattened(adapter.parts[key], flatten)) for key, flatten in by_key.items()]
        return lambda obs: np.concatenate([flattened(obs[key]) for key, flattened in parts], 1)

    def _flattened(self, part: Any, flatten: Any) -> Callable[[ndarray], ndarray]:
        snapshot, kind = self.snapshot, type(part)
        flatten, part = snapshot.stock(flatten, nn.Flatten), snapshot.stock(part, kind)
        require((flatten.start_dim, flatten.end_dim) == (1, -1))
        if kind in (observations._Part, observations._Scalar):
            return lambda values: values.astype(np.float32, "C").reshape(len(values), -1)
        if kind is observations._Image:
            return lambda values: values.astype(np.float32, "C").reshape(len(values), -1) / 255
        if kind is observations._Categories:
            columns, symbols = (
                snapshot.array(part, name, len(part.columns), dtype=torch.int64) for name in ("columns", "symbols")
            )
            one_hot = self.fastest(arithmetic.one_hot)
            return lambda values: one_hot(values.astype(np.int64, "C").reshape(len(values), -1), columns, symbols)
        if kind is observations._Standardized:
            moments = snapshot.stock(part.moments, RunningMoments)
            origin, mean, std = (snapshot.array(moments, name, *part.shape) for name in ("origin", "mean", "std"))
            knee = snapshot.array(moments, "knee")

            def standardized(values: ndarray) -> ndarray:
                values = values - origin.astype(exact_type(values.dtype), copy=False)
                values = ((values.astype(np.float32, "C", copy=False) - mean) / std).reshape(len(values), -1)
                if np.abs(values).max() <= knee:
                    return values
                inner = np.minimum(np.maximum(values, -knee), knee)
                values = inner + np.copysign(0.5 * np.log1p(np.abs(values - inner)), values)
                return np.minimum(np.maximum(values, -LIMIT), LIMIT)

            return standardized
        raise NotStock

    def _in_order(self, module: Any) -> Iterator[Any]:
        if type(module) is nn.Sequential:
            for member in self.snapshot.stock(module, nn.Sequential):
                yield from self._in_order(member)
        else:
            yield module
