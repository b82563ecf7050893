"""GELU by its tanh approximation, which is `x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3))`."""

from functools import partial

import torch

from fp8func.ops.activations.silu import sigmoid
from fp8func.ops.tiles import Value, jit, tl  # noqa: F401 - Triton's interpreter looks for tl

forward = partial(torch.nn.functional.gelu, approximate="tanh")
backward = partial(torch.ops.aten.gelu_backward, approximate="tanh")


@jit
def _gate(x: Value) -> Value:
    return sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@jit
def forward_tile(x: Value) -> Value:
    return x * _gate(x)


@jit
def backward_tile(grad: Value, x: Value) -> Value:
    gate = _gate(x)
    return grad * gate * (1 + (1 - gate) * x * (1.5957691216057308 + 0.21406444881780073 * x * x))
