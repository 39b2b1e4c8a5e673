"""Reading and writing the zip."""

import io
import json
import re
import zipfile
from collections.abc import Collection
from typing import IO, Any, NamedTuple

import stable_baselines3
from stable_baselines3.common.utils import get_system_info

from sb3_recurrent.checkpoints.attributes import THIS_PYTHON, from_entries, to_entries
from sb3_recurrent.contrib import zips
from sb3_recurrent.files import File, name_of, open_file, write_file
from sb3_recurrent.pickles import limits, tensors

FORMAT_VERSION = 1
_VARIABLES = "pytorch_variables"


class Checkpoint(NamedTuple):
    algorithm: str
    """The name of the class that wrote it."""
    data: dict[str, Any]
    """The model's attributes."""
    params: dict[str, Any]
    """State dicts, by attribute."""
    variables: dict[str, Any]
    """Loose tensors, by attribute."""


class Archive(NamedTuple):
    """A zip of any of SB3's algorithms, before its attributes are read."""

    name: str
    """What to call it in an error."""
    entries: dict[str, Any]
    states: dict[str, Any]
    """The `.pth` members, without that suffix."""
    python: str
    """The minor version that it was saved under; ours if it does not say."""

    def statistics(self, allow_code: bool) -> dict[str, Any]:
        """Return only the attribute that says how the environment was normalised, if the file has it."""
        entries = {name: entry for name, entry in self.entries.items() if name == "_normalization"}
        return from_entries(entries, {}, allow_code=allow_code, python=self.python)


def write_checkpoint(file: File, checkpoint: Checkpoint, schedule_names: Collection[str]) -> None:
    """Write a checkpoint as a zip. It is made in memory first, so that nothing is written if any part of it fails."""
    header = {"_format_version": FORMAT_VERSION, "_algorithm": checkpoint.algorithm}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("data", json.dumps(header | to_entries(checkpoint.data, schedule_names)))
        for name, state in ({_VARIABLES: checkpoint.variables} | checkpoint.params).items():
            archive.writestr(f"{name}.pth", tensors.to_bytes(state))
        archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)
        archive.writestr("system_info.txt", get_system_info(print_info=False)[1])
    write_file(file, content.getvalue(), ".zip")


def read_checkpoint(
    file: File, algorithm: str, replacements: dict[str, Any], allow_code: bool, print_system_info: bool
) -> Checkpoint:
    """Return a checkpoint of `algorithm`, with its tensors on the CPU. `replacements` stand in for attributes, by name."""
    name, entries, params, python = _read_recurrent(file, allow_code, print_system_info)
    variables = params.pop(_VARIABLES, {})
    is_ours = entries.pop("_format_version", None) is not None
    saved = entries.pop("_algorithm", "RecurrentPPO")
    if saved != algorithm:
        raise ValueError(f"{name} holds a {saved} model, not a {algorithm}. Open it with `{saved}.load`.")
    data = from_entries(entries, replacements, allow_code=allow_code, python=python)
    if not is_ours:
        zips.adopt(data, replacements)
    return Checkpoint(algorithm, data, params, variables)


