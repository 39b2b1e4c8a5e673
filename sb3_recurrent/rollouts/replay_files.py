"""A replay buffer's file: NumPy's `.npz`, with the fields of its `Experience` and no pickle."""

import zipfile
from collections.abc import Mapping
from typing import IO, NamedTuple

import numpy as np
import torch

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.envs.nested import lists_in
from sb3_recurrent.files import File, name_of, open_file, write_file
from sb3_recurrent.pickles.limits import damage_reported
from sb3_recurrent.rollouts.experience import Experience
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter

_FORMAT_VERSION = 1
_SUFFIX = ".pkl"  # SB3's callbacks, the zoo and users' scripts all name a buffer's file so.
_HEADER = ("format", "oldest", "reset_memory", "action_scale")


def write_experience_file(file: File, experience: Experience, actions: ActionAdapter) -> None:
    """Write the rows as they lie in the ring, with the place of the oldest. Nothing is copied in memory."""
    n_rows = experience.end - experience.first
    header = {
        "format": _FORMAT_VERSION,
        "oldest": experience.first % experience.capacity,
        "reset_memory": experience.reset_memory,
        "action_scale": _action_scale(actions),
    }
    arrays = {name: field[:n_rows] for name, field in experience.fields().items()}

    def write(stream: IO[bytes]) -> None:
        np.savez(stream, **header, **arrays)  # type: ignore[arg-type]

    write_file(file, write, _SUFFIX)


class SavedExperience(NamedTuple):
    """A file's name and its arrays."""

    name: str
    arrays: dict[str, np.ndarray]

    @property
    def n_rows(self) -> int:
        return self.arrays["rewards"].size


def read_experience_file(file: File) -> SavedExperience:
    with open_file(file, _SUFFIX) as stream:
        name, arrays = name_of(stream), _arrays(stream)
    if arrays.get("format", 0) != _FORMAT_VERSION or not arrays.keys() >= {*_HEADER, "rewards"}:
        raise ValueError(f"{name} was not written by `save_replay_buffer`, or by a later release of sb3_recurrent.")
    return SavedExperience(name, arrays)


def fill_experience(
    experience: Experience, saved: SavedExperience, observations: ObservationAdapter, actions: ActionAdapter
) -> None:
    """Fill an empty `experience` with saved rows, which must fit it."""
    name, arrays = saved
    if arrays["reset_memory"] != experience.reset_memory:
        raise ValueError(f"{name} is from a model with `reset_memory={arrays['reset_memory']}`. Give this model the same.")
    oldest, n_rows = int(arrays["oldest"]), saved.n_rows
    if n_rows > experience.capacity:
        raise ValueError(f"{name} holds {n_rows:,} observations, but `buffer_size` is {experience.capacity:,}. Raise it.")
    fields = {key: array for key, array in arrays.items() if key not in _HEADER}
    for key, space in lists_in(observations.space).items():  # `max_entities` may have been raised since.
        lists = fields.get(f"observations/{key}", np.empty(0))
        if lists.ndim == 3 and lists.shape[1] < space.max_entities:
            fields[f"observations/{key}"] = np.pad(lists, [(0, 0), (0, space.max_entities - lists.shape[1]), (0, 0)])
    expected = {key: (field.shape[1:], field.dtype) for key, field in experience.fields().items()}
    expected |= {"masks": ((sum(actions.choices),), np.dtype(bool))} if "masks" in fields else {}
    for key in sorted(fields.keys() | expected.keys()):
        if key not in fields or (fields[key].shape[1:], fields[key].dtype) != expected.get(key) or len(fields[key]) != n_rows:
            raise ValueError(f"{name} does not fit the model's spaces: its `{key}` is missing, or of another shape or type.")
    scale = _action_scale(actions)
    if arrays["action_scale"].shape != scale.shape or not np.allclose(arrays["action_scale"], scale, atol=0):
        raise ValueError(
            f"{name} is from a model with other bounds or options for its actions, or another `scale_actions`. Give this "
            "model the same."
        )
    for part in slice(oldest, None), slice(oldest):
        experience.append({key: field[part] for key, field in fields.items()})
    if not _is_sound(experience, fields, observations, actions):
        raise ValueError(f"{name} is damaged, or holds values that the model's spaces do not allow.")


def _action_scale(actions: ActionAdapter) -> np.ndarray:
    """Return what some stored actions are to the environment: the first and last options, or else -1, 0.5 and 1."""
    if actions.choices:
        stored = torch.tensor([[0], [1]]) * (torch.tensor(actions.choices) - 1)
    else:
        stored = torch.tensor([[-1.0], [0.5], [1.0]]).repeat(1, actions.code_size)
    return np.asarray(actions.to_env(stored.to(actions.device)), float)


def _arrays(stream: IO[bytes]) -> dict[str, np.ndarray]:
    name = name_of(stream)
    if not zipfile.is_zipfile(stream):
        raise ValueError(f"{name} is not a whole file from `save_replay_buffer`. SB3's own buffers are pickles, and not read.")
    with damage_reported(name):
        n_bytes = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
    require_capacity(n_bytes, torch.device("cpu"), f"Reading {name}", "Open it on a larger machine.")
    stream.seek(0)
    with damage_reported(name), np.load(stream, allow_pickle=False) as archive:
        return {key: np.asarray(archive[key]) for key in archive.files}


def _is_sound(
    experience: Experience, fields: Mapping[str, np.ndarray], observations: ObservationAdapter, actions: ActionAdapter
) -> bool:
    rows = np.arange(experience.end)
    are_links_inside = (experience.ahead[rows] >= 0).all() and (rows + experience.ahead[rows] < len(rows)).all()
    is_ordered = (fields["back"] >= 0).all() and (fields["times"] >= 0).all()
    are_actions_valid = ((fields["actions"] >= 0) & (fields["actions"] < actions.choices)) if actions.choices else True
    are_finite = np.isfinite(fields["rewards"]).all() and np.isfinite(fields["actions"]).all()
    parts = observations.from_parts({key: fields[f"observations/{key}"] for key in observations.parts})
    are_observations_valid = observations.find_fault(parts, is_cleaned=lambda _: True) is None
    return bool(are_links_inside and is_ordered and np.all(are_actions_valid) and are_finite and are_observations_valid)
