"""RMSprop's step over many tensors in one call, on the memory of torch's own tensors.

Each row of a `table` is one parameter: its size, then the addresses of its gradient, values, mean square and step count.
"""

import numba
import numpy as np

from sb3_recurrent.kernels.adam import TABLE, floats_at
from sb3_recurrent.kernels.compiler import compiled


@compiled(TABLE, *[numba.float64] * 4)
def step(table: np.ndarray, scale: float, learning_rate: float, alpha: float, epsilon: float) -> None:
    """Scale the gradients, then take `torch.optim.RMSprop`'s step."""
    factor, step_size, eps = np.float32(scale), np.float32(learning_rate), np.float32(epsilon)
    square_rate, square_decay = np.float32(1 - alpha), np.float32(alpha)
    for row in table:
        gradient, values, square, n_steps = floats_at(row[1]), floats_at(row[2]), floats_at(row[3]), floats_at(row[4])
        n_steps[0] += 1
        for i in range(row[0]):
            gradient[i] = g = gradient[i] * factor
            square[i] = v = square_decay * square[i] + square_rate * g * g
            values[i] -= step_size * g / (np.sqrt(v) + eps)
