"""A stage's operators for groups: tokens lie in the slots of a `Route`, and a weight is a stack of matrices.

A product has one of two forms. *By rows*, each group's slots meet that group's matrix. *By depth*, both operands are
transposed, and each group's slots are contracted to a matrix of its own.
"""

import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import scaling
from fp8func.ops import library, routing, support, verify
from fp8func.ops.binding import DISPATCHED, Operators
from fp8func.ops.spec import CastSpec, GemmSpec, round_up
from fp8func.ops.values import NO_AMAXES, NO_SCALES, Amaxes, Extent, Float8, Operand, Route, Scales, Source, need
from fp8func.recipe import MX, TENSOR, Rule


def _reference(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, ends: Tensor, extent: Extent) -> Tensor:
    """It reads the groups' sizes on the host."""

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
    """As tensor descriptors want it: rows that are contiguous, and all start at a multiple of 16 bytes."""
    *outer, inner = data.stride()
    if inner == 1 and not (data.data_ptr() % 16 or any(stride % 16 or not stride for stride in outer)):
        return data
    aligned = data.new_empty(*data.shape[:-1], round_up(data.shape[-1], 16))
    return aligned[..., : data.shape[-1]].copy_(data)


def _blank(text: str, rows: int, columns: int, _: int, __: int, a: Tensor, ___: Any, b: Tensor, *rest: Any) -> Tensor:
    groups = rest[-1].shape if b.ndim == 2 else ()
    return a.new_empty(*groups, rows, columns, dtype=getattr(torch, library.gemm_spec(text).dtype))


def _product(
    spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None, groups: Tensor, ends: Tensor
) -> Tensor:
    (rows, columns, _), device, wanted = extent, a.data.device, getattr(torch, spec.dtype)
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
        verify.grouped_matmul(_product, spec, a, b, bias)
        operands = Float8(_aligned(a.data), a.scale), Float8(_aligned(b.data), b.scale), bias
        out = support.kernels().grouped_matmul(spec, *operands, groups, ends, rows, columns)
    else:
        out = _reference(spec, a, b, bias, ends, extent)
    return out.to(wanted) if out.shape[-1] == columns else out[..., :columns].to(wanted, copy=True).contiguous()


def _run(text: str, rows: int, columns: int, depth: int, copies: int, *tensors: Any) -> Tensor:
    a, b = Float8(*tensors[:2]), Float8(*tensors[2:4])
    return _product(library.gemm_spec(text), a, b, Extent(rows, columns, depth), *tensors[4:])


_grouped_matmul = library.define_gemm(
    "grouped_matmul(str spec, SymInt rows, SymInt columns, SymInt depth, SymInt copies, Tensor a, Tensor? a_scale,"
    " Tensor b, Tensor? b_scale, Tensor? bias, Tensor groups, Tensor ends) -> Tensor",
    _run,
    _blank,
    lambda spec, rows, columns, depth, copies, *_, out_shape: 2 * copies * columns * (rows if out_shape[2:] else depth),
    routing.UNBATCHED,
)


def _matmul(
    route: Route, spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None = None, addend: None = None
) -> Tensor:
    return _grouped_matmul(library.as_text(spec), *extent, route.slots.numel(), *a, *b, bias, route.groups, route.ends)


def _exact(route: Route, emulate: bool, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    spec = GemmSpec(TENSOR, TENSOR, str(a.dtype).removeprefix("torch."), False, emulate)
    left, right = (Float8(data, None) for data in (a, b))  # type: ignore[arg-type]
    return _matmul(route, spec, left, right, Extent(a.shape[0], b.shape[-2], a.shape[1]), bias)


def cast_stack(
    spec: CastSpec, source: Source, scales: Scales = NO_SCALES, earlier: Amaxes = NO_AMAXES, after: Tensor | None = None
) -> Operand:
    """A tensorwise cast gives all the matrices one scale, by taking them for one tall matrix."""
    w = source.x
    if w.stride(1) == 1 != w.stride(2):  # a transposed stack is its own other layout
        cast = cast_stack(spec._replace(rows=spec.columns, columns=spec.rows), Source(w.mT), scales, earlier, after)
        return cast._replace(rows=cast.columns, columns=cast.rows, source=source)
    if spec.rule.block != TENSOR:
        return library.cast(spec, source, after=after)
    count, height = w.shape[0], round_up(w.shape[1], 16)
    tall = (w if height == w.shape[1] else F.pad(w, (0, 0, 0, height - w.shape[1]))).flatten(0, 1)
    rows, columns, *_ = cast = library.cast(spec, Source(tall), scales, earlier, after)
    return cast._replace(
        rows=rows and Float8(rows.data.unflatten(0, (count, height)), rows.scale),
        columns=columns and Float8(columns.data.unflatten(1, (count, height)).transpose(0, 1), columns.scale),
        source=source,
    )


def _cast(
    route: Route,
    spec: CastSpec,
    source: Source,
    scales: Scales = NO_SCALES,
    earlier: Amaxes = NO_AMAXES,
    after: Tensor | None = None,
) -> Operand:
    if source.picks is None:
        return (cast_stack if source.x.ndim == 3 else library.cast)(spec, source, scales, earlier, after)
    if spec.rule.block != TENSOR or not route.is_shared(source.x):
        return library.cast(spec._replace(producer="gathered"), source, scales, earlier, after)
    # A token is cast once. Its bytes then go to its slots through a cast whose scale is 1.
    once = library.cast(spec._replace(rows=True, columns=False), Source(source.x), scales, earlier, after)
    (data, scale), same = need(once.rows), Rule("static", spec.rule.format, amax=spec.rule.largest)
    copying = CastSpec(same, spec.rows, spec.columns, emulate=spec.emulate, producer="gathered")
    rows, columns, *_ = library.cast(copying, source._replace(x=data))
    return once._replace(
        rows=rows and Float8(rows.data, scale), columns=columns and Float8(columns.data, scale), source=source
    )


def operators(route: Route, emulate: bool) -> Operators:
    return DISPATCHED._replace(
        cast=lambda spec: partial(_cast, route, spec),
        matmul=lambda spec: partial(_matmul, route, spec),
        exact=partial(_exact, route, emulate),
        total=lambda source, dtype: routing.sum_rows(source.x, need(source.picks), route.ends, None, dtype),
    )
