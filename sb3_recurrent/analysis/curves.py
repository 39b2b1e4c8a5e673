"""Learning curves from the logs of SB3's `Monitor` and `EvalCallback`."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_recurrent.analysis.figures import LITERAL, add_legends, new_panels, saved, wrapped
from sb3_recurrent.analysis.logs import count_ranks, read_episodes, read_evaluations
from sb3_recurrent.checks import choice, count, number, warn_user
from sb3_recurrent.extras import require

Folders = Sequence[str | os.PathLike]


class _Quantity(NamedTuple):
    label: str
    monitor_column: str
    evaluation_key: str


X_AXES = {"steps": "environment steps", "episodes": "episodes", "time": "minutes"}
Y_AXES = {
    "reward": _Quantity("return", "r", "results"),
    "length": _Quantity("episode length", "l", "ep_lengths"),
    "success": _Quantity("success rate", "is_success", "successes"),
}
_N_POINTS = 400
_MOST_COLUMNS = 3
_N_COLOURS = 10
_DASHES = ["-", "--", ":", "-."]


def plot_learning_curves(
    runs: Mapping[str, Mapping[str, Folders]],
    path: str | os.PathLike | None = None,
    *,
    window: int = 100,
    x_axis: str = "steps",
    y_axis: str = "reward",
    evaluations: bool = False,
    reference: float | Mapping[str, float] | None = None,
) -> Any:
    """Draw each curve as the mean of its runs, in a band from the lowest run to the highest. Returns the matplotlib figure.

    Args:
        runs: `{panel's title: {curve's label: [a folder for each seed]}}`.
        path: Where to save the figure.
        window: Each run is first averaged over its last `window` episodes.
        x_axis: `"steps"`, `"episodes"` or `"time"`.
        y_axis: `"reward"`, `"length"` or `"success"`.
        evaluations: Read `EvalCallback`'s `evaluations.npz`, which is not smoothed, instead of the training episodes.
        reference: A level to draw as a horizontal line in every panel, such as a baseline's return; or `{label: level}`.
    """
    window, x_axis = count("window", window), choice("x_axis", x_axis, X_AXES)
    quantity = Y_AXES[choice("y_axis", y_axis, Y_AXES)]
    if evaluations and x_axis != "steps":
        raise ValueError(f"Evaluations are logged by steps only, so the x axis cannot be {x_axis!r}.")
    _check_nesting(runs)
    levels = _levels(reference)

    def read(folder: Path) -> tuple[np.ndarray, np.ndarray]:
        return (
            read_evaluations(folder, quantity.evaluation_key) if evaluations else _episodes(folder, quantity, x_axis, window)
        )

    n_columns = min(len(runs), _MOST_COLUMNS)
    n_rows = math.ceil(len(runs) / n_columns)
    figure, panels = new_panels(n_rows, n_columns, (1.4 + 5 * n_columns, 3.4 * n_rows))
    labels = list(dict.fromkeys(label for curves in runs.values() for label in curves))
    for panel, (title, curves) in zip(panels, runs.items(), strict=False):
        for label, folders in curves.items():
            seeds = {folder: read(folder) for folder in map(Path, folders)}
            _draw_curve(panel, *_on_one_grid(seeds), label, labels.index(label))
        for index, (label, level) in enumerate(levels.items()):
            dashes = (0, (6, 2, *[1, 2] * index))
            panel.axhline(level, color="0.25", linewidth=1, linestyle=dashes).set_label(label)
        y_label = f"{quantity.label} in " + ("evaluation" if evaluations else f"training,\nmean of {window} episodes")
        panel.set_title(wrapped(title, 50), **LITERAL)
        panel.set(xlabel=X_AXES[x_axis], ylabel=y_label)
        if x_axis != "time":
            panel.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))
        panel.grid(alpha=0.25)
    for unused in panels[len(runs) :]:
        unused.remove()
    add_legends(figure, n_columns)
    return saved(figure, path)


def _draw_curve(panel: Any, x: np.ndarray, y: np.ndarray, label: str, index: int) -> None:
    colour, dashes = f"C{index % _N_COLOURS}", _DASHES[index // _N_COLOURS % len(_DASHES)]
    marker = "o" if x[0] == x[-1] else None  # A single point needs a marker to show.
    (line,) = panel.plot(x, y.mean(axis=0), color=colour, linestyle=dashes, marker=marker)
    line.set_label(f"{label} ({len(y)} runs)" if len(y) > 1 else label)  # `plot` would make up a name for an empty one.
    panel.fill_between(x, y.min(axis=0), y.max(axis=0), color=colour, alpha=0.2, linewidth=0)


def _levels(reference: float | Mapping[str, float] | None) -> dict[str, float]:
    """Return each reference line's level, by its text in the legend."""
    given = {} if reference is None else reference if isinstance(reference, Mapping) else {"reference": reference}
    levels = {label: number("reference", level) for label, level in given.items()}
    return {f"{label} ({level:,.8g})": level for label, level in levels.items()}


def _check_nesting(runs: Any) -> None:
    def is_filled(value: Any, kind: type) -> bool:
        return isinstance(value, kind) and not isinstance(value, str) and bool(value)

    has_curves = is_filled(runs, Mapping) and all(is_filled(curves, Mapping) for curves in runs.values())
    if not (has_curves and all(is_filled(seeds, Sequence) for curves in runs.values() for seeds in curves.values())):
        raise TypeError(f"`runs` must look like `{{'title': {{'label': ['folder', ...]}}}}`, none empty; got {runs!r}.")


def _episodes(folder: Path, quantity: _Quantity, x_axis: str, window: int) -> tuple[np.ndarray, np.ndarray]:
    seconds, lengths, values = read_episodes(folder, quantity.monitor_column)
    if not len(values):
        raise ValueError(f"No episode has ended in {folder}.")
    counts = {"steps": lengths.cumsum(), "episodes": np.arange(1, len(values) + 1)}
    x = seconds / 60 if x_axis == "time" else count_ranks(folder) * counts[x_axis]
    y = require("pandas", "plot").Series(values).rolling(window, min_periods=1).mean().to_numpy()
    first = min(window - 1, len(y) // 20)  # A mean of the very first episodes is only noise.
    return x[first:], y[first:]


def _on_one_grid(runs: dict[Path, tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the runs on one grid, and return `[points]` and `[runs, points]`.

    The grid spans what every run covers, so that the mean is always of the same runs.
    """
    ends = {folder: x[-1] for folder, (x, _) in runs.items()}
    shortest = min(ends, key=ends.__getitem__)
    if ends[shortest] < 0.75 * max(ends.values()):
        warn_user(f"A curve stops where its shortest run does: {shortest}. Leave that out to see the rest.")
    start = min(max(x[0] for x, _ in runs.values()), ends[shortest])
    grid = np.linspace(start, ends[shortest], _N_POINTS)
    return grid, np.stack([np.interp(grid, x, y) for x, y in runs.values()])
