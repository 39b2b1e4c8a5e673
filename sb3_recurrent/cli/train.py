"""Train an agent with rl-zoo's own trainer, flags and folder layout.

Hyperparameters come from --conf-file, or else from the entries shipped with sb3_recurrent and then rl-zoo's.
An environment that has none gets the settings of RecurrentPPO.auto, or with --algo sac_lstm those of RecurrentSAC.auto.
Some values of a --conf-file are evaluated as Python, so use only one that you trust.
"""

import argparse
import copy
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import yaml
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.cli.arguments import KeyValues, Parser, add_allow_code, command_parser, whole_above_0, whole_number
from sb3_recurrent.cli.entries import load_trial
from sb3_recurrent.cli.experiment import Experiment, FollowingExperiment, claim_folder
from sb3_recurrent.cli.plan import Plan, make_plan
from sb3_recurrent.cli.registration import (
    ALGORITHMS,
    DEFAULT_ALGORITHM,
    chosen_memory,
    is_our_off_policy,
    memory_space,
    register,
)
from sb3_recurrent.cli.side_by_side import Job, train_all
from sb3_recurrent.cli.signals import StopSignals
from sb3_recurrent.cli.values import evaluated, memory_name, with_memory
from sb3_recurrent.distributed import is_main, world_size
from sb3_recurrent.vec_env.step_limit import COMMANDS_MAX_STEPS

_EXAMPLES = [
    "--env CartPoleHiddenVelocity-v0 --seed 0 1 2",
    "--env PendulumHiddenVelocity-v0 --algo sac_lstm",
    "--env MyTask-v0 --gym-packages my_tasks --conf-file my_tasks.yml",
    "--env CueRecall-v0 --env-kwargs delay:32 --hyperparams sequence_length:64 ent_coef:lin_0.01",
    "--resume logs/ppo_lstm/CueRecall-v0_1 -n 4e5",
    "--env CueRecall-v0 --trained-agent logs/ppo_lstm/CueRecall-v0_1/CueRecall-v0.zip",
    "--env CueRecall-v0 --optimize --optimize-memory --n-trials 20 -n 5e4",
]
_EVAL_FREQ, _OFF_POLICY_EVAL_FREQ = 25_000, 5_000
# What differs from the zoo's definition of a flag.
_CHANGES: dict[str, dict[str, Any]] = {
    "algo": {
        "default": DEFAULT_ALGORITHM,
        "help": f"RL algorithm; those ending in _lstm are ours (default: {DEFAULT_ALGORITHM})",
    },
    "n_timesteps": {"type": partial(whole_number, low=-1)},
    "eval_freq": {
        "type": partial(whole_number, low=-1),
        "default": None,
        "help": f"evaluate every n steps, except in a search (default: {_EVAL_FREQ}, and {_OFF_POLICY_EVAL_FREQ} for "
        "sac_lstm; -1: never)",
    },
    "save_replay_buffer": {
        "help": "save the replay buffer when the run ends (sac_lstm always saves its own, with each model)"
    },
    "save_freq": {
        "type": partial(whole_number, low=-1),
        "default": None,
        "help": "keep a checkpoint every n steps (default: keep only the newest, for --resume; -1: save none)",
    },
    "seed": {"nargs": "+", "default": [-1], "help": "random seed; several make a run each (default: a random one)"},
    "device": {"help": "cpu, cuda, ... (default: auto, the faster one)"},
    "n_jobs": {"default": None, "help": "runs at a time (default: one for each core), or trials at a time (default: 1)"},
}


def main(argv: Sequence[str]) -> None:
    args, _ = _parse(argv)
    if max(len(args.seed), len(args.resume or ())) == 1:
        train(argv)
        return
    with ExitStack() as stack:
        folders = [Path(folder) for folder in args.resume or ()]
        if not folders:
            argv = [*argv, "--env", args.env]  # Even the default, since only that lets --resume start a run.
            plan_of([*argv, "--seed", "0"])  # A mistake shows before any folder is made.
            for _ in args.seed:  # Here, so that the folders' numbers follow the seeds.
                folders.append(claim_folder(Path(args.log_folder, args.algo), args.env, args.uuid))
                stack.callback(_remove_if_empty, folders[-1])
        seeds = args.seed if len(args.seed) > 1 else [-1] * len(folders)
        jobs = [job_in(folder, [*argv, f"--seed={seed}"]) for folder, seed in zip(folders, seeds, strict=True)]
        train_all(jobs, args.n_jobs, train)


