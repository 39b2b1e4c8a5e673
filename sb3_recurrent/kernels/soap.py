"""`Soap`'s step over many tensors in one call, on the memory of torch's own tensors.

Each row of a `table` describes one matrix: its size; the addresses of its gradient, values and two moments; those of the basis
and the covariance of its rows, and then of its columns, which are 0 for a side that is not rotated; and its number of rows.
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.adam import TABLE, floats_at
from sb3_recurrent.kernels.compiler import MATRIX, STRIDED, compiled
from sb3_recurrent.kernels.products import add_product, gram
from sb3_recurrent.kernels.vectors import lanes


@compiled(STRIDED, STRIDED)
def _product(left: ndarray, right: ndarray) -> ndarray:
    out = np.zeros((len(left), right.shape[1]), np.float32)
    add_product(out, left, right)
    return out


@compiled(MATRIX, STRIDED, numba.float32, numba.float32)
def _update_covariance(covariance: ndarray, side: ndarray, decay: float, rate: float) -> None:
    square = gram(side)
    for i in range(len(square)):
        for j in lanes(len(square)):
            covariance[i, j] = decay * covariance[i, j] + rate * square[i, j]


@compiled(numba.int64, numba.int64, numba.int64)
def _matrix_at(address: int, n_rows: int, n_columns: int) -> ndarray:
    return numba.carray(floats_at(address), (n_rows if address else 0, n_columns))


@compiled(TABLE, *[numba.float64] * 6)
def step(
    table: ndarray, gradient_scale: float, beta1: float, beta2: float, epsilon: float, kept_share: float, step_size: float
) -> None:
    """Scale the gradients, then take the step, without refreshing any basis."""
    scale, eps, kept, size = np.float32(gradient_scale), np.float32(epsilon), np.float32(kept_share), np.float32(step_size)
    mean_rate, square_rate, square_decay = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(beta2)
    for row in table:
        n_rows, n_columns = row[9], row[0] // row[9]
        gradient, values = _matrix_at(row[1], n_rows, n_columns), _matrix_at(row[2], n_rows, n_columns)
        mean, mean_square = _matrix_at(row[3], n_rows, n_columns), _matrix_at(row[4], n_rows, n_columns)
        rows_basis, columns_basis = _matrix_at(row[5], n_rows, n_rows), _matrix_at(row[7], n_columns, n_columns)
        for i in range(n_rows):
            for j in range(n_columns):
                gradient[i, j] *= scale

        rotated = gradient
        if len(rows_basis):
            _update_covariance(_matrix_at(row[6], n_rows, n_rows), gradient, square_decay, square_rate)
            rotated = _product(rows_basis.T, rotated)
        if len(columns_basis):
            _update_covariance(_matrix_at(row[8], n_columns, n_columns), gradient.T, square_decay, square_rate)
            rotated = _product(rotated, columns_basis)
        direction = np.empty((n_rows, n_columns), np.float32)
        for i in range(n_rows):
            for j in range(n_columns):
                g = rotated[i, j]
                mean[i, j] = m = mean[i, j] + mean_rate * (g - mean[i, j])
                mean_square[i, j] = v = square_decay * mean_square[i, j] + square_rate * g * g
                direction[i, j] = m / (np.sqrt(v) + eps)
        if len(rows_basis):
            direction = _product(rows_basis, direction)
        if len(columns_basis):
            direction = _product(direction, columns_basis.T)
        for i in range(n_rows):
            for j in range(n_columns):
                values[i, j] = kept * values[i, j] - size * direction[i, j]
