"""`fuse` changes what no architecture computes, and fuses all that it should."""

import pytest
import torch

import fp8func
from tests.fusion.models import batch, build, pair, results, stages
from tests.helpers import error

pytestmark = pytest.mark.filterwarnings("ignore:fp8func.convert left")

LLAMA = {"norm+3": 2, "1": 2, "norm+silu": 2, "loss": 1}
GEMMA = {"norm+3": 2, "1": 2, "norm+gelu_tanh": 2, "loss": 1}
NO_NORM = {"3": 2, "1": 2, "silu": 2, "loss": 1}
EXPERTS = {"norm+3": 2, "1": 2, "loss": 1}
# The calls that two layers and the head make; None where only the values matter.
ARCHITECTURES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, LLAMA),
    "mistral": ({"num_key_value_heads": 1}, LLAMA),
    "qwen2": ({"tie_word_embeddings": True}, LLAMA),
    "qwen3": ({}, LLAMA),
    "gemma": ({}, GEMMA),
    "gemma2": ({"final_logit_softcapping": 1.5}, GEMMA),
    "gemma3_text": ({}, GEMMA),
    "phi3": ({"resid_pdrop": 0.2}, {"norm+1": 2, "1": 2, "norm+silu": 2, "loss": 1}),
    "gpt2": ({}, {"1": 4, "norm+gelu_tanh": 2, "loss": 1}),
    "vit": ({}, {"norm+3": 2, "1": 3, "norm+gelu": 2}),
    "olmo": ({"clip_qkv": 0.5}, LLAMA),
    "olmo2": ({}, NO_NORM),  # its norms follow the blocks
    "cohere": ({"logit_scale": 3.0}, NO_NORM),
    "granite": ({"logits_scaling": 0.25, "residual_multiplier": 0.5}, LLAMA),
    "starcoder2": ({"residual_dropout": 0.2}, {"norm+3": 2, "norm+1": 2, "1": 4, "loss": 1}),
    "arcee": ({}, {"norm+3": 2, "1": 2, "norm+relu2": 2, "loss": 1}),
    "mixtral": ({"output_router_logits": True, "router_aux_loss_coef": 1.0}, None),
    "qwen3_moe": ({}, EXPERTS),
    "qwen2_moe": ({}, None),
    "deepseek_v3": ({"head_dim": ..., "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}, None),
    "gpt_oss": ({}, EXPERTS),
    "t5": ({"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"}, None),
    "seed_oss": ({"residual_dropout": 0.2}, None),
    **{
        kind: ({}, None)
        for kind in (
            "gpt_neox",
            "opt",
            "bloom",
            "phi",
            "stablelm",
            "glm4",
            "bert",
            "nemotron",
            "gptj",
            "mamba",
            "bitnet",
        )
    },
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_fused_model_is_as_close_to_the_original_as_a_converted_one(kind):
    options, calls = ARCHITECTURES[kind]
    model = build(kind, **options).train()
    inputs, (converted, fused) = batch(model), pair(model)
    with stages() as counts:
        actual = results(fused, inputs)
    assert calls is None or counts == calls
    for ours, theirs, exact in zip(actual, results(converted, inputs), results(model, inputs), strict=True):
        assert error(ours, exact) <= 1.1 * error(theirs, exact) + 1e-4

    # Float8's own error could hide a small fault, so the same again without it.
    _, fused = pair(model, fp8func.Recipe(high_precision=("output", "grad_input", "grad_weight")))
    for ours, exact in zip(results(fused, inputs), results(model, inputs), strict=True):
        assert error(ours, exact) < 2e-5


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "phi3", "gpt2"])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_with_the_head_converted(kind, recipe, autocast, device):
    exact = build(kind, **{"gpt2": {"n_inner": 48}}.get(kind, {})).to(device).eval()
    inputs = batch(length=40, device=device)
    expected = results(exact, inputs)
    converted, fused = pair(exact if autocast else exact.bfloat16(), recipe, None)

    def run(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = model(**inputs)
        return lambda **_: output

    with stages() as counts:
        actual = results(fused, {}, run(fused))
    assert counts["loss"] == 1
    for ours, theirs, wanted in zip(actual, results(converted, {}, run(converted)), expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, wanted) <= 1.25 * error(theirs, wanted) + 4e-3
