"""Products and softmax for small matrices, where they lie. Rows are contiguous, and a multiple of `LANES` long.

Attention's loops are short, so the compiler's own vectorising would leave much of each to its scalar remainder. They use a
*vector* instead: sixteen floats as one value, with `+`, `-` and `*`. LLVM splits it into the registers that the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy import ndarray

from sb3_recurrent.kernels.activations import ONE, _exp
from sb3_recurrent.kernels.compiler import STRIDED, compiled, inlined

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_Intrinsic = tuple[Any, Callable[..., Any]]
# A weight below exp(-25) changes no float32 sum, and would fill the gradients with slow denormal numbers.
_NEGLIGIBLE = np.float32(-25)
_ZERO = np.float32(0)


class _VectorType(numba.types.Type):
    pass


_VECTOR = _VectorType("Sb3RecurrentVector")
register_model(_VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, _FLOATS))


def _define(operation: Callable[..., Any], instruction: str) -> None:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return getattr(builder, instruction)(*arguments, flags=["contract"])

    type_callable(operation)(lambda context: lambda left, right: _VECTOR if left == right == _VECTOR else None)
    lower_builtin(operation, _VECTOR, _VECTOR)(generate)


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def _pointer(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    matrix = context.make_array(signature.args[0])(context, builder, arguments[0])
    first = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, arguments[1:3])
    return builder.bitcast(first, _FLOATS.as_pointer())


def _shuffled(builder: ir.IRBuilder, vector: ir.Value, lanes: Any) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes)))


def _folded(builder: ir.IRBuilder, vector: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    while half := vector.type.count // 2:
        vector = combine(_shuffled(builder, vector, range(half)), _shuffled(builder, vector, range(half, 2 * half)))
    return builder.extract_element(vector, cgutils.int32_t(0))


def _larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def load(typing_context: Any, matrix: Any, row: Any, column: Any) -> _Intrinsic:
    """Return `matrix[row, column : column + LANES]`, of a matrix whose rows are contiguous."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load(_pointer(context, builder, signature, arguments), align=4)

    return _VECTOR(matrix, numba.intp, numba.intp), generate


@intrinsic
def store(typing_context: Any, matrix: Any, row: Any, column: Any, vector: Any) -> _Intrinsic:
    """Write `vector` to `matrix[row, column : column + LANES]`: the inverse of `load`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _pointer(context, builder, signature, arguments), align=4)

    return numba.void(matrix, numba.intp, numba.intp, _VECTOR), generate


@intrinsic
def splat(typing_context: Any, number: Any) -> _Intrinsic:
    """Return a vector with this number in every lane."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return _shuffled(builder, builder.insert_element(_FLOATS(None), arguments[0], cgutils.int32_t(0)), [0] * LANES)

    return _VECTOR(numba.float32), generate


@intrinsic
def maximum(typing_context: Any, left: Any, right: Any) -> _Intrinsic:
    """Return the larger number in each lane. It may drop a NaN."""
    return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, arguments: _larger(builder, *arguments)


@intrinsic
def max_of_lanes(typing_context: Any, vector: Any) -> _Intrinsic:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return _folded(builder, arguments[0], lambda left, right: _larger(builder, left, right))

    return numba.float32(_VECTOR), generate


@intrinsic
def sum_of_lanes(typing_context: Any, vector: Any) -> _Intrinsic:
    return numba.float32(_VECTOR), lambda context, builder, signature, arguments: _folded(builder, arguments[0], builder.fadd)


@inlined
def padded(size: int) -> int:
    """Round `size` up to a multiple of `LANES`."""
    return (size + LANES - 1) // LANES * LANES


@compiled(STRIDED)
def clear(matrix: ndarray) -> None:
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], LANES):
            store(matrix, i, j, splat(0))


@compiled(STRIDED, STRIDED, STRIDED)
def multiply_add(out: ndarray, left: ndarray, right: ndarray) -> None:
    """Compute `out += left @ right`, four rows at a time. `left` may have any shape and strides."""
    n_tiled = len(out) - len(out) % 4
    for j in range(0, out.shape[1], LANES):
        for i in range(0, n_tiled, 4):
            a, b, c, d = load(out, i, j), load(out, i + 1, j), load(out, i + 2, j), load(out, i + 3, j)
            for k in range(len(right)):
                line = load(right, k, j)
                a += splat(left[np.uintp(i), k]) * line  # An unsigned index needs no test for counting from the end.
                b += splat(left[np.uintp(i + 1), k]) * line
                c += splat(left[np.uintp(i + 2), k]) * line
                d += splat(left[np.uintp(i + 3), k]) * line
            store(out, i, j, a)
            store(out, i + 1, j, b)
            store(out, i + 2, j, c)
            store(out, i + 3, j, d)
        for i in range(n_tiled, len(out)):
            a = load(out, i, j)
            for k in range(len(right)):
                a += splat(left[np.uintp(i), k]) * load(right, k, j)
            store(out, i, j, a)


@compiled(STRIDED, STRIDED)
def softmax(weights: ndarray, scores: ndarray) -> None:
    """Write the softmax of each row of `scores` to `weights`."""
    n_rows, width = scores.shape
    powers = np.empty((n_rows, width), np.float32)
    for i in range(n_rows):
        highest = load(scores, i, 0)
        for j in range(LANES, width, LANES):
            highest = maximum(highest, load(scores, i, j))
        highest = splat(max_of_lanes(highest))
        for j in range(0, width, LANES):
            store(powers, i, j, load(scores, i, j) - highest)
    flat = powers.reshape(-1)
    for j in range(len(flat)):
        flat[j] = _ZERO if flat[j] < _NEGLIGIBLE else _exp(flat[j])
    for i in range(n_rows):
        total = splat(0)
        for j in range(0, width, LANES):
            total += load(powers, i, j)
        factor = splat(ONE / sum_of_lanes(total))
        for j in range(0, width, LANES):
            store(weights, i, j, load(powers, i, j) * factor)


@compiled(STRIDED, STRIDED, STRIDED, STRIDED)
def softmax_backward(d_scores: ndarray, d_biases: ndarray, weights: ndarray, d_weights: ndarray) -> None:
    """Write the gradient of the scores, and add its rows to the one row of `d_biases`."""
    n_rows, width = weights.shape
    for i in range(n_rows):
        shared = splat(0)
        for j in range(0, width, LANES):
            shared += load(weights, i, j) * load(d_weights, i, j)
        shared = splat(sum_of_lanes(shared))
        for j in range(0, width, LANES):
            d_score = load(weights, i, j) * (load(d_weights, i, j) - shared)
            store(d_scores, i, j, d_score)
            store(d_biases, 0, j, load(d_biases, 0, j) + d_score)
