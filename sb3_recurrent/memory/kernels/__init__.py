"""Compiled recurrences for float32 on the CPU, which run on packed steps and so never touch padding.

A kernel is a module here with two functions over NumPy arrays, the first of `inputs` being the real steps `[N, F]`:

    forward(order, rows, sizes, *inputs) -> (*outputs, *saved)
    backward(order, rows, sizes, needs_dx, *inputs, *saved, *output_gradients) -> a gradient for each input

Importing such a module compiles it, or reads it from numba's cache, so it is imported on first use.
"""

import functools
import importlib
import warnings

from sb3_recurrent.memory.kernels.autograd import Kernel

__all__ = ["Kernel", "load_kernel"]


@functools.cache
def load_kernel(name: str) -> Kernel | None:
    """The kernel of this name, or `None` where numba cannot run."""
    try:
        from sb3_recurrent.memory.kernels.compiler import announce_compiling
    except ImportError as error:
        warnings.warn(f"Training will be slower, on torch's own recurrence, as numba is not usable: {error}", stacklevel=2)
        return None
    with announce_compiling(name):
        from sb3_recurrent.memory.kernels.threads import run_side_by_side

        module = importlib.import_module(f"{__name__}.{name}")
    return Kernel(module.forward, module.backward, run_side_by_side)
