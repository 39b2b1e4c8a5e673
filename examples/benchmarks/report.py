"""The manual's tables and pictures. Every record is in a table: one that fits none is an error."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean, mean, median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from examples.benchmarks.records import ROOT, Record, Records
from examples.benchmarks.rounds import CHECKOUT
from examples.benchmarks.suites import ABLATIONS, CARTPOLE, NEW_SEEDS, PENDULUM, SUITES
from examples.benchmarks.tasks import POPGYM_EASY, POPGYM_HARDER
from examples.benchmarks.timing import TIMINGS
from examples.benchmarks.workloads import WORKLOADS

PAGES, IMAGES = (ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "ablations.md"), ROOT / "docs" / "images"
BSUITE_PASS_MARK = 0.625
LOST = 0.1
_SECTION = re.compile(r"(<!-- (\w+) -->).*?\1", re.DOTALL)
Cells = dict[tuple[str, str], list[Record]]


def cells_of(suite: str, records: Records) -> Cells:
    """Return a suite's records by task and learner."""
    cells: Cells = {(task, learner): [] for task, learner, _ in SUITES.get(suite, [])}
    for record in sorted(records.read(suite), key=lambda record: record.get("seed", 0)):
        key = record["task"], record["learner"]
        if suite in SUITES and key not in cells:
            raise ValueError(f"{suite}.jsonl has a run of {key}, which the suite lacks. Add it to suites.py.")
        if (cell := cells.setdefault(key, [])) and cell[0]["settings"] != record["settings"]:
            raise ValueError(f"{suite}.jsonl has runs of {key} with different settings. Delete the older ones.")
        cell.append(record)
    return cells


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (heading, *rows))
    return "\n".join([first, "|---" * len(heading) + "|", *rest])


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2f}"


def scores(runs: list[Record], field: str = "score") -> str:
    """Return the mean in bold, then each seed's figure."""
    if not runs:
        return "Not run"
    values = [run[field] for run in runs]
    figures = [number(value) for value in values]
    each = ", ".join(figures) if len(set(figures)) > 1 else f"all {len(figures)}"
    return f"**{number(mean(values))}**" + (f" ({each})" if len(values) > 1 else "")


def means(cells: Cells) -> dict[str, float] | None:
    """Return each task's mean score, if all have one."""
    return {task: mean(run["score"] for run in runs) for (task, _), runs in cells.items()} if all(cells.values()) else None


def popgym(cells: Cells, _: Records) -> str:
    rows = [[task, scores(runs), *map(number, POPGYM_EASY[task])] for (task, _), runs in cells.items()]
    heading = ["Task", "`auto`, 1M steps", "Paper's GRU, 15M", "Paper's best, 15M"]
    if not (ours := means(cells)):
        return table(heading, rows)
    figures = np.mean([[score, *POPGYM_EASY[task]] for task, score in ours.items()], axis=0)
    rows.append(["Mean", f"**{number(figures[0])}**", *map(number, figures[1:])])
    n_level = sum(score >= POPGYM_EASY[task][0] - 0.02 for task, score in ours.items())
    return (
        f"{table(heading, rows)}\n\n`auto` is above the paper's GRU, or within 0.02 of it, on {n_level} of {len(ours)} tasks."
    )


def popgym_harder(cells: Cells, _: Records) -> str:
    rows = ([task, scores(runs), number(POPGYM_HARDER[task])] for (task, _), runs in cells.items())
    return table(["Task", "`auto`, 2M steps", "Paper's best, 15M"], rows)


def bsuite(cells: Cells, _: Records) -> str:
    def passed(runs: list[Record]) -> str:
        return f"{sum(run['training_score'] > BSUITE_PASS_MARK for run in runs)} of {len(runs)}"

    rows = ([task, scores(runs, "training_score"), passed(runs), scores(runs)] for (task, _), runs in cells.items())
    return table(["Task", "Right in training", "Seeds that pass", "Right at the end"], rows)


