"""`WindowAttention` over whole sequences, as small matrix products. Slots that are not in use are skipped.

A sequence's keys or values, the cached ones first, are copied into the rows of a *strip*. A *block* of `LANES` steps then
attends at once. Its scores are one matrix with two views: by entry, for products with the strip, and by slot, for products
with the layer's tables. The second view's rows are one longer, which shifts each row by one more than the last:

    . a b c . .        a b c
    . . d e f .   ->   d e f
    . . . g h i        g h i

Heads, windows and strips are padded with zeros to multiples of `LANES`. `attend` takes a single step, without gradients.
"""

import numba
import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import as_strided

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.attention_math import clear, multiply_add, padded, softmax, softmax_backward
from sb3_recurrent.kernels.compiler import BLOCKS, INDICES, MATRIX, PACKING, STRIDED, compiled, inlined
from sb3_recurrent.kernels.products import transposed
from sb3_recurrent.kernels.vectors import LANES, lanes, splat, sum_of_lanes

# The cache comes first, so that `backward` is told whether it needs a gradient. In training it does not.
_INPUTS = (BLOCKS, MATRIX, INDICES, BLOCKS, BLOCKS, BLOCKS)


@compiled(MATRIX, numba.intp, numba.intp)
def _resized_heads(matrix: ndarray, size: int, new_size: int) -> ndarray:
    """Return `matrix` with each head's columns padded or cut to `new_size`."""
    if size == new_size:
        return matrix
    n_heads = matrix.shape[1] // size
    out = np.zeros((len(matrix), n_heads * new_size), np.float32)
    for row in range(len(matrix)):
        for head in range(n_heads):
            for i in lanes(min(size, new_size)):
                out[row, head * new_size + i] = matrix[row, head * size + i]
    return out


@compiled(BLOCKS, numba.intp, numba.intp)
def _resized_table(table: ndarray, size: int, window: int) -> ndarray:
    """Return `table` padded or cut to `[heads, size, window]`. The newest slot stays last."""
    out, n_slots = np.zeros((len(table), size, window), np.float32), min(window, table.shape[2])
    for head in range(len(table)):
        for i in range(min(size, table.shape[1])):
            target, source = out[head, i, window - n_slots :], table[head, i, table.shape[2] - n_slots :]
            for j in lanes(n_slots):
                target[j] = source[j]
    return out


@compiled(STRIDED, STRIDED, numba.float32)
def _copy(target: ndarray, source: ndarray, factor: float) -> None:
    for i in range(len(source)):
        for j in lanes(source.shape[1]):
            target[i, j] = factor * source[i, j]


@compiled(STRIDED, STRIDED)
def _strip(cached: ndarray, own: ndarray) -> ndarray:
    """Return the rows of `cached`, padded in front, and then those of `own`, padded behind."""
    front = padded(len(cached))
    strip = np.empty((front + padded(len(own)), own.shape[1]), np.float32)
    clear(strip[: front - len(cached)])
    _copy(strip[front - len(cached) :], cached, 1)
    _copy(strip[front:], own, 1)
    clear(strip[front + len(own) :])
    return strip


@inlined
def _views(block: ndarray, n_entries: int) -> tuple[ndarray, ndarray]:
    """Return the last `n_entries` columns of `block` `[T, window + LANES]`, and the slots that they can fill."""
    width = block.shape[1]
    n_slots = min(n_entries, width - LANES)
    by_slot = as_strided(block[:, width - LANES - n_slots + 1 :], (len(block), n_slots), (4 * (width + 1), 4))
    return block[:, width - n_entries :], by_slot


@inlined
def _clear_views(block: ndarray, n_entries: int) -> None:
    """Zero both views, so that writing by slot leaves zeros at the entries outside each step's window."""
    clear(block[:, max(0, block.shape[1] - n_entries - LANES) :])


