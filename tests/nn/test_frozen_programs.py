"""Programs that were written when a frozen weight was a pair of buffers, and that must keep working."""

import copy
import gc
import pickle
import warnings
import weakref

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import fp8func
from tests.helpers import assert_identical
from tests.hf.models import build
from tests.nn import frozen_files
from tests.nn.models import batch, loss_of, snapshot
from tests.nn.test_frozen_weight import IDS, WEIGHTS, frozen, values


def switch_each_on(model):
    for parameter in model.parameters():
        parameter.requires_grad = True


@pytest.mark.parametrize("switch_on", [nn.Module.requires_grad_, switch_each_on])
def test_switching_all_parameters_on_warns_once_and_leaves_the_weights_frozen(switch_on):
    model, reference = frozen().requires_grad_(False), frozen()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        switch_on(model)
    assert ["revert" in str(warning.message) for warning in caught] == [True]
    for each in (model, reference):
        loss_of(each(batch())).backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_identical(snapshot(model), snapshot(reference))
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == WEIGHTS


def dense(seed=0):
    torch.manual_seed(seed)
    return fp8func.to_inference(frozen_files.converted(experts=False))


PLACES = {"linear": "cpu", "conv": "disk", "experts": "disk"}
OFFLOADS = {
    "cpu": lambda model, folder, **options: accelerate.cpu_offload(model, **options),
    "disk": accelerate.disk_offload,
    "dispatch": lambda model, folder, **options: accelerate.dispatch_model(
        model, PLACES, offload_dir=folder, **options
    ),
}


@pytest.mark.parametrize(("make", "offload_buffers"), [(frozen, False), (dense, True)])
@pytest.mark.parametrize("how", OFFLOADS)
def test_accelerate_offloads_a_frozen_model(how, make, offload_buffers, tmp_path):
    model, wanted = OFFLOADS[how](make(), tmp_path, offload_buffers=offload_buffers), make()(batch())
    for _ in range(2):
        assert_identical(model(batch()), wanted)
        assert model.conv.bias.is_meta and model.conv.weight.is_meta == offload_buffers
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_identical((snapshot(model), values(model)), (snapshot(make()), values(make())))


def test_accelerate_offloads_to_the_execution_device(device):
    model = accelerate.cpu_offload(frozen(), torch.device(device))
    assert_identical(model(batch(0, device)), frozen().to(device)(batch(0, device)))


def test_offloading_the_layers_with_their_parent_names_the_option():
    with pytest.raises(ValueError, match="out of preload_module_classes"):
        accelerate.cpu_offload(dense(), preload_module_classes=["Model"])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (frozen, {"device_map": {"": "cpu"}}),
        pytest.param(frozen, {"device_map": PLACES}, marks=pytest.mark.slow),
        (dense, {"device_map": PLACES, "offload_buffers": True}),
    ],
)
@pytest.mark.parametrize("start", ["meta", pytest.param("cpu", marks=pytest.mark.slow)])
def test_accelerate_loads_a_frozen_checkpoint(make, options, start, tmp_path):
    safetensors.torch.save_file(make().state_dict(), file := tmp_path / "model.safetensors")
    model = make(seed=1).to(start)
    accelerate.load_checkpoint_and_dispatch(model, str(file), offload_folder=tmp_path / "offloaded", **options)
    assert_identical(model(batch()), make()(batch()))
    assert len(options["device_map"]) > 1 or max(buffer.numel() for buffer in model.buffers()) <= 16  # for DDP


def test_torchs_functional_call_takes_a_state_dict_or_the_buffers():
    model, other = frozen("rowwise"), frozen("rowwise", seed=1)
    before, weights = snapshot(model), list(model.parameters())
    for tensors in (saved := other.state_dict(), dict(other.named_parameters()) | dict(other.named_buffers())):
        for _ in range(2):  # torch writes back into the dict
            assert_identical(torch.func.functional_call(model, tensors, batch()), other(batch()))
        assert_identical((snapshot(model), model(batch())), (before, frozen("rowwise")(batch())))
    assert_identical(saved, other.state_dict())
    assert max(buffer.numel() for buffer in model.buffers()) <= 16
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))


@pytest.mark.slow
def test_a_compiled_functional_call_takes_a_state_dict():
    model, other = dense(), dense(seed=1)
    call = torch.compile(lambda tensors, x: torch.func.functional_call(model, tensors, x), backend="aot_eager")
    for source in (other, dense(seed=2), other):
        assert_identical(call(dict(source.state_dict()), batch()), source(batch()))
        assert_identical(model(batch()), dense()(batch()))


def test_the_saved_names_are_attributes_of_each_copy_and_keep_nothing_alive():
    model, other = dense(), dense(seed=1)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        each.conv.fp8_weight_data = other.conv.fp8_weight_data
        each.conv.fp8_weight_scales = other.state_dict()["conv.fp8_weight_scales"]
        assert_identical(each.conv.weight.clone(), other.conv.weight.clone())
    assert_identical(snapshot(model), snapshot(dense()))
    assert not pickle.loads(pickle.dumps(dict(model.named_buffers())))["conv.fp8_weight_data"].detach().numel()
    memory = weakref.ref(model.conv.weight.fp8_rows)
    gc.disable()
    try:
        del model
        assert memory() is None
    finally:
        gc.enable()


def frozen_mixture():
    model = build("qwen3_moe", num_hidden_layers=1).eval()
    return fp8func.to_inference(fp8func.convert(model, experts=True, filter_fn=lambda _, name: name != "lm_head"))


def test_all_linear_passes_over_frozen_experts(tmp_path):
    """The adapter has the keys that the releases saved, and its configuration names the experts as theirs did."""
    base = frozen_mixture()
    tuned = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules="all-linear"))
    for parameter in (p for p in tuned.parameters() if p.requires_grad):
        nn.init.normal_(parameter, std=0.1)
    tuned.save_pretrained(tmp_path)
    adapted = ["mlp.gate", *(f"self_attn.{name}_proj" for name in "qkvo")]
    keys = {f"base_model.model.model.layers.0.{name}.lora_{side}.weight" for name in adapted for side in "AB"}
    assert safetensors.torch.load_file(tmp_path / "adapter_model.safetensors").keys() == keys
    assert {"gate_up_proj", "down_proj"} <= set(peft.PeftConfig.from_pretrained(tmp_path).target_parameters)
    config = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], target_parameters=["gate.weight"])
    by_name = peft.get_peft_model(copy.deepcopy(base), config)
    by_name.load_state_dict(tuned.state_dict())
    for each in (tuned, peft.PeftModel.from_pretrained(base, tmp_path)):
        assert_identical(each(IDS).logits, by_name(IDS).logits)


def test_an_earlier_releases_optimizer_state_loads_as_the_manual_says():
    def step(model, optimizer):
        optimizer.zero_grad()
        loss_of(model(batch())).backward()
        optimizer.step()

    reference = frozen()
    earlier = torch.optim.AdamW([reference.linear.bias, reference.conv.bias], 0.1)  # all that `parameters()` gave
    step(reference, earlier)
    model, state = copy.deepcopy(reference), copy.deepcopy(earlier.state_dict())
    with pytest.raises(ValueError, match="doesn't match the size"):
        torch.optim.AdamW(model.parameters()).load_state_dict(state)
    keys = model.state_dict().keys()
    optimizer = torch.optim.AdamW([p for name, p in model.named_parameters() if name in keys])
    optimizer.load_state_dict(state)
    step(model, optimizer)
    step(reference, earlier)
    assert_identical(snapshot(model), snapshot(reference))
