"""A bias's gradient, which the cast of grad_output sums on its way."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import fp8func
from fp8func import Recipe
from tests.functional.layer import MIXED, PRESETS, Calls, integers
from tests.functional.test_fused import assert_close, compare, mlp_losses, mlp_problem
from tests.helpers import assert_identical

RECIPES = {name: name for name in PRESETS} | {
    "mixed": MIXED,
    "exact grad_weight": Recipe(high_precision=("grad_weight",)),
    "exact grad_input": Recipe(high_precision=("grad_input",)),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_sum_is_of_the_values_before_they_are_cast(device, recipe):
    """float8 cannot hold these integers. The later steps' predictions hit, would clip, and would underflow."""
    x, w, bias = (torch.randn(shape, device=device) for shape in [(300, 64), (48, 64), (48,)])
    state = fp8func.init_state(RECIPES[recipe], device=device)

    def loss(params, state, g):
        y, state = fp8func.linear(*params[:2], state, bias=params[2])
        return (y * g).sum(), state

    for factor in (1, 1, 2**10, 2**-20):
        g = integers(300, 48, device=device, largest=1000) * factor
        (_, state), grads = fp8func.value_and_grad(loss)((x, w, bias), state, g)
        assert_identical(grads[2], g.sum(0))
        state = fp8func.update_state(state)


@pytest.mark.parametrize("layout", ["transposed", "expanded", "sliced"])
def test_a_grad_output_that_is_not_contiguous(device, layout):
    layer, wide = fp8func.Linear(64, 48, device=device), integers(80, 80, device=device)
    g = {"transposed": wide[:48].T, "expanded": wide[:1, :48].expand(80, 48), "sliced": wide[:, 16:64]}[layout]
    layer(torch.randn(80, 64, device=device)).backward(g)
    assert_identical(layer.bias.grad, g.sum(0))


def test_under_autocast_the_sum_is_not_rounded_to_16_bits(device):
    layer, g = fp8func.Linear(64, 48, device=device), integers(300, 48, device=device, largest=200)
    with torch.autocast(device, torch.bfloat16):
        layer(torch.randn(300, 64, device=device)).backward(g.bfloat16())
    assert_identical(layer.bias.grad, g.sum(0))


def test_float64_is_summed_in_float64(device):
    layer = fp8func.Linear(64, 48, device=device, dtype=torch.float64)
    g = integers(80, 48, device=device).double() + 2**-40
    layer(torch.randn(80, 64, device=device, dtype=torch.float64)).backward(g)
    assert_identical(layer.bias.grad, g.sum(0))


def test_non_finite_gradients_reach_the_bias(device):
    """A loss scaler looks for them."""
    layer, g = fp8func.Linear(64, 48, device=device), integers(80, 48, device=device)
    g[3, :2] = torch.tensor([torch.inf, torch.nan])
    layer(torch.randn(80, 64, device=device)).backward(g)
    assert_identical(layer.bias.grad, g.sum(0))


def test_each_member_of_a_batch_has_its_own_sum(device):
    x, w, bias = (torch.randn(shape, device=device) for shape in [(80, 64), (48, 64), (48,)])
    state, gs = fp8func.init_state(device=device), integers(3, 80, 48, device=device)
    gradient = grad(lambda w, bias, g: (fp8func.linear(x, w, state, bias=bias)[0] * g).sum(), (0, 1))
    assert_identical(vmap(gradient, (None, None, 0))(w, bias, gs)[1], gs.sum(1))


@pytest.mark.parametrize("gated", [False, True], ids=["", "gated"])
@pytest.mark.parametrize("recipe", PRESETS)
def test_an_mlp_s_backward_pass_stays_fused(device, recipe, gated):
    params, state = mlp_problem(device, recipe, gated, biased=True)
    compare(mlp_losses("gelu"), params, state)
    first = [params[name].requires_grad_() for name in ("gate", "up")[: 1 + gated]]
    biases = [bias.requires_grad_() for bias in params["bias"]]
    y, _ = fp8func.mlp(params["x"], first, params["down"], state, activation="gelu", bias=biases)
    with Calls() as calls:
        torch.autograd.grad(y, first + biases, y)
    assert not {"sum", "gelu", "gelu_backward"} & set(calls.names)


@pytest.mark.parametrize("trained", ["0", "1", "0 1", "0 up", "1 gate", "0 x", "1 gate up x", "2"])
def test_some_of_an_mlp_s_biases(device, trained):
    """A layer in which only the bias trains has no cast that could sum it."""
    params, state = mlp_problem(device, biased=True, dtype=torch.float32)
    leaves = [(params["bias"][int(name)] if name.isdigit() else params[name]) for name in trained.split()]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    assert_close(*(torch.autograd.grad(loss(params, state)[0], leaves) for loss in mlp_losses("silu")))


def test_a_merged_gate_and_up(device):
    mlp = fp8func.SwiGLUMLP(torch.nn.Linear(64, 192), torch.nn.Linear(96, 64))
    mlp, x = fp8func.convert(mlp.to(device)), torch.randn(75, 64, device=device)
    gate, up = mlp.gate_up(x).chunk(2, -1)
    outputs = mlp(x), mlp.down(F.silu(gate) * up)
    assert_close(*(torch.autograd.grad(y.square().sum(), list(mlp.parameters())) for y in outputs))
