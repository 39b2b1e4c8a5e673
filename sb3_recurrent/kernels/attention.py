"""`WindowAttention` over whole sequences, one after another. Only the slots in use are read.

A sequence's entries, the cached ones first, are copied into the columns of a *strip* `[2 H, window + T]`.
The window of step `t` is then the columns from `t + 1` on, and every inner loop runs along it.
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.compiler import BLOCKS, INDICES, MATRIX, PACKING, VECTOR, compiled, inlined

_INPUTS = (MATRIX, BLOCKS, INDICES, BLOCKS, BLOCKS, BLOCKS)
# A weight below exp(-25) changes no float32 sum, and would fill the gradients with slow denormal numbers.
_NEGLIGIBLE = np.float32(-25)


@inlined
def _natural(index: int) -> int:
    """A loop is vectorised only if the compiler can see that no index counts from the end."""
    return max(index, 0)


@compiled(MATRIX, MATRIX, MATRIX, numba.intp)
def _fill_strip(strip: ndarray, cache: ndarray, projected: ndarray, n_cached: int) -> None:
    window, hidden = len(cache), len(strip) // 2
    for column in range(window - n_cached, window):
        for j in range(len(strip)):
            strip[j, column] = cache[column, j]
    for t in range(len(projected)):
        for j in range(len(strip)):
            strip[j, window + t] = projected[t, hidden + j]


@compiled(MATRIX, MATRIX, MATRIX, numba.intp)
def _empty_strip(strip: ndarray, cache: ndarray, projected: ndarray, n_cached: int) -> None:
    """The inverse of `_fill_strip`."""
    window, hidden = len(cache), len(strip) // 2
    for column in range(window - n_cached, window):
        for j in range(len(strip)):
            cache[column, j] = strip[j, column]
    for t in range(len(projected)):
        for j in range(len(strip)):
            projected[t, hidden + j] = strip[j, window + t]


@compiled(VECTOR, reorder_sums=True)
def _softmax(scores: ndarray) -> None:
    highest, total = scores[0], np.float32(0)
    for j in range(len(scores)):
        highest = max(highest, scores[j])
    for j in range(len(scores)):
        scores[j] = 0 if scores[j] - highest < _NEGLIGIBLE else np.exp(scores[j] - highest)
        total += scores[j]
    for j in range(len(scores)):
        scores[j] /= total


@compiled(*PACKING, *_INPUTS, reorder_sums=True)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray,
    projected: ndarray, cache: ndarray, n_filled: ndarray, slot_keys: ndarray, slot_values: ndarray, slot_biases: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_heads, head_size, window = slot_keys.shape
    hidden, scale = n_heads * head_size, np.float32(head_size**-0.5)
    y = np.empty((len(rows), hidden), np.float32)
    weights = np.empty((len(rows), n_heads, window), np.float32)  # Those of the slots in use come first.
    strip, length = np.empty((2 * hidden, window + len(sizes)), np.float32), len(sizes)
    for b in range(len(order)):
        while sizes[length - 1] <= b:
            length -= 1
        _fill_strip(strip, cache[order[b]], projected[rows[b] : rows[b] + length], n_filled[rows[b]] - 1)
        for head in range(n_heads):
            for t in range(length):
                row = rows[b] + t
                n_used = n_filled[row]
                slot, column = _natural(window - n_used), _natural(window - n_used + t + 1)
                weight = weights[row, head, :n_used]
                for j in range(n_used):
                    weight[j] = slot_biases[head, 0, slot + j]
                for i in range(head_size):
                    key = head * head_size + i
                    query = scale * projected[row, key]
                    for j in range(n_used):
                        weight[j] += query * (strip[key, column + j] + slot_keys[head, i, slot + j])
                _softmax(weight)
                for i in range(head_size):
                    key, total = head * head_size + i, np.float32(0)
                    for j in range(n_used):
                        total += weight[j] * (strip[hidden + key, column + j] + slot_values[head, i, slot + j])
                    y[row, key] = total
    return y, weights


@compiled(*PACKING, numba.boolean, *_INPUTS, BLOCKS, MATRIX, reorder_sums=True)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, needs_dx: bool,
    projected: ndarray, cache: ndarray, n_filled: ndarray, slot_keys: ndarray, slot_values: ndarray, slot_biases: ndarray,
    weights: ndarray, dy: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_heads, head_size, window = slot_keys.shape
    hidden, scale = n_heads * head_size, np.float32(head_size**-0.5)
    d_projected, d_cache = np.empty_like(projected), np.zeros_like(cache)
    d_slot_keys, d_slot_values, d_slot_biases = (
        np.zeros_like(slot_keys),
        np.zeros_like(slot_values),
        np.zeros_like(slot_biases),
    )
    strip, length = np.empty((2 * hidden, window + len(sizes)), np.float32), len(sizes)
    d_score = np.empty(window, np.float32)
    for b in range(len(order)):
        while sizes[length - 1] <= b:
            length -= 1
        first, n_cached = rows[b], n_filled[rows[b]] - 1
        _fill_strip(strip, cache[order[b]], projected[first : first + length], n_cached)
        d_strip = np.zeros((2 * hidden, window + length), np.float32)
        for head in range(n_heads):
            for t in range(length):
                row = first + t
                n_used = n_filled[row]
                slot, column = _natural(window - n_used), _natural(window - n_used + t + 1)
                weight = weights[row, head]
                for j in range(n_used):
                    d_score[j] = 0
                for i in range(head_size):
                    value, d_output = hidden + head * head_size + i, dy[row, head * head_size + i]
                    for j in range(n_used):
                        d_score[j] += d_output * (strip[value, column + j] + slot_values[head, i, slot + j])
                        d_strip[value, column + j] += d_output * weight[j]
                        d_slot_values[head, i, slot + j] += d_output * weight[j]
                d_shared = np.float32(0)
                for j in range(n_used):
                    d_shared += weight[j] * d_score[j]
                for j in range(n_used):
                    d_score[j] = weight[j] * (d_score[j] - d_shared)
                    d_slot_biases[head, 0, slot + j] += d_score[j]
                for i in range(head_size):
                    key = head * head_size + i
                    query, d_query = scale * projected[row, key], np.float32(0)
                    for j in range(n_used):
                        d_query += d_score[j] * (strip[key, column + j] + slot_keys[head, i, slot + j])
                        d_strip[key, column + j] += query * d_score[j]
                        d_slot_keys[head, i, slot + j] += query * d_score[j]
                    d_projected[row, key] = scale * d_query
        _empty_strip(d_strip, d_cache[order[b]], d_projected[first : first + length], n_cached)
    return d_projected, d_cache, n_filled, d_slot_keys, d_slot_values, d_slot_biases