def job_in(folder: Path, argv: Sequence[str]) -> Job:
    """Return the job that starts or resumes a run in `folder`."""
    argv = [*argv, f"--resume={folder}"]
    return Job(folder, argv, plan_of(argv))


def plan_of(argv: Sequence[str]) -> Plan:
    """Return the plan for the command line of a single run."""
    args, given = _parse(argv)
    (args.seed,), (args.resume,) = args.seed, args.resume or [None]
    args.n_jobs = args.n_jobs or 1
    return make_plan(args, given - {"seed"} if args.seed < 0 else given)


def train(argv: Sequence[str]) -> bool:
    """Train a single run with the zoo's script. Returns whether it got to its end without a signal."""
    plan = plan_of(argv)
    args = copy.copy(plan.args)
    if plan.start:
        args.trained_agent = str(plan.start.path)
    parallel = [algo for algo in ALGORITHMS if not is_our_off_policy(algo)]
    if world_size() > 1 and args.algo not in parallel:
        _parser().error(f"{args.algo} trains in one process; under torchrun, --algo must be one of {', '.join(parallel)}")
    args.track &= is_main()
    manager = Tuning if args.optimize_hyperparameters else Experiment if is_main() else FollowingExperiment
    parser = SimpleNamespace(add_argument=lambda *_, **__: None, parse_args=lambda: args)
    with (
        StopSignals() as signals,
        ExitStack() as cleanup,
        open(os.devnull, "w") as nowhere,
        redirect_stdout(sys.stdout if is_main() else nowhere),
        _warnings_naming(plan.folder),
    ):
        if plan.is_finished and plan.start:
            print(f"{plan.folder} has trained {plan.start.steps:,} steps of {plan.budget:,}. Give a larger total with -n.")
        else:
            _run_script(parser, ExperimentManager=partial(manager, plan, signals, cleanup))
    return not signals.received


@contextmanager
def _warnings_naming(folder: Path | None) -> Iterator[None]:
    """Put the run's folder before each warning, since several runs may share the screen."""
    show = warnings.showwarning
    with warnings.catch_warnings():  # It also lets each run give a warning that an earlier one has given.
        if folder:
            warnings.showwarning = lambda message, *rest, **options: show(f"{folder}: {message}", *rest, **options)
        yield


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, set[str]]:
    """Return the flags, and the names of those that were given."""
    parser = _parser()
    args = parser.parse_args(argv)
    without_defaults = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(vars(args))))
    args.optimize_hyperparameters |= args.optimize_memory is not None
    if args.eval_freq is None:
        args.eval_freq = _OFF_POLICY_EVAL_FREQ if is_our_off_policy(args.algo) else _EVAL_FREQ
    if args.workers is None and without_defaults.vec_env:
        args.workers = 0
    if args.workers and args.vec_env == "subproc":
        parser.error("--workers takes the place of --vec-env subproc, so give only one of them")
    n_seeds, folders = len(args.seed), args.resume or []
    if args.optimize_hyperparameters and (args.trained_agent or folders or n_seeds > 1):
        other = "--trained-agent" if args.trained_agent else "--resume" if folders else "several seeds"
        parser.error(f"--optimize trains every trial from scratch, so it cannot go with {other}")
    if args.trained_agent and not (args.trained_agent.endswith(".zip") and Path(args.trained_agent).is_file()):
        raise FileNotFoundError(f"--trained-agent must be a model's .zip file, and {args.trained_agent} is not one.")
    if len(set(args.seed)) < n_seeds or (n_seeds > 1 and min(args.seed) < 0):
        parser.error("several seeds must differ, and be 0 or more")
    if folders and args.seed != [-1] and n_seeds != len(folders):
        parser.error("--resume needs one folder for each seed")
    if len({Path(folder).resolve() for folder in folders}) < len(folders):
        parser.error("--resume names a folder twice")
    if world_size() > 1 and args.optimize_hyperparameters:
        parser.error("--optimize does not run under torchrun; start separate commands with one --storage instead")
    if world_size() > 1 and max(n_seeds, len(folders)) > 1:
        parser.error("under torchrun all processes train one run, so give one seed")
    return args, {name for name, value in vars(without_defaults).items() if value is not None}


