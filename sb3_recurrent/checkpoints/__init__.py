"""Checkpoint files: SB3's zip, ours and sb3-contrib's. docs/checkpoints.md describes the format."""

from sb3_recurrent.checkpoints.archive import Checkpoint, read_checkpoint, read_parameters, write_checkpoint
from sb3_recurrent.files import File

__all__ = ["Checkpoint", "File", "read_checkpoint", "read_parameters", "write_checkpoint"]
