"""One GRU layer, with torch's weights and gate order.

r_x, z_x, n_x = W_ih x + b_ih
r_h, z_h, n_h = W_hh h + b_hh
r, z = sigmoid(r_x + r_h), sigmoid(z_x + z_h)
h' = z h + (1 - z) tanh(n_x + r n_h)

The input's terms stay in the caller's order (index `row`), and the state's are packed (index `n`).
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import sigmoid, tanh
from sb3_recurrent.kernels.arrays import check_fit, gather, scatter
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, PACKING, VECTOR, compiled
from sb3_recurrent.kernels.dense import affine, affine_gradients, repeated
from sb3_recurrent.kernels.products import add_linear, add_step_product, panels_of, to_panels
from sb3_recurrent.kernels.vectors import lanes

_INPUTS = (MATRIX, MATRIX, MATRIX, MATRIX, VECTOR, VECTOR)


@compiled(*PACKING, *_INPUTS, BLOCKS, BLOCKS)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray,
    x: ndarray, h0: ndarray, w_ih: ndarray, w_hh: ndarray, b_ih: ndarray, b_hh: ndarray, kept_ih: ndarray, kept_hh: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, hidden = len(x), h0.shape[1]
    check_fit(n_steps == len(rows) and len(h0) == len(order) and len(b_ih) == len(b_hh) == 3 * hidden)
    check_fit(w_ih.shape == (3 * hidden, x.shape[1]) and w_hh.shape == (3 * hidden, hidden))
    gates, h_terms = affine(x, w_ih, b_ih, kept_ih), repeated(b_hh, n_steps)
    gate, h_term = gates.reshape(n_steps, 3, hidden), h_terms.reshape(n_steps, 3, hidden)
    y, previous = np.empty((n_steps, hidden), np.float32), np.empty((n_steps, hidden), np.float32)
    h, recurrent = gather(h0, order), panels_of(w_hh, kept_hh, n_steps)
    n = 0
    for time, size in enumerate(sizes):
        add_linear(h_terms[n:], h[:size], w_hh, recurrent, time)
        for b in range(size):
            row = rows[n]
            for j in lanes(2 * hidden):
                gates[row, j] = sigmoid(gates[row, j] + h_terms[n, j])
            for j in lanes(hidden):
                gate[row, 2, j] = new = tanh(gate[row, 2, j] + gate[row, 0, j] * h_term[n, 2, j])
                previous[n, j] = old = h[b, j]
                y[row, j] = h[b, j] = new + gate[row, 1, j] * (old - new)
            n += 1
    return y, scatter(h, order), gate, h_term, previous


@compiled(*PACKING, numba.boolean, *_INPUTS, BLOCKS, BLOCKS, MATRIX, MATRIX, MATRIX)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, needs_dx: bool,
    x: ndarray, h0: ndarray, w_ih: ndarray, w_hh: ndarray, b_ih: ndarray, b_hh: ndarray,
    gate: ndarray, h_term: ndarray, previous: ndarray,
    dy: ndarray, dh_final: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, hidden = previous.shape
    d_x_terms, d_h_terms = np.empty((n_steps, 3 * hidden), np.float32), np.empty((n_steps, 3 * hidden), np.float32)
    d_x_term, d_h_term = d_x_terms.reshape(gate.shape), d_h_terms.reshape(gate.shape)
    dh, recurrent = gather(dh_final, order), to_panels(w_hh)
    first = n_steps
    for time, size in enumerate(sizes[::-1]):
        first -= size
        for b in range(size):
            n = first + b
            row = rows[n]
            for j in lanes(hidden):
                d_output, r, z, new = dh[b, j] + dy[row, j], gate[row, 0, j], gate[row, 1, j], gate[row, 2, j]
                d_new = d_output * (1 - z) * (1 - new * new)
                d_x_term[row, 0, j] = d_h_term[n, 0, j] = d_new * h_term[n, 2, j] * r * (1 - r)
                d_x_term[row, 1, j] = d_h_term[n, 1, j] = d_output * (previous[n, j] - new) * z * (1 - z)
                d_x_term[row, 2, j], d_h_term[n, 2, j] = d_new, d_new * r
                dh[b, j] = d_output * z
        add_step_product(dh, d_h_terms[first : first + size], recurrent, time)

    dx, dw_ih, db_ih = affine_gradients(x, w_ih, d_x_terms, needs_dx)
    _, dw_hh, db_hh = affine_gradients(previous, w_hh, d_h_terms, False)
    return dx, scatter(dh, order), dw_ih, dw_hh, db_ih, db_hh
