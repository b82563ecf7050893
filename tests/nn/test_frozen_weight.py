"""A frozen layer's weight as a parameter: how libraries find it, write to it, move it and copy it."""

import copy
import ctypes
import pickle
import warnings
import weakref

import peft
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fp8func
from fp8func import compat
from tests.helpers import assert_identical, error
from tests.hf.models import llama
from tests.nn import frozen_files
from tests.nn.models import batch, converted, loss_of, snapshot
from tests.nn.test_checkpoints import RELEASES
from tests.nn.test_inference import RECIPES, with_adapter

IDS = torch.arange(24).view(2, 12)
STACKS = [f"experts.{i}.{name}" for i in range(2) for name in ("gate_up_proj", "down_proj")]
WEIGHTS = ["linear.weight", "conv.weight", *STACKS]


def frozen(recipe=None, device="cpu", dtype=torch.float32, seed=0):
    """A linear layer, a Conv1D and experts in both layouts."""
    torch.manual_seed(seed)
    return fp8func.to_inference(frozen_files.converted(recipe).to(device, dtype))


def frozen_llama(dtype=torch.float32):
    model = llama().to(dtype)
    return fp8func.to_inference(fp8func.convert(model, "rowwise", filter_fn=lambda _, name: name != "lm_head"))


def values(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_parameters_keep_their_names_order_shapes_and_dtype(device, recipe):
    model = frozen_files.converted(recipe).to(device, torch.bfloat16)
    before = values(model)
    after = dict(fp8func.to_inference(model).named_parameters())
    assert list(after) == list(before)
    for name in WEIGHTS:
        weight = after[name]
        assert isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.grad is None
        assert (weight.dtype, weight.shape) == (torch.bfloat16, before[name].shape)
        assert 0 < error(weight, before[name]) < 0.04
    assert max(buffer.numel() for buffer in model.buffers()) <= 16
    assert not set(WEIGHTS) & model.state_dict().keys()


def test_the_values_are_the_saved_bytes_times_the_saved_scales():
    model = frozen("rowwise")
    saved = model.state_dict()
    wanted = saved["conv.fp8_weight_data"].view(torch.float8_e4m3fn).float() * saved["conv.fp8_weight_scales"]
    assert_identical(model.conv.weight.clone(), wanted[:16, :21].T)


@pytest.mark.parametrize("release", RELEASES)
def test_what_an_earlier_release_pickled_and_saved_opens_whole(release):
    for recipe, (model, saved, x, wanted) in frozen_files.load(release).items():
        loaded = fp8func.to_inference(frozen_files.converted(recipe, experts=bool(model.experts)))
        loaded.load_state_dict(saved)
        for each in (model, loaded, pickle.loads(pickle.dumps(model))):
            assert_identical(snapshot(each), saved)
            torch.testing.assert_close(each(x), wanted)
            assert_identical(values(each), values(loaded))
        loss_of(model(x)).backward()
        fp8func.update_model(model)
        assert recipe != "delayed" or model.conv.fp8_grad_output_initialized
        assert error(fp8func.revert(model)(x), wanted) < 0.1


def tuned_llama():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(frozen_llama(), config)
    layers = {name: module for name, module in model.base_model.model.named_modules() if hasattr(module, "lora_A")}
    wanted = values(frozen_llama())
    for name, layer in layers.items():
        wanted[f"{name}.weight"] += (layer.lora_B.default.weight @ layer.lora_A.default.weight).detach()
    return model, wanted


def test_a_weight_sync_that_merges_sends_the_tuned_layers():
    (model, wanted), sent = tuned_llama(), {}
    before = snapshot(model)
    model.merge_adapter()
    for name, parameter in model.base_model.model.named_parameters():
        if "lora_" not in name:
            sent[name.replace(".base_layer", "")] = torch.empty(parameter.shape).copy_(parameter.data)
    model.unmerge_adapter()
    assert sent.keys() == wanted.keys() and max(error(sent[name], wanted[name]) for name in wanted) < 0.05
    name = "model.layers.0.self_attn.q_proj.weight"
    assert error(values(frozen_llama())[name], wanted[name]) > 0.3
    assert_identical(snapshot(model), before)


def test_data_can_be_sent_as_bytes_or_by_address():
    weight = frozen("blockwise").conv.weight
    data, wanted = weight.data, weight.clone().numpy().tobytes()
    assert ctypes.string_at(data.data_ptr(), data.numel() * data.element_size()) == wanted
    assert torch.cat([data.contiguous().view(torch.uint8).view(-1)]).numpy().tobytes() == wanted


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_data_that_was_kept_can_be_put_back(device, recipe, dtype):
    model = frozen(recipe, device, dtype)
    before = snapshot(model)
    for weight in map(model.get_parameter, WEIGHTS):
        kept, copied = weight.data, weight.data.clone()
        weight.data = kept + 0.3 * torch.randn_like(kept)
        assert error(weight, copied) > 0.5 and torch.equal(kept, copied)
        weight.data = kept
        weight.data += torch.randn_like(kept)
        assert torch.equal(kept, weight)  # as in torch, a write in place reaches the aliases
        weight.data.copy_(copied)
    assert_identical(snapshot(model), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_another_frozen_weights_values_are_taken_exactly(device, recipe, dtype):
    model, other = frozen(recipe, device, dtype), frozen(recipe, device, dtype, seed=1)
    for name in WEIGHTS:
        weight, wanted = model.get_parameter(name), other.get_parameter(name)
        for source in (wanted, 64 * wanted.clone(), wanted.clone()):
            weight.copy_(source)
            assert_identical(weight.clone(), source.clone())
        with pytest.raises(RuntimeError, match="to_inference"):
            weight.copy_(torch.randn_like(weight))
        assert_identical(weight.clone(), wanted.clone())


def test_a_change_that_only_resembles_an_unmerge_is_kept():
    weight = fp8func.to_inference(fp8func.Linear(512, 512, recipe="rowwise")).weight
    before = weight.clone()
    change = 0.03 * before.std() * torch.randn(512, 512)
    weight.data += change
    weight.data.add_(change, alpha=-0.8)
    assert 0.15 < ((weight - before) * change).sum() / change.square().sum() < 0.25


ADAPTERS = {
    "ia3": lambda **common: peft.IA3Config(feedforward_modules=[], **common),
    "oft": lambda **common: peft.OFTConfig(oft_block_size=8, use_cayley_neumann=False, **common),
    "hra": peft.HRAConfig,
    "loha": peft.LoHaConfig,
    "lokr": peft.LoKrConfig,
    "vera": peft.VeraConfig,
    "dora": lambda **common: peft.LoraConfig(use_dora=True, **common),
}


@pytest.mark.parametrize("size", [0.01, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ADAPTERS)
def test_other_adapters_merge_and_unmerge_exactly(kind, dtype, size):
    layer = fp8func.to_inference(fp8func.Linear(64, 48, bias=False, dtype=dtype, recipe="rowwise"))
    model = peft.get_peft_model(nn.Sequential(layer), ADAPTERS[kind](target_modules=["0"]))
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += size * torch.randn_like(parameter)
    plain, before = fp8func.revert(copy.deepcopy(model)), snapshot(layer)
    wanted = plain.merge_and_unload()[0].weight
    for safe in (False, True):
        model.merge_adapter(safe_merge=safe)
        assert error(layer.weight, wanted) < 0.05
        model.unmerge_adapter()
        assert_identical(snapshot(layer), before)


def test_several_adapters_unmerge_exactly_and_after_a_copy():
    layer = fp8func.Linear(64, 48, dtype=torch.bfloat16, recipe="blockwise")
    model, _ = with_adapter(layer, 0.1)
    model.add_adapter("second", peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    before = snapshot(model)
    model.merge_adapter(["default", "second"])
    for each in (copy.deepcopy(model), model.float().bfloat16().float()):
        each.unmerge_adapter()
        key = "base_model.model.0.base_layer.fp8_weight_data"
        assert_identical(snapshot(each)[key], before[key])


@pytest.mark.parametrize("safe", [False, True])
def test_unloading_frees_the_copy_for_unmerging_without_a_global_hook(safe):
    model = peft.get_peft_model(frozen(), peft.LoraConfig(target_modules=["linear"], init_lora_weights=False))
    model.merge_adapter(safe_merge=safe)
    layer = model.base_model.model.linear.base_layer
    kept, merged = weakref.ref(layer.weight.fp8_merges[0].before.data), snapshot(layer)
    assert_identical(snapshot(model.double().float().unload().linear), merged)
    assert kept() is None and not nn.modules.module._global_module_registration_hooks


def test_an_adapter_on_frozen_experts_computes_what_it_does_on_their_values(device):
    model, x = frozen("rowwise", device), batch(0, device)
    config = peft.LoraConfig(target_modules=[], target_parameters=STACKS[:2], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    plain, before = copy.deepcopy(tuned), snapshot(tuned)
    fp8func.revert(plain.base_model.model.experts[0])
    with pytest.warns(UserWarning, match="experts with an adapter compute in high precision"):
        outputs = [each(x) for each in (tuned, plain)]
    assert_identical(*outputs)
    adapters = [[p for name, p in each.named_parameters() if "lora_" in name] for each in (tuned, plain)]
    assert_identical(*(torch.autograd.grad(loss_of(y), own) for y, own in zip(outputs, adapters, strict=True)))
    tuned.merge_adapter()
    assert error(tuned(x), outputs[1]) < 0.15
    tuned.unmerge_adapter()
    assert_identical(snapshot(tuned), before)


def test_pefts_usual_preparation_changes_only_the_dtype():
    model = frozen_llama(torch.bfloat16)
    wanted, weight = copy.deepcopy(model).float(), model.model.layers[0].mlp.up_proj.weight
    model = peft.prepare_model_for_kbit_training(model)
    assert model.model.layers[0].mlp.up_proj.weight is weight and weight.dtype == torch.float32
    assert_identical((snapshot(model), model(IDS).logits), (snapshot(wanted), wanted(IDS).logits))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model(IDS, labels=IDS).loss.backward()
    assert all(p.grad.norm() > 0 for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_copies_moves_and_loads(device, recipe):
    model, x = frozen(recipe), batch(0, device)
    weights, saved = list(model.parameters()), snapshot(model)
    wanted = frozen(recipe).to(device)(x)
    with torch.device("meta"):
        empty = [fp8func.to_inference(frozen_files.converted(recipe)) for _ in range(2)]
    empty += [frozen(recipe, seed=1).to("meta")]
    empty[0].load_state_dict(saved, assign=True)
    for each in empty[1:]:
        each.to_empty(device=device).load_state_dict(saved)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), *empty, model.half().float()):
        each.load_state_dict({key: saved[key] for key in saved if key.endswith("bias")}, strict=False)
        assert_identical(each.to(device)(x), wanted)
        assert_identical(snapshot(each.cpu()), saved)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    copy.deepcopy(model).linear.weight.data += torch.ones(21, 16)
    assert_identical(snapshot(model), saved)


def test_inference_mode_changes_nothing_about_the_weight():
    model, x = frozen(), batch().requires_grad_()
    weight, wanted = model.linear.weight, frozen().linear.weight.clone()
    with torch.inference_mode():
        assert_identical([weight.to(torch.float64).mul_(2), weight.T.clone()], [2 * wanted.double(), wanted.T])
        weight.data = 2 * weight.data
        y = model(x)
    assert_identical(model(x), y)
    assert torch.autograd.grad(loss_of(model(x)), x)[0].any() and torch.equal(weight, 2 * wanted)


def test_libraries_that_move_a_parameter_themselves_leave_it_frozen(device):
    target, model = "meta" if device == "cpu" else device, frozen()
    moved = model.linear.weight.to(device)
    model.linear.weight = type(moved)(moved, requires_grad=False)  # as accelerate does
    torch.utils.swap_tensors(model.conv.weight, nn.Parameter(model.conv.weight.to(target), False))  # as FSDP2 does
    for layer, wanted in ((model.linear, device), (model.conv, target)):
        assert layer.fp8_cast().data.device.type == layer.weight.device.type == wanted


def test_a_checkpoint_that_lacks_a_frozen_layer_or_is_cut_short_is_named():
    model, saved = frozen(), snapshot(frozen())
    missing = model.load_state_dict({k: v for k, v in saved.items() if "conv" not in k}, strict=False).missing_keys
    assert set(missing) == {key for key in saved if "conv" in key}
    with pytest.raises(RuntimeError, match=r"conv.fp8_weight_data has shape"):
        model.load_state_dict(saved | {"conv.fp8_weight_data": saved["conv.fp8_weight_data"][:1]})
    with pytest.raises(RuntimeError, match=r"gate_up_proj is a trainable model's"):
        model.load_state_dict(frozen_files.Model().state_dict())


def test_an_average_of_the_model_keeps_its_frozen_weights():
    model = frozen()
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for _ in range(2):
        averaged.update_parameters(model)
    assert_identical(snapshot(averaged.module), snapshot(model))


def test_a_replica_for_data_parallel_computes_with_the_values_that_it_is_given():
    layer = fp8func.to_inference(converted())[2]
    replica, x = getattr(layer, compat.REPLICATE)(), torch.randn(8, 32)
    replica.weight, replica.bias = layer.weight.clone(), None
    assert_identical(replica(x), layer(x))


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_revert_gives_trainable_layers_with_the_dequantized_values(device, recipe):
    model, plain, x = frozen(recipe, device), frozen_files.Model().to(device), batch(0, device)
    plain.load_state_dict(values(model))
    fp8func.revert(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in plain.modules()]
    assert not any(name.startswith("fp8_") for module in model.modules() for name in vars(module))
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    assert_identical((model.state_dict(), model(x)), (plain.state_dict(), plain(x)))
    loss_of(fp8func.convert(model, experts=True)(x)).backward()
    assert all(p.grad.norm() > 0 for p in model.parameters())


def test_only_a_save_that_transformers_cannot_read_warns(tmp_path):
    model = frozen_llama()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.warns(UserWarning, match="random weights"):
            each.save_pretrained(tmp_path)
    wanted = values(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*random weights")
        peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
        fp8func.revert(model).save_pretrained(tmp_path / "plain")
    assert "save_pretrained" not in vars(model)
    assert_identical(values(type(model).from_pretrained(tmp_path / "plain")), wanted)


def test_a_loaded_model_is_placed_by_its_bytes_and_has_the_warnings(tmp_path):
    model = frozen_llama()
    fp8func.hf.save_quantized(model, tmp_path, scheme="channel")
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    room = sum(4 * parameter.numel() for parameter in model.parameters()) - 1  # too little for float32
    assert size < room / 2
    loaded = fp8func.hf.load_quantized(tmp_path, device_map="sequential", max_memory={"cpu": room})
    with pytest.warns(UserWarning, match="random weights"):
        loaded.save_pretrained(tmp_path / "unreadable")
    with pytest.warns(UserWarning, match="no adapter"):
        loaded(IDS, labels=IDS).loss.backward()
