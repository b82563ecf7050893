"""The gradient of a cross-entropy by its logits `x`, without the target's column. `x` may hold a slice of the classes.

With `p` the softmax and `t = tanh(x / cap)`, or 0 without a cap, it is `weight * (p * (1 - t**2) + eps * t**2)`, and 0
in the target's column. The loss adds that column and label smoothing's constant `-eps` in high precision.
"""

import torch
from torch import Tensor

from fp8func.ops.casts.producers.base import Producer
from fp8func.ops.spec import CastSpec
from fp8func.ops.tiles import Matrix, Tile, Value, inside, jit, load, tl
from fp8func.ops.values import Source, required


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x.float() if cap is None else cap * torch.tanh(x.float() / cap)


@jit
def capped_tile(x: Value, cap: Value) -> Value:
    if cap is not None:
        x = cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)
    return x


def _reference(source: Source, spec: CastSpec) -> tuple[Tensor, None]:
    logits = capped(source.x, spec.cap)
    dense = torch.exp(logits - required(source.lse)[:, None])
    if spec.cap is not None:
        dense += (logits / spec.cap).square() * (spec.eps - dense)
    is_target = torch.arange(logits.shape[1], device=logits.device) == required(source.target)[:, None]
    return (dense * required(source.weight)[:, None]).masked_fill_(is_target, 0.0), None


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    logits, target = load(source.x, r, c, m, m.stride), tl.load(source.target + r, r < m.rows, 0)
    lse, weight = tl.load(source.lse + r, r < m.rows, 0.0), tl.load(source.weight + r, r < m.rows, 0.0)
    logits = capped_tile(logits, m.cap)
    dense = tl.exp(logits - lse[:, None])
    if m.cap is not None:
        tanh = logits * (1 / m.cap)
        dense += tanh * tanh * (m.eps - dense)
    wanted = inside(r, c, m.rows, m.columns) & (c[None, :] != target[:, None])
    return (tl.where(wanted, dense * weight[:, None], 0.0),)


GRADIENT = Producer(_reference, _tile, Tile(64, 128, 8))
