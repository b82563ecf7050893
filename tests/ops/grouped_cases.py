"""The experts' kernels beside their references, for the tests that compile, interpret and run them."""

import torch
import torch.nn.functional as F

from fp8func import ops, scaling
from fp8func.ops import Amaxes, CastSpec, Extent, Float8, GemmSpec, Scales, Source
from fp8func.ops.casts import unquantized
from fp8func.ops.casts.grouped import cast_stack
from fp8func.ops.gemm import grouped, grouped_kernel
from fp8func.ops.routing import routes as routing
from fp8func.ops.routing import slot_kernels
from fp8func.ops.routing.sums import sum_by_kernel
from tests.helpers import error
from tests.ops.cases import DYNAMIC, LINES, ROWWISE, SQUARES, by_kernel, by_reference, on_cpu

# The rules of both operands, or None for high precision; and whether to accumulate fast.
PRODUCTS = {
    "fast": (DYNAMIC, DYNAMIC, True),
    "promoted": (DYNAMIC._replace(format="e5m2"), DYNAMIC, False),
    "rowwise": (ROWWISE, ROWWISE, True),
    "rowwise-promoted": (ROWWISE, ROWWISE, False),
    "squares": (LINES, SQUARES, False),
    "lines": (LINES, LINES, False),
    "squares-first": (SQUARES, LINES, False),
    "exact": (None, None, False),
}
FLOAT8_PRODUCTS = [name for name, (rule, *_) in PRODUCTS.items() if rule]


