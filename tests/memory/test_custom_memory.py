import runpy
from pathlib import Path


def test_the_example_learns_to_recall_the_cue():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_memory.py"))
    assert example["main"]() > 0.9  # Without memory: 0.5.
