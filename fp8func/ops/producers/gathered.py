"""The rows of `x` that `picks` names, with zeros for -1; each times its `weight`, if any. `x` may be float8 already."""

import torch
from torch import Tensor

from fp8func.ops.producers.base import Producer
from fp8func.ops.tiles import Matrix, Value, jit, offsets, tl
from fp8func.ops.values import Source


def gather(source: Source) -> Tensor:
    """Any source without a producer, as a matrix."""
    x, picks = source.x, source.picks
    if picks is None:
        return x
    x = torch.nn.functional.pad(x.float() if x.element_size() == 1 else x, (0, 0, 1, 0))
    x = x.take_along_dim(picks[..., None].long() + 1, -2)
    return x if source.weight is None else x.float() * source.weight[..., None]


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    picks = tl.load(source.picks + r, r < m.rows, -1)
    wanted = (picks >= 0)[:, None] & (c < m.columns)[None, :]
    value = tl.load(source.x + offsets(picks, c, m.stride), wanted, 0.0).to(tl.float32)
    if source.weight is not None:
        value *= tl.load(source.weight + r, r < m.rows, 0.0)[:, None]
    return (value,)


GATHERED = Producer(lambda source, spec: (gather(source), None), _tile)
