"""Float8 experts, which a checkpoint stores one by one."""

import copy
import warnings

import pytest
import safetensors.torch
import torch

import fp8func
from fp8func import hf
from tests.fusion.models import batch
from tests.helpers import assert_identical, error
from tests.hf.models import SCALE, by_transformers, logits, publish, read, trained, values
from tests.hf.test_load import rewrite
from tests.hf.test_save import as_on_a_gpu
from tests.nn.test_experts import experts_of, moe, routed

E = "model.layers.0.mlp.experts"


def small(kind="qwen3_moe", hidden=128, **options):
    size = "intermediate_size" if kind == "mixtral" else "moe_intermediate_size"
    options = options if kind == "deepseek_v3" else {"head_dim": 64} | options
    return moe(kind, **{size: hidden, "num_hidden_layers": 1 + (kind == "deepseek_v3")} | options).eval()


def stacks(model):
    return [weight.clone().cpu() for weight in (experts_of(model).gate_up_proj, experts_of(model).down_proj)]


@pytest.mark.parametrize(("kind", "hidden"), [("qwen3_moe", 256), ("mixtral", 16)])
@pytest.mark.parametrize(("recipe", "scheme"), [("blockwise", "block"), ("rowwise", "channel")])
def test_the_bytes_of_training_go_out_and_come_back(device, recipe, scheme, kind, hidden, tmp_path):
    original = small(kind, hidden)
    original.save_pretrained(tmp_path / "plain")
    model = trained(copy.deepcopy(original).to(device), recipe, experts=True)
    hf.save_quantized(model, tmp_path, scheme=scheme)
    tensors = read(tmp_path)
    for key, weight in read(tmp_path / "plain").items():
        if "experts" in key:
            assert (
                0.01 < error(values(tensors[key], tensors[key.removesuffix("weight") + SCALE[scheme]]), weight) < 0.04
            )

    loaded, inputs = hf.load_quantized(tmp_path, device_map=device), routed(device)
    assert error(experts_of(loaded)(*inputs), experts_of(model)(*inputs)) < 5e-3
    for each in (loaded, fp8func.to_inference(model)):
        assert_identical({key: tensor.cpu() for key, tensor in hf.quantized_weights(each, scheme=scheme)}, tensors)
    assert_identical(stacks(loaded), stacks(model))
    assert max(map(error, stacks(by_transformers(tmp_path)), stacks(model))) == 0


def test_any_recipe_is_saved_and_transformers_own_float8_experts_get_the_bytes(tmp_path):
    original = small()
    hf.save_quantized(fp8func.fuse(trained(copy.deepcopy(original), experts=True)), tmp_path)
    theirs, tensors = experts_of(as_on_a_gpu(tmp_path)), read(tmp_path)
    assert_identical(theirs.gate_up_proj[2, 128:], tensors[f"{E}.2.up_proj.weight"])
    assert_identical(theirs.gate_up_proj_scale_inv[2, 1:], tensors[f"{E}.2.up_proj.weight_scale_inv"])
    assert max(map(error, stacks(by_transformers(tmp_path)), stacks(original))) < 0.03


@pytest.mark.parametrize(("kind", "hidden"), [("qwen3_moe", 128), ("qwen3_moe", 200), ("deepseek_v3", 24)])
def test_published_experts(device, kind, hidden, tmp_path):
    """More than ten experts, since their names do not sort as their numbers do."""
    count = {"num_experts": 12, "num_local_experts": 12} if kind == "qwen3_moe" else {"n_routed_experts": 12}
    tensors, meant = publish(small(kind, hidden, hidden_size=32, **count), tmp_path, shard="100KB")
    loaded = hf.load_quantized(tmp_path, device_map=device)
    assert_identical(stacks(loaded), stacks(meant))

    def passes(model, device):
        x, index, weights = routed()
        y = experts_of(model)(x := x.to(device).requires_grad_(), index.to(device), weights.to(device))
        return y.cpu(), torch.autograd.grad(y, x, x.detach())[0].cpu()

    torch.manual_seed(0)
    ours = passes(loaded, device)
    torch.manual_seed(0)
    assert max(map(error, ours, passes(meant, "cpu"))) < 0.1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*saved as it was loaded")
        hf.save_quantized(loaded, tmp_path / "again")
    assert_identical(read(tmp_path / "again"), tensors)


