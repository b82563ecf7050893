"""Norms as prologues, against torch's own norms and autograd in front of the same float8 layers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacrev, jvp, vmap

import fp8func
from fp8func import Recipe
from fp8func.functional.linear import apply, layers_of
from fp8func.nn.projection import run_together
from fp8func.ops.casts.producers import norm
from fp8func.runtime import run, totals
from fp8func.stages.call import Call
from tests.functional.test_fused import RECIPES, assert_close
from tests.functional.test_plan_coverage import SAVING, assert_planned, stepping
from tests.helpers import assert_identical, error
from tests.ops.cases import NORMS, torch_norm

FULL = "layer gain shift"
EPS = 0.1  # large enough to show
# The shapes of the weights, and the activation.
STAGES = {
    "linear": ([(48, 64)], ""),
    "shared": ([(64, 64), (32, 64), (32, 64)], ""),
    "mlp": ([(96, 64), (64, 96)], "gelu"),
    "gated": ([(96, 64), (96, 64), (64, 96)], "silu"),
    "merged": ([(192, 64), (64, 96)], "silu"),
}


def problem(device, stage="mlp", kind=FULL, recipe=None, dtype=torch.float32, tokens=(3, 25)):
    shapes = STAGES[stage][0]
    params = {
        "x": torch.randn(*tokens, 64) + torch.randn(*tokens, 1),
        "w": [torch.randn(shape) / 8 for shape in shapes],
        "bias": [torch.randn(shape[0]) / 2 for shape in shapes],
    }
    params |= {name: torch.rand(64) + 0.5 for name in kind.split()[1:]}
    state = [fp8func.init_state(recipe, device=device) for _ in shapes]
    return fp8func.tree.map(lambda p: p.to(device, dtype), params), state


def call_of(p, state, stage="mlp", kind=FULL):
    layers = layers_of(p["w"], p["bias"], state, True, "test")
    norm = {"norm": kind.split()[0], "shift": p.get("shift")}
    return Call(p["x"], layers, p.get("gain"), EPS, STAGES[stage][1], stage == "merged", **norm)


def total(outputs):
    return sum((i + 1) * y.float().square().sum() for i, y in enumerate(outputs))


def losses(stage="mlp", kind=FULL):
    def fused(p, state):
        outputs, state = apply(call_of(p, state, stage, kind), state)
        return total(outputs), state

    def unfused(p, state):
        wide = torch.promote_types(p["x"].dtype, torch.float32)
        inputs = [p[name].to(wide) if name in p else None for name in ("x", "gain", "shift")]
        x = torch_norm(kind, *inputs, EPS).to(p["x"].dtype)
        layers = list(zip(p["w"], state, p["bias"], strict=True))
        first = [fp8func.linear(x, w, s, bias=bias) for w, s, bias in (layers[:-1] if STAGES[stage][1] else layers)]
        outputs, state = [y for y, _ in first], [s for _, s in first]
        if not STAGES[stage][1]:
            return total(outputs), state
        gate, *up = outputs[0].chunk(2, -1) if stage == "merged" else outputs
        y, last = fp8func.linear(F.silu(gate) * up[0] if up else F.gelu(gate), *layers[-1][:2], bias=layers[-1][2])
        return total([y]), [*state, last]

    return fused, unfused


def compare(pair, params, state, wrap=lambda step: step):
    """The first step has no prediction, the second's hits, and the third's would clip."""
    step = wrap(fp8func.value_and_grad(pair[0]))
    for factor in (1, 1, 30):
        params = params | {name: params[name] * factor for name in ("gain", "shift") if name in params}
        expected = fp8func.value_and_grad(pair[1])(params, state)
        assert_close(step(params, state), expected)
        state = fp8func.update_state(expected[0][1])


@pytest.fixture
def never_composed(monkeypatch):
    monkeypatch.setattr(run, "compose", None)


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("stage", STAGES)
def test_every_norm_before_every_stage(device, stage, kind, never_composed):
    compare(losses(stage, kind), *problem(device, stage, kind))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("recipe", [*RECIPES, "mxfp8"])
def test_every_recipe(device, recipe, stage, monkeypatch):
    if recipe != "high_precision":
        monkeypatch.setattr(run, "compose", None)
    compare(losses(stage), *problem(device, stage, recipe=RECIPES.get(recipe, recipe), dtype=torch.bfloat16))


@pytest.mark.parametrize("kind", NORMS)
def test_the_composition(device, kind):
    recipe = RECIPES["high_precision"]
    compare(losses("linear", kind), *problem(device, "linear", kind, recipe))


@pytest.mark.parametrize("recipe", ["delayed", "high_precision"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_float32_parameters_on_an_input_of_another_dtype(device, dtype, recipe):
    params, state = problem(device, "linear", recipe=RECIPES[recipe], dtype=dtype)
    compare(losses("linear"), params | {name: params[name].float() for name in ("gain", "shift")}, state)


@pytest.mark.parametrize("stage", ["shared", "mlp"])
def test_autocast(device, stage, never_composed):
    compare(tuple(map(torch.autocast(device, torch.bfloat16), losses(stage))), *problem(device, stage))


def test_under_autocast_the_gradient_reaches_the_norm_in_16_bits(device):
    params, state = problem(device, "linear", tokens=(1,))
    with torch.autocast(device, torch.bfloat16):
        grads = fp8func.value_and_grad(losses("linear")[0])(params, state)[1]
    assert_identical(grads["shift"], grads["shift"].bfloat16().float())
    assert not torch.equal(grads["x"], grads["x"].bfloat16().float())


@pytest.mark.parametrize("tokens", [(0,), ()], ids=str)
def test_shapes(device, tokens):
    compare(losses(), *problem(device, tokens=tokens))


def test_a_large_mean_cancels_no_digits(device):
    params, state = problem(device, "linear")
    params["x"] = (params["x"] * 8).round() / 8
    far = params | {"x": params["x"] + 2**14}
    assert_close(*(fp8func.value_and_grad(losses("linear")[0])(each, state) for each in (far, params)))


@pytest.mark.parametrize("trained", ["x", "gain", "shift"])
@pytest.mark.parametrize("others", [False, True], ids=["alone", "among others"])
def test_one_gradient(device, trained, others):
    params, state = problem(device)
    for leaf in fp8func.tree.leaves(params) if others else [params[trained]]:
        leaf.requires_grad_()
    assert_close(*(torch.autograd.grad(f(params, state)[0], params[trained], retain_graph=True) for f in losses()))


@pytest.mark.parametrize("kind", NORMS)
def test_gradients_that_are_added_inside_the_gemm_reach_their_own_weights(device, kind, monkeypatch):
    monkeypatch.setattr(totals, "LEAST_BYTES", 0)
    params, state = problem(device, "shared", kind)
    leaves = [leaf.requires_grad_() for leaf in fp8func.tree.leaves(params)]
    fused, unfused = losses("shared", kind)
    for _ in range(3):
        fused(params, state)[0].backward()
    assert_close([leaf.grad / 3 for leaf in leaves], torch.autograd.grad(unfused(params, state)[0], leaves))


TRANSFORMS = {
    "grad": lambda f, p: grad(f)(p),
    "jacrev": lambda f, p: jacrev(f)(p),
    "jvp": lambda f, p: jvp(f, (p,), (p,))[1],
    "vmap(grad)": lambda f, p: vmap(grad(f))(fp8func.tree.map(lambda t: torch.stack([t, t * 2]), p)),
}


@pytest.mark.parametrize("kind", [FULL, "layer", "rms"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(device, transform, kind):
    params, state = problem(device, kind=kind)
    assert_close(*(TRANSFORMS[transform](lambda p, f=f: f(p, state)[0], params) for f in losses(kind=kind)))


def test_second_derivatives_need_the_flag():
    def curvature(loss, recipe, outer):
        torch.manual_seed(0)
        params, state = problem("cpu", recipe=recipe, tokens=(4,))
        return outer(lambda shift: loss(params | {"shift": shift}, state)[0])(params["shift"])

    assert_close(*(curvature(loss, Recipe(higher_order=True), hessian) for loss in losses()))
    with pytest.raises(RuntimeError, match="higher_order=True"):
        curvature(losses()[0], None, lambda f: grad(lambda shift: grad(f)(shift).sum()))


def compiler(device):
    return functools.partial(torch.compile, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")


def test_a_compiled_transform(device):
    compare(losses(), *problem(device), compiler(device))


@pytest.mark.parametrize("stage, kind, recipe", [("mlp", FULL, None), ("shared", "layer", "blockwise")])
def test_a_compiled_forward_pass(device, stage, kind, recipe):
    params, state = problem(device, stage, kind, recipe)
    leaves = [leaf.requires_grad_() for leaf in fp8func.tree.leaves(params)]
    fused, unfused = losses(stage, kind)
    assert_close(*(torch.autograd.grad(f(params, state)[0], leaves) for f in (compiler(device)(fused), unfused)))


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
@pytest.mark.parametrize("saving", SAVING)
def test_plans_serve_both_passes(device, saving, recipe, monkeypatch):
    # The dispatched path has no kernel for the norm's backward pass, and its sums have another order.
    monkeypatch.setattr(norm, "gradients_by_kernel", lambda _, source: norm.gradients_by_formula(source))
    params, state = problem(device, recipe=recipe, dtype=torch.bfloat16)
    del params["x"]
    leaves = [leaf.requires_grad_() for leaf in fp8func.tree.leaves(params)]

    def forward(x):
        return apply(call_of(params | {"x": x}, state), state)[0][0]

    assert_planned(stepping(functools.partial(SAVING[saving], forward), leaves, device))


def test_a_plan_serves_only_its_own_norm(device):
    params, state = problem(device, "linear")
    for kind in NORMS * 2:
        own = {name: p for name, p in params.items() if name in kind or name not in FULL}
        assert error(*(f(own, state)[0] for f in losses("linear", kind))) < 1e-3


def test_the_normed_input_is_not_held():
    params, state = problem("cpu", dtype=torch.bfloat16, tokens=(512,))
    params, held = fp8func.tree.map(torch.Tensor.requires_grad_, params), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
        apply(call_of(params, state), state)
    assert sorted(tuple(t.shape) for t in held if 512 in t.shape) == [(512, 64), (512, 96)]


def test_frozen_modules_behind_a_shift_that_trains(device):
    """Their amaxes come with the backward pass, as they do behind torch's norm."""
    x, shift = torch.randn(40, 64, device=device), torch.randn(64, device=device, requires_grad=True)

    def step(forward):
        torch.manual_seed(1)
        layer = fp8func.Linear(64, 32, device=device).requires_grad_(False)
        before = fp8func.tree.map(torch.clone, fp8func.get_state(layer))
        y = forward(layer)
        assert_identical(fp8func.get_state(layer), before)
        gradient = torch.autograd.grad(y.square().sum(), shift)
        fp8func.update_model(layer)
        return gradient, fp8func.get_state(layer)

    assert_close(
        step(lambda layer: run_together([layer], Call(x, (), None, EPS, norm="layer", shift=shift))[0]),
        step(lambda layer: layer(F.layer_norm(x, (64,), None, shift, EPS))),
    )


def test_bad_input():
    params, state = problem("cpu")
    call = call_of(params, state)
    for changes, message in [
        ({"shift": params["shift"][:3]}, r"the norm's bias must have shape \(64,\)"),
        ({"shift": params["shift"].long()}, "the norm's bias must have a floating-point dtype"),
        ({"shift": params["shift"].to("meta")}, "the norm's bias is on meta"),
        ({"norm": "group"}, "norm must be 'layer', 'rms'"),
        ({"norm": ""}, "only a LayerNorm has a bias"),
    ]:
        apply(call, state)
        with pytest.raises((TypeError, ValueError), match=message):
            apply(call._replace(**changes), state)
