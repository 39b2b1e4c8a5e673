"""Gradient norm and Adam's step over many tensors in one call, on the memory of torch's own tensors.

Each row of a `table` describes one parameter: its size, then the addresses of its gradient, values, moments and step count.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from sb3_recurrent.kernels.compiler import compiled

TABLE = numba.int64[:, ::1]
_SIZE, _GRADIENT, _VALUES, _MEAN, _SQUARE, _STEP = range(6)


@intrinsic
def floats_at(typing_context: Any, address: Any) -> tuple[Any, Callable[..., ir.Value]]:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.float32)(numba.int64), generate


@compiled(TABLE, reorder_sums=True)
def gradient_norm(table: np.ndarray) -> float:
    total = 0.0
    for row in range(len(table)):
        gradient = floats_at(table[row, _GRADIENT])
        for i in range(table[row, _SIZE]):
            total += np.float64(gradient[i]) * gradient[i]
    return total**0.5


@compiled(TABLE, *[numba.float64] * 5)
def step(table: np.ndarray, scale: float, learning_rate: float, beta1: float, beta2: float, epsilon: float) -> None:
    """Scale the gradients, then take `torch.optim.Adam`'s step."""
    factor, eps = np.float32(scale), np.float32(epsilon)
    mean_rate, square_rate, square_decay = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(beta2)
    for row in range(len(table)):
        gradient, values = floats_at(table[row, _GRADIENT]), floats_at(table[row, _VALUES])
        mean, square, n_steps = floats_at(table[row, _MEAN]), floats_at(table[row, _SQUARE]), floats_at(table[row, _STEP])
        n_steps[0] += 1
        step_size = np.float32(learning_rate / (1 - beta1 ** n_steps[0]))
        unbias = np.float32((1 - beta2 ** n_steps[0]) ** -0.5)
        for i in range(table[row, _SIZE]):
            gradient[i] = g = gradient[i] * factor
            mean[i] = m = mean[i] + mean_rate * (g - mean[i])
            square[i] = v = square_decay * square[i] + square_rate * g * g
            values[i] -= step_size * m / (np.sqrt(v) * unbias + eps)
