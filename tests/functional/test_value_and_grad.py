import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8func
from fp8func import Recipe
from tests import oracles
from tests.functional.layer import (
    MIXED,
    assert_same_products,
    assert_within,
    operands,
    run,
    run_backward,
    stack,
    warm_state,
)
from tests.helpers import assert_identical


def loss_fn(w, state, x, g):
    y, state = fp8func.linear(x, w, state)
    return (y * g).sum(), state


def recorded(amaxes, device="cpu"):
    """grad_output's amax after one state serves a call for each of `amaxes`."""
    x, w, _ = operands(device)

    def reuse(w, state):
        losses = []
        for amax in amaxes:
            loss, state = loss_fn(w, state, x, amax)
            losses.append(loss)
        return sum(losses), state

    (_, state), _ = fp8func.value_and_grad(reuse)(w, fp8func.init_state(device=device))
    return state.grad_output.amax_history[0].item()


def test_grads_have_the_structure_of_params_and_nothing_else(device):
    x, w, g = operands(device)
    params = {"layer": [w, g[0].clone()], "unused": (g,), "absent": None}
    state = {"layer": [fp8func.init_state(device=device)], "idle": warm_state(x, w, g)}

    def model(params, state, x, *, target):
        y, layer = fp8func.linear(x, params["layer"][0], state["layer"][0], bias=params["layer"][1])
        return (y * target).sum(), state | {"layer": [layer]}

    (loss, new), grads = fp8func.value_and_grad(model)(params, state, x, target=g)
    assert_identical(loss, model(params, state, x, target=g)[0])
    assert fp8func.tree.structure(grads) == fp8func.tree.structure(params)
    assert_same_products(grads, [oracles.float8_layer(x, w, g, Recipe())[2], g.sum(0), g * 0])
    assert_identical(new, {"layer": [run(x, w, g, state["layer"][0])[1]], "idle": state["idle"]})


def test_aux_comes_back():
    x, w, g = operands()

    def with_aux(w, state):
        loss, state = loss_fn(w, state, x, g)
        return loss, (state, {"twice": 2 * loss})

    (loss, (state, aux)), grad = fp8func.value_and_grad(with_aux, has_aux=True)(w, fp8func.init_state())
    assert_identical(((loss, state), grad), fp8func.value_and_grad(loss_fn)(w, fp8func.init_state(), x, g))
    assert_identical(aux, {"twice": 2 * loss})


@pytest.mark.parametrize("recipe", [Recipe(), MIXED, Recipe.dynamic()], ids=["delayed", "mixed", "dynamic"])
def test_parameters_that_require_grad_leave_no_trace(recipe):
    x, w, g = operands()
    parameter, state = torch.nn.Parameter(w.clone()), fp8func.init_state(recipe)
    actual = fp8func.value_and_grad(loss_fn)(parameter, state, x, g)
    assert_identical(actual, fp8func.value_and_grad(loss_fn)(w, state, x, g))
    assert parameter.grad is None
    assert not any(leaf.requires_grad for leaf in fp8func.tree.leaves(actual[0][1]))


def test_no_grad_outside_changes_nothing():
    x, w, g = operands()
    with torch.no_grad():
        actual = run(x, w, g, fp8func.init_state())
    assert_identical(actual, run(x, w, g, fp8func.init_state()))


def test_inference_mode_never_gives_silent_zeros():
    x, w, _ = operands()
    try:
        with torch.inference_mode():
            _, grad = fp8func.value_and_grad(lambda w, state: ((x @ w.T).sum(), state))(w, fp8func.init_state())
    except RuntimeError as refusal:
        assert "inference" in str(refusal).lower()
    else:
        torch.testing.assert_close(grad, x.sum(0).expand_as(w))


