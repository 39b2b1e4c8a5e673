"""The kernels' building blocks against NumPy."""

import numba
import numpy as np
import pytest

from sb3_recurrent.kernels import NOT_KEPT, activations
from sb3_recurrent.kernels.arrays import gather, scatter
from sb3_recurrent.kernels.dense import affine, affine_gradients
from sb3_recurrent.kernels.products import add_product, outer_sum, to_panels, transposed

# Below, at and above the sizes of a tile, a panel and a block.
sizes = pytest.mark.parametrize(
    ("n_rows", "depth", "n_columns"),
    [(1, 1, 1), (2, 5, 31), (3, 128, 32), (4, 129, 33), (5, 7, 64), (97, 300, 100), (260, 3, 7)],
)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@sizes
@pytest.mark.parametrize("layout", "CF")
def test_add_product_adds_to_the_first_rows_alone(n_rows, depth, n_columns, layout):
    left, right = (np.asarray(random(*shape), order=layout) for shape in ((n_rows, depth), (depth, n_columns)))
    out = random(n_rows + 2, n_columns)
    expected = out.astype(float)
    expected[:n_rows] += left.astype(float) @ right
    add_product(out, left, to_panels(right))
    assert_close(out, expected)


@sizes
def test_outer_sum(n_rows, depth, n_columns):
    left, right = random(depth, n_rows), random(depth, n_columns)
    assert_close(outer_sum(left, right), left.T.astype(float) @ right)


@sizes
def test_affine_and_its_gradients(n_rows, depth, n_columns):
    x, weight, bias, d_out = random(n_rows, depth), random(n_columns, depth), random(n_columns), random(n_rows, n_columns)
    assert_close(affine(x, weight, bias, NOT_KEPT), x.astype(float) @ weight.T + bias)
    exact = d_out.astype(float)
    for actual, expected in zip(
        affine_gradients(x, weight, d_out, True), (exact @ weight, exact.T @ x, exact.sum(0)), strict=True
    ):
        assert_close(actual, expected)


@sizes
def test_moving_rows(n_rows, depth, n_columns):
    matrix, rows = random(n_rows, n_columns), np.random.default_rng(0).permutation(n_rows)
    np.testing.assert_array_equal(transposed(matrix), matrix.T)
    np.testing.assert_array_equal(gather(matrix, rows), matrix[rows])
    np.testing.assert_array_equal(scatter(matrix[rows], rows), matrix)


@pytest.mark.parametrize(("name", "exact"), [("sigmoid", lambda x: (1 + np.tanh(x / 2)) / 2), ("tanh", np.tanh)])
def test_activations(name, exact):
    function = getattr(activations, name)

    @numba.njit
    def apply(x):
        for j in range(len(x)):
            x[j] = function(x[j])
        return x

    x = np.r_[np.linspace(-40, 40, 400_001), 0, 1e-30, 1e38, -1e38, np.inf, -np.inf, np.nan].astype(np.float32)
    np.testing.assert_allclose(apply(x.copy()), exact(x.astype(float)), rtol=0, atol=2e-7, equal_nan=True)
