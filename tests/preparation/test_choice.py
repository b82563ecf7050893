"""What `prepare` takes of real architectures at real widths, on the meta device."""

import copy
import re

import pytest
import torch
from torch import nn

import fp8func
from fp8func import preparation
from fp8func.diagnostics import describe

TWO = {"num_hidden_layers": 2}
LARGE = TWO | {"hidden_size": 1024, "num_attention_heads": 16}
WHISPER = {"d_model": 1280, "encoder_layers": 2, "decoder_layers": 2}
WHISPER |= {"encoder_attention_heads": 20, "decoder_attention_heads": 20}
T5 = {"num_layers": 2, "num_decoder_layers": 2, "d_model": 1024, "num_heads": 16}
SPARSE = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}


def hf(kind, task="CausalLM", **options):
    def build():
        import transformers

        if kind not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {kind}")
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(options))  # it writes to nested ones
        return getattr(transformers, "AutoModel" + (task and "For" + task)).from_config(config)

    return build


def diffusion(name, **options):
    return lambda: getattr(pytest.importorskip("diffusers"), name)(**options)


def timm(name, **options):
    return lambda: pytest.importorskip("timm").create_model(name, **options)


def lora(build, **options):
    def adapted():
        import peft

        return peft.get_peft_model(build(), peft.LoraConfig(target_modules="all-linear", **options))

    return adapted


