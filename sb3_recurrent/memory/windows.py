"""Index arithmetic for attention: which entries a block of steps may look at in torch, and where a single step's cache lies.

In torch, entries lie in one table: the `window` cached ones of each of the `B` sequences, then those of the `N` real steps.
Sequences are cut into short blocks, so that the cost grows with `N * window` and not with the square of a length. Blocks
of like length form a group, which one call attends from.
"""

from typing import NamedTuple

import numpy as np

from sb3_recurrent.sequences import group_by_length, offsets, step_numbers

_MIN_BLOCK_LENGTH = 32


class BlockGroup(NamedTuple):
    """`G` blocks, padded to `T` steps. Padding repeats a sequence's last step, so even a NaN stays in its own sequence."""

    steps: np.ndarray
    """`[G, T]`: real steps."""
    entries: np.ndarray
    """`[G, window - 1 + T]`: rows of the table."""


def group_blocks(lengths: np.ndarray, window: int) -> tuple[list[BlockGroup], np.ndarray]:
    """Return the groups, and where each real step lies among the steps of all groups, flattened and joined."""
    block_length = max(_MIN_BLOCK_LENGTH, window // 4)
    n_blocks = -(-lengths // block_length)
    owners, starts = np.repeat(np.arange(len(lengths)), n_blocks), step_numbers(n_blocks) * block_length
    block_lengths = np.minimum(lengths[owners] - starts, block_length)

    groups, positions, n_padded = [], np.empty(lengths.sum(), np.int64), 0
    for members, rows in group_by_length(block_lengths):
        longest = block_lengths[members].max()
        entries = _table_rows(lengths, window, owners[members, None], starts[members, None] + np.arange(1 - window, longest))
        groups.append(BlockGroup(entries[:, window - 1 :] - len(lengths) * window, entries))
        positions[rows] = n_padded + np.flatnonzero(np.arange(longest) < block_lengths[members, None])
        n_padded += len(members) * longest
    return groups, positions


def final_entries(lengths: np.ndarray, window: int) -> np.ndarray:
    """Return the rows `[B, window]` of the table that are each sequence's cache after its last step."""
    return _table_rows(lengths, window, np.arange(len(lengths))[:, None], lengths[:, None] + np.arange(-window, 0))


def _table_rows(lengths: np.ndarray, window: int, sequences: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the table's rows for these times of these sequences. Negative times are in the cache."""
    real_steps = offsets(lengths)[sequences] + np.minimum(times, lengths[sequences] - 1)
    return np.where(times < 0, (sequences + 1) * window + times, len(lengths) * window + real_steps)


class Strips:
    """Moves a transformer's cache on by one slot without copying it.

    Entries are appended to a *strip* `[n_layers, E, slots, 2 H]`, and each cache is a view of it that lies one slot further
    on. No entry is written twice, so no earlier cache changes. A new strip begins when this one is full, or when the cache
    given is not the last one returned. A batch of another size than `n_envs` is a step aside, and gets a plain copy.
    """

    _FEWEST_STEPS, _MOST_STEPS = 32, 128
    strip: np.ndarray
    end: int
    """The strip of the cache that `advance` has just returned, and where in it that cache ends."""

    def __init__(self, n_envs: int | None) -> None:
        self._n_envs, self._strip, self._end = n_envs, np.empty((0, 0, 0, 0), np.float32), 0
        self._last = self._strip

    def advance(self, cache: np.ndarray) -> np.ndarray:
        """Return the next cache, whose newest slot is yet to be written."""
        window = cache.shape[2]
        if cache.shape[1] != self._n_envs:
            self.strip, self.end = _new_strip(cache, n_steps=1), window
            return self.strip
        is_last = cache is self._last or cache.__array_interface__ == self._last.__array_interface__
        if self._end == self._strip.shape[2] or not is_last:
            self._strip, self._end = _new_strip(cache, min(max(window, self._FEWEST_STEPS), self._MOST_STEPS)), window - 1
        self._end += 1
        self.strip, self.end, self._last = self._strip, self._end, self._strip[:, :, self._end - window : self._end]
        return self._last


def _new_strip(cache: np.ndarray, n_steps: int) -> np.ndarray:
    n_layers, n_envs, window, width = cache.shape
    strip = np.empty((n_layers, n_envs, window - 1 + n_steps, width), np.float32)
    strip[:, :, : window - 1] = cache[:, :, 1:]
    strip[:, :, window - 1 :] = 0  # Saving a view saves what lies between its rows too.
    return strip
