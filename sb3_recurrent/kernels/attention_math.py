"""Products and softmax for small matrices, where they lie. Rows are contiguous, and a multiple of `LANES` long."""

import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import exp
from sb3_recurrent.kernels.compiler import STRIDED, compiled, inlined
from sb3_recurrent.kernels.tiles import REGISTER_WIDTH, add_tile
from sb3_recurrent.kernels.vectors import LANES, lanes, max_of_lanes, splat, sum_of_lanes, where

# A weight below exp(-25) changes no float32 sum, and would fill the gradients with slow denormal numbers.
_NEGLIGIBLE = -25


@inlined
def padded(size: int) -> int:
    """Round `size` up to a multiple of `LANES`."""
    return (size + LANES - 1) // LANES * LANES


@compiled(STRIDED)
def clear(matrix: ndarray) -> None:
    for i in range(len(matrix)):
        for j in lanes(matrix.shape[1]):
            matrix[i, j] = 0


@compiled(STRIDED, STRIDED, STRIDED)
def multiply_add(out: ndarray, left: ndarray, right: ndarray) -> None:
    """Compute `out += left @ right`. `left` may have any shape and strides."""
    for j in range(0, out.shape[1], LANES):
        i = 0
        while i < len(out):
            if REGISTER_WIDTH == LANES and len(out) - i >= 8:
                i += add_tile(8, LANES, out, (i, j), left, (i, 0), right, (0, j), len(right))
            elif len(out) - i >= 4:
                i += add_tile(4, LANES, out, (i, j), left, (i, 0), right, (0, j), len(right))
            else:
                i += add_tile(1, LANES, out, (i, j), left, (i, 0), right, (0, j), len(right))


@compiled(STRIDED, STRIDED)
def softmax(weights: ndarray, scores: ndarray) -> None:
    """Write the softmax of each row of `scores` to `weights`."""
    n_rows, width = scores.shape
    for i in range(n_rows):
        highest, total = splat(-np.inf), splat(0)
        for j in lanes(width):
            highest = where(highest < scores[i, j], scores[i, j], highest)
        top = max_of_lanes(highest)
        for j in lanes(width):
            score = scores[i, j] - top
            weights[i, j] = power = where(score < _NEGLIGIBLE, 0, exp(score))
            total += power
        factor = np.float32(1) / sum_of_lanes(total)
        for j in lanes(width):
            weights[i, j] *= factor


@compiled(STRIDED, STRIDED, STRIDED, STRIDED)
def softmax_backward(d_scores: ndarray, d_biases: ndarray, weights: ndarray, d_weights: ndarray) -> None:
    """Write the gradient of the scores, and add its rows to the one row of `d_biases`."""
    n_rows, width = weights.shape
    for i in range(n_rows):
        products = splat(0)
        for j in lanes(width):
            products += weights[i, j] * d_weights[i, j]
        shared = sum_of_lanes(products)
        for j in lanes(width):
            d_scores[i, j] = d_score = weights[i, j] * (d_weights[i, j] - shared)
            d_biases[0, j] += d_score
