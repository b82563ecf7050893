"""The gradient of experts' activation, computed and cast in one pass, with a scale for each row or 1x128 block.

`blocks.py` casts one matrix. Here one pass gives three: the gradients of gate and up, which lie side by side, and the
activation times its routing weights, whose transposed cast is the by-product. It also gives the sums for the routing
weights' gradient.
"""

from fp8func.ops.casts.blocks import line_scales
from fp8func.ops.casts.producers.activated import differentiate_tiles
from fp8func.ops.tiles import (
    Matrix,
    Value,
    amax_of,
    inside,
    jit,
    load,
    offsets,
    place,
    store,
    tl,
    to_float8,
)
from fp8func.ops.values import Source


@jit
def _produce_tiles(source: Source, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    """One tile each of the gate's gradient, of up's gradient, and of the weighted activation."""
    gate, up = load(source.x, r, c, m, m.stride), load(source.x + m.columns, r, c, m, m.stride)
    return differentiate_tiles(source, gate, up, load(source.grad, r, c, m, m.columns), None, r, c, m, F, B)


@jit
def _record_amax(lines: Value, amax: Value, which: Value, count: Value) -> None:
    tl.atomic_max(lines + which, amax.to(tl.int32, bitcast=True), which < count, sem="relaxed")


@jit(do_not_specialize=["rows"])
def measure_weighted(
    source: Source, lines: Value, data_t: Value, byproduct: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value,
    FORWARD: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write amaxes to `lines`, which must hold zeros.

    The amaxes of the gradient's rows come first, then those of its columns, then those of the activation's columns.
    """
    m = Matrix(rows, columns, stride, padded_rows, columns, 0, 0.0, None)
    r, c = place(tl.program_id(0), m, ROWS, COLUMNS)
    gate, up, hidden = _produce_tiles(source, r, c, m, FORWARD, BACKWARD)
    _record_amax(lines, tl.maximum(amax_of(gate, 1), amax_of(up, 1)), r, rows)
    if data_t is not None:
        _record_amax(lines + padded_rows, amax_of(gate, 0), c, columns)
        _record_amax(lines + padded_rows + columns, amax_of(up, 0), c, columns)
    if byproduct is not None:
        _record_amax(lines + padded_rows + 2 * columns, amax_of(hidden, 0), c, columns)


@jit
def _cast_rows(
    values: Value, lines: Value, data: Value, scale: Value, r: Value, c: Value, j: Value, m: Matrix,
    LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr,
) -> None:  # fmt: skip
    """Cast a tile of each of the two gradients along its rows. The tiles are in column `j` of the grid of tiles."""
    across = tl.cdiv(m.columns, c.shape[0])
    for part in tl.static_range(2):
        if lines is None or part == 0:  # a whole row has one scale for both
            inverse = line_scales(
                values[part], lines, scale, r, m.padded_rows, part * across + j, LARGEST, POWER_OF_TWO
            )
        targets = data + part * m.columns + offsets(r, c, 2 * m.columns)
        tl.store(targets, to_float8(values[part], inverse, data), inside(r, c, m.padded_rows, m.columns))


@jit
def _cast_columns(
    value: Value, lines: Value, data_t: Value, scale_t: Value, r: Value, c: Value, i: Value, m: Matrix,
    PART: tl.constexpr, PARTS: tl.constexpr, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr,
) -> None:  # fmt: skip
    """Cast a tile along its columns, and store it transposed.

    The matrix has `PARTS` parts side by side. The tile belongs to part `PART`, and is in row `i` of the grid of tiles.
    """
    transposed, which = tl.trans(value), PART * m.columns + c
    inverse = line_scales(transposed, lines, scale_t, which, PARTS * m.columns, i, LARGEST, POWER_OF_TWO)
    store(data_t, to_float8(transposed, inverse, data_t), which, r, (PART + 1) * m.columns, m.padded_rows)


@jit
def _cast_transposes(
    values: Value, lines: Value, data_t: Value, scale_t: Value, byproduct: Value, byproduct_scale: Value,
    r: Value, c: Value, i: Value, m: Matrix, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr,
) -> None:  # fmt: skip
    """Store the transposed casts of the gradients and of the activation, if they have buffers."""
    if data_t is not None:
        for part in tl.static_range(2):
            _cast_columns(values[part], lines, data_t, scale_t, r, c, i, m, part, 2, LARGEST, POWER_OF_TWO)
    if byproduct is not None:
        if lines is not None:
            lines += 2 * m.columns
        _cast_columns(values[2], lines, byproduct, byproduct_scale, r, c, i, m, 0, 1, LARGEST, POWER_OF_TWO)


@jit(do_not_specialize=["rows", "tiles"])
def cast_weighted(
    source: Source, source_without_sums: Source, lines: Value,
    data: Value, scale: Value, data_t: Value, scale_t: Value, byproduct: Value, byproduct_scale: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value, tiles: Value,
    LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    """With the amaxes in `lines`, a program casts one tile in both layouts.

    Without them it casts one strip of a tile in one layout, as in `cast_blocks`. A producer writes `source.sums`
    whenever it runs, so a pass that repeats a tile reads `source_without_sums`.
    """
    TRANSPOSES: tl.constexpr = data_t is not None or byproduct is not None
    SHARES: tl.constexpr = STRIPS * (1 + TRANSPOSES) if STRIPS else 1  # how many programs share a tile
    tile = tiles - 1 - tl.program_id(0) // SHARES  # backwards: `measure_weighted` left its last tiles in L2
    share = tl.program_id(0) % SHARES
    m = Matrix(rows, columns, stride, padded_rows, columns, 0, 0.0, None)
    i, j = tile // tl.cdiv(columns, COLUMNS), tile % tl.cdiv(columns, COLUMNS)
    r, c = place(tile, m, ROWS, COLUMNS)
    if lines is not None:
        values = _produce_tiles(source_without_sums, r, c, m, FORWARD, BACKWARD)
        _cast_rows(values, lines, data, scale, r, c, j, m, LARGEST, POWER_OF_TWO)
        lines += padded_rows
        _cast_transposes(values, lines, data_t, scale_t, byproduct, byproduct_scale, r, c, i, m, LARGEST, POWER_OF_TWO)
    elif share < STRIPS:
        strip_rows = i * ROWS + share * (ROWS // STRIPS) + tl.arange(0, ROWS // STRIPS)
        wide = _produce_tiles(source, strip_rows, c, m, FORWARD, BACKWARD)
        _cast_rows(wide, None, data, scale, strip_rows, c, j, m, LARGEST, POWER_OF_TWO)
    elif TRANSPOSES:
        which = j * COLUMNS + (share - STRIPS) * (COLUMNS // STRIPS) + tl.arange(0, COLUMNS // STRIPS)
        tall = _produce_tiles(source_without_sums, r, which, m, FORWARD, BACKWARD)
        _cast_transposes(tall, None, data_t, scale_t, byproduct, byproduct_scale, r, which, i, m, LARGEST, POWER_OF_TWO)
