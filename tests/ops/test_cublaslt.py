"""The direct call of cuBLASLt, against float64 and against torch's own call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import fp8func
from fp8func import ops, tracing
from fp8func.ops.gemm import cublaslt
from fp8func.recipe import TENSOR
from tests.helpers import assert_identical, error

pytestmark = pytest.mark.gpu
SPEC = ops.GemmSpec(TENSOR, TENSOR, "bfloat16", False, False)


def operands(rows, depth, columns, a_dtype=torch.float8_e4m3fn, bias_dtype=None):
    a, b = (torch.randn(count, depth, device="cuda") for count in (rows, columns))
    a_scale, b_scale = (torch.rand((), device="cuda") + 0.1 for _ in range(2))
    bias = bias_dtype and torch.randn(columns, device="cuda", dtype=bias_dtype) * depth**0.5
    return ops.Float8(a.to(a_dtype), a_scale), ops.Float8(b.to(torch.float8_e4m3fn), b_scale), bias


def exact(a, b, bias):
    return (a.data.double() * a.scale) @ (b.data.double() * b.scale).T + (0 if bias is None else bias)


def matmul(a, b, bias, spec=SPEC):
    return ops.matmul(spec, a, b, ops.Extent(len(a.data), *b.data.shape), bias)


# The long ones split the sum among programs, which needs a workspace.
@pytest.mark.parametrize("shape", [(1, 16, 16), (7, 640, 208), (128, 2**17, 128), (512, 2**14, 384)], ids=str)
@pytest.mark.parametrize(
    ("a_dtype", "dtype", "biased", "tolerance"),
    [
        (torch.float8_e4m3fn, torch.bfloat16, True, 4e-3),
        (torch.float8_e5m2, torch.float16, True, 6e-4),
        (torch.float8_e5m2, torch.float32, False, 4e-4),  # the fast accumulator would exceed this
    ],
    ids=str,
)
def test_a_planned_gemm_reads_each_call_s_own_operands(shape, a_dtype, dtype, biased, tolerance):
    calls = [operands(*shape, a_dtype, dtype if biased else None) for _ in range(3)]
    outs = [torch.empty(shape[::2], dtype=dtype, device="cuda") for _ in calls]
    for out, call in zip(outs, calls, strict=True):
        assert cublaslt.takes(*call, out)
        cublaslt.multiply(False, *call, out, False)
    for out, call in zip(outs, calls, strict=True):
        assert error(out, exact(*call)) < tolerance


@pytest.mark.parametrize("columns", [208, 2048])
def test_sizes_that_fill_the_same_tiles_share_one_search(columns):
    cublaslt._gemm_for.cache_clear()
    for rows, depth in [(2048, 1024), (1921, 912), (2047, 1008), (2000, 1024), (1921, 912)]:
        call = operands(rows, depth, columns, bias_dtype=torch.bfloat16)
        assert error(matmul(*call), exact(*call)) < 4e-3
    assert cublaslt._gemm_for.cache_info().currsize == 1


@pytest.mark.parametrize("fast", [False, True])
def test_torch_gives_the_same_bits_where_the_library_is_missing(monkeypatch, fast):
    call, spec = operands(2048, 4096, 2048, bias_dtype=torch.bfloat16), SPEC._replace(fast_accum=fast)
    direct = matmul(*call, spec)
    monkeypatch.setattr(cublaslt, "_library", lambda: None)
    monkeypatch.setattr(tracing.plans, "cache", {})
    assert not cublaslt.takes(*call, direct)
    assert_identical(matmul(*call, spec), direct)


def test_threads_share_a_gemm_on_streams_of_their_own():
    calls = [operands(64, 4096, 64, bias_dtype=torch.bfloat16) for _ in range(4)]
    expected = [matmul(*call) for call in calls]
    torch.cuda.synchronize()

    def repeat(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([matmul(*call) for _ in range(300)]).cpu()

    with ThreadPoolExecutor(len(calls)) as pool:
        for outs, wanted in zip(pool.map(repeat, calls), expected, strict=True):
            assert (outs == wanted.cpu()).all()


@pytest.mark.parametrize(
    "damage",
    [
        lambda t: t.bfloat16() if t.ndim == 0 else t,
        lambda t: t.cpu() if t.ndim == 0 else t,
        lambda t: t.expand(3).clone() if t.ndim == 0 else t,
        lambda t: t.bfloat16() if t.itemsize == 1 else t,
        lambda t: t[:, :16].contiguous() if t.itemsize == 1 else t,
    ],
    ids=["scale's dtype", "scale's device", "scale's shape", "data's dtype", "data's shape"],
)
def test_a_damaged_weight_raises_before_its_memory_is_read(damage):
    x, w = torch.randn(2, 32, 32, device="cuda", dtype=torch.bfloat16)
    cast, state = fp8func.quantize_weight(w, fp8func.init_state("dynamic", device="cuda"))
    expected = fp8func.linear(x, cast, state)[0]
    for _ in range(2):
        with pytest.raises((RuntimeError, ValueError), match=r"(?i)scal|float8|shapes"):
            fp8func.linear(x, fp8func.tree.map(damage, cast), state)
    assert_identical(fp8func.linear(x, cast, state)[0], expected)


@pytest.mark.parametrize("field", ["data", "scale"])
def test_an_operand_that_only_wraps_its_memory(field):
    """Its address is 0, and cuBLASLt takes a scale at 0 for 1."""
    call = list(operands(32, 32, 32))
    expected = matmul(*call)
    call[1] = call[1]._replace(**{field: AsyncCollectiveTensor(getattr(call[1], field))})
    assert_identical(matmul(*call), expected)
