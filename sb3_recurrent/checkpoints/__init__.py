"""Checkpoint files: SB3's zip, ours and sb3-contrib's."""

from sb3_recurrent.checkpoints.archive import Checkpoint, File, read_checkpoint, write_checkpoint

__all__ = ["Checkpoint", "File", "read_checkpoint", "write_checkpoint"]
