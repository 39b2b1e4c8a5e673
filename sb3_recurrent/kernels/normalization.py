"""Layer normalisation as in `torch.nn.LayerNorm`, and the SiLU that goes with it in the encoder and the transformer."""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import sigmoid
from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import MATRIX, VECTOR, compiled
from sb3_recurrent.kernels.vectors import lanes, splat, sum_of_lanes

_EPSILON = np.float32(1e-5)


@compiled(MATRIX, numba.intp)
def standardize(rows: ndarray, n: int) -> np.float32:
    """Give `rows[n]` a mean of 0 and a variance of 1, in place. Returns the factor by which it was scaled."""
    width = rows.shape[1]
    total = squares = splat(0)
    for j in lanes(width):
        total += rows[n, j]
    mean = sum_of_lanes(total) / np.float32(width)
    for j in lanes(width):
        rows[n, j] -= mean
        squares += rows[n, j] * rows[n, j]
    scale = np.float32(1) / np.sqrt(sum_of_lanes(squares) / np.float32(width) + _EPSILON)
    for j in lanes(width):
        rows[n, j] *= scale
    return scale


@compiled(MATRIX, MATRIX, numba.intp, numba.float32, VECTOR, VECTOR, VECTOR)
def layer_norm_backward(
    d_rows: ndarray, standardized: ndarray, n: int, scale: np.float32, gain: ndarray, d_gain: ndarray, d_bias: ndarray
) -> None:
    """Turn `d_rows[n]` from the gradient of the output into that of the input, and add to `d_gain` and `d_bias`."""
    width = len(gain)
    shifts = stretches = splat(0)
    for j in lanes(width):
        d_gain[j] += d_rows[n, j] * standardized[n, j]
        d_bias[j] += d_rows[n, j]
        d_rows[n, j] *= gain[j]
        shifts += d_rows[n, j]
        stretches += d_rows[n, j] * standardized[n, j]
    d_shift, d_stretch = sum_of_lanes(shifts) / np.float32(width), sum_of_lanes(stretches) / np.float32(width)
    for j in lanes(width):
        d_rows[n, j] = scale * (d_rows[n, j] - d_shift - d_stretch * standardized[n, j])


@compiled(MATRIX, VECTOR, VECTOR)
def normalize(x: ndarray, gain: ndarray, bias: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Return the output, the standardised `x`, and the factor by which each row was scaled."""
    n_rows, width = x.shape
    check_fit(len(gain) == len(bias) == width)
    y, standardized = np.empty((n_rows, width), np.float32), np.empty((n_rows, width), np.float32)
    scales = np.empty(n_rows, np.float32)
    for n in range(n_rows):
        for j in lanes(width):
            standardized[n, j] = x[n, j]
        scales[n] = standardize(standardized, n)
        for j in lanes(width):
            y[n, j] = gain[j] * standardized[n, j] + bias[j]
    return y, standardized, scales


@compiled(MATRIX, MATRIX, VECTOR, VECTOR)
def normalize_backward(dy: ndarray, standardized: ndarray, scales: ndarray, gain: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Return the gradients of `x`, the gain and the bias."""
    n_rows, width = dy.shape
    check_fit(dy.shape == standardized.shape and len(scales) == n_rows and len(gain) == width)
    dx, d_gain, d_bias = np.empty((n_rows, width), np.float32), np.zeros(width, np.float32), np.zeros(width, np.float32)
    for n in range(n_rows):
        for j in lanes(width):
            dx[n, j] = dy[n, j]
        layer_norm_backward(dx, standardized, n, scales[n], gain, d_gain, d_bias)
    return dx, d_gain, d_bias


@compiled(MATRIX)
def silu(x: ndarray) -> tuple[ndarray, ndarray]:
    """Return `x sigmoid(x)` and its derivative."""
    y, slope = np.empty(x.shape, np.float32), np.empty(x.shape, np.float32)
    for n in range(len(x)):
        for j in lanes(x.shape[1]):
            gate = sigmoid(x[n, j])
            y[n, j], slope[n, j] = x[n, j] * gate, gate * (1 + x[n, j] * (1 - gate))
    return y, slope
