"""The fused layers against their unfused composition."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacrev, jvp, vmap

import fp8func
from fp8func import Recipe, Static
from fp8func.runtime import run
from tests.functional.layer import Calls, assert_within
from tests.helpers import assert_identical, error

RECIPES = {
    "delayed": Recipe(),
    "dynamic": Recipe.dynamic(),
    "static": Recipe(input=Static(amax=16), grad_output=Static(amax=64)),
    "rowwise": Recipe.rowwise(),
    "blockwise": Recipe.blockwise(),
    "high_precision": Recipe(high_precision=("grad_weight",)),
}
# A last-bit difference in a norm or an exponential moves the odd value by a float8 step. Float8's own error,
# which a wrong formula would exceed, is 0.04 and more.
CLOSE = 0.015


def problem(device, dtype=torch.float32, recipe=None, hidden=96, tokens=(3, 25)):
    shapes = {"x": (*tokens, 64), "w": (64, 64), "bias": (64,), "gate_up": (2 * hidden, 64), "down": (64, hidden)}
    params = {name: torch.randn(shape) * (1 if name == "x" else 0.125) for name, shape in shapes.items()}
    params |= {name: torch.rand(64) + 0.5 for name in ("norm", "mlp_norm")}
    state = [fp8func.init_state(recipe, device=device) for _ in range(3)]
    return {name: p.to(device, dtype) for name, p in params.items()}, state


def fused_loss(p, state):
    h, first = fp8func.rms_norm_linear(p["x"], p["norm"], p["w"], state[0], bias=p["bias"])
    y, pair = fp8func.swiglu_mlp(h, p["gate_up"], p["down"], state[1:], norm_weight=p.get("mlp_norm"))
    return y.float().square().sum(), [first, *pair]


def unfused_loss(p, state):
    h, first = fp8func.linear(F.rms_norm(p["x"], (64,), p["norm"], 1e-6), p["w"], state[0], bias=p["bias"])
    h = F.rms_norm(h, (64,), p["mlp_norm"], 1e-6) if "mlp_norm" in p else h
    gate_up, second = fp8func.linear(h, p["gate_up"], state[1])
    gate, up = gate_up.chunk(2, -1)
    y, third = fp8func.linear(F.silu(gate) * up, p["down"], state[2])
    return y.float().square().sum(), [first, second, third]


def assert_close(a, b, tolerance=CLOSE):
    for x, y in zip(fp8func.tree.leaves(a), fp8func.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
        assert torch.equal(x, y) or error(x, y) < tolerance


def compare_steps(params, state, step=None, steps=2):
    step = step or fp8func.value_and_grad(fused_loss)
    for _ in range(steps):
        expected = fp8func.value_and_grad(unfused_loss)(params, state)
        assert_close(step(params, state), expected)
        state = fp8func.update_state(expected[0][1])
    return state


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(device, recipe):
    compare_steps(*problem(device, torch.bfloat16, RECIPES[recipe]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_dtypes(device, dtype):
    compare_steps(*problem(device, dtype))


@pytest.mark.parametrize("options", [{"hidden": 50}, {"tokens": (0,)}, {"tokens": ()}], ids=str)
def test_shapes(options):
    compare_steps(*problem("cpu", **options))


def test_without_a_norm(device):
    params, state = problem(device, torch.bfloat16)
    del params["mlp_norm"]
    compare_steps(params, state)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_guard_computes_again_from_the_inputs(device, factor):
    params, state = problem(device, torch.bfloat16)
    state = compare_steps(params, state, steps=1)
    compare_steps(params | {name: params[name] * factor for name in ("norm", "mlp_norm")}, state, steps=1)


@pytest.mark.parametrize("trained", ["x", "norm", "w", "bias", "mlp_norm", "gate_up", "down"])
def test_one_trained_tensor(trained):
    params, state = problem("cpu")
    params[trained].requires_grad_()
    got, expected = (
        torch.autograd.grad(loss(params, state)[0], params[trained]) for loss in (fused_loss, unfused_loss)
    )
    assert_close(got, expected)


def test_autocast(device):
    params, state = problem(device)
    with torch.autocast(device, torch.bfloat16):
        (_, _), got = fp8func.value_and_grad(fused_loss)(params, state)
    assert_close(got, fp8func.value_and_grad(unfused_loss)(params, state)[1], 0.15)


def test_a_weight_cast_once():
    params, state = problem("cpu")
    expected = fp8func.value_and_grad(fused_loss)(params, state)
    for i, name in enumerate(["w", "gate_up", "down"]):
        params[name], state[i] = fp8func.quantize_weight(params[name], state[i])
    assert_identical(fp8func.value_and_grad(fused_loss)(params, state), expected)


def test_neither_the_normed_input_nor_the_activation_is_held():
    params, state = problem("cpu", torch.bfloat16, tokens=(512,))
    params = {name: p.requires_grad_() for name, p in params.items()}
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
        fp8func.swiglu_mlp(params["x"], params["gate_up"], params["down"], state[1:], norm_weight=params["norm"])
    assert sorted(tuple(t.shape) for t in held if 512 in t.shape) == [(512, 64), (512, 192)]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, p: grad(f)(p),
        lambda f, p: jacrev(f)(p),
        lambda f, p: jvp(f, (p,), (p,))[1],
        lambda f, p: vmap(grad(f))(fp8func.tree.map(lambda t: torch.stack([t, t * 2]), p)),
    ],
    ids=["grad", "jacrev", "jvp", "vmap(grad)"],
)
def test_transforms(device, transform):
    params, state = problem(device)
    assert_close(*(transform(lambda p, f=f: f(p, state)[0], params) for f in (fused_loss, unfused_loss)))


def test_second_derivatives_need_the_flag():
    def curvature(loss, recipe, outer):
        torch.manual_seed(0)
        params, state = problem("cpu", recipe=recipe, tokens=(4,))
        return outer(lambda norm: loss(params | {"norm": norm}, state)[0])(params["norm"])

    flagged = Recipe(higher_order=True)
    assert_close(curvature(fused_loss, flagged, hessian), curvature(unfused_loss, flagged, hessian))
    for outer in (hessian, lambda f: grad(lambda norm: grad(f)(norm).sum())):
        with pytest.raises(RuntimeError, match="higher_order=True"):
            curvature(fused_loss, None, outer)


def test_compiled(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    params, state = problem(device, torch.bfloat16)
    step = torch.compile(fp8func.value_and_grad(fused_loss), fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        compare_steps(params, state, step)


def test_the_default_recipe_takes_the_fused_stages(monkeypatch):
    monkeypatch.setattr(run, "compose", None)
    compare_steps(*problem("cpu"))


def test_bad_input():
    p, state = problem("cpu")
    with pytest.raises(TypeError, match="pair of states"):
        fp8func.swiglu_mlp(p["x"], p["gate_up"], p["down"], state[0])
    with pytest.raises(ValueError, match="needs 192 rows"):
        fp8func.swiglu_mlp(p["x"], p["gate_up"][:96], p["down"], state[1:])
    with pytest.raises(ValueError, match=r"norm_weight must have shape \(64,\)"):
        fp8func.rms_norm_linear(p["x"], p["norm"][:3], p["w"], state[0])


FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}


def mlp_problem(device, recipe=None, gated=True, biased=False, hidden=96, dtype=torch.bfloat16):
    shapes = {"x": (3, 25, 64), "norm": (64,), "gate": (hidden, 64), "up": (hidden, 64), "down": (64, hidden)}
    sizes = {"x": 1, "norm": 1, "up": 0.01}
    params = {name: (torch.randn(shape) * sizes.get(name, 0.125)).to(device, dtype) for name, shape in shapes.items()}
    names = ["gate", "up", "down"] if gated else ["gate", "down"]
    params["bias"] = [params[name][:, 0].clone() if biased else None for name in names]
    return params, [fp8func.init_state(recipe, device=device) for _ in names]


def mlp_losses(activation):
    def fused(p, state):
        first = (p["gate"], p["up"]) if len(state) == 3 else p["gate"]
        y, state = fp8func.mlp(
            p["x"], first, p["down"], state, activation=activation, bias=p["bias"], norm_weight=p["norm"]
        )
        return y.float().square().sum(), state

    def unfused(p, state):
        x = F.rms_norm(p["x"], (64,), p["norm"], 1e-6)
        inner = [
            fp8func.linear(x, p[name], s, bias=b)
            for name, s, b in zip(("gate", "up"), state[:-1], p["bias"], strict=False)
        ]
        hidden = FUNCTIONS[activation](inner[0][0]) * (inner[1][0] if inner[1:] else 1)
        y, last = fp8func.linear(hidden, p["down"], state[-1], bias=p["bias"][-1])
        return y.float().square().sum(), [*(s for _, s in inner), last]

    return fused, unfused


def compare(losses, params, state, wrap=lambda fn: fn, tolerance=CLOSE):
    step = wrap(fp8func.value_and_grad(losses[0]))
    for factor in (1, 1, 30):
        params = params | {"norm": params["norm"] * factor}
        expected = fp8func.value_and_grad(losses[1])(params, state)
        assert_close(step(params, state), expected, tolerance)
        state = fp8func.update_state(expected[0][1])


@pytest.mark.parametrize("biased", [False, True], ids=["", "biased"])
@pytest.mark.parametrize("gated", [False, True], ids=["", "gated"])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_mlp(device, activation, gated, biased, monkeypatch):
    monkeypatch.setattr(run, "compose", None)
    compare(mlp_losses(activation), *mlp_problem(device, None, gated, biased))


@pytest.mark.parametrize("hidden", [96, 50])
@pytest.mark.parametrize("recipe", RECIPES)
def test_mlp_in_every_recipe(device, recipe, hidden, monkeypatch):
    if recipe != "high_precision":
        monkeypatch.setattr(run, "compose", None)
    compare(mlp_losses("silu"), *mlp_problem(device, RECIPES[recipe], hidden=hidden))


@pytest.mark.parametrize("trained", ["x", "norm", "gate", "up", "down", "gate up", "x down"])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_mlp_with_frozen_weights(recipe, trained):
    params, state = mlp_problem("cpu", recipe, dtype=torch.float32)
    leaves = [params[name].requires_grad_() for name in trained.split()]
    assert_close(*(torch.autograd.grad(loss(params, state)[0], leaves) for loss in mlp_losses("gelu")))


def shared_losses(used=(0, 1, 2), normed=False):
    def total(outputs):
        return sum((i + 1) * outputs[i].float().square().sum() for i in used)

    def weights(p):
        return (p["gate"], p["up"][:48], p["down"].T), (None, p["norm"][:48], None)

    def fused(p, state):
        w, bias = weights(p)
        if normed:
            outputs, state = fp8func.rms_norm_linear(p["x"], p["norm"], w, state, bias=bias)
        else:
            outputs, state = fp8func.linear(p["x"] * p["norm"], w, state, bias=bias)
        return total(outputs), state

    def unfused(p, state):
        x = F.rms_norm(p["x"], (64,), p["norm"], 1e-6) if normed else p["x"] * p["norm"]
        outputs, state = zip(
            *(fp8func.linear(x, w, s, bias=b) for w, b, s in zip(*weights(p), state, strict=True)), strict=True
        )
        return total(outputs), list(state)

    return fused, unfused


@pytest.mark.parametrize("normed", [False, True], ids=["", "normed"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_that_share_an_input(device, recipe, normed):
    compare(shared_losses(normed=normed), *mlp_problem(device, RECIPES[recipe]))


@pytest.mark.parametrize("used", [(0,), (1,), (0, 2)], ids=str)
def test_shared_layers_whose_outputs_are_not_all_used(used):
    compare(shared_losses(used), *mlp_problem("cpu"))


def test_the_shared_input_is_cast_once_unless_the_recipes_differ():
    def casts(recipes):
        x, w = torch.randn(7, 64), torch.randn(32, 64)
        with Calls() as calls:
            outputs, _ = fp8func.linear(x, (w, w), [fp8func.init_state(recipe) for recipe in recipes])
        assert_identical(list(outputs), [fp8func.linear(x, w, fp8func.init_state(recipe))[0] for recipe in recipes])
        return sum(len(t) == 16 for t in calls.float8)

    assert (casts(["delayed"] * 2), casts(["delayed", "rowwise"])) == (1, 2)


@pytest.mark.parametrize("losses", [mlp_losses("gelu_tanh"), shared_losses(normed=True)], ids=["mlp", "shared"])
def test_the_new_layers_compile_and_transform(device, losses):
    backend = "inductor" if device == "cuda" else "aot_eager"
    params, state = mlp_problem(device, dtype=torch.float32)
    compare(losses, params, state, lambda fn: torch.compile(fn, fullgraph=True, backend=backend))
    for transform in (grad, jacrev, lambda f: lambda x: jvp(f, (x,), (x,)), lambda f: lambda x: vmap(grad(f))(x[None])):
        assert_close(*(transform(lambda x, f=f: f(params | {"x": x}, state)[0])(params["x"]) for f in losses))


def test_bad_tuples():
    p, state = mlp_problem("cpu")
    for call, message in [
        (lambda: fp8func.linear(p["x"], (p["gate"], p["up"]), state), "2 weights.*3 of them"),
        (lambda: fp8func.linear(p["x"], (p["gate"], p["up"]), state[:2], bias=p["norm"]), "bias must be a tuple"),
        (lambda: fp8func.linear(p["x"], (), ()), "0 weights"),
        (lambda: fp8func.linear(p["x"], (p["gate"], p["down"]), state[:2]), "in_features"),
        (
            lambda: fp8func.mlp(p["x"], p["gate"], p["down"], state[:2], activation="tanh"),
            "gelu, gelu_tanh, quick_gelu, relu, relu2, silu",
        ),
        (lambda: fp8func.mlp(p["x"], (p["gate"], p["up"][:8]), p["down"], state, activation="silu"), "needs 96 rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_a_norm_without_a_gain_is_one_with_a_gain_of_ones(device, recipe):
    x, w_in, w_out = (torch.randn(shape).to(device) for shape in [(24, 32), (48, 32), (32, 48)])
    state, ones = fp8func.init_state(recipe, device=device), torch.ones(32, device=device)

    def results(gain):
        def loss_fn(params, states):
            x, w_in, w_out = params
            y, first = fp8func.rms_norm_linear(x, gain, w_in, states[0])
            z, rest = fp8func.mlp(x, w_in, w_out, states[1:], activation="relu", norm=True, norm_weight=gain)
            return y.square().mean() + z.mean(), [first, *rest]

        (loss, _), grads = fp8func.value_and_grad(loss_fn)([x, w_in, w_out], [state] * 3)
        return loss, grads

    def exact(params):
        y = F.rms_norm(params[0], (32,), eps=1e-6) @ params[1].T
        return y.square().mean() + (y.relu() @ params[2].T).mean()

    assert_within(results(None), results(ones), 0.01)
    assert_within(results(None), torch.func.grad_and_value(exact)([x, w_in, w_out])[::-1], 0.2)
    with pytest.raises(TypeError, match="norm_weight"):
        fp8func.mlp(x, w_in, w_out, [state] * 2, activation="relu", norm=ones)
