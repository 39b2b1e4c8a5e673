"""The manual's tables and pictures. Every record is in a table: one that fits none is an error."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean, mean, median

import numpy as np
from matplotlib.figure import Figure

from examples.benchmarks.records import ROOT, Record, Records
from examples.benchmarks.rounds import CHECKOUT
from examples.benchmarks.suites import ABLATIONS, NEW_SEEDS, SAC_ABLATIONS, SUITES
from examples.benchmarks.tasks import MINATAR, POPGYM_EASY, POPGYM_MEDIUM, PYBULLET, REAL, SAC_BUDGETS
from examples.benchmarks.timing import TIMINGS
from examples.benchmarks.workloads import WORKLOADS

PAGES, IMAGES = (ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "ablations.md"), ROOT / "docs" / "images"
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
    return f"{value:,.0f}" if abs(value) >= 20 else f"{round(value, 2) + 0:.2f}"  # Adding 0 takes the sign off -0.


def scores(runs: list[Record], field: str = "score") -> str:
    """Return the mean in bold, then each seed's figure."""
    if not runs:
        return "Not run"
    values = [run[field] for run in runs]
    figures = [number(value) for value in values]
    if len(set(figures)) == 1:
        figures = ["both" if len(figures) == 2 else f"all {len(figures)}"]
    elif len(figures) > len(NEW_SEEDS):
        figures = [figure if n == 1 else f"{n} at {figure}" for figure, n in Counter(figures).most_common()]
    return f"**{number(mean(values))}**" + (f" ({', '.join(figures)})" if len(values) > 1 else "")


def mean_score(runs: list[Record]) -> float:
    return mean(run["score"] for run in runs)


def seconds(runs: list[Record]) -> str:
    return f"{median(run['cpu_seconds'] for run in runs):,.0f}" if runs else ""


def budget(runs: list[Record]) -> str:
    return f"{runs[0]['settings']['n_timesteps'] / 1000:,.0f}k" if runs else ""


def means(cells: Cells) -> dict[str, float] | None:
    """Return each task's mean score, if all have one."""
    return {task: mean_score(runs) for (task, _), runs in cells.items()} if all(cells.values()) else None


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


def popgym_medium(cells: Cells, _: Records) -> str:
    columns = {task: [cells[task, it] for it in ("auto", "auto, no memory", "random play")] for task in POPGYM_MEDIUM}
    rows = ([task + "†" * (task == "RepeatPreviousMedium"), *map(scores, row)] for task, row in columns.items())
    text = table(["Task", "`auto`, 1M steps", '`memory="none"`', "Random play"], rows)
    if not all(cells.values()):
        return text
    n_above = sum(mean_score(ours) > mean_score(without) for ours, without, _ in columns.values())
    return f"{text}\n\nThe memory gives the higher mean on {n_above} of {len(columns)} tasks."


def pybullet(cells: Cells, records: Records) -> str:
    cells = cells_of("real", records) | cells_of("sac", records) | cells
    ours = {task: [cells[task, "auto"], cells[task, "SAC"]] for task in PYBULLET}
    rows = [[task + "†" * (task in REAL), *map(scores, ours[task]), *map(number, PYBULLET[task])] for task in PYBULLET]
    our_means = [
        f"**{number(mean(map(mean_score, column)))}**" if all(column) else "" for column in zip(*ours.values(), strict=True)
    ]
    rows.append(["Mean", *our_means, *map(number, np.mean(list(PYBULLET.values()), axis=0))])
    return table(["Task", "`auto`, 1M", "SAC, 200k", "PPO with a GRU, 1.5M", "Ni et al., 1.5M", "RESeL, 1.5M"], rows)


def minatar(cells: Cells, _: Records) -> str:
    rows = ([task, scores(runs), str(MINATAR[task])] for (task, _), runs in cells.items())
    return table(["Game", "`auto`, 2M steps", "gymnax's PPO, 10M"], rows)


def sac(cells: Cells, _: Records) -> str:
    rows = []
    for task, n_steps in SAC_BUDGETS.items():
        ours, ppo = cells[task, "SAC"], cells[task, "auto, with SAC's budget"]
        rows.append([task, f"{n_steps // 1000}k", scores(ours), seconds(ours), scores(ppo), seconds(ppo)])
    longer = cells["cartpole", "SAC, for longer"]
    rows.append(["cartpole, for longer", budget(longer), scores(longer), seconds(longer), "", ""])
    return table(["Task", "Steps", "SAC", "Seconds", "PPO's `auto`", "Seconds"], rows)


def tuning(cells: Cells, _: Records) -> str:
    text = table(["Task", "Score"], ([task, scores(runs)] for (task, _), runs in cells.items()))
    if not (ours := means(cells)):
        return text
    runs = [run for cell in cells.values() for run in cell]
    n_lost = sum(run["score"] < max(point for point in run["curve"] if point is not None) - LOST for run in runs)
    return (
        f"{text}\n\nThe mean over the tasks is **{number(mean(ours.values()))}**. "
        f"Of the {len(runs)} runs, {n_lost} ended more than {LOST} below their curve's best point."
    )


def ablation(cells: Cells, records: Records) -> str:
    baselines = [cell for suite in ("tuning", "delayed", "popgym", "real") for cell in cells_of(suite, records).items()]
    return changes(cells, {task: runs for (task, learner), runs in [*baselines, *cells.items()] if learner not in ABLATIONS})


def sac_ablation(cells: Cells, records: Records) -> str:
    return changes(cells, {task: runs for (task, it), runs in (cells_of("sac", records) | cells).items() if it == "SAC"})


