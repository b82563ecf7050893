"""High-precision products in which one of the three sizes is an adapter's rank.

They are small, and bound by memory. With cuBLAS, the host would search for an algorithm at each new token count, and
torch would copy each float32 matrix to 16 bits. This kernel rounds its second operand as it reads it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import exact, support
from fp8func.ops.launch import launch
from fp8func.ops.spec import ceil_div, power_of_two_from
from fp8func.ops.tiles import Value, follow, inside, jit, tl

_LARGEST_RANK = 128  # higher ranks are bound by arithmetic, at which cuBLAS is quicker


class Tiling(NamedTuple):
    """A tile's sizes. The one along the rank is 0 here, and is chosen from the rank at the launch."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


TILINGS = {"down": Tiling(32, 0, 256, 4, 4), "up": Tiling(64, 128, 0, 4, 1), "over tokens": Tiling(64, 0, 128, 4, 4)}


class _Kind(NamedTuple):
    name: str  # its key in `TILINGS`
    factor: float
    adds: bool


@jit
def _places(rows: Value, columns: Value, strides: Value) -> Value:
    return rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]


@jit(do_not_specialize=["tokens"])
def _low_rank(
    a: Value, a_strides: Value, b: Value, b_strides: Value, out: Value, out_strides: Value, factor: Value,
    tokens: Value, rows: Value, columns: Value, depth: Value,
    ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`factor * a @ b`. One of `rows` and `depth` is None, which means that this size is `tokens`."""
    follow(OVERLAP)
    height, length = tokens if rows is None else rows, tokens if depth is None else depth
    across = tl.cdiv(columns, COLUMNS)
    r = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    targets, wanted = out + _places(r, c, out_strides), inside(r, c, height, columns)
    if ADDS:
        before = tl.load(targets, wanted)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, length, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(a + _places(r, k, a_strides), inside(r, k, height, length), 0.0)
        right = tl.load(b + _places(k, c, b_strides), inside(k, c, length, columns), 0.0)
        total = tl.dot(left, right.to(left.dtype), total)
    total *= factor
    if ADDS:
        total += before.to(tl.float32)
    tl.store(targets, total.to(out.dtype.element_ty), wanted)


@tracing.planned
def multiply_by_kernel(kind: _Kind, a: Tensor, b: Tensor, out: Tensor) -> None:
    tiling, over_tokens = TILINGS[kind.name], kind.name == "over tokens"
    (rows, depth), columns = a.shape, int(b.shape[1])
    rank = columns if tiling.depth else depth
    side = min(64, max(16, power_of_two_from(rank)))  # the tile's size along the rank
    width = tiling.columns or side
    # A deep tile of a higher rank would not fit in shared memory.
    step = max(64, tiling.depth * 16 // side) if tiling.depth else side
    gpu = support.properties(a.get_device())
    launch(
        _low_rank, ceil_div(rows, tiling.rows) * ceil_div(columns, width), tiling.warps,
        stages=tiling.stages if gpu.major == 9 else min(2, tiling.stages),
        a=a, a_strides=a.stride(), b=b, b_strides=b.stride(), out=out, out_strides=out.stride(), factor=kind.factor,
        tokens=depth if over_tokens else rows, rows=rows if over_tokens else None, columns=columns,
        depth=None if over_tokens else depth, ADDS=kind.adds, ROWS=tiling.rows, COLUMNS=width, DEPTH=step,
        OVERLAP=gpu.major >= 9,
    )  # fmt: skip


def _multiply_(kind: _Kind, a: Tensor, b: Tensor, out: Tensor, rank: int) -> None:
    """Write or add `kind.factor * a @ b` to `out`. The tensors must be symbols or plain."""
    if a.dtype.itemsize == 2 and support.has_triton(a.device) and rank <= _LARGEST_RANK and a.numel() > 0:
        multiply_by_kernel(kind, a, b, out)
    elif out.dtype.itemsize < a.dtype.itemsize:  # `add_product_` would round the operands to the output's dtype
        wide = _product(kind._replace(adds=False), a, b, a.dtype)
        tracing.call(Tensor.add_ if kind.adds else Tensor.copy_, out, wide)
    else:
        tracing.call(exact.add_product_, out, a, b.to(a.dtype), not kind.adds, kind.factor)


def _product(kind: _Kind, a: Tensor, b: Tensor, dtype: torch.dtype, transposed: bool = False) -> Tensor:
    shape = a.shape[0], b.shape[1]
    if not tracing.is_direct(a, b):
        out = (a @ b.to(a.dtype)).to(dtype) * kind.factor
        return out.mT.contiguous() if transposed else out
    out = tracing.empty("low_rank", tracing.dense(shape[::-1] if transposed else shape, dtype), a)
    _multiply_(kind, a, b, out.mT if transposed else out, b.shape[0 if kind.name == "up" else 1])
    return out


def down(matrix: Tensor, weights: Tensor, factor: float) -> Tensor:
    """`factor * matrix @ weights`, in the matrix's dtype. `weights` has as many columns as the rank."""
    return _product(_Kind("down", factor, False), matrix, weights, matrix.dtype)


def add_up(total: Tensor, hidden: Tensor, weights: Tensor, factor: float) -> Tensor:
    """`total + factor * hidden @ weights`. If `total` is a symbol or a plain tensor, it is overwritten."""
    kind = _Kind("up", factor, True)
    if not tracing.is_direct(total, hidden, weights):
        return (total + _product(kind._replace(adds=False), hidden, weights, hidden.dtype)).to(total.dtype)
    _multiply_(kind, hidden, weights, total, hidden.shape[1])
    return total


def over_tokens(matrix: Tensor, hidden: Tensor, factor: float, dtype: torch.dtype, transposed: bool) -> Tensor:
    """`factor * matrix.T @ hidden`, or its transpose."""
    return _product(_Kind("over tokens", factor, False), matrix.mT, hidden, dtype, transposed)
