"""RMSNorm: `x * rstd * gain`, where `rstd` is 1 over a row's root mean square. The gain is optional."""

import torch
from torch import Tensor

from fp8func.ops.casts.producers import norm
from fp8func.ops.tiles import Matrix, Value, inside, jit, load, rounded, tl
from fp8func.ops.values import Source


def _unfused(source: Source, eps: float) -> Tensor:
    x = source.x
    return torch.nn.functional.rms_norm(x, x.shape[-1:], source.gain, eps).to(x.dtype)


def _measure(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    x = load(source.x, r, c, m, m.stride)
    if source.gain is not None:
        gain = tl.load(source.gain + c, c < m.columns, 0.0).to(tl.float32)
    if source.moments is None:  # the tile holds whole rows
        rstd = tl.math.rsqrt(tl.sum(x * x, 1) / m.columns + m.eps)
        if byproduct is not None:
            tl.store(byproduct + r, rstd, r < m.rows)
    else:
        rstd = tl.load(source.moments + r, r < m.rows, 0.0)
    value = x * rstd[:, None]
    if source.gain is not None:
        value *= gain[None, :]
    return (tl.where(inside(r, c, m.rows, m.columns), rounded(value, source.x), 0.0),)


PRODUCERS = norm.producers("rms_norm", 1, _measure, _tile, _unfused)
