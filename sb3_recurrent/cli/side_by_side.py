"""Training several runs, each in a process of its own where there are cores."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import IO, NamedTuple

import torch

from sb3_recurrent.capacity import count_cores
from sb3_recurrent.cli.plan import OUTPUT_FILE, Plan
from sb3_recurrent.cli.saves import LOCK_FILE
from sb3_recurrent.cli.signals import StopSignals

_SECONDS_BETWEEN_LOOKS = 0.1


class Job(NamedTuple):
    folder: Path
    argv: list[str]
    """The arguments of `train` that start or resume the run in `folder`."""
    plan: Plan


def train_all(jobs: Iterable[Job], n_jobs: int | None, train_here: Callable[[list[str]], bool]) -> None:
    """Train the runs that are not finished, `n_jobs` at a time. An error in one starts no more, and a signal stops them all.

    Args:
        n_jobs: `None` is one for each core, and so is -1, as in a search.
        train_here: Trains a run in this process, and returns whether it got to its end.
    """
    waiting = []
    for job in jobs:
        if job.plan.is_finished:
            print(f"Already trained: {job.folder}")
        else:
            waiting.append(job)
    if (n_jobs := min(n_jobs if n_jobs and n_jobs > 0 else count_cores(), len(waiting))) > 1:
        return _train_in_processes(waiting, n_jobs)
    for job in waiting:
        with _started(job) as output, redirect_stdout(output):
            if not train_here(job.argv):
                raise KeyboardInterrupt
        print(f"Finished {job.folder}")


def _train_in_processes(waiting: list[Job], n_jobs: int) -> None:
    running: dict[subprocess.Popen, Path] = {}
    failures: list[str] = []
    with StopSignals() as signals:
        signals.is_holding = True  # Only noted, so that no process is started and then lost from sight.
        try:
            while (running or (waiting and not failures)) and not signals.received:
                if waiting and not failures and len(running) < n_jobs:
                    job = waiting.pop(0)
                    running[_launch(job, max(torch.get_num_threads() // n_jobs, 1))] = job.folder
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                for process in [process for process in running if process.poll() is not None and not signals.received]:
                    folder = running.pop(process)
                    if process.returncode:
                        failures.append(f"{folder} (exit code {process.returncode})")
                    else:
                        print(f"Finished {folder}")
        finally:
            for process in running:
                _ask_to_stop(process)
            for process in running:
                process.wait()
        if signals.received:
            raise KeyboardInterrupt
    if failures:
        raise ChildProcessError(f"Training failed in {' and '.join(failures)}.")


def _launch(job: Job, n_threads: int) -> subprocess.Popen:
    threads = [] if job.plan.args.num_threads > 0 else ["--num-threads", str(n_threads)]
    # With `-m`, the run would also import from the working folder, which may be a stranger's run.
    script = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from sb3_recurrent.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "train", *job.argv, *threads]
    flags = 0
    if sys.platform == "win32":  # Only a group of its own can be sent a Ctrl-Break.
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
    with _started(job) as output:
        return subprocess.Popen(command, stdout=output, creationflags=flags, env=os.environ | {"PYTHONIOENCODING": "utf-8"})


def _ask_to_stop(process: subprocess.Popen) -> None:
    """Send a signal at which the run saves its model. On Windows, `terminate` would kill it at once."""
    if sys.platform != "win32":
        process.terminate()
    elif process.poll() is None:  # Windows would send the event although the group is gone.
        process.send_signal(signal.CTRL_BREAK_EVENT)


def _started(job: Job) -> IO[str]:
    """Announce a run, and open the file for what it prints. Several runs' tables on one screen could not be read."""
    progress = f" from {job.plan.start.steps:,}" if job.plan.start else ""
    print(f"Training {job.folder}{progress} to {job.plan.budget:,} steps", flush=True)
    job.folder.mkdir(parents=True, exist_ok=True)
    (job.folder / LOCK_FILE).touch()  # It marks the folder as a run's.
    return (job.folder / OUTPUT_FILE).open("a", encoding="utf-8", buffering=1)