@compiled(*PACKING, *_INPUTS)
def forward(
    order: ndarray, rows: ndarray, sizes: ndarray,
    cache: ndarray, projected: ndarray, n_filled: ndarray, slot_keys: ndarray, slot_values: ndarray, slot_biases: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_heads, head_size, window = slot_keys.shape
    width = n_heads * head_size
    check_fit(slot_values.shape == slot_keys.shape and slot_biases.shape == (n_heads, 1, window))
    check_fit(projected.shape == (len(rows), 3 * width) and cache.shape == (len(order), window, 2 * width))
    check_fit(len(n_filled) == len(rows))
    size, span = padded(head_size), padded(window)
    hidden, projected = n_heads * size, _resized_heads(projected, head_size, size)
    slot_keys, slot_values = _resized_table(slot_keys, size, span), _resized_table(slot_values, size, span)
    biases, values_by_slot = _resized_table(slot_biases, 1, span), transposed(slot_values.reshape(hidden, span))
    queries, y = np.empty((len(rows), hidden), np.float32), np.zeros((len(rows), hidden), np.float32)
    _copy(queries, projected[:, :hidden], head_size**-0.5)
    weights, scores = np.empty((n_heads, len(rows), span + LANES), np.float32), np.zeros((LANES, span + LANES), np.float32)
    length = len(sizes)
    for b in range(len(order)):
        while sizes[length - 1] <= b:
            length -= 1
        first, n_cached = rows[b], n_filled[rows[b]] - 1
        cached, own = _resized_heads(cache[order[b], window - n_cached :], head_size, size), projected[first : first + length]
        keys = transposed(_strip(cached[:, :hidden], own[:, hidden : 2 * hidden]))
        values = _strip(cached[:, hidden:], own[:, 2 * hidden :])
        for head in range(n_heads):
            units = slice(head * size, (head + 1) * size)
            for t in range(0, length, LANES):
                n_steps, end = min(LANES, length - t), padded(n_cached) + t + LANES
                n_entries = min(end, span + LANES)
                steps, entries = slice(first + t, first + t + n_steps), slice(end - n_entries, end)
                slots = slice(max(0, span - n_entries), span)

                by_entry, by_slot = _views(scores[:n_steps], n_entries)
                for i in range(n_steps):
                    _copy(by_slot[i:], biases[head, :, slots], 1)
                    by_slot[i, : by_slot.shape[1] - n_filled[first + t + i]] = -np.inf
                multiply_add(by_slot, queries[steps, units], slot_keys[head, :, slots])
                multiply_add(by_entry, queries[steps, units], keys[units, entries])

                _clear_views(weights[head, steps], n_entries)
                weights_by_entry, weights_by_slot = _views(weights[head, steps], n_entries)
                softmax(weights_by_slot, by_slot)
                multiply_add(y[steps, units], weights_by_slot, values_by_slot[slots, units])
                multiply_add(y[steps, units], weights_by_entry, values[entries, units])
    return _resized_heads(y, size, head_size), queries, slot_keys, slot_values, weights


@compiled(*PACKING, numba.boolean, *_INPUTS, MATRIX, BLOCKS, BLOCKS, BLOCKS, MATRIX)
def backward(
    order: ndarray, rows: ndarray, sizes: ndarray, needs_d_cache: bool,
    cache: ndarray, projected: ndarray, n_filled: ndarray, _keys: ndarray, _values: ndarray, _biases: ndarray,
    queries: ndarray, slot_keys: ndarray, slot_values: ndarray, weights: ndarray, dy: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    n_heads, size, span = slot_keys.shape
    hidden, head_size, window = n_heads * size, dy.shape[1] // n_heads, cache.shape[1]
    projected, dy = _resized_heads(projected, head_size, size), _resized_heads(dy, head_size, size)
    keys_by_slot = transposed(slot_keys.reshape(hidden, span))
    d_cache = np.zeros((len(cache) if needs_d_cache else 0, window, cache.shape[2]), np.float32)
    d_projected, d_biases = np.zeros(projected.shape, np.float32), np.zeros((n_heads, 1, span), np.float32)
    d_slot_keys, d_slot_values = np.zeros(slot_keys.shape, np.float32), np.zeros(slot_keys.shape, np.float32)
    d_weights, d_scores = np.zeros((LANES, span + LANES), np.float32), np.zeros((LANES, span + LANES), np.float32)
    length = len(sizes)
    for b in range(len(order)):
        while sizes[length - 1] <= b:
            length -= 1
        first, n_cached = rows[b], n_filled[rows[b]] - 1
        cached, own = _resized_heads(cache[order[b], window - n_cached :], head_size, size), projected[first : first + length]
        keys = _strip(cached[:, :hidden], own[:, hidden : 2 * hidden])
        values = transposed(_strip(cached[:, hidden:], own[:, 2 * hidden :]))
        front = padded(n_cached)
        oldest = front - n_cached if needs_d_cache else front  # The first row of the strips whose gradient is needed.
        d_strips = np.zeros((front + length - oldest, 2 * hidden), np.float32)
        d_keys, d_values = d_strips[:, :hidden], d_strips[:, hidden:]
        for head in range(n_heads):
            units = slice(head * size, (head + 1) * size)
            for t in range(0, length, LANES):
                n_steps, end = min(LANES, length - t), front + t + LANES
                n_entries = min(end, span + LANES)
                steps, entries = slice(first + t, first + t + n_steps), slice(end - n_entries, end)
                slots = slice(max(0, span - n_entries), span)
                query, d_output, d_query = queries[steps, units], dy[steps, units], d_projected[steps, units]

                by_entry, by_slot = _views(d_weights[:n_steps], n_entries)
                clear(by_slot)
                multiply_add(by_slot, d_output, slot_values[head, :, slots])
                multiply_add(by_entry, d_output, values[units, entries])

                weights_by_entry, weights_by_slot = _views(weights[head, steps], n_entries)
                _clear_views(d_scores[:n_steps], n_entries)
                d_by_entry, d_by_slot = _views(d_scores[:n_steps], n_entries)
                softmax_backward(d_by_slot, d_biases[head, :, slots], weights_by_slot, by_slot)

                multiply_add(d_query, d_by_slot, keys_by_slot[slots, units])
                multiply_add(d_query, d_by_entry, keys[entries, units])
                multiply_add(d_slot_keys[head, :, slots], query.T, d_by_slot)
                multiply_add(d_slot_values[head, :, slots], d_output.T, weights_by_slot)
                start, stop = max(oldest, entries.start), front + t + n_steps
                needed, columns = slice(start - oldest, stop - oldest), slice(start - entries.start, stop - entries.start)
                multiply_add(d_keys[needed, units], d_by_entry[:, columns].T, query)
                multiply_add(d_values[needed, units], weights_by_entry[:, columns].T, d_output)
        _copy(d_projected[first:, hidden:], d_strips[front - oldest :], 1)
        if needs_d_cache:
            for (slot, j), gradient in np.ndenumerate(_resized_heads(d_strips[:n_cached], size, head_size)):
                d_cache[order[b], window - n_cached + slot, j] = gradient
    _copy(d_projected, d_projected[:, :hidden], head_size**-0.5)
    return (
        d_cache,
        _resized_heads(d_projected, size, head_size),
        n_filled,
        _resized_table(d_slot_keys, head_size, window),
        _resized_table(d_slot_values, head_size, window),
        _resized_table(d_biases, 1, window),
    )


@compiled(MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, MATRIX)
def _attend(y: ndarray, query: ndarray, entries: ndarray, slot_keys: ndarray, slot_values: ndarray, biases: ndarray) -> None:
    """Write one sequence's output `[1, H]`. `entries` and the tables have a row for each slot in use."""
    (n_used, hidden), (n_heads, window) = slot_keys.shape, biases.shape
    head_size, n_unused = hidden // n_heads, padded(n_used) - n_used
    weights, scale = np.empty((n_heads, n_unused + n_used), np.float32), np.float32(head_size**-0.5)
    weights[:, :n_unused] = -np.inf
    for head in range(n_heads):
        first, weight, bias = head * head_size, weights[head, n_unused:], biases[head, window - n_used :]
        for slot in range(n_used):
            products = splat(0)
            for i in lanes(head_size):
                products += query[0, first + i] * (entries[slot, first + i] + slot_keys[slot, first + i])
            weight[slot] = scale * sum_of_lanes(products) + bias[slot]
    softmax(weights, weights)
    for head in range(n_heads):
        first, weight = head * head_size, weights[head, n_unused:]
        for i in lanes(head_size):
            total = splat(0)
            for slot in range(n_used):
                total += weight[slot] * (entries[slot, hidden + first + i] + slot_values[slot, first + i])
            y[0, first + i] = total


@compiled(MATRIX, BLOCKS, numba.intp, INDICES, BLOCKS, BLOCKS, BLOCKS)
def attend(
    projected: ndarray, strip: ndarray, end: int, n_filled: ndarray, slot_keys: ndarray, slot_values: ndarray, biases: ndarray
) -> ndarray:
    """Do `WindowAttention.step` on the windows that end before `strip[:, end]`, after writing their newest entries."""
    n_envs, (n_heads, head_size, window) = len(projected), slot_keys.shape
    hidden = n_heads * head_size
    check_fit(slot_values.shape == slot_keys.shape and biases.shape == (n_heads, 1, window) and hidden > 0)
    check_fit(projected.shape[1] == 3 * hidden and strip.shape[2] == 2 * hidden and len(strip) == len(n_filled) == n_envs)
    check_fit(0 < window <= end <= strip.shape[1])
    keys, values = transposed(slot_keys.reshape(hidden, window)), transposed(slot_values.reshape(hidden, window))
    by_head, attended = biases.reshape(n_heads, window), np.empty((n_envs, hidden), np.float32)
    for e in range(n_envs):
        newest, entry = strip[e, end - 1], projected[e, hidden:]
        for j in lanes(2 * hidden):
            newest[j] = entry[j]
        n_used = min(max(n_filled[e], 1), window)
        _attend(attended[e:], projected[e:], strip[e, end - n_used : end], keys[-n_used:], values[-n_used:], by_head)
    return attended
