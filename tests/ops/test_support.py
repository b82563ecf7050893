import subprocess
import sys
import warnings

import pytest
import torch

import fp8func
from fp8func.ops import describe_path, support
from fp8func.ops.support import Hardware


def nvidia(*capability, cuda=(13, 0), triton=True):
    return Hardware("cuda", capability, cuda, triton)


@pytest.mark.parametrize(
    ("found", "native"),
    [
        (nvidia(9, 0), {"tensorwise", "rowwise", "blockwise"}),
        (nvidia(9, 0, cuda=(12, 8)), {"tensorwise", "rowwise"}),
        (nvidia(8, 9), {"tensorwise", "rowwise"}),
        (nvidia(10, 0), {"tensorwise", "rowwise"}),
        (nvidia(8, 0), set()),
        (nvidia(9, 0, triton=False), set()),
        (Hardware("rocm"), set()),
        (Hardware("cpu"), set()),
    ],
)
def test_table(found, native):
    assert {name for name in support.NATIVE if support.obstacle(found, name) is None} == native


def test_rowwise_writes_float32_only_on_hopper():
    assert support.obstacle(nvidia(9, 0), "rowwise", float32_output=True) is None
    assert "bfloat16" in support.obstacle(nvidia(10, 0), "rowwise", float32_output=True)


def test_describe_path(monkeypatch):
    monkeypatch.setattr(support, "hardware", lambda device: nvidia(8, 9))
    assert describe_path("delayed", "cuda").startswith("tuned")
    assert describe_path("blockwise", "cuda") == "reference path (sm_89 has no blockwise float8 GEMM)"
    assert describe_path(fp8func.Recipe(emulate=True), "cuda") == "reference path (emulate=True)"


@pytest.mark.parametrize(("emulate", "count"), [(False, 1), (True, 0)])
def test_the_reference_path_warns_once_unless_asked_for(emulate, count):
    support.is_native.cache_clear()
    support._warn_once.cache_clear()
    x = torch.randn(4, 8, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for preset in [fp8func.Recipe.delayed, fp8func.Recipe.rowwise] * 2:
            fp8func.linear(x, x, fp8func.init_state(preset(emulate=emulate)))[0].sum().backward()
    assert sum("emulating" in str(warning.message) for warning in caught) == count


def test_the_reference_path_needs_no_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, fp8func; x = torch.ones(2, 3);"
        "print(fp8func.linear(x, x, fp8func.init_state())[0].sum().item())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "12.0"
