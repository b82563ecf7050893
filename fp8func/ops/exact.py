"""High-precision steps beside the float8 ones."""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.spec import ceil_div
from fp8func.ops.tiles import Value, jit, tl
from fp8func.ops.values import Source


@tracing.step(lambda a, b, bias, dtype: tracing.dense((a.shape[0], b.shape[0]), dtype))
def linear(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`a @ b.T + bias`. The dtype is explicit, since a backward pass may or may not run under autocast."""
    return torch.nn.functional.linear(a, b, bias).to(dtype)


@tracing.step(lambda source, dtype: tracing.dense(source.x.shape[1:], dtype))
def sum_tokens(source: Source, dtype: torch.dtype) -> Tensor:
    return source.x.sum(0, dtype=dtype)


def add_product_(total: Tensor, a: Tensor, b: Tensor, fresh: bool) -> None:
    """`total += a @ b`, or `total = a @ b` if it is `fresh`. The product is not rounded to the operands' dtype."""
    if total.dtype != a.dtype and not (support.has_triton(total.device) and total.dtype == torch.float32):
        a, b = a.to(total.dtype), b.to(total.dtype)
    wider = {} if total.dtype == a.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, a, b, beta=0 if fresh else 1, out=total, **wider)  # type: ignore[call-overload]


@jit
def _scale(x: Value, factor: Value, out: Value, size: Value, IN_PLACE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    by = tl.load(factor).to(tl.float32)
    if by != 1 or not IN_PLACE:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, (tl.load(x + at, at < size).to(tl.float32) * by).to(out.dtype.element_ty), at < size)


def scale_by_kernel(x: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """In place, a factor of 1 costs next to nothing."""
    with torch.cuda.device_of(x):
        _scale[(ceil_div(x.numel(), 8192),)](x, factor, out, x.numel(), out is x, 8192, num_warps=8)
    return out


def scale_(x: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """`out = x * factor`, rounded once and without a float32 copy. `out` may be `x`."""
    if support.has_triton(x.device) and x.numel() and x.is_contiguous() and out.dtype != torch.float64:
        return scale_by_kernel(x, factor, out)
    return torch.mul(x, factor[None], out=out)
