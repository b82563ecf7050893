"""The manual's example in torchtitan's own trainer. docs/distributed.md says how to install what this needs."""

import importlib.metadata

import pytest

from tests.distributed.launch import CASES, ROOT, Launch, names

names(0)
TWO = [name for name in CASES if name.startswith("titan_")]
FOUR = ["titan_trains-tp", "titan_trains-ep", "titan_precomputes"]  # with two ranks on each of two axes


def test_the_example_is_short():
    example = (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8").partition("```py\n")[2].partition("```")[0]
    assert 0 < len(example.splitlines()) <= 20


@pytest.mark.slow
@pytest.mark.parametrize(("size", "name"), [*((2, name) for name in TWO), *((4, name) for name in FOUR)])
def test_case(tmp_path, size, name):
    pytest.importorskip("torchtitan.trainer", exc_type=ImportError)
    if not importlib.metadata.version("torchtitan").startswith("0.3."):
        pytest.skip("needs torchtitan 0.3")
    Launch(tmp_path, "cpu", size, [name]).check(name)
