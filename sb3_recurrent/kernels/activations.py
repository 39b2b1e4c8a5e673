"""Sigmoid and tanh in arithmetic that vectorises, within 2e-7 of the true value. NaN in gives NaN out."""

import math

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.compiler import MATRIX, compiled, inlined

ONE, TWO = np.float32(1), np.float32(2)
_SATURATED, _INFINITY = np.float32(30), np.float32(np.inf)
_LOG_2, _PER_LOG_2 = np.float32(math.log(2)), np.float32(1 / math.log(2))
# Adding this rounds a float32 to a whole number n, and leaves the exponent field of 2 ** n in its lowest bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_C2, _C3, _C4, _C5, _C6 = (np.float32(1 / math.factorial(power)) for power in range(2, 7))
SIGMOID, TANH = np.float32(1), np.float32(2)


@inlined
def _exp(x: np.float32) -> np.float32:
    """Return `exp(x)` as `2 ** n * exp(r)` with `|r| <= log(2) / 2`, where seven terms of the series are enough."""
    rounded = x * _PER_LOG_2 + _ROUNDER
    r = x - (rounded - _ROUNDER) * _LOG_2
    power_of_two = np.int32(np.float32(rounded).view(np.int32) << 23).view(np.float32)
    return power_of_two * (ONE + r * (ONE + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6))))))


@inlined
def sigmoid(x: np.float32) -> np.float32:
    # Comparisons keep NaN, where min and max might drop it.
    x = _SATURATED if x > _SATURATED else x
    # A shut gate is exactly 0. Its slope would otherwise be 1e-13, which a huge input turns into a gradient.
    return ONE / (ONE + (_INFINITY if x < -_SATURATED else _exp(-x)))


@inlined
def tanh(x: np.float32) -> np.float32:
    return TWO * sigmoid(TWO * x) - ONE


@compiled(MATRIX, numba.uintp, numba.uintp, numba.uintp, numba.float32)
def squash(matrix: ndarray, row: int, start: int, stop: int, gain: np.float32) -> None:
    """Squash `matrix[row, start:stop]` in place. `gain` is `SIGMOID` or `TANH`, as `tanh(x) = 2 sigmoid(2 x) - 1`.

    Kernels share this loop, since each copy of it is slow to compile.
    """
    shift = gain - ONE
    for j in range(start, stop):
        matrix[row, j] = gain * sigmoid(gain * matrix[row, j]) - shift
