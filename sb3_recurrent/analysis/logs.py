"""Reading a run's logs: the files of SB3's `Monitor` and `EvalCallback`. An error names the file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

MONITOR_FILES = "*monitor.csv"
RANKS_FILE = "n_ranks.txt"
"""In the folder of a data-parallel run, whose `Monitor` files list only the first rank's share of the episodes."""
_WORDS = {"true": 1.0, "false": 0.0, "": np.nan}


class Episodes(NamedTuple):
    """Episodes in the order in which they ended."""

    seconds: np.ndarray
    """When each ended, from the start of the run."""
    lengths: np.ndarray
    values: np.ndarray
    """The column that was asked for."""


def visible(files: Iterable[Path]) -> list[Path]:
    """Return the files in order, without the hidden ones that macOS and editors leave."""
    return sorted(file for file in files if not file.name.startswith("."))


def monitor_files(folder: Path) -> list[Path]:
    return visible(folder.glob(MONITOR_FILES))


def read_episodes(folder: Path, column: str = "r") -> Episodes:
    """Merge the `Monitor` files in a folder.

    SB3's reader would take the folder's name for a pattern, and its errors name no file.
    """
    if not (files := monitor_files(folder)):
        raise ValueError(f"{folder} holds no `*monitor.csv`, the file in which `Monitor` lists episodes.")
    starts, rows = [], []
    for file in files:
        with damage_named(file):
            if text := file.read_text(encoding="utf-8-sig", errors="replace").strip():  # A new file is empty for a moment.
                header, _, table = text.partition("\n")
                starts.append(_start_time(header))
                rows += [(starts[-1] + seconds, length, value) for seconds, length, value in _rows(table, column)]
    times, lengths, values = np.reshape(sorted(rows, key=lambda row: row[0]), (-1, 3)).T
    return Episodes(times - min(starts, default=0), lengths, values)


def _start_time(header: str) -> float:
    try:
        return float(json.loads(header.removeprefix("#"))["t_start"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f'line 1 should be like #{{"t_start": 1700000000.0}}, in UTF-8, and is {header[:60]!r}') from None


def _rows(table: str, column: str) -> Iterator[list[float]]:
    """Yield each episode's time, length and value."""
    reader = csv.reader(io.StringIO(table))
    rows = [(reader.line_num + 1, row) for row in reader if any(map(str.strip, row))]
    if not rows:
        return
    names = [name.strip() for name in rows[0][1]]
    if not {"r", "l", "t"} <= set(names):
        raise ValueError(f"line {rows[0][0]} should name the columns r,l,t with commas between, not {names[:9]}")
    if column not in names:
        raise ValueError(f"it has no column `{column}`; give `Monitor` `info_keywords=('{column}',)`")
    positions = [names.index(name) for name in ("t", "l", column)]
    for number, row in rows[1:]:
        if number == rows[-1][0] and (len(row) < len(names) or not row[names.index("t")]):
            return  # A run in progress may have written half a line.
        if len(row) != len(names):
            raise ValueError(f"line {number} has {len(row)} values for {len(names)} columns")
        seconds, length, value = (row[position].strip() for position in positions)
        try:
            yield [float(seconds), float(length), _WORDS[value.lower()] if value.lower() in _WORDS else float(value)]
        except ValueError:
            raise ValueError(f"line {number} should hold numbers such as 1234.5, and is {','.join(row)[:60]!r}") from None


def read_evaluations(folder: Path, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the timestep of each evaluation, and the mean of `key` over its episodes."""
    if not (file := folder / "evaluations.npz").is_file():
        raise ValueError(f"{folder} holds no `evaluations.npz`: the run was never evaluated.")
    with damage_named(file), file.open("rb") as stream, np.load(stream) as log:
        if key == "successes" and key not in log:
            raise ValueError("it has no success rate, since the environment's `info` has no `is_success`")
        return log["timesteps"], log[key].mean(axis=1)


def count_ranks(folder: Path) -> int:
    """Return how many processes trained the run in this folder."""
    with damage_named(file := folder / RANKS_FILE):
        return int(file.read_text(encoding="utf-8-sig")) if file.is_file() else 1


@contextmanager
def damage_named(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage shows as a dozen kinds of exception.
        raise ValueError(f"{file} cannot be read: {str(error).rstrip('.')}. Mend it, or move it away.") from error
