"""`max(x, 0)`."""

import torch
from torch import Tensor

from fp8func.ops.tiles import Value, jit, tl

forward = torch.relu


def backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= 0, 0.0, grad)


@jit
def forward_tile(x: Value) -> Value:
    return tl.where(x < 0, 0.0, x)  # `tl.maximum` would drop a NaN


@jit
def backward_tile(grad: Value, x: Value) -> Value:
    return tl.where(x <= 0, 0.0, grad)
