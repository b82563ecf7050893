"""Imports go one way: from higher packages to lower ones, and in no circle among the files of `ops`."""

import ast
import graphlib
from pathlib import Path

import pytest

import fp8func

ROOT = Path(fp8func.__file__).parent
LOWEST_FIRST = [
    "compat", "tracing", "formats", "recipe", "scaling", "state", "ops", "stages", "runtime", "functional", "nn",
    "fusion", "preparation", "distributed", "diagnostics", "hf",
]  # fmt: skip
ON_TOP = ["__init__", "__main__", "cli"]  # which may import anything
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(module):
    """Our own modules that this one names, inside its functions too."""
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import, which this test cannot follow"
            children = [f"{node.module}.{alias.name}" for alias in node.names]
            names.update(child if child in FILES else node.module for child in children)
    return names & FILES.keys()


def modules_in(package):
    return [module for module in FILES if module.split(".")[1:2] == [package]]


def test_every_package_has_a_rank():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in FILES.values()} == {*LOWEST_FIRST, *ON_TOP}


@pytest.mark.parametrize("package", LOWEST_FIRST)
def test_a_package_imports_only_from_lower_ones(package):
    allowed = {module for lower in LOWEST_FIRST[: LOWEST_FIRST.index(package) + 1] for module in modules_in(lower)}
    assert [(module, name) for module in modules_in(package) for name in imports(module) - allowed] == []


@pytest.mark.parametrize("package", ["tracing", "ops", "stages", "runtime"])
def test_no_circle_of_imports(package):
    graph = {module: imports(module) for module in modules_in(package)}
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the circle
