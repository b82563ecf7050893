"""What is saved in which precision, and under which names, so that servers read it. test_vllm.py asks vLLM itself."""

import re

import pytest
import torch

import fp8func
from fp8func import Dynamic, Recipe, hf
from tests.fusion.models import body, build
from tests.helpers import assert_identical
from tests.hf.architectures import ARCHITECTURES, save_as_published, tiny, weights_of
from tests.hf.models import Q, by_transformers, llama, quantization_config, read, trained, values


def small(name):
    return tiny(name, **ARCHITECTURES[name])


def in_float8(tensors):
    return {key.split(".")[-2] for key, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn}


def without(text):
    return lambda module, name: body(module, name) and text not in name


# A model, its filter, the scheme, and the converted layers that must be saved in high precision.
HIGH_PRECISION = {
    "gate": (lambda: build("qwen2_moe", num_hidden_layers=1), body, "channel", {"shared_expert_gate"}),
    "partly converted": (llama, without("k_proj"), "channel", {"q_proj", "v_proj"}),
    "narrow": (lambda: llama(num_key_value_heads=1), body, "block", {"q_proj", "k_proj", "v_proj"}),
    "narrow and fused": (lambda: build("phi3", intermediate_size=128), body, "block", {"qkv_proj"}),
    "reordered": (lambda: build("bloom", hidden_size=128, n_layer=1), body, "block", {"query_key_value"}),
    "Conv1D": (lambda: build("gpt2", n_layer=1), body, "channel", {"c_attn", "c_proj", "c_fc"}),
    "kept in float32": (lambda: build("t5", num_layers=1), body, "block", {"wo"}),
    "projector": (
        lambda: small("PaliGemmaForConditionalGeneration"),
        lambda _, name: "projector" in name or "down_proj" in name,
        "channel",
        {"linear"},
    ),
}


@pytest.mark.parametrize("case", HIGH_PRECISION)
def test_what_servers_read_only_in_high_precision_is_saved_so(case, tmp_path):
    make, filter_fn, scheme, kinds = HIGH_PRECISION[case]
    model = fp8func.convert(make(), filter_fn=filter_fn)
    converted = {name: name.rpartition(".")[2] for name in fp8func.get_state(model)}
    for _ in ("trainable", "frozen"):
        with pytest.warns(UserWarning, match="saved in high precision") as caught:
            hf.save_quantized(model, tmp_path, scheme=scheme)
        assert all(any(re.search(rf"\.{kind}[,:]", str(each.message)) for each in caught) for kind in kinds)
        assert in_float8(read(tmp_path)) == set(converted.values()) - kinds
        loaded = hf.load_quantized(tmp_path)
        for name in (name for name, kind in converted.items() if kind in kinds):
            assert_identical(loaded.get_submodule(name).weight, model.get_submodule(name).weight.clone())
        fp8func.to_inference(model)


def test_the_stream_says_so_too():
    with pytest.warns(UserWarning, match=r"model\.layers\.\*\.mlp\.gate_proj: vLLM merges them"):
        tensors = dict(hf.quantized_weights(trained(llama(), filter_fn=without("up_proj"))))
    assert_identical(tensors["model.layers.0.mlp.gate_proj.weight"], llama().model.layers[0].mlp.gate_proj.weight)


def test_a_tower_has_the_hubs_names(tmp_path):
    model = small("LlavaForConditionalGeneration")
    save_as_published(model, tmp_path / "hub")
    published = set(read(tmp_path / "hub"))
    assert any(key.startswith("vision_tower.vision_model.") for key in published)
    for each in (model, type(model).from_pretrained(tmp_path / "hub")):
        hf.save_quantized(fp8func.convert(each, filter_fn=body), tmp_path, scheme="channel")
        assert {key for key in read(tmp_path) if "scale" not in key} == published
    assert_identical(weights_of(hf.load_quantized(tmp_path), model), weights_of(model, model))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("Qwen3VLMoeForConditionalGeneration", "block"),
        ("Gemma4ForCausalLM", "channel"),
        ("GraniteMoeForCausalLM", "block"),
    ],
)
def test_stacked_experts_are_saved_one_by_one(name, scheme, tmp_path):
    original = small(name)
    with pytest.warns(UserWarning, match="one by one.*from_pretrained does not"):
        hf.save_quantized(fp8func.convert(small(name), filter_fn=body, experts=True), tmp_path, scheme=scheme)
    tensors, wanted = read(tmp_path), weights_of(original, original)
    stack = next(key for key in wanted if key.endswith("gate_up_proj"))
    up = stack.replace("gate_up_proj", "3.up_proj.weight")
    scale = tensors[up + ("_scale_inv" if scheme == "block" else "_scale")]
    assert_identical(values(tensors[up], scale).bfloat16(), wanted[stack][3].chunk(2)[1])
    loaded = hf.load_quantized(tmp_path)
    assert_identical(weights_of(loaded, original), wanted)
    assert_identical(dict(hf.quantized_weights(loaded, scheme=scheme)), tensors)


