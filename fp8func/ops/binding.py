"""The two ways to bind a stage's operators.

*Dispatched* operators take any tensors, under any transform. *Direct* ones take plain tensors on the current
device, whose dtypes and feature sizes stay those of their first call. They spare a small layer most of its host time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fp8func import compat
from fp8func.ops import gemm, library, support
from fp8func.ops.spec import CastSpec, GemmSpec, reader, remember
from fp8func.ops.values import NO_AMAXES, NO_SCALES, Amaxes, Extent, Float8, Operand, Scales, Source


class Cast(Protocol):
    def __call__(
        self, source: Source, scales: Scales = ..., earlier: Amaxes = ..., after: Tensor | None = ...
    ) -> Operand: ...


class Matmul(Protocol):
    def __call__(
        self, a: Float8, b: Float8, extent: Extent, bias: Tensor | None = ..., addend: Tensor | None = ...
    ) -> Tensor: ...


class Operators(NamedTuple):
    cast: Callable[[CastSpec], Cast]
    matmul: Callable[[GemmSpec], Matmul]
    blank: Callable[[Tensor], Tensor]  # one element like a tensor's
    exact: Callable[..., Tensor] = torch.nn.functional.linear  # `a @ b.T + bias` in high precision
    total: Callable[[Source, torch.dtype], Tensor] = lambda source, dtype: source.x.sum(0, dtype=dtype)  # over tokens


def _direct_cast(spec: CastSpec) -> Cast:
    bound: dict[Any, Any] = {}

    def cast(source: Source, scales: Scales = NO_SCALES, earlier: Amaxes = NO_AMAXES, after: Any = None) -> Operand:
        x = source.x
        found = bound.get(x.shape) if compat.is_dense(x) else ()
        if found is None:
            suits = library.has_kernel(x, spec) and x.dtype != torch.float64
            run, names = support.kernels().bind_cast(spec, source, scales, earlier) if suits else (None, ())
            found = remember(bound, x.shape, (run, reader(names, spec)) if suits else ())
        if not found:
            return library.cast(spec, source, scales, earlier)
        return found[1](found[0](source + scales + earlier), source, scales)

    return cast


def _direct_matmul(spec: GemmSpec) -> Matmul:
    bound: dict[Extent, Any] = {}

    def matmul(
        a: Float8, b: Float8, extent: Extent, bias: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        return (bound.get(extent) or remember(bound, extent, gemm.bind(spec, a, b, extent, bias)))(a, b, bias, addend)

    return matmul


def _direct_blank(like: Tensor) -> Tensor:
    return compat.empty_on_current_gpu((1,), (1,), like.dtype) if like.is_cuda else like.new_empty(1)


DIRECT = Operators(_direct_cast, _direct_matmul, _direct_blank)
DISPATCHED = Operators(
    lambda spec: partial(library.cast, spec), lambda spec: partial(library.matmul, spec), lambda like: like.new_empty(1)
)
