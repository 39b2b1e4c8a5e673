"""Finding and reading the settings that `train` or rl-zoo saved in a run's folder."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sb3_recurrent.extras import require

_FLAGS_FILE, _ENTRY_FILE = "args.yml", "config.yml"
_MODEL_OF_ANY_RUN = re.compile(r"best_model\.zip|.+_\d+_steps\.zip")


@dataclass(frozen=True)
class Settings:
    """What a run was started with. All is empty for what is not a run.

    A Python object in them is only a `Tagged` description. `Trust` decides what becomes of it.
    """

    flags: dict[str, Any] = field(default_factory=dict)
    hyperparams: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    """Where they lie: in the run's folder, under the environment's name."""

    @classmethod
    def of(cls, path: Path, env_id: str | None = None) -> "Settings":
        """Return the settings of a run, given its folder or one of its models. `env_id` chooses where runs share a folder."""
        folders = _settings_folders(path)
        if len(folders) > 1:
            folders = [folder for folder in folders if folder.name == _folder_name(env_id)] or folders
        if len(folders) > 1:
            raise ValueError(f"{' and '.join(map(str, folders))} all hold settings. Choose one with --env.")
        if not folders:
            return cls()
        (folder,) = folders
        flags = _read(folder / _FLAGS_FILE, needed=("algo", "env"))
        return cls(flags, {"normalize": False} | _read(folder / _ENTRY_FILE, needed=("n_timesteps",)), folder)

    @property
    def env_kwargs(self) -> dict[str, Any]:
        return self.hyperparams.get("env_kwargs") or self.flags.get("env_kwargs") or {}


def _settings_folders(path: Path) -> list[Path]:
    """Return the folders of settings that belong to a run or a model. Others may lie beside a model by chance."""
    if not (path.is_dir() or _MODEL_OF_ANY_RUN.fullmatch(path.name)):
        own = path.with_suffix("")  # The final model has the name of its settings' folder.
        return [own] if (own / _FLAGS_FILE).is_file() or (own / _ENTRY_FILE).is_file() else []
    run = path if path.is_dir() else path.parent
    folders = {file.parent for name in (_FLAGS_FILE, _ENTRY_FILE) for file in run.glob(f"*/{name}")}
    return sorted(folder for folder in folders if Path(f"{folder}.zip").is_file() or _is_named_after_its_env(folder))


def _is_named_after_its_env(folder: Path) -> bool:
    if not ((folder / _FLAGS_FILE).is_file() and (folder / _ENTRY_FILE).is_file()):
        return False
    return folder.name == _folder_name(_read(folder / _FLAGS_FILE).get("env"))


def _folder_name(env_id: Any) -> str:
    return require("huggingface_sb3", "zoo").EnvironmentName(str(env_id))


def _read(file: Path, needed: tuple[str, ...] = ()) -> dict[str, Any]:
    require("yaml", "zoo")  # Only now, since `plot` draws plain logs without it.
    from sb3_recurrent.cli.yaml_file import read_saved_yaml

    try:
        values = dict(read_saved_yaml(file))
        if missing := [key for key in needed if key not in values]:
            raise ValueError(f"it lacks `{missing[0]}`")
    except Exception as error:  # Damage shows as a dozen kinds of exception.
        raise ValueError(
            f"The run's settings in {file} cannot be read ({error}). Restore that file. The models need none: a copy of one "
            "outside the run opens with --env, and trains on with --trained-agent."
        ) from error
    return values
