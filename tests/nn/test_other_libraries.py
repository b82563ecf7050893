"""Converted models in the hands of libraries that fill, move, copy and average buffers."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fp8func
from tests.helpers import assert_identical, error
from tests.nn.models import batch, converted, loss_of, mlp, snapshot, train

accelerate, peft, transformers = map(pytest.importorskip, ("accelerate", "peft", "transformers"))
SMALL = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
IDS = torch.arange(24).view(2, 12)


def llama(cls=transformers.LlamaForCausalLM):
    torch.manual_seed(0)
    return cls(transformers.LlamaConfig(**SMALL))


def assert_learns(model, loss=lambda model: model(IDS, labels=IDS).loss):
    for _ in range(2):
        loss(model).backward()
        fp8func.update_model(model)
    states = fp8func.get_state(model).values()
    assert states and all(0 < s.input.scale < 1 and s.input.initialized and s.grad_output.initialized for s in states)


def in_inference_mode(buffer):
    with torch.inference_mode():
        return buffer.clone()


DAMAGE = {
    "detached": lambda buffer: buffer.detach().clone(),
    "cloned": lambda buffer: buffer.clone(),
    "meta": lambda buffer: buffer.to("meta"),
    "bfloat16": lambda buffer: buffer.bfloat16() if buffer.is_floating_point() else buffer,
    "all float32": lambda buffer: buffer.float(),
    "nan": lambda buffer: torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 77),
    "inference mode": in_inference_mode,
}


def damaged(model, damage):
    for layer in model:
        layer._buffers.update({name: DAMAGE[damage](buffer) for name, buffer in layer.named_buffers()})
    return model


# Compiled code cannot tell an inference tensor, and autograd then names it.
@pytest.mark.parametrize(("damage", "compiled"), [*((d, False) for d in DAMAGE), *((d, True) for d in [*DAMAGE][:-1])])
def test_replaced_buffers(device, damage, compiled):
    model, x = damaged(converted(device), damage), batch(0, device)
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    assert error(call(x), mlp(device)(x)) < 0.08
    assert_learns(model, lambda _: loss_of(call(x)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_replaced_buffers_save_and_load(damage):
    model = converted()
    model.load_state_dict(damaged(train(converted()), damage).state_dict())
    assert_learns(model, lambda model: loss_of(model(batch())))
    trained = train(converted())
    model.zero_grad()
    damaged(model, damage).load_state_dict(trained.state_dict())
    assert_identical(snapshot(train(model)), snapshot(train(trained)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_frozen_layers_replaced_input_state(damage):
    model = fp8func.to_inference(train(converted()))
    wanted = model(batch())
    model[0]._buffers.update({n: DAMAGE[damage](b) for n, b in model[0].named_buffers() if "input" in n})
    assert error(model(batch()), wanted) < 0.01


@pytest.mark.parametrize("average", [None, get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"])
def test_an_average_over_buffers_runs_and_loads(average):
    model = converted()
    # torch's own SWA cannot average a bool.
    options = {"multi_avg_fn": average} if average else {"avg_fn": lambda a, b, n: (a * n + b) / (n + 1)}
    averaged = AveragedModel(model, use_buffers=True, **options)
    for step in range(6):
        averaged.update_parameters(train(copy.deepcopy(model), [step]))
    assert error(averaged(batch()), fp8func.revert(copy.deepcopy(averaged.module))(batch())) < 0.08
    model.load_state_dict(averaged.module.state_dict())
    assert_learns(model, lambda model: loss_of(model(batch())))


class Float8Llama(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        fp8func.convert(self)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_from_pretrained_of_a_model_that_converts_itself(tmp_path, dtype):
    llama().save_pretrained(tmp_path / "plain")
    torch.use_deterministic_algorithms(True)  # so that uninitialised memory is NaN every time
    try:
        model = Float8Llama.from_pretrained(tmp_path / "plain", dtype=dtype)
    finally:
        torch.use_deterministic_algorithms(False)
    assert error(model(IDS).logits, llama()(IDS).logits) < 0.1
    assert_learns(model)
    model.save_pretrained(tmp_path / "trained")
    again = Float8Llama.from_pretrained(tmp_path / "trained", dtype=dtype)
    assert_identical(fp8func.get_state(again), fp8func.get_state(model))
    assert_learns(again)


def test_accelerates_loader(tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "plain.bin")
    with accelerate.init_empty_weights():
        model = fp8func.convert(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16, bias=False)))
    accelerate.load_checkpoint_and_dispatch(model, str(tmp_path / "plain.bin"), {"": "cpu"}, force_hooks=True)
    assert_identical(snapshot(train(model)), snapshot(train(converted())))


@pytest.mark.parametrize("order", ["hook convert", "convert hook", "hook unhook convert", "convert hook unhook"])
def test_device_map_hooks(order):
    model = llama()
    steps = {
        "convert": fp8func.convert,
        "hook": lambda m: accelerate.dispatch_model(m, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True),
        "unhook": lambda m: accelerate.hooks.remove_hook_from_module(m, recurse=True),
    }
    for step in order.split():
        steps[step](model)
    assert hasattr(model.lm_head, "_hf_hook") == ("unhook" not in order)
    assert_identical(model(IDS).logits, fp8func.convert(llama())(IDS).logits)
    assert_learns(model)
    assert_identical(fp8func.revert(model)(IDS).logits, llama()(IDS).logits)
    wanted = fp8func.convert(model)(IDS).logits
    assert_identical(fp8func.to_inference(model)(IDS).logits, wanted)


def test_offloading_works_after_converting_and_is_refused_before():
    with pytest.raises(ValueError, match="convert before dispatching"):
        fp8func.convert(accelerate.cpu_offload(mlp(), "cpu"))
    assert_identical(accelerate.cpu_offload(converted(), "cpu")(batch()), converted()(batch()))


def test_without_persistent_state_checkpoints_are_the_plain_models(tmp_path):
    plain, model = mlp(seed=1), train(fp8func.convert(mlp(), persistent=False)).to(torch.float32)
    dcp.save(plain.state_dict(), checkpoint_id=tmp_path)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_identical(model.state_dict(), plain.state_dict())
    model.load_state_dict(plain.state_dict())
    assert_identical(fp8func.get_state(model), fp8func.get_state(converted()))
    trained = train(converted())
    model.load_state_dict(trained.state_dict())
    assert_identical(fp8func.get_state(model), fp8func.get_state(trained))
    assert_identical(snapshot(fp8func.convert(model)), snapshot(trained))
    served = fp8func.to_inference(fp8func.convert(model, persistent=False))
    assert_identical(snapshot(served), snapshot(fp8func.to_inference(trained)))


def test_without_persistent_state_peft_saves_whole_modules(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(fp8func.convert(llama(), persistent=False), config)
    with torch.no_grad():
        model.lm_head.modules_to_save.default.weight.mul_(2)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(fp8func.convert(llama(), persistent=False), tmp_path)
    assert_identical(loaded(IDS).logits, model(IDS).logits)


def test_without_persistent_state_renamed_keys_save(tmp_path):
    config = transformers.ViTConfig(**SMALL, image_size=16, patch_size=8)
    model = transformers.ViTModel(config)
    fp8func.convert(model, persistent=False).save_pretrained(tmp_path)
    loaded, report = transformers.ViTModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_identical(loaded.state_dict(), model.state_dict())


def test_experts_that_stay_out_are_named_with_their_share():
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, num_key_value_heads=2))
    share = 2 * 8 * 3 * 32 * 64 / model.num_parameters()
    with pytest.warns(UserWarning, match=f"experts.* {share:.0%} "):
        fp8func.convert(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fp8func.convert(nn.ModuleDict({"expert": nn.Conv1d(2, 2, 3), "rest": llama()}))


def test_junk_in_the_probes_themselves_is_never_read():
    model = converted()
    model[0].fp8_probes.data.normal_(std=1e30)
    fp8func.update_model(model)
    assert not any(leaf.any() for leaf in fp8func.tree.leaves(fp8func.get_state(model)))


def test_experts_stacked_along_one_axis_are_named_too():
    model = nn.ModuleDict({"experts": nn.ParameterList([torch.ones(12, 4)]), "other": nn.Linear(4, 4, bias=False)})
    with pytest.warns(UserWarning, match="experts.* 75% "):
        fp8func.convert(model)
