"""What environments have shown and paid, in a ring of rows. It knows nothing of a network, so it is what gets saved.

A row holds one observation, and the action and reward that followed it, if any. Rows are numbered in the order of their
coming, whichever environment they are from, and linked to their neighbours in the episode:

    row       0     1     2     3     4     5
              a0    b0    a1    b1    a2    b2       two environments
    ahead     2     2     2     2     0     0        how far on the observation lies that the action led to
    back      0     0     2     2     2     2        how far back the row lies that the memory read before this one

So each observation is stored once. An episode that is cut off ends with a row that has no action: its final observation.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_recurrent.spaces.actions import ActionAdapter

_FIELD_TYPES: dict[str, Any] = {"rewards": np.float32, "is_first": bool, "is_terminal": bool, "times": np.int64}
_FIELD_TYPES |= {"ahead": np.int32, "back": np.int32}


class Step(NamedTuple):
    """One step of `E` environments. Observations are by key, and a simple space's one key is empty."""

    obs: Mapping[str, np.ndarray]
    starts: np.ndarray
    masks: np.ndarray | None
    actions: np.ndarray
    rewards: np.ndarray
    is_terminal: np.ndarray
    next_obs: Mapping[str, np.ndarray]
    """Where an episode was cut off, its final observation."""


def episode_rows(
    observations: Mapping[str, np.ndarray], per_step: Mapping[str, np.ndarray], is_terminal: bool
) -> dict[str, np.ndarray]:
    """Lay out a whole episode for `Experience.append`. Unless it terminated, it has one more observation than steps."""
    n_steps = len(per_step["rewards"])
    times = np.arange(n_steps + (not is_terminal))
    rows = {name: field[times.clip(max=n_steps - 1)] for name, field in per_step.items()}  # The last row repeats.
    rows |= {f"observations/{key}": part for key, part in observations.items()}
    links = {"times": times, "back": times > 0, "ahead": times < times[-1]}
    return rows | links | {"is_first": times == 0, "is_terminal": (times == n_steps - 1) & is_terminal}


