"""Where each copy of a token lies among the rows of its expert. All sizes stay on the device.

The groups lie one after another in *slots*. Each group is padded with empty slots to a multiple of `GROUP_ROWS`. There
are enough slots for any routing, so the last ones belong to no group.
"""

from typing import Any

import torch
from torch import Tensor

from fp8func import scaling, tracing
from fp8func.ops import library, support
from fp8func.ops.routing import slot_kernels
from fp8func.ops.values import GROUP_ROWS, Route


def _blank(like: Tensor, tokens: int, each: int, count: int) -> list[Tensor]:
    return [like.new_empty(shape, dtype=torch.int32) for shape in slot_kernels.shapes(tokens, each, count)]


def _by_index(index: Tensor, count: int) -> list[Tensor]:
    if support.has_triton(index.device) and index.numel():
        return slot_kernels.route(count, index)
    route = Route(*_blank(index, index.shape[0], index.shape[1], count))
    # Sort the copies by group. An index outside the groups becomes `count`, and so goes last.
    keys, order = (index.long().reshape(-1).clamp(-1, count) % (count + 1)).sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(count, device=keys.device), right=True)
    sizes = ends.diff(prepend=ends.new_zeros(1))
    padded = (sizes + (GROUP_ROWS - 1)) & -GROUP_ROWS
    route.ends.copy_(padded.cumsum(0))
    places = torch.arange(len(route.copies), device=ends.device)
    groups = torch.searchsorted(route.ends, places[::GROUP_ROWS].int(), right=True).clamp_(max=count - 1)
    # A slot's rank is the position of its copy in `order`, or -1 if the slot is padding.
    ranks = places.view(-1, GROUP_ROWS) + (ends - sizes - route.ends + padded)[groups, None]
    ranks = torch.where(ranks < ends[groups, None], ranks, -1).view(-1)
    route.groups.copy_(groups)
    route.copies.copy_(torch.nn.functional.pad(order, (0, 1), value=-1)[ranks])
    route.slots.fill_(-1).view(-1)[route.copies[ranks >= 0]] = places[ranks >= 0].int()
    return list(route)


def _by_offsets(offsets: Tensor, rows: int) -> list[Tensor]:
    ends = offsets.long().cummax(0).values
    groups = torch.searchsorted(ends, torch.arange(rows, device=offsets.device), right=True, out_int32=True)
    return _by_index(groups[:, None], len(offsets))


UNBATCHED = "vmap and jacrev cannot batch float8 experts; loop, or put the batch among the tokens"
_route_index = library.define(
    "route_index(Tensor index, SymInt count) -> Tensor[]",
    _by_index,
    lambda index, count: _blank(index, index.shape[0], index.shape[1], count),
    unbatched=UNBATCHED,
)
_route_offsets = library.define(
    "route_offsets(Tensor offsets, SymInt rows) -> Tensor[]",
    _by_offsets,
    lambda offsets, rows: _blank(offsets, rows, 1, offsets.shape[0]),
    unbatched=UNBATCHED,
)


def by_index(index: Tensor, count: int) -> Route:
    """The route in which token `t` has a copy for each group in `index[t]`. An index out of range gets no slot."""
    return Route(*(_by_index if tracing.is_direct(index) else _route_index)(index, count))


def by_offsets(offsets: Tensor, rows: int) -> Route:
    """The route of rows that are sorted by group. Each group's end is clamped between the previous end and `rows`."""
    return Route(*_route_offsets(offsets, rows))


@tracing.step(lambda weights, copies, scale, least: slot_kernels.split_layouts(copies, scale))
def _split_by_reference(weights: Tensor, copies: Tensor, scale: Tensor | None, least: float) -> tuple[Any, ...]:
    weight = torch.nn.functional.pad(weights.float().flatten(), (1, 0))[copies + 1]
    sizes = scaling.power_of_two_above(scaling.finite_abs(weight).clamp(2.0**-126, 2.0**126))
    largest = sizes.max()
    factors = (sizes / largest).clamp(min=least)
    return weight / factors, factors, None if scale is None else (scale * largest).clamp(2.0**-126, 2.0**126)


def split_weights(weights: Tensor, route: Route, scale: Tensor | None, least: float) -> tuple[Any, ...]:
    """Split each slot's routing weight into `rest * factor`, where the factor is a power of two from `least` to 1.

    It returns the rests, the factors, and a scale. If `scale` fits a matrix, the new one fits that matrix with its rows
    multiplied by the rests: it is `scale` times the power of two above the largest weight.
    """
    if support.can_launch(weights, scale):
        return slot_kernels.split_weights(least, weights, route.copies, scale)
    return _split_by_reference(weights, route.copies, scale, least)
