"""LoRA adapters beside float8 layers. They stay in high precision, and add to the layers' own results in place.

hidden      = input @ a.T
output     += scaling * hidden @ b.T

grad_hidden = scaling * grad_output @ b
grad_input += grad_hidden @ a
grad_a      = grad_hidden.T @ input
grad_b      = scaling * grad_output.T @ hidden
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func.ops.gemm import low_rank
from fp8func.stages.call import Adapter, AdapterGrads, Options

Matrix = Callable[[torch.dtype], Tensor]  # computes the layers' input in a dtype


class SavedAdapter(NamedTuple):
    adapter: Adapter
    hidden: Tensor


def forward(
    options: Options, adapters: Sequence[Adapter | None], matrix: Matrix, outputs: Sequence[Tensor]
) -> tuple[list[Tensor], tuple[SavedAdapter | None, ...]]:
    """The outputs with their adapters' terms, and what the backward pass needs."""
    matrix, outputs = functools.cache(matrix), list(outputs)
    saved: list[SavedAdapter | None] = [None] * len(adapters)
    for i, adapter in enumerate(adapters):
        if adapter is None:
            continue
        dtype = options.dtype if options.autocast else adapter.a.dtype
        hidden = low_rank.down(matrix(dtype), adapter.a.mT, 1.0)
        outputs[i] = low_rank.add_up(outputs[i], hidden, adapter.b.mT, adapter.scaling)
        saved[i] = SavedAdapter(adapter, hidden)
    return outputs, tuple(saved)


def backward(
    options: Options,
    saved: Sequence[SavedAdapter | None],
    matrix: Matrix,
    grad_outputs: dict[int, Tensor],
    grad_input: Tensor | None,
) -> tuple[Tensor | None, tuple[AdapterGrads, ...]]:
    """`grad_input` plus the adapters' terms, and the adapters' gradients. `grad_outputs` is keyed by layer."""
    matrix, grads = functools.cache(matrix), [AdapterGrads()] * len(saved)
    for i, grad_output in grad_outputs.items():
        if (own := saved[i]) is None:
            continue
        a, b, scaling = own.adapter
        dtype, wanted = own.hidden.dtype, options.layers[i]
        grad_output = grad_output.to(dtype)
        grad_a = grad_b = None
        if wanted.grad_b:
            grad_b = low_rank.over_tokens(grad_output, own.hidden, scaling, b.dtype, transposed=False)
        if wanted.grad_a or grad_input is not None:
            grad_hidden = low_rank.down(grad_output, b, scaling)
        if wanted.grad_a:
            grad_a = low_rank.over_tokens(matrix(dtype), grad_hidden, 1.0, a.dtype, transposed=True)
        if grad_input is not None:
            grad_input = low_rank.add_up(grad_input, grad_hidden, a, 1.0)
        grads[i] = AdapterGrads(grad_a, grad_b)
    return grad_input, tuple(grads)
