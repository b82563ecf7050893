"""Pretrained models, on the CPU. With -s these print the figures of docs/quality.md."""

import copy

import pytest
import torch

import fp8func
from fp8func import hf, scaling
from fp8func.ops.gemm import reference
from fp8func.recipe import PRESETS
from tests.hf.models import by_transformers
from tests.nn.test_pretrained import GPT2, SMOL, convert, divergence, load, predict, tokens

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scheme", ["channel", "tensor"])
def test_transformers_serves_smollm2(scheme, tmp_path):
    model, ids = load(SMOL), tokens(SMOL)
    exact, prompt = predict(model, ids), ids[:, :16]
    convert(model)(ids[:, :128], labels=ids[:, :128]).loss.backward()  # so most of the text is new to the scales
    fp8func.update_model(model)
    hf.save_quantized(model, tmp_path, scheme=scheme)
    for loader in (by_transformers, hf.load_quantized):
        served = loader(tmp_path)
        text = served.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, do_sample=False)
        print(scheme, loader.__name__, f"KL {(kl := divergence(exact, predict(served, ids))):.3f}")
        assert 1e-3 < kl < 0.05 and text.shape == (1, 19) and text[0, 16] in exact[15].topk(3).indices


def test_smollm2_is_refused_in_blocks(tmp_path):
    with pytest.raises(ValueError, match=r'576 x 576.*scheme="channel"'):
        hf.save_quantized(convert(load(SMOL)), tmp_path)


def test_a_checkpoint_is_looked_up_on_the_hub():
    with pytest.raises(ValueError, match="without a quantization_config"):
        hf.load_quantized(SMOL, revision="main")


def test_merging_into_smollm2():
    import peft

    model = fp8func.to_inference(convert(load(SMOL), "rowwise"))
    layers = [each for name, each in model.named_modules() if name.endswith("_proj")]
    before = [layer.weight.clone() for layer in layers]
    for size in (0.003, 0.01, 0.1):
        tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=16, target_modules="all-linear"))
        adapters = [each for name, each in tuned.named_modules() if name.endswith("_proj")]
        with torch.no_grad():
            for adapter, weight in zip(adapters, before, strict=True):
                factor = adapter.lora_B["default"].weight.normal_()
                factor *= size * weight.norm() / adapter.get_delta_weight("default").norm()
            wanted = torch.cat([adapter.get_delta_weight("default").flatten() for adapter in adapters])
        tuned.merge_adapter()
        change = torch.cat([(each.weight - old).flatten() for each, old in zip(adapters, before, strict=True)])
        kept = (change.double() @ wanted.double() / wanted.double().square().sum()).item()
        noise = size * ((change - wanted).double().norm() / wanted.double().norm()).item()
        print(f"a change of {size:.1%}: {kept:.1%} kept, with noise of {noise:.1%} of the weights")
        assert 0.98 < kept < 1.02 and noise < 0.04


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_only_scales_within_a_token_make_decoding_agree_with_a_full_pass(dtype, monkeypatch):
    """In float64 the order of a sum cannot tip a value over a float8 boundary, so only the scales differ."""
    import transformers

    def in_float64(spec, a, b, bias):
        left, right = scaling.dequantize(*a, spec.a_block), scaling.dequantize(*b, spec.b_block)
        return left.double() @ right.double().T + bias

    if dtype == torch.float64:
        monkeypatch.setattr(reference, "matmul", in_float64)
    model, ids, gaps = load(GPT2).to(dtype), tokens(GPT2)[:, :49], {}
    for recipe in PRESETS:
        frozen = fp8func.to_inference(convert(copy.deepcopy(model), recipe))
        cache = transformers.DynamicCache(config=model.config)
        steps = [frozen(token, past_key_values=cache).logits[0] for token in ids[:, :-1].split(1, 1)]
        difference = torch.cat(steps).log_softmax(-1) - predict(frozen, ids[:, :-1])
        gaps[recipe] = difference.gather(1, ids[0, 1:, None]).abs().mean().item()
    print(dtype, *(f"{recipe} {gap:.4f}" for recipe, gap in gaps.items()))
    assert max(gaps["rowwise"], gaps["blockwise"]) < (1e-6 if dtype == torch.float64 else gaps["dynamic"] / 2)
    assert min(gaps["delayed"], gaps["dynamic"]) > 1e-3
