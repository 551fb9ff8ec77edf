"""Imports run one way, in the order that docs/architecture.md gives."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "l2t"


def documented_order():
    """The packages and modules in the first column of the map, from the bottom of the stack up."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("\n## ")[0]
    return [name for cell in re.findall(r"^\| (`.*?) \|", page, re.M) for name in re.findall(r"`(\w+)", cell)]


def imported(file):
    """The parts of l2t that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from re.findall(r"^l2t\.(\w+)", "\n".join(prefix + alias.name for alias in node.names), re.M)


def parts():
    files = [file for file in SOURCE.rglob("*.py") if file.parent != SOURCE or not file.name.startswith("__")]
    return [(file.relative_to(SOURCE).parts[0].removesuffix(".py"), file) for file in files]


def test_the_map_names_every_part_once():
    assert sorted(documented_order()) == sorted({part for part, _ in parts()})


def test_a_part_imports_only_those_before_it():
    place = documented_order().index
    links = [(str(file), part, other) for part, file in parts() for other in imported(file)]
    assert len(links) > 100
    assert [link for link in links if place(link[2]) > place(link[1])] == []
