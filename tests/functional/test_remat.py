import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint

import fp8func
from tests.functional.layer import (
    PRESETS,
    count_bytes,
    operands,
    saved_tensors,
)
from tests.helpers import assert_identical


def block(params, state, x, *, dropout=0.0):
    h, up = fp8func.linear(x, params["up"], state["up"])
    y, down = fp8func.linear(F.dropout(h.relu(), dropout), params["down"], state["down"])
    return y, {"up": up, "down": down}


def setup(device="cpu", recipe=None, tokens=32):
    x, w, _ = operands(device, (tokens, 64, 48))
    params = {"up": w / 8, "down": torch.randn(64, 48).to(device) / 8}
    return params, {name: fp8func.init_state(recipe, device=device) for name in params}, x


def step(fn, params, state, x, **options):
    def loss_fn(params, state):
        y, state = fn(params, state, x, **options)
        return y.square().sum(), state

    return fp8func.value_and_grad(loss_fn)(params, state)


@pytest.mark.parametrize("recipe", PRESETS)
def test_same_gradients_and_state_from_the_first_step(device, recipe):
    params, state, x = setup(device, recipe)
    for factor in (1, 1.5, 1000):
        expected = step(block, params, state, x * factor)
        assert_identical(step(fp8func.remat(block), params, state, x * factor), expected)
        state = fp8func.update_state(expected[0][1])


def test_nested_and_repeated():
    def twice(fn):
        return lambda params, state, x: fn(params, *reversed(fn(params, state, x)))

    args = setup()
    actual, expected = step(fp8func.remat(twice(fp8func.remat(block))), *args), step(twice(block), *args)
    assert_identical(actual, expected)


@pytest.mark.parametrize(
    "wrap",
    [fp8func.remat, lambda fn: lambda *args: checkpoint(fn, *args, use_reentrant=False)],
    ids=["remat", "torch"],
)
def test_plain_backward(device, wrap):
    params, state, x = setup(device)
    leaves = [t.requires_grad_() for t in (x, *params.values())]

    def backward(fn):
        y, new = fn(params, state, x)
        assert not any(leaf.requires_grad for leaf in fp8func.tree.leaves(new))
        return torch.autograd.grad(y.square().sum(), leaves), new

    assert_identical(backward(wrap(block)), backward(block))


def test_only_the_arguments_are_held():
    params, state, x = setup(tokens=1024)

    def deep(params, state, x):
        for _ in range(4):
            x, state = block(params, state, x)
        return x, state

    args = fp8func.tree.map(torch.Tensor.requires_grad_, params), state, x
    held, usual = (count_bytes(saved_tensors(lambda f=f: f(*args))) for f in (fp8func.remat(deep), deep))
    assert held < 1.05 * count_bytes(fp8func.tree.leaves(args)) < usual / 3


def test_dropout_replays_alike_and_leaves_the_generator_as_usual(device):
    args = setup(device)

    def seeded(fn):
        torch.manual_seed(1)
        return step(fn, *args, dropout=0.5), torch.rand(4, device=device)

    assert_identical(seeded(fp8func.remat(block)), seeded(block))


def test_autocast_replays_alike():
    params, state, x = setup()
    w = params["up"].requires_grad_()

    def backward(fn):
        with torch.autocast("cpu", torch.bfloat16):
            y, _ = fn(params, state, x)
        return y, torch.autograd.grad(y.float().square().sum(), w)

    assert_identical(backward(fp8func.remat(block)), backward(block))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_under_vmap_with_dropout(randomness):
    params, state, x = setup()

    def per_sample(fn):
        torch.manual_seed(1)
        return vmap(lambda x: step(fn, params, state, x, dropout=0.5), randomness=randomness)(x.view(2, 16, 64))

    assert_identical(per_sample(fp8func.remat(block)), per_sample(block))


def test_a_closed_over_constant_is_fine():
    params, state, x = setup()
    closure = fp8func.remat(lambda params, state, _: block(params, state, x))
    assert_identical(step(closure, params, state, None), step(block, params, state, x))


def test_a_closed_over_tensor_that_needs_a_gradient_is_refused():
    params, state, x = setup()

    def loss(x, params):
        return fp8func.remat(lambda x: block(params, state, x)[0])(x).sum()

    for argnums in (1, (0, 1)):
        with pytest.raises((RuntimeError, ValueError), match="argument"):
            grad(loss, argnums)(x, params)
    params["up"].requires_grad_()
    for needs_grad in (False, True):
        with pytest.raises((RuntimeError, ValueError), match="argument"):
            loss(x.requires_grad_(needs_grad), params).backward()


def test_a_closed_over_state_is_recorded_or_refused():
    params, state, x = setup()

    def closure(params, state, x):
        return fp8func.remat(lambda params, x: block(params, state, x))(params, x)

    try:
        actual = step(closure, params, state, x)
    except (RuntimeError, ValueError) as refusal:
        assert "argument" in str(refusal)
    else:
        assert_identical(actual, step(block, params, state, x))


def test_a_result_that_hides_its_tensors_is_refused():
    w = torch.randn(4, requires_grad=True)
    with pytest.raises(TypeError, match="returned a Normal"):
        fp8func.remat(lambda w: torch.distributions.Normal(w, 1.0))(w)


def test_a_generator_among_the_arguments_replays():
    w, generator = torch.ones(8, requires_grad=True), torch.Generator().manual_seed(1)
    y = fp8func.remat(lambda w, generator: w * torch.rand(8, generator=generator))(w, generator)
    assert torch.equal(torch.autograd.grad(y.sum(), w)[0], y)


@pytest.mark.parametrize("compiled", [False, True])
def test_complex_results_and_arguments_carry_gradients(compiled):
    def to_complex(x):
        return torch.view_as_complex(x.sin()), x.sum()

    def loss(wrap, x):
        z, total = wrap(to_complex)(x)
        return wrap(lambda z: (z * z).abs().sum())(z) + total

    x, gradient = torch.randn(3, 2), grad(lambda x: loss(fp8func.remat, x))
    if compiled:
        gradient = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradient(x), grad(lambda x: loss(lambda fn: fn, x))(x))


def through_float8(wrap, x):
    return (wrap(lambda x: (2 * x).to(torch.float8_e4m3fn))(x).float() + x).sum()


def through_a_cast_weight(wrap, x):
    cast, state = wrap(lambda w, state: fp8func.quantize_weight(2 * w, state))(x, fp8func.init_state())
    return fp8func.linear(x, cast, state)[0].square().sum()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("loss", [through_float8, through_a_cast_weight])
def test_float8_results_keep_their_gradients(loss, compiled):
    x, gradient = torch.randn(16, 16), grad(lambda x: loss(fp8func.remat, x))
    if compiled:
        gradient = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    assert torch.equal(gradient(x), grad(lambda x: loss(lambda fn: fn, x))(x))
