import pytest
import torch
from torch import nn

import fp8func
from fp8func import Dynamic, Recipe
from fp8func.diagnostics import metrics
from tests.functional.layer import Calls, stack
from tests.helpers import assert_identical


def numbers(values):
    assert all(value.shape == () and value.dtype == torch.float32 for value in values.values())
    return {key: value.item() for key, value in values.items()}


def record(w, state, x):
    def loss_fn(w, state):
        y, own = fp8func.linear(x, w, state["up"])
        return 3 * y.sum(), state | {"up": own}

    return fp8func.value_and_grad(loss_fn)(w, state)[0][1]


def test_states_count_the_operands_that_jump(device):
    x, w = torch.randn(2, 16, 16, device=device).bfloat16()
    state = {"up": fp8func.init_state(device=device), "idle": fp8func.init_state(device=device), "step": x[0, 0]}
    for factor, missed, predictions in ((1, 0, 0), (1, 0, 3), (1024, 1, 3), (2**-10, 1, 3)):
        found = numbers(metrics(state, recorded := record(w, state, x * factor)))
        amaxes = {"input": x.abs().max().item() * factor, "weight": w.abs().max().item(), "grad_output": 3}
        expected = {"misses": missed, "predictions": predictions, "miss_rate": missed / 3}
        for name, amax in amaxes.items():
            expected |= {f"up.{name}.amax": amax, f"up.{name}.misses": missed * (name == "input")}
            expected |= {f"idle.{name}.amax": 0, f"idle.{name}.misses": 0}
        assert found == pytest.approx(expected)
        state = fp8func.update_state(recorded)


def test_a_stacked_state_counts_each_member():
    x, w = torch.randn(2, 16, 16)
    state = fp8func.update_state(record(w, {"up": fp8func.init_state()}, x))
    found = numbers(metrics(stack([state] * 3), stack([record(w, state, x * f) for f in (1, 64, 256)])))
    assert (found["up.input.misses"], found["predictions"], found["up.input.amax"]) == (2, 9, 256 * x.abs().max())


def model_of(layers, device="cpu", recipe=None):
    return fp8func.convert(nn.Sequential(*[nn.Linear(16, 16, bias=False) for _ in range(layers)]).to(device), recipe)


def test_a_model_gives_what_its_states_do_and_is_left_alone(device):
    model, x = model_of(3, device), torch.randn(32, 16, device=device)
    fp8func.convert(model[1], Recipe(weight=Dynamic()))
    for factor, misses in ((1, 0), (1, 0), (1000, 3)):
        before = fp8func.get_state(model)
        model(x * factor).sum().backward()
        after = fp8func.get_state(model)
        found = metrics(model)
        assert numbers(found) == numbers(metrics(before, after)) and found["misses"] == misses
        assert_identical(fp8func.get_state(model), after)
        fp8func.update_model(model)
    assert found["0.input.amax"] == 1000 * x.abs().max() and found["predictions"] == 8 and "1.weight.amax" not in found


def test_operator_calls_do_not_grow_with_the_layers():
    def calls(layers):
        model = model_of(layers)
        model(torch.randn(4, 16)).sum().backward()
        state = fp8func.get_state(model)
        with Calls() as counted:
            metrics(model), metrics(state, state)
        return [name for name in counted.names if name != "detach"]

    assert calls(2) == calls(9) and not {"item", "_local_scalar_dense", "nonzero"} & set(calls(2))


@pytest.mark.gpu
def test_it_does_not_wait_for_the_gpu():
    model = model_of(2, "cuda")
    model(torch.randn(4, 16, device="cuda")).sum().backward()
    state = fp8func.get_state(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = metrics(model), metrics(state, state)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert all(value.is_cuda for each in found for value in each.values())


def test_without_delayed_operands_there_are_only_totals():
    assert numbers(metrics(model_of(1, recipe="rowwise"))) == {"misses": 0, "predictions": 0, "miss_rate": 0}


def test_misuse():
    state = fp8func.init_state()
    for arguments in ([state], [model_of(1), state]):
        with pytest.raises(TypeError, match="a model, or two states"):
            metrics(*arguments)
    for other in ({"a": state}, fp8func.init_state("dynamic"), stack([state] * 2)):
        with pytest.raises(ValueError, match="same layers, recipes and stacking"):
            metrics(state, other)
    with pytest.raises(ValueError, match="no float8 layer"):
        metrics(nn.Linear(2, 2))
