"""One LSTM layer with layer normalisation.

i, f, g, o = LayerNorm(W_ih x + b + W_hh h)
c' = sigmoid(f) c + sigmoid(i) tanh(g)
h' = sigmoid(o) tanh(LayerNorm(c'))
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import sigmoid, tanh
from sb3_recurrent.kernels.arrays import check_fit, gather, scatter
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, PACKING, VECTOR, compiled
from sb3_recurrent.kernels.dense import affine, affine_gradients
from sb3_recurrent.kernels.normalization import layer_norm_backward, standardize
from sb3_recurrent.kernels.products import add_linear, add_step_product, panels_of, to_panels
from sb3_recurrent.kernels.vectors import lanes

_INPUTS = (MATRIX, MATRIX, MATRIX, MATRIX, VECTOR, MATRIX, VECTOR, VECTOR, VECTOR, VECTOR)


@compiled(*PACKING, *_INPUTS, BLOCKS, BLOCKS)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray,
    x: ndarray, h0: ndarray, c0: ndarray, w_ih: ndarray, bias: ndarray, w_hh: ndarray,
    gate_gain: ndarray, gate_bias: ndarray, cell_gain: ndarray, cell_bias: ndarray, kept_ih: ndarray, kept_hh: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, hidden = len(x), h0.shape[1]
    check_fit(n_steps == len(rows) and h0.shape == c0.shape == (len(order), hidden))
    check_fit(w_ih.shape == (4 * hidden, x.shape[1]) and w_hh.shape == (4 * hidden, hidden))
    check_fit(len(bias) == len(gate_gain) == len(gate_bias) == 4 * hidden and len(cell_gain) == len(cell_bias) == hidden)
    packed_x = gather(x, rows)
    standard_gates, standard_c = affine(packed_x, w_ih, bias, kept_ih), np.empty((n_steps, hidden), np.float32)
    scales = np.empty((n_steps, 2), np.float32)  # Of the gates and of c'.
    gates = np.empty((n_steps, 4 * hidden), np.float32)
    gate = gates.reshape(n_steps, 4, hidden)
    cells = np.empty((n_steps, 2, hidden), np.float32)  # c and tanh(LayerNorm(c'))
    y, previous_h = np.empty((n_steps, hidden), np.float32), np.empty((n_steps, hidden), np.float32)
    h, c, recurrent = gather(h0, order), gather(c0, order), panels_of(w_hh, kept_hh, n_steps)
    n = 0
    for time, size in enumerate(sizes):
        add_linear(standard_gates[n:], h[:size], w_hh, recurrent, time)
        for b in range(size):
            row = rows[n]
            scales[n, 0] = standardize(standard_gates, n)
            for j in lanes(4 * hidden):
                gates[n, j] = standard_gates[n, j] * gate_gain[j] + gate_bias[j]
            for j in lanes(hidden):
                gate[n, 0, j] = i = sigmoid(gate[n, 0, j])
                gate[n, 1, j] = f = sigmoid(gate[n, 1, j])
                gate[n, 2, j] = g = tanh(gate[n, 2, j])
                gate[n, 3, j] = sigmoid(gate[n, 3, j])
                previous_h[n, j], cells[n, 0, j] = h[b, j], c[b, j]
                standard_c[n, j] = c[b, j] = f * c[b, j] + i * g
            scales[n, 1] = standardize(standard_c, n)
            for j in lanes(hidden):
                cells[n, 1, j] = squashed = tanh(standard_c[n, j] * cell_gain[j] + cell_bias[j])
                y[row, j] = h[b, j] = gate[n, 3, j] * squashed
            n += 1
    return y, scatter(h, order), scatter(c, order), packed_x, previous_h, standard_gates, standard_c, scales, gate, cells


@compiled(*PACKING, numba.boolean, *_INPUTS, MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, BLOCKS, BLOCKS, MATRIX, MATRIX, MATRIX)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, needs_dx: bool,
    x: ndarray, h0: ndarray, c0: ndarray, w_ih: ndarray, bias: ndarray, w_hh: ndarray,
    gate_gain: ndarray, gate_bias: ndarray, cell_gain: ndarray, cell_bias: ndarray,
    packed_x: ndarray, previous_h: ndarray, standard_gates: ndarray, standard_c: ndarray, scales: ndarray,
    gate: ndarray, cells: ndarray,
    dy: ndarray, dh_final: ndarray, dc_final: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_steps, hidden = dy.shape
    d_gates, d_shown = np.empty((n_steps, 4 * hidden), np.float32), np.empty((n_steps, hidden), np.float32)
    d_gate = d_gates.reshape(gate.shape)
    d_gate_gain, d_gate_bias = np.zeros(4 * hidden, np.float32), np.zeros(4 * hidden, np.float32)
    d_cell_gain, d_cell_bias = np.zeros(hidden, np.float32), np.zeros(hidden, np.float32)
    dh, dc, recurrent = gather(dh_final, order), gather(dc_final, order), to_panels(w_hh)
    first = n_steps
    for time, size in enumerate(sizes[::-1]):
        first -= size
        for b in range(size):
            n = first + b
            row = rows[n]
            for j in lanes(hidden):
                d_output, o, squashed = dh[b, j] + dy[row, j], gate[n, 3, j], cells[n, 1, j]
                d_gate[n, 3, j] = d_output * squashed * o * (1 - o)
                d_shown[n, j] = d_output * o * (1 - squashed * squashed)
                dh[b, j] = 0
            layer_norm_backward(d_shown, standard_c, n, scales[n, 1], cell_gain, d_cell_gain, d_cell_bias)
            for j in lanes(hidden):
                d_cell, i, f, g = dc[b, j] + d_shown[n, j], gate[n, 0, j], gate[n, 1, j], gate[n, 2, j]
                d_gate[n, 0, j] = d_cell * g * i * (1 - i)
                d_gate[n, 1, j] = d_cell * cells[n, 0, j] * f * (1 - f)
                d_gate[n, 2, j] = d_cell * i * (1 - g * g)
                dc[b, j] = d_cell * f
            layer_norm_backward(d_gates, standard_gates, n, scales[n, 0], gate_gain, d_gate_gain, d_gate_bias)
        add_step_product(dh, d_gates[first : first + size], recurrent, time)

    dx, dw_ih, d_bias = affine_gradients(packed_x, w_ih, d_gates, needs_dx)
    _, dw_hh, _ = affine_gradients(previous_h, w_hh, d_gates, False)
    d_norms = d_gate_gain, d_gate_bias, d_cell_gain, d_cell_bias
    return scatter(dx, rows), scatter(dh, order), scatter(dc, order), dw_ih, d_bias, dw_hh, *d_norms
