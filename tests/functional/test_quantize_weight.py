import pytest
import torch
from torch.func import grad, jvp, vmap

import fp8func
from fp8func import Recipe
from tests.functional.layer import (
    EVEN,
    MIXED,
    PRESETS,
    RAGGED,
    Calls,
    assert_same_products,
    clone,
    operands,
    run,
    warm_state,
)
from tests.helpers import assert_identical

RECIPES = {name: name for name in PRESETS} | {
    "mixed": MIXED,
    "high_precision": Recipe(high_precision=("grad_input",)),
}
EACH_RECIPE = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def loss_fn(params, state, x, g):
    y, state = fp8func.linear(x, params["w"], state, bias=params.get("bias"))
    return (y * g).sum(), state


def microbatches(device, shape=EVEN):
    return [(x * f, g / f) for f in (1, 100, 0.1) for x, _, g in [operands(device, shape)]]


@EACH_RECIPE
def test_microbatches_by_value_and_grad(device, recipe):
    x, w, g = operands(device)
    batches = microbatches(device)

    def accumulate(weight, state):
        outputs = []
        for batch in batches:
            (loss, state), grads = fp8func.value_and_grad(loss_fn)({"w": weight, "bias": g[0]}, state, *batch)
            assert type(grads["w"]) is torch.Tensor
            outputs.append((loss, grads))
        return outputs, fp8func.update_state(state)

    for state in (fp8func.init_state(recipe, device=device), warm_state(x, w / 1000, g, recipe)):
        assert_identical(accumulate(*fp8func.quantize_weight(w, state)), accumulate(w, state))


@EACH_RECIPE
def test_microbatches_by_backward(device, recipe):
    _, w, _ = operands(device, RAGGED)
    batches = microbatches(device, RAGGED)

    def accumulate(prepare):
        leaves = [t.clone().requires_grad_() for t in (w, *(x for x, _ in batches))]
        weight, state = prepare(leaves[0], fp8func.init_state(recipe, device=device))
        for x, (_, g) in zip(leaves[1:], batches, strict=True):
            loss, state = loss_fn({"w": weight}, state, x, g)
            loss.backward()
        return [leaf.grad for leaf in leaves], state

    assert_identical(accumulate(fp8func.quantize_weight), accumulate(lambda *unchanged: unchanged))


@EACH_RECIPE
def test_inside_the_loss_function(recipe):
    x, w, g = operands()

    def cast_first(params, state, x, g):
        weight, state = fp8func.quantize_weight(params["w"], state)
        return loss_fn({"w": weight}, state, x, g)

    args = {"w": w}, fp8func.init_state(recipe), x, g
    assert_identical(fp8func.value_and_grad(cast_first)(*args), fp8func.value_and_grad(loss_fn)(*args))


@pytest.mark.parametrize("recipe", PRESETS)
def test_the_weight_is_not_cast_again(recipe):
    x, w, g = operands(shape=(128, 256, 384))
    weight, state = fp8func.quantize_weight(w.requires_grad_(), fp8func.init_state(recipe))
    with Calls() as calls:
        fp8func.linear(x.requires_grad_(), weight, state)[0].backward(g)
    assert calls.float8 and all(t.numel() != w.numel() for t in calls.float8)


def test_only_the_weight_is_recorded_and_nothing_is_mutated(device):
    x, w, g = operands(device)
    state = warm_state(x, w / 4, g)
    before = clone((w, state))
    _, new = fp8func.quantize_weight(w, state)
    assert_identical((new.input, new.grad_output), (state.input, state.grad_output))
    assert_identical(new.weight, run(x, w, g, state)[1].weight)
    assert_identical((w, state), before)


def test_transforms_see_through_it():
    x, w, g = operands(shape=(3, *EVEN))
    state = fp8func.init_state()

    def derivatives(prepare):
        def loss(w, x, g):
            weight, new = prepare(w, state)
            return loss_fn({"w": weight}, new, x, g)[0]

        ensemble = vmap(grad(loss, (0, 1)))(torch.stack([w, w * 100, w / 100]), x, g)
        return vmap(grad(loss), (None, 0, 0))(w, x, g), ensemble, jvp(loss, (w, x, g), (w.flip(0), x, g))

    assert_same_products(derivatives(fp8func.quantize_weight), derivatives(lambda *unchanged: unchanged))


def test_autocast():
    x, w, g = operands()
    weight, state = fp8func.quantize_weight(w, fp8func.init_state())
    with torch.autocast("cpu", torch.bfloat16):
        assert_identical(run(x.bfloat16(), weight, g, state), run(x.bfloat16(), w, g, fp8func.init_state()))


def test_a_weight_cast_for_another_recipe_is_refused():
    x, w, _ = operands()
    weight, _ = fp8func.quantize_weight(w, fp8func.init_state("rowwise"))
    with pytest.raises(ValueError, match="recipe"):
        fp8func.linear(x, weight, fp8func.init_state())


@pytest.mark.parametrize(
    ("w", "state", "message"),
    [
        (torch.ones(4), fp8func.init_state(), r"\(4,\)"),
        (torch.ones(4, 4).long(), fp8func.init_state(), "int64"),
        (torch.ones(4, 4), {"up": fp8func.init_state()}, "dict"),
        (torch.ones(4, 4), fp8func.init_state(device="meta"), "meta"),
    ],
)
def test_bad_input(w, state, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp8func.quantize_weight(w, state)


def test_a_weight_without_the_layout_for_grad_input_is_refused():
    x, w = torch.randn(2, 16, 16)
    cast, _ = fp8func.quantize_weight(w, fp8func.init_state(fp8func.Recipe.rowwise(high_precision=("grad_input",))))
    with pytest.raises(ValueError, match="high-precision grad_input"):
        fp8func.linear(x, cast, fp8func.init_state("rowwise"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_quantize_rounds_as_torch_does_and_passes_the_gradient(device, dtype):
    x, g = (100 * torch.randn(2, 3, 5, 16)).clamp(-448, 448).to(device, dtype)

    def fake(x):
        return fp8func.fake_quantize(x, fp8func.Static(amax=448.0))

    for function in (fake, torch.func.vmap(fake), torch.compile(fake, fullgraph=True, backend="aot_eager")):
        y = function(leaf := x.clone().requires_grad_())
        assert_identical((y, *torch.autograd.grad(y, leaf, g)), (x.to(torch.float8_e4m3fn).to(dtype), g))
    rowwise = fp8func.Dynamic(granularity="rowwise")
    assert_identical(fp8func.fake_quantize(x, rowwise), fp8func.quantize(x, rowwise).dequantize(dtype))
