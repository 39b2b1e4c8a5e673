"""Train on public tasks, and make the tables and plots of docs/results.md. A run that has a result file is skipped."""

import argparse
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context

import torch
from public_experiments import LEARNERS, SUITES, TIMED_STEPS, Row
from public_report import report
from public_results import TIMING, path_of, write
from public_runs import time_training, train_and_test


def record_run(task: str, learner: str, seed: int) -> None:
    if not (path := path_of(task, learner, seed)).exists():
        torch.set_num_threads(1)
        write(path, result := train_and_test(task, LEARNERS[learner], seed))
        print(f"{task}, {learner}, seed {seed}: {result['return']}", flush=True)


def record_runs(rows: list[Row], n_jobs: int) -> None:
    runs = dict.fromkeys((row.task, row.learner, seed) for row in rows for seed in range(row.n_seeds))
    pool = ProcessPoolExecutor(n_jobs, get_context("spawn"))
    try:
        for future in as_completed([pool.submit(record_run, *run) for run in runs if not path_of(*run).exists()]):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # Or an error would wait for every run in the queue.


def record_timings(rows: list[Row]) -> None:
    for task, learner, _ in rows:
        if not (path := path_of(task, learner, TIMING)).exists():
            write(path, timing := time_training(task, LEARNERS[learner], TIMED_STEPS[task]))
            print(f"{task}, {learner}: {timing}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, of one thread each")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--time", action="store_true", help="only time the NoVel learners, in turn; run nothing else meanwhile")
    only.add_argument("--report", action="store_true", help="train nothing")
    args = parser.parse_args()
    if args.time:
        record_timings(SUITES["novel"])
    elif not args.report:
        record_runs([row for suite in args.suites for row in SUITES[suite]], args.jobs)
    for suite in args.suites:
        report(suite)


if __name__ == "__main__":
    main()
