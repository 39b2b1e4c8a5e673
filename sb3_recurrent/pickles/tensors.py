"""Files in torch's own format: the zip's `.pth` members, and the file of a policy."""

import io
import zipfile
from typing import Any

import numpy as np
import torch

from sb3_recurrent.pickles import limits
from sb3_recurrent.pickles.allow_list import read_pickle

# A schedule that computes with NumPy leaves such a number in the optimizer of sb3-contrib's file, as its learning rate.
_NUMPY_NUMBERS: list[Any] = [
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]


def to_bytes(state: dict[str, Any]) -> bytes:
    stream = io.BytesIO()
    torch.save(_portable(state), stream)
    return stream.getvalue()


def _portable(value: Any) -> Any:
    """Move tensors to the CPU and turn NumPy numbers into Python's, since `weights_only` would refuse to read them back."""
    if isinstance(value, dict):
        return {str(key) if isinstance(key, str) else key: _portable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_portable, value))
    if isinstance(value, np.generic):
        return value.item()
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def from_bytes(content: bytes) -> Any:
    """Read a file that the user trusts, as SB3 does. It may hold whatever the process has declared safe to torch."""
    declared = torch.serialization.get_safe_globals()  # Left out below, or the context would undeclare them on exit.
    with torch.serialization.safe_globals([part for part in _NUMPY_NUMBERS if part not in declared]):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def read_torch_file(content: bytes, name: str, budget: limits.Budget) -> Any:
    """Return what `torch.save` wrote, without running code. That is a zip, with a pickle and the tensors' numbers."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    limits.check_size("its tensors", limits.unpacked_size(archive), limits.MAX_UNPACKED_BYTES)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    limits.check_size(f"the index of {name}", members["data.pkl"].file_size, limits.MAX_PICKLE_BYTES)
    pickled = limits.read_member(archive, members["data.pkl"])
    return read_pickle(pickled, budget, lambda key: limits.read_member(archive, members[f"data/{key}"]))
