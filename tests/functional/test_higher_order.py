"""Second derivatives are right or raise. Operands of -1, 0 and 1 keep every cast exact."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import fp8func
from fp8func import Recipe
from tests.functional.layer import assert_within, integers, operands
from tests.helpers import error

BOTH = (0, 1)


def losses(f):
    """The linear loss has mixed second derivatives only, which vanish if the operands are not saved."""
    return {
        "quadratic": lambda x, w: f(x, w).square().sum() / 2,
        "linear": lambda x, w: (f(x, w) * (torch.arange(len(w), device=x.device) + 1)).sum(),
    }


def directions(x, w):
    return x.flip(0), w.flip(1)


def along(gradients, x, w):
    return sum((g * v.detach()).sum() for g, v in zip(gradients, directions(x, w), strict=True))


def double_backward(loss, x, w):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    along(torch.autograd.grad(loss(x, w), (x, w), create_graph=True), x, w).backward()
    return x.grad, w.grad


def reverse_over_reverse(loss, x, w):
    return grad(lambda *a: along(grad(loss, BOTH)(*a), x, w), BOTH)(x, w)


SECOND = {
    "hessian": lambda loss, x, w: hessian(loss, BOTH)(x, w),
    "jacrev(jacrev)": lambda loss, x, w: jacrev(jacrev(loss, BOTH), BOTH)(x, w),
    "jacrev(jacfwd)": lambda loss, x, w: jacrev(jacfwd(loss, BOTH), BOTH)(x, w),
    "jvp(grad)": lambda loss, x, w: jvp(grad(loss, BOTH), (x, w), directions(x, w))[1],
    "grad(jvp)": lambda loss, x, w: grad(lambda *a: jvp(loss, a, directions(x, w))[1], BOTH)(x, w),
    "grad(grad)": reverse_over_reverse,
    "vmap(grad(grad))": lambda loss, x, w: vmap(lambda x: reverse_over_reverse(loss, x, w))(torch.stack([x, -x])),
    "double backward": double_backward,
    "weight of input, reverse": lambda loss, x, w: jacrev(grad(loss, 0), 1)(x, w),
    "input of weight, reverse": lambda loss, x, w: jacrev(grad(loss, 1), 0)(x, w),
    "weight of input, forward": lambda loss, x, w: jacfwd(grad(loss, 0), 1)(x, w),
    "input of weight, forward": lambda loss, x, w: jacfwd(grad(loss, 1), 0)(x, w),
    "weight of input tangent": lambda loss, x, w: jacrev(jacfwd(loss, 0), 1)(x, w),
}
FORWARD_OVER_FORWARD = {
    "jacfwd(jacfwd)": lambda loss, x, w: jacfwd(jacfwd(loss, BOTH), BOTH)(x, w),
    "weight of input": lambda loss, x, w: jacfwd(jacfwd(loss, 0), 1)(x, w),
}
LOSSES = pytest.mark.parametrize("loss", ["quadratic", "linear"])


def float8(recipe, device="cpu"):
    state = fp8func.init_state(recipe, device=device)
    return lambda x, w, bias=None: fp8func.linear(x, w, state, bias=bias)[0]


def both_ways(derivative, loss, recipe, device="cpu"):
    x, w = integers(3, 4, device=device, largest=1), integers(2, 4, device=device, largest=1)
    return [derivative(losses(f)[loss], x, w) for f in (float8(recipe, device), F.linear)]


@LOSSES
@pytest.mark.parametrize("name", SECOND)
def test_second_derivatives_with_the_flag(device, name, loss):
    torch.testing.assert_close(*both_ways(SECOND[name], loss, Recipe(higher_order=True), device))


@LOSSES
@pytest.mark.parametrize("name", SECOND)
@pytest.mark.parametrize("high_precision", [(), ("grad_input",), ("grad_weight",)], ids=str)
def test_without_the_flag_they_are_right_or_name_it(name, loss, high_precision):
    try:
        results = both_ways(SECOND[name], loss, Recipe(high_precision=high_precision))
    except RuntimeError as refusal:
        assert "higher_order" in str(refusal)
    else:
        torch.testing.assert_close(*results)


@LOSSES
@pytest.mark.parametrize("name", FORWARD_OVER_FORWARD)
@pytest.mark.parametrize("higher_order", [False, True])
def test_forward_over_forward_is_right_or_raises(name, loss, higher_order):
    try:
        results = both_ways(FORWARD_OVER_FORWARD[name], loss, Recipe(higher_order=higher_order))
    except RuntimeError as refusal:
        assert "forward" in str(refusal).lower() or "higher_order" in str(refusal)
    else:
        torch.testing.assert_close(*results)


def test_second_derivatives_reach_the_bias(device):
    x, w, bias = (integers(*shape, device=device, largest=1) for shape in ((3, 4), (2, 4), (2,)))
    for outer in (jacrev, jacfwd):
        ours, theirs = (
            outer(grad(lambda *a, f=f: f(*a).square().sum(), (0, 1, 2)), (0, 1, 2))(x, w, bias)
            for f in (float8(Recipe(higher_order=True), device), F.linear)
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("preset", ["delayed", "dynamic", "rowwise", "blockwise"])
def test_a_gradient_penalty(device, preset):
    x, w, g = operands(device)

    def penalty(w, f):
        return grad(lambda x: (f(x, w / 16).tanh() * g).sum())(x).square().sum()

    f = float8(getattr(Recipe, preset)(higher_order=True), device)
    assert_within(grad(penalty)(w, f), grad(penalty)(w, F.linear), 0.15)


def test_a_maml_step(device):
    (x, w, target), (query, _, answer) = operands(device), operands(device)
    state = fp8func.init_state(Recipe(higher_order=True), device=device)

    def meta_gradient(linear, first_order=False):
        def loss_fn(w, state, x, target):
            y, state = linear(x, w, state)
            return (y - target).square().sum() / 2, state

        def adapted_loss(w, state):
            (_, state), inner = fp8func.value_and_grad(loss_fn)(w, state, x, target)
            return loss_fn(w - 0.01 * (inner.detach() if first_order else inner), state, query, answer)

        return fp8func.value_and_grad(adapted_loss)(w / 8, state)[1]

    def plain(x, w, state):
        return F.linear(x, w), state

    assert_within(meta_gradient(fp8func.linear), meta_gradient(plain), 0.15)
    assert error(meta_gradient(plain, first_order=True), meta_gradient(plain)) > 0.3
