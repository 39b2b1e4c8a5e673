"""What a `train` command line asks for: a new run, or more of one that exists."""

import argparse
import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rl_zoo3
import yaml
from huggingface_sb3 import EnvironmentName

from sb3_recurrent.analysis.logs import MONITOR_FILES, RANKS_FILE, count_ranks
from sb3_recurrent.checks import choice, count, warn_user
from sb3_recurrent.cli.entries import Entry, requested_entry
from sb3_recurrent.cli.saves import LOCK_FILE, Saved, Saves
from sb3_recurrent.cli.settings import Settings
from sb3_recurrent.cli.trust import OWN, Trust, refusal, search_working_folder
from sb3_recurrent.distributed import world_size

OUTPUT_FILE = "output.txt"
"""In the folder of a run that was one of several: what it would have printed."""
_FIXED_FLAGS = ("env", "algo", "seed", "trained_agent", "eval_episodes", "eval_env_kwargs")
_ENTRY_FLAGS = {"conf_file", "hyperparams", "env_kwargs", "memory", "trial_id"}
# What a resumed run takes from its saved flags. The others name files, modules or servers.
_HARMLESS_FLAGS = {"env", "algo", "seed", "n_timesteps", "memory", "env_kwargs", "eval_env_kwargs", "vec_env", "device"}
_HARMLESS_FLAGS |= {"eval_freq", "eval_episodes", "n_eval_envs", "save_freq", "save_replay_buffer", "truncate_last_trajectory"}
_HARMLESS_FLAGS |= {"num_threads", "log_interval", "verbose", "progress", "eval_max_steps", "workers"}


@dataclass(frozen=True)
class Plan:
    args: argparse.Namespace
    entry: Entry
    folder: Path | None = None
    """`None` for the next numbered folder."""
    is_resumed: bool = False
    start: Saved | None = None
    """The model that a resumed run goes on from. `None` if it ended before it had saved any."""
    is_finished: bool = False
    is_extended: bool = False
    """Whether a resumed run's total has been raised, with `-n` or in its settings' files."""
    saved_flags: dict[str, Any] = field(default_factory=dict)
    """What a resumed run's `args.yml` is to hold."""

    @property
    def budget(self) -> int:
        return self.entry.values["n_timesteps"]


def make_plan(args: argparse.Namespace, given: set[str]) -> Plan:
    """Return the plan of one run. `given` names the flags that were on the command line."""
    if args.conf_file or args.hyperparams:  # They may name the user's wrappers.
        search_working_folder()
    folder = args.resume and Path(args.resume)
    if folder and folder.is_file():
        raise ValueError(f"--resume takes a run's folder, and {folder} is a file. --trained-agent starts a new run from one.")
    if folder and (settings := Settings.of(folder, args.env)).flags:
        return _resumed(folder, settings, args, given)
    if folder and "env" not in given:
        raise FileNotFoundError(f"There is no run in {folder}. Check the path, or add --env to start one there.")
    Trust(args.allow_code, tuple(args.gym_packages)).import_packages()
    OWN.require_env(args.env)
    if folder and folder.exists():
        _require_unused(folder, args.env)
    return Plan(args, requested_entry(args), folder)


def _require_unused(folder: Path, env_id: str) -> None:
    """Raise an error unless the folder is empty, or holds only what a run leaves that dies in its setup."""
    others = list(folder.iterdir())
    if (folder / LOCK_FILE).exists():
        ours = {EnvironmentName(env_id), LOCK_FILE, OUTPUT_FILE, RANKS_FILE}
        others = [path for path in others if path.name not in ours and not path.match(MONITOR_FILES)]
    if others:
        raise FileExistsError(f"{folder} is not a run, and holds {min(others).name}. Give --resume a run or a new folder.")


