"""One launch for the GEMMs of layers that share an input, where issuing them would take longer than running them.

A call of cuBLASLt costs the host four times a Triton launch. To be one cuBLAS GEMM, the layers would have to share a
scale, and their outputs a tensor. In this kernel each keeps its own. An argument that differs between them is a tuple.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.gemm import cublaslt
from fp8func.ops.launch import launch
from fp8func.ops.spec import GemmSpec, ceil_div
from fp8func.ops.tiles import Value, follow, inside, jit, offsets, store, tl
from fp8func.ops.values import Product


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    most_work: int  # in multiply-adds. Beyond it cuBLAS is faster by more than its calls cost.


# By `fast_accum`.
TILINGS = {True: Tiling(128, 256, 8, 4, 2**36), False: Tiling(128, 128, 8, 4, 2**35)}
IMPRECISE = 128  # without `fast_accum`, the sum moves to float32 after this many values, as cuBLAS's does


@jit
def _place(tile: Value, columns: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    across = tl.cdiv(columns, COLUMNS)
    return tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS + tl.arange(0, COLUMNS)


@jit
def _product(
    a: Value, a_scale: Value, b: Value, b_scale: Value, r: Value, c: Value, rows: Value, columns: Value, depth: Value,
    IMPRECISE: tl.constexpr,
) -> Value:  # fmt: skip
    """One tile. Past the edges it repeats the last row or column, which needs no mask."""
    k = tl.arange(0, 128)
    a += offsets(tl.minimum(r, rows - 1), k, depth)
    b += offsets(tl.minimum(c, columns - 1), k, depth)
    total = tl.zeros((r.shape[0], c.shape[0]), tl.float32)
    for start in range(0, depth, 128):
        wanted = (k < depth - start)[None, :]
        left, right = tl.load(a + start, wanted, 0.0), tl.load(b + start, wanted, 0.0)
        total = tl.dot(left, tl.trans(right), total, max_num_imprecise_acc=IMPRECISE)
    return total * (tl.load(a_scale) * tl.load(b_scale))


@jit(do_not_specialize=["tokens"])
def _products(
    a: Value, a_scale: Value, b: Value, b_scale: Value, bias: Value, addend: Value, out: Value,
    tokens: Value, rows: Value, columns: Value, depth: Value,
    IMPRECISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each product has `tokens` rows, or else its own `rows`."""
    follow(OVERLAP)
    tile = tl.program_id(0)
    for i in tl.static_range(len(a)):
        height = tokens if rows is None else rows[i]
        tiles = tl.cdiv(height, ROWS) * tl.cdiv(columns[i], COLUMNS)
        if (tile >= 0) & (tile < tiles):
            r, c = _place(tile, columns[i], ROWS, COLUMNS)
            value = _product(a[i], a_scale[i], b[i], b_scale[i], r, c, height, columns[i], depth[i], IMPRECISE)
            if bias[i] is not None:
                value += tl.load(bias[i] + c, c < columns[i], 0.0).to(tl.float32)[None, :]
            if addend[i] is not None:
                value += tl.load(addend[i] + offsets(r, c, columns[i]), inside(r, c, height, columns[i])).to(tl.float32)
            store(out[i], value.to(out[i].dtype.element_ty), r, c, height, columns[i])
        tile -= tiles


@jit(do_not_specialize=["tokens"])
def _sum_of_products(
    a: Value, a_scale: Value, b: Value, b_scale: Value, out: Value, tokens: Value, columns: Value, depth: Value,
    IMPRECISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """It rounds after each term, as GEMMs that add to their output do."""
    follow(OVERLAP)
    r, c = _place(tl.program_id(0), columns[0], ROWS, COLUMNS)
    total = _product(a[0], a_scale[0], b[0], b_scale[0], r, c, tokens, columns[0], depth[0], IMPRECISE)
    total = total.to(out[0].dtype.element_ty)
    for i in tl.static_range(1, len(a)):
        term = _product(a[i], a_scale[i], b[i], b_scale[i], r, c, tokens, columns[0], depth[i], IMPRECISE)
        total = (term + total.to(tl.float32)).to(out[0].dtype.element_ty)
    store(out[0], total, r, c, tokens, columns[0])


def takes(spec: GemmSpec, products: Sequence[Product], outs: Sequence[Tensor]) -> bool:
    if not all(cublaslt.takes(each.a, each.b, each.bias, out) for each, out in zip(products, outs, strict=True)):
        return False
    work = sum(rows * columns * depth for rows, columns, depth in (each.extent for each in products))
    return support.properties(outs[0].get_device()).major == 9 and work <= TILINGS[spec.fast_accum].most_work


@tracing.planned
def multiply_together(spec: GemmSpec, products: Sequence[Product], outs: Sequence[Tensor]) -> None:
    """Write each product to its output; or, given only one output, their sum. They must be ones that this `takes`."""
    tiling, rows = TILINGS[spec.fast_accum], tuple([out.shape[0] for out in outs])
    is_shared = all(count == rows[0] for count in rows)
    tiles = sum(ceil_div(out.shape[0], tiling.rows) * ceil_div(out.shape[1], tiling.columns) for out in outs)
    a, b, _, biases, addends = zip(*products, strict=True)
    launch(
        _products if outs[1:] else _sum_of_products, tiles, tiling.warps, stages=tiling.stages,
        a=tuple([each.data for each in a]), a_scale=tuple([each.scale for each in a]),
        b=tuple([each.data for each in b]), b_scale=tuple([each.scale for each in b]),
        bias=biases, addend=addends, out=tuple(outs), tokens=rows[0] if is_shared else None,
        rows=None if is_shared else rows, columns=tuple([out.shape[1] for out in outs]),
        depth=tuple([each.data.shape[1] for each in a]), IMPRECISE=None if spec.fast_accum else IMPRECISE,
        ROWS=tiling.rows, COLUMNS=tiling.columns, OVERLAP=True,
    )  # fmt: skip
