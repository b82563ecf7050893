"""Tiny models of any architecture, multimodal ones too, whose weights every float8 cast keeps exactly."""

import re

import safetensors.torch
import torch

# Whichever of these a config has. Most layers come out as multiples of 128.
_SIZES = {
    128: """hidden_size d_model embed_dim n_embd out_hidden_size word_embed_proj_dim embedding_size projection_dim
        output_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank vocab_size vocab_size_per_layer_input
        hidden_size_per_layer_input vision_output_dim projector_input_dim projector_output_dim output_proj_dims""",
    256: """intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner encoder_ffn_dim decoder_ffn_dim
        dense_intermediate_size""",
    64: """head_dim global_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim
        linear_value_head_dim max_position_embeddings mamba_d_head mamba_head_dim""",
    32: "image_size rotary_dim",
    8: "patch_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: """num_hidden_layers num_layers n_layer depth encoder_layers decoder_layers num_attention_heads num_heads n_head
        num_key_value_heads encoder_attention_heads decoder_attention_heads linear_num_key_heads
        linear_num_value_heads num_experts_per_tok top_k_experts moe_k""",
    1: "n_group n_groups topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type")

_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
_QWEN_VISION = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}

# The options of each: what makes the small sizes fit, and what the hub's configs have and vLLM asks for.
ARCHITECTURES = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {"num_key_value_heads": 1},
    "Phi3ForCausalLM": {"num_key_value_heads": 1},
    "BloomForCausalLM": {},
    "GPT2LMHeadModel": {},
    "GPTNeoXForCausalLM": {},
    "FalconH1ForCausalLM": {"mamba_d_ssm": 256},
    "Zamba2ForCausalLM": {},
    "MiniCPM3ForCausalLM": {},
    "WhisperForConditionalGeneration": {},
    "BertForSequenceClassification": {},
    "MixtralForCausalLM": {},
    "Qwen2MoeForCausalLM": {},
    "Qwen3MoeForCausalLM": {},
    "Qwen3NextForCausalLM": {},
    "DeepseekV3ForCausalLM": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "qk_rope_head_dim": 128},
    "GptOssForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "GraniteMoeHybridForCausalLM": {"layer_types": ["mamba", "attention"]},
    "Gemma4ForCausalLM": _GEMMA_EXPERTS,
    "Gemma3ForConditionalGeneration": {},
    "LlavaForConditionalGeneration": {},
    "LlavaOnevisionForConditionalGeneration": {},
    "PaliGemmaForConditionalGeneration": {},
    "Mistral3ForConditionalGeneration": {},
    "Qwen2_5_VLForConditionalGeneration": {"text_config": _ROPE},
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": _ROPE | {"norm_topk_prob": True, "moe_intermediate_size": 256},
        "vision_config": _QWEN_VISION,
    },
    "Qwen3_5ForCausalLM": {},
    "Qwen3_5MoeForConditionalGeneration": {},
}


def _shrunk(config, options):
    """The keywords that make a config small."""
    import transformers

    own = config.to_dict()
    small = {key: size for size, keys in _SIZES.items() for key in keys.split() if isinstance(own.get(key), int)}
    for key in _LISTS:
        if own.get(key):
            kinds = list(dict.fromkeys(own[key]))
            small[key] = [kinds[0], kinds[-1]]
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            small[key] = type(part)(**_shrunk(part, options.get(key, {})))
    return small | {key: value for key, value in options.items() if not (key in small and isinstance(value, dict))}


def tiny(name, **options):
    """The class of this name in bfloat16. `options` go to its config, and dicts among them to the config's parts."""
    import transformers

    cls = getattr(transformers, name)
    config = cls.config_class(**_shrunk(cls.config_class(), options))
    torch.manual_seed(0)
    model = cls._from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(_on_the_grid(parameter.shape))
    return model


def _on_the_grid(shape):
    """Small integers, times a power of two for each 128 x 128, so that neighbouring scales differ."""
    values = torch.randint(-7, 8, shape) / 1024
    if len(shape) in (2, 3):
        exponents = torch.randint(5, (*shape[:-2], *(-(-size // 128) for size in shape[-2:])))
        exponents = exponents.repeat_interleave(128, -2).repeat_interleave(128, -1)
        values *= 2.0 ** exponents[..., : shape[-2], : shape[-1]]
    return values


def weights_of(model, like):
    """Its values for each parameter of the unconverted model `like`. A frozen layer's are dequantized."""
    paths = (key.rpartition(".") for key, _ in like.named_parameters())
    return {f"{path}.{name}": getattr(model.get_submodule(path), name).clone() for path, _, name in paths}


def save_as_published(model, folder):
    """`save_pretrained`, but with the names and layouts of the hub's checkpoints, which are what vLLM reads."""
    model.save_pretrained(folder)
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()}
    if type(getattr(model.base_model, "vision_tower", None)).__name__ in ("CLIPVisionModel", "SiglipVisionModel"):
        tensors = {re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", k): t for k, t in tensors.items()}
    if model.config.model_type == "qwen3_vl_moe":
        tensors = {key: tensor.mT.contiguous() if ".experts." in key else tensor for key, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
