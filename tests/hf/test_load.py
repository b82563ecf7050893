import json
import subprocess
import sys
import warnings

import pytest
import safetensors.torch
import torch

import fp8func
from fp8func import hf
from tests.fusion.models import batch, body, build
from tests.helpers import assert_identical, error
from tests.hf.models import SCHEMES, Q, llama, logits, publish, quantization_config, read, trained


@pytest.mark.parametrize(("recipe", "scheme"), [("blockwise", "block"), ("rowwise", "channel"), ("delayed", "tensor")])
def test_it_computes_what_the_trained_model_did_and_saves_the_same_again(device, recipe, scheme, tmp_path):
    model = trained(llama(tie_word_embeddings=True, mlp_bias=True).to(device), recipe)
    hf.save_quantized(model, tmp_path / "first", scheme=scheme)
    loaded = hf.load_quantized(tmp_path / "first", device_map=device)
    assert_identical(logits(loaded), logits(model))
    assert_identical(loaded.state_dict(), fp8func.to_inference(model).state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and not loaded.training
    hf.save_quantized(loaded, tmp_path / "second", scheme=scheme)
    assert_identical(read(tmp_path / "second"), read(tmp_path / "first"))


PUBLISHED = {
    "qwen3": {"scale_dtype": torch.bfloat16},
    "deepseek_v3": {"shard": "40KB"},
}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_the_published_layout_with_ragged_sizes(device, kind, tmp_path):
    model = build(kind, hidden_size=144, intermediate_size=300, num_hidden_layers=1, head_dim=64).eval()
    tensors, meant = publish(model, tmp_path, **PUBLISHED[kind])
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard" in PUBLISHED[kind])
    loaded = hf.load_quantized(tmp_path, device_map=device)
    for name, weight in meant.named_parameters():
        path, _, entry = name.rpartition(".")
        assert_identical(getattr(loaded.get_submodule(path), entry).clone().cpu(), weight)
    assert error(logits(loaded).cpu(), logits(meant)) < 0.12
    with pytest.warns(UserWarning, match="saved as it was loaded"):
        hf.save_quantized(loaded, tmp_path / "again")
    assert_identical(read(tmp_path / "again"), {k: t.float() if "scale" in k else t for k, t in tensors.items()})


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8_DYNAMIC", "FP8"])
def test_a_checkpoint_that_compressed_tensors_wrote(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    model, config = (
        llama(hidden_size=128 if preset == "FP8_BLOCK" else 32).bfloat16(),
        library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]),
    )
    wanted = logits(model)
    library.quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        amax = layer.weight.abs().amax(1, keepdim=True)
        if preset == "FP8_BLOCK":
            amax = layer.weight.abs().unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).amax((1, 3))
        layer.weight_scale.data.copy_((amax.max() if preset == "FP8" else amax) / 448)
        if preset == "FP8":
            layer.input_scale.data.fill_(0.05)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    loaded = hf.load_quantized(tmp_path)
    assert loaded.dtype == torch.bfloat16 and error(logits(loaded), wanted) < 0.12
    scheme = {"FP8_BLOCK": "block", "FP8_DYNAMIC": "channel", "FP8": "tensor"}[preset]
    again = {key.removesuffix("_inv"): tensor for key, tensor in hf.quantized_weights(loaded, scheme=scheme)}
    assert_identical(again, {k: t.float() if "scale" in k else t for k, t in read(tmp_path).items()})


