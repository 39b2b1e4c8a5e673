"""The exponential, sigmoid and tanh of a vector, the last two within 2e-7 of the true value. NaN in gives NaN out."""

import math

from sb3_recurrent.kernels.compiler import inlined
from sb3_recurrent.kernels.vectors import Vector, as_exponent, where

_SATURATED, _LOG_2, _PER_LOG_2 = 30, math.log(2), 1 / math.log(2)
# Adding this rounds a float32 to a whole number n, and leaves the exponent field of 2 ** n in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_C2, _C3, _C4, _C5, _C6 = (1 / math.factorial(power) for power in range(2, 7))


@inlined
def exp(x: Vector) -> Vector:
    """Return `2 ** n * exp(r)` with `|r| <= log(2) / 2`, where seven terms of the series are enough. It needs `|x| < 87`."""
    rounded = x * _PER_LOG_2 + _ROUNDER
    r = x - (rounded - _ROUNDER) * _LOG_2
    return as_exponent(rounded) * (1 + r * (1 + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6))))))


@inlined
def sigmoid(x: Vector) -> Vector:
    negated = 0 - x
    odds = exp(where(negated < -_SATURATED, -_SATURATED, negated))
    # A shut gate is exactly 0. Its slope would otherwise be 1e-13, which a huge input turns into a gradient.
    return where(x < -_SATURATED, 0, 1 / (1 + odds))


@inlined
def tanh(x: Vector) -> Vector:
    return 2 * sigmoid(2 * x) - 1
