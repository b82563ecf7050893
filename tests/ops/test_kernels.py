"""The kernels on a GPU against the reference on the CPU, byte for byte."""

import itertools

import pytest
import torch

from fp8func import ops
from fp8func.ops import activations
from fp8func.ops.routing import routes as routing
from tests.functional.layer import integers
from tests.helpers import assert_identical, error
from tests.ops import grouped_cases, step_cases
from tests.ops.cases import (
    DYNAMIC,
    JOINED,
    NORMS,
    PREDICTIONS,
    PRODUCERS,
    ROWWISE,
    SPECS,
    SUMMED,
    SUMMED_PRODUCERS,
    arguments,
    assert_column_sums,
    assert_gated_sums,
    assert_joined_sums,
    assert_norm_cast,
    assert_norm_gradients,
    by_gated_kernel,
    by_kernel,
    by_reference,
    gated_calls,
    joined_and_by_reference,
    joined_calls,
    junk_arguments,
    like_products,
    norm_case,
    norm_source,
    on_cpu,
    one_by_one,
)

pytestmark = pytest.mark.gpu
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def wide_range(*shape, dtype):
    x = torch.randn(*shape) * torch.randn(*shape).mul(2).exp().clamp(max=1e3)
    x.view(-1)[[3, 77, 201, 500]] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    return x.to("cuda", dtype)


def check(x, spec):
    for prediction in PREDICTIONS.values() if spec.rule.kind == "delayed" else [0.5, 2.0]:
        args = arguments(x, spec, prediction)
        assert_identical(by_kernel(spec, args), by_reference(spec, args))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SPECS)
