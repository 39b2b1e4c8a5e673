"""A linear layer with its activation."""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels import squash
from sb3_recurrent.kernels.activations import ONE
from sb3_recurrent.kernels.affine import affine
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, VECTOR, compiled
from sb3_recurrent.kernels.products import add_outer_sum, add_product, to_panels
from sb3_recurrent.kernels.shapes import check_fit

LINEAR, RELU, TANH = range(3)
_ZERO = np.float32(0)


@compiled(MATRIX, MATRIX, VECTOR, BLOCKS, numba.int64)
def forward(x: ndarray, weight: ndarray, bias: ndarray, kept: ndarray, activation: int) -> ndarray:
    if x.shape[1] != weight.shape[1]:
        raise ValueError(
            "A layer got an input of the wrong width. An extractor must return `features_dim` columns, and a memory "
            "`output_size`."
        )
    check_fit(len(bias) == len(weight))
    y = affine(x, weight, bias, kept)
    for row in range(len(y)):
        if activation == TANH:
            squash.squash(y, row, 0, y.shape[1], squash.TANH)
        elif activation == RELU:
            for j in range(y.shape[1]):
                y[row, j] = _ZERO if y[row, j] < 0 else y[row, j]
    return y


@compiled(MATRIX, MATRIX, MATRIX, MATRIX, numba.int64, numba.boolean)
def backward(x: ndarray, weight: ndarray, y: ndarray, dy: ndarray, activation: int, needs_dx: bool) -> tuple[ndarray, ...]:
    """Return the gradients of `x` (with no rows unless it is needed), the weight and the bias."""
    check_fit(x.shape[1] == weight.shape[1] and y.shape == dy.shape == (len(x), len(weight)))
    d_sum, d_bias = np.empty(y.shape, np.float32), np.zeros(y.shape[1], np.float32)
    # Without a branch on `activation`, the loop is compiled once and not three times.
    curve, floor = np.float32(activation == TANH), _ZERO if activation == RELU else np.float32(np.nan)
    for row in range(len(y)):
        for j in range(y.shape[1]):
            out = y[row, j]
            d_sum[row, j] = d = _ZERO if out <= floor else dy[row, j] * (ONE - curve * out * out)
            d_bias[j] += d
    dx = np.zeros((len(x) if needs_dx else 0, x.shape[1]), np.float32)
    if needs_dx:
        add_product(dx, d_sum, to_panels(weight))
    d_weight = np.zeros(weight.shape, np.float32)
    add_outer_sum(d_weight, d_sum, x)
    return dx, d_weight, d_bias
