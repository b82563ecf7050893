"""Where each copy of a token lies among the rows of its expert. All sizes stay on the device.

The groups lie one after another in *slots*, each padded with empty ones to a multiple of `GROUP_ROWS`. There are
slots enough for any routing, so the last ones belong to no group.
"""

import torch
from torch import Tensor

from fp8func.ops import library, support
from fp8func.ops.values import GROUP_ROWS, Route


def _slot_count(copies: int, count: int) -> int:
    padding = torch.sym_min(copies, count) * (GROUP_ROWS - 1)
    return torch.sym_max((copies + padding) // GROUP_ROWS, 1) * GROUP_ROWS  # type: ignore[return-value]


def _from_ends(ends: Tensor, order: Tensor) -> Route:
    """`order` lists the copies by group, and each group ends at that place in it."""
    sizes, places = ends.diff(prepend=ends.new_zeros(1)), torch.arange(_slot_count(len(order), len(ends)), **_int(ends))
    padded = (sizes + (GROUP_ROWS - 1)) & -GROUP_ROWS
    padded_ends = padded.cumsum(0, dtype=torch.int32)
    groups = torch.searchsorted(padded_ends, places[::GROUP_ROWS].contiguous(), right=True, out_int32=True)
    groups = groups.clamp_(max=len(ends) - 1)
    ranks = places.view(-1, GROUP_ROWS) + (ends - sizes - padded_ends + padded)[groups, None]
    # An empty slot takes the copy after the last, which is then dropped.
    ranks = torch.where(ranks < ends[groups, None], ranks, len(order)).view(-1)
    copies = torch.nn.functional.pad(order, (0, 1), value=-1)[ranks]
    slots = torch.full((len(order) + 1,), -1, **_int(ends)).scatter_(0, copies.long() % (len(order) + 1), places)
    return Route(copies, slots[:-1].clone(), groups, padded_ends)


def _int(like: Tensor) -> dict:
    return {"dtype": torch.int32, "device": like.device}


def _by_index(index: Tensor, count: int) -> list[Tensor]:
    index = index.long()
    keys = torch.where((index >= 0) & (index < count), index, count).to(torch.int16 if count < 2**15 else torch.int32)
    keys, order = keys.reshape(-1).sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(count, dtype=keys.dtype, device=keys.device), right=True)
    route = _from_ends(ends.int(), order.int())
    return list(route._replace(slots=route.slots.view(index.shape).clone()))


def _by_offsets(offsets: Tensor, rows: int) -> list[Tensor]:
    route = _from_ends(offsets.clamp(0, rows).int().cummax(0).values, torch.arange(rows, **_int(offsets)))
    return list(route._replace(slots=route.slots[:, None].clone()))


def _blank(like: Tensor, tokens: int, each: int, count: int) -> list[Tensor]:
    slots = _slot_count(tokens * each, count)
    return [torch.empty(shape, **_int(like)) for shape in ((slots,), (tokens, each), (slots // GROUP_ROWS,), (count,))]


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
    """Token `t` has a copy for each of the groups `index[t]`. One outside them has no slot."""
    return Route(*_route_index(index, count))


def by_offsets(offsets: Tensor, rows: int) -> Route:
    """The rows are sorted by group. Each end is held between the one before it and `rows`."""
    return Route(*_route_offsets(offsets, rows))


def sum_rows_(out: Tensor, x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, add: bool) -> Tensor:
    """Set each row of `out` to the weighted sum of some rows of `x`, or `add` that. It is deterministic.

    `picks` lists those rows, with -1 for none. Each sum takes as many, or ends at its place in `ends`.
    """
    if not (out.numel() and x.numel() and picks.numel()):
        return out if add else out.zero_()
    if support.has_triton(x.device) and x.dtype != torch.float64:
        return support.kernels().sum_rows_(out, x, picks, ends, weights, add)
    places, wide = torch.arange(len(picks), device=x.device), torch.promote_types(x.dtype, torch.float32)
    owners = places // (len(picks) // len(out)) if ends is None else torch.searchsorted(ends, places, right=True)
    terms = x[picks].to(wide) * (1 if weights is None else weights[:, None])
    sums = terms.new_zeros(len(out) + 1, x.shape[1]).index_add_(0, owners, terms.masked_fill_(picks[:, None] < 0, 0))
    return (out.add_ if add else out.copy_)(sums[:-1])


def _blank_sums(x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty((picks if ends is None else ends).shape[0], x.shape[1], dtype=dtype)


def _sum_rows(x: Tensor, picks: Tensor, ends: Tensor | None, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = _blank_sums(x, picks, ends, weights, dtype)
    return sum_rows_(out, x, picks.reshape(-1), ends, None if weights is None else weights.reshape(-1), False)


# Without `ends`, each row of `picks` gives one sum.
sum_rows = library.define(
    "sum_rows(Tensor x, Tensor picks, Tensor? ends, Tensor? weights, ScalarType dtype) -> Tensor",
    _sum_rows,
    _blank_sums,
    unbatched=UNBATCHED,
)
