"""Like casts of several matrices in the launches of one: the weights of a stage, or its grad_outputs.

Each matrix keeps its own scale, and gets the bytes that a cast of its own would give it. In the kernels, an argument
that differs between the matrices is a tuple.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fp8func import tracing
from fp8func.ops.casts import checks, launches
from fp8func.ops.casts.producers import buffers_for
from fp8func.ops.casts.tensorwise import first_pass, guard
from fp8func.ops.launch import is_aligned, launch
from fp8func.ops.spec import CastSpec, allocate
from fp8func.ops.tiles import Value, follow, jit, tl
from fp8func.ops.values import Amaxes, Scales, Source
from fp8func.recipe import TENSOR

Arguments = tuple[Source, Scales, Amaxes]


@jit
def _tiles(padded_rows: Value, padded_columns: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    return tl.cdiv(padded_rows, ROWS) * tl.cdiv(padded_columns, COLUMNS)


@jit(do_not_specialize=["tokens"])
def _first_passes(
    source: Value, data: Value, data_t: Value, predicted_scale: Value, initialized: Value, amaxes: Value,
    tokens: Value, rows: Value, columns: Value, padded_rows: Value, padded_columns: Value,
    KIND: tl.constexpr, WAITS: tl.constexpr, LARGEST: tl.constexpr, PRODUCE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The matrices have `tokens` rows, or else each its own `rows`."""
    follow(OVERLAP)
    first = 0
    for i in tl.static_range(len(columns)):  # Triton 3.6 cannot take the length of `source`, which holds None
        tiles = _tiles(padded_rows[i], padded_columns[i], ROWS, COLUMNS)
        if (tl.program_id(0) >= first) & (tl.program_id(0) < first + tiles):
            first_pass(
                source[i], data[i], data_t[i], None, None, predicted_scale[i], initialized[i], amaxes[i], None,
                tokens if rows is None else rows[i], columns[i], columns[i], padded_rows[i], padded_columns[i],
                0.0, None, tiles, tiles, 0.0, KIND, WAITS, LARGEST, PRODUCE, None, None, ROWS, COLUMNS, False, first,
            )  # fmt: skip
        first += tiles


@jit(do_not_specialize=["tokens", "programs"])
def _guards(
    source: Value, data: Value, data_t: Value, predicted_scale: Value, initialized: Value,
    input_amax: Value, weight_amax: Value, amaxes: Value, scale: Value, seen: Value,
    tokens: Value, rows: Value, columns: Value, padded_rows: Value, padded_columns: Value, programs: Value,
    LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr, SLACK: tl.constexpr,
    REPORT: tl.constexpr, PRODUCE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each matrix has as many `programs`."""
    follow(OVERLAP)
    for i in tl.static_range(len(columns)):
        tiles = _tiles(padded_rows[i], padded_columns[i], ROWS, COLUMNS)
        if tl.program_id(0) // programs == i:
            guard(
                source[i], data[i], data_t[i], None, predicted_scale[i], initialized[i], input_amax[i], weight_amax[i],
                amaxes[i], scale[i], seen[i], None, None, None,
                tokens if rows is None else rows[i], columns[i], columns[i], padded_rows[i], padded_columns[i],
                0.0, None, tiles, programs, tiles, 0, LARGEST, HEADROOM, POWER_OF_TWO, SLACK, REPORT,
                PRODUCE, None, None, ROWS, COLUMNS, False, i * programs,
            )  # fmt: skip


def _suits(spec: CastSpec, arguments: Arguments) -> bool:
    source, scales, earlier = arguments
    if source.x.ndim != 2 or source.x.dtype.itemsize > 4 or not source.x.is_contiguous() or scales.scale is None:
        return False
    # Triton would compile anew for each pattern of alignments in a tuple.
    return all(leaf is None or (leaf.is_contiguous() and is_aligned(leaf)) for leaf in (source.x, *scales, *earlier))


def takes(spec: CastSpec, matrices: Sequence[Arguments]) -> bool:
    if spec.producer != "plain" or spec.rule.block != TENSOR or spec.report == "state":
        return False
    if spec.rule.kind not in ("delayed", "given") or len({source.x.dtype for source, *_ in matrices}) > 1:
        return False
    return all(_suits(spec, arguments) for arguments in matrices)


def _launch_all(kernel: Any, total: int, grid: launches.Grid, each: list[dict[str, Any]], **shared: Any) -> None:
    arguments = {name: tuple([own.get(name) for own in each]) for name in kernel.arg_names}
    arguments |= {name: value for name, value in each[0].items() if name.isupper()}
    rows = arguments["rows"]
    is_shared = all(count == rows[0] for count in rows)
    arguments |= {"tokens": rows[0] if is_shared else None, "rows": None if is_shared else rows}
    launch(kernel, total, grid.tile.warps, **arguments | shared)


@tracing.planned
def cast_together(spec: CastSpec, matrices: Sequence[Arguments]) -> list[dict[str, Tensor]]:
    """Each cast's buffers. It must be casts that this module `takes`."""
    checks.check_cast(lambda spec, *own: cast_together(spec, [own, own])[1], spec, *matrices[0], what="casts")
    spec = launches.as_launched(spec, *matrices[0][:2])
    grids = [launches.tensorwise_grid(spec, source) for source, *_ in matrices]
    outs, first_passes, guards = [], [], []
    for grid, (source, scales, earlier) in zip(grids, matrices, strict=True):
        outs.append(out := allocate(buffers_for(spec, source.shape, 0), source.x))
        amaxes = None if spec.rule.kind == "given" else tracing.empty("amaxes", tracing.dense((grid.tiles,)), source.x)
        first_passes.append(grid.arguments | launches.first_pass_arguments(spec, scales, out, amaxes))
        guards.append(grid.arguments | launches.guard_arguments(spec, scales, earlier, out, amaxes))
    _launch_all(_first_passes, sum(grid.tiles for grid in grids), grids[0], first_passes)
    if spec.rule.kind == "delayed":
        programs = tracing.smaller(grids[0].tiles, launches.most_guards(spec, grids[0]) // len(grids))
        _launch_all(_guards, programs * len(grids), grids[0], guards, programs=programs)
    return outs
