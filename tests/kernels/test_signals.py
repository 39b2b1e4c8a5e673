"""The exception of a signal's handler reaches the caller as itself, wherever in compiled code the signal comes."""

import gc
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from sb3_recurrent import kernels
from sb3_recurrent.kernels import NOT_KEPT, load_compiled, run_jobs
from tests.memory.oracle import N_INPUTS, build

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def without_gc_callbacks():
    """Python swallows an exception that is raised inside one, and Hypothesis installs one. Garbage may have its own."""
    gc.collect()
    installed, gc.callbacks[:] = gc.callbacks[:], []
    yield
    gc.callbacks[:] = installed


class Terminated(Exception):
    pass


@contextmanager
def expect_signal(error):
    """Check that the block ends with `error`, which a real signal's handler raises. Yields a test for 'not yet'."""
    handled = []

    def handler(*_):
        handled.append(True)
        raise error

    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(error):
            yield lambda: not handled
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def interrupt_often(work, error, n_times):
    work()
    for seconds in np.random.default_rng(0).uniform(0.001, 0.003, n_times):
        with expect_signal(error) as is_to_come:
            signal.setitimer(signal.ITIMER_REAL, seconds)  # Only here, or on a busy machine it may come before the block.
            while is_to_come():
                work()


@needs_timers
@pytest.mark.parametrize(("n_threads", "error"), [(1, KeyboardInterrupt), (2, KeyboardInterrupt), (2, Terminated)])
@pytest.mark.parametrize("kind", ["lstm", "gru", "ln_lstm", "linear", "transformer"])
def test_a_signal_in_a_recurrence(kind, n_threads, error, set_threads):
    set_threads(n_threads)
    memories, lengths = [build(kind, 16, seed=seed) for seed in (0, 1)], np.array([500])
    x, state = torch.ones(500, N_INPUTS), memories[0].initial_state(1)
    interrupt_often(
        lambda: sum(memories[0].unroll_many(memories, [x, x], [state, state], lengths)).sum().backward(), error, 20
    )


@needs_timers
def test_a_signal_while_threads_start_or_end(set_threads):
    set_threads(2)
    interrupt_often(lambda: run_jobs([int, int]), KeyboardInterrupt, 200)


def test_no_python_code_runs_inside_a_kernel():
    """Only Python code handles signals."""
    dense, categorical, adam = map(load_compiled, ("dense", "categorical", "adam"))
    matrix, table, called = np.full((2, 2), 0.5, np.float32), np.zeros((0, 6), np.int64), []

    def call_kernels():
        y = dense.forward(matrix, matrix, matrix[0], NOT_KEPT, dense.TANH)
        dense.backward(matrix, matrix, y, matrix, dense.TANH, True, False)
        categorical.sample_categorical(matrix, matrix)
        adam.step(table, adam.gradient_norm(table), 0.1, 0.9, 0.9, 0.1)

    call_kernels()
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        call_kernels()
    finally:
        sys.setprofile(None)
    # On some Pythons, numba reports each kernel to the profiler as a call of its source.
    assert {__file__} <= set(called) <= {__file__, dense.__file__, categorical.__file__, adam.__file__}


@needs_timers
@pytest.mark.filterwarnings("error")
def test_a_signal_while_a_kernel_loads_is_no_failure_to_load(tmp_path, monkeypatch):
    load_compiled("threads")
    may_finish = threading.Event()
    (tmp_path / "slow.py").write_text("from sb3_recurrent.kernels import may_finish\nfinished = may_finish.wait(60)")
    monkeypatch.setattr(kernels, "__path__", [*kernels.__path__, str(tmp_path)])
    monkeypatch.setattr(kernels, "may_finish", may_finish, raising=False)
    with expect_signal(Terminated):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        load_compiled("slow")
    may_finish.set()
    assert load_compiled("slow").finished
