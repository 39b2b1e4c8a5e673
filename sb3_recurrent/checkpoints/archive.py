"""Reading and writing the zip."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file

File = str | Path | io.BufferedIOBase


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
    data = checkpoint.data | {"_algorithm": checkpoint.algorithm}
    save_to_zip_file(file, data, _on_cpu(checkpoint.params), _on_cpu(checkpoint.variables))


def read_checkpoint(
    file: File,
    custom_objects: dict[str, Any] | None = None,
    *,
    allow_code: bool = True,
    load_data: bool = True,
    print_system_info: bool = False,
) -> Checkpoint:
    """A checkpoint with its tensors on the CPU."""
    if not allow_code:
        raise NotImplementedError("Loading without running code is not available.")
    # Older files of sb3-contrib's pickle their live state as tensors bound to a device.
    custom_objects = {"_last_lstm_states": None} | (custom_objects or {})
    data, params, variables = load_from_zip_file(file, load_data, custom_objects, "cpu", print_system_info=print_system_info)
    data = data or {}
    return Checkpoint(data.pop("_algorithm", "RecurrentPPO"), data, params, variables or {})


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value
