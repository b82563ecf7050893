"""Sums down a matrix's columns, which are the gradients of a bias or a gain.

A kernel that reads the matrix anyway sums the rows of each tile, and stores that as one *part*. A small launch then
adds up the parts. That needs no atomics, so the result is the same in every run.
"""

from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.launch import launch
from fp8func.ops.spec import ceil_div
from fp8func.ops.tiles import Value, follow, inside, jit, offsets, tl


@jit(do_not_specialize=["count"])
def _add_parts(
    parts: Value, sums: Value, count: Value, columns: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    c, total = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        r = first + tl.arange(0, ROWS)
        total += tl.load(parts + offsets(r, c, columns), inside(r, c, count, columns), 0.0)
    tl.store(sums + c, tl.sum(total, 0).to(sums.dtype.element_ty), c < columns)


def add_parts(parts: Tensor | None, sums: Tensor | None) -> None:
    """Write `parts.sum(0)` to `sums`, which must both be symbols. It does nothing if `parts` is None."""
    if parts is None:
        return
    count, columns = parts.shape
    launch(
        _add_parts, ceil_div(columns, 16), 8, parts=parts, sums=sums, count=count, columns=columns,
        ROWS=256, COLUMNS=16, OVERLAP=support.properties(parts.get_device()).major >= 9,
    )  # fmt: skip


@jit
def store_part(part: Value, value: Value, c: Value, columns: Value) -> None:
    """Sum a tile's rows into its columns of `part`. The tile must hold zeros outside the matrix."""
    tl.store(part + c, tl.sum(value, 0), c < columns)


def empty_parts(sums: Tensor | None, count: int) -> Tensor | None:
    """Allocate `count` parts for `sums`, unless that is None. In each part, a batch's members lie side by side."""
    return None if sums is None else tracing.empty("parts", tracing.dense((count, sums.numel())), sums)
