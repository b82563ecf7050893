"""The kernels of `ops.routing`. They take two launches each, where torch's sort and its small steps take twenty."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func.ops.kernels.launch import Launch, aligned, bind, shared_kernels
from fp8func.ops.spec import dense
from fp8func.ops.tiles import Value, clamped, finite_or_nan, power_of_two_above
from fp8func.ops.values import GROUP_ROWS, Route, Source

_BLOCK, _WARPS = 8192, 16


@triton.jit
def _members(index: Value, places: Value, total: Value, count: Value) -> Value:
    """Which of these copies are this program's group's. The last program takes those of no group."""
    keys = tl.load(index + places, places < total, 0).to(tl.int64)
    return (tl.where((keys >= 0) & (keys < count), keys, count) == tl.program_id(0)) & (places < total)


@triton.jit(do_not_specialize=["count"])
def _count(source: Source, sizes: Value, total: Value, count: Value, BLOCK: tl.constexpr) -> None:
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, total, BLOCK):
        found += _members(source.x, first + tl.arange(0, BLOCK), total, count).to(tl.int32)
    tl.store(sizes + tl.program_id(0), tl.sum(found))


@triton.jit(do_not_specialize=["count", "length"])
def _fill_slots(
    source: Source, sizes: Value, copies: Value, slots: Value, groups: Value, ends: Value,
    total: Value, count: Value, length: Value, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each group's program reads the whole index, which is small beside that group's matrices."""
    group, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    real, start = group < count, group * 0
    for first in range(0, group, BLOCK):
        start += tl.sum(tl.cdiv(tl.load(sizes + first + lanes, first + lanes < group, 0), ROWS)) * ROWS
    free = start
    for first in range(0, total, BLOCK):
        places = first + lanes
        mine = _members(source.x, places, total, count)
        ranks = free + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(slots + places, tl.where(real, ranks, -1), mine)
        tl.store(copies + ranks, places, mine & real)
        free += tl.sum((mine & real).to(tl.int32))
    end = tl.where(real, tl.cdiv(free, ROWS) * ROWS, length)
    for first in range(free, end, BLOCK):
        tl.store(copies + first + lanes, -1, first + lanes < end)
    for first in range(start // ROWS, end // ROWS, BLOCK):
        tl.store(groups + first + lanes, tl.minimum(group, count - 1), first + lanes < end // ROWS)
    tl.store(ends + group, end, real)


@functools.lru_cache(maxsize=4096)
def _router(shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype, device: int) -> Callable[..., Sequence[Any]]:
    (length,), (tokens, each), _, (count,) = shapes
    scalars = dict(total=tokens * each, count=count, length=length, ROWS=GROUP_ROWS, BLOCK=_BLOCK)
    launches = [Launch(_count, count, _WARPS, **scalars), Launch(_fill_slots, count + 1, _WARPS, **scalars)]
    named = zip((*Route._fields, "sizes"), (*shapes, (count,)), strict=True)
    specialized = tokens * each == 1, tokens * each % 16 == 0  # as Triton does
    compiled = shared_kernels("route", dtype, device, *specialized)
    return bind(launches, ["x"], {name: dense(shape, torch.int32) for name, shape in named}, compiled, device)


def route(index: Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
    """A `Route`'s tensors, which have these shapes."""
    with torch.cuda.device_of(index):
        return list(_router(shapes, index.dtype, index.get_device())([aligned(index)])[: len(shapes)])


@triton.jit
def _sized(source: Source, length: Value, BLOCK: tl.constexpr) -> tuple:
    """This program's slots, their weights, and the powers of two above those."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    copies = tl.load(source.picks + places, places < length, -1)
    weight = tl.load(source.x + copies, copies >= 0, 0.0).to(tl.float32)
    return places, weight, power_of_two_above(clamped(tl.maximum(tl.abs(finite_or_nan(weight)), 0.0)))


@triton.jit
def _measure_weights(source: Source, tops: Value, length: Value, BLOCK: tl.constexpr) -> None:
    tl.store(tops + tl.program_id(0), tl.max(_sized(source, length, BLOCK)[2]))


@triton.jit
def _split_weights(
    source: Source, tops: Value, rest: Value, factors: Value, scale: Value,
    length: Value, least: Value, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places, weight, sizes = _sized(source, length, BLOCK)
    largest = 0.0
    for first in range(0, tl.num_programs(0), BLOCK):
        some = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.max(tl.load(tops + some, some < tl.num_programs(0), 0.0)))
    factor = tl.maximum(tl.math.div_rn(sizes, largest), least)
    tl.store(factors + places, factor, places < length)
    tl.store(rest + places, tl.math.div_rn(weight, factor), places < length)
    if source.hidden_scale is not None:
        tl.store(scale, clamped(tl.load(source.hidden_scale) * largest), tl.program_id(0) == 0)


@functools.lru_cache(maxsize=4096)
def _splitter(length: int, least: float, scaled: bool, dtype: torch.dtype, device: int) -> Callable[..., Sequence[Any]]:
    programs, given = triton.cdiv(length, 1024), ["x", "picks", "hidden_scale" * scaled]
    launches = [
        Launch(k, programs, 4, length=length, least=least, BLOCK=1024) for k in (_measure_weights, _split_weights)
    ]
    buffers = {"rest": dense((length,)), "factors": dense((length,))} | ({"scale": dense(())} if scaled else {})
    compiled = shared_kernels("split", scaled, dtype, device)
    return bind(launches, given, {"tops": dense((programs,))} | buffers, compiled, device)


def split_weights(weights: Tensor, copies: Tensor, scale: Tensor | None, least: float) -> Sequence[Any]:
    with torch.cuda.device_of(weights):
        run = _splitter(len(copies), least, scale is not None, weights.dtype, weights.get_device())
        return run([*map(aligned, (weights, copies, scale))])[1:4]
