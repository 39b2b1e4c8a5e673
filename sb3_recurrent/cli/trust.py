"""What the settings in a run's folder may make the command do. The folder may be a stranger's."""

import ast
import importlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import gymnasium as gym
import rl_zoo3.import_envs  # noqa: F401  It imports the suites that the zoo knows, where they are installed.
import yaml
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from rl_zoo3.utils import SimpleLinearSchedule, get_class_by_name
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor, VecVideoRecorder

from sb3_recurrent.checks import suggestion
from sb3_recurrent.cli.yaml_file import Section, Tagged
from sb3_recurrent.pickles.classes import find_part
from sb3_recurrent.pickles.limits import NeedsCode
from sb3_recurrent.pickles.recipes import Name
from sb3_recurrent.schedules import DecaySchedule, StepSchedule

COMPONENTS = {"env_wrapper": gym.Wrapper, "vec_env_wrapper": VecEnvWrapper, "callback": BaseCallback}
"""The keys of an entry that list classes to build, and the kind of each."""
_WRITERS = (gym.wrappers.RecordVideo, VecVideoRecorder, CheckpointCallback, EvalCallback, SaveVecNormalizeCallback)
_SCHEDULES = (LinearSchedule, ConstantSchedule, SimpleLinearSchedule, StepSchedule, DecaySchedule)
# A run may have these imported. Whole packages would not do: they also hold scripts, which start when they are imported.
_KNOWN_MODULES = {"sb3_contrib.common.wrappers", "stable_baselines3.common.atari_wrappers"}
_KNOWN_MODULES |= {"popgym", "popgym.wrappers", "minigrid", "minigrid.wrappers", "memory_gym", "gymnasium_robotics"}
_KNOWN_MODULES |= {"ale_py", "highway_env", "neurogym", "panda_gym", "pybullet_envs_gymnasium"}
_IMPORTING_ENVS = ("GymV21Environment-v0", "GymV26Environment-v0")
"""Their argument `env_id` names a module to import."""
_WHERE_TO_RUN = "Unless it is installed, run the command in the folder that holds its file, or add that folder to PYTHONPATH."


