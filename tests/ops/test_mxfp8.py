"""MXFP8 against torchao's prototype, and the call that only Blackwell can run."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fp8func
from fp8func import Dynamic, Recipe, ops
from fp8func.ops.casts import operators as cast_operators
from tests import oracles
from tests.functional.layer import RAGGED, assert_within, operands, run_backward
from tests.helpers import assert_identical, error
from tests.ops.cases import SPECS
from tests.ops.faked import nvidia, pretending


def by_torchao(x):
    """The data and the swizzled scales of a matrix, padded with zeros to 128 x 128 tiles."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    x = F.pad(x, (0, -x.shape[1] % 128, 0, -x.shape[0] % 128)).contiguous()
    scales, data = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    return data, to_blocked(scales).view(torch.uint8).flatten()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(128, 128), (384, 640), (200, 272)])
def test_bytes_and_swizzled_scales_are_torchaos(device, shape, dtype):
    x = (torch.randn(shape) * torch.randn(shape[0], 1).mul(4).exp() * torch.randn(shape[1]).exp()).to(dtype)
    x[:40, 32:64] = 0
    cast = ops.cast(SPECS["mx"], ops.Source(x.to(device)))
    for (data, scale), matrix in ((cast.rows, x), (cast.columns, x.T)):
        assert_identical((data.cpu(), scale.cpu().flatten()), by_torchao(matrix))


def test_quantize_gives_plain_scales():
    x, scaling = torch.randn(3, 50, 100), Recipe.mxfp8().input
    cast, (_, scales, values) = fp8func.quantize(x, scaling), oracles.quantize(x.view(150, 100).numpy(), scaling)
    assert cast.scale.shape == (3, 50, 4) and cast.scale.view(150, 4).tolist() == scales.tolist()
    assert cast.dequantize().view(150, 100).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dynamic(granularity=(1, 32)), "power_of_two must be True"),
        (lambda: Recipe.mxfp8(weight=Dynamic(granularity=(128, 128))), "one is mxfp8 and the other blockwise"),
        (lambda: Recipe.mxfp8(input=Dynamic(torch.float8_e5m2, granularity=(1, 32), power_of_two=True)), "no e5m2"),
        (lambda: Recipe.mxfp8(fast_accum=("output",)), "no fast accumulator"),
    ],
)
def test_what_no_gemm_takes_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def blackwell(*args, real=F.scaled_mm):
    """`F.scaled_mm` as it is documented: the meta device checks the arguments, and torchao reads the scales."""
    from torchao.prototype.mx_formats.utils import from_blocked

    real(*[each.to("meta") if isinstance(each, torch.Tensor) else each for each in args])
    a, b, a_scale, a_kind, b_scale, b_kind, a_swizzle, b_swizzle, bias, dtype = args
    assert a_kind == b_kind == F.ScalingType.BlockWise1x32 and a_swizzle == b_swizzle == F.SwizzleType.SWIZZLE_32_4_4
    assert a.stride(1) == b.stride(0) == 1 and a_scale.dtype == b_scale.dtype == torch.float8_e8m0fnu
    left, right = (
        data.float() * from_blocked(scale, len(data), data.shape[1] // 32).float().repeat_interleave(32, 1)
        for data, scale in ((a, a_scale), (b.T, b_scale))
    )
    return (left @ right.T + (0 if bias is None else bias)).to(dtype)


@pytest.fixture
def sm_100(monkeypatch):
    monkeypatch.setattr(cast_operators, "has_kernel", lambda x, spec: False)
    monkeypatch.setattr(F, "scaled_mm", mock.Mock(side_effect=blackwell))
    with pretending(nvidia(10, 0)):
        yield F.scaled_mm


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [RAGGED, (256, 384, 130)])
def test_sm_100_calls_scaled_mm(sm_100, shape, dtype):
    x, w, g = operands(shape=shape, dtype=dtype)
    results = run_backward(x, w, g, fp8func.init_state("mxfp8"), w[:, 0])[0]
    assert_within(results, oracles.float8_layer(x, w, g, Recipe.mxfp8(), w[:, 0]), 0.005)
    assert sm_100.call_count == 3 + 2  # and the checks, with a bias and without


def test_scales_that_sm_100_read_otherwise_would_be_noticed(sm_100):
    sm_100.side_effect = lambda a, b, scale, *rest: blackwell(a, b, scale.view(-1, 32, 16).mT.flatten(), *rest)
    with pytest.raises(RuntimeError, match=r"sm_100.*mxfp8 recipe in float32 is wrong"):
        run_backward(*operands(), fp8func.init_state("mxfp8"))


def test_hopper_emulates_the_gemm_and_says_so():
    assert ops.support.obstacle(nvidia(9, 0), "mxfp8") == "sm_90 has no mxfp8 float8 GEMM"
    assert ops.support.obstacle(nvidia(10, 0), "mxfp8", grouped=True) == "experts have no mxfp8 GEMM"
    x, w, g = operands(shape=RAGGED)
    expected = run_backward(x, w, g, fp8func.init_state("mxfp8"))[0]
    with (
        mock.patch.object(cast_operators, "has_kernel", lambda x, spec: False),
        mock.patch.object(ops.exact, "add_product_", lambda out, a, b, fresh: out.copy_(a.float() @ b.float())),
        pretending(nvidia(9, 0)),
        pytest.warns(UserWarning, match="emulating float8, because sm_90 has no mxfp8"),
    ):
        assert max(map(error, run_backward(x, w, g, fp8func.init_state("mxfp8"))[0], expected)) < 1e-6
