"""Histories, the guard, and data that breaks other float8 libraries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8func
from fp8func import Delayed, Recipe
from tests import oracles
from tests.functional.layer import (
    CLASSIC,
    ORDINARY,
    PRESETS,
    RAGGED,
    assert_ordinary_error,
    assert_same_products,
    assert_within,
    operands,
    run,
    warm_state,
)
from tests.helpers import assert_identical, error
from tests.oracles import OPERANDS

EACH_OPERAND = pytest.mark.parametrize("position", range(3), ids=OPERANDS)
DELAYED = st.builds(
    Delayed,
    history_len=st.integers(1, 4),
    margin=st.integers(0, 3),
    power_of_two=st.booleans(),
    guard=st.booleans(),
)
FACTOR = st.sampled_from([1, 0, 1e-6, 0.01, 0.3, 0.7, 1.5, 3, 1e3])


def scaled(tensors, position, factor):
    return [t * factor if i == position else t for i, t in enumerate(tensors)]


def follow_the_model(recipe, calls):
    """Each call is three operands, and whether a step ends after it. Returns the guard's misses."""
    state, misses = fp8func.init_state(recipe, device=calls[0][0][0].device), 0
    models = {name: oracles.DelayedModel(getattr(recipe, name), name) for name in OPERANDS}
    for tensors, ends_step in calls:
        results, state = run(*tensors, state)
        assert_same_products(results, oracles.float8_layer(*tensors, recipe, models=models))
        state = fp8func.update_state(state) if ends_step else state
        for (name, model), tensor in zip(models.items(), tensors, strict=True):
            amax = oracles.amax(oracles.as_seen(oracles.to_numpy(tensor), name))
            misses += model.initialized and model.misses(amax)
            model.record(amax)
            if ends_step:
                model.update()
            model.assert_matches(getattr(state, name))
    return misses


@given(
    scalings=st.tuples(DELAYED, DELAYED, DELAYED),
    calls=st.lists(st.tuples(st.tuples(FACTOR, FACTOR, FACTOR), st.booleans()), min_size=3, max_size=8),
)
def test_any_sequence_of_steps_follows_the_model(scalings, calls):
    def draw(factors):
        return [t * factor for t, factor in zip(operands(shape=(5, 9, 6)), factors, strict=True)]

    recipe = Recipe(**dict(zip(OPERANDS, scalings, strict=True)))
    follow_the_model(recipe, [(draw(factors), ends_step) for factors, ends_step in calls])


@pytest.mark.parametrize("scaling", [Delayed(), CLASSIC], ids=["guarded", "classic"])
def test_a_rough_run_follows_the_model(device, scaling):
    calls = [([t * f for t in operands(device)], True) for f in (1, 1.3, 5, 0.9, 0, 1e-3, 1e3, 400)]
    assert follow_the_model(Recipe(**dict.fromkeys(OPERANDS, scaling)), calls) > 0


def test_the_guard_never_misses_on_steady_data():
    assert follow_the_model(Recipe(), [(operands(), True) for _ in range(40)]) == 0


@pytest.mark.parametrize("dtype", [oracles.E4M3, oracles.E5M2], ids=str)
def test_the_guard_fires_exactly_at_its_limits(dtype):
    """Under the predicted scale of 1, and only under that one, a witness of 1.5 * 2**-4 comes back exact."""
    recipe = Recipe(input=Delayed(dtype, margin=0, power_of_two=False), high_precision=("grad_weight",))
    largest, witness, w = oracles.LARGEST[dtype], 1.5 * 2**-4, torch.tensor([[0.0, 1.0]])
    _, state = fp8func.linear(torch.tensor([[largest, 0.0]]), w, fp8func.init_state(recipe))
    state, least = fp8func.update_state(state), largest / oracles.SLACK[dtype]
    for amax, hit in ((largest, True), (largest * 1.000001, False), (least, True), (least * 0.999999, False)):
        y, _ = fp8func.linear(torch.tensor([[amax, witness]]), w, state)
        assert (y.item() == witness) == hit


def test_the_first_step_is_accurate_for_tiny_gradients(device):
    x, w, g = scaled(operands(device), 2, 1e-6)
    first, state = run(x, w, g, fp8func.init_state(device=device))
    assert_ordinary_error(first, x, w, g)
    assert_identical(run(x, w, g, fp8func.update_state(state))[0], first)


@EACH_OPERAND
@pytest.mark.parametrize("factor", [1e3, 1e-3, 1e9, 1e-9])
def test_a_jump_costs_no_accuracy(device, position, factor):
    state, tensors = warm_state(*operands(device)), scaled(operands(device), position, factor)
    ours, _ = run(*tensors, state)
    dynamic = oracles.float8_layer(*tensors, Recipe.dynamic())
    for result, peer, exact in zip(ours, dynamic, oracles.exact_layer(*tensors), strict=True):
        assert error(result, exact) < 1.15 * error(peer, exact)


