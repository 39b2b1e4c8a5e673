"""Index arithmetic for attention over whole sequences: which entries each block of steps may look at.

Entries lie in one table: the `window` cached ones of each of the `B` sequences, and then those of the `N` real steps.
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


class Windows:
    def __init__(self, lengths: np.ndarray, window: int) -> None:
        self.lengths, self.offsets, self.window = lengths, offsets(lengths), window
        block_length = max(_MIN_BLOCK_LENGTH, window // 4)
        n_blocks = -(-lengths // block_length)
        owners, starts = np.repeat(np.arange(len(lengths)), n_blocks), step_numbers(n_blocks) * block_length
        block_lengths = np.minimum(lengths[owners] - starts, block_length)

        self.groups: list[BlockGroup] = []
        # Where each real step lies among the steps of all groups, flattened and joined.
        self.positions = np.empty(lengths.sum(), np.int64)
        n_padded = 0
        for members, rows in group_by_length(block_lengths):
            longest = block_lengths[members].max()
            entries = self._rows(owners[members, None], starts[members, None] + np.arange(1 - window, longest))
            self.groups.append(BlockGroup(entries[:, window - 1 :] - len(lengths) * window, entries))
            self.positions[rows] = n_padded + np.flatnonzero(np.arange(longest) < block_lengths[members, None])
            n_padded += len(members) * longest

    def final_entries(self) -> np.ndarray:
        """`[B, window]`: the rows of the table that are each sequence's cache after its last step."""
        return self._rows(np.arange(len(self.lengths))[:, None], self.lengths[:, None] + np.arange(-self.window, 0))

    def _rows(self, sequences: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The table's rows for these times of these sequences. Negative times are in the cache."""
        real_steps = self.offsets[sequences] + np.minimum(times, self.lengths[sequences] - 1)
        return np.where(times < 0, (sequences + 1) * self.window + times, len(self.lengths) * self.window + real_steps)
