"""`x * sigmoid(x)`."""

import torch

from fp8func.ops.tiles import Value, jit, tl

forward, backward = torch.nn.functional.silu, torch.ops.aten.silu_backward


@jit
def sigmoid(x: Value) -> Value:
    """`tl.sigmoid` spends most of its instructions on subnormals, which float8 cannot tell from zero."""
    code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
    return tl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)


@jit
def forward_tile(x: Value) -> Value:
    return x * sigmoid(x)


@jit
def backward_tile(grad: Value, x: Value) -> Value:
    return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))
