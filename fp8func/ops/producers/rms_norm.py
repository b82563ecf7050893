"""RMSNorm: `x * rstd * gain`. The first cast finds `rstd` as its by-product, and the backward pass's is given it."""

import torch
from torch import Tensor

from fp8func import compat
from fp8func.ops import support
from fp8func.ops.producers.base import Producer
from fp8func.ops.spec import CastSpec, dense
from fp8func.ops.tiles import Matrix, Tile, Value, inside, jit, load, rounded, tl
from fp8func.ops.values import Source, need


def _reference(source: Source, spec: CastSpec) -> tuple[Tensor, Tensor]:
    x = source.x.float()
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + spec.eps) if source.rstd is None else source.rstd
    return (x * rstd * need(source.gain).float().unsqueeze(-2)).to(source.x.dtype), rstd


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


def backward(g: Tensor, source: Source, emulate: bool) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `gain`. The formula serves the compiler, which fuses it with its neighbours."""
    x, rstd, gain = source.x, need(source.rstd), need(source.gain)
    if not emulate and compat.is_plain(g, x, rstd, gain) and support.has_triton(x.device) and x.numel():
        return support.kernels().norm_gradients(source._replace(grad=g))
    normed, scaled = x.float() * rstd, g.float() * gain.float()
    grad_x = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (g.float() * normed).sum(0).to(gain.dtype)


FIRST = Producer(_reference, _tile, Tile(0, 0, 0), byproduct=lambda shape, spec: dense((*shape[:-1], 1)))
AGAIN = Producer(_reference, _tile, Tile(64, 128, 4))