def test_unconverted_experts_of_a_multimodal_model(tmp_path):
    """vLLM reads Qwen3-VL's transposed, and some of its releases match a pattern only against their own names."""
    model = small("Qwen3VLMoeForConditionalGeneration")
    save_as_published(model, tmp_path / "hub")
    hf.save_quantized(fp8func.convert(model, filter_fn=body), tmp_path, scheme="channel")
    assert_identical(
        *({k: t for k, t in read(each).items() if "experts" in k} for each in (tmp_path, tmp_path / "hub"))
    )
    patterns = [each[3:] for each in quantization_config(tmp_path)["ignore"] if each.startswith("re:")]
    for prefix in ("model.language_model", "language_model.model"):
        assert any(re.match(pattern, f"{prefix}.layers.1.mlp.experts.0.up_proj") for pattern in patterns)
    assert not any(re.match(pattern, "model.language_model.layers.1.self_attn.o_proj") for pattern in patterns)
    loaded = hf.load_quantized(tmp_path)
    assert_identical(*(each.model.language_model.layers[0].mlp.state_dict() for each in (loaded, model)))


def test_square_stacks_that_loaders_disagree_on_get_a_warning():
    name = "Qwen3VLMoeForConditionalGeneration"
    model = tiny(name, vision_config=ARCHITECTURES[name]["vision_config"])
    with pytest.warns(UserWarning, match="down_proj has square matrices.*experts=True"):
        tensors = dict(hf.quantized_weights(fp8func.convert(model, filter_fn=body)))
    key = "model.language_model.layers.0.mlp.experts.down_proj"
    assert_identical(tensors[key], model.get_parameter(key).detach())


def test_mistral_3_gets_its_blocks_in_compressed_tensors_terms(tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    original = small("Mistral3ForConditionalGeneration")
    hf.save_quantized(fp8func.convert(small("Mistral3ForConditionalGeneration"), filter_fn=body), tmp_path)
    (ours,) = library.QuantizationConfig.model_validate(quantization_config(tmp_path)).config_groups.values()
    theirs = library.preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    for part in ("weights", "input_activations"):
        dumps = (getattr(group, part).model_dump(exclude={"observer"}) for group in (ours, theirs))
        assert next(dumps) == next(dumps)
    served = type(original).from_pretrained(tmp_path)
    served(torch.tensor([[3, 4]]))  # which decompresses it
    for each in (served, hf.load_quantized(tmp_path)):
        assert_identical(weights_of(each, original), weights_of(original, original))


def cast_again(weight):
    """To the smallest power-of-two scale that fits, as vLLM does for DeepGEMM. The weight is one block."""
    scale = 2 ** torch.log2(weight.abs().max() / 448).ceil()
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def test_blocks_with_power_of_two_scales_survive_a_second_cast(tmp_path):
    exact = Recipe.blockwise(weight=Dynamic(granularity=(128, 128), power_of_two=True))
    for recipe in (exact, "delayed", "blockwise"):
        hf.save_quantized(model := trained(llama(), recipe), tmp_path)
        served = cast_again(saved := by_transformers(tmp_path).get_submodule(Q).weight.detach())
        assert torch.equal(served, saved) == (recipe != "blockwise")
        if recipe is exact:
            assert_identical(served, fp8func.to_inference(model).get_submodule(Q).weight.clone())
