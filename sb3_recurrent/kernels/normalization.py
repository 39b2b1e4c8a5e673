"""Layer normalisation of one row of a matrix, as in `torch.nn.LayerNorm`."""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import ONE
from sb3_recurrent.kernels.compiler import MATRIX, VECTOR, compiled

_EPSILON = np.float32(1e-5)


@compiled(MATRIX, numba.intp, reorder_sums=True)
def standardize(rows: ndarray, n: int) -> np.float32:
    """Give `rows[n]` a mean of 0 and a variance of 1, in place. Returns the factor by which it was scaled."""
    width = rows.shape[1]
    total = squares = np.float32(0)
    for j in range(width):
        total += rows[n, j]
    mean = total / np.float32(width)
    for j in range(width):
        rows[n, j] -= mean
        squares += rows[n, j] * rows[n, j]
    scale = ONE / np.sqrt(squares / np.float32(width) + _EPSILON)
    for j in range(width):
        rows[n, j] *= scale
    return scale


@compiled(MATRIX, MATRIX, numba.intp, numba.float32, VECTOR, VECTOR, VECTOR, reorder_sums=True)
def layer_norm_backward(
    d_rows: ndarray, standardized: ndarray, n: int, scale: np.float32, gain: ndarray, d_gain: ndarray, d_bias: ndarray
) -> None:
    """Turn `d_rows[n]` from the gradient of the output into that of the input, and add to `d_gain` and `d_bias`."""
    width = len(gain)
    for j in range(width):
        d_gain[j] += d_rows[n, j] * standardized[n, j]
        d_bias[j] += d_rows[n, j]
    d_shift = d_stretch = np.float32(0)
    for j in range(width):
        d_rows[n, j] *= gain[j]
        d_shift += d_rows[n, j]
        d_stretch += d_rows[n, j] * standardized[n, j]
    d_shift, d_stretch = d_shift / np.float32(width), d_stretch / np.float32(width)
    for j in range(width):
        d_rows[n, j] = scale * (d_rows[n, j] - d_shift - d_stretch * standardized[n, j])
