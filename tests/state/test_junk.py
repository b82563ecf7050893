"""A state is only a prediction: whatever it holds, results stay right and updates repair it."""

import itertools

import pytest
import torch

import fp8func
from fp8func import Delayed, Recipe
from tests.functional.layer import assert_ordinary_error, clone, operands, run, warm_state
from tests.helpers import assert_identical
from tests.ops.cases import JUNK

SHORT = Recipe(**dict.fromkeys(("input", "weight", "grad_output"), Delayed(history_len=3)))


@pytest.mark.parametrize("leaves", [("amax_history",), ("scale",), ("amax_history", "scale")], ids="+".join)
@pytest.mark.parametrize("flag", [0, 1, 254])
def test_junk_costs_no_accuracy_and_is_repaired(device, leaves, flag):
    tensors = operands(device)
    healthy = warm_state(*tensors, SHORT)
    for _ in range(3):
        healthy = fp8func.update_state(run(*tensors, healthy)[1])
    for junk in JUNK:
        state = clone(healthy)
        for operand, leaf in itertools.product((state.input, state.weight, state.grad_output), leaves):
            getattr(operand, leaf).fill_(junk)
            operand.initialized.view(torch.uint8).fill_(flag)
        for step in range(4):
            results, state = run(*tensors, state)
            assert_ordinary_error(results, *tensors)
            state = fp8func.update_state(state)
            # A huge finite amax is a spike like any other, and leaves with the history.
            assert state.input.scale == healthy.input.scale or (junk == 3e38 and step < 3)
        assert_identical(state, healthy)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("junk", [torch.nan, 0.0, 1e-42, -1.0, torch.inf])
def test_zeros_under_an_impossible_scale_stay_zeros(device, junk, guard):
    state = warm_state(*operands(device), Recipe(input=Delayed(guard=guard)))
    state.input.scale.fill_(junk)
    x, w, _ = operands(device)
    assert not fp8func.linear(x * 0, w, state)[0].any()


@pytest.mark.parametrize("finish", [lambda t: t, lambda t: t.int()], ids=["floats", "rounded down"])
@pytest.mark.parametrize("recipe", [Recipe(), Recipe(input=fp8func.Static(amax=4.0))], ids=["delayed", "static"])
def test_an_average_of_checkpoints_loads(recipe, finish):
    tensors = operands()
    state = warm_state(*tensors, recipe)
    soup = {
        key: value * 0.9999999 if value.is_floating_point() or "init" in key else finish(value * 0.9999999)
        for key, value in fp8func.state_dict(state).items()
    }
    loaded = fp8func.load_state_dict(fp8func.init_state(recipe), soup)
    assert loaded.weight.initialized and loaded.weight.scale == state.weight.scale * 0.9999999
    assert_ordinary_error(run(*tensors, loaded)[0], *tensors)