# The model; a pattern for the names of all the layers that stay as they are; and its head, if that is converted.
# The patterns were written from the models' source. Every other linear layer and module of experts must be in float8.
ARCHITECTURES = {
    # Dense. Llama-3.2-1B's keys and values are 512 wide, and go with its queries.
    "llama": (hf("llama", **TWO, hidden_size=2048, num_key_value_heads=8), None, "lm_head"),
    "gemma2": (hf("gemma2", **TWO), None, "lm_head"),
    "moshi": (hf("moshi", **TWO), None, "lm_head"),  # its MLP's class is named for gating
    "roberta-prelayernorm": (hf("roberta-prelayernorm", "", **LARGE), "pooler", None),  # all its classes for a norm
    "phi3": (hf("phi3", **TWO), None, "lm_head"),
    "gpt2": (hf("gpt2", n_layer=2, n_embd=1600, n_head=25), None, "lm_head"),
    "opt": (hf("opt", **LARGE, word_embed_proj_dim=512), "project_in|project_out|lm_head", None),
    "bloom": (hf("bloom", n_layer=2, hidden_size=1024), None, "lm_head"),
    "reward": (hf("llama", "SequenceClassification", **TWO, num_labels=1), "score", None),
    "lora": (lora(hf("llama", **TWO), r=1024), "lora_[AB]", "base_model.model.lm_head"),
    # Mixtures of experts
    "mixtral": (hf("mixtral", **TWO), r"\.gate$", "lm_head"),
    "qwen2_moe": (hf("qwen2_moe", **TWO), r"\.gate$|shared_expert_gate", "lm_head"),
    "qwen3_moe": (hf("qwen3_moe", **TWO), r"\.gate$", "lm_head"),
    "gpt_oss": (hf("gpt_oss", **TWO), "router", "lm_head"),
    "deepseek_v3": (hf("deepseek_v3", **TWO, first_k_dense_replace=1), r"\.gate$|kv_b_proj", "lm_head"),
    "gemma4": (hf("gemma4_text", **TWO, **GEMMA_MOE), "router|per_layer", "lm_head"),
    "llama4": (hf("llama4_text", **TWO), "router", "lm_head"),
    "switch": (hf("switch_transformers", "Seq2SeqLM", **T5, **SPARSE), "router", "lm_head"),
    # Hybrids and recurrent models
    "mamba": (hf("mamba", **TWO, hidden_size=2048), "x_proj|dt_proj|out_proj", "lm_head"),
    "mamba2": (hf("mamba2", **TWO), "out_proj", "lm_head"),
    "bamba": (hf("bamba", **TWO, attn_layer_indices=[1]), "mamba.out_proj", "lm_head"),
    "falcon_h1": (hf("falcon_h1", **TWO), "mamba.out_proj", "lm_head"),
    "qwen3_next": (
        hf("qwen3_next", num_hidden_layers=4),
        r"\.gate$|shared_expert_gate|in_proj_ba|shared_expert.down_proj",
        "lm_head",
    ),
    "rwkv": (hf("rwkv", **TWO), None, "head"),
    # Multimodal
    "llava": (
        hf("llava", "ImageTextToText", text_config=TWO, vision_config=LARGE),
        "multi_modal_projector",
        "lm_head",
    ),
    "qwen2_5_vl": (
        hf("qwen2_5_vl", "ImageTextToText", text_config=TWO, vision_config={"depth": 2, "hidden_size": 1280}),
        "merger",
        "lm_head",
    ),
    "clip": (hf("clip", "", text_config=TWO, vision_config=LARGE), "text_model|projection", None),
    # Encoders, and encoder-decoders
    "bert": (hf("bert", "MaskedLM", **LARGE), "transform", "cls.predictions.decoder"),
    "roberta": (hf("roberta", "SequenceClassification", **LARGE), "classifier", None),
    "modernbert": (hf("modernbert", "MaskedLM", **LARGE), r"^head\.", "decoder"),
    "t5": (hf("t5", "Seq2SeqLM", **T5), r"\.wo$", "lm_head"),
    "dinov2": (hf("dinov2", "ImageClassification", **LARGE), "classifier", None),
    # Speech. WavLM gives its attention's weights to torch's function.
    "whisper": (hf("whisper", "SpeechSeq2Seq", **WHISPER), None, "proj_out"),
    "wav2vec2": (hf("wav2vec2", "CTC", **LARGE), "feature_projection|lm_head", None),
    "wavlm": (hf("wavlm", "CTC", **LARGE), r"feature_projection|lm_head|\.attention\.", None),
    # timm. ConvNeXt-L's four stages are 192, 384, 768 and 1536 wide.
    "timm_vit": (timm("vit_large_patch16_224", depth=2), "^head", None),
    "timm_eva": (timm("eva02_large_patch14_224", depth=2), "^head", None),
    "timm_convnext": (timm("convnext_large", depths=(1, 1, 2, 2)), r"^head|^stages\.[012]", None),
    # diffusers. Stable Diffusion's UNet is 1280 wide in its inner blocks, and reads a prompt that is 768 wide.
    "flux": (
        diffusion("FluxTransformer2DModel", num_layers=1, num_single_layers=1),
        "norm|embed|^proj_out",
        None,
    ),
    "sd3": (diffusion("SD3Transformer2DModel", num_layers=2), "norm|embed|^proj_out", None),
    "qwen_image": (
        diffusion("QwenImageTransformer2DModel", num_layers=2),
        "_mod|embed|_in$|norm_out|^proj_out",
        None,
    ),
    "wan": (diffusion("WanTransformer3DModel", num_layers=2), "embedder|^proj_out", None),
    "dit": (diffusion("DiTTransformer2DModel", num_layers=2), "norm1|^proj_out", None),
    "unet": (
        diffusion("UNet2DConditionModel", cross_attention_dim=768, layers_per_block=1),
        r"time_emb|attn2\.to_[kv]|^down_blocks\.[01]|^up_blocks\.[23]",
        None,
    ),
}


def kinds(model):
    """Each layer's name, with "float8", "head" or "left"."""

    def kind(row):
        return "left" if row["recipe"] is None else "head" if "output" in row["recipe"] else "float8"

    return {row["name"]: kind(row) for row in describe(model).rows}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architectures_layers(name, monkeypatch):
    monkeypatch.setattr(preparation, "fuse", lambda model: model)  # which takes most of the time
    build, left, head = ARCHITECTURES[name]
    with torch.device("meta"):
        model = build()
    keys = list(model.state_dict())
    found = kinds(fp8func.prepare(model, min_width=1024))
    expected = {layer: "left" if left and re.search(left, layer) else "float8" for layer in found}
    assert found == expected | ({head: "head"} if head else {})
    assert "float8" in found.values() and list(model.state_dict()) == keys
    assert all(row["note"] for row in describe(model).rows if row["recipe"] is None)


