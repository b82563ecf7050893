"""Casts with a scale for each row or block.

A tile that contains its blocks is read once. Rowwise scales for both layouts need the amaxes of whole rows and whole
columns, which no tile holds. So `measure_lines` reads the tensor first; a *line* is a row or a column.
"""

from fp8func.ops.casts.column_sums import store_part
from fp8func.ops.tiles import Matrix, Value, amax_of, jit, reciprocal, scale_of, store, store_both, tl, to_float8
from fp8func.ops.values import Source


@jit(do_not_specialize=["rows", "tiles"])
def measure_lines(
    source: Source, lines: Value, rows: Value, columns: Value, stride: Value,
    padded_rows: Value, padded_columns: Value, eps: Value, cap: Value, tiles: Value,
    PRODUCE: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's amax and then each column's to `lines`, which must hold zeros.

    The maximum is taken of the bits as integers, which are ordered as non-negative floats are.
    """
    member, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    across = tl.cdiv(padded_columns, COLUMNS)
    r = tile // across * ROWS + tl.arange(0, ROWS)
    c = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    m = Matrix(rows, columns, stride, padded_rows, padded_columns, member * rows * stride, eps, cap)
    value = PRODUCE(source, None, r, c, m, FORWARD, BACKWARD)[0]
    lines += member * (padded_rows + padded_columns)
    tl.atomic_max(lines + r, amax_of(value, 1).to(tl.int32, bitcast=True), r < rows, sem="relaxed")
    tl.atomic_max(lines + padded_rows + c, amax_of(value, 0).to(tl.int32, bitcast=True), c < columns, sem="relaxed")


@jit
def line_scales(
    value: Value, lines: Value, scales: Value, which: Value, count: Value, block: Value,
    LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr,
) -> Value:  # fmt: skip
    """Store the scales of a tile's rows, and return their reciprocals.

    `which` indexes those rows among the `count` rows of the matrix, and `block` is the tile's index along a row. The
    amaxes are read from `lines` if it is given, and are otherwise measured in the tile.
    """
    if lines is None:
        scale = scale_of(amax_of(value, 1), LARGEST, 1.0, POWER_OF_TWO)
        tl.store(scales + block.to(tl.int64) * count + which, scale, which < count)
    else:
        amax = tl.load(lines + which, which < count, 0).to(tl.float32, bitcast=True)
        scale = scale_of(amax, LARGEST, 1.0, POWER_OF_TWO)
        tl.store(scales + which, scale, (which < count) & (block == 0))
    return reciprocal(scale)[:, None]


@jit
def _store_square_scale(scales: Value, scale: Value, line: Value, block: Value, blocks: Value) -> None:
    """Store one block's scale. The last block of a line also pads that line with ones to a multiple of 4."""
    pitch, ahead = (blocks + 3) // 4 * 4, tl.arange(0, 4)
    is_written = (ahead == 0) | ((block == blocks - 1) & (block + ahead < pitch))
    tl.store(scales + line * pitch + block + ahead, tl.where(ahead == 0, scale, 1.0), is_written)


@jit
def _cast_mx(
    value: Value, data: Value, scales: Value, top: Value, left: Value, height: Value, width: Value,
    LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Cast a tile with a scale for each 32 values along its rows. The scales get `scaling.packed`'s layout."""
    ROWS: tl.constexpr = value.shape[0]
    COLUMNS: tl.constexpr = value.shape[1]
    blocks = tl.reshape(value, (ROWS, COLUMNS // 32, 32))
    amax = amax_of(blocks, 2)
    # This is `scale_of` without a division. Subtracting the bits subtracts the exponents, and the constant adds the
    # exponent's bias and rounds up to a power of two.
    excess = amax.to(tl.int32, bitcast=True) - tl.full((), LARGEST, tl.float32).to(tl.int32, bitcast=True)
    bits = tl.maximum((excess + 0x3FFFFFFF) >> 23, 1) << 23
    inverse = (0x7F000000 - bits).to(tl.float32, bitcast=True)
    r, b = top + tl.arange(0, ROWS), left // 32 + tl.arange(0, COLUMNS // 32)
    tile = tl.reshape(to_float8(blocks, inverse[:, :, None], data), (ROWS, COLUMNS))
    store(data, tile, r, left + tl.arange(0, COLUMNS), height, width)
    lines = (r // 128).to(tl.int64) * (4 * width) + r % 32 * 16 + r % 128 // 32 * 4
    tl.store(scales + lines[:, None] + (b // 4 * 512 + b % 4)[None, :], tl.where(amax > 0, bits >> 23, 0).to(tl.uint8))


@jit(do_not_specialize=["rows", "tiles", "scale_size", "scale_t_size"])
def cast_blocks(
    source: Source, lines: Value, data: Value, scale: Value, data_t: Value, scale_t: Value, byproduct: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value, padded_columns: Value, eps: Value, cap: Value,
    tiles: Value, scale_size: Value, scale_t_size: Value, parts: Value, parts_stride: Value,
    SQUARE: tl.constexpr, MX: tl.constexpr, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    PRODUCE: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    """Cast with 128x128 blocks if `SQUARE`, with MXFP8's blocks if `MX`, and otherwise with 1x128 blocks or by rows.

    With `STRIPS`, each tile is cut into that many strips for each layout. Neighbouring programs cast one strip each,
    and share the tile through the cache.
    """
    SHARES: tl.constexpr = STRIPS * ((data is not None) + (data_t is not None)) if STRIPS else 1
    program, share = tl.program_id(0) // SHARES, tl.program_id(0) % SHARES
    member = (program // tiles).to(tl.int64)
    tile = tiles - 1 - program % tiles  # backwards: `measure_lines` left its last tiles in L2
    across = tl.cdiv(padded_columns, COLUMNS)
    i, j = tile // across, tile % across
    r, c = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
    m = Matrix(rows, columns, stride, padded_rows, padded_columns, member * rows * stride, eps, cap)
    if data is not None:
        data += member * padded_rows * padded_columns
        scale += member * scale_size
    if data_t is not None:
        data_t += member * padded_rows * padded_columns
        scale_t += member * scale_t_size
    if lines is not None:
        lines += member * (padded_rows + padded_columns)
    if parts is not None:
        parts += member * columns
    if SQUARE or MX:
        value = PRODUCE(source, None, r, c, m, FORWARD, BACKWARD)[0]
        if parts is not None:
            store_part(parts + i.to(tl.int64) * parts_stride, value, c, columns)
    if SQUARE:
        shared = scale_of(amax_of(value), LARGEST, 1.0, POWER_OF_TWO)
        if data is not None:
            _store_square_scale(scale, shared, i, j, across)
        if data_t is not None:
            _store_square_scale(scale_t, shared, j, i, padded_rows // ROWS)
        store_both(data, data_t, value, reciprocal(shared), r, c, m)
    elif MX:
        if data is not None:
            _cast_mx(value, data, scale, i * ROWS, j * COLUMNS, padded_rows, padded_columns, LARGEST)
        if data_t is not None:
            _cast_mx(tl.trans(value), data_t, scale_t, j * COLUMNS, i * ROWS, padded_columns, padded_rows, LARGEST)
    else:
        HEIGHT: tl.constexpr = ROWS // STRIPS if STRIPS else ROWS
        WIDTH: tl.constexpr = COLUMNS // STRIPS if STRIPS else COLUMNS
        strip = share % (ROWS // HEIGHT)
        if data is not None:  # noqa: SIM102 - the outer test is resolved when compiling
            if STRIPS == 0 or share < STRIPS:
                strip_rows = i * ROWS + strip * HEIGHT + tl.arange(0, HEIGHT)
                plain = PRODUCE(source, byproduct, strip_rows, c, m, FORWARD, BACKWARD)[0]
                if parts is not None:
                    store_part(parts + (i * (ROWS // HEIGHT) + strip).to(tl.int64) * parts_stride, plain, c, columns)
                inverse = line_scales(plain, lines, scale, strip_rows, padded_rows, j, LARGEST, POWER_OF_TWO)
                store(data, to_float8(plain, inverse, data), strip_rows, c, padded_rows, padded_columns)
        if data_t is not None:
            if lines is not None:
                lines += padded_rows
            if share >= SHARES - STRIPS or STRIPS == 0:
                which = j * COLUMNS + strip * WIDTH + tl.arange(0, WIDTH)
                upright = PRODUCE(source, None, r, which, m, FORWARD, BACKWARD)[0]
                if parts is not None and data is None:
                    store_part(parts + i.to(tl.int64) * parts_stride, upright, which, columns)
                transposed = tl.trans(upright)
                inverses = line_scales(transposed, lines, scale_t, which, padded_columns, i, LARGEST, POWER_OF_TWO)
                store(data_t, to_float8(transposed, inverses, data_t), which, r, padded_columns, padded_rows)
