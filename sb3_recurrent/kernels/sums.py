"""One layer of `n_sums` running sums, and then maxima. Every array stays in the caller's order.

a, b = W x + bias
sums' = sums + a
maxima' = max(maxima, b)
y = asinh(sums' / 4), maxima'
"""

import math

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit, gather, scatter
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, PACKING, VECTOR, compiled
from sb3_recurrent.kernels.dense import affine, affine_gradients
from sb3_recurrent.kernels.vectors import lanes

_SUM_SCALE = np.float32(0.25)
_INPUTS = (MATRIX, MATRIX, MATRIX, VECTOR)


@compiled(*PACKING, numba.int64, *_INPUTS, BLOCKS)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray, n_sums: int,
    x: ndarray, first: ndarray, weight: ndarray, bias: ndarray, kept: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    hidden = first.shape[1]
    check_fit(len(x) == len(rows) and len(first) == len(order) and 0 <= n_sums <= hidden)
    check_fit(weight.shape == (hidden, x.shape[1]) and len(bias) == hidden)
    y, running = affine(x, weight, bias, kept), gather(first, order)
    slopes = np.empty((len(x), hidden), np.float32)  # Of a sum's output; for a maximum, 1 where this step set it.
    n = 0
    for size in sizes:
        for b in range(size):
            row = rows[n]
            for j in range(n_sums):
                running[b, j] += y[row, j]
                scaled = np.float64(_SUM_SCALE * running[b, j])
                root = math.sqrt(scaled * scaled + 1)
                y[row, j], slopes[row, j] = math.copysign(math.log(abs(scaled) + root), scaled), _SUM_SCALE / root
            for j in range(n_sums, hidden):
                is_new = y[row, j] >= running[b, j] or y[row, j] != y[row, j]
                y[row, j] = running[b, j] = y[row, j] if is_new else running[b, j]
                slopes[row, j] = is_new
            n += 1
    return y, scatter(running, order), slopes


@compiled(*PACKING, numba.int64, numba.boolean, *_INPUTS, MATRIX, MATRIX, MATRIX)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, n_sums: int, needs_dx: bool,
    x: ndarray, first: ndarray, weight: ndarray, bias: ndarray, slopes: ndarray, dy: ndarray, d_final: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    hidden = first.shape[1]
    d_features, d_running = np.empty((len(x), hidden), np.float32), gather(d_final, order)
    n = len(x)
    for time in range(len(sizes) - 1, -1, -1):
        n -= sizes[time]
        for b in range(sizes[time]):
            row = rows[n + b]
            for j in lanes(n_sums):
                d_features[row, j] = d_running[b, j] = d_running[b, j] + dy[row, j] * slopes[row, j]
            for j in lanes(hidden - n_sums):
                total, is_new = d_running[b, n_sums + j] + dy[row, n_sums + j], slopes[row, n_sums + j]
                d_features[row, n_sums + j], d_running[b, n_sums + j] = total * is_new, total * (1 - is_new)
    dx, d_weight, d_bias = affine_gradients(x, weight, d_features, needs_dx)
    return dx, scatter(d_running, order), d_weight, d_bias
