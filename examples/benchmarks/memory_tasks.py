"""Learn the memory tasks, and print the tables of docs/memories.md. Runs that the results file already holds are skipped."""

import argparse
import json
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from memory_experiments import LEARNERS, PLOTTED, SEQUENCE_LENGTHS, TABLES, TASKS, Row
from memory_runs import run

RESULTS = Path(__file__).parent / "results" / "memory_tasks.jsonl"
PLOT = Path(__file__).parents[2] / "docs" / "images" / "sequence_length.png"


def results_of(task: str, learner: str) -> dict[int, dict[str, Any]]:
    results = map(json.loads, RESULTS.read_text().splitlines() if RESULTS.exists() else [])
    return {result["seed"]: result for result in results if (result["task"], result["learner"]) == (task, learner)}


def record_run(task: str, learner: str, seed: int, rerun: bool) -> None:
    if rerun or seed not in results_of(task, learner):
        line = json.dumps({"task": task, "learner": learner, "seed": seed} | run(TASKS[task], LEARNERS[learner], seed))
        print(line, flush=True)
        with RESULTS.open("a") as results:
            print(line, file=results)


def table_line(row: Row) -> str:
    task, by_seed = TASKS[row.task], results_of(row.task, row.learner)
    results = [by_seed[seed] for seed in range(row.n_seeds) if seed in by_seed]
    if not results:
        return f"| {row.task} | {row.learner} | Not run | | |"
    returns, steps = [result["return"] for result in results], [result["steps"] for result in results]
    passed = "" if task.target is None else f"{sum(value >= task.target for value in returns)} of {len(returns)}"
    returns_text = ", ".join(f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}" for value in returns)
    steps_text = f"{median(steps) / 1000:.0f}k" + (f" ({max(steps) / 1000:.0f}k)" if max(steps) > median(steps) else "")
    return f"| {row.task} | {row.learner} | {returns_text} | {passed} | {steps_text} |"


def print_table(name: str) -> None:
    print(f"\n{name}\n\n| Task | Learner | Return, by seed | Passed | Steps: median (most) |\n|---|---|---|---|---|")
    print(*map(table_line, TABLES[name]), sep="\n")


def plot_sequence_lengths() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    panel = figure.subplots()
    for (label, (task, learner)), marker in zip(PLOTTED.items(), "osD", strict=True):
        runs = {n: results_of(task, f"{learner}, sequence_length={n}").values() for n in SEQUENCE_LENGTHS}
        returns = {n: mean(result["return"] for result in results) for n, results in runs.items() if results}
        panel.plot(list(returns), list(returns.values()), marker=marker, alpha=0.8, label=label)
    panel.axhline(0.5, color="grey", linestyle=":", label="Chance")
    panel.axvline(34, color="grey", linestyle="--", label="Episode's length")
    panel.set(xscale="log", xlabel="sequence_length", ylabel="Share of right answers", title="Cue recall, delay 32")
    panel.set_xticks(SEQUENCE_LENGTHS, map(str, SEQUENCE_LENGTHS))
    panel.minorticks_off()
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--one", nargs=3, metavar=("TASK", "LEARNER", "SEED"), help="make this run alone")
    parser.add_argument("--rerun", action="store_true", help="repeat recorded runs too; the latest record counts")
    parser.add_argument("--report", action="store_true", help="train nothing")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.one:
        task, learner, seed = args.one
        if task not in TASKS or learner not in LEARNERS or not seed.isdigit():
            parser.error(f"--one takes one of {list(TASKS)}, one of {list(LEARNERS)}, and a whole number.")
        record_run(task, learner, int(seed), args.rerun)
        return
    for name in args.tables:
        for row in [] if args.report else TABLES[name]:
            for seed in range(row.n_seeds):
                record_run(row.task, row.learner, seed, args.rerun)
        if name == "sequence_length":
            plot_sequence_lengths()
        print_table(name)


if __name__ == "__main__":
    main()
