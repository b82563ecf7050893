"""Which of a model's converted layers a checkpoint can hold in float8, and under which names."""

import functools
import math
import re
from typing import Any

from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from fp8func.hf import vllm
from fp8func.hf.names import Stored, as_saved, experts_of, locate, module_of, one_by_one
from fp8func.hf.schemes import BLOCK, CHANNEL, COMPRESSED_BLOCK, Scheme
from fp8func.hf.source import Source
from fp8func.nn.convert import is_prepared_head
from fp8func.nn.experts import form_of, is_experts

_OTHER_SCHEME = '; scheme="channel" keeps them in float8'


class Layout:
    """How a model is stored in a scheme. Each dict here is keyed by the names of the model's own weights.

    `stored` has each weight's keys in the checkpoint. `float8` has the layers that are stored in float8, and
    `reasons` says why each of the other converted layers is not.
    """

    def __init__(self, source: Source, scheme: Scheme) -> None:
        self.source, self.model = source, source.skeleton
        self.model_type = self.model.config.model_type
        self.text_type = self.model.config.get_text_config(decoder=True).model_type
        self.scheme = COMPRESSED_BLOCK if scheme is BLOCK and self.model_type in vllm.COMPRESSED_BLOCKS else scheme
        self.stored = locate(self.model, as_saved(self.model, dict(source.expected)))
        self.linears = [module_of(key) for key in self.model.state_dict() if self._is_linear(key)]
        self.groups = list(vllm.merged_groups(self.model_type, self.linears).values())
        self.leading = {name for group in self.groups for name in group[:-1]}  # all but the last of each merged group
        self.body = set(self.model.base_model.modules())
        self.reasons = {key: reason for key in source.layers if (reason := self._reason(key))}
        while more := self._reasons_from_others():
            self.reasons |= more
        self.unstacked = [key for key in self.float8 if self.how(key) != "experts" and self.is_stack(key)]
        self.stored |= {key: Stored(one_by_one(key, len(source.expected[key])), "experts") for key in self.unstacked}

    @property
    def float8(self) -> dict[str, Any]:
        return {key: layer for key, layer in self.source.layers.items() if key not in self.reasons}

    def how(self, key: str) -> str:
        return self.stored[key].how if key in self.stored else "rearranged"

    def _like(self, key: str) -> Any:
        """The skeleton's tensor for this key, which has the weight's shape."""
        return getattr(self.model.get_submodule(module_of(key)), key.rpartition(".")[2], None)

    def _is_linear(self, key: str) -> bool:
        """Whether a key is a linear layer's weight. A router's counts too, since it is a linear layer to vLLM."""
        is_matrix = key.endswith(".weight") and self._like(key).ndim == 2
        return is_matrix and not isinstance(self.model.get_submodule(module_of(key)), nn.Embedding)

    def is_stack(self, key: str) -> bool:
        name = module_of(key)
        return ("experts" in name or is_experts(self.model.get_submodule(name))) and self._like(key).ndim == 3

    def _reason(self, key: str) -> str | None:
        """Why a layer cannot be stored in float8, whatever becomes of the others."""
        name = module_of(key)
        module = self.model.get_submodule(name)
        if self.is_stack(key):
            is_readable = self.how(key) == "experts" or self.text_type in vllm.UNSTACKED
            if not is_readable or form_of(module).is_transposed or form_of(module).has_bias:
                return "servers have no float8 layout for these experts"
            return None
        if type(module) is not nn.Linear:
            return f"transformers reads float8 weights only into nn.Linear, not into {type(module).__name__}"
        if self.how(key) != "whole":
            return "transformers cuts or joins their weights when it loads them, and would not do so to their scales"
        if self._is_head(module) or vllm.is_never_float8(self.model_type, name):
            return "vLLM reads such layers only in high precision"
        if module in self._towers:
            return "vLLM is known to read float8 only in this architecture's language model"
        if self.scheme is not CHANNEL and name.rpartition(".")[2] == vllm.REORDERED.get(self.model_type):
            return f"vLLM reorders their rows, which this scheme's scales do not allow{_OTHER_SCHEME}"
        if self.splits_a_block(key) and not self.ragged(key) and not self.is_as_loaded(key):
            return f"vLLM runs them as a merged layer whose parts are not whole blocks of 128 rows{_OTHER_SCHEME}"
        return None

    def _is_head(self, module: nn.Module) -> bool:
        return module is self.model.get_output_embeddings() or module not in self.body

    @functools.cached_property
    def _towers(self) -> set[nn.Module]:
        """A multimodal model's modules outside its language model, unless vLLM reads those in float8."""
        is_multimodal = {"vision_config", "audio_config"} & self.model.config.sub_configs.keys()
        if not is_multimodal or not self.model.can_generate() or self.model_type in vllm.FLOAT8_TOWERS:
            return set()
        return set(self.model.modules()) - set(self.model.get_decoder().modules())

    def is_as_loaded(self, key: str) -> bool:
        """Whether the layer came from a checkpoint in this scheme. It is then saved again at any size."""
        return getattr(self.source.layers[key], "fp8_scheme", None) == self.scheme.name

    def splits_a_block(self, key: str) -> bool:
        """Whether vLLM takes a layer for a merged one, or merges it with others, and a part ends inside a block."""
        if self.scheme.name != BLOCK.name or self.is_stack(key):
            return False
        rows, columns = self._like(key).shape
        name = module_of(key)
        kind = name.rpartition(".")[2]
        if kind in vllm.HALVED:
            return rows % 256 != 0
        if kind in vllm.QKV:
            queries = rows // 3 if rows == 3 * columns else self._query_width(columns)
            return queries % 128 != 0 or (rows - queries) % 256 != 0
        return rows % 128 != 0 and name in self.leading

    def _query_width(self, hidden_size: int) -> int:
        config = self.model.config.get_text_config(decoder=True)
        return config.num_attention_heads * config.head_dim if getattr(config, "head_dim", None) else hidden_size

    def _reasons_from_others(self) -> dict[str, str]:
        """The reasons for the layers that must be stored in high precision because certain other layers are."""
        float8 = self.float8
        found: dict[str, str] = {}
        for group in self.groups:
            keys = [f"{name}.weight" for name in group]
            if plain := [key for key in keys if key not in float8]:
                reason = self.reasons.get(plain[0], "vLLM merges them with a layer that is not converted")
                found |= {key: reason for key in keys if key in float8}
        if self.scheme is BLOCK:
            layers, experts = self.ignored()
            skipped = [*layers, *experts, *(self.model._keep_in_fp32_modules or ())]
            for key in float8:
                if not should_convert_module(module_of(key), skipped):
                    found[key] = f"transformers would take them for high-precision layers{_OTHER_SCHEME}"
        return found

    def ignored(self) -> tuple[list[str], list[str]]:
        """The layers and the experts in high precision, under the model's names and under the checkpoint's."""
        float8, layers, experts = self.float8, [], []
        for key in self.model.state_dict():
            if key in float8:
                continue
            saved = self.stored[key].keys if key in self.stored else []
            if self.is_stack(key):
                experts += [module_of(key), *filter(None, map(experts_of, saved[:1]))]
            elif self._is_linear(key):
                layers += [module_of(key), *map(module_of, saved)]
        return list(dict.fromkeys(layers)), list(dict.fromkeys(experts))

    def ragged(self, key: str) -> str | None:
        """The shape of a weight's stored matrices, if transformers would take the wrong block scales for them."""
        if self.scheme.name != BLOCK.name:
            return None
        *experts, rows, columns = self.source.expected[key].shape
        stored_rows = rows * math.prod(experts) // len(self.stored[key].keys)
        # transformers joins an expert's gate and up, which would then share a block.
        straddles = stored_rows % 128 and stored_rows < rows and rows > 128
        has_partial_block = any(size > 128 and size % 128 for size in (stored_rows, columns))
        return f"{stored_rows} x {columns}" if straddles or has_partial_block else None

    def notes(self) -> list[str]:
        """What the user must be told about the converted layers that are stored in high precision."""
        by_reason: dict[str, dict[str, None]] = {}
        for key, reason in self.reasons.items():
            if self.float8 and is_prepared_head(self.source.layers[key]):  # its logits were exact in training too
                continue
            by_reason.setdefault(reason, {})[re.sub(r"\.\d+(?=\.|$)", ".*", module_of(key))] = None
        lines = "".join(f"\n  {', '.join(names)}: {reason}" for reason, names in by_reason.items())
        rest = "" if self.float8 else ", which leaves none in float8"
        return [f"these converted layers are saved in high precision{rest}:{lines}"] if lines else []
