"""Add an adapter's change to a weight that exists only in float8.

Such a weight lies exactly on the float8 grid, whose steps are 6 to 12% of a value. Rounding to nearest would send
nearly every element of a small change back to where it was, so the rounding is stochastic: right on average.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.nn.read_only import are_same
from fp8func.ops import Float8
from fp8func.recipe import Rule


def _amax(values: Tensor, scale: Tensor, rule: Rule) -> Tensor:
    """The amax of the values under each scale. A tensorwise scale covers a whole stack of experts."""
    amax = scaling.block_amax(values, rule.block)
    return amax if scale.ndim else amax.max()


def _scales_for(values: Tensor, scale: Tensor, rule: Rule) -> Tensor:
    """The scales for a weight's new values.

    A scale that no longer fits moves by a power of two, so that the block's unchanged values stay on the float8 grid.
    """
    amax = _amax(values, scale, rule)
    usable = scale.clamp(min=2.0**-126)
    factor = scaling.scale_of(amax.double() / usable, rule._replace(margin=0, power_of_two=True))
    moves = (amax > 0) & scaling.missed(amax, scale, rule)
    return torch.where(moves, (usable * factor).clamp(min=2.0**-126), usable)


def merged(old: Float8, change: Tensor, rule: Rule) -> Float8:
    """`old + change`, rounded stochastically. Neither has padding.

    The random numbers are seeded from `old`, so that all ranks and repeated runs get the same bytes.
    """
    values = scaling.dequantize(*old, rule.block) + change
    scale = _scales_for(values, old.scale, rule)
    spread = scaling.spread(scale, rule.block, values.shape)
    nearest = scaling.to_float8(values, spread, rule)
    bits = nearest.view(torch.uint8)
    magnitude = nearest.float().abs() * spread
    rest = values.abs() - magnitude
    other = torch.where(rest > 0, bits + 1, bits - 1)  # the neighbour on the value's other side
    # Beyond either end of the format this distance is not finite, and then the neighbour is never chosen.
    step = (other.view(rule.dtype).float().abs() * spread - magnitude).abs()
    generator = torch.Generator(values.device).manual_seed(int(old.data.view(torch.uint8).sum()))
    draws = torch.rand(values.shape, generator=generator, dtype=torch.float32, device=values.device)
    return Float8(torch.where(draws * step < rest.abs(), other, bits).view(rule.dtype), scale)


def shows(cast: Float8, values: Tensor, rule: Rule, dtype: torch.dtype) -> bool:
    """Whether a weight of this dtype with this cast has just these values."""
    return are_same(scaling.dequantize(*cast, rule.block).to(dtype), values)


def exact_cast(values: Tensor, scale: Tensor, rule: Rule, dtype: torch.dtype) -> Float8 | None:
    """A cast that holds exactly these values, or None. One exists if they were read from another frozen weight."""
    measured = scaling.scale_of(_amax(scaling.as_seen(values, rule), scale, rule), rule._replace(margin=0))
    for each in (scale, measured):
        cast = Float8(scaling.to_float8(values, scaling.spread(each, rule.block, values.shape), rule), each)
        if shows(cast, values, rule, dtype):
            return cast
    return None


def sketch(matrix: Tensor) -> Tensor:
    """A few random projections of each row, which keep distances between matrices roughly as they are."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(matrix.shape[-1], 8, generator=generator, dtype=torch.float32, device="cpu")
    return (matrix.float() @ directions.to(matrix.device)).float().cpu()


class Undo(NamedTuple):
    """The cast that a merge replaced, on the CPU. An unmerge restores it, since rounding again would add noise."""

    before: Float8
    change: Tensor  # the sketch of what the merge added
    size: float  # the norm of the weight's sketch
    was_assigned: bool = True  # whether the caller computed the new values, and so rounded them to the model's dtype

    def is_cancelled_by(self, change: Tensor, is_assigned: bool, dtype: torch.dtype) -> bool:
        """Whether a change with this sketch is the opposite of the merge, but for rounding."""
        norm = float(self.change.norm())
        rounding = norm / 64  # an adapter may compute its change in 16 bits
        if is_assigned or self.was_assigned:
            rounding += self.size * torch.finfo(dtype).eps
        if is_assigned:  # an adapter that scales or rotates the weight does that to the merge's noise too
            rounding += norm * torch.finfo(self.before.data.dtype).eps
        is_opposite = float((self.change * change).sum()) < -norm * float(change.norm()) / 4
        return is_opposite and float((self.change + change).norm()) <= rounding


def written(
    old: Float8, merges: list[Undo], other: Tensor, is_assigned: bool, rule: Rule, dtype: torch.dtype
) -> tuple[Float8, list[Undo]]:
    """A weight's cast and merges after `other` is assigned or added to it."""
    if not other.isfinite().all():
        raise ValueError("the change to this float8 weight is not finite, so it was not merged; check the adapter")
    # The caller saw the weight rounded to the model's dtype, so that rounding is not part of the change.
    shown = scaling.dequantize(*old, rule.block).to(dtype).float()
    change = other.float() - shown if is_assigned else other.float()
    if not change.any():
        return old, merges
    mark = sketch(change)
    exact = exact_cast(other, old.scale, rule, dtype) if is_assigned else None
    if merges:
        before = merges[-1].before
        if exact is None and merges[-1].is_cancelled_by(mark, is_assigned, dtype):
            return before, merges[:-1]
        if exact is not None and shows(before, other.cpu(), rule, dtype):
            return before, merges[:-1]
    kept = Float8(old.data.to("cpu", copy=True), old.scale.to("cpu", copy=True))
    undo = Undo(kept, mark, float(sketch(shown).norm()), is_assigned)
    return exact or merged(old, change, rule), [*merges, undo]