def changes(cells: Cells, whole: dict[str, list[Record]]) -> str:
    """Return each task's runs with one ingredient changed, under those of the `whole` agent."""
    rows = []
    for task in dict.fromkeys(task for task, _ in cells):
        changed = {it: runs for (theirs, it), runs in cells.items() if theirs == task and it in ABLATIONS | SAC_ABLATIONS}
        for change, runs in {"Default": whole[task], **changed}.items():
            curves = [mean(point for point in run["curve"] if point is not None) for run in runs]
            names = task if change == "Default" else "", change.removeprefix("SAC, ")
            rows.append([*names, scores(runs), number(mean(curves)) if runs else ""])
    return table(["Task", "Change", "Score", "Curve's mean"], rows)


def learning(cells: Cells, _: Records) -> str:
    rows = [[task, learner, scores(runs), budget(runs), seconds(runs)] for (task, learner), runs in cells.items()]
    heading = ["Task", "Learner", "Score", "Steps", "Seconds"]
    if all(learner == "auto" for _, learner in cells):
        return table([heading[0], "`auto`", *heading[3:]], ([task, *rest] for task, _, *rest in rows))
    return table(heading, rows)


def leads(cells: Cells, task: str, learner: str) -> list[float]:
    """Return the first contestant's value over this one's, in each round that timed both."""
    first = {record["round"]: record["value"] for record in next(runs for key, runs in cells.items() if key[0] == task)}
    return [first[record["round"]] / record["value"] for record in cells[task, learner] if record["round"] in first]


def rates(cells: Cells, _: Records) -> str:
    rows, seen = [], set()
    for (task, learner), samples in cells.items():
        ratios = leads(cells, task, learner)
        lead = f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})" if task in seen else ""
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
    def times(runs: list[Record]) -> str:
        return ", ".join("not reached" if run["value"] is None else f"{run['value']:.0f}" for run in runs)

    return table(["Task", "Contestant", "Seconds of each seed"], ([*key, times(runs)] for key, runs in cells.items()))


def grid(cells: Cells, _: Records) -> str:
    """Return the medians, with a row for each task and a column for each contestant."""
    tasks, learners = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    medians = {key: f"{median(sample['value'] for sample in samples):,.0f}" for key, samples in cells.items()}
    return table(["", *learners], ([task, *(medians.get((task, learner), "") for learner in learners)] for task in tasks))


LAYOUTS = {
    **dict.fromkeys(SUITES, learning),
    **dict.fromkeys(TIMINGS, grid),
    **{layout.__name__: layout for layout in (popgym, popgym_medium, pybullet, minatar, sac, tuning)},
    **{layout.__name__: layout for layout in (ablation, sac_ablation, speed, race)},
    **dict.fromkeys(["simulators", "pufferlib", "gpu", "scaling"], rates),
}


def section(suite: str, records: Records) -> str:
    """Return a suite's table, and a line that says where its records come from."""
    cells = cells_of(suite, records)
    if not (runs := [run for cell in cells.values() for run in cell]):
        return f"The suite `{suite}` has not been run."
    machines = " or ".join(dict.fromkeys(re.sub(r"\(R\)| Processor| @ \S+", "", run["machine"]) for run in runs))
    n_warned = sum(bool(run.get("warnings")) for run in runs)
    warned = f" `learn` gave a warning in {n_warned} of {len(runs)} runs." if n_warned else ""
    mark = "†" if any(cell.seeds[0] == NEW_SEEDS.start for cell in SUITES.get(suite, [])) else ""
    origin = f", on {machines}" if suite in TIMINGS else mark
    return f"{LAYOUTS[suite](cells, records)}\n\n*Suite `{suite}`{origin}.{warned}*"


def with_tables(page: str, records: Records) -> str:
    """Return the page with each suite's section between the two comments that name it."""
    return _SECTION.sub(lambda found: f"{found[1]}\n\n{section(found[2], records)}\n\n{found[1]}", page)


def draw_cheetah(records: Records) -> None:
    """Draw each seed's training curve faintly and their mean boldly, once every learner has a run."""
    cells = cells_of("sac", records) | cells_of("real", records) | cells_of("cheetah", records)
    learners = {
        "RecurrentSAC": "SAC",
        "RecurrentPPO.auto": "auto",
        "sb3-contrib": "sb3-contrib, for robots",
        "auto without memory": "auto, no memory",
    }
    curves = {label: cells["cheetah", learner] for label, learner in learners.items()}
    if not all(curves.values()):
        return
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panel = figure.subplots()
    for index, (label, runs) in enumerate(curves.items()):
        returns = np.array([run["curve"] for run in runs], float)
        steps = np.linspace(0, runs[0]["settings"]["n_timesteps"] / 1000, returns.shape[1] + 1)[1:]
        known = ~np.isnan(returns).any(axis=0)
        label += f", {median(run['cpu_seconds'] for run in runs) / 60:.0f} min"
        panel.plot(steps[known], returns[:, known].T, color=f"C{index}", alpha=0.25, linewidth=0.7)
        panel.plot(steps[known], returns[:, known].mean(0), color=f"C{index}", linewidth=2.2, label=label)
    panel.set(title="HalfCheetah without velocities", xlabel="Thousands of steps", ylabel="Return in training", xlim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(IMAGES / "cheetah.png", dpi=100)


def rewrite_manual(records: Records) -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), records), encoding="utf-8")
    draw_cheetah(records)
