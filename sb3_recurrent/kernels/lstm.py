"""One LSTM layer, with torch's weights and gate order.

i, f, g, o = W_ih x + b_ih + W_hh h + b_hh
c' = sigmoid(f) c + sigmoid(i) tanh(g)
h' = sigmoid(o) tanh(c')
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import ONE, SIGMOID, TANH, squash
from sb3_recurrent.kernels.arrays import check_fit, gather, scatter
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, PACKING, VECTOR, compiled
from sb3_recurrent.kernels.products import (
    add_linear,
    add_outer_sum,
    add_product,
    add_step_product,
    panels_of,
    to_panels,
    transposed,
)

# Work that does not depend on the recurrence is done for about this many steps at once, while they are in the cache.
_CHUNK = 128
_INPUTS = (MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, VECTOR, VECTOR)


@compiled(*PACKING, *_INPUTS, BLOCKS, BLOCKS)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray,
    x: ndarray, h0: ndarray, c0: ndarray, w_ih: ndarray, w_hh: ndarray, b_ih: ndarray, b_hh: ndarray,
    kept_ih: ndarray, kept_hh: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, n_inputs, hidden = len(x), x.shape[1], h0.shape[1]
    check_fit(n_steps == len(rows) and h0.shape == c0.shape == (len(order), hidden) and len(b_ih) == len(b_hh) == 4 * hidden)
    check_fit(w_ih.shape == (4 * hidden, n_inputs) and w_hh.shape == (4 * hidden, hidden))
    # What the gates read at each step is [x, 1, h], so that one product gives the gradient of every weight.
    reads = np.empty((n_steps, n_inputs + 1 + hidden), np.float32)
    gates = np.empty((n_steps, 4 * hidden), np.float32)
    y = np.empty((n_steps, hidden), np.float32)
    cells = np.empty((n_steps, 2, hidden), np.float32)  # c and tanh(c')
    gate, cell_rows = gates.reshape(n_steps, 4, hidden), cells.reshape(n_steps, 2 * hidden)
    h, c = gather(h0, order), gather(c0, order)
    incoming, recurrent = panels_of(w_ih, kept_ih, n_steps), panels_of(w_hh, kept_hh, n_steps)
    n = n_projected = 0
    for time, size in enumerate(sizes):
        if n + size > n_projected:
            first, n_projected = n_projected, min(n + size + _CHUNK // 2, n_steps)
            for ahead in range(first, n_projected):
                read, summed, row = reads[ahead], gates[ahead], rows[ahead]
                for j in range(n_inputs):
                    read[j] = x[row, j]
                read[n_inputs] = 1
                for j in range(4 * hidden):
                    summed[j] = b_ih[j] + b_hh[j]
            add_linear(gates[first:], reads[first:n_projected, :n_inputs], w_ih, incoming, 0)
        add_linear(gates[n:], h[:size], w_hh, recurrent, time)
        for b in range(size):
            row, h_read = rows[n], reads[n, n_inputs + 1 :]
            for j in range(hidden):
                h_read[j] = h[b, j]
                cells[n, 0, j] = c[b, j]
            squash(gates, n, 0, 2 * hidden, SIGMOID)
            squash(gates, n, 2 * hidden, 3 * hidden, TANH)
            squash(gates, n, 3 * hidden, 4 * hidden, SIGMOID)
            for j in range(hidden):
                cells[n, 1, j] = c[b, j] = gate[n, 1, j] * c[b, j] + gate[n, 0, j] * gate[n, 2, j]
            squash(cell_rows, n, hidden, 2 * hidden, TANH)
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
    # A chunk of the gates' gradients, filled from its end: row `free` belongs to the packed step `first`.
    capacity = max(sizes[0], _CHUNK)
    d_gates = np.empty((capacity, 4 * hidden), np.float32)
    d_gate = d_gates.reshape(capacity, 4, hidden)
    d_weights = np.zeros((reads.shape[1], 4 * hidden), np.float32)
    dx = np.zeros((n_steps if needs_dx else 0, n_inputs), np.float32)
    dh, dc = gather(dh_final, order), gather(dc_final, order)
    recurrent, incoming = to_panels(w_hh), to_panels(w_ih[: len(w_ih) * needs_dx])
    first, free = n_steps, capacity
    for time in range(len(sizes) - 1, -1, -1):
        size = sizes[time]
        first, free = first - size, free - size
        for b in range(size):
            n, row, m = first + b, rows[first + b], free + b
            for j in range(hidden):
                d_output, o, squashed = dh[b, j] + dy[row, j], gate[n, 3, j], cells[n, 1, j]
                d_gate[m, 3, j] = d_output * squashed * o * (ONE - o)
                dc[b, j] += d_output * o * (ONE - squashed * squashed)
                dh[b, j] = 0
            for j in range(hidden):
                d_cell, i, g = dc[b, j], gate[n, 0, j], gate[n, 2, j]
                d_gate[m, 0, j] = d_cell * g * i * (ONE - i)
                d_gate[m, 2, j] = d_cell * i * (ONE - g * g)
            for j in range(hidden):
                d_cell, f = dc[b, j], gate[n, 1, j]
                d_gate[m, 1, j] = d_cell * cells[n, 0, j] * f * (ONE - f)
                dc[b, j] = d_cell * f
        add_step_product(dh, d_gates[free : free + size], recurrent, time)
        if time == 0 or sizes[time - 1] > free:
            add_outer_sum(d_weights, reads[first : first + capacity - free], d_gates[free:])
            if needs_dx:
                add_product(dx[first:], d_gates[free:], incoming)
            free = capacity

    dw_ih, dw_hh = transposed(d_weights[:n_inputs]), transposed(d_weights[n_inputs + 1 :])
    d_bias = d_weights[n_inputs]
    return scatter(dx, rows), scatter(dh, order), scatter(dc, order), dw_ih, dw_hh, d_bias.copy(), d_bias.copy()
