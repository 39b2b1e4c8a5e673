"""Saving a run so that it can go on from its newest model, however it ended, with logs that go on where they stopped."""

import glob
import io
import json
import math
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import filelock
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import ResultsWriter

from sb3_recurrent.algorithms.off_policy import RecurrentOffPolicyAlgorithm
from sb3_recurrent.analysis.logs import damage_named, monitor_files, read_episodes
from sb3_recurrent.checkpoints.other_files import write_statistics
from sb3_recurrent.checks import warn_user
from sb3_recurrent.cli.buffers import BUFFER_FILE
from sb3_recurrent.cli.runs import statistics_file
from sb3_recurrent.cli.signals import StopSignals
from sb3_recurrent.files import write_file
from sb3_recurrent.pickles import limits

LOCK_FILE = ".lock"
_SHORTEST_PAUSE = 5.0
"""Seconds between the checkpoints that replace each other."""
_SHARE_OF_TIME = 0.01


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system takes back even from a killed process."""
    lock = filelock.FileLock(folder / LOCK_FILE, timeout=0, fallback_to_soft=False, preserve_lock_file=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OSError(f"Another process is training in {folder}. Wait for it, or end it.") from None
    except OSError:
        pass  # Some network file systems have no locks. A marker file instead would outlive a killed job, and block its rerun.
    try:
        yield
    finally:
        lock.release()


class Saved(NamedTuple):
    steps: int
    path: Path


class Saves:
    """The models in a run's folder, with notes on the best one's return and on how long the logs were at each save."""

    def __init__(self, folder: Path, env_name: str) -> None:
        self.folder, self.final, self.best = folder, folder / f"{env_name}.zip", folder / "best_model.zip"
        self.buffer = folder / BUFFER_FILE
        self._notes_file = folder / env_name / "saves.json"

    def newest(self) -> Saved | None:
        """Return the readable model that has trained longest, or `None` if there is no model.

        Of equals it is the first below. The last two kinds are saved during a rollout, and lack the update that follows it.
        """
        patterns = ["checkpoint_*_steps.zip", glob.escape(self.final.name), "finished_*_steps.zip"]
        patterns += ["rl_model_*_steps.zip", self.best.name]
        paths = [path for pattern in patterns for path in self.folder.glob(pattern)]
        readable = [Saved(steps, path) for path in paths if (steps := _steps_in(path)) is not None]
        if paths and not readable:
            raise ValueError(f"No model in {self.folder} can be read. Restore one, or delete them to start the run again.")
        return max(readable, key=lambda saved: saved.steps, default=None)

    def final_steps(self) -> int:
        return _steps_in(self.final) or 0

    def has_finished_once(self) -> bool:
        """Return whether the final model reached the total that it was trained for, whatever the settings say by now."""
        return 0 < (_steps_in(self.final, "_total_timesteps") or 0) <= self.final_steps()

    def save_final(self, model: Any) -> None:
        try:
            self._prepare(model, self.final)
            self._save_buffer(model)
        finally:
            _save(model, self.final)
        self._remove_checkpoints()

    def save_checkpoint(self, model: Any, is_kept: bool) -> None:
        """Save under the zoo's name; or, unless it `is_kept`, in place of the previous checkpoint."""
        prefix, ending = "rl_model" if is_kept else "checkpoint", f"{model.num_timesteps}_steps"
        path = self.folder / f"{prefix}_{ending}.zip"
        self._save_in_training(model, path)
        if not is_kept:
            self._remove_checkpoints(but=ending)

    def save_best(self, model: Any, mean_return: float) -> None:
        self._save_in_training(model, self.best)
        self._write_notes(self._notes() | {"best": {"steps": model.num_timesteps, "mean_return": mean_return}})
        if (normalizer := model.get_vec_normalize_env()) and not self.final.exists():
            write_statistics(statistics_file(self.final), normalizer)  # The zoo's `enjoy` looks nowhere else.

    def keep_final(self) -> None:
        """Keep a copy of the final model, before more training replaces it."""
        self._keep(self.final, "finished")

    def return_to_beat(self, evaluations: dict[int, float]) -> float:
        """Return the best model's mean return, from the notes or from `evaluations`, which gives means by step.

        If neither has it, the next evaluation replaces that model, so a copy is kept.
        """
        if (steps := _steps_in(self.best)) is None:
            return -math.inf
        match self._notes().get("best"):
            case {"steps": noted_steps, "mean_return": float(mean_return)} if noted_steps == steps:
                return mean_return
        if steps in evaluations:
            return evaluations[steps]
        warn_user(f"The return of {self.best} is lost. That model is kept as {self._keep(self.best, 'best')}.")
        return -math.inf

    def log_sizes(self, steps: int) -> dict[str, int]:
        """Return the size of each `Monitor` file when the model of this many steps was saved, if that was noted."""
        return self._notes().get("log_sizes", {}).get(str(steps), {})

    def tensorboard_folder(self, root: str) -> str | None:
        """Return the folder that the run has logged to, if it lies under `root` and still holds a log."""
        folder = Path(str(self._notes().get("tensorboard")))
        is_there = folder.resolve().is_relative_to(Path(root).resolve()) and any(folder.glob("events.out.tfevents.*"))
        return str(folder) if is_there else None

    def _keep(self, path: Path, prefix: str) -> Path | None:
        """Copy a model and its statistics to a name that nothing replaces, and return it."""
        if (steps := _steps_in(path)) is None:
            return None
        kept = self.folder / f"{prefix}_{steps}_steps.zip"
        if statistics_file(path).is_file():
            write_file(statistics_file(kept), statistics_file(path).read_bytes())
        write_file(kept, path.read_bytes())
        return kept

    def _save_in_training(self, model: Any, path: Path) -> None:
        """Save a model with the buffer, since the run may go on from any. A disk may have room for the model alone."""
        self._prepare(model, path)
        try:
            self._save_buffer(model)
        except OSError as error:
            warn_user(f"Training goes on without a new copy of the replay buffer: {error}")
        _save(model, path)

    def _save_buffer(self, model: Any) -> None:
        """Save our own kind of buffer. That comes before the model, so that no model counts steps that the file lacks."""
        if isinstance(model, RecurrentOffPolicyAlgorithm):
            model.save_replay_buffer(self.buffer)

    def _prepare(self, model: Any, path: Path) -> None:
        """Write what a model needs beside it. That comes first, so that a model's file is never there without it."""
        if normalizer := model.get_vec_normalize_env():
            write_statistics(statistics_file(path), normalizer)
        notes = self._notes()
        earlier = notes.get("log_sizes", {})
        needed = {str(_steps_in(saved)) for saved in (self.final, self.best)}
        needed |= {saved.name.split("_")[-2] for saved in self.folder.glob("*_steps.zip")}
        sizes = {file.name: file.stat().st_size for file in monitor_files(self.folder)}
        notes["log_sizes"] = {key: earlier[key] for key in earlier.keys() & needed} | {str(model.num_timesteps): sizes}
        if model.tensorboard_log and hasattr(model, "_logger"):
            notes["tensorboard"] = model.logger.dir
        self._write_notes(notes)

    def _notes(self) -> dict[str, Any]:
        try:
            notes = dict(json.loads(self._notes_file.read_bytes()))
            return notes | {"log_sizes": {steps: dict(sizes) for steps, sizes in dict(notes.get("log_sizes", {})).items()}}
        except (FileNotFoundError, ValueError, TypeError):  # Runs of the zoo and of release 0.1 have none.
            return {}

    def _write_notes(self, notes: dict[str, Any]) -> None:
        write_file(self._notes_file, json.dumps(notes).encode())

    def _remove_checkpoints(self, but: str | None = None) -> None:
        for suffix in "zip", "pkl":
            for path in self.folder.glob(f"checkpoint_*_steps.{suffix}"):
                if not path.stem.endswith(f"_{but}"):
                    with suppress(OSError):  # Windows deletes no file that is open elsewhere. The next save tries again.
                        path.unlink()


