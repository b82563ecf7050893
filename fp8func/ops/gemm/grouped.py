"""The GEMM for groups: tokens lie in the slots of a `Route`, and a weight is a stack of matrices.

A product has one of two forms. *By rows*, each group's slots meet that group's matrix. *By depth*, both operands are
transposed, and each group's slots are contracted to a matrix of its own.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func import scaling, tracing
from fp8func.ops import library, support
from fp8func.ops.gemm import checks, grouped_kernel
from fp8func.ops.gemm.operators import spec_from
from fp8func.ops.routing.routes import UNBATCHED
from fp8func.ops.spec import GemmSpec, dtype_name, round_up
from fp8func.ops.values import Extent, Float8, Route
from fp8func.recipe import MX, TENSOR


def _reference(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, ends: Tensor, extent: Extent) -> Tensor:
    """The product in plain torch, which reads the groups' sizes on the host."""

    def values(x: Float8, block: Any, *at: Any) -> Tensor:
        if x.scale is None:
            return x.data[at].to(torch.promote_types(x.data.dtype, torch.float32))
        return scaling.dequantize(x.data[at], x.scale[at] if x.scale.ndim else x.scale, block)

    left, bounds = values(a, spec.a_block), itertools.pairwise([0, *ends.tolist()])
    with torch.autocast(left.device.type, enabled=False):
        if b.data.ndim == 2:
            left, right = left[: extent.rows], values(b, spec.b_block)[: extent.columns]
            return torch.stack([left[:, start:end] @ right[:, start:end].T for start, end in bounds])
        out = left.new_zeros(extent.rows, extent.columns)
        for group, (start, end) in enumerate(bounds):
            if end > start:
                right = values(b, spec.b_block, group)[: extent.columns, : extent.depth]
                out[start:end] = left[start:end, : extent.depth] @ right.T + (0 if bias is None else bias[group])
    return out


def _aligned(data: Tensor) -> Tensor:
    """The data as tensor descriptors want it: each row is contiguous, and starts at a multiple of 16 bytes."""
    *outer, inner = data.stride()
    if inner == 1 and not (data.data_ptr() % 16 or any(stride % 16 or not stride for stride in outer)):
        return data
    aligned = data.new_empty(*data.shape[:-1], round_up(data.shape[-1], 16))
    return aligned[..., : data.shape[-1]].copy_(data)


def _kernel_for(a: Float8) -> Callable[..., Tensor]:
    if a.scale is None or not support.has_gluon(a.data.device):
        return grouped_kernel.grouped_matmul
    from fp8func.ops.gemm import grouped_hopper

    return grouped_hopper.grouped_matmul


def _layout(spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Any, groups: Any, ends: Tensor) -> Any:
    count = ends.shape if b.data.ndim == 2 else ()
    return tracing.dense((*count, extent.rows, extent.columns), spec.out_dtype)


@tracing.step(_layout)
def _product(
    spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None, groups: Tensor, ends: Tensor
) -> Tensor:
    (rows, columns, _), device, wanted = extent, a.data.device, spec.out_dtype
    if spec.emulate or not (a.data.numel() and b.data.numel()):
        native = False
    elif a.scale is None:
        native = support.has_triton(device) and a.data.dtype != torch.float64
    else:
        native = support.is_native(device, spec.a_block, False, True)
    if spec.a_block == MX and a.scale is not None and not spec.emulate and support.has_triton(device):
        # bfloat16 holds MXFP8's values exactly, and the kernel then reads no size on the host.
        a, b = (Float8(scaling.dequantize(*each, MX).bfloat16(), None) for each in (a, b))  # type: ignore[arg-type]
        return _product(spec._replace(a_block=TENSOR, b_block=TENSOR), a, b, extent, bias, groups, ends)
    if native:
        checks.check_grouped_matmul(_product, spec, a, b, bias)
        operands = Float8(_aligned(a.data), a.scale), Float8(_aligned(b.data), b.scale), bias
        out = _kernel_for(a)(spec, *operands, groups, ends, rows, columns)
    else:
        out = _reference(spec, a, b, bias, ends, extent)
    return out.to(wanted) if out.shape[-1] == columns else out[..., :columns].to(wanted, copy=True).contiguous()


def _arguments(text: str, rows: int, columns: int, depth: int, copies: int, *tensors: Any) -> tuple[Any, ...]:
    return spec_from(text), Float8(*tensors[:2]), Float8(*tensors[2:4]), Extent(rows, columns, depth), *tensors[4:]


_grouped_matmul = library.define_gemm(
    "grouped_matmul(str spec, SymInt rows, SymInt columns, SymInt depth, SymInt copies, Tensor a, Tensor? a_scale,"
    " Tensor b, Tensor? b_scale, Tensor? bias, Tensor groups, Tensor ends) -> Tensor",
    lambda *args: _product(*_arguments(*args)),
    lambda *args: tracing.empty("product", _layout(*_arguments(*args)), args[-1]),
    lambda spec, rows, columns, depth, copies, *_, out_shape: 2 * copies * columns * (rows if out_shape[2:] else depth),
    UNBATCHED,
)


def matmul(route: Route, spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None = None) -> Tensor:
    if tracing.is_direct(*a, *b, bias, route.groups, route.ends):
        return _product(spec, a, b, extent, bias, route.groups, route.ends)
    return _grouped_matmul(library.as_text(spec), *extent, route.slots.numel(), *a, *b, bias, route.groups, route.ends)


def exact(route: Route, emulate: bool, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`matmul` for operands in high precision."""
    spec = GemmSpec(TENSOR, TENSOR, dtype_name(a.dtype), False, emulate)
    left, right = (Float8(data, None) for data in (a, b))  # type: ignore[arg-type]
    return matmul(route, spec, left, right, Extent(a.shape[0], b.shape[-2], a.shape[1]), bias).to(dtype)
