"""Saved `VecNormalize` statistics: the file that its `save` writes, and the copy in a model's zip."""

import os
import pickle
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent.checkpoints.archive import read_archive
from sb3_recurrent.checkpoints.attributes import from_entries
from sb3_recurrent.checkpoints.other_files import read_pickle_file
from sb3_recurrent.files import File, name_of, write_file
from sb3_recurrent.vec_env.kept_statistics import as_vec_normalize


def write_statistics(path: Path, normalizer: VecNormalize) -> None:
    """Write what `VecNormalize.save` does, but never half of it."""
    write_file(path, pickle.dumps(normalizer))


def read_statistics(path: str | os.PathLike, allow_code: bool = False) -> VecNormalize:
    """Return the saved `VecNormalize`, also one of SB3 1.x. It has no environment yet."""
    wrong_file = "`vec_normalize` must be a `VecNormalize` or the file that its `save` wrote"
    try:
        found = read_pickle_file(path, allow_code)
    except pickle.UnpicklingError as error:
        raise TypeError(f"{wrong_file}. {error}") from error
    if not isinstance(found, VecNormalize):
        raise TypeError(f"{wrong_file}; got {name_of(path)}, which holds a {type(found).__name__}.")
    return found


def saved_statistics(zip_path: File, allow_code: bool = False) -> VecNormalize | None:
    """Return the `VecNormalize` of which a model's zip holds a copy, if it does. It has no environment yet."""
    archive = read_archive(zip_path, allow_code)
    entries: dict[str, Any] = {"_normalization": archive.entries.get("_normalization")}
    kept = from_entries(entries, {}, allow_code=allow_code, python=archive.python)["_normalization"]
    return as_vec_normalize(kept) if isinstance(kept, dict) else None
