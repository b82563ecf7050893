"""Sums of chosen rows of a matrix, such as each token's sum over its copies."""

from typing import Any

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import library, support
from fp8func.ops.launch import launch
from fp8func.ops.routing.routes import UNBATCHED
from fp8func.ops.spec import ceil_div, power_of_two_from
from fp8func.ops.tiles import Value, jit, offsets, tl


@jit(do_not_specialize=["each"])
def _sum_rows(
    out: Value, x: Value, picks: Value, ends: Value, weights: Value, each: Value, columns: Value,
    ADD: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, COLUMNS)
    row, c = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    if ends is None:
        start, end = row * each, (row + 1) * each
    else:
        start, end = tl.load(ends + row - 1, row > 0, 0), tl.load(ends + row)
    out += row.to(tl.int64) * columns + c
    if end > start or not ADD:
        total = tl.load(out, c < columns).to(tl.float32) if ADD else tl.zeros((COLUMNS,), tl.float32)
        for first in range(start, end, TERMS):
            places = first + tl.arange(0, TERMS)
            some = tl.load(picks + places, places < end, -1)
            terms = tl.load(x + offsets(some, c, columns), (some >= 0)[:, None] & (c < columns)[None, :], 0.0)
            terms = terms.to(tl.float32)
            if weights is not None:
                terms *= tl.load(weights + places, some >= 0, 0.0).to(tl.float32)[:, None]
            total += tl.sum(terms, 0)
        tl.store(out, total.to(out.dtype.element_ty), c < columns)


@tracing.planned
def sum_by_kernel(
    add: bool, out: Tensor, x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None
) -> None:
    each = 0 if ends is not None else int(picks.shape[0] // out.shape[0])  # the number of terms in each sum
    columns = int(x.shape[1])
    terms = min(8, power_of_two_from(each)) if ends is None else 4 if add else 8  # loaded at a time
    width = 1024 if terms > 2 else 2048
    tensors = {"x": x, "picks": picks, "ends": ends, "weights": weights}
    launch(
        _sum_rows, out.shape[0] * ceil_div(columns, width), 4, out=out, each=each, columns=columns,
        ADD=add, TERMS=terms, COLUMNS=width, FUSE_MULTIPLY_ADD=True,
        **{name: None if tensor is None else tensor.contiguous() for name, tensor in tensors.items()},
    )  # fmt: skip


def _sum_by_reference(add: bool, out: Tensor, x: Tensor, picks: Tensor, ends: Tensor | None, weights: Any) -> None:
    if not (out.numel() and x.numel() and picks.numel()):
        if not add:
            out.zero_()
        return
    places, wide = torch.arange(len(picks), device=x.device), torch.promote_types(x.dtype, torch.float32)
    owners = places // (len(picks) // len(out)) if ends is None else torch.searchsorted(ends, places, right=True)
    terms = x[picks].to(wide) * (1 if weights is None else weights[:, None])
    sums = terms.new_zeros(len(out) + 1, x.shape[1]).index_add_(0, owners, terms.masked_fill_(picks[:, None] < 0, 0))
    (out.add_ if add else out.copy_)(sums[:-1])


def sum_rows_(out: Tensor, x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, add: bool) -> Tensor:
    """Set each row of `out` to a weighted sum of rows of `x`, or `add` the sum to it. The result is deterministic.

    `picks` lists the rows of all the sums, one sum after another; -1 adds nothing. `ends` says where in that list each
    sum ends. Without `ends`, all sums have the same number of terms.
    """
    if support.has_triton(x.device) and x.dtype != torch.float64 and out.numel() and x.numel() and picks.numel():
        sum_by_kernel(add, out, x, picks, ends, weights)
    else:
        tracing.call(_sum_by_reference, add, out, x, picks, ends, weights)
    return out


def _blank_sums(x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    return tracing.empty("sums", tracing.dense(((picks if ends is None else ends).shape[0], x.shape[1]), dtype), x)


def _run(x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = _blank_sums(x, picks, ends, weights, dtype)
    flat_weights = None if weights is None else weights.reshape(weights.numel())
    return sum_rows_(out, x, picks.reshape(picks.numel()), ends, flat_weights, False)


_registered = library.define(
    "sum_rows(Tensor x, Tensor picks, Tensor? ends, Tensor? weights, ScalarType dtype) -> Tensor",
    _run,
    _blank_sums,
    unbatched=UNBATCHED,
)


def sum_rows(x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`sum_rows_` into a new tensor. Without `ends`, each row of `picks` gives one sum."""
    run = _run if tracing.is_direct(x, picks, ends, weights) else _registered
    return run(x, picks, ends, weights, dtype)
