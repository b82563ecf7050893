"""Passes over high-precision tensors: the sums of `ops.routing.sum_rows_`, and a product with one number."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func.ops.tiles import Value, offsets


@triton.jit(do_not_specialize=["each"])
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


def sum_rows_(out: Tensor, x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, add: bool) -> Tensor:
    each, tensors = len(picks) // len(out), (t if t is None else t.contiguous() for t in (x, picks, ends, weights))
    terms = min(8, triton.next_power_of_2(each)) if ends is None else 4 if add else 8
    columns = 1024 if terms > 2 else 2048
    with torch.cuda.device_of(x):
        _sum_rows[(len(out) * triton.cdiv(x.shape[1], columns),)](out, *tensors, each, x.shape[1], add, terms, columns)
    return out


@triton.jit
def _scale(x: Value, factor: Value, out: Value, size: Value, IN_PLACE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    by = tl.load(factor).to(tl.float32)
    if by != 1 or not IN_PLACE:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, (tl.load(x + at, at < size).to(tl.float32) * by).to(out.dtype.element_ty), at < size)


def scale_(x: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """`out = x * factor`. In place, a factor of 1 costs next to nothing."""
    with torch.cuda.device_of(x):
        _scale[(triton.cdiv(x.numel(), 8192),)](x, factor, out, x.numel(), out is x, 8192, num_warps=8)
    return out
