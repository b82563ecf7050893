"""A rotary position embedding, in eager code on a GPU, with the bits that torch's own operators give."""

from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.ops import support

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is (batch, heads, length, width). The tables are (batch or 1, length, width)."""
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


def suits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (x.ndim == 4 and x.numel() and x.shape[3] % 2 == 0 and x.shape[3] <= 1024 and x.dtype in _DTYPES):
        return False
    tables = cos.shape == sin.shape and cos.shape[1:] == x.shape[2:] and len(cos) in (1, len(x))
    alike = cos.dtype == sin.dtype and cos.dtype in (x.dtype, torch.float32) and x.device == cos.device == sin.device
    return tables and alike and not (cos.requires_grad or sin.requires_grad) and support.has_triton(x.device)


class _Rotate(torch.autograd.Function):
    """The gradient gets the input's layout, in which the layer before reads it without a copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = torch.empty_like(x, dtype=cos.dtype)
        ctx.save_for_backward(cos, sin)
        ctx.like = y.stride(), x.dtype
        return support.kernels().rotate(x, cos, sin, y, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (cos, sin), (strides, dtype) = ctx.saved_tensors, ctx.like
        if torch.is_grad_enabled() or not compat.is_direct(grad, cos, sin):
            return reference(grad, cos, -sin.roll(sin.shape[-1] // 2, -1)).to(dtype), None, None
        out = torch.empty_strided(grad.shape, strides, dtype=dtype, device=grad.device)
        return support.kernels().rotate(grad, cos, sin, out, True), None, None


rotate = compat.eager_apply(_Rotate)
