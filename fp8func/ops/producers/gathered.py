"""The rows of `x` that `picks` names, with zeros for -1. `x` may be float8 already."""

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
    return x.take_along_dim(picks[..., None].long() + 1, -2)


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    picks = tl.load(source.picks + r, r < m.rows, -1)
    wanted = (picks >= 0)[:, None] & (c < m.columns)[None, :]
    return (tl.load(source.x + offsets(picks, c, m.stride), wanted, 0.0).to(tl.float32),)


GATHERED = Producer(lambda source, spec: (gather(source), None), _tile)
