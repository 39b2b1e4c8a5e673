"""What all kernels do with their arrays: check the shapes, and move rows between the caller's order and the packed one."""

import numba
import numpy as np

from sb3_recurrent.kernels.compiler import INDICES, MATRIX, compiled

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
        for j in range(matrix.shape[1]):
            out[i, j] = matrix[row, j]
    return out


@compiled(MATRIX, INDICES)
def scatter(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `out` with `out[rows] = matrix`: the inverse of `gather`, for a permutation."""
    out = np.empty(matrix.shape, np.float32)
    for i in range(len(matrix)):
        row = rows[i]
        for j in range(matrix.shape[1]):
            out[row, j] = matrix[i, j]
    return out
