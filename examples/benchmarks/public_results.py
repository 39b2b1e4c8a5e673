"""The result files of the public benchmarks: a small one for each run."""

import json
import re
from pathlib import Path
from typing import Any

from public_experiments import Row

FOLDER = Path(__file__).parent / "results" / "public"
TIMING = "timing"


def path_of(task: str, learner: str, run: int | str) -> Path:
    """`run` is a seed, or `TIMING`."""
    return FOLDER / task / f"{re.sub(r'[ ,=]+', '-', learner)}.{run}.json"


def write(path: Path, result: dict[str, Any]) -> None:
    """Whole or not at all, so that an interrupted run is made again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(result) + "\n")
    draft.replace(path)


def results_of(row: Row) -> list[dict[str, Any]]:
    paths = (path_of(row.task, row.learner, seed) for seed in range(row.n_seeds))
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def steps_per_second(row: Row) -> float | None:
    path = path_of(row.task, row.learner, TIMING)
    if not path.exists():
        return None
    timing = json.loads(path.read_text())
    return timing["steps"] / timing["seconds"]
