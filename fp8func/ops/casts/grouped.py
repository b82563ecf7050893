"""Casts for groups: of a stack of weights, and of tokens on their way into the slots of a `Route`."""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops.casts import operators
from fp8func.ops.spec import CastSpec, round_up
from fp8func.ops.values import NO_AMAXES, NO_SCALES, Amaxes, Float8, Operand, Route, Scales, Source, required
from fp8func.recipe import TENSOR, Rule


@tracing.step(lambda stack, height: tracing.dense((stack.shape[0], height, stack.shape[2]), stack.dtype))
def _padded(stack: Tensor, height: int) -> Tensor:
    return torch.nn.functional.pad(stack, (0, 0, 0, height - stack.shape[1])).contiguous()


def cast_stack(
    spec: CastSpec, source: Source, scales: Scales = NO_SCALES, earlier: Amaxes = NO_AMAXES, after: Tensor | None = None
) -> Operand:
    """Cast a stack of matrices. A tensorwise cast treats them as one tall matrix, so they share one scale."""
    stack = source.x
    if stack.stride(1) == 1 and stack.stride(2) != 1:  # for a transposed view, cast its base and swap the layouts
        cast = cast_stack(spec._replace(rows=spec.columns, columns=spec.rows), Source(stack.mT), scales, earlier, after)
        return cast._replace(rows=cast.columns, columns=cast.rows, source=source)
    if spec.rule.block != TENSOR:
        return operators.cast(spec, source, after=after)
    count, height = stack.shape[0], round_up(stack.shape[1], 16)
    padded = stack if height == stack.shape[1] else _padded(stack, height)
    cast = operators.cast(spec, Source(padded.reshape(count * height, stack.shape[2])), scales, earlier, after)
    rows, columns, width = cast.rows, cast.columns, round_up(stack.shape[2], 16)
    return cast._replace(
        rows=rows and Float8(rows.data.reshape(count, height, width), rows.scale),
        columns=columns and Float8(columns.data.reshape(width, count, height).transpose(0, 1), columns.scale),
        source=source,
    )


def cast(
    route: Route,
    spec: CastSpec,
    source: Source,
    scales: Scales = NO_SCALES,
    earlier: Amaxes = NO_AMAXES,
    after: Tensor | None = None,
) -> Operand:
    """`operators.cast` for experts. If the source has `picks`, its rows are gathered into the route's slots."""
    if source.picks is None:
        return (cast_stack if source.x.ndim == 3 else operators.cast)(spec, source, scales, earlier, after)
    if spec.rule.block != TENSOR or not route.is_shared(source.x):
        return operators.cast(spec._replace(producer="gathered"), source, scales, earlier, after)
    # Each token is cast once. A second cast, whose scale is 1, then copies its bytes to its slots.
    once = operators.cast(spec._replace(rows=True, columns=False), Source(source.x), scales, earlier, after)
    data, scale = required(once.rows)
    unit_scale = Rule("static", spec.rule.format, amax=spec.rule.largest)
    copying = CastSpec(unit_scale, spec.rows, spec.columns, emulate=spec.emulate, producer="gathered")
    rows, columns, *_ = operators.cast(copying, source._replace(x=data))
    return once._replace(
        rows=rows and Float8(rows.data, scale), columns=columns and Float8(columns.data, scale), source=source
    )
