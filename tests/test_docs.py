"""Every example in the manual and in the docstrings runs."""

import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
import torch

import fp8func

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_docstrings():
    names = [m.name for m in pkgutil.walk_packages(fp8func.__path__, "fp8func.") if not m.name.endswith("__main__")]
    modules = [importlib.import_module(name) for name in names if ".kernels" not in name]
    results = [doctest.testmod(module, extraglobs={"fp8func": fp8func, "torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_every_public_function_has_an_example():
    parts = fp8func, fp8func.diagnostics, fp8func.distributed, fp8func.hf
    functions = [value for part in parts for name in part.__all__ if inspect.isfunction(value := getattr(part, name))]
    assert fp8func.linear in functions
    assert [function.__name__ for function in functions if ">>>" not in function.__doc__] == []
