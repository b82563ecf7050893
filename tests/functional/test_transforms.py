"""First derivatives and vmap. On small integers float8 is exact, so results must equal `F.linear`'s."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap

import fp8func
from fp8func import Recipe
from tests import oracles
from tests.functional.layer import (
    CLASSIC,
    MIXED,
    ORDINARY,
    Calls,
    assert_same_products,
    assert_within,
    integers,
    operands,
    run,
    stack,
    warm_state,
)
from tests.helpers import assert_identical

ALL = (0, 1, 2)
OTHERS = {
    "classic": Recipe(input=CLASSIC, weight=CLASSIC, grad_output=CLASSIC),
    "mixed": MIXED,
    "high_precision": Recipe(high_precision=("grad_weight",)),
    "higher_order": Recipe(higher_order=True),
    **{name: getattr(Recipe, name)() for name in ("dynamic", "rowwise", "blockwise")},
}


def layer(state):
    return lambda x, w, bias: fp8func.linear(x, w, state, bias=bias)[0]


def weighted(f, g):
    return lambda *args: (f(*args) * g).sum()


def batch(args):
    return tuple(torch.stack([a, -2 * a.flip(0)]) for a in args)


def backward(f, args):
    leaves = [a.clone().requires_grad_() for a in args]
    f(*leaves).backward()
    return [leaf.grad for leaf in leaves]


def dual(f, args):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*(forward_ad.make_dual(a, a.flip(0)) for a in args))))


TRANSFORMS = {
    "backward": lambda f, a, g: backward(weighted(f, g), a),
    "grad": lambda f, a, g: grad(weighted(f, g), ALL)(*a),
    "vjp": lambda f, a, g: vjp(f, *a)[1](g),
    "jvp": lambda f, a, g: jvp(f, a, tuple(t.flip(0) for t in a)),
    "dual": lambda f, a, g: dual(f, a),
    "jacrev": lambda f, a, g: jacrev(f, ALL)(*a),
    "jacfwd": lambda f, a, g: jacfwd(f, ALL)(*a),
    "vmap": lambda f, a, g: vmap(f)(*batch(a)),
    "vmap(vmap)": lambda f, a, g: vmap(vmap(f, (0, None, None)), (None, 0, 0))(*batch(a)),
    "vmap(grad)": lambda f, a, g: vmap(grad(weighted(f, g), ALL))(*batch(a)),
    "vmap(vmap(grad))": lambda f, a, g: vmap(vmap(grad(weighted(f, g), ALL), (0, None, 0)), (None, 0, None))(*batch(a)),
    "grad(vmap)": lambda f, a, g: grad(weighted(vmap(f), g), ALL)(*batch(a)),
    "grad(vmap), shared": lambda f, a, g: grad(weighted(vmap(f, (0, None, None)), g), ALL)(batch(a)[0], *a[1:]),
    "backward(vmap)": lambda f, a, g: backward(weighted(vmap(f), g), batch(a)),
    "vmap(vjp)": lambda f, a, g: vmap(vjp(f, *a)[1])(*batch([g])),
    "vmap(jvp)": lambda f, a, g: vmap(lambda *b: jvp(f, b, a))(*batch(a)),
    "jvp(vmap)": lambda f, a, g: jvp(vmap(f), batch(a), batch([t.flip(0) for t in a])),
    "vmap(jacrev)": lambda f, a, g: vmap(jacrev(f, ALL))(*batch(a)),
    "vmap(jacfwd)": lambda f, a, g: vmap(jacfwd(f, ALL))(*batch(a)),
    "jacrev(vmap)": lambda f, a, g: jacrev(vmap(f), ALL)(*batch(a)),
    "jacfwd(vmap)": lambda f, a, g: jacfwd(vmap(f), ALL)(*batch(a)),
    **{f"jacrev, {n}": lambda f, a, g, i=i: jacrev(f, i)(*a) for i, n in enumerate(["input", "weight", "bias"])},
    **{f"jacfwd, {n}": lambda f, a, g, i=i: jacfwd(f, i)(*a) for i, n in enumerate(["input", "weight", "bias"])},
}


def small_integers(device):
    x, w, bias, g = (integers(*shape, device=device) for shape in ((3, 5), (4, 5), (4,), (3, 4)))
    return (x, w, bias), g


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_equals_that_of_f_linear(device, name):
    args, g = small_integers(device)
    expected = TRANSFORMS[name](F.linear, args, g)
    for state in (fp8func.init_state(device=device), warm_state(*args[:2], g)):
        torch.testing.assert_close(TRANSFORMS[name](layer(state), args, g), expected)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", OTHERS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_on_other_recipes(name, recipe):
    args, g = small_integers("cpu")
    actual = TRANSFORMS[name](layer(fp8func.init_state(OTHERS[recipe])), args, g)
    assert_within(actual, TRANSFORMS[name](F.linear, args, g), 0.5 if recipe == "mixed" else 0.15)


def test_the_derivative_is_straight_through(device):
    x, w, g = operands(device)
    y, pullback = vjp(lambda x, w: fp8func.linear(x, w, fp8func.init_state(device=device))[0], x, w)
    assert_same_products((y, *pullback(g)), oracles.float8_layer(x, w, g, Recipe()))


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_tangents_are_not_quantized(device, recipe):
    """Operands that float8 holds exactly leave the tangents as the only possible source of error."""
    x, w = integers(32, 64, device=device).sign(), integers(48, 64, device=device).sign()
    args, (dx, dw, g) = (x, w, w[:, 0].clone()), operands(device)
    f, tangents = layer(fp8func.init_state(recipe, device=device)), (dx, dw, g[0])
    assert_same_products(jvp(f, args, tangents), jvp(F.linear, args, tangents))


def test_tangents_under_autocast():
    (x, w, g), (dx, dw, _) = operands(), operands()
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (jvp(f, (x, w, g[0]), (dx, dw, g[1])) for f in (layer(fp8func.init_state()), F.linear))
    assert [t.dtype for t in ours] == [torch.bfloat16] * 2
    assert_within(ours, theirs, ORDINARY)


def test_a_state_passes_through_transforms_as_aux(device):
    x, w, g = operands(device)
    state = warm_state(x, w, g)

    def f(w):
        y, new = fp8func.linear(x, w, state)
        return y.sum(), new

    for transformed in (grad(f, has_aux=True)(w), vjp(f, w, has_aux=True), jvp(f, (w,), (w,), has_aux=True)):
        assert_identical(transformed[-1], f(w)[1])


def members(device, recipe=None):
    """Inputs, weights, grad_outputs and states for three members of very different magnitudes."""
    tensors = [[t * factor for t in operands(device)] for factor in (1e-3, 1, 1e3)]
    states = [warm_state(*tensors[0], recipe), fp8func.init_state(recipe, device=device)]
    return (*zip(*tensors, strict=True), (*states, warm_state(*tensors[1], recipe)))


def check_against_a_loop(columns, dims):
    pairs = list(zip(columns, dims, strict=True))
    results, state = vmap(run, dims)(*(c[0] if dim is None else stack(c, dim) for c, dim in pairs))
    looped = [run(*(c[0 if dim is None else i] for c, dim in pairs)) for i in range(3)]
    for i, (expected, _) in enumerate(looped):
        assert_same_products([result[i] for result in results], expected)
    assert_identical(state, stack([state for _, state in looped]))


@pytest.mark.parametrize(
    "dims", [*list(itertools.product([0, None], repeat=4))[:-1], (1, 2, -1, 0), (2, 1, None, None)], ids=str
)
def test_vmap_of_a_step_equals_a_loop(device, dims):
    check_against_a_loop(members(device), dims)


@pytest.mark.parametrize("recipe", OTHERS)
def test_vmap_of_a_step_equals_a_loop_on_other_recipes(device, recipe):
    if device == "cuda" and recipe not in ("rowwise", "blockwise"):
        pytest.skip("runs the same batched kernels as the default recipe")
    columns = members(device, OTHERS[recipe])
    check_against_a_loop(columns, (0, None, 0, None))
    check_against_a_loop(columns, (1, 0, 0, 0))


def test_states_stacked_on_their_last_axis():
    xs, ws, gs, states = members("cpu")
    _, state = vmap(run, (0, 0, 0, -1))(stack(xs), stack(ws), stack(gs), stack(states, -1))
    assert_identical(state, stack([run(*member)[1] for member in zip(xs, ws, gs, states, strict=True)]))


def test_per_sample_gradients_of_single_tokens(device):
    x, w, g = operands(device, (5, 64, 48))
    fresh = fp8func.init_state(device=device)
    (_, _, grads), states = vmap(run, (0, None, 0, None))(x, w, g, fresh)
    expected = [oracles.float8_layer(token, w, row, Recipe())[2] for token, row in zip(x, g, strict=True)]
    assert_same_products(grads, torch.stack(expected))
    assert_identical(fp8func.merge_state(states, dim=0), run(x, w, g, fresh)[1])


def test_vmap_inside_value_and_grad_with_a_shared_state(device):
    xs, (w, *_), gs, _ = members(device)
    fresh = fp8func.init_state(device=device)

    def loss_fn(w, state):
        y, states = vmap(lambda x: fp8func.linear(x, w, state))(stack(xs))
        return (y * stack(gs)).sum(), fp8func.merge_state(states, dim=0)

    (_, state), gradient = fp8func.value_and_grad(loss_fn)(w, fresh)
    looped = [run(x, w, g, fresh) for x, g in zip(xs, gs, strict=True)]
    assert_same_products(gradient, sum(results[2] for results, _ in looped))
    assert_identical(state, fp8func.merge_state(*(state for _, state in looped)))


def test_vmap_inside_value_and_grad_with_stacked_states(device):
    xs, ws, gs, states = members(device)

    def loss_fn(w, state):
        y, state = vmap(fp8func.linear)(stack(xs), w, state)
        return (y * stack(gs)).sum(), state

    (_, state), gradient = fp8func.value_and_grad(loss_fn)(stack(ws), stack(states))
    looped = [run(*member) for member in zip(xs, ws, gs, states, strict=True)]
    assert_same_products(list(gradient), [results[2] for results, _ in looped])
    assert_identical(state, stack([state for _, state in looped]))


def test_casts_are_batched():
    def calls(size):
        x, w, g = operands(shape=(size, 4, 16, 16))
        with Calls() as calls:
            vmap(run, (0, None, 0, None))(x, w, g, fp8func.init_state())
        return len(calls.float8)

    assert calls(2) == calls(6) > 0