def _resumed(folder: Path, settings: Settings, typed: argparse.Namespace, given: set[str]) -> Plan:
    flags = dict(settings.flags)
    if "resume" not in flags and flags.get("save_freq") == -1:
        del flags["save_freq"]  # In release 0.1 and in the zoo that is the default, and not a choice.
    _refuse_changes(folder, flags, {name: getattr(typed, name) for name in _FIXED_FLAGS if name in given})
    if (n_ranks := count_ranks(folder)) != world_size():
        raise ValueError(f"{folder} was trained by {n_ranks} process(es), so it cannot go on with {world_size()}.")
    trust = Trust(typed.allow_code, tuple(typed.gym_packages))
    if not trust.allow_code:
        _refuse_links(folder)
    trust.import_packages(flags.get("gym_packages") or ())
    args = copy.copy(typed)
    taken = flags.keys() & (vars(args).keys() if trust.allow_code else _HARMLESS_FLAGS) - given - {"allow_code"}
    taken -= {"workers"} if "vec_env" in given else set()  # It would override the flag that was typed.
    vars(args).update({name: trust.built(name, flags[name]) for name in taken})
    args.algo = choice("algo", args.algo, rl_zoo3.ALGOS)
    trust.require_env(args.env)

    source = str(folder / EnvironmentName(args.env) / "config.yml")
    entry = Entry(args.env, source, dict(settings.hyperparams), dict.fromkeys(settings.hyperparams, source), trust)
    entry.complete(args.algo)  # Any other key would reach `load` as an argument, even `allow_code`.
    saved_total = flags.get("n_timesteps", -1)  # The zoo saves -n apart.
    planned = count("n_timesteps", saved_total if saved_total > 0 else entry.values["n_timesteps"])
    if 0 < args.n_timesteps < planned:
        raise ValueError(
            f"{folder} is a run of {planned:,} steps, and -n is the total. Give at least that many, or use another folder."
        )
    entry.update({"n_timesteps": max(args.n_timesteps, planned)}, "--n-timesteps")
    if given & _ENTRY_FLAGS:  # As when a cluster runs a job's command again.
        entry = _confirmed(folder, entry, flags, args, given)
    entry.tidy(args.env)
    entry.evaluated()  # A refusal comes before anything is written.

    saves = Saves(folder, EnvironmentName(args.env))
    start, budget = saves.newest(), entry.values["n_timesteps"]
    if start is None and flags.get("trained_agent") and not args.trained_agent:
        what = f"is {flags['trained_agent']}, outside its folder, and it has no model of its own yet"
        raise refusal("trained_agent", what, "name that file with --trained-agent, or add --allow-code")
    if not args.tensorboard_log and flags.get("tensorboard_log"):
        args.tensorboard_log = _own_tensorboard_log(saves, flags["tensorboard_log"])
    is_finished = start is not None and saves.final_steps() == start.steps >= budget
    flags |= {name: getattr(typed, name) for name in given - {"allow_code"}}
    flags["gym_packages"] = list(dict.fromkeys([*(settings.flags.get("gym_packages") or ()), *typed.gym_packages]))
    is_extended = budget > planned or saves.has_finished_once()
    return Plan(args, entry, folder, True, start, is_finished, is_extended, flags)


def _confirmed(folder: Path, saved: Entry, flags: dict[str, Any], args: argparse.Namespace, given: set[str]) -> Entry:
    """Return the entry that the command line asks for, which is the user's own. It must be the same as the run's."""
    args, base = copy.copy(args), None
    if (flags.get("conf_file") and not args.conf_file) or (flags.get("trial_id") is not None and args.trial_id is None):
        base = _checked(saved, args.env)  # It stands in for files outside the run, which are not read.
    elif "hyperparams" not in given and flags.get("hyperparams"):
        changes = dict(flags["hyperparams"])
        places = dict.fromkeys(changes, str(saved.source))
        args.hyperparams = _checked(Entry(saved.name, saved.source, changes, places, saved.trust), args.env).values
    entry = requested_entry(args, base)
    entry.values.setdefault("normalize", False)
    if flags.get("trained_agent") and saved.values["normalize"] is True:
        entry.values["normalize"] = True  # That model's statistics have decided it.
    saved.values["n_timesteps"] = entry.values["n_timesteps"] = max(saved.values["n_timesteps"], entry.values["n_timesteps"])
    _refuse_changes(folder, saved.values, dict.fromkeys(saved.values) | entry.values)
    return entry


def _checked(saved: Entry, env_id: str) -> Entry:
    """Return a copy of a run's entry that may pass for the user's own, since it holds nothing that its trust refuses."""
    saved = copy.copy(saved)
    saved.tidy(env_id)
    saved.evaluated()
    return Entry(saved.name, saved.source, saved.values, dict(saved.places))


def _refuse_links(folder: Path) -> None:
    """Raise an error if training in the folder could write to a file outside it."""
    for path in folder.rglob("*"):
        if not path.resolve().is_relative_to(folder.resolve()):
            raise refusal(str(path.relative_to(folder)), f"is a link to {path.resolve()}, which training might overwrite")


def _own_tensorboard_log(saves: Saves, saved: str) -> str:
    """Return the saved `--tensorboard-log` if the run's own log is found there. A run may not choose a new place to write."""
    if saves.tensorboard_folder(saved):
        return saved
    warn_user(f"The run's log is not found in {saved}. Give --tensorboard-log to log to TensorBoard.")
    return ""


def _refuse_changes(folder: Path, saved: dict[str, Any], requested: dict[str, Any]) -> None:
    for name, value in requested.items():
        if value != saved.get(name) and yaml.dump(value) != yaml.dump(saved.get(name)):  # Schedules have no `==`.
            before = f"with `{name}` as {saved[name]!r}" if saved.get(name) is not None else f"without setting `{name}`"
            raise ValueError(
                f"{folder} was started {before}, so it cannot go on with {value!r}. Keep the setting, or use another folder."
            )
