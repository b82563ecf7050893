"""The kernel of `ops.routing`: one program fills the slots of one tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func.ops.tiles import Value
from fp8func.ops.values import GROUP_ROWS, Route


@triton.jit(do_not_specialize=["count"])
def _fill_slots(
    ends: Value, order: Value, copies: Value, slots: Value, groups: Value, padded_ends: Value, count: Value,
    COUNT: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    tile, every = tl.program_id(0), tl.arange(0, COUNT)
    own_ends = tl.load(ends + every, every < count, 0)
    own_starts = tl.load(ends + every - 1, (every > 0) & (every < count), 0)
    padded = tl.cdiv(own_ends - own_starts, ROWS) * ROWS
    after = tl.cumsum(padded, 0)
    group = tl.minimum(tl.sum((after <= tile * ROWS).to(tl.int32)), count - 1)
    places = tile * ROWS + tl.arange(0, ROWS)
    ranks = places + tl.sum(tl.where(every == group, own_starts - after + padded, 0))
    found = tl.load(order + ranks, ranks < tl.load(ends + group), -1).to(tl.int32)
    tl.store(copies + places, found)
    tl.store(slots + found, places, found >= 0)
    tl.store(groups + tile, group)
    if tile == 0:
        tl.store(padded_ends + every, after, every < count)


def fill_slots_(route: Route, ends: Tensor, order: Tensor) -> None:
    count = ends.shape[0]
    with torch.cuda.device_of(ends):
        _fill_slots[route.groups.shape](ends, order, *route, count, triton.next_power_of_2(count), GROUP_ROWS)
