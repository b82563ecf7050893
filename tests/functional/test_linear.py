"""`linear` takes what `F.linear` takes, and computes the products of the casts that its recipe names."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from tests import oracles
from tests.functional.layer import (
    CLASSIC,
    MIXED,
    PRESETS,
    RAGGED,
    assert_ordinary_error,
    assert_same_products,
    assert_within,
    clone,
    operands,
    run,
    run_backward,
    warm_state,
)
from tests.helpers import assert_identical

GEMMS = ("output", "grad_input", "grad_weight")
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda t: torch.stack([t, torch.full_like(t, 1e4)], -1)[..., 0],
    "sliced": lambda t: F.pad(t, (1, 2), value=1e4)[..., 1:-2],
    "misaligned": lambda t: F.pad(t.flatten(), (1, 0), value=1e4)[1:].view(t.shape),
}


def check(x, w, g, recipe=None, bias=None, runner=run):
    state = fp8func.init_state(recipe, device=x.device)
    results, _ = runner(x, w, g, state, bias)
    assert [result.dtype for result in results] == [x.dtype] * 3
    assert_same_products(results, oracles.float8_layer(x, w, g, state.recipe, bias))
    return results


@pytest.mark.parametrize("runner", [run, run_backward])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_each_dtype_with_a_bias(device, dtype, runner):
    x, w, g = operands(device, dtype=dtype)
    bias = 8 * torch.randn(len(w)).to(x)
    assert_ordinary_error(check(x, w, g, bias=bias, runner=runner), x, w, g, bias)


@pytest.mark.parametrize("leading", [(), (7,), (2, 3), (2, 1, 3)], ids=str)
def test_leading_dimensions_and_the_bias_gradient(device, leading):
    x, w, g = operands(device, (*leading, *RAGGED[1:]))
    bias = torch.randn(len(w), device=device, requires_grad=True)
    check(x, w, g, bias=bias, runner=run_backward)
    torch.testing.assert_close(bias.grad, g.reshape(-1, len(w)).sum(0))


def test_seven_tokens_and_an_odd_vocabulary(device):
    x, w, g = operands(device, (7, 100, 50257))
    results, _ = run(x, w, g, fp8func.init_state(device=device))
    assert_ordinary_error(results, x, w, g)
    assert results[0].is_contiguous()


@given(
    leading=st.lists(st.integers(1, 6), max_size=3),
    sizes=st.tuples(st.integers(1, 140), st.integers(1, 40)),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    exponents=st.tuples(*[st.integers(-12, 12)] * 3),
    recipe=st.sampled_from(PRESETS),
    runner=st.sampled_from([run, run_backward]),
)
def test_any_shape_layout_and_magnitude(leading, sizes, layouts, exponents, recipe, runner):
    tensors = zip(operands(shape=(*leading, *sizes)), layouts, exponents, strict=True)
    check(*(LAYOUTS[layout](t * 10.0**exponent) for t, layout, exponent in tensors), recipe, runner=runner)


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_views_equal_their_contiguous_copies(device, layout):
    x, w, g = operands(device, dtype=torch.bfloat16)
    bias, state, view = g[0].clone(), warm_state(x, w, g), LAYOUTS[layout]
    assert_identical(run_backward(*map(view, (x, w, g)), state, view(bias)), run_backward(x, w, g, state, bias))


def test_broadcast_operands_equal_their_copies(device):
    x, w, g = operands(device)
    x, g, state = x[0].expand_as(x), g[0, 0].expand_as(g), fp8func.init_state(device=device)
    assert_identical(run_backward(x, w, g, state), run_backward(x.contiguous(), w, g.contiguous(), state))


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("shape", [(0, 64, 48), (2, 0, 64, 48), (32, 0, 48), (32, 64, 0)], ids=str)
def test_empty_operands(device, recipe, shape):
    x, w, g = operands(device, shape)
    bias = torch.randn(len(w), device=device)
    results, _ = run(x, w, g, fp8func.init_state(recipe, device=device), bias)
    assert_identical(results, (F.linear(x, w, bias), torch.zeros_like(x), torch.zeros_like(w)))


def test_no_tokens_leave_input_and_grad_output_unchanged(device):
    x, w, g = operands(device)
    for before in (fp8func.init_state(device=device), warm_state(x, w, g)):
        after = fp8func.update_state(run(x[:0], w, g[:0], before)[1])
        assert_identical((after.input, after.grad_output), (before.input, before.grad_output))


def test_every_mix_of_tensorwise_scalings():
    x, w, g = operands(shape=RAGGED)
    for kinds in itertools.product([Delayed(), Dynamic(), Static(amax=2.0)], repeat=3):
        check(x, w, g, Recipe(**dict(zip(oracles.OPERANDS, kinds, strict=True))))


@pytest.mark.parametrize(
    "recipe",
    [
        MIXED,
        Recipe(input=Delayed(oracles.E5M2), grad_output=Delayed(oracles.E4M3)),
        Recipe(fast_accum=()),
        Recipe(fast_accum=GEMMS),
        Recipe(high_precision=("grad_weight",)),
        Recipe(higher_order=True),
        Recipe(emulate=True),
    ],
    ids=["mixed", "formats", "slow_accum", "fast_accum", "high_precision", "higher_order", "emulate"],
)
def test_recipe_options(device, recipe):
    check(*operands(device), recipe)


@pytest.mark.parametrize("preset", ["delayed", "rowwise"])
@pytest.mark.parametrize("gemms", [c for n in (1, 2, 3) for c in itertools.combinations(GEMMS, n)], ids="+".join)
def test_high_precision_leaves_just_those_gemms_unquantized(preset, gemms):
    x, w, g = operands(shape=(2, *RAGGED))
    check(x, w, g, getattr(Recipe, preset)(high_precision=gemms), bias=torch.randn(len(w)))


def test_a_gemm_in_high_precision_frees_its_operands_to_differ():
    rows = Dynamic(granularity="rowwise")
    check(*operands(), Recipe(input=rows, weight=rows, high_precision=("grad_input", "grad_weight")))
    check(*operands(), Recipe(input=Delayed(oracles.E5M2), high_precision=("grad_weight",)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("lowered_input", [False, True])
def test_autocast_gives_the_dtypes_of_f_linear(device, dtype, lowered_input):
    x, w, g = operands(device)
    x, g, bias = x.to(dtype) if lowered_input else x, g.to(dtype), torch.randn(len(w), device=device)
    leaves = [t.requires_grad_() for t in (x, w, bias)]
    with torch.autocast(device, dtype):
        y, _ = fp8func.linear(x, w, fp8func.init_state(device=device), bias=bias)
        plain = F.linear(x, w, bias)
    ours, theirs = ((out, *torch.autograd.grad(out, leaves, g)) for out in (y, plain))
    assert [t.dtype for t in ours] == [t.dtype for t in theirs]
    expected = (*oracles.float8_layer(x, w, g, Recipe(), bias), g.double().sum(0))
    assert_within(ours, expected, 3e-3 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(high_precision=GEMMS), Recipe.rowwise()], ids=range(3))
def test_value_and_grad_under_autocast(recipe):
    x, w, g = operands()
    with torch.autocast("cpu", torch.bfloat16):
        results, _ = run(x, w, g.bfloat16(), fp8func.init_state(recipe))
    assert [t.dtype for t in results] == [torch.bfloat16, torch.float32, torch.float32]
    assert_within(results, oracles.float8_layer(x, w, g.bfloat16(), recipe), 6e-3)


def test_autocast_leaves_float64_alone():
    x, w, _ = operands(dtype=torch.float64)
    with torch.autocast("cpu", torch.bfloat16):
        assert fp8func.linear(x, w, fp8func.init_state())[0].dtype == F.linear(x, w).dtype


@pytest.mark.parametrize("recipe", PRESETS)
def test_no_argument_is_mutated(device, recipe):
    x, w, g = operands(device)
    for state in (fp8func.init_state(recipe, device=device), warm_state(x / 1000, w, g, recipe)):
        arguments = (x, w, g, state, g[0].clone())
        before = clone(arguments)
        fp8func.update_state(run(*arguments)[1])
        fp8func.update_state(run_backward(*arguments)[1])
        assert_identical(arguments, before)
        assert not any(leaf.requires_grad for leaf in fp8func.tree.leaves(arguments))


@pytest.mark.parametrize("shape", [(32, 64, 48), (2, 16, 64, 48), RAGGED], ids=str)
def test_the_output_can_be_changed_in_place(device, shape):
    x, w, g = operands(device, shape)
    y, _ = fp8func.linear(x.requires_grad_(), w.requires_grad_(), fp8func.init_state(device=device))
    grads = torch.autograd.grad(y.relu_(), (x, w), g)
    assert_same_products(grads, oracles.float8_layer(x, w, g * (y > 0), Recipe())[1:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_between_steps_changes_nothing(device, mode):
    x, w, g = operands(device)
    state = warm_state(x, w, g)
    expected = run(x, w, g, state)
    with mode():
        y, _ = fp8func.linear(x, w, state)
        fp8func.linear(x * 1000, w, state)
    assert_identical(y, expected[0][0])
    assert_identical(run(x, w, g, state), expected)


def test_backward_twice_over_a_retained_graph(device):
    x, w, g = operands(device)
    y, _ = fp8func.linear(x.requires_grad_(), w.requires_grad_(), fp8func.init_state(device=device))
    first = torch.autograd.grad(y, (x, w), g, retain_graph=True)
    assert_identical(torch.autograd.grad(y, (x, w), g), first)


@pytest.mark.parametrize("recipe", [*PRESETS, Recipe(input=CLASSIC)], ids=[*PRESETS, "classic"])
def test_shapes_on_the_meta_device(recipe):
    x, w, g = operands("meta", RAGGED)
    results, _ = run(x, w, g, fp8func.init_state(recipe, device="meta"))
    assert [t.shape for t in results] == [g.shape, x.shape, w.shape]


X, W, STATE = torch.ones(4, 8), torch.ones(6, 8), fp8func.init_state()
BAD_CALLS = {
    "transposed weight": ({"w": W.T}, r"\(8, 6\)"),
    "3-D weight": ({"w": W[None]}, r"\(1, 6, 8\)"),
    "scalar input": ({"x": X[0, 0]}, "shape|dimension"),
    "bias shape": ({"bias": torch.ones(5)}, "bias"),
    "weight dtype": ({"w": W.bfloat16()}, "bfloat16"),
    "bias dtype": ({"bias": torch.ones(6).half()}, "float16"),
    "integers": ({"x": X.long(), "w": W.long()}, "int64"),
    "complex": ({"x": X.cfloat(), "w": W.cfloat()}, "complex"),
    "float8": ({"x": X.to(oracles.E4M3), "w": W.to(oracles.E4M3)}, "float8_e4m3fn"),
    "array": ({"x": X.numpy()}, "ndarray"),
    "module": ({"w": torch.nn.Linear(8, 6)}, "Linear"),
    "weight device": ({"w": W.to("meta")}, "meta"),
    "bias device": ({"bias": torch.ones(6, device="meta")}, "meta"),
    "state device": ({"state": fp8func.init_state(device="meta")}, "meta"),
    "dict of states": ({"state": {"up": STATE}}, "dict"),
    "recipe for a state": ({"state": Recipe()}, "init_state"),
    "bias for a state": ({"state": torch.ones(6)}, "init_state"),
    "stacked state": ({"state": fp8func.tree.map(lambda t: torch.stack([t, t]), STATE)}, "merge_state|vmap"),
    "lowered state": ({"state": fp8func.tree.map(lambda t: t.bfloat16(), STATE)}, "float32"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_input_names_its_cause(case):
    changes, message = BAD_CALLS[case]
    with pytest.raises((TypeError, ValueError), match=message):
        fp8func.linear(**{"x": X, "w": W, "state": STATE} | changes)
