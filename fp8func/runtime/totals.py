"""When a weight's gradient may be added to its `.grad` inside the GEMM, which spares a pass over both.

Autograd then gets None for that weight. So this is done only if autograd would have done nothing but that addition.
DDP's hooks, which are in C++, still run, and read `.grad`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp8func import compat
from fp8func.stages.call import Call, Options

# A weight of fewer bytes gains too little to be worth a second plan. The host loses nothing at any size: looking for
# a weight's hooks costs it at most what autograd's own addition does.
LEAST_BYTES = 2**20


def weights_worth_adding(options: Options, call: Call) -> dict[int, int]:
    """By layer, the place of its weight among the eager Function's tensors, if that is trained and large enough."""
    edges, edge = {}, 1 + (call.gain is not None) + (call.shift is not None)
    for i, layer in enumerate(call.layers):
        size = math.prod(layer.weight.shape) * layer.weight.dtype.itemsize
        if options.layers[i].grad_weight and not options.routing and size >= LEAST_BYTES:
            edges[i] = edge
        edge += 1 + (layer.bias is not None) + (layer.probe is not None and not layer.module)
    return edges


def _total(node: Any) -> Tensor | None:
    """The `.grad` to which this node would add a gradient that nobody else sees."""
    if type(node) is not compat.AccumulateGrad:
        return None
    weight = node.variable
    total = weight.grad
    if type(total) is not Tensor or total.requires_grad or total.dtype is not weight.dtype:
        return None
    if total.layout is not torch.strided or compat.has_gradient_hooks(weight) or not compat.will_accumulate(node):
        return None
    return None if compat.has_node_hooks(node) else total


def weight_totals(function: Any, edges: dict[int, int]) -> list[Tensor | None]:
    """In the eager Function's backward pass: each of these weights' `.grad`, or None where it may not be added to."""
    if function.was_hooked and compat.has_post_hooks(function):
        return []
    nodes, totals = function.next_functions, []
    taken: dict[Any, Tensor] = {}
    for edge in edges.values():
        node = nodes[edge][0]
        total = None if node in taken else _total(node)  # one launch must not add to a tied weight's gradient twice
        if total is not None:
            taken[node] = total
        totals.append(total)
    increment_version(taken.values())  # a kernel writes by address, which moves no version counter
    return totals
