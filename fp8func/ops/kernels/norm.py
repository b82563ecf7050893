"""The kernels of `producers.rms_norm.backward`. torch's own read everything twice, once for each gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func.ops.kernels import host
from fp8func.ops.kernels.launch import Launch, aligned, bind, names_of, shared_kernels
from fp8func.ops.kernels.tensorwise import follow
from fp8func.ops.spec import dense
from fp8func.ops.tiles import Value, inside, offsets, store
from fp8func.ops.values import Source

_ELEMENTS, _PER_CORE = 8192, 2  # in a tile of whole rows, at least; and programs for each of the GPU's cores


@triton.jit(do_not_specialize=["rows"])
def _norm_rows(
    source: Source, grad_x: Value, parts: Value, rows: Value, columns: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of the input's gradient, and their part of the gain's."""
    follow(OVERLAP)
    c, part = tl.arange(0, COLUMNS), tl.zeros((COLUMNS,), tl.float32)
    gain = tl.load(source.gain + c, c < columns, 0.0).to(tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        r = first + tl.arange(0, ROWS)
        at, mask = offsets(r, c, columns), inside(r, c, rows, columns)
        x, g = tl.load(source.x + at, mask, 0.0).to(tl.float32), tl.load(source.grad + at, mask, 0.0).to(tl.float32)
        rstd = tl.load(source.rstd + r, r < rows, 0.0)[:, None]
        normed, scaled = x * rstd, g * gain[None, :]
        part += tl.sum(g * normed, 0)
        grad = rstd * (scaled - normed * (tl.sum(scaled * normed, 1)[:, None] / columns))
        store(grad_x, grad.to(grad_x.dtype.element_ty), r, c, rows, columns)
    tl.store(parts + tl.program_id(0) * columns + c, part, c < columns)


@triton.jit(do_not_specialize=["count"])
def _norm_gain(
    source: Source, parts: Value, grad_gain: Value, count: Value, columns: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    c, total = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        r = first + tl.arange(0, ROWS)
        total += tl.load(parts + offsets(r, c, columns), inside(r, c, count, columns), 0.0)
    tl.store(grad_gain + c, tl.sum(total, 0).to(grad_gain.dtype.element_ty), c < columns)


@functools.lru_cache(maxsize=4096)
def _prepare(rows: int, columns: int, index: int, dtypes: Any) -> Callable[..., Sequence[Any]]:
    gpu, whole = host.properties(index), triton.next_power_of_2(columns)
    height, shared = max(1, min(16, _ELEMENTS // whole)), {"columns": columns, "OVERLAP": gpu.major >= 9}
    count = min(triton.cdiv(rows, height), _PER_CORE * gpu.multi_processor_count)
    launches = [
        Launch(_norm_rows, count, min(32, max(8, whole // 512)), rows=rows, ROWS=height, COLUMNS=whole, **shared),
        Launch(_norm_gain, triton.cdiv(columns, 16), 8, count=count, ROWS=256, COLUMNS=16, **shared),
    ]
    buffers = {
        "grad_x": dense((rows, columns), dtypes.x),
        "grad_gain": dense((columns,), dtypes.gain),
        "parts": dense((count, columns)),
    }
    return bind(
        launches, names_of(Source._fields, dtypes), buffers, shared_kernels("norm", columns, index, dtypes), index
    )


def norm_gradients(source: Source) -> tuple[Tensor, Tensor]:
    x, dtypes = source.x, Source._make([None if tensor is None else tensor.dtype for tensor in source])
    with torch.cuda.device_of(x):
        grad_x, grad_gain, *_ = _prepare(*x.shape, x.get_device(), dtypes)([*map(aligned, source)])
    return grad_x, grad_gain
