"""Matrix products for the kernels.

BLAS is slow for the few rows of one time step, and brings threads of its own that compete with torch's. Here the right
operand is laid out once, in panels of `_PANEL` columns, and each product keeps a small tile of the result in registers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_recurrent.memory.kernels.compiler import BLOCKS, MATRIX, STRIDED, compiled

_PANEL = 32
_TILE_ROWS = 3
# A block of the left operand stays in the second-level cache, and this depth of one panel in the first.
_BLOCK_ROWS, _BLOCK_DEPTH = 96, 128


def _vector_width() -> int:
    """Floats to a register. It affects speed alone: LLVM splits a vector that is too wide for the processor."""
    features = numba.config.CPU_FEATURES
    return 16 if "+avx512f" in (binding.get_host_cpu_features().flatten() if features is None else features) else 8


@intrinsic(prefer_literal=True)
def _add_tile(
    typing_context: Any, n_rows: Any, out: Any, out_at: Any, left: Any, left_at: Any, panels: Any, panels_at: Any, depth: Any
) -> tuple[Any, Callable[..., None]]:
    """Add `[n_rows, depth]` of `left` times `[depth, _PANEL]` of `panels` to `out`, each from the index after it."""
    width = _vector_width()
    vector = ir.VectorType(ir.FloatType(), width)
    rows, columns = range(n_rows.literal_value), range(0, _PANEL, width)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        def pointer(argument: int, *shift: Any) -> ir.Value:
            array = context.make_array(signature.args[argument])(context, builder, arguments[argument])
            start = cgutils.unpack_tuple(builder, arguments[argument + 1])
            index = [
                builder.add(at, cgutils.intp_t(by) if isinstance(by, int) else by) for at, by in zip(start, shift, strict=True)
            ]
            return cgutils.get_item_pointer(context, builder, signature.args[argument], array, index)

        def vector_pointer(argument: int, *shift: Any) -> ir.Value:
            return builder.bitcast(pointer(argument, *shift), vector.as_pointer())

        def broadcast(scalar: ir.Value) -> ir.Value:
            first = builder.insert_element(vector(None), scalar, cgutils.int32_t(0))
            return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, width)(None))

        sums = {(row, column): cgutils.alloca_once_value(builder, vector(None)) for row in rows for column in columns}
        with cgutils.for_range(builder, arguments[7]) as loop:
            factors = [broadcast(builder.load(pointer(3, row, loop.index))) for row in rows]
            for column in columns:
                right = builder.load(vector_pointer(5, 0, loop.index, column), align=4)
                for row in rows:
                    product = builder.fmul(factors[row], right, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(sums[row, column]), product, flags=["contract"]), sums[row, column]
                    )
        for (row, column), total in sums.items():
            target = vector_pointer(1, row, column)
            builder.store(builder.fadd(builder.load(target, align=4), builder.load(total)), target, align=4)

    pair, triple = (numba.types.UniTuple(numba.intp, size) for size in (2, 3))
    return numba.void(n_rows, out, pair, left, pair, panels, triple, numba.intp), generate


@compiled(STRIDED)
def to_panels(right: np.ndarray) -> np.ndarray:
    """`[K, N]` as `[ceil(N / _PANEL), K, _PANEL]`, filled up with zeros."""
    depth, n_columns = right.shape
    panels = np.empty((-(-n_columns // _PANEL), depth, _PANEL), np.float32)
    for panel in range(len(panels)):
        block = right[:, panel * _PANEL : (panel + 1) * _PANEL]
        for k in range(depth):
            for j in range(block.shape[1]):
                panels[panel, k, j] = block[k, j]
            for j in range(block.shape[1], _PANEL):
                panels[panel, k, j] = 0
    return panels


@compiled(MATRIX, STRIDED, BLOCKS)
def _add_whole_panels(out: np.ndarray, left: np.ndarray, panels: np.ndarray) -> None:
    n_rows, total_depth = left.shape
    for first in range(0, n_rows, _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, n_rows)
        for k in range(0, total_depth, _BLOCK_DEPTH):
            depth = min(_BLOCK_DEPTH, total_depth - k)
            for panel in range(out.shape[1] // _PANEL):
                for row in range(first, last, _TILE_ROWS):
                    out_at, left_at, panels_at = (row, panel * _PANEL), (row, k), (panel, k, 0)
                    if last - row >= _TILE_ROWS:
                        _add_tile(_TILE_ROWS, out, out_at, left, left_at, panels, panels_at, depth)
                    elif last - row == 2:
                        _add_tile(2, out, out_at, left, left_at, panels, panels_at, depth)
                    else:
                        _add_tile(1, out, out_at, left, left_at, panels, panels_at, depth)


@compiled(MATRIX, STRIDED, BLOCKS)
def add_product(out: np.ndarray, left: np.ndarray, panels: np.ndarray) -> None:
    """`out[:len(left)] += left @ right`, where `panels = to_panels(right)`."""
    _add_whole_panels(out, left, panels)
    n_spare = out.shape[1] % _PANEL
    if n_spare > 0:
        last_panel = np.zeros((len(left), _PANEL), np.float32)
        _add_whole_panels(last_panel, left, panels[-1:])
        spare = out[:, -n_spare:]
        for row in range(len(left)):
            for j in range(n_spare):
                spare[row, j] += last_panel[row, j]


@compiled(STRIDED, STRIDED)
def outer_sum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left.T @ right` for tall operands, as in a weight's gradient."""
    out = np.zeros((left.shape[1], right.shape[1]), np.float32)
    for first in range(0, len(left), _BLOCK_DEPTH):
        add_product(out, left[first : first + _BLOCK_DEPTH].T, to_panels(right[first : first + _BLOCK_DEPTH]))
    return out


@compiled(MATRIX)
def transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous copy of `matrix.T`."""
    out = np.empty((matrix.shape[1], len(matrix)), np.float32)
    for first in range(0, len(matrix), 8):
        source, target = matrix[first : first + 8], out[:, first : first + 8]
        for j in range(matrix.shape[1]):
            for i in range(len(source)):
                target[j, i] = source[i, j]
    return out
