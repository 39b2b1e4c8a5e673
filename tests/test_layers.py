"""The package keeps to the table of layers in docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Layers")[1].split("\n## ")[0]
ROWS = [re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1]) for line in TABLE.splitlines() if line.startswith("| `")]
DEPTH = {place: depth for depth, row in enumerate(ROWS) for place in row}
MODULES = [path.relative_to(ROOT) for path in sorted(ROOT.glob("sb3_recurrent/**/*.py"))]


def named_modules(module, source):
    """What a file imports, wherever and however; and every text that is a path of ours, as `import_module` takes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), ".".join(module.parent.parts))
            yield from (f"{parent}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            yield str(node.value)


def violations(module, source):
    """The places that a file imports but that are not below its own. A name that the package exports is `__init__`'s."""
    own = module.parts[1].removesuffix(".py")
    paths = [name.split(".") for name in named_modules(module, source)]
    places = {path[1] if path[1:] and path[1] in DEPTH else "__init__" for path in paths if path[0] == "sb3_recurrent"}
    return sorted(place for place in places - {own} if DEPTH[place] <= DEPTH[own])


def test_the_table_lists_every_place_once():
    assert sorted(place for row in ROWS for place in row) == sorted({path.parts[1].removesuffix(".py") for path in MODULES})


def test_a_place_imports_only_from_rows_below_it():
    found = {module.as_posix(): violations(module, (ROOT / module).read_text(encoding="utf-8")) for module in MODULES}
    # The one exception: a checkpoint names classes by their public paths.
    assert {name: places for name, places in found.items() if places} == {
        "sb3_recurrent/pickles/classes.py": ["__init__", "policies"]
    }


def test_no_files_import_each_other_in_a_circle():
    names = {".".join(module.with_suffix("").parts): module for module in MODULES if module.stem != "__init__"}
    imports = {}
    for name, module in names.items():
        named = list(named_modules(module, (ROOT / module).read_text(encoding="utf-8")))
        imports[name] = names.keys() & {*named, *(path.rpartition(".")[0] for path in named)}
    assert "sb3_recurrent.algorithms.on_policy" in imports["sb3_recurrent.algorithms.ppo"]
    TopologicalSorter(imports).prepare()  # It raises a `CycleError` that names the files.


def test_contrib_has_one_entrance_for_scripts_and_one_for_files():
    outside = [module for module in MODULES if module.parts[1] != "contrib"]
    paths = [name.split(".") for module in outside for name in named_modules(module, (ROOT / module).read_text("utf-8"))]
    assert {path[2] for path in paths if path[:2] == ["sb3_recurrent", "contrib"]} == {"mixins", "zips"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from sb3_recurrent.memory.base import State\nfrom . import masks\nfrom .. import checks", []),
        ("from sb3_recurrent.algorithms.ppo import RecurrentPPO", ["algorithms"]),
        ("from sb3_recurrent.rollouts import buffer", ["rollouts"]),
        ("def late():\n    import sb3_recurrent.evaluation", ["evaluation"]),
        ("if TYPE_CHECKING:\n    from sb3_recurrent import distributed", ["distributed"]),
        ("from ..deploy.agent import Agent", ["deploy"]),
        ("import_module('sb3_recurrent.cli')", ["cli"]),
        ("from sb3_recurrent import Memory", ["__init__"]),
        ("import sb3_recurrent", ["__init__"]),
    ],
)
def test_a_planted_import_is_noticed(source, expected):
    assert violations(Path("sb3_recurrent/policies/planted.py"), source) == expected


def test_every_subpackage_has_a_folder_of_tests():
    subpackages = {path.parent.name for path in ROOT.glob("sb3_recurrent/*/__init__.py")}
    assert subpackages == {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
