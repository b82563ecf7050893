"""The serving formats: what each stores for a layer, and its `quantization_config`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from fp8func.recipe import TENSOR, Dynamic, Recipe, Rule

DTYPE = torch.float8_e4m3fn
INPUT_SCALE = "input_scale"


class Scheme(NamedTuple):
    name: str
    scale: str  # the name of a weight's scales
    cast: Recipe  # for a weight whose own recipe has other blocks or another format
    loaded: Recipe  # of the layers that are read from such a checkpoint

    @property
    def rule(self) -> Rule:
        return self.cast.rules[1]

    @property
    def has_input_scale(self) -> bool:
        return self.rule.block == TENSOR

    def fits(self, recipe: Recipe) -> bool:
        """Whether this recipe's cast of a weight can be stored as it is."""
        return (recipe.rules[1].block, recipe.rules[1].dtype) == (self.rule.block, DTYPE)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.rule.block == TENSOR:
            return (1,)
        return tuple(-(-size // extent) if extent else 1 for size, extent in zip(shape, self.rule.block, strict=True))


# compressed-tensors holds scales in the model's dtype, which only a power of two survives. A stored input scale
# becomes a guarded prediction, so that fine-tuning on other data is not clipped by it.
BLOCK = Scheme("block", "weight_scale_inv", Recipe.blockwise(), Recipe.blockwise())
CHANNEL = Scheme("channel", "weight_scale", Recipe.rowwise(), Recipe.rowwise())
PER_TENSOR = Scheme("tensor", "weight_scale", Recipe.dynamic(weight=Dynamic(power_of_two=True)), Recipe.delayed())
SCHEMES = {scheme.name: scheme for scheme in (BLOCK, CHANNEL, PER_TENSOR)}


def as_scheme(name: str) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(map(repr, SCHEMES))}, got {name!r}")
    return SCHEMES[name]


def _group(scheme: Scheme) -> dict[str, dict[str, Any]]:
    """compressed-tensors' presets FP8_DYNAMIC and FP8."""
    common, static = {"num_bits": 8, "type": "float", "symmetric": True}, scheme.has_input_scale
    return {
        "weights": common | {"strategy": scheme.name, "dynamic": False},
        "input_activations": common | {"strategy": "tensor" if static else "token", "dynamic": not static},
    }


def write_config(scheme: Scheme, layers: list[str], experts: list[str]) -> dict[str, Any]:
    """The `quantization_config` of a model in which these layers and experts stay in high precision."""
    if scheme is BLOCK:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(scheme.rule.block),
            "modules_to_not_convert": layers + experts,
            "ignored_layers": layers + experts,  # vLLM's name for it
        }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **_group(scheme)}},
        "ignore": layers + [f"re:{re.escape(name)}(\\..*)?$" for name in experts],  # vLLM asks about each expert
    }


def _unreadable(what: str) -> NoReturn:
    raise ValueError(
        f"load_quantized cannot read {what}. It reads the fp8 method with 128x128 scales, and compressed-tensors' "
        "FP8_DYNAMIC and FP8; load any other checkpoint with transformers' from_pretrained"
    )


def _is_like(group: Any, scheme: Scheme) -> bool:
    if not isinstance(group, dict) or group.get("output_activations"):
        return False
    return all(wanted.items() <= (group.get(part) or {}).items() for part, wanted in _group(scheme).items())


def read_config(config: dict[str, Any] | None) -> Scheme:
    """The scheme that a `quantization_config` describes."""
    if not config:
        _unreadable("a checkpoint without a quantization_config")
    if (method := config.get("quant_method")) == "fp8":
        wanted = {"weight_block_size": [128, 128], "activation_scheme": "dynamic", "fmt": "e4m3", "expert_dtype": "fp8"}
        for key, value in wanted.items():
            if (found := config.get(key, None if key == "weight_block_size" else value)) != value:
                _unreadable(f"the fp8 method with {key}={found!r}")
        return BLOCK
    if method != "compressed-tensors":
        _unreadable(f"the quantization method {method!r}")
    for key in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        if config.get(key):
            _unreadable(f"compressed-tensors with a {key}")
    if config.get("format") not in ("float-quantized", "naive-quantized"):
        _unreadable(f"compressed-tensors in the format {config.get('format')!r}")
    groups = config.get("config_groups") or {}
    for scheme in (CHANNEL, PER_TENSOR):
        if groups and all(_is_like(group, scheme) for group in groups.values()):
            return scheme
    _unreadable(f"compressed-tensors with config_groups={groups}")
