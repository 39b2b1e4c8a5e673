"""How the returns of a run's episodes have developed."""

import itertools
import math
from collections import deque
from collections.abc import Reversible
from typing import Any, NamedTuple

import numpy as np

Episodes = Reversible[dict[str, Any]]
"""SB3's `ep_info_buffer`."""

_FEWEST_EPISODES = 20
_N_RECENT = 3
_COLLAPSED_SHARE = 0.9  # PPO often loses less than this and recovers.
_CLEAR = 4  # Standard errors. Two would not do, since the best of many blocks is a lucky one.


class Block(NamedTuple):
    """The returns of some episodes in a row, and the timestep at which the last had ended."""

    returns: np.ndarray
    timestep: int

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    def error(self, other: "Block") -> float:
        """Return the standard error of the difference between two blocks' means."""
        return math.sqrt(sum(block.returns.var(ddof=1) / len(block.returns) for block in (self, other)))


class ReturnHistory:
    """Gathers returns into blocks of at least 20 episodes, and keeps the first, the best and the last three."""

    def __init__(self, earlier_episodes: Episodes) -> None:
        self.first: Block | None = None
        self.best: Block | None = None
        self.recent: deque[Block] = deque(maxlen=_N_RECENT)
        self.lowest, self.highest, self.n_episodes = math.inf, -math.inf, 0
        self._pending: list[float] = []
        self._newest = next(reversed(earlier_episodes), None)

    def add(self, episodes: Episodes, timestep: int) -> bool:
        """Take in what is new in SB3's `ep_info_buffer`, and return whether that completes a block."""
        new = list(itertools.takewhile(lambda episode: episode is not self._newest, reversed(episodes)))
        self._newest = new[0] if new else self._newest
        returns = [float(episode["r"]) for episode in new if "r" in episode and math.isfinite(episode["r"])]
        self.lowest, self.highest = min([self.lowest, *returns]), max([self.highest, *returns])
        self.n_episodes += len(returns)
        self._pending += returns
        if len(self._pending) < _FEWEST_EPISODES:
            return False
        block, self._pending = Block(np.array(self._pending), timestep), []
        self.first = self.first or block
        self.best = block if self.best is None or block.mean > self.best.mean else self.best
        self.recent.append(block)
        return True

    def has_collapsed(self, began_untrained: bool) -> bool:
        """Return whether each recent block has clearly lost most of the best one's gain over the first.

        A model that began trained has shown no gain, so the size of its best return stands in for that.
        """
        first, best = self.first, self.best
        if first is None or best is None or (began_untrained and best.mean - first.mean <= _CLEAR * best.error(first)):
            return False
        gain = best.mean - first.mean if began_untrained else abs(best.mean)
        least_loss = max(_COLLAPSED_SHARE * gain, float(best.returns.std()))
        return all(best.mean - block.mean > max(least_loss, _CLEAR * best.error(block)) for block in self.recent)

    def could_be_better(self) -> bool:
        """Return whether the last block is no better than the first, or repeats one return although a higher one was seen."""
        first, last = self.first, self.recent[-1]
        is_in_a_rut = np.median(last.returns) == last.returns.max() < self.highest
        return bool(is_in_a_rut or (first is not None and last.mean <= first.mean + 2 * last.error(first)))