class Experience:
    """The latest `capacity` rows. Row `n` lies at `n % capacity` in each field.

    Args:
        reset_memory: Whether an episode's start clears the memory. If not, `back` and `times` go on across episodes.
    """

    rewards: np.ndarray
    is_first: np.ndarray
    is_terminal: np.ndarray
    times: np.ndarray
    """How many rows the memory has read before each."""
    ahead: np.ndarray
    back: np.ndarray

    def __init__(self, capacity: int, parts: Mapping[str, Any], actions: ActionAdapter, reset_memory: bool) -> None:
        self.capacity, self.end, self.reset_memory = capacity, 0, reset_memory
        self.n_steps = 0
        """How many of the rows have an action."""
        self.observations = {key: np.zeros((capacity, *part.shape), part.dtype) for key, part in parts.items()}
        self.actions = np.zeros((capacity, *actions.stored_space.shape), actions.stored_space.dtype)
        self.masks: np.ndarray | None = None
        """It is made when the first mask comes."""
        for name, dtype in _FIELD_TYPES.items():
            setattr(self, name, np.zeros(capacity, dtype))
        self._last_rows: dict[int, int] = {}
        """Each environment's last row with an action."""

    @staticmethod
    def bytes_per_row(parts: Mapping[str, spaces.Space], actions: ActionAdapter) -> int:
        arrays = [(part.shape or (), part.dtype) for part in (*parts.values(), actions.stored_space)]
        arrays += [((), dtype) for dtype in _FIELD_TYPES.values()]
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays) + sum(actions.choices)

    @property
    def first(self) -> int:
        """The number of the oldest row."""
        return max(self.end - self.capacity, 0)

    def fields(self) -> dict[str, np.ndarray]:
        """Return all the arrays by name."""
        arrays = {f"observations/{key}": part for key, part in self.observations.items()} | {"actions": self.actions}
        arrays |= {name: getattr(self, name) for name in _FIELD_TYPES}
        return arrays if self.masks is None else arrays | {"masks": self.masks}

    # Adding rows.

    def add(self, step: Step, env: int, unknown_time: int) -> int:
        """Store one environment's step, and return its row.

        Args:
            unknown_time: The time of a step in the middle of an episode whose earlier steps are not here.
        """
        mask = None if step.masks is None else step.masks[env]
        row = self._last_rows[env] = self._row_for(env, bool(step.starts[env]), unknown_time)
        place = row % self.capacity
        self._show(row, step.obs, env, mask)
        self.actions[place], self.rewards[place] = step.actions[env].ravel(), step.rewards[env]
        self.is_terminal[place] = step.is_terminal[env]
        if not step.is_terminal[env]:
            following = self._new_row(row, is_first=False)
            self._show(following, step.next_obs, env, mask)  # A final observation has no mask, and so keeps this one.
            self.ahead[place] = following - row
        self.n_steps += 1
        return row

    def break_off(self) -> None:
        """Forget which rows the environments are at, since their next steps do not follow those."""
        self._last_rows = {}

    def append(self, fields: Mapping[str, np.ndarray]) -> None:
        """Add whole rows, given as `fields` gives them. Their links must stay among them."""
        n_rows = len(fields["rewards"])
        if "masks" in fields:
            self._make_masks(fields["masks"].shape[1])
        places = np.arange(self.end, self.end + n_rows)[-self.capacity :] % self.capacity
        for name, stored in self.fields().items():
            stored[places] = fields[name][-self.capacity :] if name in fields else True  # Without masks, all is legal.
        self.end += n_rows
        self.n_steps = int(np.count_nonzero(self.ahead) + np.count_nonzero(self.is_terminal))

    def _row_for(self, env: int, is_first: bool, unknown_time: int) -> int:
        """Return the row of the observation that an environment is at. Within an episode, the last step has made it."""
        last = self._last_rows.get(env, -1)
        is_known = last >= self.first
        if is_known and not is_first and self.ahead[last % self.capacity]:
            return last + int(self.ahead[last % self.capacity])
        row = self._new_row(last if is_known and not self.reset_memory else None, is_first=True)
        if not (is_first or self.back[row % self.capacity]):
            self.times[row % self.capacity] = unknown_time
        return row

    def _new_row(self, previous: int | None, is_first: bool) -> int:
        row, place = self.end, self.end % self.capacity
        self.n_steps -= bool(self.ahead[place] or self.is_terminal[place])
        self.times[place] = 0 if previous is None else self.times[previous % self.capacity] + 1
        self.back[place] = 0 if previous is None else row - previous
        self.ahead[place], self.is_terminal[place], self.is_first[place] = 0, False, is_first
        self.actions[place] = self.rewards[place] = 0
        self.end += 1
        return row

    def _show(self, row: int, obs: Mapping[str, np.ndarray], env: int, mask: np.ndarray | None) -> None:
        for key, stored in self.observations.items():
            stored[row % self.capacity] = obs[key][env]
        if mask is not None:
            self._make_masks(len(mask))
        if self.masks is not None:
            self.masks[row % self.capacity] = True if mask is None else mask

    def _make_masks(self, n_options: int) -> None:
        if self.masks is None:
            self.masks = np.zeros((self.capacity, n_options), bool)
            self.masks[: self.end] = True

    # Following the links.

    def has_action(self, rows: np.ndarray) -> np.ndarray:
        places = rows % self.capacity
        return (self.ahead[places] > 0) | self.is_terminal[places]

    def steps_from(self, first_row: int) -> np.ndarray:
        """Return the rows from `first_row` on that have an action."""
        rows = np.arange(max(first_row, self.first), self.end)
        return rows[self.has_action(rows)]

    def present_rows(self) -> np.ndarray:
        """Return the rows that the environments' last steps led to. The next steps may give them their actions."""
        last = np.array([row for row in self._last_rows.values() if row >= self.first], np.int64)
        return (last + self.ahead[last % self.capacity])[self.ahead[last % self.capacity] > 0]

    def starts_run(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Return whether each row begins a *run*. Episodes are cut into runs at every `length` steps of the memory."""
        places = rows % self.capacity
        return self.has_action(rows) & ((self.times[places] % length == 0) | self.is_first[places])

    def runs_from(self, firsts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows `[B, length + 1]` that follow from `firsts` on, and which of them are steps of the same run."""
        columns = [firsts]
        for _ in range(length):
            columns.append(columns[-1] + self.ahead[columns[-1] % self.capacity])
        rows = np.stack(columns, axis=1)
        n_left = length - self.times[firsts % self.capacity] % length
        is_new = np.diff(rows, axis=1, prepend=-1) > 0  # After an episode's end, its last row repeats.
        return rows, is_new & self.has_action(rows) & (np.arange(length + 1) < n_left[:, None])

    def rows_before(self, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `counts` rows that the memory read before each of `rows`, as `[B, T]` and which of those are there.

        The rows lie at the right, and the earliest repeats to their left. It may be one that the ring has lost.
        """
        columns = [rows]
        for _ in range(counts.max(initial=1)):
            columns.append(columns[-1] - self.back.take(columns[-1] % self.capacity))
        chain = np.stack(columns[::-1], axis=1)
        earliest = np.take_along_axis(chain, len(columns) - 1 - counts[:, None], axis=1)
        chain = np.maximum(chain, earliest)
        return chain[:, :-1], np.diff(chain, axis=1) > 0
