"""What the kernels share about queries, keys and values, whose shape is (batch, heads, length, width)."""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.tiles import Value, jit, tl
from fp8func.tracing import Buffer

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ELEMENTS = 1024  # the number in one tile


def suits_kernels(x: Tensor) -> bool:
    if not isinstance(x, tracing.Symbol):  # the tracer makes no symbol of a tensor without memory, for example
        return False
    return x.ndim == 4 and x.dtype in _DTYPES and support.has_triton(x.device) and x.shape[3] <= ELEMENTS


def is_by_token(x: Tensor) -> bool:
    """Whether a token's heads lie side by side, as a linear layer writes and reads them."""
    return x.stride(1) <= x.stride(2)


def layout(shape: tuple[int, ...], dtype: torch.dtype, by_token: bool) -> Buffer:
    """A layout with each token's heads side by side if `by_token`, and otherwise a contiguous one."""
    _, heads, length, width = shape
    if by_token:
        return Buffer(shape, (length * heads * width, width, heads * width, 1), dtype)
    return tracing.dense(shape, dtype)


@jit
def rows_of(tile: Value, length: Value, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """The batch, the head and the position of each row in a tile."""
    r = tile * ROWS + tl.arange(0, ROWS)
    return (r // HEADS // length).to(tl.int64), (r % HEADS).to(tl.int64), (r // HEADS % length).to(tl.int64)


@jit
def places(strides: Value, batch: Value, head: Value, position: Value, c: Value) -> Value:
    """The offsets of a tile's elements in a tensor with these strides."""
    return (batch * strides[0] + head * strides[1] + position * strides[2])[:, None] + c[None, :] * strides[3]
