import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

import fp8func
from fp8func import compat
from fp8func.ops import describe_path, launch, support
from fp8func.ops.casts import operators as cast_operators
from fp8func.ops.support import Hardware
from tests import oracles
from tests.functional.layer import assert_within, operands, run_backward
from tests.helpers import assert_identical
from tests.ops.faked import nvidia, pretending


@pytest.mark.parametrize(
    ("found", "native"),
    [
        (nvidia(9, 0), {"tensorwise", "rowwise", "blockwise"}),
        (nvidia(9, 0, cuda=(12, 8)), {"tensorwise", "rowwise"}),
        (nvidia(8, 9), {"tensorwise", "rowwise"}),
        (nvidia(10, 0), {"tensorwise", "rowwise", "mxfp8"}),
        (nvidia(12, 0), {"tensorwise", "rowwise"}),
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


@pytest.mark.parametrize(
    ("found", "untested"),
    [
        (nvidia(9, 0), False),
        (nvidia(8, 9), True),
        (nvidia(9, 0, torch=(2, 12)), True),
        (nvidia(9, 0, torch=(3, 0)), True),
        (nvidia(9, 0, triton_release=(3, 7)), True),
        (nvidia(9, 0, triton_release=(3, 10)), True),
        (Hardware("cpu", torch=(3, 0)), False),
    ],
)
def test_newer_software_counts_as_untested(found, untested):
    with pretending(found):
        assert support.is_untested(torch.device("cpu")) == untested


@pytest.mark.parametrize(("version", "release"), [("3.6.0", (3, 6)), ("3.10.1+git0a1b2c", (3, 10)), (None, ())])
def test_the_releases_are_read_from_the_installed_packages(monkeypatch, version, release):
    monkeypatch.setitem(sys.modules, "triton", version and mock.Mock(__version__=version))
    monkeypatch.setattr(torch, "__version__", "2.15.0.dev20270101+cu130")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    wanted = nvidia(9, 0, triton=version is not None, torch=(2, 15), triton_release=release)
    assert support.hardware(torch.device("cuda")) == wanted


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


def test_emulation_takes_no_kernel_where_there_are_some(monkeypatch):
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(16, 32), (32,), (48, 32), (48, 32), (32, 48)]]
    x, gain, gate, up, down = leaves
    states = tuple(fp8func.init_state(fp8func.Recipe(emulate=True)) for _ in range(3))

    def results():
        y, _ = fp8func.mlp(x, (gate, up), down, states, activation="silu", norm_weight=gain)
        return y, torch.autograd.grad(y.square().sum(), leaves)

    expected = results()
    monkeypatch.setattr(support, "properties", mock.Mock(side_effect=AssertionError("a kernel was asked for")))
    monkeypatch.setattr(launch, "compile_kernel", support.properties)
    with pretending(nvidia(9, 0)):
        assert_identical(results(), expected)


def cutlass(a, b, a_scale, b_scale, bias, _, dtype, fast):
    """What torch's rowwise GEMM does off Hopper before 2.14, as its source has it."""
    if b.dtype != torch.float8_e4m3fn or dtype == torch.float32:
        raise RuntimeError("refused")
    out = (a.float() * a_scale) @ (b.float() * b_scale) + (0 if bias is None else bias)
    return out.bfloat16().view(dtype) if bias is None else out.to(dtype)


@pytest.fixture
def ada(monkeypatch):
    """The CPU routes GEMMs as an sm_89 would. Yields the calls of torch's."""
    monkeypatch.setattr(cast_operators, "has_kernel", lambda x, spec: False)
    monkeypatch.setattr(compat, "scaled_mm", mock.Mock(side_effect=cutlass))
    with pretending(nvidia(8, 9), checks=False):
        yield compat.scaled_mm


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("e5m2", [None, "input", "weight", "grad_output"])
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16), (torch.float32, torch.float16)],
    ids=str,
)
def test_rowwise_off_hopper_is_native_and_right(ada, dtype, autocast, e5m2, biased):
    wide = {e5m2: fp8func.Dynamic(torch.float8_e5m2, granularity="rowwise")} if e5m2 else {}
    recipe, (x, w, g) = fp8func.Recipe.rowwise(**wide), operands(dtype=dtype)
    g, bias = g.to(autocast or dtype), w[:, 0].clone() if biased else None
    with torch.autocast("cpu", autocast, autocast is not None):
        y, _ = fp8func.linear(x.requires_grad_(), w.requires_grad_(), fp8func.init_state(recipe), bias=bias)
    results = (y, *torch.autograd.grad(y, (x, w), g))
    assert ada.call_count == 3 and [t.dtype for t in results] == [g.dtype, dtype, dtype]
    assert_within(results, oracles.float8_layer(x, w, g, recipe, bias), 0.005)


def test_rowwise_in_float32_off_hopper_warns_rather_than_round(ada):
    x, w, g = operands()
    with pytest.warns(UserWarning, match="without autocast or torch 2.14"):
        results, _ = run_backward(x, w, g, fp8func.init_state("rowwise"))
    assert_within(results, oracles.float8_layer(x, w, g, fp8func.Recipe.rowwise()), 1e-5)
    assert support.obstacle(nvidia(8, 9)._replace(torch=(2, 14)), "rowwise", float32_output=True) is None