class Checkpoints(BaseCallback):
    """Saves a checkpoint between rollouts, as often as costs a hundredth of the time, and keeps only the newest.

    Args:
        save_freq: If above 0, also save one to keep after every so many calls, as SB3's `CheckpointCallback` does.
    """

    def __init__(self, saves: Saves, signals: StopSignals, save_freq: int) -> None:
        super().__init__()
        self._saves, self._signals, self._save_freq, self._due = saves, signals, save_freq, 0.0
        self._durations: list[float] = []

    def _on_rollout_start(self) -> None:
        if not self.model.num_timesteps or (start := time.monotonic()) < self._due:
            return
        try:
            self._save(is_kept=False)
        except OSError as error:  # The disk may have room again by the end.
            warn_user(f"Training goes on without a new checkpoint: {error}")
        self._durations.append(time.monotonic() - start)
        # The first save also pays for imports, and any may meet a busy disk. Neither should cause a long gap.
        cost = min(self._durations[1:][-3:], default=0)
        self._due = time.monotonic() + max(cost / _SHARE_OF_TIME, _SHORTEST_PAUSE)

    def _on_step(self) -> bool:
        if self._save_freq > 0 and self.n_calls % self._save_freq == 0:
            self._save(is_kept=True)
        return True

    def _save(self, is_kept: bool) -> None:
        with self._signals.held():  # The model, its statistics and the notes belong together.
            self._saves.save_checkpoint(self.model, is_kept)


class SaveBest(BaseCallback):
    """What an `EvalCallback` calls at a new best."""

    def __init__(self, saves: Saves, signals: StopSignals) -> None:
        super().__init__()
        self._saves, self._signals = saves, signals

    def _on_step(self) -> bool:
        with self._signals.held():
            self._saves.save_best(self.model, cast(EvalCallback, self.parent).best_mean_reward)
        return True


def _save(model: Any, path: Path) -> None:
    content = io.BytesIO()  # SB3's own algorithms would write in place, where a kill leaves half a file.
    model.save(content)
    write_file(path, content.getvalue())


def _steps_in(path: Path, attribute: str = "num_timesteps") -> int | None:
    """Return how long a model has trained, or another count of steps; or `None` if its file is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.getinfo("data")
            limits.check_size(member.filename, member.file_size, limits.MAX_DATA_BYTES)
            return int(json.loads(limits.read_member(archive, member))[attribute])
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError):
        warn_user(f"{path} is damaged, so it is passed over.")
        return None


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
