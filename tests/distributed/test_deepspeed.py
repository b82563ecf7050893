"""DeepSpeed's cases. It replaces some of torch's functions for good, so they have a launch of their own."""

import importlib.util

import pytest

from tests.distributed.launch import CASES, Launch, names

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")]

names(0)
NAMES = [name for name in CASES if name.startswith("zero_")]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    selected = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    return Launch(tmp_path_factory.mktemp("deepspeed"), "cpu", 2, selected)


@pytest.mark.parametrize("name", NAMES)
def test_case(launch, name):
    launch.check(name)
