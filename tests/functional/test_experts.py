"""`grouped_linear` and `swiglu_experts`, against loops over the experts."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fp8func
from fp8func import Dynamic, Recipe
from fp8func.recipe import GEMMS
from fp8func.stages import activation
from tests import oracles
from tests.functional.layer import MIXED, PRESETS, integers
from tests.helpers import assert_identical, error

EXACT = Recipe(high_precision=tuple(GEMMS))
RECIPES = {name: getattr(Recipe, name)() for name in PRESETS} | {
    "mixed": MIXED,
    "exact grad_weight": Recipe.rowwise(high_precision=("grad_weight",)),
    "exact output": Recipe(high_precision=("output",)),
    "higher order": Recipe(higher_order=True),
}
SIZES = {
    "uneven": [5, 0, 130, 1, 0],
    "one token": [0, 1, 0],
    "one expert takes all": [0, 0, 300],
    "256 experts": [i % 3 for i in range(256)],
    "no token": [0, 0],
}


def fresh(recipe, device, count=None):
    return (
        fp8func.init_state(recipe, device=device) if count is None else tuple(fresh(recipe, device) for _ in range(2))
    )


def differentiate(function, g, *leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, g.to(y.dtype), materialize_grads=True)


def looped_linear(x, w, bias, ends):
    parts = [F.linear(x[start:end], w[i], bias[i]) for i, (start, end) in enumerate(itertools.pairwise([0, *ends]))]
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - ends[-1]))


def looped_experts(x, weights, w_gate_up, w_down, index):
    y = 0
    for expert, (first, second) in enumerate(zip(w_gate_up, w_down, strict=True)):
        gate, up = F.linear(x, first).chunk(2, -1)
        y = y + F.linear(F.silu(gate) * up, second) * torch.where(index == expert, weights, 0).sum(-1, keepdim=True)
    return y


def both_linears(recipe, offsets, x, w, bias, g, ends=None):
    state = fresh(recipe, x.device)
    ours = differentiate(lambda x, w, bias: fp8func.grouped_linear(x, w, offsets, state, bias=bias)[0], g, x, w, bias)
    wide = [each.double() for each in (x, w, bias)]
    return ours, differentiate(lambda *leaves: looped_linear(*leaves, ends or offsets.tolist()), g, *wide)


def whole_numbers(sizes, device, inputs=48, outputs=80, spare=7):
    rows = sum(sizes) + spare
    shapes = (rows, inputs), (len(sizes), outputs, inputs), (len(sizes), outputs), (rows, outputs)
    return torch.tensor(sizes, device=device).cumsum(0).int(), *(integers(*s, device=device, largest=2) for s in shapes)


def layer(device, dtype=torch.float32, tokens=70, width=64, hidden=48, experts=5, top=2):
    """x, weights and both stacks; the index; and a cotangent. The last expert is idle."""
    x, g = torch.randn(2, tokens, width)
    stacks = torch.randn(experts, 2 * hidden, width) / width**0.5, torch.randn(experts, width, hidden) / hidden**0.5
    weights, index = torch.randn(tokens, experts - 1).softmax(-1).topk(top)
    return [each.to(device, dtype) for each in (x, weights, *stacks)], index.to(device), g.to(device, dtype)


def ours(index, state):
    return lambda x, weights, *stacks: fp8func.swiglu_experts(x, index, weights, *stacks, state)[0]


def assert_near_the_loop(leaves, index, g, recipe=None, bound=0.12):
    results = differentiate(ours(index, fresh(recipe, g.device, 2)), g, *leaves)
    expected = differentiate(lambda *own: looped_experts(*own, index), g, *(leaf.double() for leaf in leaves))
    for got, wanted, like in zip(results, expected, (g, *leaves), strict=True):
        assert got.dtype == like.dtype
        assert error(got, wanted) < bound
    return results


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise", EXACT], ids=str)
@pytest.mark.parametrize("sizes", SIZES)
def test_values_that_float8_holds_give_the_exact_result(device, recipe, sizes):
    """So an idle expert's gradient is exactly zero, as are the rows past the last end."""
    for got, expected in zip(*both_linears(recipe, *whole_numbers(SIZES[sizes], device)), strict=True):
        torch.testing.assert_close(
            got.double(), expected, rtol=1e-6 * (recipe == "blockwise"), atol=1e-4 * (recipe == "blockwise")
        )


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", EXACT], ids=str)
@pytest.mark.parametrize("layout", ["ragged", "transposed", "one wide"])
def test_any_widths_and_layouts(device, recipe, layout):
    offsets, x, w, bias, g = whole_numbers([3, 0, 9], device, *((1, 1) if layout == "one wide" else (50, 21)))
    w = w.mT.contiguous().mT if layout == "transposed" else w
    for got, expected in zip(*both_linears(recipe, offsets, x, w, bias, g), strict=True):
        assert torch.equal(got.double(), expected)


