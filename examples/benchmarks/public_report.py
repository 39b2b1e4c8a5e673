"""Tables and plots from the result files of the public benchmarks."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from public_experiments import MINIGRID, OURS, PEER, PPO, STACKED, SUITES, Row
from public_results import results_of, steps_per_second
from scipy import stats

IMAGES = Path(__file__).parents[2] / "docs" / "images"
COLOURS = {OURS: "C0", PEER: "C1", STACKED: "C2", PPO: "C7"}


def short_name(task: str) -> str:
    return task.removeprefix("popgym-").rpartition("-v")[0]


def with_interval(scores: Sequence[float], digits: int) -> str:
    """The mean, and half the width of Student's 95% interval for it."""
    text = f"{np.mean(scores):.{digits}f}"
    if len(scores) < 2:
        return text
    return f"{text} ± {stats.t.ppf(0.975, len(scores) - 1) * np.std(scores, ddof=1) / math.sqrt(len(scores)):.{digits}f}"


def cell(row: Row) -> str:
    scores = [result["rewarded" if row.task == MINIGRID else "return"] for result in results_of(row)]
    if not scores:
        return "Not run"
    digits = 0 if "NoVel" in row.task else 2
    each = ", ".join(f"{score:.{digits}f}" for score in scores)
    return f"**{with_interval(scores, digits)}** ({each if len(scores) > 1 else 'one seed'})"


def table(rows: list[Row]) -> str:
    """Tasks against learners, with the more numerous of the two down the side."""
    cells = {(short_name(row.task), row.learner): cell(row) for row in rows}
    side, top = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    if len(side) < len(top):
        side, top, cells = top, side, {(learner, task): text for (task, learner), text in cells.items()}
    lines = [["", *top], *([name, *(cells.get((name, heading), "Not run") for heading in top)] for name in side)]
    heading, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([heading, "|---" * len(lines[0]) + "|", *body])


def draw_curve(panel: Axes, row: Row, steps_per_unit: float | None) -> None:
    """The seeds' mean training return, in a band from the worst seed to the best."""
    if not (results := results_of(row)) or steps_per_unit is None:
        return
    curves = np.array([result["curve"] for result in results], float)
    x = (np.arange(curves.shape[1]) + 0.5) / curves.shape[1] * results[0]["budget"] / steps_per_unit
    known = ~np.isnan(curves).any(axis=0)
    x, curves, colour = x[known], curves[:, known], COLOURS[row.learner]
    panel.plot(x, curves.mean(axis=0), color=colour, label=row.learner)
    panel.fill_between(x, curves.min(axis=0), curves.max(axis=0), color=colour, alpha=0.15, linewidth=0)


def plot(rows: list[Row], path: Path, against_time: bool = False) -> None:
    tasks = list(dict.fromkeys(row.task for row in rows))
    shape = math.ceil(len(tasks) / 3), min(len(tasks), 3)
    figure = Figure(figsize=(1.5 + 2.9 * shape[1], 0.4 + 2.5 * shape[0]), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(*shape, squeeze=False).flat, strict=False))
    for row in rows:
        draw_curve(panels[row.task], row, steps_per_second(row) if against_time else 1000)
    for task, panel in panels.items():
        panel.set_title(short_name(task), fontsize="medium")
        panel.set(xlabel="Seconds" if against_time else "Thousands of steps", xscale="log" if against_time else "linear")
        panel.tick_params(which="minor", labelbottom=False)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Training return", fontsize="medium")
    figure.legend(*panels[tasks[0]].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def report(suite: str) -> None:
    rows = SUITES[suite]
    print(f"\n{suite}\n\n{table(rows)}")
    if all(row.learner in COLOURS for row in rows):
        plot(rows, IMAGES / f"{suite}.png")
    if suite == "novel":
        plot(rows, IMAGES / "novel_wall_time.png", against_time=True)
        for row in rows:
            if rate := steps_per_second(row):
                print(f"{short_name(row.task)}, {row.learner}: {rate:,.0f} steps/s")
