"""The classes that a file may name, under names that do not depend on how this package is laid out."""

import importlib
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_recurrent.memory import MEMORY_KINDS

ZOO_SCHEDULE = ("rl_zoo3.utils", "SimpleLinearSchedule")


@dataclass
class ZooSchedule:
    """Stands in for rl-zoo's `SimpleLinearSchedule`, to the last bit, so that its files open without rl-zoo."""

    initial_value: float

    def __call__(self, progress_remaining: float) -> float:
        return progress_remaining * self.initial_value

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (operator.mul, self.initial_value)


def public_classes() -> dict[str, type]:
    """Return our classes by each of their public paths. They are looked up late, since some of them import this module."""
    modules = map(importlib.import_module, ("sb3_recurrent", "sb3_recurrent.policies"))
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {path: value for path, value in exported.items() if isinstance(value, type)}


def harmless_classes() -> dict[str, type]:
    """Return the classes whose construction does nothing but arithmetic, whatever arguments a file gives them."""
    parts = (BasePolicy, BaseFeaturesExtractor, BaseBuffer, torch.optim.Optimizer)
    activations = {*nn.modules.activation.__all__, "Identity"} - {"MultiheadAttention"}
    optimizers = [
        kind for kind in vars(torch.optim).values() if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__
    ]
    from_sb3 = (FlattenExtractor, NatureCNN, CombinedExtractor, RMSpropTFLike)
    return {
        **{path: kind for path, kind in public_classes().items() if issubclass(kind, parts)},
        **{f"memory.{name}": kind for name, kind in MEMORY_KINDS.items()},
        **{f"torch.nn.{name}": getattr(nn, name) for name in activations},
        **{f"torch.optim.{kind.__name__}": kind for kind in optimizers},
        **{f"stable_baselines3.{kind.__name__}": kind for kind in from_sb3},
    }
