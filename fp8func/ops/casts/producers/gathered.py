"""The rows of `x` that `picks` names, each times its `weight` if there is one.

A pick of -1 gives a row of zeros. `x` may be in float8 already.
"""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops.casts.producers.base import Producer
from fp8func.ops.tiles import Matrix, Value, jit, offsets, tl
from fp8func.ops.values import Source, required


def _layout(source: Source) -> tracing.Buffer:
    is_widened = source.x.element_size() == 1 or source.weight is not None
    return tracing.dense(source.shape, torch.float32 if is_widened else source.x.dtype)


@tracing.step(_layout)
def _picked_rows(source: Source) -> Tensor:
    x = source.x.float() if source.x.element_size() == 1 else source.x
    x = torch.nn.functional.pad(x, (0, 0, 1, 0)).take_along_dim(required(source.picks)[..., None].long() + 1, -2)
    return (x if source.weight is None else x.float() * source.weight[..., None]).contiguous()


def gather(source: Source) -> Tensor:
    """The matrix of a source that has no producer: its picked rows if it has `picks`, and otherwise `x`."""
    return source.x if source.picks is None else _picked_rows(source)


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    picks = tl.load(source.picks + r, r < m.rows, -1)
    wanted = (picks >= 0)[:, None] & (c < m.columns)[None, :]
    value = tl.load(source.x + offsets(picks, c, m.stride), wanted, 0.0).to(tl.float32)
    if source.weight is not None:
        value *= tl.load(source.weight + r, r < m.rows, 0.0)[:, None]
    return (value,)


GATHERED = Producer(lambda source, spec: (gather(source), None), _tile)
