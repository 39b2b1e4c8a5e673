"""Finding the entry of hyperparameters that a command line asks for, and checking its keys."""

import argparse
import importlib
import inspect
import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

from sb3_recurrent.algorithms.building import refuse_policy_options
from sb3_recurrent.checks import flag, known_names, suggestion, warn_user
from sb3_recurrent.cli.registration import ALGORITHMS, auto_defaults, chosen_memory
from sb3_recurrent.cli.trust import OWN, Trust
from sb3_recurrent.cli.values import evaluated, merged, tidied, with_memory
from sb3_recurrent.cli.yaml_file import Section, read_yaml
from sb3_recurrent.policies.sac_policy import SAC_POLICY_OPTIONS
from sb3_recurrent.policies.sb3_base import POLICY_OPTIONS

_ZOO_KEYS = {"n_timesteps", "n_envs", "normalize", "frame_stack", "env_wrapper", "vec_env_wrapper", "callback"}
_ZOO_KEYS |= {"env_kwargs", "monitor_kwargs"}
_OFF_POLICY_KEYS = {"noise_type", "noise_std"}
_FLAGS = {
    "env": "--env",
    "seed": "--seed",
    "device": "--device",
    "verbose": "--verbose",
    "tensorboard_log": "--tensorboard-log",
}


@dataclass
class Entry:
    """One environment's hyperparameters, with the place of each for errors to name."""

    name: str
    source: str | None
    """The file or module. `None` for an environment that has no entry."""
    values: dict[str, Any]
    places: dict[str, str]
    """Where each key was written."""
    trust: Trust = OWN

    def update(self, values: dict[str, Any], place: str) -> None:
        self.values |= values
        self.places |= dict.fromkeys(values, place)

    def merge(self, changes: dict[str, Any], place: str) -> None:
        """Update the keys, and let a dict such as `policy_kwargs` keep what the change does not name."""
        for key, change in changes.items():
            self.places[key] = f"{self.places[key]} and {place}" if isinstance(change, dict) and key in self.places else place
            with self.blaming(key):
                self.values[key] = merged(key, self.values.get(key), change)

    def _mapped(self, convert: Callable[[str, Any], Any]) -> dict[str, Any]:
        """Return `convert(key, value)` for each key."""
        converted = {}
        for key, value in self.values.items():
            with self.blaming(key):
                converted[key] = convert(key, value)
        return converted

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        """Add the place of `key` to an error."""
        try:
            yield
        except (ValueError, TypeError, ImportError, AttributeError, AssertionError) as error:
            raise ValueError(f"{self.places[key]}: {error}") from error

    @property
    def is_auto(self) -> bool:
        """Whether the entry starts from the settings of the algorithm's `auto`."""
        with self.blaming("auto"):
            return flag("auto", self.values.get("auto", False))

    def take_trial(self, params: dict[str, Any], algo: str) -> None:
        """Take the values that a search drew for one trial."""
        self.update(HYPERPARAMS_CONVERTER[algo](params), "--trial-id")
        if "memory" in params:
            self.set_memory(*chosen_memory(params))

    def set_memory(self, name: str, size: int | None = None) -> None:
        self.places.setdefault("policy_kwargs", "--memory")
        with self.blaming("policy_kwargs"):
            self.values |= with_memory(self.values, name, size)

    def complete(self, algo: str) -> None:
        """Check the keys, and add those that an entry with `auto: true` may leave out."""
        known = _known_keys(algo)
        for key in self.values:
            with self.blaming(key):
                if key in _FLAGS:
                    raise ValueError(f"`{key}` is not a hyperparameter. Give it on the command line, as {_FLAGS[key]}.")
                if algo in ALGORITHMS:
                    refuse_policy_options([key], known, SAC_POLICY_OPTIONS if algo == "sac_lstm" else POLICY_OPTIONS)
                known_names("key", [key], known)
        if self.is_auto:
            left_out = {key: value for key, value in auto_defaults(algo).items() if key not in self.values}
            self.update(left_out, self.places["auto"])
            return
        for key, example in ("policy", "MlpLstmPolicy"), ("n_timesteps", "1e5"):
            if key not in self.values:
                entry = f"The entry `{self.name}` in {self.source}" if self.source else "Without `auto`, the default entry"
                auto = "`auto: true` to start from `auto`'s settings, or " if auto_defaults(algo) else ""
                raise ValueError(f"{entry} lacks `{key}`. Add {auto}a line such as `{key}: {example}`.")

    def tidy(self, env_id: str) -> None:
        self.values = self._mapped(partial(tidied, env_id=env_id, trust=self.trust))

    def evaluated(self) -> dict[str, Any]:
        """Return the values of a tidied entry as the zoo takes them."""
        return self._mapped(partial(evaluated, trust=self.trust))


