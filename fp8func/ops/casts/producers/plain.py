"""The source as it is, or for a weight, rounded by `scaling.as_bfloat16`."""

from fp8func import scaling
from fp8func.ops.casts.producers.base import Producer
from fp8func.ops.tiles import Matrix, Value, jit, load, tl
from fp8func.ops.values import Source


@jit
def _plain(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    return (load(source.x, r, c, m, m.stride),)


@jit
def via_bfloat16(
    source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr
) -> tuple:
    x = load(source.x, r, c, m, m.stride)
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x7F7F0000)
    nearest = ((size + 0x7FFF + ((size >> 16) & 1)) & 0x7FFF0000) | (bits >> 31 << 31)
    return (tl.where((bits & 0x7FFFFFFF) < 0x7F800000, nearest.to(tl.float32, bitcast=True), x),)


PLAIN = Producer(lambda source, spec: (scaling.as_seen(source.x, spec.rule), None), _plain)
