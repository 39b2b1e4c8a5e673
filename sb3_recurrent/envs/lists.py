"""Gymnasium's `Sequence` space, a list of things, as an array of one size."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_recurrent.envs.paths import flatten, leaves

ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_MOST_NUMBERS = 2**22


class PaddedList(spaces.Box):
    """A list of at most `max_entities` things, as a Box with a row for each place.

    A row is a 1, and then the thing's numbers, with each category as a one-hot code. The row of an empty place is all 0.

    Args:
        item_space: The space of one thing.
        is_stacked: Whether the environment gives a Dict's or Tuple's parts as arrays, each with a row for every thing.
    """

    def __init__(self, item_space: spaces.Space, is_stacked: bool, max_entities: int) -> None:
        parts = leaves(item_space).values()
        if not parts or not all(isinstance(part, ARRAY_SPACES) for part in parts):
            raise TypeError(
                f"A Sequence of {item_space} is not supported. A list's things must be Box, Discrete, MultiDiscrete or "
                "MultiBinary, or a Dict or Tuple of those."
            )
        self.item_space, self.is_stacked = item_space, is_stacked
        n_numbers = max_entities * (1 + spaces.flatdim(item_space))
        if n_numbers > _MOST_NUMBERS:
            raise ValueError(
                f"{max_entities:,} things of {item_space} are {n_numbers:,} numbers a step. Lower `max_entities`."
            )
        fits_float32 = all(np.can_cast(part.dtype, np.float32) for part in parts if isinstance(part, spaces.Box))
        dtype = np.float32 if fits_float32 else np.float64
        rows: list[Any] = [spaces.Box(0, 1, (1,)), *map(spaces.flatten_space, parts)]
        low = np.concatenate([row.low for row in rows], dtype=dtype).clip(max=0)
        high = np.concatenate([row.high for row in rows], dtype=dtype).clip(min=0)
        super().__init__(np.tile(low, (max_entities, 1)), np.tile(high, (max_entities, 1)), dtype=dtype)

    @property
    def max_entities(self) -> int:
        return self.shape[0]

    def resized(self, max_entities: int) -> "PaddedList":
        return PaddedList(self.item_space, self.is_stacked, max_entities)

    def pad(self, things: Any, name: str = "The observation") -> np.ndarray:
        """Return one list as a value of this space."""
        columns = [_columns(part, values, name) for part, values in self._by_part(things, name)]
        lengths = sorted(set(map(len, columns)))
        if len(lengths) > 1:
            raise _Misshapen(f"{name} has parts for different numbers of things: {lengths}.")
        if lengths[0] > self.max_entities:
            raise ValueError(
                f"{name} lists {lengths[0]:,} things, but `max_entities` is {self.max_entities:,}. Raise that argument where "
                "the model is built or loaded, and in any `FlattenNestedObservation` of yours. No weight depends on it."
            )
        padded = np.zeros(self.shape, self.dtype)
        padded[: lengths[0], 0], padded[: lengths[0], 1:] = 1, np.concatenate(columns, 1)
        return padded

    def pad_each(self, lists: Any, name: str) -> np.ndarray:
        """Return several lists `[N, *shape]`. Each may be padded already."""
        return np.stack([things if self._is_padded(things) else self.pad(things, name) for things in lists])

    def pad_one_or_each(self, given: Any, name: str) -> np.ndarray:
        """Return a list, or a batch of lists, padded. The things' shape says which of the two it is."""
        if self._is_padded(given):
            return given
        try:
            return self.pad(given, name)
        except _Misshapen as error:
            if not isinstance(given, list | tuple | np.ndarray):
                raise
            try:
                return self.pad_each(given, name)
            except _Misshapen:
                raise error from None

    def _is_padded(self, given: Any) -> bool:
        return isinstance(given, np.ndarray) and given.shape[-2:] == self.shape

    def _by_part(self, things: Any, name: str) -> list[tuple[Any, Any]]:
        """Return each simple part of a thing's space, with its values for all the things."""
        parts, space = leaves(self.item_space), self.item_space
        if not isinstance(things, Collection) or getattr(things, "ndim", 1) == 0:
            raise _Misshapen(f"{name} must be a list of things, each a value of {space}; got {things!r}.")
        if isinstance(space, ARRAY_SPACES):
            return [(space, things)]
        if not len(things):
            return [(part, []) for part in parts.values()]
        try:
            items = [flatten(space, item) for item in ([things] if self.is_stacked else things)]
        except ValueError as error:
            raise _Misshapen(f"{name} does not list values of its space. {error}") from None
        if (isinstance(things, Mapping) and not self.is_stacked) or any(item.keys() != parts.keys() for item in items):
            form = "an array for each of the parts" if self.is_stacked else "a list of things, each with the parts"
            raise _Misshapen(f"{name} must be {form} {list(parts)}.")
        return [(part, items[0][key] if self.is_stacked else [item[key] for item in items]) for key, part in parts.items()]


class _Misshapen(ValueError):
    """A value is not one list of the space's things."""


def _columns(space: Any, values: Any, name: str) -> np.ndarray:
    """Return the values of `n` things in a simple space as `[n, width]`."""
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        raise _Misshapen(f"{name} must list things of one shape, each a value of {space}.") from None
    if array.shape == (0,):
        return np.zeros((0, spaces.flatdim(space)))
    if array.ndim == 0 or array.shape[1:] != space.shape:
        raise _Misshapen(f"{name} lists things of the shape {array.shape[1:]}, but their space is {space}.")
    array = array.reshape(len(array), int(np.prod(space.shape)))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return array.astype(space.dtype)
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    options = array - np.ravel(space.start)
    codes = np.concatenate([options[:, column, None] == np.arange(n) for column, n in enumerate(counts)], 1)
    is_unknown = codes.sum(1) < len(counts)
    if is_unknown.any():
        raise ValueError(f"{name} lists {np.asarray(values)[is_unknown][0]}, which {space} does not allow.")
    return codes
