"""Many small float8 GEMMs in one launch, for vmap. cuBLAS's scaled GEMM has no batch axis in torch."""

import torch
from torch import Tensor

from fp8func.ops.spec import ceil_div
from fp8func.ops.tiles import Value, inside, jit, offsets, store, tl
from fp8func.ops.values import Float8

_SIDE = 128


@jit(do_not_specialize=["rows", "a_member", "a_line", "b_member", "b_line"])
def _matmul(
    a: Value, a_scale: Value, b: Value, b_scale: Value, bias: Value, out: Value,
    rows: Value, columns: Value, depth: Value, a_stride: Value, b_stride: Value,
    a_member: Value, a_line: Value, b_member: Value, b_line: Value, FAST: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, SIDE)
    tiles = tl.cdiv(rows, SIDE) * across
    member, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    r = tile // across * SIDE + tl.arange(0, SIDE)
    c = tile % across * SIDE + tl.arange(0, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, SIDE):
        k = start + tl.arange(0, SIDE)
        left = tl.load(a + member * a_stride + offsets(r, k, depth), inside(r, k, rows, depth), 0.0)
        right = tl.load(b + member * b_stride + offsets(c, k, depth), inside(c, k, columns, depth), 0.0)
        total = tl.dot(left, tl.trans(right), total, max_num_imprecise_acc=None if FAST else SIDE)
    left_scale = tl.load(a_scale + member * a_member + r * a_line, r < rows)
    right_scale = tl.load(b_scale + member * b_member + c * b_line, c < columns)
    total *= left_scale[:, None] * right_scale[None, :]
    if bias is not None:
        total += tl.load(bias + member * columns + c, c < columns).to(tl.float32)[None, :]
    store(out + member * rows * columns, total.to(out.dtype.element_ty), r, c, rows, columns)


def batched_matmul(a: Float8, b: Float8, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    """`a @ b.mT + bias` for row-major members with tensorwise or rowwise scales."""
    (members, rows, depth), columns = a.data.shape, b.data.shape[1]
    out = a.data.new_empty((members, rows, columns), dtype=dtype)
    # Each operand's scales have a stride between members and one between rows, which is 0 if they are tensorwise.
    scale_strides = [stride for each in (a, b) for stride in (*each.scale.stride(), 0)[:2]]
    with torch.cuda.device_of(out):
        _matmul[(members * ceil_div(rows, _SIDE) * ceil_div(columns, _SIDE),)](
            *a, *b, None if bias is None else bias.contiguous(), out, rows, columns, depth,
            a.data.stride(0), b.data.stride(0), *scale_strides, fast, _SIDE,
            num_warps=8, num_stages=3, enable_fp_fusion=True,
        )  # fmt: skip
    return out