def tuning(cells: Cells, _: Records) -> str:
    text = table(["Task", "Score"], ([task, scores(runs)] for (task, _), runs in cells.items()))
    if not (ours := means(cells)):
        return text
    runs = [run for cell in cells.values() for run in cell]
    n_lost = sum(run["score"] < max(point for point in run["curve"] if point is not None) - LOST for run in runs)
    return (
        f"{text}\n\nThe mean over the tasks is **{number(mean(ours.values()))}**. "
        f"Of the {len(runs)} runs, {n_lost} ended more than {LOST} below the best point of its curve."
    )


def ablation(cells: Cells, records: Records) -> str:
    def average_and_fall(runs: list[Record]) -> list[str]:
        curves = [np.array([point for point in run["curve"] if point is not None]) for run in runs]
        falls = [(np.maximum.accumulate(curve) - curve).max() for curve in curves]
        return [number(mean(map(mean, curves))), number(mean(falls))] if runs else ["", ""]

    baselines = [cell for suite in ("tuning", "delayed", "popgym", "real") for cell in cells_of(suite, records).items()]
    whole, rows = {task: runs for (task, learner), runs in [*baselines, *cells.items()] if learner not in ABLATIONS}, []
    for task in dict.fromkeys(task for task, _ in cells):
        changed = {learner: runs for (theirs, learner), runs in cells.items() if theirs == task and learner in ABLATIONS}
        for change, runs in {"None": whole[task], **changed}.items():
            rows.append([task if change == "None" else "", change, scores(runs), *average_and_fall(runs)])
    return table(["Task", "Change to `auto`", "Score", "Curve's mean", "Deepest fall"], rows)


def learning(cells: Cells, _: Records) -> str:
    def budget_and_time(runs: list[Record]) -> list[str]:
        if not runs:
            return ["", ""]
        return [f"{runs[0]['settings']['n_timesteps'] / 1000:,.0f}k", f"{median(run['cpu_seconds'] for run in runs):,.0f}"]

    rows = ([task, learner, scores(runs), *budget_and_time(runs)] for (task, learner), runs in cells.items())
    return table(["Task", "Learner", "Score", "Steps", "Seconds"], rows)


def leads(cells: Cells, task: str, learner: str) -> list[float]:
    """Return the first contestant's value over this one's, in each round that timed both."""
    first = {record["round"]: record["value"] for record in next(runs for key, runs in cells.items() if key[0] == task)}
    return [first[record["round"]] / record["value"] for record in cells[task, learner] if record["round"] in first]


def rates(cells: Cells, _: Records) -> str:
    rows, seen = [], set()
    for (task, learner), samples in cells.items():
        ratios = leads(cells, task, learner)
        lead = f"**{median(ratios):.2f}** ({min(ratios):.1f} to {max(ratios):.1f})" if task in seen else ""
        peaks = [sample["peak_mib"] for sample in samples if "peak_mib" in sample]
        peak = [f"{max(peaks):,.0f}"] if peaks else []
        rows.append(["" if task in seen else task, learner, number(median(it["value"] for it in samples)), lead, *peak])
        seen.add(task)
    return table(["Workload", "Contestant", "Steps a second", "First row's lead", "Peak MiB"][: len(rows[0])], rows)


def speed(cells: Cells, records: Records) -> str:
    by_peer = defaultdict(list)
    for task, learner in cells:
        if task in WORKLOADS and learner in ("sb3-contrib", CHECKOUT):
            by_peer[learner].append(median(leads(cells, task, learner)))
    summaries = [
        f"The lead over `{peer}` has a geometric mean of **{geometric_mean(values):.2f}** on {len(values)} workloads."
        for peer, values in by_peer.items()
    ]
    return f"{rates(cells, records)}\n\n{' '.join(summaries)}".strip()


