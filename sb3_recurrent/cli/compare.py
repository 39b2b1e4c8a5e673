"""Does this task need a memory? Train the same agent with its memory, without, and without but with stacked frames.

It prints their returns with 95% intervals and a verdict, and draws the learning curves. The same command goes on where it
stopped, and may add seeds or steps.
"""

import argparse
import itertools
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from huggingface_sb3 import EnvironmentName

from sb3_recurrent.algorithms.auto import clock_for
from sb3_recurrent.analysis import plot_learning_curves
from sb3_recurrent.analysis.logs import read_episodes
from sb3_recurrent.checks import flag, or_word
from sb3_recurrent.cli import evaluate, train
from sb3_recurrent.cli.arguments import Parser, add_allow_code, add_max_steps, command_parser, whole_above_0, whole_number
from sb3_recurrent.cli.entries import Entry
from sb3_recurrent.cli.intervals import Estimate, cells, decimals_for, difference, mean_of_runs, table
from sb3_recurrent.cli.plan import Plan
from sb3_recurrent.cli.registration import ALGORITHMS, DEFAULT_ALGORITHM, is_our_off_policy
from sb3_recurrent.cli.side_by_side import Job, train_all
from sb3_recurrent.cli.values import evaluated, with_memory
from sb3_recurrent.envs.lists import PaddedList
from sb3_recurrent.envs.nested import Flattening, FlattenNestedObservation
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.extras import require
from sb3_recurrent.policies.options import is_memoryless
from sb3_recurrent.spaces.grids import is_surely_grid
from sb3_recurrent.vec_env.step_limit import COMMANDS_MAX_STEPS

_MEMORY = "memory"
# Where a run either solves the task or fails, two seeds each set equal agents apart by luck one time in eight.
_FEWEST_SEEDS = 3
_FEWEST_FRAMES = 4
_SMALL_MEMORIES = {
    ("previous_action", True): "their last action",
    ("clock", True): "the time",
    ("clock", "start"): "when an episode starts",
}
_PASSED_ON = (
    "env",
    "algo",
    "conf_file",
    "hyperparams",
    "env_kwargs",
    "gym_packages",
    "device",
    "vec_env",
    "workers",
    "num_threads",
)


def _parser() -> Parser:
    examples = ["--env CartPoleHiddenVelocity-v0", "--env MyTask-v0 --gym-packages my_tasks -n 3e5 --frames 8 -o my.png"]
    parser = command_parser("compare", "--env ID", __doc__, examples)
    add, two_or_more = parser.add_argument, partial(whole_number, low=2)
    add("--env", required=True, metavar="ID", help="environment id")
    add("-n", "--n-timesteps", type=whole_above_0, metavar="STEPS", help="for each run (default: the entry's)")
    add("--seed", nargs="+", type=whole_number, default=[0, 100, 200], help="each agent trains on each (default: 0 100 200)")
    add("-o", "--output", type=Path, metavar="FILE", help=".png, .svg or .pdf (default: curves.png, beside the runs)")
    add("-f", "--log-folder", default="logs", metavar="FOLDER", help="the runs go in FOLDER/compare/ID (default: logs)")
    add("--frames", type=two_or_more, metavar="N", help="observations to stack (default: 4, or the entry's if more)")
    add("--episodes", type=two_or_more, default=100, metavar="N", help="to evaluate each run on (default: 100)")
    add_max_steps(parser, COMMANDS_MAX_STEPS)
    add("--stochastic", action="store_true", help="evaluate only sampled actions (default: also the likeliest ones)")
    add("-w", "--window", type=whole_above_0, default=100, metavar="N", help="episodes to smooth over (default: 100)")
    add("--n-jobs", type=whole_above_0, metavar="N", help="runs at a time (default: one for each core)")
    add = parser.add_argument_group("as in `train`").add_argument
    add("--algo", choices=ALGORITHMS, default=DEFAULT_ALGORITHM)
    add("-conf", "--conf-file", metavar="FILE")
    add("-params", "--hyperparams", nargs="+", action="extend", metavar="KEY:VALUE")
    add("--env-kwargs", nargs="+", action="extend", metavar="KEY:VALUE")
    add("--gym-packages", nargs="+", metavar="MODULE")
    add("--device")
    add("--vec-env", choices=["dummy", "subproc"])
    add("--workers", metavar="N")
    add("--num-threads", metavar="N")
    add_allow_code(parser)
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    require("scipy", "zoo")  # Fail now rather than after the training.
    require("matplotlib", "plot")
    root = Path(args.log_folder, "compare", EnvironmentName(args.env))
    flags = _training_flags(args)
    plan = train.plan_of([*flags, f"--n-timesteps={args.n_timesteps or -1}"])
    entry, small_memories = plan.entry, _small_memories(plan)
    budget = entry.values["n_timesteps"]
    n_frames = args.frames or max(entry.values.get("frame_stack", 0), _FEWEST_FRAMES)
    jobs = _jobs(_agents(plan, small_memories, n_frames), [*flags, f"--n-timesteps={budget}"], args.seed, root)
    # Seed by seed, so that an agent that cannot be trained fails early.
    train_all(itertools.chain(*zip(*jobs.values(), strict=True)), args.n_jobs, train.train)
    _print_results({agent: [_evaluated(job, args) for job in own] for agent, own in jobs.items()}, budget)
    if small_memories:
        shared = " and ".join(_SMALL_MEMORIES[setting] for setting in small_memories.items())
        print(f"All three agents see {shared}. The lead is what the memory adds to that.")
    if _loses_extractor(plan):
        print(
            f"Stacked, a list or a grid without channels is a plain array. So `{n_frames} frames` has another extractor too."
        )
    runs = {agent: [job.folder for job in own] for agent, own in jobs.items()}
    _draw_curves(runs, args.env, args.output or root / "curves.png", args.window)


