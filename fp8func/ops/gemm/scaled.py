"""Any float8 GEMM on real tensors. It pads the operands, and runs cuBLAS, our batched kernel or the reference."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat, scaling, tracing
from fp8func.ops import exact, support
from fp8func.ops.gemm import batched, cublaslt, reference
from fp8func.ops.spec import GemmSpec, alignment, pad, round_up
from fp8func.ops.values import Extent, Float8
from fp8func.recipe import MX, ROW, TENSOR

# Under vmap, members below this many multiply-adds share one Triton launch. Larger ones keep the GPU busy
# for longer than a cuBLAS call keeps the host.
_BATCHED_BELOW = 2**35
_BLOCKWISE = {(1, 128): F.ScalingType.BlockWise1x128, (128, 128): F.ScalingType.BlockWise128x128}


def _rowwise(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Off Hopper, torch runs a CUTLASS kernel. The branches here avoid the cases that it refuses or gets wrong."""
    if support.uses_cutlass(a.data.device):
        if b.data.dtype != torch.float8_e4m3fn:  # the kernel's second operand must be e4m3, so swap them
            out = _rowwise(spec, b, a, None, dtype).t().contiguous()
            return out if bias is None else out.add_(bias)
        if dtype == torch.float32 and spec.autocast:
            return _rowwise(spec, a, b, None, torch.bfloat16).float()
        if dtype == torch.float16 and bias is None:  # before torch 2.14 it would write bfloat16's bits
            bias = b.data.new_zeros(len(b.data), dtype=dtype)
    return compat.scaled_mm(a.data, b.data.t(), a.scale, b.scale.view(1, -1), bias, None, dtype, spec.fast_accum)


def _blockwise(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """This needs `F.scaled_mm`. `compat.scaled_mm` is wrong unless the count of 128x128 blocks is a multiple of 4."""
    a_scale, b_scale = (
        scale.t().contiguous().t() if block[0] == 1 else scale.contiguous().t()
        for scale, block in ((a.scale, spec.a_block), (b.scale, spec.b_block))
    )
    a_kind, b_kind = _BLOCKWISE[spec.a_block], _BLOCKWISE[spec.b_block]
    return F.scaled_mm(a.data, b.data.t(), a_scale, a_kind, b_scale, b_kind, bias=bias, output_dtype=dtype)


def _mxfp8(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    a_scale, b_scale = (each.scale.contiguous().view(torch.float8_e8m0fnu).flatten() for each in (a, b))
    kind, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(a.data, b.data.t(), a_scale, kind, b_scale, kind, swizzle, swizzle, bias, dtype)


def _mxfp8_in_bfloat16(a: Float8, b: Float8, bias: Tensor | None) -> Tensor:
    """For a GPU without an MXFP8 GEMM. bfloat16 holds the values exactly, so its fast GEMM can multiply them."""
    left, right = (
        data.bfloat16().unflatten(1, (-1, MX[1])).mul_(scaling.unpacked(scale).bfloat16()[..., None]).flatten(1)
        for data, scale in (a, b)
    )
    out = left.new_empty((len(left), len(right)), dtype=torch.float32)
    exact.add_product_(out, left, right.T, fresh=True)
    return out if bias is None else out.add_(bias)


def _cublas(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None and dtype == torch.float32:  # cuBLAS has no bias for float32 output
        return _cublas(spec, a, b, None, dtype).add_(bias)
    # cuBLAS refuses pointers that are not 16-byte aligned, as elements of stacked tensors are.
    if a.scale.data_ptr() % 16 or b.scale.data_ptr() % 16:
        a, b = Float8(a.data, a.scale.clone()), Float8(b.data, b.scale.clone())
    if bias is not None and (bias.data_ptr() % 16 or not bias.is_contiguous()):
        bias = bias.clone(memory_format=torch.contiguous_format)
    if spec.a_block != TENSOR:
        return {ROW: _rowwise, MX: _mxfp8}.get(spec.a_block, _blockwise)(spec, a, b, bias, dtype)
    out = a.data.new_empty((len(a.data), len(b.data)), dtype=dtype)
    if cublaslt.takes(a, b, bias, out):
        cublaslt.multiply(spec.fast_accum, a, b, bias, out, False)
        return out
    return compat.scaled_mm(a.data, b.data.t(), a.scale, b.scale, bias, None, dtype, spec.fast_accum)


def _batched(spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    batch = a.data.shape[:-2]
    a, b = (Float8(*(tensor.flatten(0, len(batch) - 1) for tensor in each)) for each in (a, b))
    bias = None if bias is None else bias.flatten(0, -2)
    if spec.a_block in (TENSOR, ROW) and math.prod(a.data.shape[1:]) * b.data.shape[1] < _BATCHED_BELOW:
        out = batched.batched_matmul(a, b, bias, dtype, spec.fast_accum)
    else:
        members = zip(map(Float8, *a), map(Float8, *b), [None] * len(a.data) if bias is None else bias, strict=True)
        out = torch.stack([_cublas(spec, *member, dtype) for member in members])
    return out.view(*batch, *out.shape[1:]).detach()


def _row_major(x: Float8, multiple: int) -> Float8:
    rows, columns = x.data.shape[-2:]
    if rows % multiple or columns % multiple or x.data.stride()[-2:] != (columns, 1):
        return Float8(pad(x.data, round_up(rows, multiple), round_up(columns, multiple)).contiguous(), x.scale)
    return x


def is_native(spec: GemmSpec, device: torch.device) -> bool:
    needs_float32 = spec.dtype in ("float32", "float64") and not spec.autocast
    return not spec.emulate and support.is_native(device, spec.a_block, needs_float32)


def product_layout(spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None) -> tracing.Buffer:
    return tracing.dense((*a.data.shape[:-2], extent.rows, extent.columns), spec.out_dtype)


@tracing.step(product_layout)
def product(spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None) -> Tensor:
    """`a @ b.T + bias` without its padding. The result is contiguous, and never a view."""
    rows, columns, wanted = extent.rows, extent.columns, spec.out_dtype
    dtype = torch.float32 if wanted == torch.float64 else wanted
    if not (a.data.numel() and b.data.numel()):
        out = torch.zeros(*a.data.shape[:-2], rows, columns, dtype=wanted, device=a.data.device)
        return out if bias is None else out.add_(bias.unsqueeze(-2))
    multiple = alignment(spec.a_block)
    a, b = _row_major(a, multiple), _row_major(b, multiple)
    if bias is not None and columns != b.data.shape[-2]:
        bias = F.pad(bias, (0, b.data.shape[-2] - columns))
    if not is_native(spec, a.data.device):
        widens = spec.a_block == MX and a.data.ndim == 2 and not spec.emulate and support.has_triton(a.data.device)
        out = _mxfp8_in_bfloat16(a, b, bias) if widens else reference.matmul(spec, a, b, bias)
    elif a.data.ndim > 2:
        out = _batched(spec, a, b, bias, dtype)
    else:  # dropping padded rows beforehand spares a copy of the output
        drops = spec.a_block == TENSOR and rows != len(a.data)
        out = _cublas(spec, Float8(a.data[:rows], a.scale) if drops else a, b, bias, dtype)
    if out.shape[-2] != rows or out.shape[-1] != columns:
        return out[..., :rows, :columns].to(wanted, copy=True, memory_format=torch.contiguous_format)
    return out if out.dtype == wanted else out.to(wanted)
