"""Cast one rank's rows of a weight to the bytes that a cast of the whole weight would give them.

First the ranks settle on the weight's *statistics*: a vector of its scale and, if the recipe records that, its amax.
"""

import functools
import math

import torch
from torch import Tensor

from fp8func import compat, ops, tracing
from fp8func.ops import CastSpec, Scales, Source, required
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


def _amax(options: tuple[str, bool, torch.Size], shard: Tensor) -> Tensor:
    key, offloaded, _ = options
    tracing.pin(shard)
    recipe = resolve(key)
    spec = CastSpec(Rule("dynamic", recipe.weight.format), report="amax", emulate=recipe.emulate or offloaded)
    return required(ops.cast(spec, Source(as_tokens(shard))).seen)


@tracing.step(lambda scale, amax: tracing.dense((*scale.shape, 2)))
def _side_by_side(scale: Tensor, amax: Tensor) -> Tensor:
    return torch.stack([scale, amax], -1)


def _statistics(key: str, matrices: Tensor, scales: Scales) -> Tensor:
    """Each matrix's statistics, as a cast of it would find them: after rounding to bfloat16, and after the guard."""
    recipe = resolve(key)
    report = "amax" if recipe.weight.kind == "delayed" else ""
    cast = ops.cast(CastSpec(recipe.weight, report=report, emulate=recipe.emulate), Source(matrices), scales)
    scale = required(cast.scale)
    return scale.reshape(*scale.shape, 1) if cast.seen is None else _side_by_side(scale, cast.seen)


def _proposal(options: tuple[str, torch.Size], shard: Tensor, scale: Tensor | None, known: Tensor | None) -> Tensor:
    """The statistics that this shard would get if it were the whole weight."""
    tracing.pin(shard)
    return _statistics(options[0], as_tokens(shard), Scales(None, scale, known))


@tracing.step(lambda data, rows, columns: tracing.dense((rows, columns), data.dtype))
def _resized(data: Tensor, rows: int, columns: int) -> Tensor:
    return pad(data, rows, columns).contiguous()


def _bytes(options: tuple[str, int, torch.Size], shard: Tensor, statistics: Tensor | None) -> tuple[Tensor, Tensor]:
    """What `cast_shard` returns. The options are the recipe's key, the rows to pad to, and the shard's shape."""
    key, rows, shape = options
    tracing.pin((shard, statistics))
    recipe = resolve(key)
    rule, scale = (recipe.weight, None) if statistics is None else (recipe.weight.given(), statistics[0])
    spec = CastSpec(rule, rows=True, emulate=recipe.emulate)
    cast = required(ops.cast(spec, Source(as_tokens(shard)), Scales(None, scale)).rows)
    data, size = cast.data.view(torch.uint8), (rows * math.prod(shape[1:-1]), shape[-1])
    data = data if data.shape == size else _resized(data, *size)
    data = data if len(shape) == 2 else data.reshape(rows, *shape[1:])
    return data, cast.scale.reshape(1) if statistics is None else statistics


# The options include the shard's shape, so that a call need not try the plans of the model's other shapes first.
_planned_amax = tracing.planned(_amax)
_planned_proposal = tracing.planned(_proposal)
_planned_bytes = tracing.planned(_bytes)


@torch.compiler.allow_in_graph
def measure(shard: Tensor, key: str, offloaded: bool = False) -> Tensor:
    """The amax of a shard's finite elements; 0 if it has none. An `offloaded` shard gives no warning of emulation."""
    return (_planned_amax if compat.is_plain(shard) else _amax)((key, offloaded, shard.shape), shard)


@torch.compiler.allow_in_graph
def statistics_from(amaxes: Tensor, predictions: Tensor | None, key: str) -> Tensor:
    """Several whole weights' statistics, a row for each. A prediction of 0 means that a weight has none."""
    scales = Scales() if predictions is None else Scales(None, predictions, predictions > 0)
    return _statistics(key, amaxes[:, None, None], scales)  # a 1 x 1 matrix with a weight's amax gets its scale


def agree(shard: Tensor, key: str, scale: Tensor | None, initialized: Tensor | None, group: str) -> Tensor | None:
    """The whole weight's statistics, from one all-reduce; None if it is static.

    Each rank proposes its own shard's. A smaller amax never gets a larger scale, so the largest proposal is what the
    whole weight would get. If the ranks' states differ, it is still a scale that the guard would accept.
    """
    if resolve(key).weight.kind == "static":
        return None
    propose = _planned_proposal if compat.is_plain(shard, scale, initialized) else _proposal
    return compat.all_reduce_max(propose((key, shard.shape), shard, scale, initialized), group)


def cast_shard(shard: Tensor, key: str, rows: int, statistics: Tensor | None) -> tuple[Tensor, Tensor]:
    """The shard's cast, padded to `rows`, and the weight's statistics. Only a static weight comes with None for them.

    The data are uint8 because gloo refuses float8.
    """
    write = _planned_bytes if compat.is_plain(shard, statistics) else _bytes
    return write((key, rows, shard.shape), shard, statistics)


def scale_and_amax(statistics: Tensor) -> tuple[Tensor, Tensor | None]:
    return statistics[0], statistics[1] if len(statistics) > 1 else None
