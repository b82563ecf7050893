import copy
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import fp8func
from fp8func import Delayed, Recipe, Static, hf
from fp8func.ops.casts import reference as cast_reference
from fp8func.ops.gemm import reference
from tests.fusion.models import batch, body, build
from tests.helpers import assert_identical, error
from tests.hf.models import (
    SCALE,
    SCHEMES,
    Q,
    by_transformers,
    llama,
    logits,
    publish,
    quantization_config,
    read,
    trained,
    values,
)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_loads_it(device, scheme, tied, tmp_path):
    original = llama(tie_word_embeddings=tied, attention_bias=True)
    model = trained(copy.deepcopy(original).to(device))
    model.generation_config.max_new_tokens = 3
    before = copy.deepcopy((model.state_dict(), model.config))
    hf.save_quantized(model, tmp_path, scheme=scheme)
    assert_identical(model.state_dict(), before[0])
    assert model.config == before[1]

    tensors = read(tmp_path)
    assert ("lm_head.weight" in tensors) != tied and not any("fp8_" in key for key in tensors)
    for name, layer in original.named_modules():
        if name.endswith("_proj"):
            data, scale = tensors[f"{name}.weight"], tensors[f"{name}.{SCALE[scheme]}"]
            rows, columns = layer.weight.shape
            shape = {"block": (-(-rows // 128), -(-columns // 128)), "channel": (rows, 1), "tensor": (1,)}[scheme]
            assert (data.dtype, scale.dtype, scale.shape) == (torch.float8_e4m3fn, torch.float32, shape)
            assert error(values(data, scale), layer.weight) < 0.03
    served = by_transformers(tmp_path)
    assert error(logits(served), logits(original)) < 0.12
    assert served.generate(batch()["input_ids"][:1], min_new_tokens=3).shape == (1, 15)
    assert error(served.get_submodule(Q).weight, values(tensors[f"{Q}.weight"], tensors[f"{Q}.{SCALE[scheme]}"])) == 0


def as_on_a_gpu(folder):
    """There transformers does not dequantize, but puts its own layers wherever the config lets it."""
    from transformers import AutoModelForCausalLM
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def test_transformers_own_float8_layers_get_the_bytes(tmp_path):
    model = trained(llama(), filter_fn=lambda module, name: body(module, name) and "o_proj" not in name)
    hf.save_quantized(model, tmp_path)
    assert_identical(dict(as_on_a_gpu(tmp_path).state_dict()), read(tmp_path))
    config = quantization_config(tmp_path)
    assert config["modules_to_not_convert"] == config["ignored_layers"] == [Q.replace("q_", "o_"), "lm_head"]


@pytest.mark.parametrize(("scheme", "preset"), [("channel", "FP8_DYNAMIC"), ("tensor", "FP8")])
def test_the_config_is_compressed_tensors_preset(scheme, preset, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    hf.save_quantized(trained(llama()), tmp_path, scheme=scheme)
    config = library.QuantizationConfig.model_validate(quantization_config(tmp_path))
    (ours,), theirs = config.config_groups.values(), library.preset_name_to_scheme(preset, ["Linear"])
    for part in ("weights", "input_activations"):
        dumps = (getattr(group, part).model_dump(exclude={"observer"}) for group in (ours, theirs))
        assert next(dumps) == next(dumps)
    assert (ours.targets, config.ignore) == (["Linear"], ["lm_head"])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("recipe", "scheme"), [("blockwise", "block"), ("rowwise", "channel"), ("delayed", "tensor")])
def test_the_bytes_are_those_that_training_computed_with(recipe, scheme, frozen):
    model, name = trained(llama(intermediate_size=200), recipe), "model.layers.0.mlp.down_proj"
    with mock.patch.object(reference, "matmul", wraps=reference.matmul) as gemm:
        model.get_submodule(name)(torch.randn(4, 200))
    used = gemm.call_args.args[2]
    tensors = dict(hf.quantized_weights(fp8func.to_inference(model) if frozen else model, scheme=scheme))
    scale = {"block": lambda s: s[:, :2], "channel": lambda s: s, "tensor": lambda s: s[None]}[scheme](used.scale)
    assert_identical((tensors[f"{name}.weight"], tensors[f"{name}.{SCALE[scheme]}"]), (used.data[:32, :200], scale))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_stream_is_the_checkpoint_whatever_wraps_the_model(scheme, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = trained(llama(num_hidden_layers=2))
    hf.save_quantized(model, tmp_path, scheme=scheme)
    layers = fp8func.fuse(model).model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    assert_identical(dict(hf.quantized_weights(torch.compile(model), scheme=scheme)), read(tmp_path))


def test_the_stream_casts_one_layer_at_a_time():
    model = trained(llama())
    with mock.patch.object(cast_reference, "cast", wraps=cast_reference.cast) as cast:
        seen = {name: cast.call_count for name, _ in hf.quantized_weights(model) if name.endswith("proj.weight")}
    assert list(seen.values()) == [1, 2, 3, 4, 5, 6, 7] and torch.is_grad_enabled()


def test_a_frozen_layer_can_be_saved_in_another_scheme():
    model = fp8func.to_inference(trained(llama(), "blockwise"))
    tensors = dict(hf.quantized_weights(model, scheme="channel"))
    assert error(values(tensors[f"{Q}.weight"], tensors[f"{Q}.weight_scale"]), model.get_submodule(Q).weight) < 0.04


@pytest.mark.parametrize("scaling", [Delayed(), Delayed(torch.float8_e5m2), Static(amax=30.0)], ids=str)
def test_input_scales_cover_what_training_saw(scaling):
    model, inputs = llama(), []
    model.get_submodule(Q).register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    recipe = Recipe(input=scaling, grad_output=Delayed(torch.float8_e4m3fn))
    largest = 448 * dict(hf.quantized_weights(trained(model, recipe), scheme="tensor"))[f"{Q}.input_scale"].item()
    amax = inputs[0].abs().max().item()
    assert largest == pytest.approx(30) if isinstance(scaling, Static) else 2 * amax <= largest < 4 * amax


@pytest.mark.parametrize("frozen", [False, True])
def test_after_loading_a_prepared_models_checkpoint_the_refusals_advice_works(frozen):
    model, inputs = fp8func.prepare(llama().train(), min_width=16), []
    model(**batch()).loss.backward()
    fp8func.update_model(model)
    model.load_state_dict(model.state_dict())
    if frozen:
        fp8func.to_inference(model)
    cause = "checkpoint without a state" if frozen else "After prepare.*every load drops the scales"
    with pytest.raises(ValueError, match=f"{cause}.*forward and backward.*update_model"):
        hf.quantized_weights(model, scheme="tensor")
    model.get_submodule(Q).register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model(**batch()).loss.backward()
    fp8func.update_model(model)
    largest = 448 * dict(hf.quantized_weights(model, scheme="tensor"))[f"{Q}.input_scale"].item()
    assert 2 <= largest / inputs[0].abs().max().item() < 4


@pytest.mark.parametrize("scheme", ["block", "channel"])
def test_it_warns_of_an_architecture_that_from_pretrained_cannot_read(scheme, tmp_path):
    if "hrm_text" not in pytest.importorskip("transformers").CONFIG_MAPPING:
        pytest.skip("this transformers has no HrmText")
    plain = build("hrm_text", H_cycles=1, L_cycles=1).eval()
    model = trained(copy.deepcopy(plain), filter_fn=lambda _, name: name.endswith(("o_proj", "down_proj")))
    with pytest.warns(UserWarning, match=r"from_pretrained.*raises.*mlp\.gate_up_proj\.weight.*load_quantized"):
        hf.save_quantized(model, tmp_path, scheme=scheme)
    assert 0 < error(logits(hf.load_quantized(tmp_path)), logits(plain)) < 0.1


@pytest.mark.parametrize("frozen", [False, True])
def test_a_converted_tied_head_is_stored_as_the_embedding(frozen, tmp_path):
    model = trained(llama(tie_word_embeddings=True), filter_fn=None)
    hf.save_quantized(fp8func.to_inference(model) if frozen else model, tmp_path)
    assert quantization_config(tmp_path)["ignored_layers"] == ["lm_head"]
    assert_identical(by_transformers(tmp_path).lm_head.weight, model.model.embed_tokens.weight)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_head_that_has_left_its_embedding_is_stored_by_itself(frozen, tmp_path):
    model = trained(llama(tie_word_embeddings=True), filter_fn=None)
    if frozen:
        fp8func.to_inference(model).lm_head.weight.data += torch.randn(80, 32)
    else:
        model.lm_head.weight = nn.Parameter(torch.randn(80, 32))
    with pytest.warns(UserWarning, match="lm_head: vLLM reads such"):
        hf.save_quantized(model, tmp_path)
    for served in (by_transformers(tmp_path), hf.load_quantized(tmp_path)):
        assert_identical(served.lm_head.weight, model.lm_head.weight.clone())
        assert_identical(served.model.embed_tokens.weight, model.model.embed_tokens.weight)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
@pytest.mark.filterwarnings("ignore:fp8func.convert left the experts")
def test_unconverted_experts_stay_in_high_precision(kind, scheme, tmp_path):
    original = build(kind, num_hidden_layers=1).eval()
    original.save_pretrained(tmp_path / "plain")
    hf.save_quantized(trained(copy.deepcopy(original)), tmp_path, scheme=scheme)
    experts = [{k: t for k, t in read(each).items() if "experts" in k} for each in (tmp_path, tmp_path / "plain")]
    assert_identical(*experts)
    loaders = [hf.load_quantized, by_transformers, *[as_on_a_gpu] * (scheme == "block")]
    for served in (load(tmp_path) for load in loaders):
        assert_identical(*(each.model.layers[0].mlp.state_dict() for each in (served, original)))


def test_an_adapter_is_saved_only_once_it_is_merged():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(trained(llama()), config)
    base = dict(hf.quantized_weights(trained(llama())))
    with pytest.raises(ValueError, match=r"q_proj has an adapter.*merge_and_unload"):
        hf.quantized_weights(model)
    model.merge_adapter()
    merged = dict(hf.quantized_weights(model))
    assert_identical(merged, dict(hf.quantized_weights(model.merge_and_unload())))
    assert error(merged[f"{Q}.weight"].float(), base[f"{Q}.weight"].float()) > 0.1


def changed(model, name, module):
    model.set_submodule(name, module)
    return model


REFUSED = {
    "scheme": (lambda: trained(llama()), "fp8", "'block', 'channel', 'tensor'"),
    "unconverted": (llama, "block", "fp8func.convert"),
    "not transformers": (lambda: fp8func.Linear(4, 4), "block", "needs a transformers model"),
    "untrained": (lambda: fp8func.convert(llama()), "tensor", "q_proj has none: it has seen no training step"),
    "untrained and frozen": (lambda: fp8func.to_inference(fp8func.convert(llama())), "tensor", "no training step"),
    "stateless": (lambda: trained(llama(), "rowwise"), "tensor", "its recipe keeps none"),
    "ragged": (lambda: trained(llama(intermediate_size=192)), "block", 'gate_proj is 192 x 32.*scheme="channel"'),
    "replaced experts": (
        lambda: trained(build("llama4_text", intermediate_size_mlp=48)),
        "channel",
        'at random.*"block"',
    ),
    "meta": (lambda: fp8func.convert(llama().to("meta")), "block", "meta device"),
    "resized": (lambda: changed(trained(llama()), "lm_head", nn.Linear(32, 9, False)), "block", r"is \(9, 32\)"),
    "extended": (lambda: changed(trained(llama()), "lm_head", nn.Linear(32, 80)), "block", "also has lm_head.bias"),
}


@pytest.mark.parametrize(("make", "scheme", "message"), REFUSED.values(), ids=REFUSED)
@pytest.mark.filterwarnings("ignore:fp8func.convert left the experts")
def test_what_could_not_be_loaded_is_refused(make, scheme, message, tmp_path):
    model = make()
    with pytest.raises((ValueError, TypeError), match=message):
        hf.save_quantized(model, tmp_path / "out", scheme=scheme)
    assert not any(tmp_path.iterdir())


def test_transformers_still_misreads_ragged_blocks(tmp_path):
    """It takes 192 rows under two scales for two blocks of 96. Once this fails, such sizes need not be refused."""
    _, meant = publish(llama(intermediate_size=192), tmp_path)
    weights = (each.model.layers[0].mlp.up_proj.weight for each in (by_transformers(tmp_path), meant))
    assert error(*weights) > 1e-3


@pytest.mark.slow
def test_transformers_is_optional():
    program = "import sys; sys.modules['transformers'] = None; from fp8func import *; hf.Callback"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "hf.Callback needs transformers: pip install" in result.stderr


def test_save_pretrained_of_a_frozen_model_names_save_quantized(tmp_path):
    model = fp8func.to_inference(fp8func.convert(llama(), filter_fn=body))
    with pytest.warns(UserWarning, match="random weights.*save_quantized"):
        model.save_pretrained(tmp_path / "unreadable")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*random weights")
        hf.save_quantized(model, tmp_path / "served")
