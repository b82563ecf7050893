"""One launch for the GEMMs of layers that share an input, where issuing them would take longer than running them.

A call of cuBLASLt costs the host at least twice as much as a Triton launch. To use one cuBLAS GEMM, the layers would
have to share a scale and an output tensor. In this kernel each layer keeps its own, and gets the bits that cuBLAS would
give it. An argument that differs between the layers is a tuple.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.gemm import cublaslt
from fp8func.ops.launch import launch
from fp8func.ops.spec import GemmSpec, ceil_div
from fp8func.ops.tiles import Value, follow, inside, jit, offsets, rounded, store, tl
from fp8func.ops.values import Product


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    # Beyond this many multiply-adds, cuBLAS saves the GPU more time than its calls cost the host.
    most_work: int
    most_alone: int  # the same limit for a single GEMM, where this kernel replaces only one call


# The key is `fast_accum`.
TILINGS = {True: Tiling(128, 256, 8, 3, 3 * 2**35, 2**33), False: Tiling(64, 128, 4, 3, 2**34, 2**31)}
_IMPRECISE = 128  # without `fast_accum`, a sum moves to float32 after this many values, as cuBLAS's does
_SHALLOW = 1024  # up to this depth, tiles that do not fill the GPU lose only a few microseconds to cuBLAS
_BUSY_WARPS = 5  # the GPU counts as filled with this many for each multiprocessor


@jit
def _place(tile: Value, columns: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    across = tl.cdiv(columns, COLUMNS)
    return tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS + tl.arange(0, COLUMNS)


@jit
def _product(
    a: Value, a_scale: Value, b: Value, b_scale: Value, r: Value, c: Value, rows: Value, columns: Value, depth: Value,
    IMPRECISE: tl.constexpr,
) -> Value:  # fmt: skip
    """One tile of a product. Indices past an edge read the last row or column again, so they need no mask."""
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
    SUMMED: tl.constexpr, IMPRECISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each product has `tokens` rows, unless `rows` gives each its own number.

    If they are SUMMED, a program computes the same tile of every product. Otherwise it computes one tile of one
    product.
    """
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
            if addend[i] is not None:  # cuBLAS rounds before it adds
                value = rounded(value, out[i])
                value += tl.load(addend[i] + offsets(r, c, columns[i]), inside(r, c, height, columns[i])).to(tl.float32)
            store(out[i], value.to(out[i].dtype.element_ty), r, c, height, columns[i])
        if SUMMED:
            tl.debug_barrier()
        else:
            tile -= tiles


def _tiles(tiling: Tiling, out: Tensor) -> int:
    return ceil_div(out.shape[0], tiling.rows) * ceil_div(out.shape[1], tiling.columns)


def _fills_gpu(tiling: Tiling, outs: Sequence[Tensor], multiprocessors: int) -> bool:
    """Whether most multiprocessors get enough work.

    With fewer rows than a tile has, as in decoding, the time goes to reading the weight. cuBLAS does that much faster.
    """
    warps = tiling.warps * sum(_tiles(tiling, out) for out in outs)
    return warps >= _BUSY_WARPS * multiprocessors and any(out.shape[0] >= tiling.rows for out in outs)


def takes(spec: GemmSpec, products: Sequence[Product], outs: Sequence[Tensor]) -> bool:
    """Whether the kernel can run these products, and is quicker than separate calls of cuBLAS."""
    if not all(cublaslt.takes(each.a, each.b, each.bias, out) for each, out in zip(products, outs, strict=True)):
        return False
    gpu, tiling = support.properties(outs[0].get_device()), TILINGS[spec.fast_accum]
    work = sum(rows * columns * depth for rows, columns, depth in (each.extent for each in products))
    if gpu.major != 9 or work > (tiling.most_work if products[1:] else tiling.most_alone):
        return False
    return _fills_gpu(tiling, outs, gpu.multi_processor_count) or products[0].extent.depth <= _SHALLOW


@tracing.planned
def multiply_together(spec: GemmSpec, products: Sequence[Product], outs: Sequence[Tensor]) -> None:
    """Write each product to its output, or their sum if there is only one output. `takes` must accept them."""
    tiling, is_summed = TILINGS[spec.fast_accum], len(outs) < len(products)
    tiles = sum(_tiles(tiling, out) for out in outs)
    a, b, _, biases, addends = zip(*products, strict=True)
    if is_summed:
        outs = [outs[0]] * len(products)
        addends = (None, *outs[1:])
    rows = tuple([out.shape[0] for out in outs])
    is_shared = all(count == rows[0] for count in rows)
    launch(
        _products, tiles, tiling.warps, stages=tiling.stages,
        a=tuple([each.data for each in a]), a_scale=tuple([each.scale for each in a]),
        b=tuple([each.data for each in b]), b_scale=tuple([each.scale for each in b]),
        bias=biases, addend=addends, out=tuple(outs), tokens=rows[0] if is_shared else None,
        rows=None if is_shared else rows, columns=tuple([out.shape[1] for out in outs]),
        depth=tuple([each.data.shape[1] for each in a]), SUMMED=is_summed,
        IMPRECISE=None if spec.fast_accum else _IMPRECISE, ROWS=tiling.rows, COLUMNS=tiling.columns, OVERLAP=True,
    )  # fmt: skip
