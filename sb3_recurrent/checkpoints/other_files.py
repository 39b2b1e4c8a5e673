"""Files beside our models, read under the allow-list of `load`: pickles, saved statistics and other algorithms' zips."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent.checkpoints.archive import read_archive
from sb3_recurrent.checkpoints.attributes import from_entries
from sb3_recurrent.checkpoints.load_arguments import screen_attributes
from sb3_recurrent.envs.nested import Flattening
from sb3_recurrent.files import File, name_of, write_file
from sb3_recurrent.pickles import limits, tensors
from sb3_recurrent.pickles.allow_list import read_pickle
from sb3_recurrent.pickles.unpickling import Unpickler
from sb3_recurrent.vec_env.normalization import as_vec_normalize

Algorithm = TypeVar("Algorithm", bound=BaseAlgorithm)


def read_pickle_file(path: str | os.PathLike, allow_code: bool = False) -> Any:
    """Return the contents of a pickle, such as a replay buffer or a `VecNormalize`."""
    if not allow_code:
        limits.check_size(name_of(path), Path(path).stat().st_size, limits.MAX_UNPACKED_BYTES)
    content = Path(path).read_bytes()
    try:
        return Unpickler(content).load() if allow_code else read_pickle(content)
    except limits.NeedsCode as error:
        raise ValueError(f"{error.refusal(name_of(path))}.") from None
    except (limits.OverLimit, MemoryError):
        raise
    except Exception as error:  # Damage shows as a dozen kinds of exception.
        raise pickle.UnpicklingError(f"{name_of(path)} cannot be read ({type(error).__name__}: {error}).") from error


def load_other_model(
    algorithm: type[Algorithm],
    path: File,
    env: Any = None,
    device: Any = "auto",
    custom_objects: dict[str, Any] | None = None,
    *,
    allow_code: bool = False,
    **kwargs: Any,
) -> Algorithm:
    """Call the `load` of one of SB3's or sb3-contrib's algorithms, but without `allow_code` let it unpickle nothing.

    That `load` never sees the file. It gets a zip of the tensors that were read here, and every attribute as a custom object.
    """
    if allow_code:
        return algorithm.load(path, env, device, custom_objects, **kwargs)  # type: ignore[arg-type]
    archive, given = read_archive(path, allow_code), (custom_objects or {}) | kwargs
    data = from_entries(archive.entries, given, allow_code=False, python=archive.python)
    screen_attributes(algorithm, data, given)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as checked:
        checked.writestr("data", json.dumps(dict.fromkeys(data)))
        for name, state in archive.states.items():
            checked.writestr(f"{name}.pth", tensors.to_bytes(state))
    return algorithm.load(content, env, device, data, **kwargs)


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


def saved_flattening(zip_path: File, allow_code: bool = False) -> Flattening:
    """Return how the model in a zip has its environments' observations made flat."""
    return Flattening.of(read_archive(zip_path, allow_code).entries)


def saved_algorithm(zip_path: File, allow_code: bool = False) -> Any:
    """Return the name of our algorithm that saved a zip, or `None` if another library did."""
    return read_archive(zip_path, allow_code).entries.get("_algorithm")


def saved_statistics(zip_path: File, allow_code: bool = False) -> VecNormalize | None:
    """Return the `VecNormalize` of which a model's zip holds a copy, if it does. It has no environment yet."""
    kept = read_archive(zip_path, allow_code).statistics(allow_code).get("_normalization")
    return as_vec_normalize(kept) if isinstance(kept, dict) else None