def test_classic_delayed_scaling_saturates(device):
    x, w, g = operands(device)
    state = warm_state(x, w, g, Recipe(input=CLASSIC))
    y, _ = fp8func.linear(x * 1000, w, state)
    limit = x.abs().max()
    assert_within(y, (x * 1000).clamp(-limit, limit) @ w.T, ORDINARY)


def test_a_state_that_is_never_updated_stays_accurate(device):
    state = fp8func.init_state(device=device)
    for factor in (1e4, 1, 1e-4, 1e6):
        tensors = [t * factor for t in operands(device)]
        results, state = run(*tensors, state)
        assert_ordinary_error(results, *tensors)


@pytest.mark.parametrize("recipe", PRESETS)
@EACH_OPERAND
def test_magnitudes_from_1e_minus_30_to_1e30(device, recipe, position):
    state = fp8func.init_state(recipe, device=device)
    for factor in (1e-30, 1e30, 1e-15, 1e-30):
        tensors = scaled(operands(device), position, factor)
        results, state = run(*tensors, state)
        state = fp8func.update_state(state)
        assert_ordinary_error(results, *tensors)
        assert all(leaf.isfinite().all() for leaf in fp8func.tree.leaves(state))


@pytest.mark.parametrize("recipe", PRESETS)
@EACH_OPERAND
def test_an_all_zero_operand_gives_exact_zeros_and_spoils_nothing(device, recipe, position):
    tensors, fresh = operands(device), fp8func.init_state(recipe, device=device)
    zeroed = scaled(tensors, position, 0)
    results, state = run(*zeroed, fresh)
    assert sum(not result.any() for result in results) == 2
    assert_ordinary_error(results, *zeroed)
    state = fp8func.update_state(state)
    assert_identical(getattr(state, OPERANDS[position]), getattr(fresh, OPERANDS[position]))
    small = scaled(tensors, position, 1e-5)
    assert_ordinary_error(run(*small, state)[0], *small)


@pytest.mark.parametrize("recipe", PRESETS)
def test_zero_rows_give_exact_zeros(device, recipe):
    x, w, g = operands(device)
    x[1], w[2], g[3], g[:, 4] = 0, 0, 0, 0
    (y, grad_x, grad_w), _ = run(x, w, g, fp8func.init_state(recipe, device=device))
    assert not any(line.any() for line in (y[1], y[:, 2], grad_x[3], grad_w[4]))
    assert_ordinary_error((y, grad_x, grad_w), x, w, g)


@pytest.mark.parametrize("recipe", PRESETS)
@EACH_OPERAND
def test_results_are_non_finite_just_where_f_linears_are(device, recipe, position):
    for value in (torch.nan, torch.inf, -torch.inf):
        tensors = operands(device, RAGGED)
        tensors[position][2, 3] = 0
        state = warm_state(*tensors, recipe)
        clean, clean_state = run(*tensors, state)
        tensors[position][2, 3] = value
        results, state = run(*tensors, state)
        assert_identical(state, clean_state)
        for result, usual, exact in zip(results, clean, oracles.exact_layer(*tensors), strict=True):
            finite = exact.isfinite()
            assert torch.equal(result.isfinite(), finite)
            assert_identical(result[finite], usual[finite])


def test_operands_with_no_finite_element_record_nothing(device):
    state = warm_state(*operands(device))
    results, after = run(*(t * torch.inf for t in operands(device)), state)
    assert not any(result.isfinite().any() for result in results)
    assert_identical(fp8func.update_state(after), state)


def test_float16_autocast_with_a_grad_scaler(device):
    x, w, g = scaled(operands(device), 2, 1e-8)
    w, state = torch.nn.Parameter(w), fp8func.init_state(device=device)
    optimizer = torch.optim.SGD([w], lr=1e6)

    def step(scale):
        scaler, before = torch.amp.GradScaler(device, init_scale=scale), w.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            y, _ = fp8func.linear(x, w, state)
        scaler.scale((y.float() * g).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return before - w.detach(), scaler.get_scale()

    change, scale = step(2.0**42)
    assert not change.any() and scale == 2.0**41
    change, scale = step(2.0**16)
    assert_within(change, 1e6 * g.T @ x, ORDINARY)
    assert scale == 2.0**16


def test_small_float16_values_survive(device):
    x, w, g = scaled(operands(device, dtype=torch.float16), 0, 1e-5)
    assert_ordinary_error(run(x, w, g, fp8func.init_state(device=device))[0], x, w, g)
