"""What a network reads: standardised numbers, their changes, one-hot codes and the time. None has a gradient."""

import math

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import INDICES, MATRIX, VECTOR, compiled


@compiled(MATRIX, MATRIX, INDICES)
def with_time(x: ndarray, readings: ndarray, times: ndarray) -> ndarray:
    """Return `x` behind the clock's readings at these times."""
    period, width = len(readings) - 1, readings.shape[1]
    check_fit(len(times) == len(x) and period > 0)
    y = np.empty((len(x), width + x.shape[1]), np.float32)
    for n in range(len(x)):
        row = (times[n] - 1) % period + 1 if times[n] > 0 else 0
        for j in range(width):
            y[n, j] = readings[row, j]
        for j in range(x.shape[1]):
            y[n, width + j] = x[n, j]
    return y


@compiled(MATRIX, MATRIX, INDICES, VECTOR)
def changes(x: ndarray, first: ndarray, lengths: ndarray, origin: ndarray) -> tuple[ndarray, ndarray]:
    """Return what `Change` standardises, counted from `origin`, and its last states."""
    width = len(origin)
    check_fit(first.shape == (len(lengths), width + 1) and lengths.sum() == len(x) and width <= x.shape[1])
    y, state, n = np.empty((len(x), width), np.float32), first.copy(), 0
    for b in range(len(lengths)):
        for _ in range(lengths[b]):
            for j in range(width):
                y[n, j] = (x[n, j] - state[b, j]) * state[b, width] - origin[j]
                state[b, j] = x[n, j]
            state[b, width] = 1
            n += 1
    return y, state


@compiled(numba.int64[:, ::1], INDICES, INDICES)
def one_hot(values: ndarray, columns: ndarray, symbols: ndarray) -> ndarray:
    """Return floats whose entry `j` says whether column `columns[j]` of `values` is `symbols[j]`."""
    check_fit(len(columns) == len(symbols))
    codes = np.empty((len(values), len(symbols)), np.float32)
    for j in range(len(symbols)):
        check_fit(0 <= columns[j] < values.shape[1])
        for row in range(len(values)):
            codes[row, j] = values[row, columns[j]] == symbols[j]
    return codes


@compiled(MATRIX, VECTOR, VECTOR, numba.float32, numba.float32)
def standardized(centered: ndarray, mean: ndarray, std: ndarray, knee: float, limit: float) -> ndarray:
    """Do what `RunningMoments` and its `compressed` do, to values that are counted from its origin."""
    check_fit(len(mean) == len(std) == centered.shape[1])
    y = np.empty(centered.shape, np.float32)
    for row in range(len(y)):
        for j in range(len(mean)):
            y[row, j] = value = (centered[row, j] - mean[j]) / std[j]
            if abs(value) > knee:
                y[row, j] = math.copysign(min(knee + 0.5 * math.log1p(abs(value) - knee), limit), value)
    return y
