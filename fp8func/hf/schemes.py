"""The serving formats: what each stores for a layer, and its `quantization_config`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from fp8func.nn.frozen_weight import count_blocks
from fp8func.recipe import TENSOR, Dynamic, Recipe, Rule

DTYPE = torch.float8_e4m3fn
INPUT_SCALE = "input_scale"


class Scheme(NamedTuple):
    name: str
    method: str  # its `quant_method`
    scale: str  # the name of a weight's scales
    cast: Recipe  # casts a weight whose own recipe has other blocks or another format
    loaded: Recipe  # the recipe of the layers that are read from such a checkpoint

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
        return count_blocks(shape, self.rule.block)


# Weights are cast to power-of-two scales, for two reasons. compressed-tensors rounds scales to the model's dtype, which
# changes any other scale, and vLLM casts blocks again unless their scales are powers of two.
# A stored input scale is loaded as a guarded prediction, so that it does not clip the inputs of a later fine-tune.
_COMPRESSED = "compressed-tensors"
_BLOCKS = Recipe.blockwise(weight=Dynamic(granularity=(128, 128), power_of_two=True))
_ONE_SCALE = Recipe.dynamic(weight=Dynamic(power_of_two=True))
BLOCK = Scheme("block", "fp8", "weight_scale_inv", _BLOCKS, Recipe.blockwise())
COMPRESSED_BLOCK = BLOCK._replace(method=_COMPRESSED, scale="weight_scale")
CHANNEL = Scheme("channel", _COMPRESSED, "weight_scale", Recipe.rowwise(), Recipe.rowwise())
PER_TENSOR = Scheme("tensor", _COMPRESSED, "weight_scale", _ONE_SCALE, Recipe.delayed())
SCHEMES = {scheme.name: scheme for scheme in (BLOCK, CHANNEL, PER_TENSOR)}


def as_scheme(name: str) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(map(repr, SCHEMES))}, got {name!r}")
    return SCHEMES[name]


def _group(scheme: Scheme) -> dict[str, dict[str, Any]]:
    """compressed-tensors' presets FP8_BLOCK, FP8_DYNAMIC and FP8."""
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = common | {"strategy": scheme.name, "dynamic": False}
    inputs = common | {"strategy": "token", "dynamic": True}
    if scheme.name == BLOCK.name:
        weights |= {"block_structure": [128, 128]}
        inputs |= {"strategy": "group", "group_size": 128}
    elif scheme.has_input_scale:
        inputs |= {"strategy": "tensor", "dynamic": False}
    return {"weights": weights, "input_activations": inputs}


def write_config(scheme: Scheme, ignored: list[str], ignored_in_vllm: list[str]) -> dict[str, Any]:
    """The `quantization_config` of a model in which these modules stay in high precision."""
    if scheme.method == BLOCK.method:
        return {
            "quant_method": scheme.method,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(scheme.rule.block),
            "modules_to_not_convert": ignored,
            "ignored_layers": ignored_in_vllm,
        }
    return {
        "quant_method": scheme.method,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **_group(scheme)}},
        "ignore": list(dict.fromkeys(ignored + ignored_in_vllm)),
    }


def _unreadable(what: str, method: str | None) -> NoReturn:
    # transformers loads the float8 weights of other methods without their scales, and raises no error.
    advice = "start from the high-precision model, since from_pretrained may load this one without its scales"
    if method in ("awq", "bitsandbytes", "gptq", "mxfp4", _COMPRESSED):
        advice = "load this one with transformers' from_pretrained"
    raise ValueError(
        f"load_quantized cannot read {what}. It reads the fp8 method with 128x128 scales, and compressed-tensors' "
        f"FP8_BLOCK, FP8_DYNAMIC and FP8; {advice}"
    )


def _is_like(group: Any, scheme: Scheme) -> bool:
    if not isinstance(group, dict) or group.get("output_activations"):
        return False
    return all(wanted.items() <= (group.get(part) or {}).items() for part, wanted in _group(scheme).items())


def read_config(config: dict[str, Any] | None) -> Scheme:
    """The scheme that a `quantization_config` describes."""
    if not config:
        _unreadable("float8 weights without a quantization_config", None)
    if (method := config.get("quant_method")) == BLOCK.method:
        wanted = {"weight_block_size": [128, 128], "activation_scheme": "dynamic", "fmt": "e4m3", "expert_dtype": "fp8"}
        for key, value in wanted.items():
            if (found := config.get(key, None if key == "weight_block_size" else value)) != value:
                _unreadable(f"the fp8 method with {key}={found!r}", method)
        # With this setting the scales are powers of two, and a merged adapter must leave them so.
        return BLOCK._replace(loaded=_BLOCKS) if config.get("scale_fmt") == "ue8m0" else BLOCK
    if method != _COMPRESSED:
        _unreadable(f"the quantization method {method!r}", method)
    for key in ("kv_cache_scheme", "transform_config"):
        if config.get(key):
            _unreadable(f"compressed-tensors with a {key}", method)
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _unreadable(f"compressed-tensors with a sparsity_config in the format {sparsity!r}", method)
    if config.get("format") not in ("float-quantized", "naive-quantized"):
        _unreadable(f"compressed-tensors in the format {config.get('format')!r}", method)
    groups = config.get("config_groups") or {}
    for scheme in (COMPRESSED_BLOCK, CHANNEL, PER_TENSOR):
        if groups and all(_is_like(group, scheme) for group in groups.values()):
            return scheme
    _unreadable(f"compressed-tensors with config_groups={groups}", method)
