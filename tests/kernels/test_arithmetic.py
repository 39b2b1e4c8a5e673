"""The kernels' building blocks against NumPy."""

import numba
import numpy as np
import pytest

from sb3_recurrent.kernels import NOT_KEPT, activations
from sb3_recurrent.kernels.arrays import gather, layout, scatter
from sb3_recurrent.kernels.dense import affine, affine_gradients
from sb3_recurrent.kernels.products import add_outer_sum, add_product, gram, transposed
from sb3_recurrent.kernels.vectors import lanes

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
@pytest.mark.parametrize("order", "CF")
def test_add_product_adds_to_the_first_rows_alone(n_rows, depth, n_columns, order):
    left, right = (np.asarray(random(*shape), order=order) for shape in ((n_rows, depth), (depth, n_columns)))
    out = random(n_rows + 2, n_columns)
    expected = out.astype(float)
    expected[:n_rows] += left.astype(float) @ right
    add_product(out, left, right)
    assert_close(out, expected)


@sizes
def test_outer_sum(n_rows, depth, n_columns):
    left, right = random(depth, n_rows), random(depth, n_columns)
    out = np.ones((n_rows, n_columns), np.float32)
    add_outer_sum(out, left, right)
    assert_close(out, 1 + left.T.astype(float) @ right)


@pytest.mark.parametrize("n_rows", [1, 7, 32, 33, 100])
@pytest.mark.parametrize("order", "CF")
def test_gram_is_the_product_with_the_transpose(n_rows, order):
    matrix = np.asarray(random(n_rows, 19), order=order)
    assert_close(gram(matrix), matrix.astype(float) @ matrix.T)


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
        for j in lanes(len(x)):
            x[j] = function(x[j])
        return x

    x = np.r_[np.linspace(-40, 40, 400_001), 0, 1e-30, 1e38, -1e38, np.inf, -np.inf, np.nan].astype(np.float32)
    np.testing.assert_allclose(apply(x.copy()), exact(x.astype(float)), rtol=0, atol=2e-7, equal_nan=True)


def test_a_loop_over_lanes_stays_within_its_width():
    @numba.njit
    def shifted_and_doubled(x, width):
        out = np.full(x.shape, -1, np.float32)
        for j in lanes(width):
            out[0, 1 + j] = 2 * x[1, j]
        return out

    x = random(2, 40)
    for width in 0, 1, 15, 16, 17, 39:
        expected = np.full(x.shape, -1, np.float32)
        expected[0, 1 : 1 + width] = 2 * x[1, :width]
        np.testing.assert_array_equal(shifted_and_doubled(x, width), expected)


def test_the_layout_of_sequences():
    order, rows, sizes, times = layout(np.int64([3, 1, 2, 1]))
    assert (order.tolist(), rows.tolist(), sizes.tolist()) == ([0, 2, 1, 3], [0, 4, 3, 6, 1, 5, 2], [4, 2, 1])
    assert times.tolist() == [0, 1, 2, 0, 0, 1, 0]
