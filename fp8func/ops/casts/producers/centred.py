"""`x - centre`, with each row times its `weight` if there is one.

Subtracting a common row spends float8's precision on the differences between the rows.
"""

from torch import Tensor

from fp8func.ops.casts.producers.base import Producer
from fp8func.ops.spec import CastSpec
from fp8func.ops.tiles import Matrix, Value, inside, jit, load, tl
from fp8func.ops.values import Source, required


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    x, centre = load(source.x, r, c, m, m.stride), tl.load(source.centre + c, c < m.columns, 0.0)
    x -= centre[None, :]
    if source.weight is not None:
        x *= tl.load(source.weight + r, r < m.rows, 0.0)[:, None]
    return (tl.where(inside(r, c, m.rows, m.columns), x, 0.0),)


def _reference(source: Source, spec: CastSpec) -> tuple[Tensor, None]:
    centred = source.x.float() - required(source.centre)
    return centred if source.weight is None else centred * source.weight[:, None], None


CENTRED = Producer(_reference, _tile)