@pytest.mark.parametrize("name", ["dynamic", "blockwise"])
def test_each_group_is_cast_as_a_layer_of_its_own_would_be(device, name):
    """The groups have one amax, so that sharing a scale changes nothing."""
    x, w, g = (torch.randn(shape).clamp(-3, 3).to(device) for shape in [(340, 160), (2, 144, 160), (340, 144)])
    x[[0, -1], 0] = g[[0, -1], 0] = w[:, 0, 0] = 3
    (y, grad_x, grad_w, _), _ = both_linears(name, torch.tensor([140, 340], device=device), x, w, w[..., 0] * 0, g)
    for i, rows in enumerate([slice(140), slice(140, None)]):
        expected = oracles.float8_layer(x[rows], w[i], g[rows], RECIPES[name])
        for got, wanted in zip((y[rows], grad_x[rows], grad_w[i]), expected, strict=True):
            assert error(got, wanted) < (1e-3 if device == "cuda" else 1e-6)


@pytest.mark.parametrize("name", PRESETS)
def test_rows_past_the_last_end_may_hold_anything(device, name):
    offsets, x, w, bias, g = whole_numbers([4, 9], device)
    clean = both_linears(name, offsets, x, w, bias, g)[0]
    x[-3], x[-2], g[-3], g[-2] = torch.nan, 1e30, torch.inf, 1e30
    assert_identical(both_linears(name, offsets, x, w, bias, g)[0], clean)


@pytest.mark.parametrize(
    ("given", "ends"), [([5, 2, 9], [5, 5, 9]), ([-4, 3, 10**6], [0, 3, 12]), ([2**40, -(2**40), 1], [12, 12, 12])]
)
def test_bad_offsets_are_held_in_bounds(device, given, ends):
    _, *operands = whole_numbers([4, 4, 4], device, spare=0)
    for got, expected in zip(*both_linears(None, torch.tensor(given, device=device), *operands, ends), strict=True):
        assert torch.equal(got.double(), expected)


@pytest.mark.parametrize("name", RECIPES)
def test_experts_in_every_recipe(device, name):
    *_, grad_gate_up, grad_down = assert_near_the_loop(*layer(device, torch.bfloat16), RECIPES[name])
    assert not grad_gate_up[-1].any()
    assert not grad_down[-1].any()


@pytest.mark.parametrize("name", ["rowwise", "blockwise"])
@pytest.mark.parametrize("trained", [(0, 1, 2, 3), (0,), (0, 2), (1, 3)], ids=str)
def test_scales_for_rows_and_blocks_need_no_stored_gradient_of_the_activation(device, name, trained, monkeypatch):
    monkeypatch.setattr(activation, "produce_with_sums", None)
    leaves, index, g = layer(device, torch.bfloat16, hidden=256)
    expected = differentiate(lambda *own: looped_experts(*own, index), g, *(leaf.double() for leaf in leaves))
    wanted = [leaves[i].requires_grad_() for i in trained]
    grads = torch.autograd.grad(ours(index, fresh(name, device, 2))(*leaves), wanted, g)
    assert all(error(grad, expected[1 + i]) < 0.09 for grad, i in zip(grads, trained, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_experts_in_high_precision(device, dtype):
    assert_near_the_loop(*layer(device, dtype), EXACT, 1e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 1},
        {"top": 1, "tokens": 300},
        {"width": 50, "hidden": 21},
        {"hidden": 528},
        {"experts": 256, "top": 8},
    ],
    ids=str,
)
def test_experts_of_any_shape(device, shape):
    assert_near_the_loop(*layer(device, torch.bfloat16, **shape), bound=0.2 if shape.get("tokens") else 0.12)


