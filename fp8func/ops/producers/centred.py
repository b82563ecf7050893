"""A matrix less a row, which leaves float8 only the differences to hold."""

from fp8func.ops.producers.base import Producer
from fp8func.ops.tiles import Matrix, Value, inside, jit, load, tl
from fp8func.ops.values import Source, need


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    x, centre = load(source.x, r, c, m, m.stride), tl.load(source.centre + c, c < m.columns, 0.0)
    return (tl.where(inside(r, c, m.rows, m.columns), x - centre[None, :], 0.0),)


CENTRED = Producer(lambda source, spec: (source.x.float() - need(source.centre), None), _tile)
