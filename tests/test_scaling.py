"""The rule from an amax to a scale, and the cast, as `quantize` and a state show them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from tests import oracles
from tests.helpers import assert_identical, error
from tests.oracles import E4M3, E5M2

FORMATS = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])
GRANULARITIES = ["tensorwise", "rowwise", (1, 128), (128, 128)]
ROWWISE = Recipe.rowwise().input


def assert_same_bytes(data, expected):
    """Equal bytes, but for the several that mean NaN."""
    nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(data.cpu().float().isnan().numpy(), nan)
    np.testing.assert_array_equal(data.view(torch.uint8).cpu().numpy()[~nan], expected.view(np.uint8)[~nan])


def assert_quantizes_like_the_oracle(tensor, scaling):
    quantized = fp8func.quantize(tensor, scaling)
    data, scales, values = oracles.quantize(oracles.to_numpy(tensor).reshape(-1, tensor.shape[-1]), scaling)
    assert (quantized.data.shape, quantized.data.dtype) == (tensor.shape, oracles.dtype_of(scaling))
    assert quantized.scale.dtype == torch.float32
    assert_same_bytes(quantized.data, data.reshape(tensor.shape))
    np.testing.assert_array_equal(oracles.to_numpy(quantized.scale).ravel(), scales.ravel())
    restored = quantized.dequantize().cpu()
    torch.testing.assert_close(restored, torch.tensor(values).view(tensor.shape).to(restored), equal_nan=True)


@FORMATS
def test_every_float8_value_and_rounding_boundary(device, dtype):
    values = np.arange(256, dtype=np.uint8).view(oracles.NUMPY[dtype]).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    points = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    quantized = fp8func.quantize(torch.tensor(points, device=device), Static(dtype, amax=oracles.LARGEST[dtype]))
    assert quantized.scale.item() == 1
    assert_same_bytes(quantized.data, points.astype(oracles.NUMPY[dtype]))


@FORMATS
def test_every_bfloat16_value(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(256, 256)
    assert_quantizes_like_the_oracle(values, Static(dtype, amax=3.3))


@FORMATS
def test_finite_values_saturate_and_the_others_become_nan(device, dtype):
    x = torch.tensor([7.0, 8.0, -1e4, 3e38, torch.inf, -torch.inf, torch.nan], device=device)
    restored = fp8func.quantize(x, Static(dtype, amax=7.0)).dequantize()
    assert restored[:4].tolist() == [7, 7, -7, 7]
    assert restored[4:].isnan().all()


@FORMATS
@pytest.mark.parametrize("power_of_two", [False, True])
def test_scales_over_all_of_float32(dtype, power_of_two):
    edges = oracles.LARGEST[dtype] * 2.0 ** torch.arange(-130.0, 111.0)
    anywhere = torch.randint(0, 0x7F800000, (500,), dtype=torch.int32).view(torch.float32)
    ends = torch.tensor([0.0, 1e-45, torch.finfo().tiny, torch.finfo().max])
    amaxes = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2), anywhere, ends])
    scaling = Dynamic(dtype, granularity="rowwise", power_of_two=power_of_two)
    assert_quantizes_like_the_oracle(amaxes[:, None], scaling)


@given(
    amax=st.floats(2.0**-149, torch.finfo().max, width=32),
    dtype=st.sampled_from([E4M3, E5M2]),
    margin=st.sampled_from([0, 1, 5, 20]),
    power_of_two=st.booleans(),
)
def test_a_state_predicts_by_the_same_rule(amax, dtype, margin, power_of_two):
    scaling = Delayed(dtype, margin=margin, power_of_two=power_of_two)
    state = fp8func.init_state(Recipe(input=scaling, grad_output=Delayed(E4M3)))
    _, state = fp8func.linear(torch.tensor([[-amax]]), torch.ones(1, 1), state)
    expected = oracles.scale_of(amax, dtype, margin, power_of_two)
    assert state.input.scale.item() == fp8func.update_state(state).input.scale.item() == expected


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_ragged_blocks_with_zeros_and_non_finite_values(device, granularity):
    x = torch.randn(130, 300) * torch.logspace(-3, 3, 130)[:, None] * torch.logspace(2, -2, 300)
    x[3], x[128:, 256:], x[5, 7], x[129, 0] = 0, 0, torch.nan, -torch.inf
    scaling = ROWWISE if granularity == "rowwise" else Dynamic(granularity=granularity)
    assert_quantizes_like_the_oracle(x.to(device), scaling)


@given(
    shape=st.tuples(st.integers(1, 140), st.integers(1, 270)),
    granularity=st.sampled_from(GRANULARITIES),
    dtype=st.sampled_from([None, E4M3, E5M2]),
    source=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    power_of_two=st.booleans(),
    exponent=st.integers(-30, 30),
    transposed=st.booleans(),
)
def test_any_matrix(shape, granularity, dtype, source, power_of_two, exponent, transposed):
    x = (torch.randn(shape) * 10.0**exponent).to(source)
    scaling = Dynamic(dtype, granularity=granularity, power_of_two=power_of_two)
    assert_quantizes_like_the_oracle(x.T if transposed else x, scaling)


@pytest.mark.parametrize("granularity", GRANULARITIES[:3], ids=str)
@pytest.mark.parametrize("shape", [(200,), (2, 3, 200)], ids=str)
def test_rows_run_along_the_last_axis(granularity, shape):
    assert_quantizes_like_the_oracle(torch.randn(shape), Dynamic(granularity=granularity))


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_an_empty_tensor(granularity):
    quantized = fp8func.quantize(torch.empty(0, 5), Dynamic(granularity=granularity))
    assert quantized.data.shape == quantized.dequantize().shape == (0, 5)


@FORMATS
def test_tensorwise_casts_are_within_one_step_of_torchao(dtype):
    pytest.importorskip("torchao")
    x = torch.randn(128, 256).bfloat16() * 37
    ours, (data, scale) = fp8func.quantize(x, Dynamic(dtype)), oracles.torchao_cast(x, Dynamic(dtype))
    steps = (ours.data.view(torch.uint8).int() - data.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.02
    assert error(ours.scale.flatten(), scale.flatten()) < 2e-7


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16], ids=str)
def test_rowwise_casts_equal_torchao(device, source):
    pytest.importorskip("torchao")
    x = (torch.randn(64, 256) * torch.logspace(-6, 6, 64)[:, None]).to(source)
    ours, (data, scale) = fp8func.quantize(x.to(device), ROWWISE), oracles.torchao_cast(x, ROWWISE)
    assert_identical((ours.data.cpu(), ours.scale.cpu().flatten()), (data, scale.flatten()))


@pytest.mark.parametrize(
    ("tensor", "scaling", "message"),
    [
        (torch.ones(2, 2), Delayed(), "Dynamic"),
        (torch.ones(2, 2), Recipe.dynamic(), "Dynamic"),
        (torch.ones(2, 2, dtype=torch.int64), Dynamic(), "int64"),
        ([1.0, 2.0], Dynamic(), "list"),
    ],
)
def test_quantize_refuses_bad_input(tensor, scaling, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp8func.quantize(tensor, scaling)


@pytest.mark.parametrize("shape", [(2, 192, 128), (2, 3, 20, 130)], ids=str)
def test_blocks_stay_within_each_matrix_of_a_stack(device, shape):
    x, scaling = torch.randn(shape, device=device), Dynamic(granularity=(128, 128))
    x[1] *= 1e-6
    stacked = fp8func.quantize(x, scaling)
    members = [fp8func.quantize(matrix, scaling) for matrix in x.flatten(0, -3)]
    assert_identical(list(stacked.scale.flatten(0, -3)), [member.scale for member in members])
    assert_identical(list(stacked.dequantize().flatten(0, -3)), [member.dequantize() for member in members])
    assert error(stacked.dequantize()[1], x[1]) < 0.04


def test_a_stack_with_scales_for_one_tall_matrix_still_dequantizes():
    scaling = Dynamic(granularity=(128, 128))
    tall = fp8func.quantize(torch.randn(256, 128), scaling)
    stack = fp8func.QuantizedTensor(tall.data.view(2, 128, 128), tall.scale, scaling)
    assert_identical(stack.dequantize().view(256, 128), tall.dequantize())