@pytest.mark.parametrize("name", ["delayed", "rowwise", "exact output"])
@pytest.mark.parametrize("size", [1e-6, 1e4])
def test_routing_weights_of_any_size(device, name, size):
    (x, weights, *stacks), index, g = layer(device)
    assert_near_the_loop([x, weights * size, *stacks], index, g, RECIPES[name])


@pytest.mark.parametrize("name", ["delayed", "dynamic", "rowwise"])
@pytest.mark.parametrize(("outlier", "share"), [(60, 0.05), (1, 1e-4)])
def test_an_expert_with_small_weights_keeps_its_gradient(device, name, outlier, share):
    (x, weights, *stacks), index, g = layer(device)
    index[0], x[0] = torch.tensor([1, 2]), x[0] * outlier
    leaves = x, torch.where(index == 0, weights * share, weights), *stacks
    got = differentiate(ours(index, fresh(RECIPES[name], device, 2)), g, *leaves)
    wanted = differentiate(lambda *own: looped_experts(*own, index), g, *leaves)
    assert error(got[-1][0], wanted[-1][0]) < 0.13
    assert error(got[2][index == 0], wanted[2][index == 0]) < 0.13


@pytest.mark.parametrize("name", ["delayed", "blockwise", "exact output"])
def test_an_index_outside_the_experts_contributes_nothing(device, name):
    leaves, index, g = layer(device, torch.bfloat16)
    index[:10, 0], index[10:20, 1], index[20], index[21] = -1, 5, 2**40 + 1, 3
    leaves[1][20] = torch.nan
    y, grad_x, grad_weights, *_ = assert_near_the_loop(leaves, index, g, RECIPES[name])
    assert not torch.cat([y[20], grad_x[20], grad_weights[:10, 0], grad_weights[20]]).any()


def test_no_tokens_and_leading_axes(device):
    (x, weights, *stacks), index, g = layer(device, torch.bfloat16)
    state, flat = fresh(None, device, 2), differentiate(ours(index, fresh(None, device, 2)), g, x, weights, *stacks)
    x, weights, index, g = (each.unflatten(0, (7, 10)) for each in (x, weights, index, g))
    shaped = differentiate(ours(index, state), g, x, weights, *stacks)
    assert shaped[0].shape == x.shape
    assert_identical([each.flatten() for each in shaped], [each.flatten() for each in flat])
    y, _, _, *grads = differentiate(ours(index[:0], state), g[:0], x[:0], weights[:0], *stacks)
    assert y.shape == (0, 10, 64)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("trained", range(4))
def test_each_gradient_alone(device, trained):
    leaves, index, g = layer(device, torch.bfloat16)
    function = ours(index, fresh(None, device, 2))
    expected = differentiate(lambda *own: looped_experts(*own, index), g, *(leaf.double() for leaf in leaves))
    leaves[trained].requires_grad_()
    assert error(torch.autograd.grad(function(*leaves), leaves[trained], g)[0], expected[1 + trained]) < 0.12


def step_of(index, g):
    def loss(leaves, state):
        y, state = fp8func.swiglu_experts(leaves[0], index, *leaves[1:], state)
        return (y * g).float().sum(), state

    return loss


def test_the_state_records_every_operand(device):
    leaves, index, g = layer(device)
    (_, (first, second)), _ = fp8func.value_and_grad(step_of(index, g))(leaves, fresh(None, device, 2))
    recorded = [each.amax_history[0] for each in (first.input, first.weight, second.weight, second.grad_output)]
    sizes = [leaves[0].abs().max(), *(w.bfloat16().abs().max().float() for w in leaves[2:]), g.abs().max()]
    assert_identical(recorded, sizes)
    gate, up = torch.einsum("td,tkhd->tkh", leaves[0], leaves[2][index]).chunk(2, -1)
    assert second.input.amax_history[0].item() == pytest.approx((F.silu(gate) * up).abs().max().item(), rel=0.1)
    assert first.grad_output.amax_history[0] > 0


