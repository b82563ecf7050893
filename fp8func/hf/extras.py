"""What a checkpoint holds beside its model, such as DeepSeek's prediction layers. It is kept for the next save."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func.hf.names import experts_of, module_of
from fp8func.hf.schemes import DTYPE, Scheme, read_config

ATTRIBUTE = "fp8_extras"  # the attribute in which a model from `load_quantized` keeps its `Extras`

# The settings that only describe how the weights are stored. Each save writes its own.
_LAYOUT = (
    "quant_method", "fmt", "activation_scheme", "weight_block_size", "expert_dtype", "modules_to_not_convert",
    "ignored_layers", "format", "quantization_status", "config_groups", "ignore", "global_compression_ratio", "version",
)  # fmt: skip


class Extras(NamedTuple):
    tensors: dict[str, Tensor]  # the tensors that the model has no place for, in host memory
    settings: dict[str, Any]  # the checkpoint's `quantization_config`

    def tensors_for(self, scheme: Scheme) -> tuple[dict[str, Tensor], list[str]]:
        """The tensors that a checkpoint in this scheme can hold, and a note on the others."""
        weights = {module_of(key) for key, tensor in self.tensors.items() if tensor.dtype == DTYPE}
        if not weights:
            return self.tensors, []
        old = read_config(self.settings)
        if old.name == scheme.name:
            scales = {f"{name}.{old.scale}": f"{name}.{scheme.scale}" for name in weights}
            return {scales.get(key, key): tensor for key, tensor in self.tensors.items()}, []
        return {}, [
            f"the loaded checkpoint's {len(self.tensors)} extra tensors, such as {min(self.tensors)}, are dropped, "
            f'since they are in another scheme; to keep them, save with scheme="{old.name}"'
        ]

    def added_to(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], list[str]]:
        """A new `quantization_config` with the old settings that hold for these tensors, and a note on the others."""
        own = {key: value for key, value in self.settings.items() if key not in _LAYOUT and value}
        kept = dict(own) if self.settings.get("quant_method") == config["quant_method"] else {}
        if kept.get("scale_fmt") == "ue8m0" and not _has_powers_of_two(tensors):
            del kept["scale_fmt"]
        dropped = ", ".join(f"{key}={value!r}" for key, value in own.items() if key not in kept)
        note = f"these settings of the loaded checkpoint do not hold for the new one, and are dropped: {dropped}"
        return kept | config, [note] if dropped else []


def _has_powers_of_two(tensors: dict[str, Tensor]) -> bool:
    scales = (tensor.float() for key, tensor in tensors.items() if key.endswith(".weight_scale_inv"))
    return all((torch.frexp(scale).mantissa == 0.5).all() for scale in scales)


def high_precision_modules(tensors: dict[str, Tensor]) -> tuple[list[str], list[str]]:
    """The layers and the modules of experts that these stored tensors have in high precision."""
    layers, experts = [], []
    for key, tensor in tensors.items():
        is_weight = key.endswith((".weight", "_proj")) and tensor.ndim in (2, 3)
        if is_weight and tensor.dtype != DTYPE:
            if owner := experts_of(key):
                experts.append(owner)
            elif tensor.ndim == 2:
                layers.append(module_of(key))
    return layers, list(dict.fromkeys(experts))
