"""Compiled code for float32 on the CPU. Importing a module here compiles it, or reads it from numba's cache.

A recurrence runs on packed steps, and so never touches padding. Its module has two functions over NumPy arrays, the first
of `inputs` being the real steps `[N, F]`. `forward` checks their shapes, with `check_fit`.

    forward(order, rows, sizes, *inputs) -> (*outputs, *saved)
    backward(order, rows, sizes, needs_dx, *inputs, *saved, *output_gradients) -> a gradient for each input
"""

import functools
import gc
import importlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from sb3_recurrent.checks import warn_user
from sb3_recurrent.kernels.autograd import Kernel

T = TypeVar("T")
_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with some hundreds.


@functools.cache
def load_compiled(name: str) -> Any:
    """Return the module of this name, or `None`, with a warning, where it cannot be loaded."""
    if (compiler := _compiler()) is None:
        return None
    return _import_or_warn(name, f"the compiled module `{name}` did not load", compiler.announce_compiling())


@functools.cache
def load_kernel(name: str) -> Kernel | None:
    """Return the recurrence of this name, or `None` where it cannot be loaded."""
    module = load_compiled(name)
    return module and Kernel(module.forward, module.backward, run_jobs)


def run_jobs(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run the jobs and return their results: side by side where torch's threads can be borrowed, and otherwise in turn."""
    threads = load_compiled("threads")
    return threads.run_side_by_side(jobs) if threads else [job() for job in jobs]


@functools.cache
def _compiler() -> Any:
    # glibc hands memory back to the system beyond twice the largest block freed so far, and each minibatch would then
    # fault the same pages in again. This block is freed at once, and is never touched.
    np.empty(30 * 2**20, np.uint8)
    return _import_or_warn("compiler", "numba is not usable", nullcontext())


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Hide the objects that exist from the garbage collector, which would walk through all of torch's again and again."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # The program has frozen them itself, and they must stay so.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _import_or_warn(name: str, failure: str, context: AbstractContextManager[Any]) -> Any:
    """Import a module of this package within `context`, on a thread of its own, where no signal is handled.

    On the main thread, LLVM's callbacks would swallow a signal handler's exception, or it would pass for a failure to load.
    """
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def load() -> None:
        try:
            with _old_objects_frozen(), context:
                outcomes.put(importlib.import_module(f"{__name__}.{name}"))
        except BaseException as error:
            outcomes.put(error)

    loader = threading.Thread(target=load)
    loader.start()
    outcome = outcomes.get()  # An interrupted `join` would mark the thread as ended, and Python would exit under LLVM.
    loader.join()
    if not isinstance(outcome, BaseException):
        return outcome
    warn_user(f"Training will be slower, on torch's own code, as {failure}: {outcome} ({type(outcome).__name__})")
    return None
