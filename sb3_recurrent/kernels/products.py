"""Matrix products for the kernels.

BLAS is slow for the few rows of one time step, and brings threads of its own that compete with torch's. Here the right
operand is laid out once, in panels of `PANEL` columns, and each product keeps a small tile of the result in registers.
"""

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, STRIDED, compiled
from sb3_recurrent.kernels.tiles import PANEL, REGISTER_WIDTH, SQUARE, add_tile, copy_square
from sb3_recurrent.kernels.vectors import lanes, splat, sum_of_lanes

_HAS_WIDE_REGISTERS = REGISTER_WIDTH == 16
# A block of the left operand stays in the second-level cache, and this depth of one panel in the first.
_BLOCK_ROWS, _BLOCK_DEPTH = 96, 128
_ROWS_WORTH_PANELS, _COLUMNS_WORTH_PANELS = 4, 5
_PANELS = numba.float32[:, :, :]


@compiled(STRIDED, STRIDED)
def _copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Copy `source` to the corner of `target`, whose rows are contiguous."""
    n_rows, n_columns = source.shape
    by_rows, by_columns = source.strides[1] == 4, source.strides[0] == 4
    square_rows = n_rows - n_rows % SQUARE if by_rows or by_columns else 0
    square_columns = n_columns - n_columns % SQUARE
    for i in range(0, square_rows, SQUARE):
        for j in range(0, square_columns, SQUARE):
            if by_rows:
                copy_square(False, target, (i, j), source, (i, j))
            else:
                copy_square(True, target, (i, j), source, (i, j))
    for i in range(n_rows):
        for j in range(square_columns if i < square_rows else 0, n_columns):
            target[i, j] = source[i, j]


@compiled(STRIDED)
def to_panels(right: np.ndarray) -> np.ndarray:
    """Return `[K, N]` as `[ceil(N / PANEL), K, PANEL]`, filled up with zeros."""
    depth, n_panels = right.shape[0], -(-right.shape[1] // PANEL)
    # A vector that straddles two cache lines takes twice as long to load.
    storage = np.empty(n_panels * depth * PANEL + 16, np.float32)
    start = np.int64(storage.ctypes.data) // -4 % 16
    panels = storage[start : start + n_panels * depth * PANEL].reshape(n_panels, depth, PANEL)
    if right.shape[1] % PANEL:
        panels[-1].fill(0)
    for panel in range(n_panels):
        _copy_into(panels[panel], right[:, panel * PANEL : (panel + 1) * PANEL])
    return panels


@compiled(MATRIX, STRIDED, _PANELS, numba.int64)
def add_step_product(out: np.ndarray, left: np.ndarray, panels: np.ndarray, time: int) -> None:
    """Compute `out[:len(left)] += left @ right`, where `panels = to_panels(right)`.

    In a loop over `time`, every other step reads the panels backwards, from those that are still in the cache.
    """
    (n_rows, total_depth), n_panels = left.shape, len(panels)
    block_depth = _BLOCK_DEPTH if n_rows > 8 else 16 * _BLOCK_DEPTH
    for first in range(0, n_rows, _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, n_rows)
        for k in range(0, total_depth, block_depth):
            depth = min(block_depth, total_depth - k)
            for turn in range(n_panels):
                panel = n_panels - 1 - turn if time % 2 else turn
                row = first
                while row < last:
                    out_at, left_at, panels_at = (row, panel * PANEL), (row, k), (panel, k, 0)
                    # As many rows as the registers have room for.
                    if _HAS_WIDE_REGISTERS and last - row >= 8:
                        row += add_tile(8, PANEL, out, out_at, left, left_at, panels, panels_at, depth)
                    elif _HAS_WIDE_REGISTERS and last - row >= 4:
                        row += add_tile(4, PANEL, out, out_at, left, left_at, panels, panels_at, depth)
                    elif last - row >= 3:
                        row += add_tile(3, PANEL, out, out_at, left, left_at, panels, panels_at, depth)
                    elif last - row == 2:
                        row += add_tile(2, PANEL, out, out_at, left, left_at, panels, panels_at, depth)
                    else:
                        row += add_tile(1, PANEL, out, out_at, left, left_at, panels, panels_at, depth)


@compiled(MATRIX, STRIDED, STRIDED)
def add_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Compute `out[:len(left)] += left @ right`. Rows of `right` that divide into panels are read where they lie."""
    depth, n_columns = right.shape
    if n_columns % PANEL or right.strides[1] != 4:
        add_step_product(out, left, to_panels(right), 0)
    else:
        add_step_product(out, left, as_strided(right, (n_columns // PANEL, depth, PANEL), (4 * PANEL, right.strides[0], 4)), 0)


@compiled(MATRIX, BLOCKS, numba.intp)
def panels_of(weight: np.ndarray, kept: np.ndarray, n_rows: int) -> np.ndarray:
    """Return what `add_linear` needs for so many rows in all: none for a small product, or else `kept` if it is there."""
    if n_rows < _ROWS_WORTH_PANELS or len(weight) < _COLUMNS_WORTH_PANELS:
        return kept[:0]
    is_kept = kept.shape == (-(-len(weight) // PANEL), weight.shape[1], PANEL)
    return kept if is_kept else to_panels(weight.T)


@compiled(MATRIX, MATRIX, MATRIX, BLOCKS, numba.int64)
def add_linear(out: np.ndarray, x: np.ndarray, weight: np.ndarray, panels: np.ndarray, time: int) -> None:
    """Compute `out[:len(x)] += x @ weight.T`, where `panels` come from `panels_of`. `time` is that of `add_step_product`."""
    if len(panels):
        add_step_product(out, x, panels, time)
        return
    n_grouped = len(weight) - len(weight) % 4
    for row in range(len(x)):
        for j in range(0, n_grouped, 4):  # Four sums at once keep the processor busy.
            a = b = c = d = splat(0)
            for k in lanes(x.shape[1]):
                a, b = a + x[row, k] * weight[j, k], b + x[row, k] * weight[j + 1, k]
                c, d = c + x[row, k] * weight[j + 2, k], d + x[row, k] * weight[j + 3, k]
            for offset, total in enumerate((a, b, c, d)):
                out[row, j + offset] += sum_of_lanes(total)
        for j in range(n_grouped, len(weight)):
            total = splat(0)
            for k in lanes(x.shape[1]):
                total += x[row, k] * weight[j, k]
            out[row, j] += sum_of_lanes(total)


@compiled(MATRIX, STRIDED, STRIDED)
def add_outer_sum(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Compute `out += left.T @ right` for tall operands, as in a weight's gradient."""
    n_rows, n_columns = out.shape
    # A narrow operand would leave most of a panel empty, so it goes on the left.
    is_swapped = n_columns < min(n_rows, PANEL * 3 // 4)
    total = np.zeros((n_columns, n_rows), np.float32) if is_swapped else out
    if is_swapped:
        left, right = right, left
    for first in range(0, len(left), _BLOCK_DEPTH):
        add_product(total, left[first : first + _BLOCK_DEPTH].T, right[first : first + _BLOCK_DEPTH])
    if is_swapped:
        for i in range(n_rows):
            for j in range(n_columns):
                out[i, j] += total[j, i]


@compiled(STRIDED)
def gram(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix @ matrix.T`. It is symmetric, so the blocks beyond the diagonal are copies."""
    out, panels = np.zeros((len(matrix), len(matrix)), np.float32), to_panels(matrix.T)
    for first in range(0, len(matrix), PANEL):
        add_step_product(out[first : first + PANEL], matrix[first : first + PANEL], panels[: first // PANEL + 1], 0)
        _copy_into(out[:first, first:], out[first : first + PANEL, :first].T)
    return out


@compiled(MATRIX)
def transposed(matrix: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of `matrix.T`."""
    out = np.empty((matrix.shape[1], len(matrix)), np.float32)
    for first in range(0, len(matrix), PANEL):
        _copy_into(out[:, first:], matrix[first : first + PANEL].T)
    return out
