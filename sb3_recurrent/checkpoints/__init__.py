"""Checkpoint files: SB3's zip, ours and sb3-contrib's. docs/checkpoints.md describes the format."""
