"""The rules of `fp8func.scaling` in Triton, bit for bit, and a tile's loads and stores."""

from typing import TypeAlias

import triton
import triton.language as tl

Value: TypeAlias = tl.tensor


@triton.jit
def finite_or_nan(x: Value) -> Value:
    """Infinities as NaN, which `tl.max` ignores and the float8 conversion keeps. A select costs registers."""
    return tl.fma(x, 0.0, x)


@triton.jit
def as_seen(x: Value, VIA_BFLOAT16: tl.constexpr) -> Value:
    if VIA_BFLOAT16:
        bits = x.to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x7F7F0000)
        rounded = ((size + 0x7FFF + ((size >> 16) & 1)) & 0x7FFF0000) | (bits >> 31 << 31)
        x = tl.where((bits & 0x7FFFFFFF) < 0x7F800000, rounded.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def prediction(scale: Value, initialized: Value) -> Value:
    bits = scale.to(tl.int32, bitcast=True)
    return tl.where((initialized != 0) & (bits >= 0x00800000) & (bits <= 0x7E800000), scale, 0.0)


@triton.jit
def amax_of(x: Value, axis: tl.constexpr = None) -> Value:
    return tl.maximum(tl.max(tl.abs(finite_or_nan(x)), axis), 0.0)


@triton.jit
def scale_of(amax: Value, LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> Value:
    scale = tl.math.div_rn(amax, tl.full(amax.shape, LARGEST, tl.float32)) * HEADROOM  # `/` is approximate
    bits = tl.minimum(tl.maximum(scale.to(tl.int32, bitcast=True), 0x00800000), 0x7E800000)  # 2**-126, 2**126
    if POWER_OF_TWO:
        bits = (bits + 0x007FFFFF) & 0x7F800000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(scale: Value) -> Value:
    return tl.math.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)


@triton.jit
def to_float8(x: Value, inverse: Value, dtype: tl.constexpr) -> Value:
    return (finite_or_nan(x) * inverse).to(dtype)  # the hardware's conversion saturates


@triton.jit
def offsets(r: Value, c: Value, stride: Value) -> Value:
    return r.to(tl.int64)[:, None] * stride + c[None, :]


@triton.jit
def inside(r: Value, c: Value, rows: Value, columns: Value) -> Value:
    return (r < rows)[:, None] & (c < columns)[None, :]


@triton.jit
def load(x: Value, r: Value, c: Value, rows: Value, columns: Value, stride: Value) -> Value:
    return tl.load(x + offsets(r, c, stride), inside(r, c, rows, columns), 0.0).to(tl.float32)


@triton.jit
def store(data: Value, tile: Value, r: Value, c: Value, rows: Value, columns: Value) -> None:
    tl.store(data + offsets(r, c, columns), tile, inside(r, c, rows, columns))


@triton.jit
def store_both(data: Value, data_t: Value, tile: Value, r: Value, c: Value, rows: Value, columns: Value) -> None:
    """Store one float8 tile in whichever layouts are wanted.

    ptxas 12 silently miscompiles a float8 tile that is stored both plainly and transposed, for some register
    layouts (triton-lang/triton issue 11111). Loading the tile back from the cache avoids that, and is no slower.
    """
    if data is not None:
        store(data, tile, r, c, rows, columns)
    if data_t is not None:
        if data is not None:
            tl.debug_barrier()
            tile = tl.load(data + offsets(r, c, columns), inside(r, c, rows, columns), volatile=True)
        store(data_t, tl.trans(tile), c, r, columns, rows)
