"""The classes that a file may name: the built-in ones, and those that the program has, without importing anything for it."""

import argparse
import dataclasses
import enum
import importlib
import operator
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cloudpickle
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.optim import Optimizer

from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.pickles.limits import NeedsCode
from sb3_recurrent.pickles.recipes import Call, Name
from sb3_recurrent.schedules import DecaySchedule, StepSchedule


@dataclasses.dataclass
class ZooSchedule:
    """Stands in for rl-zoo's `SimpleLinearSchedule`, to the last bit, so that its files open without rl-zoo."""

    initial_value: float

    def __call__(self, progress_remaining: float) -> float:
        return progress_remaining * self.initial_value

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (operator.mul, self.initial_value)


ZOO_SCHEDULE = ("rl_zoo3.utils", "SimpleLinearSchedule")
_PARTS = (nn.Module, Optimizer, BaseBuffer)
"""The kinds of class that a model is built from. Policies, extractors, memories and activations are all modules."""
_RECORDS = (
    *(spaces.Space, VecNormalize, RunningMeanStd, BaseBuffer, ActionNoise, nn.Module, enum.Enum),
    *(argparse.Namespace, types.SimpleNamespace),
)
"""The kinds of object that are restored by setting their attributes."""
_SCHEDULES = (ConstantSchedule, FloatSchedule, LinearSchedule, StepSchedule, DecaySchedule, ZooSchedule)
_KIND_BY_OPTION: dict[str, type] = {
    "policy_class": BasePolicy,
    "features_extractor_class": BaseFeaturesExtractor,
    "activation_fn": nn.Module,
    "optimizer_class": Optimizer,
    "default_optimizer": Optimizer,
    "rollout_buffer_class": BaseBuffer,
    "replay_buffer_class": BaseBuffer,
}
_PICKLED_HERE = vars(cloudpickle.cloudpickle).get("_DYNAMIC_CLASS_TRACKER_BY_ID", {})
"""The classes that this process has pickled by value, by cloudpickle's id. It tells namesakes apart."""
_OUR_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = {"torch", "gymnasium", "stable_baselines3", "sb3_contrib", _OUR_PACKAGE, *sys.stdlib_module_names}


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


def find_part(recipe: Any) -> type:
    """Return a class that the file may hand to a model, which will call it."""
    return _find(recipe, lambda kind: issubclass(kind, _PARTS))


def find_record(recipe: Any) -> type:
    """Return a class of which the file may hold an object. The class is never called."""
    return _find(recipe, _is_record)


def check_kinds(options: dict[Any, Any]) -> None:
    """Refuse a class under an option that expects another kind, such as an optimizer as `features_extractor_class`."""
    for option in options.keys() & _KIND_BY_OPTION.keys():
        value, expected = options[option], _KIND_BY_OPTION[option]
        kind = value.func if isinstance(value, partial) else value
        kind = kind if isinstance(kind, type) else type(kind)
        if callable(value) and not issubclass(kind, expected):
            raise NeedsCode(f"`{kind.__name__}` as `{option}`, which is no `{expected.__name__}`")


def _is_record(kind: type) -> bool:
    members = [member for parent in kind.__mro__[:-1] for member in vars(parent).items()]
    methods = {name for name, value in members if callable(value) or hasattr(value, "__get__")}
    has_fields = dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    only_holds_values = methods <= {"__init__", "__repr__", "__dict__", "__weakref__"}
    is_plain_data = only_holds_values or (has_fields and "__call__" not in methods)
    return "__del__" not in methods and (issubclass(kind, _RECORDS) or kind in _SCHEDULES or is_plain_data)


def _find(recipe: Any, is_of_kind: Callable[[type], bool]) -> type:
    module, name, tracked = _description(recipe)
    path = f"{module}.{name}".removeprefix("builtins.")
    at_its_path = tracked or _at_path(module, name)
    candidates = [at_its_path] if at_its_path is not None else _namesakes(module, name.rpartition(".")[2])
    found = [kind for kind in candidates if isinstance(kind, type) and is_of_kind(kind) and not _is_machinery(kind)]
    if len(found) == 1:
        return found[0]
    if found:
        raise NeedsCode(f"the class `{path}`, a name that {len(found)} of this program's classes have")
    if at_its_path is None:
        raise NeedsCode(f"`{path}`, which this program does not have. If that is a class of yours, import or define it first")
    raise NeedsCode(f"`{path}`, which is not among the parts that a file may name")


def _description(recipe: Any) -> tuple[str, str, Any]:
    """Return a class's module and name; and the class itself, if this very process has pickled it by value."""
    match recipe:
        case Name(module, name):
            return module, name, None
        case Call(Name("pkgutil", "resolve_name"), (str(path),)):
            module, _, name = path.rpartition(".")
            return module, name, None
        case Call(Name("_operator", "getitem"), (Call(_, ("sb3_recurrent.memory.MEMORY_KINDS",)), str(name))):
            return "memory", name, MEMORY_KINDS.get(name)
        case Call(Name("cloudpickle", "_make_skeleton_class"), (_, str(name), _, Call() as members, str(key), _)):
            home = members.fields().get("__module__")
            return home if isinstance(home, str) else "__main__", name, _PICKLED_HERE.get(key)
        case Call(Name("cloudpickle", "_make_skeleton_enum"), (_, str(name), _, _, str(module), str(key), _)):
            return module, name, _PICKLED_HERE.get(key)
    raise NeedsCode("a call of something that it computes")


def _at_path(module: str, name: str) -> Any:
    if (module, name) == ZOO_SCHEDULE:
        return ZooSchedule
    if module.partition(".")[0] == _OUR_PACKAGE:  # Our own are imported on first use, and may have moved.
        for kind in public_classes().values():
            if kind.__name__ == name:
                return kind
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # A module's `__getattr__` might import.
    return found


def _namesakes(module: str, name: str) -> list[type]:
    """Return the classes of this name, for one that was saved from `__main__` or has moved since.

    A library's class never stands in for another package's: a script's own `GELU` is not torch's.
    """
    package = module.partition(".")[0]
    homes = {kind: str(kind.__module__).partition(".")[0] for kind in _all_classes() if kind.__name__ == name}
    return [kind for kind, home in homes.items() if home == package or home not in _LIBRARIES]


def _all_classes() -> Iterator[type]:
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        yield kind
        children: list[type] = type.__subclasses__(kind)
        waiting += [child for child in children if child.__bases__[0] is kind]


def _is_machinery(kind: type) -> bool:
    """Return whether a class is torch's, but no layer or optimizer. `torch.fx.GraphModule`, for one, runs text as code."""
    module = str(kind.__module__)
    return module.startswith("torch.") and not module.startswith(("torch.nn.modules.", "torch.optim."))
