"""Timing in rounds. Contestants take turns, so that a busy moment of the machine's hits all alike."""

import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from examples.benchmarks.records import Record
from examples.benchmarks.workloads import (
    AUTO,
    WORKLOADS,
    Timer,
    Workload,
)

OURS, CHECKOUT = "sb3_recurrent", "checkout"


class Options(NamedTuple):
    repeats: int = 3
    seconds: float = 3
    workloads: Sequence[str] | None = None
    also: Sequence[str] = ()
    checkout: Path | None = None
    pufferlib: Path | None = None


def in_turn(task: str, contestants: dict[str, Callable[[], Record]], repeats: int) -> Iterator[Record]:
    for _ in range(repeats):
        round_id = uuid.uuid4().hex[:8]
        yield from [{"task": task, "learner": name, "round": round_id} | measure() for name, measure in contestants.items()]


def training(
    task: str, contestants: dict[str, tuple[str, Workload]], options: Options, with_memory: bool = True
) -> Iterator[Record]:
    """Time each library on its workload, in a process of its own."""
    with ExitStack() as stack:
        timers = {name: stack.enter_context(closing(Timer(*pair))) for name, pair in contestants.items()}
        samplers = {name: partial(timer.sample, options.seconds, with_memory) for name, timer in timers.items()}
        yield from in_turn(task, samplers, options.repeats)


def chosen_workloads(options: Options, known: dict[str, Workload] = WORKLOADS | {"auto": AUTO}) -> dict[str, Workload]:
    if unknown := set(options.workloads or ()) - known.keys():
        sys.exit(f"There is no workload {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    return {name: known[name] for name in options.workloads or known}