@dataclass(frozen=True)
class Trust:
    """Turns settings into objects. Unless it allows code, it evaluates only plain values and builds only harmless classes."""

    allow_code: bool
    packages: tuple[str, ...] = ()
    """Those that the command line names."""

    def import_packages(self, saved: Iterable[str] = ()) -> None:
        """Import the command line's packages, and then those that a run was trained with."""
        if self.allow_code or self.packages:
            search_working_folder()
        others = [module for module in saved if not module.startswith("sb3_recurrent.")]  # Ours are registered already.
        for module in *self.packages, *others:
            self._require_importable("gym_packages", module)
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                if not f"{module}.".startswith(f"{error.name}."):
                    raise  # The module was found, and something that it imports was not.
                fix = "Leave out `.py`." if module.endswith(".py") else _WHERE_TO_RUN
                raise ValueError(f"The module `{module}`, from --gym-packages, was not found. {fix}") from error

    def require_env(self, env_id: str) -> None:
        """Raise an error unless the environment is registered. Gymnasium would import the module in `module:Env-v0`."""
        if env_id not in gym.registry:
            hint = suggestion(env_id, gym.registry)
            raise ValueError(
                f"No environment {env_id} is registered.{hint} Name the module that registers it with --gym-packages. "
                + _WHERE_TO_RUN
            )
        if env_id in _IMPORTING_ENVS and not self.allow_code:
            raise refusal("env", f"is {env_id}, which imports a module that the run chooses")

    def evaluate(self, key: str, code: str, names: dict[str, Any]) -> Any:
        """Return the value of a piece of Python, which may use `names`."""
        try:
            if self.allow_code:
                return eval(code.strip(), dict(names))
            tree = ast.parse(code.strip(), mode="eval")
        except Exception as error:
            raise ValueError(f"`{key}` is evaluated as Python, which failed with {type(error).__name__}: {error}.") from error
        return _plain_value(key, tree.body, names)

    def find_class(self, key: str, path: str) -> type:
        """Return the class for a key such as `activation_fn`, from its dotted path."""
        found = self._imported(key, path)
        if not (self.allow_code or _is_harmless(found)):
            raise refusal(key, f"names {path}")
        return found

    def built(self, key: str, value: Any) -> Any:
        """Return the value with each YAML tag in it made into its object: without code, a class or a schedule."""
        if type(value) in (dict, Section):
            return {self.built(key, name): self.built(key, item) for name, item in value.items()}
        if type(value) in (list, tuple):
            items = [self.built(key, item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if not isinstance(value, Tagged):
            return value
        if value.kind == "name":
            return self.find_class(key, value.path)
        if self.allow_code:
            return yaml.unsafe_load(yaml.dump(value))
        schedule = {f"{kind.__module__}.{kind.__name__}": kind for kind in _SCHEDULES}.get(value.path)
        if value.kind != "object" or schedule is None:
            raise refusal(key, f"has the YAML tag !!{value.tag}")
        return schedule(**self.built(key, value.content))

    def component(self, key: str, item: Any) -> tuple[Any, Any]:
        """Return the class and the arguments of a wrapper or callback: its dotted path, alone or with arguments under it."""
        if isinstance(item, dict) and len(item) != 1:
            raise ValueError(
                f"`{key}` has {', '.join(map(str, item))} side by side. Indent the arguments further than their class."
            )
        ((name, arguments),) = item.items() if isinstance(item, dict) else [(item, None)]
        name = name.path if isinstance(name, Tagged) and name.kind == "name" else self.built(key, name)
        found, arguments = self._imported(key, name) if isinstance(name, str) else name, self.built(key, arguments)
        if self.allow_code:
            return found, arguments
        if not (isinstance(found, type) and issubclass(found, COMPONENTS[key])):
            raise refusal(key, f"names {name}, which is no {COMPONENTS[key].__name__}")
        if issubclass(found, _WRITERS) or (issubclass(found, Monitor | VecMonitor) and "filename" in (arguments or ())):
            raise refusal(key, f"names {name}, which writes files")
        return found, arguments

    def _imported(self, key: str, path: str) -> Any:
        self._require_importable(key, path.rpartition(".")[0])
        try:
            return get_class_by_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"`{key}` names {path!r}, which cannot be imported as `module.Class`: {error}.") from error

    def _require_importable(self, key: str, module: str) -> None:
        if self.allow_code or module in sys.modules or module in _KNOWN_MODULES:
            return
        is_named = any(f"{module}.".startswith(f"{package}.") for package in self.packages)
        if not is_named or module.endswith(".__main__"):
            raise refusal(key, f"would import `{module}`", f"add `--gym-packages {module}`, or --allow-code")


OWN = Trust(allow_code=True)
"""For the command line and a --conf-file, which are the user's own."""


def listed(entry: dict[str, Any], key: str) -> list[Any]:
    """Return an entry's wrappers or callbacks. A single one may be written without a list."""
    items = entry.get(key) or []
    return items if isinstance(items, list) else [items]


def refusal(key: str, what: str, way_out: str = "add --allow-code") -> ValueError:
    return ValueError(f"The run's `{key}` {what}. A run's files may not run code. If you trust this run, {way_out}.")


def search_working_folder() -> None:
    """Let imports find the user's own modules, as under `python -m`.

    Only a command line that names such modules gets this. The folder may be a stranger's run, and libraries try to import
    modules that are not installed: the zoo tries `custom_envs`.
    """
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _plain_value(key: str, node: ast.expr, names: dict[str, Any]) -> Any:
    """Evaluate literals, `dict(...)`, harmless classes such as `nn.ReLU`, and schedules such as `LinearSchedule(1, 0, 1)`."""

    def value(part: ast.expr) -> Any:
        return _plain_value(key, part, names)

    match node:
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
            return ast.literal_eval(node)
        case ast.List(items):
            return list(map(value, items))
        case ast.Tuple(items):
            return tuple(map(value, items))
        case ast.Dict(keys, items) if all(keys):
            return {value(name): value(item) for name, item in zip(filter(None, keys), items, strict=True)}
        case ast.Call(function, arguments, keywords) if _named(function, names) in (dict, *_SCHEDULES):
            if all(word.arg for word in keywords):
                options = {str(word.arg): value(word.value) for word in keywords}
                return _named(function, names)(*map(value, arguments), **options)
        case ast.Name() | ast.Attribute() if _is_harmless(_named(node, names)):
            return _named(node, names)
    raise refusal(key, f"holds the Python `{ast.unparse(node)[:80]}`")


def _named(node: ast.expr, names: dict[str, Any]) -> Any:
    """Return what a name such as `th.nn.ReLU` stands for, or `None`."""
    if isinstance(node, ast.Name):
        return dict if node.id == "dict" else names.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(module := _named(node.value, names), ModuleType):
        return vars(module).get(node.attr)
    return None


def _is_harmless(found: Any) -> bool:
    """Return whether this is a class that a model's file may name too."""
    try:
        return isinstance(found, type) and find_part(Name(found.__module__, found.__qualname__)) is found
    except NeedsCode:
        return False
