"""High-precision steps beside the float8 ones."""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.launch import launch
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


def add_product_(total: Tensor, a: Tensor, b: Tensor, fresh: bool, factor: float = 1.0) -> None:
    """`total += factor * a @ b`, or `total = ...` if `fresh`. The product is not rounded to the operands' dtype."""
    if total.dtype != a.dtype and not (support.has_triton(total.device) and total.dtype == torch.float32):
        a, b = a.to(total.dtype), b.to(total.dtype)
    wider = {} if total.dtype == a.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, a, b, beta=0 if fresh else 1, alpha=factor, out=total, **wider)  # type: ignore[call-overload]


@jit
def _scale(
    x: Value, factor: Value, out: Value, size: Value, IN_PLACE: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    multiplier = tl.load(factor).to(tl.float32)
    if multiplier != 1 or not IN_PLACE:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, at < size).to(tl.float32) * multiplier
        if ADD:
            value += tl.load(out + at, at < size).to(tl.float32)
        tl.store(out + at, value.to(out.dtype.element_ty), at < size)


@tracing.planned
def scale_by_kernel(adds: bool, x: Tensor, factor: Tensor, out: Tensor | None) -> None:
    """Without `out`, `x` is scaled in place. The kernel then reads nothing if the factor is 1."""
    launch(
        _scale, ceil_div(x.numel(), 8192), 8, x=x, factor=factor, out=x if out is None else out, size=x.numel(),
        IN_PLACE=out is None, ADD=adds, BLOCK=8192,
    )  # fmt: skip


def scale_(x: Tensor, factor: Tensor, out: Tensor, adds: bool) -> Tensor:
    """`out = x * factor`, or `out += x * factor` if `adds`. It rounds once, and makes no float32 copy.

    `out` may be `x`.
    """
    is_dense = x.numel() > 0 and x.is_contiguous() and out.is_contiguous()
    if is_dense and support.has_triton(x.device) and out.dtype != torch.float64:
        scale_by_kernel(adds, x, factor, None if out is x else out)
        return out
    return out.addcmul_(x, factor[None]) if adds else torch.mul(x, factor[None], out=out)
