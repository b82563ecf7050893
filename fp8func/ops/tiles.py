"""Triton functions that the kernels share: the rules of `fp8func.scaling`, bit for bit, and loads and stores.

In all kernels, `r` and `c` are the indices of a tile's rows and columns, and `m` is the `Matrix`. A *member* is one
matrix of a batch.
"""

from typing import Any, NamedTuple, TypeAlias

try:
    import triton.language as tl
    from triton import jit
except ImportError:  # the reference path runs without Triton, and never calls these functions
    from types import SimpleNamespace

    tl = SimpleNamespace(tensor=Any, constexpr=Any)

    def jit(function: Any = None, **options: Any) -> Any:
        return function or jit


Value: TypeAlias = tl.tensor


class Tile(NamedTuple):
    """How a launch cuts a matrix into tiles. If `columns` is 0, each tile holds whole rows."""

    rows: int
    columns: int
    warps: int
    strips: int = 0  # see `blocks.cast_blocks`


class Matrix(NamedTuple):
    """The sizes of the matrix that a kernel casts, and the numbers that its producer needs."""

    rows: Value
    columns: Value
    stride: Value
    padded_rows: Value
    padded_columns: Value
    start: Value  # the offset of this member in the source
    eps: Value
    cap: Value


@jit
def follow(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before this one. On Hopper a kernel may start while that one is still running."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@jit
def place(tile: Value, m: Matrix, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """The indices of a tile's rows and columns. Tiles are numbered row by row."""
    across = tl.cdiv(m.padded_columns, COLUMNS)
    return tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS + tl.arange(0, COLUMNS)


@jit
def finite_or_nan(x: Value) -> Value:
    """Turn infinities into NaN, which `tl.max` ignores and a cast keeps. `tl.where` would take more registers."""
    return tl.fma(x, 0.0, x)


@jit
def prediction(scale: Value, initialized: Value) -> Value:
    """The scale that a state predicts, or 0 if it has none between 2**-126 and 2**126."""
    bits = scale.to(tl.int32, bitcast=True)
    return tl.where((initialized != 0) & (bits >= 0x00800000) & (bits <= 0x7E800000), scale, 0.0)


@jit
def amax_of(x: Value, axis: tl.constexpr = None) -> Value:
    return tl.maximum(tl.max(tl.abs(finite_or_nan(x)), axis), 0.0)


@jit
def clamped(scale: Value) -> Value:
    """A non-negative scale, clamped to the range from 2**-126 to 2**126."""
    bits = tl.minimum(tl.maximum(scale.to(tl.int32, bitcast=True), 0x00800000), 0x7E800000)
    return bits.to(tl.float32, bitcast=True)


@jit
def power_of_two_above(x: Value) -> Value:
    return ((x.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@jit
def scale_of(amax: Value, LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> Value:
    scale = clamped(tl.math.div_rn(amax, tl.full(amax.shape, LARGEST, tl.float32)) * HEADROOM)  # `/` is approximate
    if POWER_OF_TWO:
        scale = power_of_two_above(scale)
    return scale


@jit
def reciprocal(scale: Value) -> Value:
    return tl.math.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)


@jit
def to_float8(x: Value, inverse: Value, data: Value) -> Value:
    return (finite_or_nan(x) * inverse).to(data.dtype.element_ty)  # the hardware's conversion saturates


@jit
def rounded(value: Value, like: Value) -> Value:
    """Round to the dtype that `like` points to, as unfused operators do when they store a result."""
    return value.to(like.dtype.element_ty).to(tl.float32)


@jit
def offsets(r: Value, c: Value, stride: Value) -> Value:
    return r.to(tl.int64)[:, None] * stride + c[None, :]


@jit
def inside(r: Value, c: Value, rows: Value, columns: Value) -> Value:
    return (r < rows)[:, None] & (c < columns)[None, :]


@jit
def load(x: Value, r: Value, c: Value, m: Matrix, stride: Value) -> Value:
    return tl.load(x + m.start + offsets(r, c, stride), inside(r, c, m.rows, m.columns), 0.0).to(tl.float32)


@jit
def store(data: Value, tile: Value, r: Value, c: Value, rows: Value, columns: Value) -> None:
    tl.store(data + offsets(r, c, columns), tile, inside(r, c, rows, columns))


@jit
def store_both(data: Value, data_t: Value, value: Value, inverse: Value, r: Value, c: Value, m: Matrix) -> None:
    """Cast a tile, and store it in whichever layouts are wanted.

    ptxas 12 silently miscompiles a float8 tile that is stored both plainly and transposed, for some register
    layouts (triton-lang/triton issue 11111). Loading the tile back from the cache avoids that, and is no slower.
    """
    rows, columns = m.padded_rows, m.padded_columns
    if data is not None:
        store(data, to_float8(value, inverse, data), r, c, rows, columns)
    if data_t is not None:
        if data is not None:
            tl.debug_barrier()
            tile = tl.load(data + offsets(r, c, columns), inside(r, c, rows, columns), volatile=True)
        else:
            tile = to_float8(value, inverse, data_t)
        store(data_t, tl.trans(tile), c, r, columns, rows)
