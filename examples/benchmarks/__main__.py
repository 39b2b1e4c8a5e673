"""Run the manual's benchmarks, and print their tables. A learning run that is already recorded is skipped."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import psutil
import torch

from examples.benchmarks import report
from examples.benchmarks.records import RESULTS, Records, origin
from examples.benchmarks.rounds import Options
from examples.benchmarks.suites import SUITES, run
from examples.benchmarks.timing import TIMINGS


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=[*SUITES, *TIMINGS, "manual"], help="`manual` rewrites the manual's tables and pictures")
    add("--results", type=Path, default=RESULTS, metavar="FOLDER", help="where the records are (default: the project's own)")
    add("--tasks", "--workloads", nargs="+", metavar="NAME", help="only these of the suite's tasks or workloads")
    add = parser.add_argument_group("learning").add_argument
    add("--learners", nargs="+", metavar="NAME", help="only these of the suite's learners")
    add("--seeds", nargs="+", type=int, metavar="N", help="in place of the suite's")
    add("--jobs", type=int, default=1, metavar="N", help="runs at a time, of one thread each (default: 1)")
    add = parser.add_argument_group("timing; run nothing else meanwhile").add_argument
    add("--also", nargs="+", choices=["ppo", "skrl"], default=[], help="further peers; skrl must be installed")
    add("--checkout", type=Path, metavar="FOLDER", help="also time the version of this project in that folder")
    add("--pufferlib", type=Path, metavar="PYTHON", help="the Python of an environment that has PufferLib")
    add("--repeats", type=int, default=3, metavar="N", help="rounds, in which the contestants take turns (default: 3)")
    add("--seconds", type=float, default=3, metavar="S", help="of each timed call, if a rollout is not longer (default: 3)")
    return parser


def missing_runs(suite: str, records: Records, args: argparse.Namespace) -> list[tuple[str, str, int]]:
    """Return the runs that the flags select and that have no record, first seeds first."""
    cells = [cell for cell in SUITES[suite] if cell.task in (args.tasks or [cell.task])]
    cells = [cell for cell in cells if cell.learner in (args.learners or [cell.learner])]
    if not cells:
        pairs = "; ".join(f"{task} with {learner}" for task, learner, _ in SUITES[suite])
        sys.exit(f"--tasks and --learners select nothing in `{suite}`, which has: {pairs}.")
    recorded = {(record["task"], record["learner"], record["seed"]) for record in records.read(suite)}
    wanted = dict.fromkeys((task, learner, seed) for task, learner, seeds in cells for seed in args.seeds or seeds)
    return sorted((key for key in wanted if key not in recorded), key=lambda key: key[2])


def learn(suite: str, records: Records, args: argparse.Namespace) -> None:
    made_by, runs = origin(), missing_runs(suite, records, args)
    if args.jobs == 1:
        for key in runs:
            records.add(suite, run(*key) | made_by)
        return
    pool = ProcessPoolExecutor(args.jobs, get_context("spawn"))
    try:
        for future in as_completed([pool.submit(run, *key) for key in runs]):
            records.add(suite, future.result() | made_by)
    finally:
        pool.shutdown(cancel_futures=True)  # Or an error would wait for every run in the queue.


def measure(suite: str, records: Records, args: argparse.Namespace) -> None:
    """Run a suite of timings with a thread for each core, whatever the shell or an earlier suite has set."""
    made_by, n_threads = origin(), psutil.cpu_count(logical=False) or 1
    options = Options(args.repeats, args.seconds, args.tasks, args.also, args.checkout, args.pufferlib)
    torch.set_num_threads(n_threads)
    with patch.dict(os.environ, OMP_NUM_THREADS=str(n_threads), MKL_NUM_THREADS=str(n_threads)):  # For new processes.
        for record in TIMINGS[suite](options):
            records.add(suite, record | made_by)


def main() -> None:
    args = parser().parse_args()
    if args.checkout and not (args.checkout / "sb3_recurrent").is_dir():
        sys.exit(f"{args.checkout} has no folder sb3_recurrent. Give the root of a checkout.")
    records = Records(args.results)
    for suite in args.suites:
        if suite == "manual":
            report.rewrite_manual(records)
            continue
        if suite in SUITES:
            learn(suite, records, args)
        else:
            measure(suite, records, args)
        print(f"{suite}\n\n{report.section(suite, records)}\n", flush=True)


if __name__ == "__main__":
    main()
