"""The package keeps to the table of layers in docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "sb3_recurrent"
TABLE = (ROOT / "docs" / "architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
ROWS = [re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1]) for line in TABLE.splitlines() if line.startswith("| `")]
DEPTH = {place: depth for depth, row in enumerate(ROWS) for place in row}
MODULES = [path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imported_places(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "sb3_recurrent" and len(name) > 1)


@pytest.mark.parametrize("place", sorted({module.parts[0].removesuffix(".py") for module in MODULES}))
def test_a_place_imports_only_from_rows_below_it(place):
    modules = [module for module in MODULES if module.parts[0].removesuffix(".py") == place]
    imported = {other for module in modules for other in imported_places(module)} - {place}
    if DEPTH[place] <= DEPTH["cli"]:  # Above everything that the package exports, so they may import that.
        imported &= DEPTH.keys()
    assert [other for other in sorted(imported) if DEPTH.get(other, -1) <= DEPTH[place]] == []
