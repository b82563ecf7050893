"""Cast one rank's rows of a weight to the bytes that a cast of the whole weight would give them."""

import functools
import math

import torch
from torch import Tensor

from fp8func import compat, ops, scaling
from fp8func.ops import CastSpec, Float8, Scales, Source, required
from fp8func.ops.spec import pad
from fp8func.recipe import TENSOR, Rule, family, resolve
from fp8func.stages.call import as_tokens


@functools.cache
def recipe_obstacle(key: str) -> str | None:
    """Why a recipe's weight cannot be gathered as float8, or None."""
    recipe = resolve(key)
    if recipe.weight.block != TENSOR:
        return f"its weight has {family(recipe.weight.block)} scales"
    if recipe.higher_order or {"output", "grad_input"} & set(recipe.high_precision):
        return "its recipe's high_precision or higher_order needs the weight itself"
    return None


@functools.cache
def _specs(key: str) -> tuple[CastSpec, CastSpec, CastSpec]:
    """The casts that measure an amax, choose a scale, and write the data."""
    recipe = resolve(key)
    rule, emulate = recipe.weight, recipe.emulate
    return (
        CastSpec(Rule("dynamic", rule.format), report="amax", emulate=emulate),
        CastSpec(rule, report="amax", emulate=emulate),
        CastSpec(rule if rule.kind == "static" else rule.given(), rows=True, emulate=emulate),
    )


@torch.compiler.allow_in_graph
def measure(shard: Tensor, key: str, offloaded: bool = False) -> Tensor:
    """The amax of a shard's finite elements; 0 if it has none. One offloaded to the CPU is no cause for a warning."""
    spec = _specs(key)[0]
    return required(ops.cast(spec._replace(emulate=True) if offloaded else spec, Source(as_tokens(shard))).seen)


def agree(shard: Tensor, key: str, scales: Scales, group: str) -> Tensor | None:
    """The whole weight's amax and, if it is delayed, one predicted scale, from one all-reduce; None if it is static.

    Without a group in `update_state` the ranks' states may differ, but their shards must share a scale.
    """
    if resolve(key).weight.kind == "static":
        return None
    amax = measure(shard, key)
    if scales.scale is None:
        return compat.all_reduce_max(amax.view(1), group)
    return compat.all_reduce_max(
        torch.stack([amax, scaling.prediction(scales.scale, required(scales.initialized))]), group
    )


def cast_shard(shard: Tensor, key: str, rows: int, agreed: Tensor | None) -> tuple[Float8, Tensor | None]:
    """The shard's cast, padded to `rows`; and the amax if the recipe records it.

    The data are uint8 because gloo refuses float8.
    """
    (_, choose, write), scale, amax = _specs(key), None, None
    if agreed is not None:
        # A 1 x 1 matrix with the weight's amax gets the weight's scale, rounding and guard included.
        delayed = choose.rule.kind == "delayed"
        predicted = Scales(None, agreed[1], agreed[1] > 0) if delayed else Scales()
        chosen = ops.cast(choose, Source(agreed[None, :1]), predicted)
        scale, amax = chosen.scale, chosen.seen if delayed else None
    cast = required(ops.cast(write, Source(as_tokens(shard)), Scales(None, scale)).rows)
    data = pad(cast.data.view(torch.uint8), rows * math.prod(shard.shape[1:-1]), shard.shape[-1]).contiguous()
    return Float8(data.view(rows, *shard.shape[1:]), cast.scale), amax
