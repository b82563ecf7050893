"""Tiny transformers models with random weights, which need no download; and what a pass through one does."""

import collections
import contextlib
import copy
from unittest import mock

import torch
from torch import nn

import fp8func
from fp8func.runtime import eager, general

VOCABULARY = 80
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "ffn_dim": 48, "word_embed_proj_dim": 32, "rotary_dim": 8,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 4, "num_local_experts": 4,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    "q_lora_rank": 16, "kv_lora_rank": 16, "image_size": 16, "patch_size": 4,
    "d_ff": 48, "d_kv": 16, "num_decoder_layers": 2,
}  # fmt: skip


def build(kind, **options):
    """Its norms' weights and its biases are far from their initial values, and its logits far from uniform."""
    import transformers

    default = transformers.AutoConfig.for_model(kind)
    sizes = {key: value for key, value in _SIZES.items() if key in default.to_dict() or key in default.attribute_map}
    config = transformers.AutoConfig.for_model(kind, **{k: v for k, v in (sizes | options).items() if v is not ...})
    classes = {"vit": "ImageClassification", "bert": "MaskedLM", "t5": "Seq2SeqLM"}
    torch.manual_seed(0)
    model = getattr(transformers, "AutoModelFor" + classes.get(kind, "CausalLM")).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
            else:
                parameter.normal_(std=0.12)
    return model


def body(module, name):
    return "head" not in name and "embed_out" not in name and not name.endswith((".gate", "router"))


def pair(model, recipe=None, filter_fn=body):
    """A converted copy, and a fused one."""
    converted = fp8func.convert(copy.deepcopy(model), recipe, filter_fn=filter_fn)
    return converted, fp8func.fuse(copy.deepcopy(converted))


def batch(model=None, length=12, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    if model is not None and model.config.model_type == "vit":
        return {"pixel_values": torch.randn(3, 3, 16, 16, generator=generator), "labels": torch.tensor([0, 1, 1])}
    ids = torch.randint(3, VOCABULARY, (3, length), generator=generator).to(device)
    return {"input_ids": ids, "labels": torch.where(ids % 7 == 0, -100, ids)}


def gradient(model):
    """All parameters' as one vector. They are cleared."""
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return torch.cat(grads)


def results(model, inputs, call=None):
    """The loss, the logits, which may still be pending, and the gradient."""
    torch.manual_seed(1)
    output = (model if call is None else call)(**inputs)
    output.loss.backward()
    return output.loss.detach(), output.logits.detach(), gradient(model)


@contextlib.contextmanager
def watching_calls(note):
    """Shows `note` each call of a stage that runs or is traced."""

    def noting(function):
        def run(stage, call, *rest):
            note(call)
            return function(stage, call, *rest)

        return run

    with (
        mock.patch.object(eager, "run_eager", noting(eager.run_eager)),
        mock.patch.object(general, "run_general", noting(general.run_general)),
    ):
        yield


@contextlib.contextmanager
def stages():
    """Counts those calls, as "norm+3", "silu", "loss" and so on. A plain layer is "1"."""
    counts = collections.Counter()

    def count(call):
        name = "loss" if call.loss else call.activation or str(len(call.layers))
        counts[name if call.gain is None and not call.norm else "norm+" + name] += 1

    with watching_calls(count):
        yield counts


def head_gemms(function):
    """How many GEMMs of the head's size `function` runs. No other layer of these models has the vocabulary's size."""
    with torch.profiler.profile(with_flops=True, record_shapes=True) as profile:
        function()
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    shapes = [[shape for shape in event.input_shapes if len(shape) == 2][-2:] for event in products]
    sizes = [(*a, b[1]) for a, b in shapes]
    return sum(VOCABULARY in size and min(size) > 1 for size in sizes)


class Block(nn.Module):
    """A user's own transformer block."""

    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 48), nn.GELU(), nn.Linear(48, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        h = self.norm(x)
        x = x + self.out(nn.functional.scaled_dot_product_attention(self.q(h), self.k(h), self.v(h), is_causal=True))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """A user's own, which returns the loss and the logits."""

    def __init__(self, width=32):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.Sequential(Block(width), Block(width))

    def forward(self, ids, targets=None):
        logits = self.head(self.blocks(self.embedding(ids)))
        if targets is None:
            return logits
        shifted = logits[:, :-1].reshape(-1, VOCABULARY)
        return nn.functional.cross_entropy(shifted, targets[:, 1:].flatten(), label_smoothing=0.1), logits
