"""`x @ weight.T + bias` for all steps at once, alone or with an activation, and its gradients."""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.activations import tanh
from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, VECTOR, compiled
from sb3_recurrent.kernels.products import add_linear, add_outer_sum, add_product, panels_of
from sb3_recurrent.kernels.vectors import lanes, where

LINEAR, RELU, TANH = range(3)


@compiled(VECTOR, numba.intp)
def repeated(row: ndarray, n_rows: int) -> ndarray:
    out = np.empty((n_rows, len(row)), np.float32)
    for n in range(n_rows):
        for j in lanes(len(row)):
            out[n, j] = row[j]
    return out


@compiled(MATRIX, MATRIX, VECTOR, BLOCKS)
def affine(x: ndarray, weight: ndarray, bias: ndarray, kept: ndarray) -> ndarray:
    out = repeated(bias, len(x))
    add_linear(out, x, weight, panels_of(weight, kept, len(x)), 0)
    return out


@compiled(MATRIX, MATRIX, MATRIX, numba.boolean)
def affine_gradients(x: ndarray, weight: ndarray, d_out: ndarray, needs_dx: bool) -> tuple[ndarray, ndarray, ndarray]:
    """Return the gradients of `x` (with no rows unless it is needed), the weight and the bias."""
    dx = np.zeros((len(x) if needs_dx else 0, x.shape[1]), np.float32)
    if needs_dx:
        add_product(dx, d_out, weight)
    d_weight, d_bias = np.zeros(weight.shape, np.float32), np.zeros(len(weight), np.float32)
    add_outer_sum(d_weight, d_out, x)
    for n in range(len(x)):
        for j in lanes(len(weight)):
            d_bias[j] += d_out[n, j]
    return dx, d_weight, d_bias


@compiled(MATRIX, MATRIX, VECTOR, BLOCKS, numba.int64)
def forward(x: ndarray, weight: ndarray, bias: ndarray, kept: ndarray, activation: int) -> ndarray:
    if x.shape[1] != weight.shape[1]:
        raise ValueError(
            "A layer got an input of the wrong width. An extractor must return `features_dim` columns, and a memory "
            "`output_size`."
        )
    check_fit(len(bias) == len(weight))
    y = affine(x, weight, bias, kept)
    if activation != LINEAR:
        flat = y.reshape(-1)
        for j in lanes(len(flat)):
            flat[j] = tanh(flat[j]) if activation == TANH else where(flat[j] < 0, 0, flat[j])
    return y


@compiled(MATRIX, MATRIX, MATRIX, MATRIX, numba.int64, numba.boolean, numba.boolean)
def backward(
    x: ndarray, weight: ndarray, y: ndarray, dy: ndarray, activation: int, needs_dx: bool, is_frozen: bool
) -> tuple[ndarray, ...]:
    """Return the gradients of `x` (with no rows unless it is needed), the weight and the bias (none, if they are frozen)."""
    check_fit(x.shape[1] == weight.shape[1] and y.shape == dy.shape == (len(x), len(weight)))
    d_sum = dy
    if activation != LINEAR:
        d_sum = np.empty(y.shape, np.float32)
        for row in range(len(y)):
            for j in lanes(y.shape[1]):
                out = y[row, j]
                d_sum[row, j] = dy[row, j] * (1 - out * out) if activation == TANH else where(out <= 0, 0, dy[row, j])
    if not is_frozen:
        return affine_gradients(x, weight, d_sum, needs_dx)
    dx = np.zeros(x.shape, np.float32)
    add_product(dx, d_sum, weight)
    return dx, np.empty((0, 0), np.float32), np.empty(0, np.float32)