@pytest.mark.parametrize("name", ["delayed", "blockwise"])
def test_compiled_once_for_any_routing_and_token_count(device, name):
    def step(leaves, state, index, g):
        return fp8func.value_and_grad(step_of(index, g))(leaves, state)[1]

    def forward(index, state, *leaves):
        return ours(index, state)(*leaves)

    options = {"fullgraph": True, "dynamic": True, "backend": "inductor" if device == "cuda" else "aot_eager"}
    compiled_step, compiled, state = (
        torch.compile(step, **options),
        torch.compile(forward, **options),
        fresh(name, device, 2),
    )
    for i, tokens in enumerate([70, 70, 333]):
        leaves, index, g = layer(device, torch.bfloat16, tokens)
        expected = step(leaves, state, index, g)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = compiled_step(leaves, state, index, g)
            results += differentiate(lambda *own, index=index: compiled(index, state, *own), g, *leaves)[1:]
        assert all(error(got, wanted) < 0.02 for got, wanted in zip(results, expected * 2, strict=True))
    assert_identical(torch.func.grad(step_of(index, g), has_aux=True)(leaves, state)[0], expected)


def test_a_compiled_grouped_linear(device):
    offsets, x, w, bias, g = whole_numbers([5, 0, 130], device)
    state, backend = fresh(None, device), "inductor" if device == "cuda" else "aot_eager"
    function = torch.compile(
        lambda x, w, bias: fp8func.grouped_linear(x, w, offsets, state, bias=bias)[0], fullgraph=True, backend=backend
    )
    assert_identical(differentiate(function, g, x, w, bias), both_linears(None, offsets, x, w, bias, g)[0])


@pytest.mark.parametrize("name", PRESETS)
def test_weights_cast_once(device, name):
    (x, weights, *stacks), index, g = layer(device, torch.bfloat16)
    state = fresh(name, device, 2)

    def precast(x, weights, *stacks):
        return ours(index, state)(x, weights, *(fp8func.quantize_weight(w, state[0])[0] for w in stacks))

    assert_identical(*(differentiate(f, g, x, weights, *stacks) for f in (precast, ours(index, state))))


def test_autocast_and_remat(device):
    leaves, index, g = layer(device)
    function = ours(index, fresh(None, device, 2))
    with torch.autocast(device, torch.bfloat16):
        results = differentiate(function, g, *leaves)
        assert_identical(differentiate(fp8func.remat(function), g, *leaves), results)
    assert [each.dtype for each in results] == [torch.bfloat16, *[torch.float32] * 4]
    assert all(error(*pair) < 0.06 for pair in zip(results, differentiate(function, g, *leaves), strict=True))


@pytest.mark.parametrize("name", PRESETS)
def test_no_copy_of_the_permuted_tokens_is_held_in_high_precision(name):
    (x, weights, *stacks), index, _ = layer("cpu", torch.bfloat16, tokens=300, width=80)
    permuted, offsets, held = torch.randn(600, 80).bfloat16(), torch.arange(1, 6) * 120, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
        ours(index, fresh(name, "cpu", 2))(x, weights, *(w.requires_grad_() for w in stacks))
        fp8func.grouped_linear(permuted, stacks[0], offsets, fresh(name, "cpu"))
    wide = {tuple(t.shape) for t in held if t.element_size() > 1 and t.ndim == 2 and min(t.shape) > 16}
    assert wide == {(300, 80), (1152, 96)}  # the caller's tokens; and gate and up, in their slots


def test_flops_count_the_copies():
    leaves, index, g = layer("cpu")
    with FlopCounterMode(display=False) as counter:
        differentiate(ours(index, fresh(None, "cpu", 2)), g, *leaves)
    assert counter.get_total_flops() == 3 * 2 * 140 * 64 * 3 * 48


