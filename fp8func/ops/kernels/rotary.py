"""The kernel of `ops.rotary`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func import compat
from fp8func.ops.spec import remember
from fp8func.ops.tiles import Value, rounded


@triton.jit
def _places(strides: Value, batch: Value, head: Value, position: Value, c: Value) -> Value:
    return (batch * strides[0] + head * strides[1] + position * strides[2])[:, None] + c[None, :] * strides[3]


@triton.jit
def _halves(at: Value, half: Value, mask: Value) -> tuple:
    return tl.load(at, mask).to(tl.float32), tl.load(at + half, mask).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "length"])
def _rotate(
    x: Value, cos: Value, sin: Value, out: Value, x_strides: Value, table_strides: Value, out_strides: Value,
    rows: Value, length: Value, HEADS: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    r, c = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    batch, head, position = (
        (r // HEADS // length).to(tl.int64),
        (r % HEADS).to(tl.int64),
        (r // HEADS % length).to(tl.int64),
    )
    mask, table = (r < rows)[:, None] & (c < HALF)[None, :], _places(table_strides, batch, head, position, c)
    first, second = _halves(x + _places(x_strides, batch, head, position, c), HALF * x_strides[3], mask)
    cos_first, cos_second = _halves(cos + table, HALF, mask)
    sin_first, sin_second = _halves(sin + table, HALF, mask)
    if BACKWARD:
        sin_first, sin_second = -sin_second, -sin_first
    low = rounded(first * cos_first, out) - rounded(second * sin_first, out)
    high = rounded(second * cos_second, out) + rounded(first * sin_second, out)
    out += _places(out_strides, batch, head, position, c)
    tl.store(out, low.to(out.dtype.element_ty), mask)
    tl.store(out + HALF * out_strides[3], high.to(out.dtype.element_ty), mask)


_launches: dict[Any, Any] = {}


def rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> Tensor:
    (batch, heads, length, width), index = x.shape, x.get_device()
    columns, tensors = 1 << (width // 2 - 1).bit_length(), (x, cos.contiguous(), sin.contiguous(), out)
    rows, tile, table = batch * heads * length, 1024 // columns, (length * width * (cos.shape[0] > 1), 0, width, 1)
    grid, scalars = -(-rows // tile), (x.stride(), table, out.stride(), rows, length, heads, width // 2, backward)
    addresses = [*map(Tensor.data_ptr, tensors)]
    key = (scalars, x.dtype, cos.dtype, out.dtype, index, compat.current_device(), *[at % 16 for at in addresses])
    if (known := _launches.get(key)) is not None:
        known[0](grid, 1, 1, compat.raw_stream(index), *known[1], *addresses, *scalars, tile, columns)
        return out
    with torch.cuda.device_of(x):
        compiled = _rotate[(grid,)](*tensors, *scalars, tile, columns, enable_fp_fusion=False)
    if compiled and index == compat.current_device():
        remember(_launches, key, compat.triton_launcher(compiled))
    return out
