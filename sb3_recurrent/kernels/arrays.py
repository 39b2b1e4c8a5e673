"""What all kernels do with their arrays: check the shapes, and move rows between the caller's order and the packed one."""

import numba
import numpy as np

from sb3_recurrent.kernels.compiler import INDICES, MATRIX, compiled
from sb3_recurrent.kernels.vectors import lanes

_WRONG_SHAPE = (
    "A weight, a bias or a state does not have the shape that its layer needs. If you replaced one, or a whole module, "
    "give it the shape of the old one. To change a size, build the model with other `policy_kwargs`."
)


@compiled(numba.boolean)
def check_fit(shapes_fit: bool) -> None:
    """Compiled code checks no index, so each kernel that is called from Python starts with this."""
    if not shapes_fit:
        raise ValueError(_WRONG_SHAPE)


@compiled(MATRIX, INDICES)
def gather(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `matrix[rows]`."""
    out = np.empty((len(rows), matrix.shape[1]), np.float32)
    for i in range(len(rows)):
        row = rows[i]
        for j in lanes(matrix.shape[1]):
            out[i, j] = matrix[row, j]
    return out


@compiled(MATRIX, INDICES)
def scatter(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `out` with `out[rows] = matrix`: the inverse of `gather`, for a permutation."""
    out = np.empty(matrix.shape, np.float32)
    for i in range(len(matrix)):
        row = rows[i]
        for j in lanes(matrix.shape[1]):
            out[row, j] = matrix[i, j]
    return out


@compiled(INDICES)
def layout(lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return `(*pack(lengths), step_numbers(lengths))`, for positive lengths."""
    longest = n_steps = 0
    for length in lengths:
        longest, n_steps = max(longest, length), n_steps + length
    sizes = np.zeros(longest + 1, np.int64)
    for length in lengths:
        for time in range(length):
            sizes[time] += 1
    order, rows, times = np.empty(len(lengths), np.int64), np.empty(n_steps, np.int64), np.empty(n_steps, np.int64)
    n_seen, row = np.zeros(longest + 1, np.int64), 0
    for sequence, length in enumerate(lengths):
        place = sizes[length] + n_seen[length]  # After the longer ones, and the earlier ones that are as long.
        n_seen[length] += 1
        order[place] = sequence
        for time in range(length):
            rows[place], times[row] = row, time
            place, row = place + sizes[time], row + 1
    return order, rows, sizes[:longest], times
