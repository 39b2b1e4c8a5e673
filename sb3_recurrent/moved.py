"""Keeps the paths of modules that have moved importable, since pickles that users have saved name classes by module."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each former module, and the modules that hold its classes and functions now.
_MOVED = {
    "algorithms.base": ["algorithms.on_policy"],
    "algorithms.cloning": ["cloning.cloner"],
    "algorithms.collection": ["training.collector"],
    "algorithms.demonstrations": ["cloning.demonstrations"],
    "algorithms.environments": ["vec_env.wrapping", "vec_env.faults"],
    "algorithms.optimizing": ["training.optimizers"],
    "cli.stacking": ["cli.environments"],
    "deploy.normalization": ["deploy.models"],
    "fast.predict": ["stock"],
    "policies.actions": ["spaces.actions"],
    "policies.called_memory": ["contrib.called_memory"],
    "policies.contrib": ["contrib.methods"],
    "policies.dense": ["policies.extractors"],
    "policies.dict_keys": ["policies.extractors"],
    "policies.distributions": ["spaces.distributions"],
    "policies.foreign": ["contrib.foreign_policies"],
    "policies.masks": ["spaces.masks", "vec_env.masks"],
    "policies.network": ["policies.policy"],
    "policies.observations": ["spaces.observations"],
    "policies.prediction": ["prediction"],
    "policies.reward_predictor": ["policies.auxiliary_losses"],
    "policies.window": ["policies.extractors"],
    "spaces.running_moments": ["running_moments"],
}
_RENAMED = {"FastPredict": "StandIns"}


class _MovedModules(MetaPathFinder, Loader):
    """An import hook, so that it serves `torch.load` and `pickle.load` as well as our own `load`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and module in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for home in _MOVED[module.__name__.partition(".")[2]]:
            members = vars(import_module(f"{__package__}.{home}"))
            vars(module).update({name: value for name, value in members.items() if not name.startswith("__")})
            vars(module).update({old: members[new] for old, new in _RENAMED.items() if new in members})


def keep_importable() -> None:
    sys.meta_path.append(_MovedModules())
