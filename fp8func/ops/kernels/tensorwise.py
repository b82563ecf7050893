"""Casts with one scale: a first pass that measures and, if it has a scale, casts; then the guard.

Each program of the first pass writes its own amax, and each of the guard's reduces them all. That needs no
atomics and no zeroed buffer, so a delayed cast is two launches, the state's update included.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp8func.ops.kernels.rules import (
    Value,
    amax_of,
    as_seen,
    finite_or_nan,
    inside,
    load,
    offsets,
    prediction,
    reciprocal,
    scale_of,
    store,
    store_both,
    to_float8,
)


@triton.jit
def _follow(OVERLAP: tl.constexpr) -> None:
    """On Hopper a kernel may launch while the one before it drains. It must then wait before it reads."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _rounded(value: Value, x: Value) -> Value:
    """As if stored in `x`'s dtype, which the unfused operators would do."""
    return value.to(x.dtype.element_ty).to(tl.float32)


@triton.jit
def _sigmoid(x: Value) -> Value:
    """`tl.sigmoid` spends most of its instructions on subnormals, which float8 cannot tell from zero."""
    code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
    return tl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)


@triton.jit
def _cast_tile(
    x: Value, first: Value, second: Value, data: Value, data_t: Value, byproduct: Value,
    tile: Value, inverse: Value, write: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value, padded_columns: Value, eps: Value,
    DTYPE: tl.constexpr, PRODUCER: tl.constexpr, VIA: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> Value:  # fmt: skip
    """Produce one tile (see `reference.produce`), cast it if `write`, and return its amax."""
    across = tl.cdiv(padded_columns, COLUMNS)
    r = tile // across * ROWS + tl.arange(0, ROWS)
    c = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    # All loads come first: the compiler cannot move one above a store, and they must overlap.
    value = as_seen(load(x, r, c, rows, columns, stride), VIA)
    if PRODUCER == "swiglu_grad":
        cotangent = load(first, r, c, rows, columns, columns)
    if PRODUCER == "rms_norm" or PRODUCER == "rms_norm_again":
        weight = tl.load(first + c, c < columns, 0.0).to(tl.float32)
        if PRODUCER == "rms_norm":  # the tile holds whole rows
            rstd = tl.math.rsqrt(tl.sum(value * value, 1) / columns + eps)
            if byproduct is not None:
                tl.store(byproduct + r, rstd, r < rows)
        else:
            rstd = tl.load(second + r, r < rows, 0.0)
        value = value * rstd[:, None] * weight[None, :]
        value = tl.where(inside(r, c, rows, columns), _rounded(value, x), 0.0)
    if PRODUCER == "swiglu" or PRODUCER == "swiglu_grad":
        gate, up = value, load(x + columns, r, c, rows, columns, stride)
        sigmoid = _sigmoid(gate)
        active = _rounded(gate * sigmoid, x)
        value = _rounded(active * up, x)
    if PRODUCER == "swiglu_grad":
        if byproduct is not None:
            hidden = to_float8(value, reciprocal(tl.load(second)), byproduct.dtype.element_ty)
            store(byproduct, tl.trans(hidden), c, r, columns, padded_rows)
        value = _rounded(_rounded(cotangent * up, x) * sigmoid * (1 + gate * (1 - sigmoid)), x)
        up = _rounded(cotangent * active, x)
        if write:
            targets, mask = data + offsets(r, c, 2 * columns), inside(r, c, padded_rows, columns)
            tl.store(targets, to_float8(value, inverse, DTYPE), mask)
            tl.store(targets + columns, to_float8(up, inverse, DTYPE), mask)
        amax = amax_of(tl.maximum(tl.abs(finite_or_nan(value)), tl.abs(finite_or_nan(up))))
    else:
        amax = amax_of(value)
        if write:
            store_both(data, data_t, to_float8(value, inverse, DTYPE), r, c, padded_rows, padded_columns)
    return amax


@triton.jit(
    do_not_specialize=["rows", "tiles", "programs"],
    do_not_specialize_on_alignment=["predicted_scale", "initialized"],
)
def first_pass(
    x: Value, first: Value, second: Value, data: Value, data_t: Value, byproduct: Value,
    predicted_scale: Value, initialized: Value, amaxes: Value, scale: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value, padded_columns: Value, eps: Value,
    tiles: Value, programs: Value, static_amax: Value,
    KIND: tl.constexpr, LARGEST: tl.constexpr, DTYPE: tl.constexpr, PRODUCER: tl.constexpr, VIA: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    _follow(OVERLAP)
    member, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    x += member * rows * stride
    if data is not None:
        data += member * padded_rows * padded_columns
    if data_t is not None:
        data_t += member * padded_rows * padded_columns
    if KIND == "dynamic":
        amax = 0.0
        for tile in range(program, tiles, programs):
            found = _cast_tile(
                x, first, second, data, data_t, byproduct, tile, 1.0, False,
                rows, columns, stride, padded_rows, padded_columns, eps, DTYPE, PRODUCER, VIA, ROWS, COLUMNS,
            )  # fmt: skip
            amax = tl.maximum(amax, found)
    else:
        if KIND == "static":
            tried = scale_of(tl.full((), static_amax, tl.float32), LARGEST, 1.0, False)
            tl.store(scale + member, tried, program == 0)
        else:
            tried = tl.load(predicted_scale + member)
        # A fresh state has no scale to try. Where registers are scarce, writing anyway is cheaper than a branch.
        write = tl.load(initialized + member) if KIND == "delayed" and PRODUCER != "swiglu_grad" else True
        amax = _cast_tile(
            x, first, second, data, data_t, byproduct, program, reciprocal(tried), write,
            rows, columns, stride, padded_rows, padded_columns, eps, DTYPE, PRODUCER, VIA, ROWS, COLUMNS,
        )  # fmt: skip
    if amaxes is not None:
        tl.store(amaxes + tl.program_id(0), amax)


@triton.jit
def _write_probe(probe: Value, amax: Value) -> None:
    buckets = tl.arange(0, 1024)
    tl.store(probe + buckets, tl.where(buckets == amax.to(tl.int32, bitcast=True) >> 21, amax, 0.0))


@triton.jit
def _write_report(
    report: Value, member: Value, amax: Value, history: Value, history_len: Value,
    input_amax: Value, weight_amax: Value, REPORT: tl.constexpr,
) -> None:  # fmt: skip
    if REPORT == "amax":
        tl.store(report + member, amax)
    if REPORT == "probe":
        _write_probe(report + member * 1024, amax)
    if REPORT == "probes":
        report += member * 3072
        _write_probe(report, amax * 0 if input_amax is None else tl.load(input_amax + member))
        _write_probe(report + 1024, amax * 0 if weight_amax is None else tl.load(weight_amax + member))
        _write_probe(report + 2048, amax)
    if REPORT == "state":
        for start in range(0, history_len, 256):
            slots = start + tl.arange(0, 256)
            old = tl.load(history + member * history_len + slots, slots < history_len)
            new = tl.where(slots == 0, tl.where((old > amax) & (old < float("inf")), old, amax), old)
            tl.store(report + member * history_len + slots, new, slots < history_len)


@triton.jit(
    do_not_specialize=["rows", "tiles", "programs", "count", "history_len"],
    do_not_specialize_on_alignment=["history", "predicted_scale", "initialized", "input_amax", "weight_amax"],
)
def guard(
    x: Value, first: Value, second: Value, data: Value, data_t: Value,
    history: Value, predicted_scale: Value, initialized: Value, input_amax: Value, weight_amax: Value,
    amaxes: Value, scale: Value, report: Value, next_scale: Value, next_initialized: Value,
    rows: Value, columns: Value, stride: Value, padded_rows: Value, padded_columns: Value, eps: Value,
    tiles: Value, programs: Value, count: Value, history_len: Value,
    LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr, SLACK: tl.constexpr,
    REPORT: tl.constexpr, DTYPE: tl.constexpr, PRODUCER: tl.constexpr, VIA: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Settle the scale, and cast with it unless the first pass already did. A SLACK of None trusts it blindly."""
    _follow(OVERLAP)
    member, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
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
            hit = hit & (amax <= predicted * LARGEST) & (predicted <= SLACK * measured)
        chosen, todo = tl.where(hit, predicted, measured), tl.where(hit, 0, tiles)
    if program == 0:
        tl.store(scale + member, chosen)
        _write_report(report, member, amax, history, history_len, input_amax, weight_amax, REPORT)
        if REPORT == "state":
            tl.store(next_scale + member, tl.where(amax > 0, tl.maximum(sound, measured), predicted))
            tl.store(next_initialized + member, known | (amax > 0))
    if data is not None or data_t is not None:
        x += member * rows * stride
        if data is not None:
            data += member * padded_rows * padded_columns
        if data_t is not None:
            data_t += member * padded_rows * padded_columns
        for step in range(program, todo, programs):  # backwards: the first pass left its last tiles in L2
            _cast_tile(
                x, first, second, data, data_t, None, tiles - 1 - step, reciprocal(chosen), True,
                rows, columns, stride, padded_rows, padded_columns, eps, DTYPE, PRODUCER, VIA, ROWS, COLUMNS,
            )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def transpose(
    data: Value, data_t: Value, rows: Value, columns: Value, padded_rows: Value, padded_columns: Value,
    SIDE: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(padded_columns, SIDE)
    r = tl.program_id(0) // across * SIDE + tl.arange(0, SIDE)
    c = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)
    tile = tl.load(data.to(tl.pointer_type(tl.uint8)) + offsets(r, c, columns), inside(r, c, rows, columns), 0)
    store(data_t.to(tl.pointer_type(tl.uint8)), tl.trans(tile), c, r, padded_columns, padded_rows)