def test_casts_match_the_reference(name, dtype):
    for shape in [(256, 512), (1000, 656), (7, 400)]:
        check(wide_range(*shape, dtype=dtype), SPECS[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["guarded", "rowwise", "lines", "squares", "mx"])
def test_ragged_rows(name, dtype):
    check(wide_range(301, 203, dtype=dtype), SPECS[name])


@pytest.mark.parametrize("name", ["guarded", "gradient", "dynamic", "static", "rowwise", "lines", "squares", "mx"])
def test_each_member_of_a_batch_has_its_own_scales(name):
    x = wide_range(2, 3, 130, 272, dtype=torch.bfloat16)
    check(x * 7.0 ** torch.arange(6, device="cuda", dtype=x.dtype).view(2, 3, 1, 1), SPECS[name])


@pytest.mark.parametrize("name", ["guarded", "rowwise"])
def test_views(name):
    x = wide_range(272, 528, dtype=torch.bfloat16)
    for view in [x.t(), x[:, :1].t(), x[:, 16:272], x[:, 1:257], x[::2, ::3], x[:1].expand(32, -1), x.double()]:
        check(view, SPECS[name])


@pytest.mark.parametrize("name", ["guarded", "dynamic"])
def test_more_tiles_than_programs(name):
    x = wide_range(2, 128 * 9000, dtype=torch.bfloat16)
    x[-1, -1] = 3e4
    check(x, SPECS[name])


@pytest.mark.parametrize("width", [64, 1024, 4096, 8192, 14336, 32768, 40000])
def test_whole_row_tiles(width):
    check(wide_range(37, width, dtype=torch.bfloat16), SPECS["rowwise-rows"])


@pytest.mark.parametrize("magnitude", [0.0, 1e-42, 1e-36, 1e-30, 1e30, 1e34])
def test_extreme_magnitudes(magnitude):
    for name in ["guarded", "dynamic", "lines", "mx"]:
        check(wide_range(128, 256, dtype=torch.float32) * magnitude, SPECS[name])


@pytest.mark.parametrize("name", [name for name in SPECS if name.endswith("-weight")])
def test_a_weight_with_float32_s_largest_values(name):
    x = wide_range(256, 512, dtype=torch.float32) * 1e34
    x[5, :2] = torch.tensor([1, -1]) * torch.finfo().max
    check(x, SPECS[name])


@pytest.mark.parametrize("magnitude", [0, 1])
@pytest.mark.parametrize("name", ["guarded", "classic"])
def test_junk_in_the_state(name, magnitude):
    for args in junk_arguments(torch.randn(256, 512, device="cuda") * magnitude, SPECS[name]):
        got = by_kernel(SPECS[name], args)
        assert_identical(got, by_reference(SPECS[name], args))
        assert error(got["data"].float() * got["scale"] + 1, args[0].x.cpu() + 1) < 0.04


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PRODUCERS)
def test_producers_match_the_reference(name, dtype):
    """Sums and exponentials differ in their last bits, which moves a few values by one float8 step.

    In its tail, and where it crosses zero, a derivative's terms cancel: neither digits nor a sign are left.
    """
    spec = PRODUCERS[name]
    for prediction in PREDICTIONS.values() if spec.rule.kind == "delayed" else [2.0]:
        x = torch.randn(203, 2 * 2000, device="cuda", dtype=dtype)
        args = arguments(x + 1 if "layer_norm" in name else x, spec, prediction)  # a mean near 0 has few digits
        results = by_kernel(spec, args)
        for key, expected in by_reference(spec, args).items():
            got = results[key]
            if expected.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
                steps = (got.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
                cancelled = (got.float() - expected.float()).abs() <= 2**-20 * expected.float().abs().max()
                assert ((steps <= 1) | cancelled).all()
                assert (steps > 0).float().mean() < 2e-3
            elif key == "sums":
                assert error(got, expected) < 1e-3
            else:  # an amax is one of the values, which are rounded to the dtype
                assert torch.isclose(got, expected, rtol=1e-5, atol=0).float().mean() > 0.998
                torch.testing.assert_close(got, expected, rtol=max(1e-5, 2 * torch.finfo(dtype).eps), atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation, hidden", [*((name, "e4m3") for name in activations.NAMES), ("silu", "")])
def test_a_gate_and_its_up_get_the_bytes_of_their_own_casts(activation, hidden, dtype):
    shapes = [(512, 4096), (203, 2000), (7, 93)] if activation == "silu" and hidden else [(512, 4096)]
    for shape, predictions in itertools.product(shapes, itertools.product([64.0, 2.0**-4, 0.0], repeat=2)):
        x = torch.randn(shape, dtype=dtype, device="cuda")
        x[0, :2] = torch.tensor([torch.nan, torch.inf])
        calls = gated_calls(x, activation, hidden, predictions)
        assert_identical(by_gated_kernel(*calls), [by_kernel(call.spec, call[1:]) for call in calls])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", SUMMED)
def test_a_cast_sums_columns(name, dtype):
    for shape in [(32896, 256), (1000, 656), (301, 203), (3, 130, 272)]:
        assert_column_sums(SUMMED[name], integers(*shape).to("cuda", dtype))
    assert_column_sums(SUMMED[name], integers(656, 1008).to("cuda", dtype).T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_column_sums_are_rounded_once(dtype):
    spec = SUMMED["gradient"]._replace(column_sums=str(dtype).removeprefix("torch."))
    assert_column_sums(spec, integers(5000, 656).to("cuda", dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", SUMMED_PRODUCERS)
def test_an_activation_s_gradient_sums_columns(name, dtype):
    assert_column_sums(SUMMED_PRODUCERS[name], torch.randn(1029, 4000, device="cuda", dtype=dtype), 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_casts_that_share_a_launch_sum_columns(dtype):
    for sums in [("float32", "float32"), ("", "float32")]:
        assert_gated_sums(torch.randn(1029, 2000, device="cuda", dtype=dtype), sums, 1e-3)
    assert_joined_sums([integers(1000, columns).to("cuda", dtype) for columns in (656, 128, 400)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", JOINED)
def test_casts_in_one_launch_match_the_reference(name, dtype):
    for shapes in [
        [(1000, 656), (1000, 128), (1000, 400)],
        [(2048, 512), (512, 512), (512, 2048)],
        [(7, 400), (33, 93)],
    ]:
        for predictions in [(2.0, 2.0**-4, 0.0), (0.0, 2.0, 2.0**12)]:
            calls = joined_calls(name, [wide_range(*shape, dtype=dtype) for shape in shapes], predictions)
            assert_identical(*joined_and_by_reference(calls))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("form", ["output", "grad_input", "grad_weight"])
def test_gemms_in_one_launch_match_the_reference(form, fast, dtype):
    spec, is_summed = ops.GemmSpec((0, 0), (0, 0), str(dtype).removeprefix("torch."), fast, False), form == "grad_input"
    for tokens in (1, 301, 1024):
        products = like_products(form, tokens, dtype, "cuda")
        expected = one_by_one(spec._replace(emulate=True), products, is_summed)
        for got, wanted in zip(ops.matmul_together(spec, products, is_summed), expected, strict=True):
            assert error(got, wanted) < (4e-3 if fast else 4e-4) + torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("dtype, gain_dtype", [*zip(DTYPES, DTYPES, strict=True), (torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("columns", [1, 33, 64, 2048, 5120, 32768])
def test_a_norm_s_gradients_match_autograd(columns, dtype, gain_dtype):
    for rows in (1, 37, 2500):
        assert_norm_gradients(*norm_case("rms gain", rows, columns, dtype, gain_dtype, "cuda"), 1e-4)


@pytest.mark.parametrize("dtype, gain_dtype", [*zip(DTYPES, DTYPES, strict=True), (torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("columns", [33, 1280, 5120, 32768])
def test_a_layer_norm_s_gradients_match_autograd(columns, dtype, gain_dtype):
    for rows in (1, 37, 2500):
        assert_norm_gradients(*norm_case("layer gain shift", rows, columns, dtype, gain_dtype, "cuda"), 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", NORMS)
def test_each_norm_matches_torch_s(kind, dtype):
    assert_norm_cast(kind, norm_source(kind, 1029, 1280, dtype, torch.float32, "cuda"))
    assert_norm_gradients(*norm_case(kind, 1029, 1280, dtype, torch.float32, "cuda", torch.bfloat16), 1e-4)


@pytest.mark.parametrize("shape", [(256, 512), (1000, 656), (7, 33), (3, 130, 272)])
def test_transpose(shape):
    data = torch.randint(256, shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
    expected = ops.transpose(ops.Float8(data, None), True).data
    for _ in range(2):
        assert_identical(ops.transpose(ops.Float8(data.cuda(), None), False).data.cpu(), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
@pytest.mark.parametrize(
    "rules",
    [
        (DYNAMIC, DYNAMIC),
        (DYNAMIC._replace(format="e5m2"), DYNAMIC),
        (DYNAMIC, DYNAMIC._replace(format="e5m2")),
        (ROWWISE, ROWWISE),
        (ROWWISE._replace(format="e5m2"), ROWWISE),
        (ROWWISE, ROWWISE._replace(format="e5m2")),
        (SPECS["mx"].rule,) * 2,
        *[(SPECS[a].rule, SPECS[b].rule) for a, b in [("lines",) * 2, ("lines", "squares"), ("squares", "lines")]],
    ],
    ids=lambda rules: "-".join(f"{rule.format}{rule.block}" for rule in rules),
)
def test_gemms_match_the_reference(rules, batch, dtype):
    """Magnitudes differ by row and by block, since scales in a wrong layout raise no error."""
    for rows, depth, columns in [(256, 384, 384), (7, 640, 200), (128, 100, 128)]:

        def operand(count, rule, depth=depth):
            sizes = 4.0 ** torch.randint(-2, 2, (*batch, count // 128 + 1, depth // 128 + 1)).float()
            x = torch.randn(*batch, count, depth) * torch.rand(count, 1)
            x = x * sizes.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :count, :depth]
            return ops.cast(ops.CastSpec(rule, rows=True, emulate=True), ops.Source(x.cuda())).rows

        operands = (operand(rows, rules[0]), operand(columns, rules[1]), ops.Extent(rows, columns, depth))
        spec = ops.GemmSpec(rules[0].block, rules[1].block, dtype, False, False)
        for bias in [None, torch.randn(*batch, columns, device="cuda", dtype=getattr(torch, dtype))]:
            expected = ops.matmul(spec._replace(emulate=True), *operands, bias)
            assert error(ops.matmul(spec, *operands, bias), expected) < 4e-3


# The groups' sizes, the inputs and the outputs. The second has many more tiles than the GPU has programs.
GROUPED_SHAPES = [
    ([0, 1, 700, 0, 129], 656, 400),
    ([(i * 97) % 600 for i in range(300)], 640, 528),
    ([5, 0, 300], 4224, 48),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", grouped_cases.PRODUCTS)
def test_grouped_gemms_match_the_reference(name, dtype):
    for shape in GROUPED_SHAPES[:2]:
        for run, expected in grouped_cases.products(name, *shape, dtype, "cuda"):
            assert error(run(), expected) < 4e-3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", grouped_cases.FLOAT8_PRODUCTS)
def test_hopper_s_grouped_gemms_match_the_reference(name, dtype):
    """Its warps wait for each other, and a missing wait would show as results that change between runs."""
    if not ops.support.has_gluon(torch.device("cuda")):
        pytest.skip("needs Hopper, and a Triton whose Gluon is known")
    from fp8func.ops.gemm import grouped_hopper

    for shape in GROUPED_SHAPES:
        for run, expected in grouped_cases.products(name, *shape, dtype, "cuda", grouped_hopper):
            first = run()
            assert error(first, expected) < 4e-3
            assert all(torch.equal(run(), first) for _ in range(10))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", grouped_cases.ACTIVATIONS)
def test_an_expert_s_activation_has_autograd_s_gradients(name, dtype):
    for rows, hidden in [(1024, 768), (203, 2000)]:
        grouped_cases.assert_activation_gradients(name, rows, hidden, dtype, "cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", grouped_cases.WEIGHTED)
def test_an_expert_s_activation_gradient_is_cast_by_rows_and_blocks(name, dtype):
    for rows, hidden in [(1024, 768), (203, 400 if name.startswith("rowwise") else 384)]:
        grouped_cases.assert_weighted_cast(name, rows, hidden, dtype, "cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_of_rows(dtype):
    for run, expected in grouped_cases.sums(dtype, "cuda"):
        assert error(run(), expected) < torch.finfo(dtype).eps


@pytest.mark.parametrize("count", [1, 5, 300])
def test_routes_match_the_reference(count):
    index = torch.randint(-2, count + 2, (700, 3))
    assert_identical(on_cpu(routing.by_index(index.cuda(), count)), routing.by_index(index, count))


@pytest.mark.parametrize(("rule", "length"), step_cases.CASES)
def test_ending_a_step_matches_the_reference(rule, length):
    operands = step_cases.operands(rule, length, "cuda")
    assert_identical(step_cases.by_reference(*operands), step_cases.by_kernels(*operands))


def test_routes_and_their_weights_match_the_reference_at_odd_sizes():
    for run, expected in grouped_cases.routes("cuda"):
        for _ in range(2):
            assert_identical(run(), expected)
