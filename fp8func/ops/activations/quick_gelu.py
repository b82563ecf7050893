"""CLIP's approximation of GELU, `x * sigmoid(1.702 * x)`. Its derivative is SiLU's at `1.702 * x`."""

import torch
from torch import Tensor

from fp8func.ops.activations import silu
from fp8func.ops.tiles import Value, jit, tl  # noqa: F401 - Triton's interpreter looks for tl


def _widened(x: Tensor) -> Tensor:
    """Compute in at least float32, so that the result is rounded only once, as in torch's own activations."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def forward(x: Tensor) -> Tensor:
    wide = _widened(x)
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


def backward(grad: Tensor, x: Tensor) -> Tensor:
    return silu.backward(_widened(grad), 1.702 * _widened(x)).to(x.dtype)


@jit
def forward_tile(x: Value) -> Value:
    return x * silu.sigmoid(1.702 * x)


@jit
def backward_tile(grad: Value, x: Value) -> Value:
    return silu.backward_tile(grad, 1.702 * x)
