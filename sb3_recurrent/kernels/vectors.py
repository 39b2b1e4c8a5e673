"""Vectors for numba: `LANES` floats as one value, which LLVM splits into the registers that the processor has.

The compiler's own vectorising leaves much of a short loop to its scalar remainder, and gives up on a loop over many arrays. So
a kernel writes `lanes` in place of `range`, and the loop's body then works on vectors:

    for j in lanes(width):
        y[row, j] = 2 * x[row, j] + bias[j]

Such an index comes last, on a contiguous axis, and a number may be added to it. Beyond `width` it reads 0 and writes nothing.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

LANES = 16
_FLOATS, _INTEGERS, _FLAGS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(1)))
_SPAN = ir.ArrayType(cgutils.intp_t, 2)  # The first column, and how many columns there are from it on.
Intrinsic = tuple[Any, Callable[..., Any]]
Vector = Any


class _Value(types.Type):
    """A type whose values are LLVM's own."""

    def can_convert_from(self, context: Any, other: Any) -> Any:
        is_number = isinstance(other, types.Integer | types.Float)
        return numba.core.typeconv.Conversion.safe if self == _VECTOR and is_number else None


class _Loop(types.SimpleIteratorType):
    """The type of what `lanes` returns."""


_VECTOR, _MASK, _INDEX = (_Value(f"Sb3Recurrent{name}") for name in ("Vector", "Mask", "Lanes"))
_LOOP = _Loop("Sb3RecurrentLoop", _INDEX)
_LAYOUTS = {_VECTOR: _FLOATS, _MASK: _FLAGS, _INDEX: _SPAN, _LOOP: _SPAN.as_pointer()}
for _kind in _Value, _Loop:
    register_model(_kind)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LAYOUTS[kind]))


# LLVM code, which `tiles.py` uses too.


def shuffled(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(order))(list(order)))


def repeated(builder: ir.IRBuilder, number: ir.Value, width: int = LANES) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(number.type, width)(None), number, cgutils.int32_t(0))
    return shuffled(builder, vector, vector, [0] * width)


def move(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value, width: int, value: ir.Value | None = None) -> ir.Value:
    """Load a vector, or store `value`, but touch no more than `count` floats."""
    vector, alignment = ir.VectorType(ir.FloatType(), width), cgutils.int32_t(4)
    pointer, result = builder.bitcast(pointer, vector.as_pointer()), cgutils.alloca_once(builder, vector)
    # Some processors are slow with a mask, so a whole vector goes without.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(width)), likely=True) as (whole, partial):
        with whole:
            builder.store(builder.load(pointer, align=4), result) if value is None else builder.store(value, pointer, align=4)
        with partial:
            limit = repeated(builder, builder.trunc(count, cgutils.int32_t), width)
            mask = builder.icmp_signed("<", limit.type(list(range(width))), limit)
            if value is None:
                loaded = _call(builder, f"llvm.masked.load.v{width}f32.p0", vector, pointer, alignment, mask, vector(None))
                builder.store(loaded, result)
            else:
                _call(builder, f"llvm.masked.store.v{width}f32.p0", ir.VoidType(), value, pointer, alignment, mask)
    return builder.load(result)


def _call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


# Loops and indices.


@intrinsic
def lanes(typing_context: Any, width: Any) -> Intrinsic:
    """Iterate over `range(width)`, `LANES` at a time."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [cgutils.intp_t(0), arguments[0]]))

    return _LOOP(numba.intp), generate


@lower_builtin("iternext", _LOOP)
@iternext_impl(RefType.UNTRACKED)
def _next_index(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any, result: Any) -> None:
    index, step = builder.load(arguments[0]), cgutils.intp_t(LANES)
    start, count = cgutils.unpack_tuple(builder, index)
    result.set_valid(builder.icmp_signed(">", count, count.type(0)))
    result.yield_(index)
    builder.store(cgutils.pack_array(builder, [builder.add(start, step), builder.sub(count, step)]), arguments[0])


def _define(function: Any, signature: Any, generate: Callable[..., ir.Value]) -> None:
    """Give one of Python's operators a meaning, for arguments of which at least one has a type of ours."""

    def typer(context: Any) -> Callable[..., Any]:
        def fitting(*given: Any) -> Any:
            fits = any(isinstance(kind, _Value) for kind in given) and all(map(context.can_convert, given, signature.args))
            return signature if fits else None

        return lambda left, right: fitting(left, right)

    type_callable(function)(typer)
    lower_builtin(function, *signature.args)(lambda context, builder, signature, arguments: generate(builder, *arguments))


