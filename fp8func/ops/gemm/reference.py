"""The GEMM in plain torch: the path for every device, and the reference for the others."""

import itertools

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.ops.spec import GemmSpec
from fp8func.ops.values import Float8


@torch.no_grad()  # an exported program may call it with tensors that require grad
def matmul(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None) -> Tensor:
    """`a @ b.T + bias` in float32. The scales are applied first, so it overflows only if an unquantized one would."""
    left, right = scaling.dequantize(*a, spec.a_block), scaling.dequantize(*b, spec.b_block)
    out = left.new_empty(*left.shape[:-1], right.shape[-2])
    # One product per member, so that vmap equals a loop exactly. `out=` keeps autocast away.
    for member in itertools.product(*map(range, left.shape[:-2])):
        torch.mm(left[member], right[member].T, out=out[member])
    return out if bias is None else out.add_(bias.unsqueeze(-2))
