"""When a weight's gradient may be added to its `.grad` inside the GEMM, which spares a pass over both.

Autograd then gets None for that weight. So this is done only if autograd would have done nothing but that addition.
DDP's hooks, which are in C++, still run, and read `.grad`.
"""

from typing import Any

import torch
from torch import Tensor

from fp8func import compat


def weight_total(node: Any) -> Tensor | None:
    """The `.grad` to which this node of the running backward pass would add a gradient that nobody else sees."""
    if type(node) is not compat.AccumulateGrad:
        return None
    weight = node.variable
    total = weight.grad
    if type(total) is not Tensor or total.requires_grad or total.dtype is not weight.dtype:
        return None
    if total.layout is not torch.strided or compat.has_gradient_hooks(weight) or not compat.will_accumulate(node):
        return None
    return None if compat.has_pre_hooks(node) or compat.has_post_hooks(node) else total
