"""Compiled code for float32 on the CPU. Importing a kernel's module compiles it, or reads it from numba's cache.

A recurrence runs on packed steps, and so never touches padding. A single step is a sequence of length 1. Its module has two
functions over NumPy arrays, the first of `inputs` being the real steps `[N, F]`. `forward` checks their shapes.

    forward(order, rows, sizes, *settings, *inputs, *kept) -> (*outputs, *saved)
    backward(order, rows, sizes, *settings, needs_dx, *inputs, *saved, *output_gradients) -> a gradient for each input

`settings` are whole numbers, and most kernels have none. `kept` holds each weight matrix as `products.panels_of` lays it out,
if the caller has kept that, and otherwise `NOT_KEPT`.

A distribution's sample comes from noise that the caller has drawn, and even noise gives the likeliest action. It also has:

    NAME(*parameters, actions) -> log_prob, entropy, *saved
    NAME_backward(..., *saved, d_log_prob, d_entropy) -> a gradient for each parameter

`layers.py` puts kernels together into networks, and `autograd.py` gives those to torch. Neither compiles anything.
"""

import functools
import importlib
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from sb3_recurrent.checks import warn_user

T = TypeVar("T")
NOT_KEPT = np.empty((0, 0, 0), np.float32)
WORK_WORTH_A_THREAD = 1_000_000
"""In multiplications. Less is done sooner than a second thread starts."""
LOADED: dict[str, Any] = {}
"""The modules that are at hand, by name."""


@functools.cache
def load_compiled(name: str) -> Any:
    """Return the module of this name, or `None`, with a warning, where it cannot be loaded."""
    if name == "compiler":
        outcome, failure = _import(name, nullcontext), "numba is not usable"
    elif compiler := load_compiled("compiler"):
        outcome, failure = _import(name, compiler.announce_compiling), f"the compiled module `{name}` did not load"
    else:
        return None
    if isinstance(outcome, BaseException):
        warn_user(f"Training will be slower, on torch's own code, as {failure}: {outcome} ({type(outcome).__name__})")
    return LOADED.get(name)


def load_cached(name: str) -> Any:
    """Return the module of this name, or `None` if that would mean waiting for the compiler."""
    if name not in LOADED:
        _import_without_compiling(name)
    return LOADED.get(name)


def run_jobs(jobs: Sequence[Callable[[], T]], is_worth_threads: bool = True) -> list[T]:
    """Run the jobs and return their results: side by side where torch's threads can be borrowed, and otherwise in turn."""
    threads = is_worth_threads and load_compiled("threads")
    return threads.run_side_by_side(jobs) if threads else [job() for job in jobs]


@functools.cache
def _import_without_compiling(name: str) -> None:
    if name == "compiler":
        _import(name, nullcontext)
    elif compiler := load_cached("compiler"):
        _import(name, compiler.refuse_compiling)


def _import(name: str, context: Callable[[], AbstractContextManager[Any]]) -> Any:
    """Import a module of this package into `LOADED`, within `context`. Return it, or the error.

    This happens on a thread of its own, where no signal is handled. On the main thread, LLVM's callbacks would swallow a
    signal handler's exception, or it would pass for a failure to load.
    """
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def load() -> None:
        try:
            with context():
                LOADED[name] = importlib.import_module(f"{__name__}.{name}")
            outcomes.put(LOADED[name])
        except BaseException as error:
            outcomes.put(error)

    loader = threading.Thread(target=load)
    loader.start()
    outcome = outcomes.get()  # An interrupted `join` would mark the thread as ended, and Python would exit under LLVM.
    loader.join()
    return outcome