def _shifted(builder: ir.IRBuilder, offset: ir.Value, index: ir.Value) -> ir.Value:
    return builder.insert_value(index, builder.add(offset, builder.extract_value(index, 0)), 0)


_define(operator.add, _INDEX(numba.intp, _INDEX), _shifted)
_INDICES = {1: _INDEX, 2: types.Tuple([numba.intp, _INDEX]), 3: types.Tuple([numba.intp, numba.intp, _INDEX])}


def _index_type(array: Any, index: Any) -> Any:
    parts = index if isinstance(index, types.BaseTuple) else [index]
    fits = isinstance(array, types.Array) and array.dtype == numba.float32 and len(parts) == array.ndim > 0
    return _INDICES[array.ndim] if fits and parts[-1] == _INDEX else None


@type_callable(operator.getitem)
def _type_of_reading(context: Any) -> Callable[..., Any]:
    return lambda array, index: _index_type(array, index) and _VECTOR(array, _index_type(array, index))


@type_callable(operator.setitem)
def _type_of_writing(context: Any) -> Callable[..., Any]:
    return lambda array, index, value: _index_type(array, index) and numba.void(array, _index_type(array, index), _VECTOR)


def _read_or_write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    array_type, (array, index, *value) = signature.args[0], arguments
    *rows, span = cgutils.unpack_tuple(builder, index) if array_type.ndim > 1 else [index]
    start, count = cgutils.unpack_tuple(builder, span)
    array = context.make_array(array_type)(context, builder, array)
    row = cgutils.get_item_pointer(context, builder, array_type, array, [*rows, start.type(0)])
    return move(builder, builder.gep(row, [start]), count, LANES, *value)


for _index in _INDICES.values():
    lower_builtin(operator.getitem, types.Array, _index)(_read_or_write)
    lower_builtin(operator.setitem, types.Array, _index, _VECTOR)(_read_or_write)


# Arithmetic. A number stands for a vector with that number in every lane.


@lower_cast(types.Integer, _VECTOR)
@lower_cast(types.Float, _VECTOR)
def _from_number(context: Any, builder: ir.IRBuilder, number_type: Any, vector_type: Any, number: ir.Value) -> ir.Value:
    return repeated(builder, context.cast(builder, number, number_type, numba.float32))


def _instruction(name: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: getattr(builder, name)(left, right, flags=["contract"])


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in getattr(operator, _name), getattr(operator, f"i{_name}"):
        _define(_function, _VECTOR(_VECTOR, _VECTOR), _instruction(_code))
_define(operator.lt, _MASK(_VECTOR, _VECTOR), lambda builder, left, right: builder.fcmp_ordered("<", left, right))
_define(operator.le, _MASK(_VECTOR, _VECTOR), lambda builder, left, right: builder.fcmp_ordered("<=", left, right))


@intrinsic
def splat(typing_context: Any, number: Any) -> Intrinsic:
    """Return a vector with this number in every lane."""
    return _VECTOR(_VECTOR), lambda context, builder, signature, arguments: arguments[0]


@intrinsic
def where(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Intrinsic:
    """Choose lane by lane, by the result of `<` or `<=`."""
    return _VECTOR(_MASK, _VECTOR, _VECTOR), lambda context, builder, signature, arguments: builder.select(*arguments)


@intrinsic
def as_exponent(typing_context: Any, vector: Any) -> Intrinsic:
    """Return the floats whose exponent fields are the lowest bits of `vector`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(arguments[0], _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)

    return _VECTOR(_VECTOR), generate


def _folding(combine: Callable[..., ir.Value]) -> Intrinsic:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        (vector,) = arguments
        while vector.type.count > 1:
            half = vector.type.count // 2
            vector = combine(builder, *(shuffled(builder, vector, vector, range(first, first + half)) for first in (0, half)))
        return builder.extract_element(vector, cgutils.int32_t(0))

    return numba.float32(_VECTOR), generate


@intrinsic
def sum_of_lanes(typing_context: Any, vector: Any) -> Intrinsic:
    return _folding(_instruction("fadd"))


@intrinsic
def max_of_lanes(typing_context: Any, vector: Any) -> Intrinsic:
    """Return the largest number. It may drop a NaN."""
    return _folding(lambda builder, left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right))
