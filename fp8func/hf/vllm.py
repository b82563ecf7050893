"""What vLLM's models expect of a float8 checkpoint. tests/hf/test_vllm.py checks this against its loader."""

import re
from typing import Any

# vLLM builds these in high precision, whatever the checkpoint's config says.
_NEVER_FLOAT8 = (
    "gate", "router", "shared_expert_gate", "weights_proj", "eh_proj", "head", "pooler", "merging_layer",
    "text_projection", "visual_projection", "multi_modal_projector.linear",
)  # fmt: skip

# vLLM asks about these under one name for all layers, so a checkpoint can ignore only all of them.
_ONE_NAME = {"minicpm3": "q_a_proj", "zamba2": "shared_transformer"}

# The multimodal models in which vLLM reads float8 outside the language model too. In most others it does not.
FLOAT8_TOWERS = (
    "gemma3", "gemma4", "glm4v", "idefics3", "llava", "llava_next", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl",
    "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "smolvlm",
)  # fmt: skip

# The name of each layer that vLLM merges from siblings, and those siblings in their order there.
_MERGED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("qkv_gate_proj", ("q_proj", "k_proj", "v_proj", "gate_proj")),
    ("proj", ("q_proj", "k_proj", "v_proj_current", "v_proj_delayed")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("w13", ("w1", "w3")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
)
_ONLY_IN = {"qkv_gate_proj": "beam", "proj": "zaya"}  # other models have such siblings, and keep them apart

# Single layers that vLLM treats as merged ones: of two halves, or of the queries, keys and values.
HALVED = ("gate_up_proj", "in_proj_ba", "input_linear")
QKV = ("qkv_proj", "qkv", "query_key_value", "c_attn", "Wqkv")

# vLLM reorders these layers' rows while it loads, and their scales too. That works only with a scale for each row.
REORDERED = {"bloom": "query_key_value"}

# In these models vLLM renames the fp8 method's block scales and then cannot load them, so compressed-tensors is used.
COMPRESSED_BLOCKS = ("mistral3",)

# In these models vLLM has no name for stored input scales.
NO_INPUT_SCALES = ("embedding_gemma2",)

# In these models, no name in the config can tell vLLM that a layer of the language model is in high precision.
NO_IGNORING = ("paddleocr_vl",)

# transformers stores these models' experts as stacks. vLLM reads float8 experts one by one.
UNSTACKED = ("gemma4_text", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared", "qwen3_vl_moe_text")

# vLLM expects these models' high-precision stacks transposed, as they were published.
TRANSPOSED = ("qwen3_vl_moe_text",)

# The names by which vLLM asks whether a layer is ignored, where they are not the checkpoint's. It builds any layer that
# it does not find in float8, and then loads high-precision weights into it, without scales and without an error.
_BERT = ((r"attention\.self\.", "attention.output."), (r"^roberta\.", "bert."), (r"^(?=encoder\.)", "model."))
_ALIASES = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "blip-2": ((r"^vision_model", ""),),
    "colpali": ((r"^.*language_model\.(model\.)?", "model."),),
    "falcon_h1": ((r"\.self_attn\.", "."),),
    "gemma3_text": ((r"^(?=layers\.)", "."),),
    "gemma3n_text": ((r"^model\.(language_model\.)?", "model.self_decoder."),),
    "glm4v": ((r"\.qkv$", ".qkv_proj"),),
    "glm4v_moe": ((r"\.qkv$", ".qkv_proj"),),
    "glm_ocr": ((r"\.qkv$", ".qkv_proj"),),
    "granitemoehybrid": ((r"\.mamba\.", ".mixer."),),
    "minicpm3": ((r".*\.q_a_proj$", ""),),
    "modernbert": ((r"^(?=layers\.)", ".encoder_layer."), (r"^model\.", "modernbert.encoder_layer.")),
    "paligemma": ((r"^language_model\.", ""),),
    "whisper": (
        (r"^model(\.\w+\.layers\.\d+)", r"\1.layers"),
        (r"\.fc", ".mlp.fc"),
        (r"encoder_attn\.k_", "encoder_attn.kv_"),
    ),
    "zamba2": ((r"layers\.\d+\.shared_transformer\.(self_attn\.)?", ""), (r"\.0$", ".A"), (r"\.1$", ".B")),
}


def is_never_float8(model_type: str, name: str) -> bool:
    return any(f".{part}." in f".{name}." for part in (*_NEVER_FLOAT8, _ONE_NAME.get(model_type)) if part)


def merged_groups(model_type: str, names: list[str]) -> dict[str, list[str]]:
    """The groups among these layers that vLLM runs as one layer, by that layer's name."""
    known, groups = set(names), {}
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in names):
        for merged, parts in _MERGED:
            members = [f"{parent}.{part}" for part in parts if f"{parent}.{part}" in known]
            if len(members) > 1 and _ONLY_IN.get(merged, model_type) == model_type:
                groups[f"{parent}.{merged}"] = members
    return groups


def _renumbered(config: Any, name: str) -> str:
    """vLLM's name for a Mamba layer. In some hybrid models it numbers those after all the attention layers."""
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(?:mamba_decoder\.)?(mamba\.\w+|linear)", name):
        index, layer = int(match[1]), match[2].replace("mamba.", "mixer.")
        if config.model_type == "falcon_h1":
            return f"model.{config.num_hidden_layers + index}.{layer}"
        if config.model_type == "zamba2":
            return f"{len(config.hybrid_layer_ids) + index}.{layer}"
    return name


def aliases(config: Any, names: list[str]) -> list[str]:
    """These layers' names, and every other by which vLLM may ask about them."""
    names = [*names, *merged_groups(config.model_type, names), *(_renumbered(config, name) for name in names)]
    for pattern, replacement in _ALIASES.get(config.model_type, ()):
        names += [re.sub(pattern, replacement, name) for name in names]
    return list(dict.fromkeys(names))
