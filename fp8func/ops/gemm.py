"""The one caller of the scaled GEMM."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import _torch
from fp8func.ops import cublaslt, reference, support
from fp8func.ops.spec import GemmSpec, alignment, pad, round_up
from fp8func.recipe import ROW, TENSOR

# Under vmap, members below this many multiply-adds share one Triton launch. Larger ones keep the GPU busy
# for longer than a cuBLAS call keeps the host.
_BATCHED_BELOW = 2**35
_BLOCKWISE = {(1, 128): F.ScalingType.BlockWise1x128, (128, 128): F.ScalingType.BlockWise128x128}


def _tensorwise(operands: cublaslt.Operands, dtype: torch.dtype, fast: bool) -> Callable[..., Tensor]:
    """The GEMM for operands just like these. Every route takes it from here, so all get the same algorithm."""
    return cublaslt.bind(operands, dtype, fast) or (
        lambda a, a_scale, b, b_scale, bias: _torch.scaled_mm(a, b.t(), a_scale, b_scale, bias, None, dtype, fast)
    )


def _cublas(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    spec: GemmSpec,
) -> Tensor:
    if bias is not None and dtype == torch.float32:  # cuBLAS has no bias for float32 output
        return _cublas(a, a_scale, b, b_scale, None, dtype, spec).add_(bias)
    # cuBLAS refuses pointers that are not 16-byte aligned, as elements of stacked tensors are.
    if a_scale.data_ptr() % 16 or b_scale.data_ptr() % 16:
        a_scale, b_scale = a_scale.clone(), b_scale.clone()
    if bias is not None and (bias.data_ptr() % 16 or not bias.is_contiguous()):
        bias = bias.clone(memory_format=torch.contiguous_format)
    if spec.a_block == TENSOR:
        operands = (a, a_scale, b, b_scale, bias)
        return _tensorwise(operands, dtype, spec.fast_accum)(*operands)
    if spec.a_block == ROW:
        return _torch.scaled_mm(a, b.t(), a_scale, b_scale.view(1, -1), bias, None, dtype, spec.fast_accum)
    # Only the public function is right when the count of 128x128 blocks is not a multiple of 4.
    a_scale, b_scale = (
        scale.t().contiguous().t() if block[0] == 1 else scale.contiguous().t()
        for scale, block in ((a_scale, spec.a_block), (b_scale, spec.b_block))
    )
    a_kind, b_kind = _BLOCKWISE[spec.a_block], _BLOCKWISE[spec.b_block]
    return F.scaled_mm(a, b.t(), a_scale, a_kind, b_scale, b_kind, bias=bias, output_dtype=dtype)


def _batched(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    spec: GemmSpec,
) -> Tensor:
    batch = a.shape[:-2]
    a, a_scale, b, b_scale = (t.flatten(0, len(batch) - 1) for t in (a, a_scale, b, b_scale))
    bias = None if bias is None else bias.flatten(0, -2)
    if spec.a_block in (TENSOR, ROW) and math.prod(a.shape[1:]) * b.shape[1] < _BATCHED_BELOW:
        from fp8func.ops.kernels import batched_matmul

        out = batched_matmul(a, a_scale, b, b_scale, bias, dtype, spec.fast_accum)
    else:
        biases = [None] * len(a) if bias is None else bias
        out = torch.stack(
            [_cublas(*member, dtype, spec) for member in zip(a, a_scale, b, b_scale, biases, strict=True)]
        )
    return out.view(*batch, *out.shape[1:]).detach()


def _row_major(data: Tensor, multiple: int) -> Tensor:
    rows, columns = data.shape[-2:]
    if rows % multiple or columns % multiple:
        return pad(data, round_up(rows, multiple), round_up(columns, multiple)).contiguous()
    return data if data.stride()[-2:] == (columns, 1) else data.contiguous()


def matmul(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    rows: int,
    columns: int,
    spec: GemmSpec,
) -> Tensor:
    """`a @ b.T + bias` without its padding: `rows` by `columns`, contiguous, and never a view."""
    wanted: torch.dtype = getattr(torch, spec.dtype)
    dtype = torch.float32 if wanted == torch.float64 else wanted
    if not (a.numel() and b.numel()):
        out = torch.zeros(*a.shape[:-2], rows, columns, dtype=wanted, device=a.device)
        return out if bias is None else out.add_(bias.unsqueeze(-2))
    multiple = alignment(spec.a_block)
    a, b = _row_major(a, multiple), _row_major(b, multiple)
    if bias is not None and columns != b.shape[-2]:
        bias = F.pad(bias, (0, b.shape[-2] - columns))
    if spec.emulate or not support.is_native(a.device, spec.a_block, dtype == torch.float32):
        out = reference.matmul(a, a_scale, b, b_scale, bias, spec)
    elif a.ndim > 2:
        out = _batched(a, a_scale, b, b_scale, bias, dtype, spec)
    else:
        # Dropping padded rows beforehand spares a copy of the output.
        a = a[:rows] if spec.a_block == TENSOR and rows != a.shape[0] else a
        out = _cublas(a, a_scale, b, b_scale, bias, dtype, spec)
    if out.shape[-2] != rows or out.shape[-1] != columns:
        return out[..., :rows, :columns].to(wanted, copy=True, memory_format=torch.contiguous_format)
    return out if out.dtype == wanted else out.to(wanted)


def bind_matmul(spec: GemmSpec, device: torch.device) -> Callable[..., Tensor]:
    """`matmul` without its checks, for aligned casts that needed no padding, and a bias that cuBLAS takes."""
    dtype = getattr(torch, spec.dtype)
    if spec.emulate or dtype == torch.float64 or not support.is_native(device, spec.a_block, dtype == torch.float32):
        return lambda a, a_scale, b, b_scale, bias: matmul(a, a_scale, b, b_scale, bias, len(a), len(b), spec)
    if spec.a_block != TENSOR:
        return functools.partial(_cublas, dtype=dtype, spec=spec)
    bound: Any = None

    def run(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal bound
        bound = bound or _tensorwise((a, a_scale, b, b_scale, bias), dtype, spec.fast_accum)
        return bound(a, a_scale, b, b_scale, bias)

    return run
