"""Reading and writing the zip."""

import io
import json
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import stable_baselines3
from stable_baselines3.common.utils import get_system_info

from sb3_recurrent.checkpoints import foreign, limits, tensors
from sb3_recurrent.checkpoints.attributes import from_entries, to_entries
from sb3_recurrent.files import File, name_of, open_file, write_file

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


def write_checkpoint(file: File, checkpoint: Checkpoint) -> None:
    """Write a checkpoint as a zip. It is made in memory first, so that nothing is written if any part of it fails."""
    header = {"_format_version": FORMAT_VERSION, "_algorithm": checkpoint.algorithm}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("data", json.dumps(header | to_entries(checkpoint.data)))
        for name, state in ({_VARIABLES: checkpoint.variables} | checkpoint.params).items():
            archive.writestr(f"{name}.pth", tensors.to_bytes(state))
        archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)
        archive.writestr("system_info.txt", get_system_info(print_info=False)[1])
    write_file(file, content.getvalue(), ".zip")


def read_checkpoint(
    file: File, algorithm: str, replacements: dict[str, Any], *, allow_code: bool, print_system_info: bool
) -> Checkpoint:
    """Return a checkpoint of `algorithm`, with its tensors on the CPU.

    `replacements` stand in for the attributes of their names.
    """
    entries, params, variables, system_info = _read(file, allow_code, print_system_info)
    is_ours = entries.pop("_format_version", None) is not None
    if (saved := entries.pop("_algorithm", "RecurrentPPO")) != algorithm:
        raise ValueError(f"{name_of(file)} holds a {saved} model, not a {algorithm}. Open it with `{saved}.load`.")
    data = from_entries(
        entries, replacements, allow_code=allow_code, same_python=_is_this_python(system_info), is_ours=is_ours
    )
    if not is_ours:
        foreign.adopt(data)
    return Checkpoint(algorithm, data, params, variables)


def read_parameters(file: File, allow_code: bool) -> dict[str, Any]:
    """Return only the state dicts, of any recurrent algorithm. No attribute is unpickled."""
    return _read(file, allow_code, print_system_info=False)[1]


def _is_this_python(system_info: str) -> bool:
    """Return whether a file was saved under this minor version of Python, or does not say."""
    version = re.search(r"Python: (\d+)\.(\d+)", system_info)
    return version is None or (int(version[1]), int(version[2])) == sys.version_info[:2]


def _read(file: File, allow_code: bool, print_system_info: bool) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], str]:
    with open_file(file, ".zip") as stream:
        name = name_of(stream)
        members = _unpack(stream, allow_code)
    system_info = members.get("system_info.txt", b"The file does not say.").decode(errors="replace")
    if print_system_info:
        print("== SAVED MODEL SYSTEM INFO ==")
        print(system_info)
    if "data" not in members:
        raise _not_a_model(name, list(members))
    with _damage_reported(name):
        entries = _parse(members["data"], allow_code)
    _check_version(name, entries.get("_format_version", FORMAT_VERSION))

    packed = {member.removesuffix(".pth"): content for member, content in members.items() if member.endswith(".pth")}
    with _damage_reported(name):
        if allow_code:
            params = {attribute: tensors.from_bytes(content) for attribute, content in packed.items()}
        else:
            params = tensors.from_untrusted_bytes(packed)
    if "policy" not in params:
        raise ValueError(f"{name} is damaged: it has no `policy.pth`. Use another copy of it.")
    if "_format_version" not in entries:
        foreign.require_recurrent(name, entries, params["policy"])
    variables = params.pop(_VARIABLES, {})
    return entries, params, variables, system_info


def _unpack(stream: IO[bytes], allow_code: bool) -> dict[str, bytes]:
    """Return every member, with its checksum verified."""
    name, head = name_of(stream), stream.read(4)
    with _damage_reported(name):
        is_zip = zipfile.is_zipfile(stream) and not _is_inner_zip(zipfile.ZipFile(stream))
    if not is_zip and b"PK\x03\x04".startswith(head):
        raise ValueError(f"{name} is a truncated zip: its end is missing. The save or the copy that made it did not finish.")
    if not is_zip:
        looks = {b"<": " It looks like a web page.", b"\x80": " It looks like a pickle, such as that of `VecNormalize.save`."}
        raise ValueError(f"{name} is not a zip, so it was not written by `model.save`.{looks.get(head[:1], '')}")
    with _damage_reported(name), zipfile.ZipFile(stream) as archive:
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


@contextmanager
def _damage_reported(name: str) -> Iterator[None]:
    """Report a reader's error as a damaged file. The readers of zips, JSON and tensors raise a dozen kinds of exception."""
    try:
        yield
    except (limits.OverLimit, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{name} is damaged ({type(error).__name__}: {error}). Use another copy of it.") from error