def test_plain_autograd_agrees_but_leaves_grad_output_fresh(device):
    x, w, g = operands(device)
    fresh = fp8func.init_state(device=device)
    (ours, state), (plain, plain_state) = run(x, w, g, fresh), run_backward(x, w, g, fresh)
    assert_identical((plain, plain_state.input, plain_state.weight), (ours, state.input, state.weight))
    assert_identical(plain_state.grad_output, fresh.grad_output)
    assert not any(leaf.requires_grad for leaf in fp8func.tree.leaves(plain_state))


def test_a_state_used_twice_records_the_larger_amax_not_the_sum(device):
    assert recorded([3.0, 5.0], device) == recorded([5.0, 3.0], device) == 5
    assert 5 <= recorded([5.0] * 8, device) <= 6.25


@given(st.lists(st.floats(2.0**-100, 2.0**100, width=32), min_size=1, max_size=3), st.integers(1, 3))
def test_any_reuse_records_nearly_the_maximum(amaxes, repeats):
    slack = 1 if len(amaxes * repeats) == 1 else 1.25
    assert max(amaxes) <= recorded(amaxes * repeats) <= slack * max(amaxes)


def test_reuse_near_the_largest_float_stays_finite():
    assert 3.3e38 <= recorded([3.3e38, 3.3e38]) <= torch.finfo().max


def test_branches_merge_inside_the_loss(device):
    x, w, g = operands(device)
    fresh = fp8func.init_state(device=device)

    def branches(w, state):
        (a, left), (b, right) = loss_fn(w, state, x * 8, g), loss_fn(w, state, x, g * 8)
        return a + b, fp8func.merge_state(left, right)

    (_, state), grad = fp8func.value_and_grad(branches)(w, fresh)
    assert_identical(state, run(x * 8, w, g * 8, fresh)[1])
    assert_same_products(grad, 16 * oracles.float8_layer(x, w, g, Recipe())[2])


def test_layers_can_share_one_fresh_state_object():
    x, w, g = operands()
    fresh = fp8func.init_state()

    def two(w, state):
        (a, first), (b, second) = loss_fn(w, state[0], x, g), loss_fn(w, state[1], x, g * 100)
        return a + b, [first, second]

    (_, state), _ = fp8func.value_and_grad(two)(w, [fresh] * 2)
    assert_identical(state, [run(x, w, g, fresh)[1], run(x, w, g * 100, fresh)[1]])


def test_layers_can_be_sliced_from_a_stacked_state(device):
    x, w, g = operands(device)
    members = [warm_state(x * f, w, g * f) for f in (1, 3, 9)]

    def sliced(w, state):
        outs = [loss_fn(w, fp8func.tree.map(lambda t, i=i: t[i], state), x, g * i) for i in range(3)]
        return sum(loss for loss, _ in outs), stack([state for _, state in outs])

    (_, state), _ = fp8func.value_and_grad(sliced)(w, stack(members))
    assert_identical(state, stack([run(x, w, g * i, member)[1] for i, member in enumerate(members)]))


def test_a_small_network_learns(device):
    x, teacher, _ = operands(device)
    target = x @ teacher.T / 8
    params = {"up": torch.randn(64, 64).to(device) / 8, "down": torch.zeros(48, 64, device=device)}
    state = {name: fp8func.init_state(device=device) for name in params}

    def train(linear, params, state):
        def model(params, state):
            h, up = linear(x, params["up"], state["up"])
            y, down = linear(h.relu(), params["down"], state["down"])
            return (y - target).square().mean(), {"up": up, "down": down}

        losses = []
        for _ in range(30):
            (loss, state), grads = fp8func.value_and_grad(model)(params, state)
            params, state = fp8func.tree.map(lambda p, g: p - g, params, grads), fp8func.update_state(state)
            losses.append(loss)
        return torch.stack(losses)

    losses = train(fp8func.linear, params, state)
    assert losses[-1] < 0.3 * losses[0]
    assert_within(losses, train(lambda x, w, state: (x @ w.T, state), params, state), 0.02)


