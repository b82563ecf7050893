"""The kernels of `routes.py`. Each job takes two launches, where torch's sort and its small steps take twenty."""

from typing import Any

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops.launch import aligned, launch
from fp8func.ops.spec import allocate, ceil_div
from fp8func.ops.tiles import Value, clamped, finite_or_nan, jit, power_of_two_above, tl
from fp8func.ops.values import GROUP_ROWS, Route, Source
from fp8func.tracing import Buffer, dense

_BLOCK, _WARPS = 8192, 16


@jit
def _members(index: Value, places: Value, total: Value, count: Value) -> Value:
    """Which of the copies at `places` go to this program's group. Program `count` gets those that have no group."""
    keys = tl.load(index + places, places < total, 0).to(tl.int64)
    return (tl.where((keys >= 0) & (keys < count), keys, count) == tl.program_id(0)) & (places < total)


@jit(do_not_specialize=["count"])
def _count(source: Source, sizes: Value, total: Value, count: Value, BLOCK: tl.constexpr) -> None:
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, total, BLOCK):
        found += _members(source.x, first + tl.arange(0, BLOCK), total, count).to(tl.int32)
    tl.store(sizes + tl.program_id(0), tl.sum(found))


@jit(do_not_specialize=["count", "length"])
def _fill_slots(
    source: Source, sizes: Value, copies: Value, slots: Value, groups: Value, ends: Value,
    total: Value, count: Value, length: Value, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program fills one group's slots. It reads the whole index, which is small beside the group's matrices."""
    group, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    is_group, start = group < count, group * 0
    for first in range(0, group, BLOCK):
        start += tl.sum(tl.cdiv(tl.load(sizes + first + lanes, first + lanes < group, 0), ROWS)) * ROWS
    next_slot = start
    for first in range(0, total, BLOCK):
        places = first + lanes
        is_member = _members(source.x, places, total, count)
        ranks = next_slot + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(slots + places, tl.where(is_group, ranks, -1), is_member)
        tl.store(copies + ranks, places, is_member & is_group)
        next_slot += tl.sum((is_member & is_group).to(tl.int32))
    end = tl.where(is_group, tl.cdiv(next_slot, ROWS) * ROWS, length)
    for first in range(next_slot, end, BLOCK):
        tl.store(copies + first + lanes, -1, first + lanes < end)
    for first in range(start // ROWS, end // ROWS, BLOCK):
        tl.store(groups + first + lanes, tl.minimum(group, count - 1), first + lanes < end // ROWS)
    tl.store(ends + group, end, is_group)


def shapes(tokens: int, each: int, count: int) -> tuple[tuple[int, ...], ...]:
    """The shapes of a route's tensors, for `each` copies of each token and `count` groups."""
    padding = tracing.smaller(tokens * each, count) * (GROUP_ROWS - 1)
    tiles = tracing.larger((tokens * each + padding) // GROUP_ROWS, 1)
    return (tiles * GROUP_ROWS,), (tokens, each), (tiles,), (count,)


@tracing.planned
def route(count: int, index: Tensor) -> list[Tensor]:
    """The tensors of the `Route` that `routes.by_index` describes."""
    named = zip(Route._fields, shapes(index.shape[0], index.shape[1], count), strict=True)
    out = allocate({name: dense(shape, torch.int32) for name, shape in named}, index)
    shared = dict(
        source=Source(aligned(index)), sizes=tracing.empty("sizes", dense((count,), torch.int32), index),
        total=index.numel(), count=count, length=out["copies"].shape[0], ROWS=GROUP_ROWS, BLOCK=_BLOCK, **out,
    )  # fmt: skip
    launch(_count, count, _WARPS, **shared)
    launch(_fill_slots, count + 1, _WARPS, **shared)
    return list(out.values())


@jit
def _load_weights(source: Source, length: Value, BLOCK: tl.constexpr) -> tuple:
    """This program's slots, their weights, and the powers of two above those."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    copies = tl.load(source.picks + places, places < length, -1)
    weight = tl.load(source.x + copies, copies >= 0, 0.0).to(tl.float32)
    return places, weight, power_of_two_above(clamped(tl.maximum(tl.abs(finite_or_nan(weight)), 0.0)))


@jit
def _measure_weights(source: Source, tops: Value, length: Value, BLOCK: tl.constexpr) -> None:
    tl.store(tops + tl.program_id(0), tl.max(_load_weights(source, length, BLOCK)[2]))


@jit
def _split_weights(
    source: Source, tops: Value, rest: Value, factors: Value, scale: Value,
    length: Value, least: Value, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places, weight, sizes = _load_weights(source, length, BLOCK)
    largest = 0.0
    for first in range(0, tl.num_programs(0), BLOCK):
        some = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.max(tl.load(tops + some, some < tl.num_programs(0), 0.0)))
    factor = tl.maximum(tl.math.div_rn(sizes, largest), least)
    tl.store(factors + places, factor, places < length)
    tl.store(rest + places, tl.math.div_rn(weight, factor), places < length)
    if source.hidden_scale is not None:
        tl.store(scale, clamped(tl.load(source.hidden_scale) * largest), tl.program_id(0) == 0)


def split_layouts(copies: Tensor, scale: Tensor | None) -> tuple[Buffer, Buffer, Buffer | None]:
    return dense(copies.shape), dense(copies.shape), None if scale is None else dense(())


@tracing.planned
def split_weights(least: float, weights: Tensor, copies: Tensor, scale: Tensor | None) -> tuple[Any, ...]:
    names, length = ("rest", "factors", "scale"), copies.shape[0]
    layouts = zip(names, split_layouts(copies, scale), strict=True)
    out = allocate({name: layout for name, layout in layouts if layout is not None}, weights)
    programs = ceil_div(length, 1024)
    source = Source(aligned(weights), picks=aligned(copies), hidden_scale=scale)
    tops = tracing.empty("tops", dense((programs,)), weights)
    for kernel in (_measure_weights, _split_weights):
        launch(kernel, programs, 4, source=source, tops=tops, length=length, least=least, BLOCK=1024, **out)
    return tuple([out.get(name) for name in names])
