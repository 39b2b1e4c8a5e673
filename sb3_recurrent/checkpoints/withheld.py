"""Stand-ins for saved values that could not be read. Each keeps the file's entry, so that saving again loses nothing."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np


class Withheld:
    """Stands in for a value that `predict` may not need. Any use of it raises the error that `load` put off."""

    def __init__(self, entry: Any, refusal: str) -> None:
        self.entry, self.refusal = entry, refusal

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self.refusal)

    __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = __float__ = __array__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # `copy` and `pickle` ask for these.
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return f"<not read: {self.refusal}>"


@dataclass(eq=False)
class TableSchedule:
    """Stands in for a schedule that is code: it draws straight lines between values at equal steps of progress."""

    values: np.ndarray = field(repr=False)
    """From the end of training, where no progress remains, to its start."""
    entry: Any = field(repr=False)

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, table_points(len(self.values)), self.values))


def table_points(n_points: int = 1001) -> np.ndarray:
    return np.arange(n_points) / (n_points - 1)
