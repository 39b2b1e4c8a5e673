"""One layer of the gated linear recurrence. With no product between steps, every array stays in the caller's order.

i, f, g, o = W x + b
c' = sigmoid(f) c + sigmoid(i) tanh(g)
y = sigmoid(o) tanh(c')
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import sigmoid, tanh
from sb3_recurrent.kernels.arrays import check_fit, gather, scatter
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, PACKING, VECTOR, compiled
from sb3_recurrent.kernels.dense import affine, affine_gradients
from sb3_recurrent.kernels.vectors import lanes

_INPUTS = (MATRIX, MATRIX, MATRIX, VECTOR)


@compiled(*PACKING, *_INPUTS, BLOCKS)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray, x: ndarray, c0: ndarray, weight: ndarray, bias: ndarray, kept: ndarray
) -> tuple[ndarray, ...]:
    n_steps, hidden = len(x), c0.shape[1]
    check_fit(n_steps == len(rows) and len(c0) == len(order))
    check_fit(weight.shape == (4 * hidden, x.shape[1]) and len(bias) == 4 * hidden)
    gate = affine(x, weight, bias, kept).reshape(n_steps, 4, hidden)
    y = np.empty((n_steps, hidden), np.float32)
    cells = np.empty((n_steps, 2, hidden), np.float32)  # c and tanh(c')
    c = gather(c0, order)
    n = 0
    for size in sizes:
        for b in range(size):
            row = rows[n]
            for j in lanes(hidden):
                gate[row, 0, j] = i = sigmoid(gate[row, 0, j])
                gate[row, 1, j] = f = sigmoid(gate[row, 1, j])
                gate[row, 2, j] = g = tanh(gate[row, 2, j])
                gate[row, 3, j] = o = sigmoid(gate[row, 3, j])
                cells[row, 0, j] = c[b, j]
                c[b, j] = f * c[b, j] + i * g
                cells[row, 1, j] = squashed = tanh(c[b, j])
                y[row, j] = o * squashed
            n += 1
    return y, scatter(c, order), gate, cells


@compiled(*PACKING, numba.boolean, *_INPUTS, BLOCKS, BLOCKS, MATRIX, MATRIX)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, needs_dx: bool,
    x: ndarray, c0: ndarray, weight: ndarray, bias: ndarray,
    gate: ndarray, cells: ndarray,
    dy: ndarray, dc_final: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, hidden = dy.shape
    d_gates = np.empty((n_steps, 4 * hidden), np.float32)
    d_gate = d_gates.reshape(gate.shape)
    dc = gather(dc_final, order)
    first = n_steps
    for size in sizes[::-1]:
        first -= size
        for b in range(size):
            row = rows[first + b]
            for j in lanes(hidden):
                i, f, g, o = gate[row, 0, j], gate[row, 1, j], gate[row, 2, j], gate[row, 3, j]
                squashed = cells[row, 1, j]
                d_cell = dc[b, j] + dy[row, j] * o * (1 - squashed * squashed)
                d_gate[row, 0, j] = d_cell * g * i * (1 - i)
                d_gate[row, 1, j] = d_cell * cells[row, 0, j] * f * (1 - f)
                d_gate[row, 2, j] = d_cell * i * (1 - g * g)
                d_gate[row, 3, j] = dy[row, j] * squashed * o * (1 - o)
                dc[b, j] = d_cell * f

    dx, d_weight, d_bias = affine_gradients(x, weight, d_gates, needs_dx)
    return dx, scatter(dc, order), d_weight, d_bias