def _print_results(results: dict[str, list[evaluate.Result]], budget: int) -> None:
    """Compare the agents, each as it plays best.

    Without a memory, the likeliest actions can get stuck in a loop. A lead over that would not be the memory's.
    """
    returns, sampling, differing = {}, [], {}
    for agent, own in results.items():
        by_way = {way[0].way: np.stack([result.returns for result in way]) for way in evaluate.both_ways(own)}
        likeliest, sampled = by_way.get(evaluate.LIKELIEST), by_way[evaluate.SAMPLED]
        returns[agent] = sampled if likeliest is None or sampled.mean() > likeliest.mean() else likeliest
        if likeliest is not None and returns[agent] is sampled:
            sampling.append(agent)
        if evaluate.ways_differ(own):
            differing[agent] = by_way
    print(f"\n{report(returns, budget)}")
    if sampling:
        print(f"Shown with sampled actions, which earn more than the likeliest: {', '.join(sampling)}.")
    if differing:
        print(f"\n{_table_of_ways(differing)}\n")


def _draw_curves(runs: dict[str, list[Path]], title: str, path: Path, window: int) -> None:
    if not all(len(read_episodes(folder).values) for folders in runs.values() for folder in folders):
        print("\nThere are no learning curves, since in some runs no episode has ended.")
        return
    plot_learning_curves({title: runs}, path, window=window)
    print(f"\nWrote {path}")


def _training_flags(args: argparse.Namespace) -> list[str]:
    flags = ["--eval-freq=-1", *["--allow-code"] * args.allow_code]
    for name in _PASSED_ON:
        if value := getattr(args, name):
            flags += [f"--{name.replace('_', '-')}", *(value if isinstance(value, list) else [value])]
    return flags


def _agents(plan: Plan, small_memories: dict[str, Any], n_frames: int) -> dict[str, list[str]]:
    """Return each agent's changes to the entry, as flags of `train`.

    The baselines keep the last action and the clock, which `--memory none` would take away. The observation's change and
    the actions' history count as memory.
    """
    entry = plan.entry
    if is_memoryless(_policy_kwargs(entry).get("memory")):
        raise ValueError("The entry has `memory: none`, so there is no memory to compare. Give it one.")
    options = {"memory": "none"} | small_memories
    baseline = ["--hyperparams", f"policy_kwargs:{options}"]
    if policy := with_memory(entry.values, "none").get("policy"):
        baseline.append(f"policy:{policy}")
    # A replay buffer cannot stack scaled frames, and SAC standardises observations itself.
    unscaled = ["normalize:False"] if is_our_off_policy(plan.args.algo) and entry.values.get("normalize") else []
    return {
        _MEMORY: [],
        "no memory": [*baseline, "frame_stack:1"] if "frame_stack" in entry.values else baseline,
        f"{n_frames} frames": [*baseline, f"frame_stack:{n_frames}", *unscaled],
    }


def _policy_kwargs(entry: Entry) -> dict[str, Any]:
    with entry.blaming("policy_kwargs"):
        return evaluated("policy_kwargs", entry.values.get("policy_kwargs")) or {}