def test_transforms_that_are_not_supported_raise():
    (x, *rest), index, _ = layer("cpu", tokens=3)
    state = fresh(Recipe(higher_order=True), "cpu", 2)

    def total(x):
        return ours(index, state)(x, *rest).square().sum()

    for transformed in (torch.func.jacfwd(total), torch.func.jacrev(total), lambda x: torch.vmap(total)(x[None])):
        with pytest.raises(NotImplementedError, match="experts"):
            transformed(x)
    with pytest.raises(RuntimeError, match="experts have no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(total)(x).sum())(x)


def test_bad_arguments_are_named():
    (x, weights, first, second), index, _ = layer("cpu")
    state, offsets = fresh(None, "cpu", 2), torch.arange(5)
    for arguments, message in [
        ((x, index.float(), weights, first, second, state), "index must be a tensor of integers"),
        ((x, index[:5], weights, first, second, state), "a row of experts for each token"),
        ((x, index, weights[:, :1], first, second, state), "weights must have index's shape"),
        ((x, index, weights, first[0], second, state), r"\(groups, out_features, in_features\)"),
        ((x, index, weights, first, second[:4], state), "5 experts, but w_down has 4"),
        ((x, index, weights, first[:, :90], second, state), "needs 96 rows"),
        ((x, index, weights, first, second, state[0]), "one entry for each"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fp8func.swiglu_experts(*arguments)
    for arguments, bias, message in [
        ((x, first, offsets[:4]), None, "one end for each of 5 groups"),
        ((x, first, [1, 2, 3, 4, 5]), None, "offsets must be a tensor of integers"),
        ((x[None], first, offsets), None, "must be a matrix"),
        ((x, second, offsets), None, "in_features"),
        ((x, first, offsets), torch.ones(96), r"bias must have shape \(5, 96\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fp8func.grouped_linear(*arguments, state[0], bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*PRESETS, "exact grad_weight"])
def test_a_graph_replays_with_other_routing(name):
    """Capturing also shows that nothing waits for the GPU."""
    leaves, index, g = layer("cuda", torch.bfloat16, tokens=3000, experts=33, top=4)
    function, graph, stream = ours(index, fresh(RECIPES[name], "cuda", 2)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        differentiate(function, g, *leaves)
    with torch.cuda.graph(graph, stream=stream):
        results = differentiate(function, g, *leaves)
    for other in (torch.randint_like(index, 40), torch.full_like(index, 32)):
        index.copy_(other)
        graph.replay()
        assert_identical(results, differentiate(function, g, *leaves))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dynamic", "rowwise", "blockwise"])
def test_data_of_one_sign_stay_accurate_without_fast_accumulation(name):
    x, w, g = (
        torch.rand(shape, device="cuda").bfloat16() for shape in [(14336, 14336), (1, 1024, 14336), (14336, 1024)]
    )
    operands = torch.tensor([14336], device="cuda"), x, w, w[..., 0] * 0, g
    results = [both_linears(getattr(Recipe, name)(fast_accum=(), emulate=e), *operands)[0] for e in (False, True)]
    assert all(error(*pair) < 0.005 for pair in zip(*results, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [["tensorwise"] * 3, ["rowwise"] * 3, [(1, 128), (128, 128), (1, 128)]], ids=str)
def test_more_than_2_to_the_31_elements(blocks):
    """In the tokens and in the weights. Only the last rows of each are compared."""
    scalings = [Dynamic(granularity=block, power_of_two=True) for block in blocks]
    recipe = Recipe(**dict(zip(("input", "weight", "grad_output"), scalings, strict=True)), fast_accum=())
    for rows, groups, inputs, outputs in [(2**20 + 300, 2, 2048, 16), (300, 130, 4096, 4096)]:
        x, w, g = (
            torch.randint(-1, 2, shape, device="cuda", dtype=torch.bfloat16)
            for shape in [(rows, inputs), (groups, outputs, inputs), (rows, outputs)]
        )
        offsets = torch.tensor([rows - 200] * (groups - 1) + [rows], device="cuda")
        results = differentiate(
            lambda x, w, at=offsets: fp8func.grouped_linear(x, w, at, fresh(recipe, "cuda"))[0], g, x, w
        )
        expected = oracles.exact_layer(x[-200:], w[-1], g[-200:])
        for got, wanted in zip((results[0][-200:], results[1][-200:], results[2][-1]), expected, strict=True):
            assert error(got, wanted) < 2e-3
        del x, w, results
    torch.cuda.empty_cache()
