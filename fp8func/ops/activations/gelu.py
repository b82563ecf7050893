"""`x * Phi(x)`, with the normal distribution's exact `Phi`."""

import torch

from fp8func.ops.tiles import Value, jit, tl

forward, backward = torch.nn.functional.gelu, torch.ops.aten.gelu_backward


@jit
def _phi(x: Value) -> Value:
    return 0.5 + 0.5 * tl.math.erf(x * 0.7071067811865476)


@jit
def forward_tile(x: Value) -> Value:
    return x * _phi(x)


@jit
def backward_tile(grad: Value, x: Value) -> Value:
    return grad * (_phi(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x))
