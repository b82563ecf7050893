"""Under the compiler, separate calls on one input can share its cast, as the layers of one call do.

The compiler cannot merge those casts itself, since each reads its own layer's state. Here the first is kept on the
traced tensor, and the others reuse it.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fp8func import compat, ops, tracing
from fp8func.ops import CastSpec, Operand, Scales, Source
from fp8func.stages.call import Call, Options
from fp8func.stages.linear import Linear

Casts = dict[Hashable, Operand]


@torch.compiler.allow_in_graph
def shared(x: Tensor) -> Tensor:
    """`x`, marked so that the plain layers that read it share their cast."""
    if compat.is_functionalized(x):
        vars(x).setdefault("fp8_casts", {})
    return x


def _cast_once(casts: Casts, version: Hashable, spec: CastSpec, source: Source, scales: Scales, *rest: Any) -> Operand:
    if not spec.rows:  # the backward pass casts what was saved
        return ops.cast(spec, source, scales, *rest)
    key = version, spec, scales.length
    if key not in casts:
        casts[key] = ops.cast(spec, source, scales, *rest)
        return casts[key]
    # Autograd ties each tensor to the one call that returned it, and no two states may share memory.
    cast = tracing.map_leaves(_detached, casts[key]._replace(source=None))
    renewed = cast.renewed and Scales._make(map(torch.clone, cast.renewed))
    return cast._replace(source=source, renewed=renewed)


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def stage_for(options: Options, call: Call) -> Linear | None:
    """The stage for a plain layer whose input is marked; None for any other call."""
    is_plain = len(call.layers) == 1 and options.producer == "plain" and not (options.routing or call.adapters)
    if not (is_plain and hasattr(call.x, "fp8_casts")) or compat.in_vmap():
        return None
    stage = Linear(options)
    cast = functools.partial(_cast_once, vars(call.x)["fp8_casts"], compat.versions([call.x]))
    stage.input.operators = stage.operators._replace(cast=cast)
    return stage
