"""Which parts of an observation are grids, and how each is laid out."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

_MOST_KINDS, _PLACEHOLDER = 256, 1e5
_SMALLEST_SIDE, _SMALLEST_BOARD = 3, 7


class Grid(NamedTuple):
    """The layout of an array of cells: `(height, width)`, with or without an axis of channels."""

    height: int
    width: int
    n_channels: int
    channel_axis: int | None
    """0 or 2; `None` if there is none."""
    kinds: range | None
    """The values that a cell can have, if they are a few whole numbers. They may then name kinds of thing."""

    @classmethod
    def of(cls, space: spaces.Space, channels_last: bool | None = None) -> "Grid | None":
        """Return a space's layout, or `None` if it cannot be a grid.

        Without `channels_last`, two equal sides are the board. If there are none, the channels are the shorter end.
        """
        shape = space.shape or ()
        if len(shape) not in (2, 3) or not all(shape):
            return None
        low, high = bounds_of(space)
        is_few = np.dtype(space.dtype).kind in "biu" and int(np.max(high)) - int(np.min(low)) < _MOST_KINDS
        kinds = range(int(np.min(low)), int(np.max(high)) + 1) if is_few else None
        if isinstance(space, spaces.MultiDiscrete) and not kinds:
            return None
        if len(shape) == 2:
            return cls(shape[0], shape[1], 1, None, kinds)
        first, middle, last = shape
        if channels_last is None:
            channels_last = first == middle or (middle != last and last <= first)
        return cls(first, middle, last, 2, kinds) if channels_last else cls(middle, last, first, 0, kinds)

    @property
    def has_kinds(self) -> bool:
        """Whether its values say more than yes and no."""
        return len(self.kinds or ()) > 2

    def with_channels_last(self, batch: Any) -> Any:
        """Return a batch of arrays or tensors as `[N, height, width, channels]`."""
        if self.channel_axis is None:
            return batch[:, :, :, None]
        return batch.swapaxes(1, 2).swapaxes(2, 3) if self.channel_axis == 0 else batch


def is_surely_grid(space: spaces.Space) -> bool:
    """Return whether a space has kinds, or is a board large enough for a convolution.

    Anything else may be a table with a unit for each column, which statistics that all cells share would erase.
    """
    grid = Grid.of(space)
    if grid is None:
        return False
    short, long = sorted((grid.height, grid.width))
    if grid.has_kinds:
        return short >= _SMALLEST_SIDE
    low, high = (np.unique(bound).astype(float) for bound in bounds_of(space))
    reach = np.abs([*low, *high]).max()
    has_one_unit = len(low) == len(high) == 1 and (reach <= 1 or (short == long and reach < _PLACEHOLDER))
    return short >= _SMALLEST_BOARD and long <= 2 * short and (has_one_unit or grid.channel_axis is not None)


def bounds_of(space: Any) -> tuple[Any, Any]:
    """Return the lowest and the highest values of a Box, MultiBinary or MultiDiscrete space."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    return (0, 1) if isinstance(space, spaces.MultiBinary) else (space.low, space.high)