def _small_memories(plan: Plan) -> dict[str, Any]:
    """Return those that the entry's agent has. `auto`, and SAC with any entry, choose them by the environment's spaces."""
    options = _policy_kwargs(plan.entry)
    if plan.entry.is_auto or is_our_off_policy(plan.args.algo):
        with gym.make(plan.args.env, **plan.entry.values.get("env_kwargs") or {}) as env:
            clock = clock_for(FlattenNestedObservation(env, *Flattening.of(plan.entry.values)))
            options = {"previous_action": True, "clock": clock} | options
    settings = {
        "previous_action": flag("previous_action", options.get("previous_action", False)),
        "clock": or_word("start", flag)("clock", options.get("clock", False)),
    }
    return {name: value for name, value in settings.items() if value}


def _loses_extractor(plan: Plan) -> bool:
    """Return whether the observation has a list, or a grid whose frames would be stacked side by side."""
    with gym.make(plan.args.env, **plan.entry.values.get("env_kwargs") or {}) as env:
        parts = leaves(Flattening.of(plan.entry.values).space(env.observation_space)).values()
    chooses_grids = plan.entry.is_auto or is_our_off_policy(plan.args.algo)
    flat_grids = [part for part in parts if chooses_grids and is_surely_grid(part) and len(part.shape or ()) == 2]
    return bool(flat_grids) or any(isinstance(part, PaddedList) for part in parts)


def _jobs(agents: dict[str, list[str]], flags: list[str], seeds: list[int], root: Path) -> dict[str, list[Job]]:
    """Return each agent's job for each seed."""
    return {
        agent: [
            train.job_in(root / agent.replace(" ", "_") / f"seed_{seed}", [*flags, *changes, f"--seed={seed}"])
            for seed in dict.fromkeys(seeds)
        ]
        for agent, changes in agents.items()
    }


def _evaluated(job: Job, args: argparse.Namespace) -> evaluate.Result:
    """Return what `evaluate` measures for a run."""
    flags = [f"--episodes={args.episodes}", f"--device={args.device or 'auto'}", *["--stochastic"] * args.stochastic]
    flags += [f"--max-steps={args.max_steps}"] if args.max_steps else []
    if args.allow_code or not job.plan.is_resumed:  # What this command has trained from the start is the user's own.
        flags.append("--allow-code")
    with redirect_stdout(StringIO()):
        (result,) = evaluate.evaluate(evaluate.parser().parse_args([*flags, "--", str(job.folder)]))
    return result


def _table_of_ways(returns: dict[str, dict[str, np.ndarray]]) -> str:
    """Return the table of the agents whose two ways of playing differ, from each way's returns `[seeds, episodes]`."""
    ways = evaluate.LIKELIEST, evaluate.SAMPLED
    decimals = decimals_for([by_way[way].mean() for by_way in returns.values() for way in ways])
    rows = [["agent", "likeliest actions", "95% interval", "sampled actions", "95% interval"]]
    for agent, by_way in returns.items():
        rows.append([agent, *(cell for way in ways for cell in cells(mean_of_runs(by_way[way]), decimals))])
    return table(rows)


def report(returns: dict[str, np.ndarray], budget: int) -> str:
    """Return the table and the verdict, from each agent's returns `[seeds, episodes]`."""
    leads = {agent: difference(returns[_MEMORY], own) for agent, own in returns.items() if agent != _MEMORY}
    decimals = decimals_for([own.mean() for own in returns.values()])
    rows = [["agent", "mean return", "95% interval", "memory's lead", "95% interval"]]
    for agent, own in returns.items():
        lead = cells(leads[agent], decimals, sign="+") if agent in leads else ["", ""]
        rows.append([agent, *cells(mean_of_runs(own), decimals), *lead])
    return f"{table(rows)}\n{_verdict(leads, len(returns[_MEMORY]), budget)}"


def _verdict(leads: dict[str, Estimate], n_seeds: int, budget: int) -> str:
    if n_seeds < _FEWEST_SEEDS:
        return f"No verdict: it takes at least {_FEWEST_SEEDS} seeds to tell a difference from luck."
    findings: dict[str, list[str]] = {}
    for agent, lead in leads.items():
        low, high = lead.interval or (0, 0)
        finding = "is better than" if low > 0 else "is worse than" if high < 0 else "is not clearly different from"
        findings.setdefault(finding, []).append(agent)
    clauses = [f"{finding} {(' or ' if 'not' in finding else ' and ').join(agents)}" for finding, agents in findings.items()]
    return f"After {budget:,} steps on {n_seeds} seeds, memory {', and '.join(clauses)}."
