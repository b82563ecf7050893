import io
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import fp8func
from fp8func import Delayed, Recipe
from tests.fusion.models import stages
from tests.helpers import assert_identical
from tests.nn import pickles
from tests.nn.models import batch, converted, loss_of, mlp, recorded, snapshot, train


def through_torch(tensors):
    file = io.BytesIO()
    torch.save(tensors, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(tensors):
    return safetensors.torch.load(safetensors.torch.save(tensors))


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_resuming_into_a_model_that_never_ran(device, through):
    model, resumed = train(converted(device)), converted(device, seed=1)
    assert all(type(t) is torch.Tensor and not t.requires_grad for t in model.state_dict().values())
    resumed.load_state_dict(through(model.state_dict()))
    assert_identical(snapshot(train(resumed, range(3, 6))), snapshot(train(model, range(3, 6))))


def test_saving_before_the_update_keeps_the_steps_amaxes():
    model, resumed = train(converted()), converted(seed=1)
    loss_of(model(batch() * 100)).backward()
    model.zero_grad()  # as after a step that GradScaler skipped
    resumed.load_state_dict(model.state_dict())
    assert recorded(resumed[0])[0] == (batch() * 100).abs().max()
    for each in (model, resumed):
        fp8func.update_model(each)
    assert_identical(snapshot(train(resumed)), snapshot(train(model)))


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_of_the_unconverted_model_starts_fresh(assign):
    model, tensors = train(converted()), mlp(seed=1).state_dict()
    loss_of(model(batch())).backward()
    model.zero_grad()
    model.load_state_dict(tensors, assign=assign)
    assert list(tensors) == ["0.weight", "0.bias", "2.weight"]
    assert_identical(fp8func.get_state(model), fp8func.get_state(converted()))
    assert_identical(snapshot(train(model)), snapshot(train(converted(seed=1))))


@pytest.mark.parametrize("source", [mlp, lambda device: train(converted(device))])
def test_assigning_into_a_meta_model(device, source):
    model, direct = converted("meta", seed=1), source(device)
    model.load_state_dict(snapshot(direct), assign=True)
    assert_identical(snapshot(train(model)), snapshot(train(fp8func.convert(direct))))


def test_a_layer_that_the_checkpoint_leaves_out_keeps_its_state():
    model = train(converted())
    before = fp8func.get_state(model)["0"]
    result = model.load_state_dict({"2.weight": torch.ones(16, 32)}, strict=False)
    assert "0.weight" in result.missing_keys
    assert_identical(fp8func.get_state(model), {"0": before, "2": fp8func.init_state()})


@pytest.mark.parametrize("strict", [False, True])
def test_part_of_a_state_raises_naming_the_key(strict):
    model = converted()
    tensors = model.state_dict()
    missing_keys = [key for key in tensors if key.startswith("2.fp8_")]
    assert len(missing_keys) == 13
    for missing in missing_keys:
        with pytest.raises(RuntimeError, match=re.escape(missing)):
            model.load_state_dict({key: tensors[key] for key in tensors if key != missing}, strict)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("dynamic", "0.fp8_input_kind"), (Recipe(weight=Delayed(history_len=4)), "0.fp8_weight_amax_history")],
    ids=["kind", "history"],
)
def test_another_recipe_is_named(recipe, message):
    with pytest.raises(RuntimeError, match=message):
        converted(recipe=recipe).load_state_dict(converted().state_dict())


def test_a_newer_format_is_refused():
    with pytest.raises(RuntimeError, match="upgrade"):
        converted().load_state_dict(snapshot(converted()) | {"0.fp8_format_version": torch.tensor(2)})


def fixture_model():
    short = Delayed(history_len=3)
    recipe = Recipe(input=short, weight=short, grad_output=short)
    served = fp8func.to_inference(fp8func.Linear(2, 2, bias=False, recipe=recipe))
    return nn.ModuleDict({"trained": fp8func.Linear(2, 2, recipe=recipe), "served": served})


def test_format_1_still_opens():
    """The fixture is never written again: it stands for the files that users have."""
    model = fixture_model()
    tensors = safetensors.torch.load_file(Path(__file__).with_name("format_1.safetensors"))
    model.load_state_dict(tensors)
    state = fp8func.get_state(model)["trained"]
    operands = state.input, state.weight, state.grad_output
    assert [operand.amax_history.tolist() for operand in operands] == [[0, 2, 0], [0, 4, 0], [0, 0.5, 0]]
    assert [operand.scale.item() for operand in operands] == [2.0**-6, 2.0**-5, 2.0**-15]
    assert all(operand.initialized for operand in operands)
    x = torch.tensor([[1.0, 2.0]])
    assert model.trained(x).tolist() == [[5.5, 10.5]] and model.served(x).tolist() == [[5, 11]]
    assert_identical(snapshot(model), tensors)


RELEASES = ["fe2087f", "0a3256e"]


@pytest.mark.parametrize(("release", "name"), [*((release, "converted") for release in RELEASES), ("0a3256e", "fused")])
def test_a_model_that_an_earlier_release_pickled_trains_on(release, name):
    model, x, wanted = pickles.load(release, name)
    assert not any(buffer.requires_grad for buffer in model.buffers())
    torch.testing.assert_close(pickles.step(model, x), wanted)
    for _ in range(2):
        pickles.step(model, x)
    for state in fp8func.get_state(model).values():
        operands = state.input, state.weight, state.grad_output
        assert [operand.amax_history.count_nonzero() for operand in operands] == [4, 4, 4]
    assert not any("probes" in key for key in model.state_dict())
    assert not any(name.startswith("fp8_") for module in fp8func.revert(model).modules() for name in vars(module))


def test_a_fused_model_that_an_earlier_release_pickled_is_still_fused_but_for_norms_that_need_a_proof():
    model, ids, _ = pickles.load("0a3256e", "fused")
    with stages() as counts:
        pickles.loss(model, ids)
    assert counts == {"1": 2, "norm+gelu": 1, "loss": 1}
    with stages() as counts:
        pickles.loss(fp8func.fuse(model), ids)
    assert counts == {"norm+2": 1, "norm+gelu": 1, "loss": 1}


@pytest.mark.parametrize("release", RELEASES)
def test_a_frozen_model_that_an_earlier_release_pickled_runs(release):
    model, x, wanted = pickles.load(release, "frozen")
    torch.testing.assert_close(model(x), wanted)
    served = fp8func.to_inference(fp8func.convert(pickles.small_model()))
    served.load_state_dict(model.state_dict())
    assert_identical(served(x), model(x))


@pytest.mark.parametrize("release", RELEASES)
def test_a_quantized_weight_and_a_state_that_an_earlier_release_pickled_run(release):
    (weight, state), x, wanted = pickles.load(release, "quantized")
    torch.testing.assert_close(pickles.through_quantized(weight, state, x), wanted)


def test_a_state_can_be_loaded_by_writing_into_the_state_dict():
    """As `torch.distributed.checkpoint.load` does. So the buffers must have the saved format's dtypes."""
    model, resumed = train(converted()), converted(seed=1)
    for own, saved in zip(resumed.state_dict().values(), model.state_dict().values(), strict=True):
        own.copy_(saved)
    assert_identical(fp8func.get_state(resumed), fp8func.get_state(model))