def requested_entry(args: argparse.Namespace, entry: Entry | None = None) -> Entry:
    """Return the environment's entry, or `entry`, with the changes that `train`'s flags make."""
    if (args.memory or args.optimize_memory is not None) and args.algo not in ALGORITHMS:
        raise ValueError(f"{args.algo} has no memory to choose. Use one of {', '.join(ALGORITHMS)} as --algo.")
    entry = entry or find_entry(args.conf_file, args.algo, args.env, ExperimentManager.is_atari(args.env))
    params = {} if args.trial_id is None else load_trial(args, args.trial_id)
    if params:
        entry.take_trial(params, args.algo)
    entry.merge(args.hyperparams or {}, "--hyperparams")
    if args.n_timesteps > 0:
        entry.update({"n_timesteps": args.n_timesteps}, "--n-timesteps")
    if args.env_kwargs:
        entry.merge({"env_kwargs": args.env_kwargs}, "--env-kwargs")
    entry.complete(args.algo)
    entry.tidy(args.env)
    if "memory" in params:  # Again, since in the search the draw came after --hyperparams.
        entry.set_memory(*chosen_memory(params))
    if args.memory:
        entry.set_memory(args.memory)
    return entry


def load_trial(args: argparse.Namespace, trial_id: int | None) -> dict[str, Any]:
    """Return what a stored search drew for a trial, or for its best one."""
    if not (args.storage and args.study_name):
        raise ValueError("--trial-id needs the --storage and --study-name of the search.")
    try:
        # Without `convert`, the zoo's method does not use its manager.
        return ExperimentManager.load_trial(None, args.storage, args.study_name, trial_id, convert=False)  # type: ignore[arg-type]
    except (KeyError, IndexError):
        raise ValueError(f"{args.storage} has no study {args.study_name!r} with a trial {trial_id}.") from None


def find_entry(conf_file: str | None, algo: str, env_id: str, is_atari: bool) -> Entry:
    """Return the entry in `conf_file`; or else in our own file for the algorithm, then in the zoo's.

    An exact entry beats a default. Without `conf_file`, the default is `auto: true` where the algorithm has that.
    """
    shipped = [Path(package).with_name("hyperparams") / f"{algo}.yml" for package in (__file__, rl_zoo3.__file__)]
    sources = [conf_file] if conf_file else [str(path) for path in shipped if path.is_file()]
    tables = {source: _read_table(source) for source in sources}
    for source, table in tables.items():
        if stray := [key for key in table if key in _known_keys(algo)]:
            place = _place(source, table, stray[0])
            raise ValueError(f"{place}: `{stray[0]}` is outside any entry. Indent it under an environment's id.")
    names = [str(name) for table in tables.values() for name in table]
    candidates = [env_id, "atari", "default"] if is_atari else [env_id, "default"]
    for name in candidates:
        if name == "default" and auto_defaults(algo) and not conf_file:
            return Entry(env_id, None, {"auto": True}, {"auto": "the default entry"})
        for source, table in tables.items():
            if name not in table:
                continue
            if conf_file and name != env_id and (hint := suggestion(env_id, set(names) - gym.registry.keys())):
                warn_user(f"{source} has no entry for {env_id}, so `{name}` is used.{hint}")
            return _entry(source, table, name)
    hint = suggestion(env_id, names) or f" It has: {', '.join(names)}."
    raise ValueError(f"{' and '.join(sources)} has no entry for {env_id}, and no `default`.{hint}")


def _known_keys(algo: str) -> set[str]:
    parameters = inspect.signature(rl_zoo3.ALGOS[algo]).parameters
    arguments = {name for name in parameters if not name.startswith("_") and name not in _FLAGS}
    if auto_defaults(algo):
        arguments.add("auto")
    return arguments | _ZOO_KEYS | (_OFF_POLICY_KEYS if "action_noise" in arguments else set())


def _read_table(source: str) -> dict[Any, Any]:
    path = Path(source)
    if path.is_file():
        table = runpy.run_path(source).get("hyperparams") if path.suffix == ".py" else read_yaml(path)
    elif path.suffix.lower() in (".yml", ".yaml", ".py") or not source.replace(".", "_").isidentifier():
        raise FileNotFoundError(f"There is no file {source}.")
    else:
        table = getattr(importlib.import_module(source), "hyperparams", None)
    if not table or not isinstance(table, dict):
        if path.is_file() and path.suffix != ".py":
            expected = "entries such as `CartPole-v1:`, each with its hyperparameters indented below"
        else:
            expected = "a dict `hyperparams` with a dict for each environment"
        raise ValueError(f"{source} {'is not a table of entries' if table else 'is empty'}. It needs {expected}.")
    return table


def _entry(source: str, table: dict[Any, Any], name: str) -> Entry:
    values = table[name]
    if not isinstance(values, dict):
        raise ValueError(f"{_place(source, table, name)}: `{name}` needs lines of `key: value`, indented below it.")
    return Entry(name, source, dict(values), {key: _place(source, values, key) for key in values})


def _place(source: str, section: dict[Any, Any], key: Any) -> str:
    return f"{source}, line {section.lines[key]}" if isinstance(section, Section) and key in section.lines else source
