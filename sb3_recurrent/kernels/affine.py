"""`x @ weight.T + bias` for all steps at once, and its gradients."""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, VECTOR, compiled
from sb3_recurrent.kernels.products import add_linear, add_product, outer_sum, panels_of, to_panels, transposed


@compiled(VECTOR, numba.intp)
def repeated(row: ndarray, n_rows: int) -> ndarray:
    out = np.empty((n_rows, len(row)), np.float32)
    for n in range(n_rows):
        for j in range(len(row)):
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
        add_product(dx, d_out, to_panels(weight))
    d_bias = np.zeros(len(weight), np.float32)
    for n in range(len(x)):
        for j in range(len(weight)):
            d_bias[j] += d_out[n, j]
    return dx, transposed(outer_sum(x, d_out)), d_bias
