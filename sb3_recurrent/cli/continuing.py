"""Making a resumed run's logs go on where they stopped."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import ResultsWriter

from sb3_recurrent.analysis.logs import damage_named, monitor_files, read_episodes
from sb3_recurrent.checks import warn_user


def rewind_monitors(folder: Path, sizes: dict[str, int], most_steps: float) -> None:
    """Drop the episodes that ended after a model was saved, and any half-written line.

    Args:
        sizes: Each file's size at that time. The zoo and release 0.1 noted none.
        most_steps: How many steps each environment had taken by then, which decides for a file without a size.
    """
    for file in monitor_files(folder):
        with damage_named(file), file.open("r+b") as stream:
            lines = stream.read(sizes.get(file.name, -1)).split(b"\n")[:-1]
            if file.name not in sizes:
                ends = np.cumsum([float(line.split(b",")[1]) for line in lines[2:]])  # After two headers, each is r,l,t.
                lines = lines[: 2 + np.count_nonzero(ends <= most_steps)]
            stream.truncate(sum(len(line) + 1 for line in lines))


def continue_monitors(folder: Path, n_envs: int, monitor_kwargs: dict[str, Any]) -> float:
    """See that each environment has a `Monitor` file to append to, and return the seconds that they have logged."""
    columns = (*monitor_kwargs.get("reset_keywords", ()), *monitor_kwargs.get("info_keywords", ()))
    for file in (folder / f"{index}.monitor.csv" for index in range(n_envs)):
        if not (file.is_file() and file.stat().st_size):  # Appending writes no header.
            ResultsWriter(str(file), {"t_start": time.time()}, columns).close()
    return read_episodes(folder).seconds.max(initial=0)


def continue_evaluations(callback: EvalCallback, folder: Path, steps: int) -> dict[int, float]:
    """Give the callback the evaluations up to `steps`, since it writes its file anew. Returns their means by step."""
    if not (file := folder / "evaluations.npz").is_file():
        return {}
    try:
        with file.open("rb") as stream, np.load(stream) as log:
            kept = {key: log[key][log["timesteps"] <= steps].tolist() for key in log}
        timesteps, results, lengths = kept["timesteps"], kept["results"], kept["ep_lengths"]
    except Exception:  # SB3 writes it in place, so a kill can leave any part of it.
        warn_user(f"{file} is damaged, so the evaluations start afresh.")
        return {}
    callback.evaluations_timesteps, callback.evaluations_results = timesteps, results
    callback.evaluations_length, callback.evaluations_successes = lengths, kept.get("successes", [])
    means = [float(np.mean(returns)) for returns in results]
    return {step: mean for mean, step in sorted(zip(means, timesteps, strict=True))}  # Of two at one step, the higher.


def continue_tensorboard(model: Any, folder: str | None) -> None:
    """Log to the run's own folder. SB3 would take the latest, which may be another run's."""
    if folder:
        model.set_logger(configure(folder, ["stdout", "tensorboard"] if model.verbose else ["tensorboard"]))
