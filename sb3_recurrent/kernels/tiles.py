"""The innermost parts of a matrix product, written as LLVM code so that they stay in registers. They run on any processor."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_recurrent.kernels.vectors import Intrinsic, move, repeated, shuffled

PANEL = 32
"""Columns in a tile of a product."""
SQUARE = 8
"""Rows and columns in a square that is copied at once."""
_FEATURES = binding.get_host_cpu_features().flatten() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
REGISTER_WIDTH = 16 if "+avx512f" in _FEATURES else 8
"""How many floats fit a register. It affects speed alone: LLVM splits a vector that is too wide for the processor."""

_PAIR = numba.types.UniTuple(numba.intp, 2)
_SUMS_AT_ONCE = 8  # With fewer, each multiplication would wait for the one before.


class _Operands:
    """Access to an intrinsic's arrays, each of which is followed by the index at which to start."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value], width: int) -> None:
        self.context, self.builder, self.types, self.arguments = context, builder, signature.args, arguments
        self.vector = ir.VectorType(ir.FloatType(), width)

    def pointer(self, argument: int, *shift: Any) -> ir.Value:
        builder, array_type = self.builder, self.types[argument]
        array = self.context.make_array(array_type)(self.context, builder, self.arguments[argument])
        shifts = [cgutils.intp_t(by) if isinstance(by, int) else by for by in shift]
        index = list(map(builder.add, cgutils.unpack_tuple(builder, self.arguments[argument + 1]), shifts))
        return cgutils.get_item_pointer(self.context, builder, array_type, array, index)

    def load(self, argument: int, *shift: Any) -> ir.Value:
        return self.builder.load(self.builder.bitcast(self.pointer(argument, *shift), self.vector.as_pointer()), align=4)

    def store(self, value: ir.Value, argument: int, *shift: Any) -> None:
        self.builder.store(value, self.builder.bitcast(self.pointer(argument, *shift), self.vector.as_pointer()), align=4)


@intrinsic(prefer_literal=True)
def add_tile(
    typing_context: Any, n_rows: Any, n_columns: Any,
    out: Any, out_at: Any, left: Any, left_at: Any, right: Any, right_at: Any, depth: Any,
) -> Intrinsic:  # fmt: skip
    """Add `[n_rows, depth]` of `left` times `[depth, n_columns]` of `right` to `out`, and return `n_rows`.

    The rows of `right` are contiguous, and it may have a further axis in front. Columns that `out` lacks are dropped.
    """
    width, index = REGISTER_WIDTH, cgutils.intp_t
    rows, columns = range(n_rows.literal_value), range(0, n_columns.literal_value, width)
    n_ways = -(-_SUMS_AT_ONCE // (len(rows) * len(columns)))  # A small tile keeps several sums for each place.

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        operands, depth = _Operands(context, builder, signature, arguments, width), arguments[8]
        places = [(row, column) for row in rows for column in columns]
        ways = [{at: cgutils.alloca_once_value(builder, operands.vector(None)) for at in places} for _ in range(n_ways)]

        def add_term(sums: dict[tuple[int, int], ir.Value], k: ir.Value) -> None:
            factors = [repeated(builder, builder.load(operands.pointer(4, row, k)), width) for row in rows]
            for column in columns:
                line = operands.load(6, *[0] * (right.ndim - 2), k, column)
                for row in rows:
                    total, product = sums[row, column], builder.fmul(factors[row], line, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)

        n_spare = builder.urem(depth, index(n_ways))
        with cgutils.for_range(builder, n_spare) as loop:
            add_term(ways[0], loop.index)
        with cgutils.for_range_slice(builder, n_spare, depth, index(n_ways)) as (k, _):
            for way, sums in enumerate(ways):
                add_term(sums, builder.add(k, index(way)))

        out_shape = context.make_array(out)(context, builder, arguments[2]).shape
        room = builder.sub(builder.extract_value(out_shape, 1), builder.extract_value(arguments[3], 1))
        for row, column in places:
            pointer, count = operands.pointer(2, row, column), builder.sub(room, index(column))
            terms = [move(builder, pointer, count, width), *(builder.load(sums[row, column]) for sums in ways)]
            move(builder, pointer, count, width, reduce(builder.fadd, terms))
        return index(len(rows))

    right_at = numba.types.UniTuple(numba.intp, right.ndim)
    return numba.intp(n_rows, n_columns, out, _PAIR, left, _PAIR, right, right_at, numba.intp), generate


@intrinsic(prefer_literal=True)
def copy_square(typing_context: Any, by_columns: Any, target: Any, target_at: Any, source: Any, source_at: Any) -> Intrinsic:
    """Copy a square into contiguous rows, from contiguous rows or, if `by_columns`, from contiguous columns."""
    half = SQUARE // 2
    interleavings = [[first + lane // 2 + lane % 2 * SQUARE for lane in range(SQUARE)] for first in (0, half)]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        operands = _Operands(context, builder, signature, arguments, SQUARE)
        if by_columns.literal_value:
            lines = [operands.load(3, 0, column) for column in range(SQUARE)]
            for _ in range(SQUARE.bit_length() - 1):  # Three perfect shuffles transpose eight lines.
                lines = [shuffled(builder, lines[i], lines[i + half], order) for i in range(half) for order in interleavings]
        else:
            lines = [operands.load(3, row, 0) for row in range(SQUARE)]
        for row, line in enumerate(lines):
            operands.store(line, 1, row, 0)

    return numba.void(by_columns, target, _PAIR, source, _PAIR), generate
