"""transformers' language models as workloads, with random weights and random tokens."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fp8func.cli.bench.harness import Bench, require
from fp8func.cli.bench.training import Workload, seeded

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B = _LLAMA | {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True,
}  # fmt: skip
LLAMA_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8}
QWEN3_MOE = {
    "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768,
    "num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
}  # fmt: skip
_TINY = {
    "vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16,
    "num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 16, "num_experts": 8,
}  # fmt: skip


class LanguageModel(Workload):
    """A step is `microbatches` batches of tokens, each of this `shape` and with no padding."""

    def __init__(
        self,
        bench: Bench,
        options: dict[str, Any],
        shape: tuple[int, int],
        microbatches: int = 1,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        require("a language model", "transformers")
        import transformers

        if not bench.full_size:
            options = options | _TINY
            shape = (2, 16)
        config = transformers.AutoConfig.for_model(**options, use_cache=False)
        with seeded(bench):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
            tokens = [torch.randint(config.vocab_size, shape) for _ in range(microbatches)]
        if config.model_type == "qwen3_moe":
            model.set_experts_implementation("grouped_mm")
        super().__init__(bench, model, [{"input_ids": ids, "labels": ids} for ids in tokens])

    def blocks(self, model: Any) -> nn.ModuleList:
        return model.model.layers

    def checked(self, model: Any) -> AbstractContextManager[list[Tensor]]:
        first, last = model.model.layers[0], model.model.layers[-1]
        return nullcontext([model.model.norm.weight, last.self_attn.o_proj.weight, first.self_attn.v_proj.weight])


class LanguageJob(LanguageModel):
    """Our entries keep `prepare`'s own loss, also when their blocks are compiled."""

    def compile_loss(self, model: Any, kind: str) -> None:
        if kind == "fused":
            return
        # With None, only the sizes that change become dynamic. True would also hide the vocabulary's from the compiler.
        options: dict[str, Any] = self.bench.compiler_options | {"dynamic": None if self.dynamic else False}
        model.loss_function = torch.compile(model.loss_function, **options)