def test_one_scale_for_each_expert_is_streamed_and_read_but_not_saved(tmp_path):
    model = trained(small(), experts=True)
    with pytest.raises(ValueError, match=f"no place for the input scales of {E}"):
        hf.save_quantized(model, tmp_path, scheme="tensor")
    tensors = {key: tensor.clone() for key, tensor in hf.quantized_weights(model, scheme="tensor")}
    state = fp8func.get_state(model)[f"{E}.fp8_out"]
    assert_identical(tensors[f"{E}.3.down_proj.input_scale"], state.input.scale[None])

    hf.save_quantized(model, tmp_path, scheme="channel")
    tensors[f"{E}.1.up_proj.weight_scale"] *= 3
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")

    def per_tensor(config):
        for part in ("weights", "input_activations"):
            config["config_groups"]["group_0"][part].update(strategy="tensor", dynamic=False)

    wanted = stacks(fp8func.to_inference(model))
    wanted[0][1, 128:] *= 3
    assert_identical(stacks(hf.load_quantized(rewrite(tmp_path, tmp_path, edit_config=per_tensor))), wanted)
    with pytest.raises(AssertionError, match="input_scale"):  # once this passes, saving need not be refused
        by_transformers(tmp_path)


def test_blocks_that_reach_from_gate_into_up(tmp_path):
    model = trained(small(hidden=96), "blockwise", experts=True)
    with pytest.raises(ValueError, match=f"{E} is 96 x 32"):
        hf.save_quantized(model, tmp_path)
    with pytest.warns(UserWarning, match="cast anew"):
        tensors = dict(hf.quantized_weights(model))
    up = values(tensors[f"{E}.1.up_proj.weight"], tensors[f"{E}.1.up_proj.weight_scale_inv"])
    assert error(up, experts_of(model).gate_up_proj[1, 96:]) < 0.03


@pytest.mark.parametrize("frozen", [False, True])
def test_experts_that_no_server_reads_in_float8_are_saved_in_high_precision(frozen, tmp_path):
    model = trained(moe("gpt_oss", num_hidden_layers=1), experts=True)
    model = fp8func.to_inference(model) if frozen else model
    with pytest.warns(UserWarning, match=r"layers\.\*\.mlp\.experts: servers have no float8 layout"):
        hf.save_quantized(model, tmp_path, scheme="channel")
    assert read(tmp_path)["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    for loader in (hf.load_quantized, by_transformers):
        assert_identical(stacks(loader(tmp_path)), stacks(model))


@pytest.mark.parametrize("frozen", [False, True])
def test_llama_4_s_experts_are_saved_in_high_precision(frozen, tmp_path):
    model = trained(moe("llama4_text", num_hidden_layers=1), experts=True)
    model = fp8func.to_inference(model) if frozen else model
    with pytest.warns(UserWarning, match=r"feed_forward\.experts: servers have no float8 layout"):
        hf.save_quantized(model, tmp_path)
    assert_identical(stacks(hf.load_quantized(tmp_path)), stacks(model))


def without(text):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if text in key]


def in_high_precision(tensors):
    without("down_proj.weight_scale")(tensors)
    tensors.update({key: tensor.float() for key, tensor in tensors.items() if "down_proj" in key})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("2.up_proj.weight_scale"), f"has no {E}.2.up_proj.weight_scale_inv"),
        (without("experts.2.up_proj"), "lacks some weights of the experts"),
        (without("experts.2."), "does not have 4 experts"),
        (in_high_precision, f"no float8 weights for {E}.down_proj"),
    ],
)
def test_damage_is_named(edit, message, tmp_path):
    hf.save_quantized(trained(small(hidden=16), experts=True), tmp_path)
    with pytest.raises(ValueError, match=message):
        hf.load_quantized(rewrite(tmp_path, tmp_path, edit))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"])
def test_lora_trains_around_frozen_experts(targets, tmp_path):
    import peft

    hf.save_quantized(trained(small(), experts=True), tmp_path)
    model = peft.get_peft_model(hf.load_quantized(tmp_path), peft.LoraConfig(target_modules=targets))
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01), []
    for _ in range(3):
        losses.append(model(**batch()).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.05
    wanted = logits(model)
    hf.save_quantized(model.merge_and_unload(), tmp_path)
    assert error(logits(hf.load_quantized(tmp_path)), wanted) < 0.15