def race(cells: Cells, _: Records) -> str:
    def seconds(runs: list[Record]) -> str:
        return ", ".join("not reached" if run["value"] is None else f"{run['value']:.0f}" for run in runs)

    return table(["Task", "Contestant", "Seconds of each seed"], ([*key, seconds(runs)] for key, runs in cells.items()))


def grid(cells: Cells, _: Records) -> str:
    """Return the medians, with a row for each task and a column for each contestant."""
    tasks, learners = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    medians = {key: f"{median(sample['value'] for sample in samples):,.0f}" for key, samples in cells.items()}
    return table(["", *learners], ([task, *(medians.get((task, learner), "") for learner in learners)] for task in tasks))


LAYOUTS = {
    **dict.fromkeys(SUITES, learning),
    **dict.fromkeys(TIMINGS, grid),
    **{layout.__name__: layout for layout in (popgym, popgym_harder, bsuite, tuning, ablation, speed, race)},
    **dict.fromkeys(["simulators", "pufferlib", "gpu", "growth", "scaling"], rates),
}


def section(suite: str, records: Records) -> str:
    """Return a suite's table, and a line that says where its records come from."""
    cells = cells_of(suite, records)
    if not (runs := [run for cell in cells.values() for run in cell]):
        return f"The suite `{suite}` has not been run."
    commits = ", ".join(dict.fromkeys(run["commit"] for run in runs))
    machines = " or ".join(dict.fromkeys(re.sub(r"\(R\)| Processor| @ \S+", "", run["machine"]) for run in runs))
    n_warned = sum(bool(run.get("warnings")) for run in runs)
    warned = f" `learn` gave a warning in {n_warned} of {len(runs)} runs." if n_warned else ""
    mark = "†" if any(cell.seeds.start == NEW_SEEDS.start for cell in SUITES.get(suite, [])) else ""
    return f"{LAYOUTS[suite](cells, records)}\n\n*Suite `{suite}`{mark}, at commit {commits}, on {machines}.{warned}*"


def with_tables(page: str, records: Records) -> str:
    """Return the page with each suite's section between the two comments that name it."""
    return _SECTION.sub(lambda found: f"{found[1]}\n\n{section(found[2], records)}\n\n{found[1]}", page)


def draw(panel: Axes, title: str, curves: dict[str, list[Record]], by_time: bool) -> None:
    """Draw each seed's training curve faintly, and their mean boldly."""
    for index, (label, runs) in enumerate(curves.items()):
        if not runs:
            continue
        y, seconds = (np.array([run[field] for run in runs], float) for field in ("curve", "curve_seconds"))
        steps = np.linspace(0, runs[0]["settings"]["n_timesteps"] / 1000, y.shape[1] + 1)[1:]
        known = ~np.isnan(y).any(axis=0)
        x, y = (seconds / 60 if by_time else np.broadcast_to(steps, y.shape))[:, known], y[:, known]
        panel.plot(x.T, y.T, color=f"C{index}", alpha=0.25, linewidth=0.7)
        panel.plot(x.mean(axis=0), y.mean(axis=0), color=f"C{index}", linewidth=2.2, label=label)
    panel.set(title=title, xlabel="Minutes on one core" if by_time else "Thousands of steps", xlim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)


def picture(name: str, cells: Cells, panels: list[tuple[str, bool]]) -> None:
    """Draw a panel for each task, against time or against steps, once every learner has a run."""
    if not all(cells.values()):
        return
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for panel, (task, by_time) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        curves = {learner: runs for (theirs, learner), runs in cells.items() if theirs == task}
        draw(panel, re.sub(r"NoVel.*", " without velocities", task), curves, by_time)
    figure.axes[0].set_ylabel("Return in training")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3)
    figure.savefig(IMAGES / f"{name}.png", dpi=100)


def rewrite_manual(records: Records) -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), records), encoding="utf-8")
    picture("zoo", cells_of("zoo", records), [(CARTPOLE, True), (PENDULUM, True)])
    picture("algorithms", cells_of("algorithms", records), [(CARTPOLE, False), (CARTPOLE, True)])
