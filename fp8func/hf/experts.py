"""Convert between a stack of experts and the separate matrices of a checkpoint.

A stack has each expert's gate and up in one matrix, and may have one scale for all. A checkpoint stores each matrix by
itself, with its own scales.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from fp8func.hf.schemes import BLOCK, CHANNEL, Scheme
from fp8func.ops import Float8
from fp8func.recipe import TENSOR, Block, Dynamic, Recipe


def matrices(stack: Tensor, count: int) -> tuple[Tensor, ...]:
    """Views of the `count` matrices that a stack is stored as."""
    return tuple(part for expert in stack for part in expert.chunk(count // len(stack)))


def _row_scales(cast: Float8, block: Block) -> Tensor:
    """A cast's scales, repeated so that each row has its own."""
    rows = cast.data.shape[-2]
    if block == TENSOR:
        return cast.scale.expand(*cast.data.shape[:-1], 1)
    return cast.scale.repeat_interleave(block[0], -2)[..., :rows, :]


def split(cast: Float8, block: Block, count: int, scheme: Scheme) -> list[Float8] | None:
    """A stack's cast as it is stored, or None if rows that must share a scale there have different ones."""
    rows = _row_scales(cast, block).unflatten(1, (count // len(cast.data), -1)).flatten(0, 1)
    height = scheme.rule.block[0] or rows.shape[1]
    scales = rows[:, ::height]
    if not torch.equal(scales.repeat_interleave(height, 1)[:, : rows.shape[1]], rows):
        return None
    return [Float8(data, scale.clone()) for data, scale in zip(matrices(cast.data, count), scales, strict=True)]


def loaded_recipe(scheme: Scheme, has_gate: bool, rows: int) -> Recipe:
    """The recipe for a stack that is loaded from matrices with this many rows.

    Its weight's blocks must be able to hold the stored scales. A scale for each row always can.
    """
    if scheme.name != BLOCK.name:
        return CHANNEL.loaded
    if has_gate and rows % 128:
        return replace(
            scheme.loaded, weight=Dynamic(granularity=(1, 128), power_of_two=scheme.loaded.rules[1].power_of_two)
        )
    return scheme.loaded


def put(stored: Iterable[Float8], count: int, scheme: Scheme, stack: Float8, block: Block) -> None:
    """Copy `count` stored matrices, one at a time, into a stack with a `loaded_recipe`'s `block`."""
    for each, data, scale in zip(stored, matrices(stack.data, count), matrices(stack.scale, count), strict=True):
        data.copy_(each.data)
        scale.copy_(_row_scales(each, scheme.rule.block)[:: block[0]])
