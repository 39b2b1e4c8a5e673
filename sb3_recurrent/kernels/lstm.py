"""One LSTM layer, with torch's weights and gate order.

i, f, g, o = W_ih x + b_ih + W_hh h + b_hh
c' = sigmoid(f) c + sigmoid(i) tanh(g)
h' = sigmoid(o) tanh(c')
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import sigmoid, tanh
from sb3_recurrent.kernels.arrays import check_fit, gather, scatter
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, PACKING, VECTOR, compiled
from sb3_recurrent.kernels.products import add_linear, add_outer_sum, add_product, add_step_product, panels_of, to_panels
from sb3_recurrent.kernels.vectors import LANES, lanes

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
    # What the backward pass needs is one block. The C library keeps the pages of that for the next call, but not of several.
    packed_x, saved = gather(x, rows), np.empty((7, n_steps, hidden), np.float32)
    gates, gate = saved[:4].reshape(n_steps, 4 * hidden), saved[:4].reshape(n_steps, 4, hidden)
    previous_h, previous_c, tanh_c, y = saved[4], saved[5], saved[6], np.empty((n_steps, hidden), np.float32)
    h, c = gather(h0, order), gather(c0, order)
    incoming, recurrent = panels_of(w_ih, kept_ih, n_steps), panels_of(w_hh, kept_hh, n_steps)
    n = n_projected = 0
    for time, size in enumerate(sizes):
        if n + size > n_projected:
            first, n_projected = n_projected, min(n + size + _CHUNK // 2, n_steps)
            for ahead in range(first, n_projected):
                for j in lanes(4 * hidden):
                    gates[ahead, j] = b_ih[j] + b_hh[j]
            add_linear(gates[first:], packed_x[first:n_projected], w_ih, incoming, 0)
        add_linear(gates[n:], h[:size], w_hh, recurrent, time)
        for b in range(size):
            row = rows[n]
            for j in lanes(hidden):
                gate[n, 0, j] = i = sigmoid(gate[n, 0, j])
                gate[n, 1, j] = f = sigmoid(gate[n, 1, j])
                gate[n, 2, j] = g = tanh(gate[n, 2, j])
                gate[n, 3, j] = sigmoid(gate[n, 3, j])
                previous_h[n, j], previous_c[n, j] = h[b, j], c[b, j]
                c[b, j] = f * c[b, j] + i * g
            for j in lanes(hidden):
                tanh_c[n, j] = squashed = tanh(c[b, j])
                y[row, j] = h[b, j] = gate[n, 3, j] * squashed
            n += 1
    return y, scatter(h, order), scatter(c, order), packed_x, saved


@compiled(*PACKING, numba.boolean, *_INPUTS, MATRIX, BLOCKS, MATRIX, MATRIX, MATRIX)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, needs_dx: bool,
    x: ndarray, h0: ndarray, c0: ndarray, w_ih: ndarray, w_hh: ndarray, b_ih: ndarray, b_hh: ndarray,
    packed_x: ndarray, saved: ndarray, dy: ndarray, dh_final: ndarray, dc_final: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, n_inputs, hidden = len(x), x.shape[1], h0.shape[1]
    gate, previous_h, previous_c, tanh_c = saved[:4].reshape(n_steps, 4, hidden), saved[4], saved[5], saved[6]
    # A chunk of the gates' gradients, filled from its end: row `free` belongs to the packed step `first`.
    capacity = max(sizes[0], _CHUNK)
    # Rows that lie a power of two apart would push each other out of the cache.
    d_gates = np.empty((capacity, 4 * hidden + LANES), np.float32)[:, : 4 * hidden]
    dw_ih, dw_hh = np.zeros(w_ih.shape, np.float32), np.zeros(w_hh.shape, np.float32)
    dx, d_bias = np.zeros((n_steps if needs_dx else 0, n_inputs), np.float32), np.zeros(4 * hidden, np.float32)
    dh, dc, recurrent = gather(dh_final, order), gather(dc_final, order), to_panels(w_hh)
    first, free = n_steps, capacity
    for time in range(len(sizes) - 1, -1, -1):
        size = sizes[time]
        first, free = first - size, free - size
        for b in range(size):
            n, row, m = first + b, rows[first + b], free + b
            for j in lanes(hidden):
                i, f, g, o = gate[n, 0, j], gate[n, 1, j], gate[n, 2, j], gate[n, 3, j]
                d_output, squashed = dh[b, j] + dy[row, j], tanh_c[n, j]
                d_cell = dc[b, j] + d_output * o * (1 - squashed * squashed)
                d_gates[m, j] = d_cell * g * i * (1 - i)
                d_gates[m, hidden + j] = d_cell * previous_c[n, j] * f * (1 - f)
                d_gates[m, 2 * hidden + j] = d_cell * i * (1 - g * g)
                d_gates[m, 3 * hidden + j] = d_output * squashed * o * (1 - o)
                dh[b, j], dc[b, j] = 0, d_cell * f
            for j in lanes(4 * hidden):
                d_bias[j] += d_gates[m, j]
        add_step_product(dh, d_gates[free : free + size], recurrent, time)
        if time == 0 or sizes[time - 1] > free:
            add_outer_sum(dw_ih, d_gates[free:], packed_x[first : first + capacity - free])
            add_outer_sum(dw_hh, d_gates[free:], previous_h[first : first + capacity - free])
            if needs_dx:
                add_product(dx[first:], d_gates[free:], w_ih)
            free = capacity
    return scatter(dx, rows), scatter(dh, order), scatter(dc, order), dw_ih, dw_hh, d_bias, d_bias.copy()