def test_it_takes_from_pretraineds_keywords(tmp_path):
    model = trained(llama())
    model.generation_config.max_new_tokens = 2
    hf.save_quantized(model, tmp_path / "inner")
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "use_cache": False, "device_map": "auto"}
    loaded = hf.load_quantized(str(tmp_path), subfolder="inner", **options)
    assert {p.dtype for p in loaded.parameters()} == {loaded.get_submodule(Q).weight.dtype} == {torch.bfloat16}
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert loaded.generate(batch(device=loaded.device)["input_ids"][:1], min_new_tokens=2).shape == (1, 14)
    assert hf.load_quantized(tmp_path / "inner").config._attn_implementation == "sdpa"
    for wrong, message in [
        ({"quantization_config": {}}, "does not take quantization_config"),
        ({"dtype": torch.float8_e4m3fn}, "such as bfloat16"),
        ({"device_map": {"": "disk"}}, "cannot be offloaded"),
        ({"dytpe": torch.float16}, "dytpe"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hf.load_quantized(tmp_path / "inner", **wrong)


W, S = f"{Q}.weight", f"{Q}.weight_scale"
DAMAGE = {
    "no scale": ("channel", lambda t: t.pop(S), f"has no {S}"),
    "no block scale": ("block", lambda t: t.pop(S + "_inv"), f"has no {S}_inv"),
    "no input scale": ("tensor", lambda t: t.pop(f"{Q}.input_scale"), f"has no {Q}.input_scale"),
    "misshapen scale": ("channel", lambda t: t.update({S: t[S][:1].clone()}), rf"{S} is F32 \(1, 1\).*\(128, 1\)"),
    "integer scale": ("channel", lambda t: t.update({S: t[S].byte()}), f"{S} is U8"),
    "NaN scale": ("channel", lambda t: t[S][3].fill_(torch.nan), f"{S} has values"),
    "stray scale": ("channel", lambda t: t.update({f"{Q}.input_scale": torch.ones(1)}), "input_scale, which"),
    "zero point": ("channel", lambda t: t.update({f"{W}_zero_point": torch.ones(1)}), "zero_point, which"),
    "scaled float weight": ("channel", lambda t: t.update({W: t[W].float()}), f"{W} is F32"),
    "e5m2": ("block", lambda t: t.update({W: t[W].view(torch.float8_e5m2)}), f"{W} is F8_E5M2"),
    "misshapen weight": ("block", lambda t: t.update({W: t[W][:16].clone()}), rf"{W} is F8_E4M3 \(16, 32\)"),
    "no weight": ("block", lambda t: t.pop(W), f"has no {W}"),
    "no norm": ("block", lambda t: t.pop("model.norm.weight"), "has no model.norm.weight"),
    "misshapen norm": ("block", lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"norm.weight has shape"),
    "float8 embedding": (
        "block",
        lambda t: t.update({"model.embed_tokens.weight": torch.ones(80, 32).to(torch.float8_e4m3fn)}),
        "embed_tokens.weight is quantized",
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("saved"), trained(llama())
    for scheme in SCHEMES:
        hf.save_quantized(model, folder / scheme, scheme=scheme)
    return folder


def rewrite(source, folder, edit_tensors=len, edit_config=len):
    tensors, config = {k: t.clone() for k, t in read(source).items()}, json.loads((source / "config.json").read_text())
    edit_tensors(tensors)
    edit_config(config["quantization_config"])
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("scheme", "edit", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(saved, scheme, edit, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hf.load_quantized(rewrite(saved / scheme, tmp_path, edit))


OTHERS = {
    "gptq": ("block", lambda c: c.update(quant_method="gptq"), "method 'gptq'"),
    "none": ("block", dict.clear, "without a quantization_config"),
    "per-tensor fp8": ("block", lambda c: c.pop("weight_block_size"), "weight_block_size=None"),
    "other blocks": ("block", lambda c: c.update(weight_block_size=[1, 32]), r"\[1, 32\]"),
    "static": ("block", lambda c: c.update(activation_scheme="static"), "'static'"),
    "packed": ("channel", lambda c: c.update(format="pack-quantized"), "pack-quantized"),
    "int8": ("channel", lambda c: c["config_groups"]["group_0"]["weights"].update(type="int"), "'type': 'int'"),
    "weights alone": ("channel", lambda c: c["config_groups"]["group_0"].pop("input_activations"), "config_groups"),
    "sparse": ("channel", lambda c: c.update(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
    "cache": ("tensor", lambda c: c.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
}


@pytest.mark.parametrize(("scheme", "edit", "message"), OTHERS.values(), ids=OTHERS)
def test_another_method_is_named(saved, scheme, edit, message, tmp_path):
    with pytest.raises(ValueError, match=f"cannot read .*{message}"):
        hf.load_quantized(rewrite(saved / scheme, tmp_path, edit_config=edit))


def test_a_float8_head_from_an_earlier_release_is_read_and_saved_in_high_precision(saved, tmp_path):
    def quantize_head(tensors):
        tensors["lm_head.weight"] = (head * 64).to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale"] = torch.full((80, 1), 1 / 64)

    head = torch.randint(-7, 8, (80, 32)) / 64
    loaded = hf.load_quantized(rewrite(saved / "channel", tmp_path, quantize_head, lambda c: c.update(ignore=[])))
    assert_identical(loaded.lm_head.weight.clone(), head)
    with pytest.warns(UserWarning, match="lm_head: vLLM"):
        hf.save_quantized(loaded, tmp_path, scheme="channel")
    assert_identical(read(tmp_path)["lm_head.weight"], head)


UNSCALED = {
    "ModelOpt": lambda c: c.update(quant_method="modelopt"),
    "ModelOpt, with its settings in another file": dict.clear,
    "AutoFP8": lambda c: c.pop("weight_block_size"),
}


@pytest.mark.parametrize("edit", UNSCALED.values(), ids=UNSCALED)
def test_from_pretrained_is_not_advised_where_it_would_drop_the_scales(saved, edit, tmp_path):
    with pytest.raises(ValueError, match="; start from the high-precision model, since"):
        hf.load_quantized(rewrite(saved / "block", tmp_path, edit_config=edit))


def test_from_pretrained_is_advised_for_high_precision(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load this one with transformers' from_pretrained"):
        hf.load_quantized(tmp_path)


def test_a_dense_sparsity_entry_is_read_and_kept(saved, tmp_path):
    entry = {"format": "dense", "sparsity_structure": "unstructured", "targets": ["Linear"]}
    loaded = hf.load_quantized(
        rewrite(saved / "channel", tmp_path, edit_config=lambda c: c.update(sparsity_config=entry))
    )
    assert_identical(logits(loaded), logits(hf.load_quantized(saved / "channel")))
    hf.save_quantized(loaded, tmp_path, scheme="channel")
    assert quantization_config(tmp_path)["sparsity_config"] == entry


def test_a_file_that_is_cut_short_or_absent_is_named(saved, tmp_path):
    file = rewrite(saved / "block", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        hf.load_quantized(tmp_path)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors"):
        hf.load_quantized(tmp_path)


def test_extra_tensors_and_settings_are_saved_again_or_named(saved, tmp_path):
    """DeepSeek's checkpoints have one more layer than the model, for predicting a second token."""

    def extend(tensors):
        tensors.update({k.replace("layers.0", "layers.1"): t.clone() for k, t in tensors.items() if "layers.0" in k})
        tensors["model.layers.1.eh_proj.weight"] = torch.randn(32, 64)

    rewrite(saved / "block", tmp_path, extend, lambda config: config.update(scale_fmt="ue8m0"))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    loaded, before = hf.load_quantized(tmp_path), {key: tensor.clone() for key, tensor in read(tmp_path).items()}
    assert_identical(logits(loaded), logits(hf.load_quantized(saved / "block")))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*dropped")
        hf.save_quantized(loaded, tmp_path)
    assert_identical(read(tmp_path), before)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["num_nextn_predict_layers"], config["quantization_config"]["scale_fmt"]) == (1, "ue8m0")
    assert "model.layers.1.eh_proj" in config["quantization_config"]["ignored_layers"]

    with pytest.warns(UserWarning, match="17 extra tensors.*dropped"), pytest.warns(UserWarning, match="scale_fmt"):
        hf.save_quantized(loaded, tmp_path, scheme="channel")
    assert not any("layers.1" in key for key in read(tmp_path)) and "scale_fmt" not in quantization_config(tmp_path)
    assert_identical(read(tmp_path / "original"), before)


def test_a_setting_that_the_scales_contradict_is_dropped(saved, tmp_path):
    rewrite(saved / "block", tmp_path, lambda t: t[S + "_inv"].mul_(1.5), lambda c: c.update(scale_fmt="ue8m0"))
    with pytest.warns(UserWarning, match="dropped: scale_fmt='ue8m0'"):
        hf.save_quantized(hf.load_quantized(tmp_path), tmp_path)
    assert "scale_fmt" not in quantization_config(tmp_path)


PEAK = """
import pathlib, re, sys
from fp8func import hf
def status(key):
    return int(re.search(key + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
hf.load_quantized(sys.argv[1])  # for the imports
before = status("VmRSS")
model = hf.load_quantized(sys.argv[2])
print(status("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_peak_memory_is_that_of_the_files(saved, kind, tmp_path):
    hidden = 4096 if kind == "llama" else 1024
    model = build(kind, hidden_size=1024, intermediate_size=hidden, num_hidden_layers=12, vocab_size=16000).bfloat16()
    hf.save_quantized(fp8func.convert(model, filter_fn=body, experts=True), tmp_path)
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK, saved / "block", tmp_path]))
    size = (tmp_path / "model.safetensors").stat().st_size
    print(f"{kind}: peak {peak / size:.3f}x the file's {size / 2**20:.0f} MiB")
    assert 0.9 * size < peak < 1.2 * size
