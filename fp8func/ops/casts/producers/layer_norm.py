"""LayerNorm: `(x - mean) * rstd * gain + shift`, where `rstd` is 1 over a row's standard deviation.

The gain and the shift are optional. The variance is taken about the mean, so a large mean cancels no digits.
"""

import functools

import torch
from torch import Tensor

from fp8func.ops.casts.producers import norm
from fp8func.ops.tiles import Matrix, Value, inside, jit, load, rounded, tl
from fp8func.ops.values import Source


def _unfused(source: Source, eps: float) -> Tensor:
    """On a GPU, torch's LayerNorm needs all its inputs in one dtype, so they are promoted first."""
    inputs = source.x, source.gain, source.shift
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in inputs if tensor is not None])
    gain, shift = (None if tensor is None else tensor.to(dtype) for tensor in inputs[1:])
    return torch.nn.functional.layer_norm(source.x.to(dtype), source.x.shape[-1:], gain, shift, eps).to(source.x.dtype)


def _measure(x: Tensor, eps: float) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    rstd = torch.rsqrt((x - mean).square().mean(-1, keepdim=True) + eps)
    return torch.cat([rstd, mean], -1)


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    x = load(source.x, r, c, m, m.stride)
    if source.moments is None:  # the tile holds whole rows
        mean = tl.sum(x, 1) / m.columns
        centred = tl.where((c < m.columns)[None, :], x - mean[:, None], 0.0)
        rstd = tl.math.rsqrt(tl.sum(centred * centred, 1) / m.columns + m.eps)
    else:
        rstd = tl.load(source.moments + 2 * r, r < m.rows, 0.0)
        mean = tl.load(source.moments + 2 * r + 1, r < m.rows, 0.0)
        centred = x - mean[:, None]
    value = centred * rstd[:, None]
    if source.gain is not None:  # gain and shift are loaded after the sums, which saves many registers
        value *= tl.load(source.gain + c, c < m.columns, 0.0).to(tl.float32)[None, :]
    if source.shift is not None:
        value += tl.load(source.shift + c, c < m.columns, 0.0).to(tl.float32)[None, :]
    if byproduct is not None:
        tl.store(byproduct + 2 * r, rstd, r < m.rows)
        tl.store(byproduct + 2 * r + 1, mean, r < m.rows)
    return (tl.where(inside(r, c, m.rows, m.columns), rounded(value, source.x), 0.0),)


PRODUCERS = norm.producers("layer_norm", 2, _measure, _tile, _unfused, narrow_grad=True)
