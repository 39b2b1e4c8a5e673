"""Whether, how often and how lately each action was taken. It has no gradient."""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import INDICES, MATRIX, compiled


@compiled(MATRIX, MATRIX, INDICES, numba.int64[:, ::1], numba.float32)
def action_history(codes: ndarray, first: ndarray, lengths: ndarray, options: ndarray, fade: float) -> tuple[ndarray, ndarray]:
    """Return `ActionHistory`'s outputs and its last states."""
    size, one = options.shape[1], np.float32(1)
    check_fit(first.shape == (len(lengths), 2 * size) and lengths.sum() == len(codes))
    check_fit(options.min() >= 0 and options.max() < codes.shape[1])
    y, state, n = np.empty((len(codes), 5 * size), np.float32), first.copy(), 0
    for b in range(len(lengths)):
        for _ in range(lengths[b]):
            for a in range(size):
                is_taken = one
                for column in range(len(options)):
                    is_taken = min(is_taken, codes[n, options[column, a]])
                count = state[b, a] = state[b, a] + is_taken
                trace = state[b, size + a] = max(fade * state[b, size + a], is_taken)
                y[n, a], y[n, size + a] = min(count, one), one - one / np.sqrt(one + count)
                y[n, 2 * size + a], y[n, 3 * size + a], y[n, 4 * size + a] = is_taken, trace**8, trace
            n += 1
    return y, state
