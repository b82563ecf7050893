"""`reuse_weights` casts each weight once in a step, and changes no bit."""

import contextlib
import copy
import gc
import pickle
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fp8func
from fp8func import compat
from fp8func.nn import reuse
from tests.fusion.models import batch, body, build, watching_calls
from tests.helpers import assert_identical


@contextlib.contextmanager
def casts():
    """How many weights were cast to be kept, and how many a stage had to cast itself."""
    counts = {"kept": 0, "own": 0}

    def cast_together(keys, *rest, original=reuse._cast_together):
        counts["kept"] += len(keys)
        return original(keys, *rest)

    def note(call):
        counts["own"] += 0 if call.loss else sum(layer.cast is None for layer in call.layers)

    with mock.patch.object(reuse, "_cast_together", cast_together), watching_calls(note):
        yield counts


def train(model, reuse_weights, device):
    optimizer, results = torch.optim.AdamW(model.parameters(), 1e-2, fused=True), []
    fp8func.update_after_step(model, optimizer, reuse_weights=reuse_weights)
    for step in range(3):
        for length in (12, 7):
            torch.manual_seed(step)
            loss = model(**batch(length=length, device=device, seed=step)).loss
            loss.backward()
            results.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    return results, model.state_dict()


@pytest.mark.parametrize(
    "kind, recipe, checkpointed",
    [
        ("llama", None, False),
        ("llama", None, True),
        ("llama", "rowwise", True),
        ("llama", "blockwise", False),
        ("gpt2", "dynamic", True),
        ("qwen3_moe", None, True),
    ],
)
def test_the_same_bits_from_one_cast_a_step(device, kind, recipe, checkpointed):
    if device == "cuda" and kind == "gpt2":
        pytest.skip("its position embedding's gradient is summed in no fixed order")
    model = build(kind, num_hidden_layers=1, attn_implementation="eager").to(device).train()
    layers = len(fp8func.get_state(fp8func.convert(model, recipe, filter_fn=body, experts=True)))
    if kind == "llama":
        fp8func.convert(model.lm_head, recipe)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = train(fp8func.fuse(copy.deepcopy(model)), False, device)
    with casts() as counts:
        actual = train(fp8func.fuse(model), True, device)
    assert counts == {"kept": 3 * layers, "own": 0}
    assert_identical(actual, expected)


@pytest.fixture(params=[False, True], ids=["first layer", "later layer"])
def reusing(request):
    """A layer that has kept its cast, its optimizer, the handle and an input. A later layer's call takes a shortcut."""
    layer, x = fp8func.Linear(32, 48), torch.randn(5, 32, requires_grad=request.param)
    optimizer = torch.optim.SGD(layer.parameters())
    handle = fp8func.update_after_step(layer, optimizer, reuse_weights=True)
    layer(x)
    return layer, optimizer, handle, x


def assert_current(layer, x):
    assert_identical(layer(x), fp8func.linear(x, layer.weight, fp8func.init_state(), bias=layer.bias)[0])


WRITES = {
    "in place": lambda layer: layer.weight.mul_(3),
    "loaded": lambda layer: layer.load_state_dict(fp8func.Linear(32, 48).state_dict()),
    "new data, twice": lambda layer: [setattr(layer.weight, "data", torch.randn(48, 32)) for _ in range(2)],
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(48, 32))),
    "other dtypes": lambda layer: layer.bfloat16().float(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_torch_can_see_drops_the_cast(reusing, write):
    layer, *_, x = reusing
    with torch.no_grad():
        WRITES[write](layer)
    assert_current(layer, x)


def test_evaluation_does_not_use_the_cast(reusing):
    """An average of the weights is often swapped in through `.data`, which moves no counter."""
    layer, *_, x = reusing
    layer.weight.data.mul_(3)
    with torch.no_grad():
        assert_current(layer, x)
    assert_current(layer.eval(), x)


def test_a_copy_keeps_no_cast_and_removing_the_hook_ends_it(reusing):
    layer, _, handle, x = reusing
    twins = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    handle.remove()
    for each in (layer, *twins):
        each(x)
        each.weight.data.mul_(3)
        assert_current(each, x)


ENDS = {
    "revert": lambda layer, optimizer: fp8func.revert(layer),
    "to_inference": lambda layer, optimizer: fp8func.to_inference(layer),
    "a second start": lambda layer, optimizer: fp8func.update_after_step(layer, optimizer, reuse_weights=True),
}


@pytest.mark.parametrize("end", ENDS)
def test_a_cast_that_no_update_will_drop_is_freed(reusing, end):
    layer, optimizer, handle, x = reusing
    kept, expected = weakref.ref(layer.fp8_kept), layer(x).detach()
    ENDS[end](layer, optimizer)
    assert kept() is None
    with mock.patch.object(sys, "unraisablehook") as complaint:
        handle.remove()
    complaint.assert_not_called()
    assert (getattr(layer, "fp8_kept", None) is not None) == (end == "a second start")
    assert_identical(layer(x), nn.functional.linear(x, layer.weight, layer.bias) if end == "revert" else expected)


def test_a_layer_that_refers_to_its_optimizer_is_freed():
    layer = fp8func.Linear(32, 32)
    layer.optimizer = torch.optim.SGD(layer.parameters())
    fp8func.update_after_step(layer, layer.optimizer, reuse_weights=True)
    layer = weakref.ref(layer)
    gc.collect()
    assert layer() is None


def test_compiled_code_casts_the_weight_that_it_finds(reusing):
    layer, *_, x = reusing
    layer.weight.data.mul_(3)
    assert_identical(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), copy.deepcopy(layer)(x))