BAD_RETURNS = {
    "no state": (lambda loss, state: loss, False, "state"),
    "swapped": (lambda loss, state: (state, loss), False, "state"),
    "None for a state": (lambda loss, state: (loss, None), False, "state"),
    "tensor for a state": (lambda loss, state: (loss, loss), False, "state"),
    "other structure": (lambda loss, state: (loss, {"layer": state}), False, "structure"),
    "undeclared aux": (lambda loss, state: (loss, (state, loss)), False, "aux|structure"),
    "missing aux": (lambda loss, state: (loss, state), True, "aux"),
    "flat aux": (lambda loss, state: (loss, state, loss), True, "aux"),
    "vector loss": (lambda loss, state: (loss.expand(2), state), False, "scalar"),
}


@pytest.mark.parametrize("case", BAD_RETURNS)
def test_a_bad_loss_function_is_told_what_to_return(case):
    (x, w, g), (pack, has_aux, message) = operands(), BAD_RETURNS[case]
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fp8func.value_and_grad(lambda *a: pack(*loss_fn(*a)), has_aux=has_aux)(w, fp8func.init_state(), x, g)


def test_swapped_params_and_state_are_refused():
    x, w, g = operands()
    with pytest.raises(TypeError, match="state"):
        fp8func.value_and_grad(loss_fn)(fp8func.init_state(), w, x, g)


def test_aux_stays_differentiable_for_an_enclosing_call():
    w, t = torch.randn(2, 4)

    def outer(t, state):
        inner = fp8func.value_and_grad(lambda w, state: (w.sum(), (state, (t * w).sum())), has_aux=True)
        (_, (state, aux)), _ = inner(w, state)
        return aux, state

    assert torch.equal(fp8func.value_and_grad(outer)(t, fp8func.init_state())[1], w)


def test_nested_calls_return_no_graph_and_no_probe():
    x, w = torch.randn(2, 16, 16)

    def inner(w, state):
        y, state = fp8func.linear(x, w, state)
        return y.square().mean(), (state, state)

    def outer(w, state):
        (_, (state, _)), grad = fp8func.value_and_grad(inner, has_aux=True)(w, state)
        return inner(w - 0.1 * grad, state)

    state = fp8func.init_state(fp8func.Recipe(higher_order=True))
    (loss, (new, aux)), grad = fp8func.value_and_grad(outer, has_aux=True)(w, state)
    assert not (loss.requires_grad or grad.requires_grad)
    assert fp8func.tree.structure(aux) == fp8func.tree.structure(new) == fp8func.tree.structure(state)


def forgetful(w, state, x, layer=fp8func.linear):
    y, kept = layer(x, w, state["kept"])
    return layer(y, w, state["lost"])[0].sum(), state | {"kept": kept}


def forgetful_in_remat(w, state, x):
    return forgetful(w, state, x, fp8func.remat(fp8func.linear))


@pytest.mark.parametrize(
    "step",
    [
        fp8func.value_and_grad(forgetful),
        fp8func.value_and_grad(forgetful_in_remat),
        fp8func.value_and_grad(fp8func.remat(forgetful)),
        torch.func.vmap(fp8func.value_and_grad(forgetful), (None, None, 0)),
        torch.compile(fp8func.value_and_grad(forgetful), fullgraph=True, backend="eager"),
    ],
    ids=["eager", "remat inside", "remat outside", "vmap", "compiled"],
)
def test_only_a_state_that_ran_and_came_back_unchanged_is_warned_of(step):
    state = dict.fromkeys(["kept", "lost", "idle"], fp8func.init_state(Recipe(emulate=True)))
    with pytest.warns(UserWarning, match="return the new state") as caught:
        step(torch.randn(16, 16), state, torch.randn(2, 16))
    assert {str(each.message).split("'")[1] for each in caught if "a layer ran" in str(each.message)} == {"lost"}
