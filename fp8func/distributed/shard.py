"""Cast one rank's rows of a weight to the bytes that a cast of the whole weight would give them."""

import functools

import torch
from torch import Tensor

from fp8func import _torch, ops, scaling
from fp8func.functional.plan import Maybe
from fp8func.ops import CastSpec
from fp8func.ops.spec import pad
from fp8func.recipe import TENSOR, Rule, family, resolve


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
def measure(shard: Tensor, key: str, offloaded: bool = False) -> Maybe:
    """The amax of a shard's finite elements; 0 if it has none. One offloaded to the CPU is no cause for a warning."""
    spec = _specs(key)[0]
    return ops.cast(shard, spec._replace(emulate=True) if offloaded else spec).report


def agree(shard: Tensor, key: str, scale: Maybe, initialized: Maybe, group: str) -> tuple[Maybe, ...]:
    """The whole weight's amax and one predicted scale, from one all-reduce.

    Without a group in `update_state` the ranks' states may differ, but their shards must share a scale.
    """
    amax = measure(shard, key)
    if scale is None:
        return _torch.all_reduce_max(amax.view(1), group), None, None
    amax, scale = _torch.all_reduce_max(torch.stack([amax, scaling.prediction(scale, initialized)]), group).unbind()
    return amax, scale, scale > 0


def cast_shard(
    shard: Tensor, key: str, rows: int, amax: Maybe, scale: Maybe, initialized: Maybe
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The shard's float8 bytes, padded to `rows`; their scale; and the amax if the recipe records it.

    `amax` is the whole weight's, or None for a static recipe. The bytes are uint8 because gloo refuses float8.
    """
    _, choose, write = _specs(key)
    if amax is not None:
        # A 1 x 1 matrix with the weight's amax gets the weight's scale, rounding and guard included.
        chosen = ops.cast(amax.view(1, 1), choose, (None, scale, initialized))
        amax, scale = chosen.report if choose.rule.kind == "delayed" else None, chosen.scale
    cast: Maybe = ops.cast(shard, write, (None, scale, None))
    data = pad(cast.data.view(torch.uint8), rows, shard.shape[1]).contiguous()
    return data, cast.scale if scale is None else scale, amax
