"""Add an adapter's change to a weight that exists only in float8.

Such a weight lies exactly on the float8 grid, whose steps are 6 to 12% of a value. Rounding to nearest would send
nearly every element of a small change back to where it was, so the rounding is stochastic: right on average.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8func import scaling
from fp8func.ops import Float8
from fp8func.recipe import Rule


def _scales_for(values: Tensor, scale: Tensor, rule: Rule) -> Tensor:
    """A scale that no longer fits moves by a power of two, which leaves the block's other values on the grid."""
    amax, usable = scaling.block_amax(values, rule.block), scale.clamp(min=2.0**-126)
    factor = scaling.scale_of(amax.double() / usable, rule._replace(margin=0, power_of_two=True))
    moves = (amax > 0) & scaling.missed(amax, scale, rule)
    return torch.where(moves, (usable * factor).clamp(min=2.0**-126), usable)


def merged(old: Float8, change: Tensor, rule: Rule) -> Float8:
    """`old + change`, all without padding. The draws follow from `old`, so that ranks and repeated runs agree."""
    values = scaling.dequantize(*old, rule.block) + change
    scale = _scales_for(values, old.scale, rule)
    spread = scaling.spread(scale, rule.block, values.shape)
    nearest = scaling.to_float8(values, spread, rule)
    lower = nearest.float().abs() * spread
    rest, bits = values.abs() - lower, nearest.view(torch.uint8)
    other = torch.where(rest > 0, bits + 1, bits - 1)  # the neighbour on the value's other side
    step = (other.view(rule.dtype).float().abs() * spread - lower).abs()  # not finite beyond either end
    generator = torch.Generator(values.device).manual_seed(int(old.data.view(torch.uint8).sum()))
    draws = torch.rand(values.shape, generator=generator, dtype=torch.float32, device=values.device)
    return Float8(torch.where(draws * step < rest.abs(), other, bits).view(rule.dtype), scale)


def sketch(matrix: Tensor) -> Tensor:
    """A few random projections of each row, which keep distances between matrices roughly as they are."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(matrix.shape[-1], 8, generator=generator, dtype=torch.float32, device="cpu")
    return (matrix.float() @ directions.to(matrix.device)).float().cpu()


class Undo(NamedTuple):
    """What a merge replaced, on the CPU. Rounding an unmerge too would add noise to the base with every cycle."""

    before: Float8
    change: Tensor  # its sketch
    size: float  # the norm of the weight's sketch

    def is_asked_by(self, change: Tensor) -> bool:
        """Whether a change's sketch is the opposite of this one, but for the rounding of 16-bit arithmetic."""
        return float((self.change + change).norm()) <= min(float(self.change.norm()) / 4, self.size / 2**7)


@functools.cache
def forget_on_unloading() -> None:
    """Free a layer's `Undo`s when it takes its adapter's place in a model. peft gives it no other sign of that."""

    def forget(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not torch.compiler.is_compiling():  # the compiler traces this for every slice of a ModuleList, in any model
            getattr(child, "__dict__", {}).pop("fp8_merges", None)

    nn.modules.module.register_module_module_registration_hook(forget)