def uneven(*shape, device):
    """Magnitudes differ by row and by block, since scales in a wrong layout raise no error."""
    sizes = 2.0 ** torch.randint(-2, 2, (*shape[:-1], shape[-1] // 128 + 1)).float()
    return (torch.randn(shape) * sizes.repeat_interleave(128, -1)[..., : shape[-1]]).to(device)


def products(name, sizes, inputs, outputs, dtype, device, kernel=grouped_kernel):
    """For both forms of the GEMM: a function that runs the kernel, and the reference's result."""
    first, second, fast = PRODUCTS[name]
    route = routing.by_offsets(torch.tensor(sizes, device=device).cumsum(0), sum(sizes) + 3)
    slots, blocks = len(route.copies), [(rule or DYNAMIC).block for rule in (first, second)]
    spec = GemmSpec(*blocks, str(dtype).removeprefix("torch."), fast, False)

    def cast(rule, x):
        if rule is None:
            return Float8(x.to(dtype), None)
        run = cast_stack if x.ndim == 3 else ops.cast
        return run(CastSpec(rule, rows=True, emulate=True), Source(x)).rows

    x, g = (uneven(slots, width, device=device) * (route.copies >= 0)[:, None] for width in (inputs, outputs))
    w, bias = uneven(len(sizes), outputs, inputs, device=device), uneven(len(sizes), outputs, device=device).to(dtype)
    for a, b, addend, extent in [
        (cast(first, x), cast(second, w), bias, Extent(slots, outputs, inputs)),
        (cast(first, g.T.contiguous()), cast(second, x.T.contiguous()), None, Extent(outputs, inputs, slots)),
    ]:
        arguments = spec, a, b, addend, route.groups, route.ends, *extent[:2]
        yield (
            lambda own=arguments: kernel.grouped_matmul(*own)[..., : own[-1]],
            grouped._reference(spec, a, b, addend, route.ends, extent),
        )


def _swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _clamped_swiglu(x):
    """A value that is just at the limit keeps its gradient."""
    x = torch.where(x > 1.5, 1.5, x)
    gate, up = x[:, ::2], torch.where(x[:, 1::2] < -1.5, -1.5, x[:, 1::2])
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# By the producer of its gradient: an expert's activation, in plain torch, and by its name and limit.
ACTIVATIONS = {
    "weighted_grad": (_swiglu, "silu", None),
    "ungated_grad": (lambda x: x.relu().square(), "relu2", None),
    "clamped_grad": (_clamped_swiglu, "quick_gelu", 1.5),
}


def activation_case(name, rows, hidden, dtype, device):
    """A spec and a source for an activation's gradient; and in float64, the weighted activation and both gradients."""
    function, activation, limit = ACTIVATIONS[name]
    x = uneven(rows, hidden if name == "ungated_grad" else 2 * hidden, device="cpu").to(dtype)
    grad, weight = uneven(rows, hidden, device="cpu").to(dtype), torch.rand(rows) + 0.1
    weighted, pull = torch.func.vjp(lambda x, weight: function(x) * weight[:, None], x.double(), weight.double())
    spec = CastSpec(DYNAMIC, producer=name, activation=activation, cap=limit)
    source = Source(x.to(device), grad=grad.to(device), weight=weight.to(device))
    return spec, source, (weighted, *pull(grad.double()))


def assert_activation_gradients(name, rows, hidden, dtype, device):
    spec, source, (_, *expected) = activation_case(name, rows, hidden, dtype, device)
    values, sums = on_cpu(unquantized.produce_with_sums_by_kernel(spec, source, dtype))
    for got, wanted in zip((values, sums.sum(1)), expected, strict=True):
        assert error(got, wanted) < max(1e-5, 2 * torch.finfo(dtype).eps)


# The casts of an activation's gradient with scales for rows or blocks: as experts train, and if a stack is frozen.
WEIGHTED = {
    f"{family}{case}": CastSpec(rule, True, columns, producer=producer, activation="silu", hidden=hidden)
    for family, rule, producer in [("rowwise", ROWWISE, "weighted_grad"), ("lines", LINES, "weighted_blocks_grad")]
    for case, columns, hidden in [("", True, "e4m3"), ("-rows", False, ""), ("-up", True, ""), ("-down", False, "e4m3")]
}


def assert_weighted_cast(name, rows, hidden, dtype, device):
    """Against the reference, and against autograd. Exponentials differ in their last bits, which moves a few values."""
    spec = WEIGHTED[name]
    _, source, (weighted, grad, grad_weight) = activation_case("weighted_grad", rows, hidden, dtype, device)
    got, expected = (run(spec, (source, Scales(), Amaxes())) for run in (by_kernel, by_reference))
    assert got.keys() == expected.keys()
    assert error(got["sums"], expected["sums"]) < 1e-3
    assert error(got["sums"].sum(1), grad_weight) < max(1e-5, 2 * torch.finfo(dtype).eps)
    for data, scale, exact in [
        ("data", "scale", grad),
        ("data_t", "scale_t", grad.T),
        ("byproduct", "byproduct_scale", weighted.T),
    ]:
        if data in got:
            assert (got[data].float() != expected[data].float()).float().mean() < 5e-3
            ours, wanted = (scaling.dequantize(each[data], each[scale], spec.rule.block) for each in (got, expected))
            assert error(ours, wanted) < 5e-3
            assert error(ours[: exact.shape[0], : exact.shape[1]], exact) < 0.04


def sums(dtype, device):
    """For each use of `sum_rows_`: a function that runs the kernel, and the sums from a loop."""
    x, picks = torch.randn(50, 1100).to(dtype), torch.randint(-1, 50, (36,), dtype=torch.int32)
    ends = torch.tensor([0, 1, 1, 20, 30, 30], dtype=torch.int32)
    for count, own_ends, weights, add in [
        (36, None, None, False),
        (12, None, torch.randn(36), False),
        (3, None, torch.randn(36).to(dtype), False),
        (6, ends, None, False),
        (6, ends, torch.randn(36), True),
    ]:
        out, bounds = torch.randn(count, 1100).to(dtype), range(0, 37, 36 // count) if own_ends is None else [0, *ends]
        terms = x[picks].double() * (picks >= 0)[:, None] * (1 if weights is None else weights[:, None])
        expected = torch.stack([terms[bounds[i] : bounds[i + 1]].sum(0) for i in range(count)]) + add * out
        moved = [each if each is None else each.to(device) for each in (out, x, picks, own_ends, weights)]
        yield lambda own=(add, *moved): sum_by_kernel(*own) or own[1], expected.to(device)


def routes(device):
    """For routing, and for splitting the routes' weights: a function that runs the kernels, and the CPU's result."""
    sizes = [(300, 3, 5, torch.int64), (1, 1, 1, torch.int64), (9000, 2, 2, torch.int64), (16, 2, 40, torch.uint8)]
    for (tokens, each, count, dtype), scale in zip(sizes, [0.25, None, 2.0**120, None], strict=True):
        index, weights = (
            torch.randint(-2, count + 2, (each, tokens)).to(dtype).T,
            torch.randn(tokens, each).mul(4).exp(),
        )
        weights.view(-1)[3:7] = torch.tensor([torch.nan, torch.inf, 0.0, -1e-42])[: max(0, tokens * each - 3)]
        route, scale = routing.by_index(index, count), scale and torch.tensor(scale)
        own = count, index.to(device)
        yield lambda own=own: on_cpu(slot_kernels.route(*own)), list(route)
        own = [t if t is None else t.to(device) for t in (weights.bfloat16(), route.copies, scale)]
        expected = routing.split_weights(weights.bfloat16(), route, scale, 2.0**-12)
        yield lambda own=own: on_cpu(slot_kernels.split_weights(2.0**-12, *own)), expected
