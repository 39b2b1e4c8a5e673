"""Checkpoint files: SB3's zip, ours and sb3-contrib's. docs/format.md describes the format."""
