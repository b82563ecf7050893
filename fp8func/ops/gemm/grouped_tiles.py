"""What the two kernels of the grouped GEMM share: the order of their tiles, and how they see their tensors."""

import torch
from torch import Tensor

from fp8func.ops.spec import GemmSpec, round_up
from fp8func.ops.tiles import Value, jit, tl
from fp8func.ops.values import Float8


@jit
def place(tile: Value, down: Value, across: Value) -> tuple:
    """A tile's row and column among `down` by `across` tiles.

    A band of tile rows goes through all the columns before the next one begins, so that both operands stay in L2.
    """
    BAND: tl.constexpr = 8
    first = tile // (BAND * across) * BAND
    height = tl.minimum(down - first, BAND)
    within = tile % (BAND * across)
    return first + within % height, within // height


@jit
def span(ends: Value, group: Value, count: Value, STEP: tl.constexpr) -> tuple:
    """A group's first step along the depth, and the number of its steps."""
    first = tl.load(ends + group - 1, (group > 0) & (group < count), 0) // STEP
    return first, tl.load(ends + group, group < count, 0) // STEP - first


def as_stack(tensor: Tensor) -> tuple[list[int], list[int]]:
    """The shape and strides for a tensor descriptor, which takes a matrix for a stack of one."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    if tensor.ndim == 2:
        shape, strides = [1, *shape], [0, *strides]
    if shape[0] == 1:  # this stride is never used, but must be aligned
        strides[0] = strides[1]
    return shape, strides


def scale_strides(scale: Tensor | None) -> tuple[int, ...] | None:
    """The strides between a stack's matrices, between lines, and between blocks along the depth."""
    return None if scale is None or not scale.ndim else (0, *scale.stride())[-3:]


def empty_product(spec: GemmSpec, b: Float8, ends: Tensor, rows: int, columns: int) -> Tensor:
    """The kernels' result, with its columns padded to a multiple of 16. By depth, each group has a matrix."""
    groups = ends.shape if b.data.ndim == 2 else ()
    dtype = torch.float32 if spec.dtype == "float64" else spec.out_dtype
    return b.data.new_empty((*groups, rows, round_up(columns, 16)), dtype=dtype)
