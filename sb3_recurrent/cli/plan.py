"""What a `train` command line asks for: a new run, or more of one that exists."""

import argparse
import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_sb3 import EnvironmentName

from sb3_recurrent.analysis.logs import MONITOR_FILES, RANKS_FILE, count_ranks
from sb3_recurrent.cli.entries import Entry, requested_entry
from sb3_recurrent.cli.runs import Settings, import_environments
from sb3_recurrent.cli.saves import LOCK_FILE, Saved, Saves
from sb3_recurrent.distributed import world_size

OUTPUT_FILE = "output.txt"
"""In the folder of a run that was one of several: what it would have printed."""
_FIXED_FLAGS = ("env", "algo", "seed", "trained_agent", "eval_episodes", "eval_env_kwargs")
_ENTRY_FLAGS = {"conf_file", "hyperparams", "env_kwargs", "memory", "trial_id"}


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

    @property
    def budget(self) -> int:
        return self.entry.values["n_timesteps"]


def make_plan(args: argparse.Namespace, given: set[str]) -> Plan:
    """Return the plan of one run. `given` names the flags that were on the command line."""
    folder = args.resume and Path(args.resume)
    if folder and folder.is_file():
        raise ValueError(f"--resume takes a run's folder, and {folder} is a file. --trained-agent starts a new run from one.")
    if folder and (settings := Settings.of(folder)).flags:
        return _resumed(folder, settings, args, given)
    if folder and "env" not in given:
        raise FileNotFoundError(f"There is no run in {folder}. Check the path, or add --env to start one there.")
    import_environments(args.gym_packages, args.env)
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
    args = copy.copy(typed)
    vars(args).update({name: flags[name] for name in flags.keys() & vars(args).keys() - given - {"resume"}})
    import_environments(args.gym_packages, args.env)

    values = {key: value for key, value in settings.hyperparams.items() if key != "normalize_kwargs"}  # The zoo's reader's.
    source = str(folder / EnvironmentName(args.env) / "config.yml")
    entry = Entry(args.env, source, values, dict.fromkeys(values, source))
    planned = flags["n_timesteps"] if flags["n_timesteps"] > 0 else float(values["n_timesteps"])  # The zoo saves -n apart.
    if 0 < args.n_timesteps < planned:
        raise ValueError(
            f"{folder} is a run of {planned:,.0f} steps, and -n is the total. Give at least that many, or use another folder."
        )
    if args.n_timesteps > 0:
        entry.update({"n_timesteps": args.n_timesteps}, "--n-timesteps")
    entry.tidy(args.env)
    if given & _ENTRY_FLAGS:  # As when a cluster runs a job's command again.
        requested = {"normalize": False} | requested_entry(args).values
        if args.trained_agent:
            requested["normalize"] = entry.values["normalize"]  # That model's statistics have decided it.
        entry.values["n_timesteps"] = requested["n_timesteps"] = max(entry.values["n_timesteps"], requested["n_timesteps"])
        _refuse_changes(folder, entry.values, dict.fromkeys(entry.values) | requested)
    saves = Saves(folder, EnvironmentName(args.env))
    start = saves.newest()
    is_finished = start is not None and saves.final_steps() == start.steps >= entry.values["n_timesteps"]
    return Plan(args, entry, folder, is_resumed=True, start=start, is_finished=is_finished)


def _refuse_changes(folder: Path, saved: dict[str, Any], requested: dict[str, Any]) -> None:
    for name, value in requested.items():
        if value != saved.get(name) and yaml.dump(value) != yaml.dump(saved.get(name)):  # Schedules have no `==`.
            before = f"with `{name}` as {saved[name]!r}" if saved.get(name) is not None else f"without setting `{name}`"
            raise ValueError(
                f"{folder} was started {before}, so it cannot go on with {value!r}. Keep the setting, or use another folder."
            )
