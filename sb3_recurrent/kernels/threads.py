"""Running kernels at once on torch's own OpenMP threads.

A pool of our own would gain nothing: torch's idle threads spin on their cores after every operation. Borrowing them
also keeps us within `torch.get_num_threads()`. Where torch has no GNU-compatible OpenMP, jobs run in turn.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic

from sb3_recurrent.kernels.compiler import cached

T = TypeVar("T")
_Task = tuple[Sequence[Callable[[], Any]], list[Any]]


@intrinsic
def _call(typing_context: Any, address: Any, first: Any, second: Any) -> tuple[Any, Callable[..., Any]]:
    """Call the C function at `address` with two integers, which it may ignore."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        function_type = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])

    return numba.int32(numba.int64, numba.int64, numba.int64), generate


def _enter_thread(plan: Any) -> None:
    """Every thread of the team starts here, and only those with a job go on to wait for Python's lock."""
    thread_number, run_job, task, n_jobs = plan[0], plan[1], plan[2], plan[3]
    thread = _call(thread_number, 0, 0)
    if thread < n_jobs:
        _call(run_job, task, thread)


_tasks: dict[int, _Task] = {}
_this_thread = threading.local()


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)
def _run_job(task: int, index: int) -> int:
    jobs, results = _tasks[task]
    try:
        if index and not hasattr(_this_thread, "is_known"):
            # Never released, so that Python keeps this thread's state rather than building it anew for each job.
            ctypes.pythonapi.PyGILState_Ensure()
            _this_thread.is_known = True
        results[index] = jobs[index]()
    except BaseException as error:  # It cannot cross C, so the caller raises it.
        results[index] = error
    return 0


class _Team:
    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(torch._C.__file__)
            self.launch = library.GOMP_parallel
            self.addresses = [ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (library.omp_get_thread_num, _run_job)]
        except (OSError, AttributeError):
            self.usable = False
            return
        self.usable = True
        self.launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        self.entry = cached(lambda cache: numba.cfunc("void(CPointer(int64))", cache=cache), _enter_thread)
        # A forked child inherits the team but not its threads, and would wait for them for ever.
        os.register_at_fork(after_in_child=lambda: setattr(self, "usable", False))


_team = _Team()
_NOT_RUN = object()


def run_side_by_side(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Each job's result. The jobs must release Python's lock to gain anything, and must not depend on each other."""
    results: list[Any] = [_NOT_RUN] * len(jobs)
    if _team.usable and 1 < len(jobs) <= torch.get_num_threads():
        _tasks[id(results)] = (jobs, results)
        try:
            plan = (ctypes.c_int64 * 4)(*_team.addresses, id(results), len(jobs))
            _team.launch(_team.entry.address, plan, torch.get_num_threads(), 0)
        finally:
            del _tasks[id(results)]
    for result in results:
        if isinstance(result, BaseException):
            raise result
    # OpenMP may grant fewer threads than were asked for.
    return [job() if result is _NOT_RUN else result for job, result in zip(jobs, results, strict=True)]
