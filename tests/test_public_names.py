"""What the package advertises is what the manual says is public."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sb3_recurrent

ROOT = Path(__file__).parents[1]
SECTION = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## What is public")[1].split("\n## ")[0]
PACKAGE, *SUBMODULES = re.findall(r"`(\w+)`", SECTION.partition("`__all__`")[0])
PUBLIC_MODULES = [PACKAGE, *(f"{PACKAGE}.{name}" for name in SUBMODULES)]


def test_only_the_public_modules_have_a_list_of_names():
    listing = [path for path in ROOT.glob("sb3_recurrent/**/*.py") if b"__all__ = " in path.read_bytes()]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in listing]
    assert sorted(names) == sorted(PUBLIC_MODULES)


def test_the_reference_describes_every_name_of_the_package():
    described = set(re.findall(r"sb3_recurrent\.(\w+)", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")))
    assert set(sb3_recurrent.__all__) - {"memory"} <= described  # That module holds `Memory`, which is described.


def test_every_name_can_be_imported_and_is_offered_for_completion():
    for name in sb3_recurrent.__all__:
        assert getattr(sb3_recurrent, name).__name__.rpartition(".")[2] == name
        assert name in dir(sb3_recurrent)


@pytest.mark.parametrize("module", [name for name in PUBLIC_MODULES if name not in ("sb3_recurrent", "sb3_recurrent.envs")])
def test_a_public_module_needs_no_import_of_its_own(module, monkeypatch):
    expected, name = importlib.import_module(module), module.removeprefix("sb3_recurrent.")
    monkeypatch.delitem(vars(sb3_recurrent), name)
    assert getattr(sb3_recurrent, name) is expected


def test_a_misspelt_name_is_an_import_error():
    with pytest.raises(ImportError, match="RecurrentPOO"):
        from sb3_recurrent import RecurrentPOO  # noqa: F401


def test_the_tasks_and_the_commands_help_need_no_torch():
    script = """
import runpy, sys
sys.modules["torch"] = None
import gymnasium
gymnasium.make("sb3_recurrent:CueRecall-v0").reset()
runpy.run_module("sb3_recurrent", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", script, "--help"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("usage: sb3-recurrent")
