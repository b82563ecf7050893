"""Repeat the heads of keys and values to match the queries', and convert all three to one dtype, in one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import compat, tracing
from fp8func.ops.attention import heads
from fp8func.ops.attention.heads import places, rows_of
from fp8func.ops.launch import launch
from fp8func.ops.spec import ceil_div, power_of_two_from
from fp8func.ops.tiles import Value, jit, tl

_ELEMENTS = 4 * heads.ELEMENTS  # the number in one tile


class Target(NamedTuple):
    """The number of heads, the dtype and the layout that one tensor is to get."""

    heads: int
    dtype: torch.dtype
    by_token: bool


def reference(x: Tensor, target: Target) -> Tensor:
    """Repeat each head to get more heads. To get fewer, add up neighbouring heads, which is the backward pass."""
    if target.heads >= x.shape[1]:
        return x.repeat_interleave(target.heads // x.shape[1], 1).to(target.dtype)
    return x.unflatten(1, (target.heads, -1)).sum(2, dtype=torch.float32).to(target.dtype)


@jit(do_not_specialize=["batches", "length"])
def _regroup(
    x: Value, x_strides: Value, out: Value, out_strides: Value, batches: Value, length: Value,
    X_HEADS: tl.constexpr, OUT_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The pointers, the strides and the numbers of heads are tuples, with an entry for each tensor."""
    tile, c = tl.program_id(0), tl.arange(0, COLUMNS)
    for i in tl.static_range(len(x)):
        tiles = tl.cdiv(batches * length * OUT_HEADS[i], ROWS)
        if (tile >= 0) & (tile < tiles):
            batch, head, position = rows_of(tile, length, OUT_HEADS[i], ROWS)
            mask = (batch < batches)[:, None] & (c < WIDTH)[None, :]
            first = x[i] + places(x_strides[i], batch, head * X_HEADS[i] // OUT_HEADS[i], position, c)
            total = tl.load(first, mask).to(tl.float32)
            for _ in tl.static_range(1, X_HEADS[i] // OUT_HEADS[i]):
                first += x_strides[i][1]
                total += tl.load(first, mask).to(tl.float32)
            tl.store(out[i] + places(out_strides[i], batch, head, position, c), total.to(out[i].dtype.element_ty), mask)
        tile -= tiles


def _suits(x: Tensor, first: Tensor, target: Target) -> bool:
    if not heads.suits_kernels(x) or x.device != first.device or not x.numel():
        return False
    is_alike = (x.shape[0], *x.shape[2:]) == (first.shape[0], *first.shape[2:])
    fewer, more = sorted([target.heads, int(x.shape[1])])
    return is_alike and more % fewer == 0


@tracing.planned
def _by_kernel(targets: tuple[Target, ...], given: Sequence[Tensor]) -> tuple[list[Tensor], tuple[Target, ...]] | None:
    """The new tensors, and the targets for their gradients; or None, if the kernel does not take the tensors."""
    if not all(_suits(x, given[0], target) for x, target in zip(given, targets, strict=True)):
        return None
    batches, length, width = given[0].shape[0], given[0].shape[2], int(given[0].shape[3])
    layouts = [heads.layout((batches, each.heads, length, width), each.dtype, each.by_token) for each in targets]
    outs = [tracing.empty("regrouped", layout, given[0]) for layout in layouts]
    columns = power_of_two_from(width)
    tiles = sum(ceil_div(batches * length * each.heads, _ELEMENTS // columns) for each in targets)
    launch(
        _regroup, tiles, 4, x=tuple(given), x_strides=tuple([x.stride() for x in given]),
        out=tuple(outs), out_strides=tuple([out.stride() for out in outs]), batches=batches, length=length,
        X_HEADS=tuple([x.shape[1] for x in given]), OUT_HEADS=tuple([each.heads for each in targets]),
        WIDTH=width, ROWS=_ELEMENTS // columns, COLUMNS=columns,
    )  # fmt: skip
    return outs, tuple([Target(int(x.shape[1]), x.dtype, heads.is_by_token(x)) for x in given])


class _Attach(torch.autograd.Function):
    """Connects the new tensors, which are computed already, to the given ones in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, outcome: tuple[list[Tensor], tuple[Target, ...]], *given: Tensor) -> tuple[Tensor, ...]:
        outs, ctx.targets = outcome
        ctx.set_materialize_grads(False)
        if False in ctx.needs_input_grad[1:]:
            ctx.mark_non_differentiable(*[out for out, x in zip(outs, given, strict=True) if not x.requires_grad])
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        is_usual = not torch.is_grad_enabled() and compat.is_direct(*grads)
        if is_usual and (outcome := _by_kernel(ctx.targets, grads)) is not None:
            return None, *outcome[0]
        pairs = zip(grads, ctx.targets, strict=True)
        return None, *[None if grad is None else reference(grad, target) for grad, target in pairs]


_attach = compat.eager_apply(_Attach)


def repeat_heads(given: tuple[Tensor, ...], targets: tuple[Target, ...]) -> tuple[Tensor, ...] | None:
    """`reference` of each tensor and its target; or None, if the kernel does not take such tensors."""
    outcome = _by_kernel(targets, given)
    return None if outcome is None else _attach(outcome, *given)
