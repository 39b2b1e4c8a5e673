"""Compiled code for float32 on the CPU. Importing a module here compiles it, or reads it from numba's cache.

A recurrence runs on packed steps, and so never touches padding. Its module has two functions over NumPy arrays, the first
of `inputs` being the real steps `[N, F]`:

    forward(order, rows, sizes, *inputs) -> (*outputs, *saved)
    backward(order, rows, sizes, needs_dx, *inputs, *saved, *output_gradients) -> a gradient for each input
"""

import functools
import importlib
import warnings
from typing import Any

import numpy as np

from sb3_recurrent.kernels.autograd import Kernel


@functools.cache
def load_compiled(name: str) -> Any:
    """The module of this name, or `None` where numba cannot run."""
    if (compiler := _compiler()) is None:
        return None
    with compiler.announce_compiling():
        return importlib.import_module(f"{__name__}.{name}")


@functools.cache
def load_kernel(name: str) -> Kernel | None:
    """The recurrence of this name, or `None` where numba cannot run."""
    module = load_compiled(name)
    return module and Kernel(module.forward, module.backward, load_compiled("threads").run_side_by_side)


@functools.cache
def _compiler() -> Any:
    try:
        compiler = importlib.import_module(f"{__name__}.compiler")
    except ImportError as error:
        warnings.warn(f"Training will be slower, on torch's own recurrence, as numba is not usable: {error}", stacklevel=2)
        return None
    # glibc hands memory back to the system beyond twice the largest block freed so far, and each minibatch would then
    # fault the same pages in again. This block is freed at once, and is never touched.
    np.empty(30 * 2**20, np.uint8)
    return compiler
