"""Training around frozen layers: the scales that they learn, and what a call costs."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func.diagnostics import describe, metrics
from tests.functional.test_plan_coverage import only_existing_plans
from tests.helpers import assert_identical, error
from tests.nn import frozen_files
from tests.nn.models import batch, converted, loss_of, snapshot
from tests.nn.test_frozen_weight import IDS, WEIGHTS, frozen, frozen_llama, values


def twins(device):
    """A frozen model, and one with trainable layers whose weights are switched off."""
    model = frozen_files.converted().to(device).requires_grad_(False)
    return fp8func.to_inference(copy.deepcopy(model)), model


def learned(model):
    return {name: b.clone() for name, b in model.named_buffers() if "fp8_input" in name or "fp8_grad_output" in name}


def steps(model, device, call=None, grad_input=True):
    results = []
    for step in (0, 2, 1):
        x = batch(step, device).requires_grad_(grad_input)
        y = (model if call is None else call)(x)
        if y.requires_grad:
            loss_of(y).backward()
        fp8func.update_model(model)
        results.append((y.detach(), x.grad, learned(model)))
    return results


CALLS = {
    "eager": lambda model, device: model,
    "checkpoint": lambda model, device: lambda x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, device: lambda x: checkpoint(model, x, use_reentrant=True),
    "compiled": lambda model, device: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("how", ["eager", "checkpoint", "reentrant", pytest.param("compiled", marks=pytest.mark.slow)])
def test_it_learns_the_scales_that_a_trainable_layer_does(device, how):
    model, reference = twins(device)
    keys = model.state_dict().keys()
    assert_identical(steps(model, device, CALLS[how](model, device)), steps(reference, device))
    assert all(flag for name, flag in learned(model).items() if name.endswith("initialized"))
    assert model.state_dict().keys() == keys


def test_the_first_layers_learn_their_inputs_scale_without_a_backward_pass(device):
    model, reference = twins(device)
    assert_identical(steps(model, device, grad_input=False), steps(reference, device, grad_input=False))
    assert model.linear.fp8_input_amax_history[1] == batch(1).abs().max()


def test_after_an_update_no_cast_needs_its_second_pass(device):
    model = frozen(device=device)
    for predictions in (0, 12):
        loss_of(model(batch(0, device).requires_grad_())).backward()
        assert (metrics(model)["predictions"], metrics(model)["misses"]) == (predictions, 0)
        assert ("never been updated" in repr(describe(model))) == (not predictions)
        fp8func.update_model(model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_serving_teaches_it_nothing_and_does_not_stop_it_from_learning(mode):
    model, reference = twins("cpu")
    before = learned(model)
    with mode():
        model(100 * batch())
    fp8func.update_model(model)
    assert_identical(learned(model), before)
    assert_identical(steps(model, "cpu"), steps(reference, "cpu"))


class Operators(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_the_second_call_is_served_by_a_plan_and_runs_no_operator_to_find_it(device, recipe, grad, monkeypatch):
    model, x = frozen(recipe, device), batch(0, device).requires_grad_()

    def step():
        with torch.set_grad_enabled(grad):
            y = model(x)
        return y, torch.autograd.grad(loss_of(y), x) if grad else ()

    wanted = step()
    monkeypatch.setattr("fp8func.nn.projection.run", None)  # the path with checks
    with only_existing_plans():
        assert_identical(step(), wanted)
    with torch.set_grad_enabled(grad), Operators() as operators:
        layers = [layer.fp8_own() for layer in (model.linear, model.conv, *model.experts[0].fp8_stacks)]
    assert not operators.seen
    assert all(type(tensor) is torch.Tensor for layer in layers for tensor in (layer.weight, *layer.cast.rows))


def test_a_compiled_and_checkpointed_layer_learns(device):
    reference = fp8func.Linear(16, 16, device=device).requires_grad_(False)
    layer = fp8func.to_inference(copy.deepcopy(reference))
    compiled = torch.compile(CALLS["checkpoint"](layer, device), fullgraph=True, backend="aot_eager")
    assert_identical(steps(layer, device, compiled), steps(reference, device))


def test_compiled_code_sees_a_merge_and_an_assignment(device):
    model, x = fp8func.to_inference(converted(device)), batch(0, device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    weight, outputs = model[0].weight, [compiled(x)]
    with torch.compiler.config.patch(recompile_limit=1):
        weight.data += torch.ones_like(weight)
        outputs.append(compiled(x))
        assert_identical(outputs[1], model(x))
        weight.data = torch.randn_like(weight)
        assert_identical(compiled(x), model(x))
    assert error(*outputs) > 0.5 and error(model(x), outputs[1]) > 0.5


@pytest.mark.parametrize("how", ["eager", "transform", pytest.param("compiled", marks=pytest.mark.slow)])
def test_functional_call_with_all_the_parameters(device, how):
    model, x = frozen("delayed", device), batch(0, device)
    params, before = dict(model.named_parameters()), learned(model)

    def loss_fn(params, state):
        return loss_of(fp8func.functional_call(model, params, {}, (x,))[0]), state

    step = fp8func.value_and_grad(loss_fn)
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if how == "compiled" else step
    for given in (params, values(model)):  # an optimizer's arithmetic leaves plain tensors
        grads = torch.func.grad(lambda p: loss_fn(p, ())[0])(given) if how == "transform" else step(given, ())[1]
        twin = copy.deepcopy(model)
        loss_of(twin(x)).backward()
        torch.testing.assert_close(grads["linear.bias"], twin.linear.bias.grad)
        assert not any(grads[name].any() for name in WEIGHTS)
    fp8func.update_model(model)
    assert_identical(learned(model), before)


def test_torchs_functional_call_takes_another_models_frozen_weights():
    model, other = frozen("rowwise"), frozen("rowwise", seed=1)
    before = snapshot(model)
    assert_identical(torch.func.functional_call(model, dict(other.named_parameters()), batch()), other(batch()))
    assert_identical(snapshot(model), before)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(16, 2), nn.Linear(2, 32)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def test_training_without_an_adapter_warns_once():
    model = frozen_llama()
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="no adapter.*revert") as caught:
        for _ in range(2):
            model(IDS, labels=IDS).loss.backward()
        fp8func.update_model(model)
    assert sum("no adapter" in str(warning.message) for warning in caught) == 1
    with pytest.warns(UserWarning, match="no adapter"):
        fp8func.update_model(twin)


def test_training_with_an_adapter_or_a_trainable_layer_does_not():
    by_hand, partly = fp8func.to_inference(converted()), converted()
    by_hand[0] = Adapter(by_hand[0])
    fp8func.to_inference(partly[0])
    tuned = peft.get_peft_model(fp8func.to_inference(converted()), peft.LoraConfig(target_modules=["0"], bias="all"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no adapter")
        for model in (by_hand, partly, tuned):
            loss_of(model(batch())).backward()
            fp8func.update_model(model)
            assert any(p.grad is not None for p in model.parameters())
