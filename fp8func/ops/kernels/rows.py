"""Passes over a matrix that cast nothing: a softmax's sums, and a producer's values as they are."""

import triton
import triton.language as tl

from fp8func.ops.producers.softmax import capped_tile
from fp8func.ops.tiles import Matrix, Value, store
from fp8func.ops.values import Source


@triton.jit(do_not_specialize=["rows"])
def softmax_sums(
    source: Source, sums: Value, rows: Value, columns: Value, stride: Value, cap: Value, BLOCK: tl.constexpr
) -> None:
    """See `softmax.sums`. Each lane keeps its own running maximum and sums, so the loop needs no reduction."""
    row = rows - 1 - tl.program_id(0)  # backwards: the GEMM left its last rows in L2
    x, target = source.x + row.to(tl.int64) * stride, tl.load(source.target + row)
    lanes: tl.constexpr = BLOCK // 16
    top, mass, total = (
        tl.full((lanes,), -3e38, tl.float32),
        tl.zeros((lanes,), tl.float32),
        tl.zeros((lanes,), tl.float32),
    )
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, lanes)[:, None] * 16 + tl.arange(0, 16)[None, :]
        logits = capped_tile(tl.load(x + c, c < columns, 0.0).to(tl.float32), cap)
        total += tl.sum(logits, 1)
        logits = tl.where(c < columns, logits, float("-inf"))
        higher = tl.maximum(top, tl.max(logits, 1))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        top = higher
    highest = tl.max(top)
    picked = tl.load(x + target, (target >= 0) & (target < columns), 0.0).to(tl.float32)
    tl.store(sums + row, highest + tl.log(tl.sum(mass * tl.exp(top - highest))))
    tl.store(sums + rows + row, capped_tile(picked, cap))
    tl.store(sums + 2 * rows + row, tl.sum(total))


@triton.jit(do_not_specialize=["rows"])
def produce(
    source: Source, data: Value, rows: Value, columns: Value, stride: Value, eps: Value, cap: Value,
    PRODUCE: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, COLUMNS)
    r = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    value = PRODUCE(source, None, r, c, Matrix(rows, columns, stride, rows, columns, 0, eps, cap), FORWARD, BACKWARD)[0]
    store(data, value.to(data.dtype.element_ty), r, c, rows, columns)
