"""RMSNorm: `x * rstd * gain`. The first cast finds `rstd` as its by-product, and the backward pass's is given it."""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.casts.producers.base import Producer
from fp8func.ops.launch import aligned, launch
from fp8func.ops.spec import CastSpec, allocate, ceil_div, power_of_two_from
from fp8func.ops.tiles import Matrix, Tile, Value, follow, inside, jit, load, offsets, rounded, store, tl
from fp8func.ops.values import Source, required
from fp8func.tracing import Buffer, dense

_ELEMENTS = 8192  # in a tile of the backward pass, at least
_PROGRAMS_PER_CORE = 2


def _reference(source: Source, spec: CastSpec) -> tuple[Tensor, Tensor]:
    x = source.x.float()
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + spec.eps) if source.rstd is None else source.rstd
    return (x * rstd * required(source.gain).float().unsqueeze(-2)).to(source.x.dtype), rstd


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    x, gain = load(source.x, r, c, m, m.stride), tl.load(source.gain + c, c < m.columns, 0.0).to(tl.float32)
    if source.rstd is None:  # the tile holds whole rows
        rstd = tl.math.rsqrt(tl.sum(x * x, 1) / m.columns + m.eps)
        if byproduct is not None:
            tl.store(byproduct + r, rstd, r < m.rows)
    else:
        rstd = tl.load(source.rstd + r, r < m.rows, 0.0)
    return (tl.where(inside(r, c, m.rows, m.columns), rounded(x * rstd[:, None] * gain[None, :], source.x), 0.0),)


@jit(do_not_specialize=["rows"])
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


@jit(do_not_specialize=["count"])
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


def _gradient_layouts(source: Source) -> tuple[Buffer, Buffer]:
    gain = required(source.gain)
    return dense(source.x.shape, source.x.dtype), dense(gain.shape, gain.dtype)


@tracing.planned
def gradients_by_kernel(_: None, source: Source) -> tuple[Tensor, Tensor]:
    """One pass gives both gradients. torch's own kernels read everything once for each."""
    rows, columns = source.x.shape[0], int(source.x.shape[1])
    gpu, width = support.properties(source.x.get_device()), power_of_two_from(columns)
    height, warps = max(1, min(16, _ELEMENTS // width)), min(32, max(8, width // 512))
    count = tracing.smaller(ceil_div(rows, height), _PROGRAMS_PER_CORE * gpu.multi_processor_count)
    grad_x, grad_gain = _gradient_layouts(source)
    out = allocate({"grad_x": grad_x, "grad_gain": grad_gain, "parts": dense((count, columns))}, source.x)
    shared = dict(source=Source._make(map(aligned, source)), columns=columns, OVERLAP=gpu.major >= 9, **out)
    launch(_norm_rows, count, warps, rows=rows, ROWS=height, COLUMNS=width, **shared)
    launch(_norm_gain, ceil_div(columns, 16), 8, count=count, ROWS=256, COLUMNS=16, **shared)
    return out["grad_x"], out["grad_gain"]


@tracing.step(_gradient_layouts)
def _gradients(source: Source) -> tuple[Tensor, Tensor]:
    x, rstd, gain, grad = source.x, required(source.rstd), required(source.gain), required(source.grad).float()
    normed, scaled = x.float() * rstd, grad * gain.float()
    grad_x = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return grad_x.to(x.dtype).contiguous(), (grad * normed).sum(0).to(gain.dtype)


def backward(grad: Tensor, source: Source, emulate: bool) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `gain`. The formula serves the compiler too, which fuses it with its neighbours."""
    source = source._replace(grad=grad)
    if not emulate and tracing.is_direct(*source) and support.has_triton(grad.device) and grad.numel():
        return gradients_by_kernel(None, source)
    return _gradients(source)


FIRST = Producer(
    _reference,
    _tile,
    Tile(0, 0, 0),
    byproduct=lambda shape, spec: dense((*shape[:-1], 1)),
    again="rms_norm_again",
    backward=backward,
)
AGAIN = Producer(_reference, _tile, Tile(64, 128, 4))