def test_a_state_that_another_library_has_cast_is_mended_first(reusing):
    layer, optimizer, _, x = reusing
    optimizer.step()
    layer.fp8_weight_scale = layer.fp8_weight_scale.bfloat16()
    assert_current(layer, x)


DAMAGE = {
    "replaced": lambda layer, name: setattr(layer, name, getattr(layer, name) * 1.5),
    "cast": lambda layer, name: setattr(layer, name, getattr(layer, name).double() * 1.5),
    "cast in place": lambda layer, name: setattr(getattr(layer, name), "data", getattr(layer, name).double() * 1.5),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["fp8_input_scale", "fp8_grad_output_scale"])
def test_a_buffer_that_changes_within_a_step_is_seen(damage, name):
    def run(reuse_weights):
        torch.manual_seed(0)
        layer, x, results = fp8func.Linear(32, 48), torch.randn(5, 32, requires_grad=True), []
        optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
        fp8func.update_after_step(layer, optimizer, reuse_weights=reuse_weights)
        for step in range(2):
            for microbatch in range(4):
                if (step, microbatch) == (1, 2):
                    DAMAGE[damage](layer, name)
                y = layer(x)
                results += [y, *torch.autograd.grad(y.square().sum(), [x, layer.weight])]
            optimizer.step()
        return results, layer.state_dict()

    assert_identical(run(True), run(False))


def test_a_new_parameter_on_the_same_memory_is_not_taken_for_the_old_one(reusing):
    layer, *_, x = reusing
    layer.weight = nn.Parameter(layer.weight.detach())
    layer(x).sum().backward()
    torch.optim.AdamW([layer.weight], 0.1, fused=True).step()
    assert_current(layer, x)


def test_a_backward_pass_after_the_update_reads_the_cast_of_its_forward_pass(reusing):
    layer, x = reusing[0], reusing[-1].requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), x)
    y = layer(x)
    fp8func.update_model(layer)
    layer.weight.data.mul_(3)
    layer(x)
    assert_identical(torch.autograd.grad(y.sum(), x), expected)


def test_a_weight_that_another_optimizer_trains_is_not_kept():
    model = nn.Sequential(fp8func.Linear(32, 32), fp8func.Linear(32, 32))
    optimizer = torch.optim.SGD(model[0].parameters())
    fp8func.update_after_step(model, optimizer, reuse_weights=True)
    with casts() as counts:
        model(torch.randn(5, 32))
    assert counts == {"kept": 1, "own": 1}
    with pytest.raises(ValueError, match="pass the optimizer of those weights"):
        fp8func.update_after_step(model[1], optimizer, reuse_weights=True)


@pytest.mark.parametrize("change", ["unfrozen", "replaced"])
def test_nor_is_one_that_another_optimizer_takes_up_later(change):
    model, x = nn.Sequential(fp8func.Linear(32, 32), fp8func.Linear(32, 32).requires_grad_(False)), torch.randn(5, 32)
    optimizer = torch.optim.SGD(model[0].parameters())
    fp8func.update_after_step(model, optimizer, reuse_weights=True)
    model(x)
    layer = model[1].requires_grad_() if change == "unfrozen" else model[0]
    if change == "replaced":
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    model(x).sum().backward()
    torch.optim.AdamW([layer.weight], 0.1, fused=True).step()
    assert_current(layer, x)


def test_a_new_optimizer_for_the_same_weight_drops_the_cast(reusing):
    """As in a second phase of training, or after an interrupted `Trainer`. The first optimizer no longer steps."""
    layer, *_, x = reusing
    layer(x).sum().backward()
    torch.optim.AdamW([layer.bias], 0.1, fused=True).step()
    assert layer.fp8_kept.cast is not None
    torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step()
    assert_current(layer, x)


def test_a_replica_keeps_no_cast(reusing):
    """Replicas share their attributes, and run in threads on different devices."""
    layer, *_, x = reusing
    replica = getattr(layer, compat.REPLICATE)()
    replica.weight, replica.bias = 3 * layer.weight, layer.bias.clone()
    assert_current(replica, x)
    assert layer.fp8_kept.cast is None


def test_under_trainer(tmp_path):
    import transformers

    from fp8func import hf

    rows, results = [{key: value[i] for key, value in batch().items()} for i in (0, 1, 2, 0)], []
    options = {"use_cpu": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    for reuse_weights in (False, True):
        model = fp8func.convert(build("llama", num_hidden_layers=1), filter_fn=body)
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", learning_rate=1e-2, **options)
        with casts() as counts:
            transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[hf.Callback(reuse_weights)]).train()
        results.append(model.state_dict())
    assert counts == {"kept": 14, "own": 0}
    assert_identical(*results)
    assert model.model.layers[0].mlp.up_proj.fp8_kept is None
