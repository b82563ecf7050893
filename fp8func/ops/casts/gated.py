"""The gradients of an MLP's gate and up layers, cast in one pass over gate, up and the activation's cotangent.

Each gradient has its own state and its own guard, and gets the bytes that a separate cast would give it.
"""

from torch import Tensor

from fp8func import tracing
from fp8func.ops.casts import checks
from fp8func.ops.casts.column_sums import add_parts, store_part
from fp8func.ops.casts.launches import Grid, launch_guard
from fp8func.ops.casts.producers import buffers_for
from fp8func.ops.casts.producers.activated import differentiate
from fp8func.ops.launch import aligned
from fp8func.ops.spec import CastSpec, allocate
from fp8func.ops.tiles import Matrix, Tile, Value, amax_of, follow, jit, place, reciprocal, store_both, tl
from fp8func.ops.values import Amaxes, Scales, Source

_TILE = Tile(32, 128, 16)
Arguments = tuple[Source, Scales, Amaxes]


@jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["predicted_scale", "up_predicted_scale"])
def _gated_pass(
    source: Source, byproduct: Value, data: Value, data_t: Value, amaxes: Value, predicted_scale: Value,
    up_data: Value, up_data_t: Value, up_amaxes: Value, up_predicted_scale: Value, parts: Value, up_parts: Value,
    rows: Value, columns: Value, padded_rows: Value, padded_columns: Value,
    FORWARD: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    tile, m = tl.program_id(0), Matrix(rows, columns, columns, padded_rows, padded_columns, 0, 0.0, None)
    r, c = place(tile, m, ROWS, COLUMNS)
    inverse, up_inverse = reciprocal(tl.load(predicted_scale)), reciprocal(tl.load(up_predicted_scale))
    gate, up = differentiate(source, source.x, source.up, byproduct, r, c, m, FORWARD, BACKWARD)
    amax, up_amax = amax_of(gate), amax_of(up)
    part_start = (tile // tl.cdiv(padded_columns, COLUMNS)).to(tl.int64) * columns
    if parts is not None:
        store_part(parts + part_start, gate, c, columns)
    if up_parts is not None:
        store_part(up_parts + part_start, up, c, columns)
    store_both(data, data_t, gate, inverse, r, c, m)
    store_both(up_data, up_data_t, up, up_inverse, r, c, m)
    tl.store(amaxes + tile, amax)
    tl.store(up_amaxes + tile, up_amax)


@tracing.planned
def cast_gated(specs: tuple[CastSpec, CastSpec], gate: Arguments, up: Arguments) -> list[dict[str, Tensor]]:
    checks.check_gated(cast_gated, specs, gate, up)
    source = Source._make(map(aligned, gate[0]))
    sources = source, Source(source.x, up=source.grad)
    grid = Grid(specs[0], source, _TILE)
    outs = [allocate(buffers_for(spec, source.shape, 0), source.x) for spec in specs]
    gate_out, up_out = outs
    amaxes = [tracing.empty("amaxes", tracing.dense((grid.tiles,)), source.x) for _ in specs]
    parts = [grid.parts_for(out) for out in outs]
    grid.launch(
        _gated_pass, grid.tiles, amaxes=amaxes[0], predicted_scale=gate[1].scale,
        up_data=up_out["data"], up_data_t=up_out["data_t"], up_amaxes=amaxes[1], up_predicted_scale=up[1].scale,
        parts=parts[0], up_parts=parts[1], **gate_out,
    )  # fmt: skip
    for i, (_, scales, earlier) in enumerate((gate, up)):
        launch_guard(specs[i], sources[i], scales, earlier, outs[i], amaxes[i], grid.tiles)
        add_parts(parts[i], outs[i].get("column_sums"))
    return outs
