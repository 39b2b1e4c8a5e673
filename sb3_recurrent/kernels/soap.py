"""`Soap`'s step for one matrix, in place. A side that is not rotated has a basis and a covariance without rows."""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import MATRIX, STRIDED, compiled
from sb3_recurrent.kernels.products import add_product


@compiled(STRIDED, STRIDED)
def _product(left: ndarray, right: ndarray) -> ndarray:
    out = np.zeros((len(left), right.shape[1]), np.float32)
    add_product(out, left, right)
    return out


@compiled(MATRIX, STRIDED, numba.float32, numba.float32)
def _update_covariance(covariance: ndarray, side: ndarray, decay: float, rate: float) -> None:
    square = _product(side, side.T)
    for i in range(len(square)):
        for j in range(len(square)):
            covariance[i, j] = decay * covariance[i, j] + rate * square[i, j]


@compiled(*[MATRIX] * 8, *[numba.float64] * 6)
def step(
    gradient: ndarray, values: ndarray, mean: ndarray, mean_square: ndarray,
    rows_basis: ndarray, rows_covariance: ndarray, columns_basis: ndarray, columns_covariance: ndarray,
    gradient_scale: float, beta1: float, beta2: float, epsilon: float, kept_share: float, step_size: float,
) -> None:  # fmt: skip
    n_rows, n_columns = values.shape
    n_left, n_right = n_rows if len(rows_basis) else 0, n_columns if len(columns_basis) else 0
    check_fit(gradient.shape == values.shape == mean.shape == mean_square.shape)
    check_fit(rows_basis.shape == rows_covariance.shape == (n_left, n_left))
    check_fit(columns_basis.shape == columns_covariance.shape == (n_right, n_right))
    scale, eps, kept, size = np.float32(gradient_scale), np.float32(epsilon), np.float32(kept_share), np.float32(step_size)
    mean_rate, square_rate, square_decay = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(beta2)
    for i in range(n_rows):
        for j in range(n_columns):
            gradient[i, j] *= scale

    rotated = gradient
    if n_left:
        _update_covariance(rows_covariance, gradient, square_decay, square_rate)
        rotated = _product(rows_basis.T, rotated)
    if n_right:
        _update_covariance(columns_covariance, gradient.T, square_decay, square_rate)
        rotated = _product(rotated, columns_basis)
    direction = np.empty((n_rows, n_columns), np.float32)
    for i in range(n_rows):
        for j in range(n_columns):
            g = rotated[i, j]
            mean[i, j] = m = mean[i, j] + mean_rate * (g - mean[i, j])
            mean_square[i, j] = v = square_decay * mean_square[i, j] + square_rate * g * g
            direction[i, j] = m / (np.sqrt(v) + eps)
    if n_left:
        direction = _product(rows_basis, direction)
    if n_right:
        direction = _product(direction, columns_basis.T)
    for i in range(n_rows):
        for j in range(n_columns):
            values[i, j] = kept * values[i, j] - size * direction[i, j]
