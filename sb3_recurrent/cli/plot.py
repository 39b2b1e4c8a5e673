"""Draw the learning curves of every run under the given folders, with a panel for each environment.

Runs in one folder with the same settings are seeds of one curve: their mean, in a band from the lowest to the highest.
A run on its own is labelled by its name.
"""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sb3_recurrent.analysis.curves import X_AXES, Y_AXES, plot_learning_curves
from sb3_recurrent.analysis.logs import MONITOR_FILES, count_ranks, read_episodes, visible
from sb3_recurrent.checks import number, warn_user
from sb3_recurrent.cli.arguments import command_parser, whole_above_0
from sb3_recurrent.cli.settings import Settings

_LONGEST_LABEL = 60


class _Curve(NamedTuple):
    env: str
    parent: Path
    settings: frozenset[tuple[str, str]]


def main(argv: Sequence[str]) -> None:
    examples = ["logs -o curves.png", "logs/ppo_lstm logs/ppo --env CueRecall-v0 --labels LSTM 'no memory'"]
    parser = command_parser("plot", "[FOLDER ...]", __doc__, examples)
    add = parser.add_argument
    add("folders", nargs="*", type=Path, metavar="FOLDER", help="runs, or folders of runs (default: logs)")
    add("-o", "--output", type=Path, default="curves.png", metavar="FILE", help=".png, .svg or .pdf (default: curves.png)")
    add("-e", "--env", nargs="+", metavar="ID", help="only these environments")
    add("-l", "--labels", nargs="+", metavar="LABEL", help="names for the curves, in the order in which they are printed")
    add("-w", "--window", type=whole_above_0, default=100, metavar="N", help="episodes to smooth over (default: 100)")
    add("-x", "--x-axis", choices=X_AXES, default="steps", help="(default: steps)")
    add("-y", "--y-axis", choices=Y_AXES, default="reward", help="(default: reward)")
    add("--evaluations", action="store_true", help="draw the evaluations instead of the training episodes")
    lines = "a horizontal line at this level, such as 'base stock=-46000'; may be repeated"
    add("-r", "--reference", action="append", type=_reference, default=[], metavar="[LABEL=]LEVEL", help=lines)
    add("--allow-code", action="store_true", help="has no effect: `plot` builds nothing from a run")
    args = parser.parse_args(argv)
    if len(levels := dict(args.reference)) < len(args.reference):
        parser.error("give each --reference a label of its own, as in random=22")

    curves = _find_curves(args.folders or [Path("logs")], args.env, args.evaluations)
    labels = _labels(curves)
    if args.labels:
        own = list(dict.fromkeys(labels))
        if not len(set(args.labels)) == len(args.labels) == len(own):
            raise ValueError(f"--labels needs {len(own)} different name(s), for: {'; '.join(own)}.")
        labels = [args.labels[own.index(label)] for label in labels]
    panels: dict[str, dict[str, list[Path]]] = {}
    for (curve, runs), label in zip(curves.items(), labels, strict=True):
        panels.setdefault(curve.env, {})[label] = runs
        names = ", ".join(run.name for run in runs)
        print(label if names in label else f"{label}: {names}")
    options = {name: getattr(args, name) for name in ("window", "x_axis", "y_axis", "evaluations")}
    plot_learning_curves(panels, args.output, reference=levels, **options)
    print(f"Wrote {args.output}")


def _reference(text: str) -> tuple[str, float]:
    label, _, level = text.rpartition("=")
    try:
        return label.strip() or "reference", number("it", level)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"expected a number or LABEL=NUMBER, such as random=22.5, got {text!r}") from None


def _find_curves(folders: list[Path], envs: list[str] | None, evaluations: bool) -> dict[_Curve, list[Path]]:
    runs: dict[Path, None] = {}
    name = "evaluations.npz" if evaluations else MONITOR_FILES
    for folder in folders:
        if not (files := visible(folder.rglob(name))):
            raise FileNotFoundError(f"Found no run, that is no `{name}`, under {folder}.")
        runs |= dict.fromkeys(file.parent.resolve() for file in files)
    curves: dict[_Curve, list[Path]] = {}
    for run in runs:
        settings = Settings.of(run)
        if envs and settings.flags.get("env") not in envs:
            continue
        if not (evaluations or len(read_episodes(run).values)):
            advice = "use --evaluations" if (run / "evaluations.npz").is_file() else "`evaluate --max-steps` gives its score"
            warn_user(f"No episode has ended in {run}, so it is left out. If its task never ends, {advice}.")
            continue
        values = settings.hyperparams | {"env_kwargs": settings.env_kwargs, "continuing": settings.flags.get("trained_agent")}
        values["ranks"] = n_ranks if (n_ranks := count_ranks(run)) > 1 else None
        if not settings.flags:  # Only the names of a script's folders say which are seeds: `lstm_0`, `lstm_1`, `gru_0`.
            values["name"] = re.sub(r"\d+$", "", run.name).strip("_- ")
        curve = _Curve(settings.flags.get("env", ""), run.parent, frozenset(_flattened(values)))
        curves.setdefault(curve, []).append(run)
    if not curves:
        raise ValueError(f"Found no run{' of ' + ' or '.join(envs) if envs else ''} in which an episode has ended.")
    return curves


def _flattened(values: dict[str, Any]) -> list[tuple[str, str]]:
    """Return `(name, value)` for the innermost values, however the dicts around them were written."""
    pairs = []
    for key, value in values.items():
        if isinstance(value, dict):
            pairs += _flattened(value)
        elif value is not None and str(value):
            pairs.append((key, " ".join(str(value).split())))
    return pairs


def _labels(curves: dict[_Curve, list[Path]]) -> list[str]:
    """Return each curve's run or folder of runs, and the settings that tell it from the others of that folder and task."""
    root = os.path.commonpath([curve.parent.parent for curve in curves])
    labels: list[str] = []
    has_one_folder = len({curve.parent for curve in curves}) == 1
    for curve, runs in curves.items():
        siblings = [other for other in curves if (other.env, other.parent) == (curve.env, curve.parent)]
        own = curve.settings - frozenset.intersection(*(other.settings for other in siblings))
        details = ", ".join(f"{name}={value}" for name, value in sorted(own) if name != "name")
        if len(details) > _LONGEST_LABEL:
            details = f"{details[:_LONGEST_LABEL]}... #{siblings.index(curve) + 1}"
        folder, name = curve.parent.relative_to(root), runs[0].name if len(runs) == 1 else dict(own).get("name", "")
        labels.append(f"{name if name and has_one_folder else (folder / name).as_posix()} {details}".strip())
    return labels
