"""One LSTM layer, with torch's weights and gate order.

i, f, g, o = W_ih x + b_ih + W_hh h + b_hh
c' = sigmoid(f) c + sigmoid(i) tanh(g)
h' = sigmoid(o) tanh(c')
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.memory.kernels.activations import ONE, sigmoid, tanh
from sb3_recurrent.memory.kernels.compiler import BLOCKS, MATRIX, PACKING, VECTOR, compiled
from sb3_recurrent.memory.kernels.products import add_product, add_step_product, outer_sum, to_panels, transposed
from sb3_recurrent.memory.kernels.rows import gather, scatter

_INPUTS = (MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, VECTOR, VECTOR)


@compiled(*PACKING, *_INPUTS)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray,
    x: ndarray, h0: ndarray, c0: ndarray, w_ih: ndarray, w_hh: ndarray, b_ih: ndarray, b_hh: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, n_inputs, hidden = len(x), x.shape[1], h0.shape[1]
    # What the gates read at each step is [x, 1, h], so that one product gives the gradient of every weight.
    reads = np.empty((n_steps, n_inputs + 1 + hidden), np.float32)
    gates = np.empty((n_steps, 4 * hidden), np.float32)
    for n in range(n_steps):
        row = rows[n]
        for j in range(n_inputs):
            reads[n, j] = x[row, j]
        reads[n, n_inputs] = 1
        for j in range(4 * hidden):
            gates[n, j] = b_ih[j] + b_hh[j]
    add_product(gates, reads[:, :n_inputs], to_panels(w_ih.T))

    y = np.empty((n_steps, hidden), np.float32)
    cells = np.empty((n_steps, 2, hidden), np.float32)  # c and tanh(c')
    gate = gates.reshape(n_steps, 4, hidden)
    h, c, recurrent = gather(h0, order), gather(c0, order), to_panels(w_hh.T)
    n = 0
    for time, size in enumerate(sizes):
        add_step_product(gates[n:], h[:size], recurrent, time)
        for b in range(size):
            row, h_read = rows[n], reads[n, n_inputs + 1 :]
            for j in range(hidden):
                h_read[j] = h[b, j]
                cells[n, 0, j] = c[b, j]
            for j in range(2 * hidden):
                gates[n, j] = sigmoid(gates[n, j])
            for j in range(hidden):
                gate[n, 2, j] = tanh(gate[n, 2, j])
            for j in range(hidden):
                gate[n, 3, j] = sigmoid(gate[n, 3, j])
            for j in range(hidden):
                c[b, j] = gate[n, 1, j] * c[b, j] + gate[n, 0, j] * gate[n, 2, j]
            for j in range(hidden):
                cells[n, 1, j] = tanh(c[b, j])
            for j in range(hidden):
                y[row, j] = h[b, j] = gate[n, 3, j] * cells[n, 1, j]
            n += 1
    return y, scatter(h, order), scatter(c, order), reads, gate, cells


@compiled(*PACKING, numba.boolean, *_INPUTS, MATRIX, BLOCKS, BLOCKS, MATRIX, MATRIX, MATRIX)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, needs_dx: bool,
    x: ndarray, h0: ndarray, c0: ndarray, w_ih: ndarray, w_hh: ndarray, b_ih: ndarray, b_hh: ndarray,
    reads: ndarray, gate: ndarray, cells: ndarray,
    dy: ndarray, dh_final: ndarray, dc_final: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, n_inputs, hidden = len(x), x.shape[1], h0.shape[1]
    d_gates = np.empty((n_steps, 4 * hidden), np.float32)
    d_gate = d_gates.reshape(n_steps, 4, hidden)
    dh, dc, recurrent = gather(dh_final, order), gather(dc_final, order), to_panels(w_hh)
    first = n_steps
    for time, size in enumerate(sizes[::-1]):
        first -= size
        for b in range(size):
            n = first + b
            row = rows[n]
            for j in range(hidden):
                d_output, o, squashed = dh[b, j] + dy[row, j], gate[n, 3, j], cells[n, 1, j]
                d_gate[n, 3, j] = d_output * squashed * o * (ONE - o)
                dc[b, j] += d_output * o * (ONE - squashed * squashed)
                dh[b, j] = 0
            for j in range(hidden):
                d_cell, i, g = dc[b, j], gate[n, 0, j], gate[n, 2, j]
                d_gate[n, 0, j] = d_cell * g * i * (ONE - i)
                d_gate[n, 2, j] = d_cell * i * (ONE - g * g)
            for j in range(hidden):
                d_cell, f = dc[b, j], gate[n, 1, j]
                d_gate[n, 1, j] = d_cell * cells[n, 0, j] * f * (ONE - f)
                dc[b, j] = d_cell * f
        add_step_product(dh, d_gates[first : first + size], recurrent, time)

    dx = np.zeros((n_steps if needs_dx else 0, n_inputs), np.float32)
    if needs_dx:
        add_product(dx, d_gates, to_panels(w_ih))
    d_weights = outer_sum(reads, d_gates)
    dw_ih, dw_hh = transposed(d_weights[:n_inputs]), transposed(d_weights[n_inputs + 1 :])
    d_bias = d_weights[n_inputs]
    return scatter(dx, rows), scatter(dh, order), scatter(dc, order), dw_ih, dw_hh, d_bias.copy(), d_bias.copy()