def _parser() -> Parser:
    register()
    parser = command_parser("train", "--env ID", __doc__, _EXAMPLES)
    with suppress(_FlagsTaken):
        _run_script(_ZooFlags(parser), StoreDict=KeyValues)
    add = parser.add_argument
    add("--resume", nargs="+", metavar="RUN", help="go on in a run's folder; with --env, a new run starts there if need be")
    add("--memory", type=memory_name, metavar="KIND", help="replace the entry's memory: gru, gru+sums, none, ...")
    add("--optimize-memory", nargs="*", type=memory_name, metavar="KIND", help="also search the memory's size and kind")
    add("--workers", type=whole_number, metavar="N", help="processes for the environments (default: as many as pay)")
    cut = f"where an evaluation's episode is cut off (default: {COMMANDS_MAX_STEPS})"
    add("--eval-max-steps", type=whole_above_0, default=COMMANDS_MAX_STEPS, metavar="N", help=cut)
    add_allow_code(parser)
    return parser


class _FlagsTaken(Exception):
    pass


class _ZooFlags:
    """Takes the zoo's definitions of its flags into our parser, and then ends its script."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser

    def add_argument(self, *flags: str, **options: Any) -> None:
        if "--optimize-hyperparameters" in flags:
            flags = (*flags, "--optimize")
        action = self._parser.add_argument(*flags, **options)
        vars(action).update(_CHANGES.get(action.dest, {}))

    def parse_args(self) -> None:
        raise _FlagsTaken


def _run_script(parser: Any, **names: Any) -> None:
    """Run the zoo's script. It builds its parser and its manager inside one function, so ours are patched in."""
    script = importlib.import_module("rl_zoo3.train")
    with patch.multiple(script, argparse=SimpleNamespace(ArgumentParser=lambda: parser), **names):
        script.train()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()  # If left, it would pass for the latest run.


class Tuning(Experiment):
    """The zoo's search, which may also draw the memory, and ends by printing the best trial as an entry."""

    _study: Any = None

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> dict[str, Any]:
        self._env_with_spaces = env
        if self._entry.is_auto and self.algo == DEFAULT_ALGORITHM:
            # Each trial gives a learning rate, which displaces this in the printed entry as well.
            hyperparams = {"early_steps": 0} | hyperparams
        return super()._preprocess_action_noise(hyperparams, saved, env)

    def objective(self, trial: Any) -> float:
        self._study, trial.eval_max_steps = trial.study, self.args.eval_max_steps
        own = copy.copy(self)  # Trials may run side by side, in threads.
        if self.args.optimize_memory is not None:
            memory_space(trial, self.args.optimize_memory)
            values = self._entry.values
            changes = with_memory(values, *chosen_memory(trial.params))
            changes["policy_kwargs"] = evaluated("policy_kwargs", changes["policy_kwargs"])
            if self._entry.is_auto:  # Some of its options depend on the memory.
                given = {key: self._hyperparams[key] for key in ("policy", "use_sde") if key in values} | changes
                changes["policy_kwargs"] = self._auto_arguments(self._env_with_spaces, given)["policy_kwargs"]
            own._hyperparams = self._hyperparams | changes
        return Experiment.objective(own, trial)

    def hyperparameters_optimization(self) -> None:
        super().hyperparameters_optimization()
        # There is no `_study` if the stored one already had all its trials.
        params = self._study.best_trial.params if self._study else load_trial(self.args, trial_id=None)
        self._entry.take_trial(params, self.algo)
        print("\n# The best trial, as an entry for --conf-file:")
        print(yaml.dump({self.env_name.gym_id: self._entry.values}, Dumper=_EntryDumper, sort_keys=False, width=120), end="")


class _EntryDumper(yaml.SafeDumper):
    """Writes the objects that a command line or a Python file can put in an entry as the text that entries read."""


_EntryDumper.add_multi_representer(type, lambda dumper, kind: dumper.represent_str(f"{kind.__module__}.{kind.__qualname__}"))
_EntryDumper.add_multi_representer(dict, _EntryDumper.represent_dict)
_EntryDumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(repr(value)))
