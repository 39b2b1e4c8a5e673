"""Measure trained agents' mean returns, with 95% intervals. Every run plays the same seeded episodes.

A run's interval says how well these episodes measure that agent. Runs with the same settings also get an interval over
their seeds, which says what to expect on average from training with those settings.

Each agent plays with its likeliest actions and with sampled ones. Both are shown where they clearly differ.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml

from sb3_recurrent.analysis.progress import Progress
from sb3_recurrent.checks import warn_user
from sb3_recurrent.cli.arguments import (
    Parser,
    add_max_steps,
    add_playing_arguments,
    add_run_arguments,
    command_parser,
    whole_above_0,
    whole_number,
)
from sb3_recurrent.cli.intervals import Estimate, cells, decimals_for, excludes_0, mean_of, mean_of_runs, table
from sb3_recurrent.cli.runs import Player, Run
from sb3_recurrent.extras import require
from sb3_recurrent.vec_env.seeding import first_evaluation_seed
from sb3_recurrent.vec_env.step_limit import COMMANDS_MAX_STEPS

_TRIAL_LENGTH = 50
LIKELIEST, SAMPLED = "likeliest", "sampled"


class Result(NamedTuple):
    name: str
    run: Run
    steps: int
    returns: np.ndarray
    way: str
    """How the actions were chosen: `LIKELIEST` or `SAMPLED`."""
    other: "Result | None" = None
    """The same episodes, played the other way."""


def parser() -> Parser:
    examples = ["logs/ppo_lstm/CueRecall-v0_* --episodes 500", "--env CueRecall-v0 --env-kwargs delay:64 --json"]
    parser = command_parser("evaluate", "[RUN ...]", __doc__, examples)
    add = parser.add_argument
    add("--episodes", type=partial(whole_number, low=2), default=100, metavar="N", help="for each run (default: 100)")
    add("--json", action="store_true", help="print JSON, with every episode's return")
    add("--n-envs", type=whole_above_0, default=25, metavar="N", help="environments side by side (default: 25)")
    add("--trial-length", type=whole_above_0, metavar="N", help="episodes in a row (default: 1; 50 if memory spans episodes)")
    add_max_steps(parser, COMMANDS_MAX_STEPS)
    add_run_arguments(parser, several=True)
    add_playing_arguments(parser)
    return parser


def main(argv: Sequence[str]) -> None:
    args = parser().parse_args(argv)
    require("scipy", "zoo")  # Fail now rather than after the episodes.
    with redirect_stdout(sys.stderr):  # What loading or an environment prints would spoil the JSON.
        results = evaluate(args)
    groups = _seeds_of_one_setting(results)
    for group in groups:
        _warn_if_unequally_trained(group)
    print(json.dumps(_report(results, groups, args.seed)) if args.json else _table(results, groups))


def evaluate(args: argparse.Namespace) -> list[Result]:
    """Play each model that the flags name. Episode `i` has the same seed for each, and no training has it."""
    runs: dict[Path, tuple[str, Run]] = {}
    for name in args.run or [None]:  # All are opened first, so that a mistake shows at once.
        run = Run(argparse.Namespace(**vars(args) | {"run": name}))
        runs.setdefault(run.model_path.resolve(), (name or str(run.model_path.parent), run))
    return [_play(name, run, args) for name, run in runs.values()]


def _play(name: str, run: Run, args: argparse.Namespace) -> Result:
    with closing(run.make_env(min(args.n_envs, args.episodes))) as env:
        player = Player(run, env)
        n_in_a_row = args.trial_length or (1 if getattr(player.model.policy, "reset_memory", True) else _TRIAL_LENGTH)

        def play(way: str) -> Result:
            player.is_deterministic, firsts = way == LIKELIEST, range(0, args.episodes, env.num_envs)
            torch.manual_seed(args.seed)  # Whether or not the other way has been played.
            with closing(Progress(f"{name}, {way} actions", args.episodes, sys.stderr.isatty())) as progress:
                rounds = [player.returns(args.seed, first, n_in_a_row, args.max_steps, progress) for first in firsts]
            return Result(name, run, player.model.num_timesteps, np.concatenate(rounds)[: args.episodes], way)

        usual, other = (LIKELIEST, SAMPLED) if run.is_deterministic else (SAMPLED, LIKELIEST)
        result = play(usual)
        return result if args.deterministic or args.stochastic else result._replace(other=play(other))


def ways_differ(results: list[Result]) -> bool:
    """Return whether these runs, together, clearly earn more one way than the other."""
    leads = [result.returns - result.other.returns for result in results if result.other]
    return bool(leads) and excludes_0(mean_of(np.mean(leads, axis=0)))


def both_ways(results: list[Result]) -> list[list[Result]]:
    """Return the results, and then those of the other way, if that was played."""
    others = [result.other for result in results if result.other]
    return [results, others] if others else [results]


def _seeds_of_one_setting(results: list[Result]) -> list[list[Result]]:
    """Return the groups of two or more runs that differ only in their seed."""
    groups: dict[str, dict[Any, Result]] = {}
    for result in results:
        run, flags = result.run, result.run.settings.flags
        if not flags:  # Nothing says how a model outside a run was trained.
            continue
        origin = [flags.get(name) for name in ("env", "algo", "trained_agent")] + [run.model_path.name]
        group = groups.setdefault(yaml.dump([origin, run.settings.hyperparams, run.settings.env_kwargs]), {})
        if (first := group.setdefault(flags.get("seed", result.name), result)) is not result:
            warn_user(f"{result.name} has the seed of {first.name}, so it is not counted as another.")
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def _warn_if_unequally_trained(group: list[Result]) -> None:
    shortest, *_, longest = sorted(group, key=lambda result: result.steps)
    # Runs end on a whole rollout, so one that was resumed may differ by a few steps. Best models differ by right.
    if shortest.steps < 0.9 * longest.steps and shortest.run.model_path.name != "best_model.zip":
        warn_user(
            f"{shortest.name} has trained {shortest.steps:,} steps and {longest.name} {longest.steps:,}, so the interval "
            "over their seeds mixes stages of training. `train --resume` finishes a run."
        )


def _over_seeds(group: list[Result]) -> Estimate:
    return mean_of_runs(np.stack([result.returns for result in group]))


def _table(results: list[Result], groups: list[list[Result]]) -> str:
    decimals = decimals_for([result.returns.mean() for result in results])
    rows = [["run", "steps", "mean return", "95% interval", "over", "actions"]]
    for group in [[result] for result in results] + groups:
        for shown in both_ways(group) if ways_differ(group) else [group]:
            first = shown[0]
            if len(shown) == 1:
                estimate = cells(mean_of(first.returns), decimals)
                rows.append([first.name, f"{first.steps:,}", *estimate, f"{len(first.returns)} episodes", first.way])
            else:
                name = "all runs" if len(shown) == len(results) else f"runs like {first.name}"
                rows.append([name, "", *cells(_over_seeds(shown), decimals), f"{len(shown)} seeds", first.way])
    if len({row[-1] for row in rows[1:]}) == 1:
        return table([row[:-1] for row in rows])
    return f"{table(rows)}\n`export` writes an agent that takes the likeliest actions, or with --stochastic one that samples."


def _report(results: list[Result], groups: list[list[Result]], seed: int) -> dict[str, Any]:
    def of_run(result: Result) -> dict[str, Any]:
        facts = {"run": result.name, "model": str(result.run.model_path), "env": result.run.env_id}
        facts |= {"seed": result.run.settings.flags.get("seed"), "steps": result.steps}
        return facts | of_way(result) | ({"other_way": of_way(result.other)} if result.other else {})

    def of_way(result: Result) -> dict[str, Any]:
        return {"actions": result.way} | mean_of(result.returns)._asdict() | {"returns": result.returns.tolist()}

    def of_group(group: list[Result]) -> dict[str, Any]:
        usual, *other = ({"actions": own[0].way} | _over_seeds(own)._asdict() for own in both_ways(group))
        return {"runs": [result.name for result in group]} | usual | ({"other_way": other[0]} if other else {})

    over_seeds = list(map(of_group, groups))
    return {"first_episode_seed": first_evaluation_seed(seed), "runs": list(map(of_run, results)), "over_seeds": over_seeds}
