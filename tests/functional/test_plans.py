"""Eager calls run by plans, which must give the bits that the dispatched operators give."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fp8func
from fp8func import Dynamic, Recipe, Static, tracing
from fp8func.runtime import passes
from tests.functional.layer import Calls
from tests.helpers import assert_identical, randn

RECIPES = {
    "delayed": Recipe(),
    "dynamic": Recipe.dynamic(),
    "rowwise": Recipe.rowwise(),
    "blockwise": Recipe.blockwise(),
    "mixed": Recipe(input=Static(amax=4), weight=Dynamic()),
}


def stage_plans():
    """The forward passes' and the backward passes'."""
    plans = tracing.plans.cache.items()
    forward = [plan for _, own in plans for plan in own if plan.note is not None]
    return forward, [plan for key, own in plans for plan in own if key[0] is passes.backward]


@pytest.fixture
def both_routes():
    """Runs a function under a dispatch mode, which no plan may bypass; and then by plans, which it must reach."""

    def compare(run):
        tracing.forget()
        torch.manual_seed(0)
        with Calls():
            expected = run()
        assert stage_plans() == ([], [])
        torch.manual_seed(0)
        assert_identical(run(), expected)
        assert all(plans and all(plan.run for plan in plans) for plans in stage_plans())

    return compare


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("trained", ["x w bias", "x", "w"])
@pytest.mark.parametrize("precast", [False, True])
def test_function(both_routes, device, recipe, trained, precast):
    def run():
        state, results = fp8func.init_state(RECIPES[recipe], device=device), []
        for factor in [1, 1, 1, 1000]:
            shapes = {"x": (2, 64, 384), "w": (256, 384), "bias": (256,)}
            tensors = {name: randn(*shape, device=device) * factor for name, shape in shapes.items()}
            if precast:
                tensors["w"], state = fp8func.quantize_weight(tensors["w"], state)

            def loss_fn(params, state, tensors=tensors):
                t = tensors | params
                y, state = fp8func.linear(t["x"], t["w"], state, bias=t["bias"])
                return y.float().square().sum(), state

            results.append(fp8func.value_and_grad(loss_fn)({name: tensors[name] for name in trained.split()}, state))
            results.append(loss_fn({}, state))
            state = fp8func.update_state(results[-2][0][1])
        return results

    both_routes(run)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_module(both_routes, device, recipe, autocast):
    def run():
        layer, results = fp8func.Linear(384, 256, autocast, device, recipe=RECIPES[recipe]), []
        for reduce in [torch.var, torch.var, torch.var, torch.sum]:  # a sum's cotangent is not dense
            x = torch.randn(128, 384, device=device, requires_grad=True)
            with torch.autocast(device, torch.bfloat16, autocast):
                y = layer(x)
            reduce(y).backward()
            fp8func.update_model(layer)
            results.append((y, x.grad, [p.grad.clone() for p in layer.parameters()], fp8func.get_state(layer)))
        with torch.no_grad():
            return results, fp8func.to_inference(layer.bfloat16())(x.bfloat16())

    both_routes(run)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_an_unusual_backward_pass_with_a_weight_cast_once(both_routes, recipe):
    def run():
        x, w = (randn(32, 32, device="cpu").requires_grad_() for _ in range(2))
        cast, state = fp8func.quantize_weight(w, fp8func.init_state(recipe))
        with FlopCounterMode(display=False):  # so the recomputation alone is direct
            y = checkpoint(lambda: fp8func.linear(x, cast, state)[0], use_reentrant=False)
        return [torch.autograd.grad(out.sum(), (x, w)) for out in (y, fp8func.linear(x, cast, state)[0])]

    both_routes(run)


def test_checks_and_refusals_hold_for_repeated_calls():
    x, w = (randn(16, 16, device="cpu").requires_grad_() for _ in range(2))
    state = fp8func.init_state()
    for _ in range(2):
        y = fp8func.linear(x, w, state)[0]
    (grad,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    with pytest.raises(RuntimeError, match="higher_order"):
        torch.autograd.grad(grad.sum(), w)
    with pytest.raises(TypeError, match="float32"):
        fp8func.linear(x, w, fp8func.tree.map(torch.Tensor.half, state))


def test_checkpointing_may_recompute_by_another_route():
    layer, x = fp8func.Linear(16, 16, False), torch.randn(16, 16, requires_grad=True)
    with FlopCounterMode(display=False):  # a dispatch mode, which direct operators must not bypass
        y = checkpoint(layer, x, use_reentrant=False)
    assert_identical(torch.autograd.grad(y.sum(), x), torch.autograd.grad(layer(x).sum(), x))


@pytest.mark.parametrize("recast_weight", [False, True])
def test_hooks_may_hand_saved_tensors_back_in_another_layout(device, recast_weight):
    x, g = randn(64, 32, device=device).requires_grad_(), randn(64, 48, device=device)
    layer, state = fp8func.Linear(32, 48, False, device, torch.bfloat16), fp8func.init_state(device=device)

    def gradients():
        y = layer(x) if recast_weight else fp8func.linear(x, layer.weight, state)[0]
        return torch.autograd.grad(y, (x, layer.weight), g)

    expected = gradients()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t.t().contiguous().t()):
        assert_identical(gradients(), expected)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_one_stage_serves_every_token_count(both_routes, device, recipe):
    def run():
        mlp = fp8func.SwiGLUMLP(nn.Linear(64, 192, False), nn.Linear(96, 64), nn.RMSNorm(64))
        model, results = fp8func.convert(nn.Sequential(mlp, nn.Linear(64, 50)).to(device, torch.bfloat16), recipe), []
        for shape in [(32,), (7,), (1,), (3, 43), (32,)]:
            x = randn(*shape, 64, device=device).requires_grad_()
            y = model(x).relu_()
            results.append((y, torch.autograd.grad(y, (x, *model.parameters()), y)))
            fp8func.update_model(model)
        return results, fp8func.get_state(model)

    both_routes(run)
    assert len(stage_plans()[0]) == 4  # two stages, on matrices and on sequences


@pytest.mark.parametrize("written", ["x", "norm", "w"])
def test_a_write_to_what_the_backward_pass_reads_raises(written):
    tensors = {"x": torch.randn(16, 16), "norm": torch.ones(16), "w": torch.randn(16, 16)}
    y, _ = fp8func.rms_norm_linear(*(t.requires_grad_() for t in tensors.values()), fp8func.init_state())
    with torch.no_grad():
        tensors[written].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_the_backward_pass_frees_what_was_held():
    x, w = (torch.randn(16, 16, requires_grad=True) for _ in range(2))
    hidden = x * 2
    held = weakref.ref(hidden.untyped_storage())
    loss = fp8func.rms_norm_linear(hidden, torch.ones(16), w, fp8func.init_state())[0].sum()
    del hidden
    loss.backward(retain_graph=True)
    assert held() is not None
    loss.backward()
    assert held() is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