def read_parameters(file: File, allow_code: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the state dicts of any recurrent algorithm, and the file's `statistics`."""
    archive = _read_recurrent(file, allow_code, print_system_info=False)
    archive.states.pop(_VARIABLES, None)
    return archive.states, archive.statistics(allow_code)


def _read_recurrent(file: File, allow_code: bool, print_system_info: bool) -> Archive:
    archive = read_archive(file, allow_code, print_system_info)
    if "_format_version" not in archive.entries:
        zips.require_recurrent(archive.name, archive.states["policy"])
    return archive


def read_archive(file: File, allow_code: bool, print_system_info: bool = False) -> Archive:
    with open_file(file, ".zip") as stream:
        name = name_of(stream)
        members = _unpack(stream, allow_code)
    system_info = members.get("system_info.txt", b"The file does not say.").decode(errors="replace")
    if print_system_info:
        print("== SAVED MODEL SYSTEM INFO ==")
        print(system_info)
    if "data" not in members:
        raise _not_a_model(name, list(members))
    with limits.damage_reported(name):
        entries = _parse(members["data"], allow_code)
    _check_version(name, entries.get("_format_version", FORMAT_VERSION))

    packed = {member.removesuffix(".pth"): content for member, content in members.items() if member.endswith(".pth")}
    budget = limits.Budget()
    with limits.damage_reported(name):
        states = {attribute: _state_dict(attribute, content, allow_code, budget) for attribute, content in packed.items()}
    if "policy" not in states:
        raise ValueError(f"{name} is damaged: it has no `policy.pth`. Use another copy of it.")
    python = re.search(r"Python: (\d+\.\d+)", system_info)
    return Archive(name, entries, states, THIS_PYTHON if python is None else python[1])


def _state_dict(attribute: str, content: bytes, allow_code: bool, budget: limits.Budget) -> dict[str, Any]:
    state = tensors.from_bytes(content) if allow_code else tensors.read_torch_file(content, f"`{attribute}`", budget)
    if not (isinstance(state, dict) and all(isinstance(key, str) for key in state)):
        raise ValueError("a `.pth` member holds no state dict")
    return state


def _unpack(stream: IO[bytes], allow_code: bool) -> dict[str, bytes]:
    """Return every member, with its checksum verified."""
    name, head = name_of(stream), stream.read(4)
    with limits.damage_reported(name):
        is_zip = zipfile.is_zipfile(stream) and not _is_inner_zip(zipfile.ZipFile(stream))
    if not is_zip and b"PK\x03\x04".startswith(head):
        raise ValueError(f"{name} is a truncated zip: its end is missing. The save or the copy that made it did not finish.")
    if not is_zip:
        looks = {b"<": " It looks like a web page.", b"\x80": " It looks like a pickle, such as that of `VecNormalize.save`."}
        raise ValueError(f"{name} is not a zip, so it was not written by `model.save`.{looks.get(head[:1], '')}")
    with limits.damage_reported(name), zipfile.ZipFile(stream) as archive:
        if not allow_code:
            limits.check_size("the zip", limits.unpacked_size(archive), limits.MAX_UNPACKED_BYTES)
            if "data" in archive.namelist():
                limits.check_size("`data`", archive.getinfo("data").file_size, limits.MAX_DATA_BYTES)
        return {name: limits.read_member(archive, archive.getinfo(name)) for name in archive.namelist()}


def _is_inner_zip(archive: zipfile.ZipFile) -> bool:
    """Return whether this is a member of a truncated checkpoint rather than the checkpoint.

    In one that has lost its end, `zipfile` finds the last whole `.pth` member, which is a zip too.
    """
    starts = [member.header_offset for member in archive.infolist()]
    return "data" not in archive.namelist() and min(starts, default=0) > 0


def _parse(document: bytes, allow_code: bool) -> dict[str, Any]:
    try:
        entries = json.loads(document)
    except RecursionError:
        if allow_code:
            raise
        raise limits.too_deep("`data`") from None
    if not isinstance(entries, dict):
        raise ValueError("`data` holds no attributes")
    if not allow_code:
        limits.check_nesting("`data`", entries)
    return entries


def _check_version(name: str, version: Any) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"{name} is damaged: its format version is {version!r}. Use another copy of it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has the checkpoint format {version}, and this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade sb3_recurrent to open it."
        )


def _not_a_model(name: str, members: list[str]) -> ValueError:
    if any(member.endswith("/data.pkl") for member in members):
        return ValueError(
            f"{name} was written by `policy.save` or `torch.save`, not by `model.save`. Open a policy with "
            "`RecurrentActorCriticPolicy.load`."
        )
    return ValueError(
        f"{name} is a zip, but not a saved model: it has no `data` among its members {members[:5]}. If a model is packed "
        "inside it, unpack that first."
    )
