"""Casts with one scale. A first pass measures the amax, and casts if it has a scale. The guard checks that scale.

Each program of the first pass writes its own amax, and each program of the guard reduces them all. That needs no
atomics and no zeroed buffer, so a delayed cast is two launches, the state's update included. Only the first pass writes
by-products and sums columns.
"""

from fp8func.ops.casts.column_sums import store_part
from fp8func.ops.tiles import (
    Matrix,
    Value,
    amax_of,
    finite_or_nan,
    follow,
    inside,
    jit,
    offsets,
    place,
    prediction,
    reciprocal,
    scale_of,
    store,
    store_both,
    tl,
    to_float8,
)
from fp8func.ops.values import Source


@jit
def _member_and_program(programs: Value, first_program: Value) -> tuple:
    """Which member of a batch this program works on, and its index among that member's programs.

    In a joint launch, the programs before `first_program` belong to other casts.
    """
    index = tl.program_id(0) if first_program is None else tl.program_id(0) - first_program
    return (index // programs).to(tl.int64), index % programs


@jit
def _cast_tile(
    source: Source, data: Value, data_t: Value, byproduct: Value, parts: Value, parts_stride: Value,
    m: Matrix, tile: Value, inverse: Value, write: Value,
    PRODUCE: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> Value:  # fmt: skip
    """Produce one tile, cast it if `write`, sum its columns if there are `parts`, and return its amax."""
    r, c = place(tile, m, ROWS, COLUMNS)
    values = PRODUCE(source, byproduct, r, c, m, FORWARD, BACKWARD)
    if parts is not None:  # this comes before the stores, where it takes fewer registers
        part = parts + (tile // tl.cdiv(m.padded_columns, COLUMNS)).to(tl.int64) * parts_stride
        for i in tl.static_range(len(values)):
            store_part(part + i * m.columns, values[i], c, m.columns)
    if len(values) == 2:  # two parts side by side, which are never cast transposed
        if write:
            targets, mask = data + offsets(r, c, 2 * m.columns), inside(r, c, m.padded_rows, m.columns)
            tl.store(targets, to_float8(values[0], inverse, data), mask)
            tl.store(targets + m.columns, to_float8(values[1], inverse, data), mask)
        amax = amax_of(tl.maximum(tl.abs(finite_or_nan(values[0])), tl.abs(finite_or_nan(values[1]))))
    else:
        amax = amax_of(values[0])
        if write:
            store_both(data, data_t, values[0], inverse, r, c, m)
    return amax


@jit(
    do_not_specialize=["rows", "tiles", "programs"],
    do_not_specialize_on_alignment=["predicted_scale", "initialized"],
)
def first_pass(
    source: Source, data: Value, data_t: Value, byproduct: Value, parts: Value, parts_stride: Value,
    predicted_scale: Value, initialized: Value, amaxes: Value, scale: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value, padded_columns: Value, eps: Value, cap: Value,
    tiles: Value, programs: Value, static_amax: Value, KIND: tl.constexpr, SKIPS_FRESH: tl.constexpr,
    LARGEST: tl.constexpr, PRODUCE: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr, first_program: Value,
) -> None:  # fmt: skip
    follow(OVERLAP)
    member, program = _member_and_program(programs, first_program)
    m = Matrix(rows, columns, stride, padded_rows, padded_columns, member * rows * stride, eps, cap)
    if data is not None:
        data += member * padded_rows * padded_columns
    if data_t is not None:
        data_t += member * padded_rows * padded_columns
    if parts is not None:
        parts += member * columns
    if KIND == "dynamic":
        amax = 0.0
        for tile in range(program, tiles, programs):
            found = _cast_tile(
                source, data, data_t, byproduct, parts, parts_stride, m, tile, 1.0, False,
                PRODUCE, FORWARD, BACKWARD, ROWS, COLUMNS,
            )  # fmt: skip
            amax = tl.maximum(amax, found)
    else:
        if KIND == "static":
            tried = scale_of(tl.full((), static_amax, tl.float32), LARGEST, 1.0, False)
            tl.store(scale + member, tried, program == 0)
        else:
            tried = tl.load(predicted_scale + member)
        write = tl.load(initialized + member) if SKIPS_FRESH else True
        amax = _cast_tile(
            source, data, data_t, byproduct, parts, parts_stride, m, program, reciprocal(tried), write,
            PRODUCE, FORWARD, BACKWARD, ROWS, COLUMNS,
        )  # fmt: skip
    if amaxes is not None:
        tl.store(amaxes + member * programs + program, amax)


@jit
def _write_probe(probe: Value, amax: Value) -> None:
    buckets = tl.arange(0, 1024)
    tl.store(probe + buckets, tl.where(buckets == amax.to(tl.int32, bitcast=True) >> 21, amax, 0.0))


@jit
def _add_to_probe(probe: Value, amax: Value) -> None:
    bucket = probe + (amax.to(tl.int32, bitcast=True) >> 21 & 1023)
    before = tl.load(bucket)
    tl.debug_barrier()  # every thread loads it
    tl.store(bucket, before + amax)


@jit
def _report(seen: Value, member: Value, amax: Value, input_amax: Value, weight_amax: Value, HOW: tl.constexpr) -> None:
    """Write the amax to `seen`, in the way that `CastSpec.report` names."""
    if HOW == "amax":
        tl.store(seen + member, amax)
    if HOW == "probe":
        _write_probe(seen + member * 1024, amax)
    if HOW == "probes":
        seen += member * 3072
        _write_probe(seen, amax * 0 if input_amax is None else tl.load(input_amax + member))
        _write_probe(seen + 1024, amax * 0 if weight_amax is None else tl.load(weight_amax + member))
        _write_probe(seen + 2048, amax)
    if HOW == "added":
        if input_amax is not None:
            _add_to_probe(seen, tl.load(input_amax))
        if weight_amax is not None:
            _add_to_probe(seen + 1024, tl.load(weight_amax))
        _add_to_probe(seen + 2048, amax)


@jit
def _renew_history(history: Value, next_history: Value, length: Value, amax: Value) -> None:
    """Copy a history. Slot 0 takes `amax`, unless it holds a larger finite value."""
    for start in range(0, length, 256):
        slots = start + tl.arange(0, 256)
        old = tl.load(history + slots, slots < length)
        kept = (slots > 0) | ((old > amax) & (old < float("inf")))
        tl.store(next_history + slots, tl.where(kept, old, amax), slots < length)


@jit(
    do_not_specialize=["rows", "tiles", "programs", "count", "history_len"],
    do_not_specialize_on_alignment=["history", "predicted_scale", "initialized", "input_amax", "weight_amax"],
)
def guard(
    source: Source, data: Value, data_t: Value,
    history: Value, predicted_scale: Value, initialized: Value, input_amax: Value, weight_amax: Value,
    amaxes: Value, scale: Value, seen: Value, next_history: Value, next_scale: Value, next_initialized: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value, padded_columns: Value, eps: Value, cap: Value,
    tiles: Value, programs: Value, count: Value, history_len: Value,
    LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr, SLACK: tl.constexpr,
    REPORT: tl.constexpr, PRODUCE: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr, first_program: Value,
) -> None:  # fmt: skip
    """Choose the final scale, and cast with it unless the first pass did so already.

    If SLACK is None, a state's prediction is used without being checked against the amax.
    """
    follow(OVERLAP)
    member, program = _member_and_program(programs, first_program)
    if predicted_scale is not None:
        predicted, known = tl.load(predicted_scale + member), tl.load(initialized + member)
    found = tl.zeros((4096,), tl.float32)
    for start in range(0, count, 4096):
        slots = start + tl.arange(0, 4096)
        found = tl.maximum(found, tl.load(amaxes + member * count + slots, slots < count, 0.0))
    amax = tl.max(found)
    measured = scale_of(amax, LARGEST, HEADROOM, POWER_OF_TWO)
    if predicted_scale is None:
        chosen, todo = measured, tiles
    else:
        sound = prediction(predicted, known)
        hit = sound > 0
        if SLACK is not None:
            hit = hit & (amax <= predicted * LARGEST) & (predicted <= measured * SLACK)
        chosen, todo = tl.where(hit, predicted, measured), tl.where(hit, 0, tiles)
    if program == 0:
        tl.store(scale + member, chosen)
        _report(seen, member, amax, input_amax, weight_amax, REPORT)
        if REPORT == "state":
            _renew_history(history + member * history_len, next_history + member * history_len, history_len, amax)
            tl.store(next_scale + member, tl.where(amax > 0, tl.maximum(sound, measured), predicted))
            tl.store(next_initialized + member, known | (amax > 0))
    if data is not None or data_t is not None:
        m = Matrix(rows, columns, stride, padded_rows, padded_columns, member * rows * stride, eps, cap)
        if data is not None:
            data += member * padded_rows * padded_columns
        if data_t is not None:
            data_t += member * padded_rows * padded_columns
        for step in range(program, todo, programs):  # backwards: the first pass left its last tiles in L2
            _cast_tile(
                source, data, data_t, None, None, None, m, tiles - 1 - step, reciprocal(chosen), True,
                PRODUCE, FORWARD, BACKWARD, ROWS, COLUMNS,
            )  # fmt: skip


@jit(do_not_specialize=["rows", "tiles"])
def transpose(
    source: Source, data_t: Value, rows: Value, columns: Value, padded_rows: Value, padded_columns: Value,
    tiles: Value, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    member, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    r, c = place(tile, Matrix(rows, columns, columns, padded_rows, padded_columns, 0, 0.0, None), SIDE, SIDE)
    x = source.x.to(tl.pointer_type(tl.uint8)) + member * rows * columns
    values = tl.load(x + offsets(r, c, columns), inside(r, c, rows, columns), 0)
    data_t = data_t.to(tl.pointer_type(tl.uint8)) + member * padded_rows * padded_columns
    store(data_t, tl.trans(values), c, r, padded_columns, padded_rows)