def notes(model):
    rows = describe(model).rows
    return {row["name"]: row["note"].removeprefix("prepare left it out: ") for row in rows if row["recipe"] is None}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.chooser, self.mixer = nn.Linear(32, 4), nn.Linear(32, 1)
        self.each = nn.ModuleList(nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 32)) for _ in range(4))
        self.conditioning = nn.Sequential(nn.SiLU(), nn.Linear(32, 64))
        self.by_hand = nn.Linear(32, 32)

    def forward(self, x):
        return x @ self.by_hand.weight.T + nn.functional.linear(x, self.by_hand.weight)


def test_a_users_own_model_is_judged_without_names():
    model = nn.Sequential(nn.Embedding(80, 32), nn.Linear(32, 32), Mixture(), Mixture(), nn.Linear(32, 80))
    fp8func.prepare(model, min_width=0, filter_fn=lambda _, name: name != "3.each.0.0")
    reasons = {
        "chooser": "it is a router or a gate",
        "mixer": "it is a router or a gate",
        "conditioning.1": "it is a modulation layer",
        "by_hand": "the model hands its weight to other code instead of calling it",
    }
    expected = {f"{block}.{name}": reason for block in "23" for name, reason in reasons.items()}
    others = {"1": "it is outside the model's repeated blocks", "3.each.0.0": "filter_fn refused it"}
    assert notes(model) == expected | others and kinds(model)["4"] == "head"


def test_without_blocks_all_but_the_last_layer_are_taken():
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 32))
    fp8func.prepare(model, min_width=16, filter_fn=lambda *_: True)
    assert notes(model) == {"0": "it is 8 wide, and min_width is 16", "4": "it is the model's last layer"}


def test_by_default_a_layer_must_be_768_wide():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(767, 768), nn.Linear(768, 768), nn.Linear(768, 4))
    assert notes(fp8func.prepare(model))["0"] == "it is 767 wide, and min_width is 768"
    assert kinds(model)["1"] == "float8"


def test_it_warns_when_it_converts_nothing_or_little():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.warns(UserWarning, match=r"converted nothing(.|\n)*1 left out, since it is 32 wide, and min_width is"):
        assert fp8func.prepare(model) is model
    with pytest.warns(UserWarning, match=r"converted nothing.*it has no nn\.Linear"):
        fp8func.prepare(nn.ReLU())
    with torch.device("meta"):
        falcon = hf("falcon", **TWO)()
    with pytest.warns(UserWarning, match="could not convert most.*FalconLinear has a forward method of its own"):
        fp8func.prepare(falcon)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "takes a torch.nn.Module, got str"),
        ({"recipe": "fast"}, ValueError, "fast"),
        ({"filter_fn": ["lm_head"]}, TypeError, "filter_fn must be a function"),
        ({"min_width": 1.5}, TypeError, "min_width must be an integer"),
        ({"min_width": -1}, ValueError, "min_width must be 0 or more"),
        ({"freeze": "yes"}, TypeError, "freeze must be True or False"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fp8func.prepare(**{"model": nn.Linear(2, 2)} | options)


@pytest.mark.filterwarnings("error:fp8func.convert left the experts")
def test_a_norm_with_a_gain_for_each_expert_is_no_stack_of_experts():
    class ExpertNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, 32))

    model = nn.ModuleDict({"experts": ExpertNorm(), "up": nn.Linear(32, 32), "down": nn.Linear(32, 32)})
    assert [row["name"] for row in describe(fp8func.prepare(model, min_width=0)).rows] == ["up", "down"]
