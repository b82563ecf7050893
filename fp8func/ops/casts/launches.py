"""Which kernels a cast launches, and with what. This code runs on symbols, once for each plan."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import activations, exact, joining, support
from fp8func.ops.casts import blocks, checks, tensorwise, weighted
from fp8func.ops.casts.column_sums import add_parts, empty_parts
from fp8func.ops.casts.producers import PRODUCERS, buffers_for, plain
from fp8func.ops.launch import aligned, is_aligned, launch, prepare
from fp8func.ops.spec import LONGEST_ROW, CastSpec, alignment, allocate, ceil_div, power_of_two_from, round_up
from fp8func.ops.tiles import Tile
from fp8func.ops.values import Amaxes, Scales, Source, required
from fp8func.recipe import MX, ROW, TENSOR
from fp8func.tracing import dense

Buffers = dict[str, Tensor]

# After changing a tile, run the GPU tests, which compare bytes with the reference. `tiles.store_both` says why.
TILES = {
    "both layouts": Tile(64, 128, 4),
    "rows": Tile(32, 256, 4),
    "columns": Tile(64, 64, 4),
    "dynamic": Tile(128, 128, 8),
    "activated_grad with sums": Tile(64, 64, 4),
    "unquantized": Tile(8, 1024, 4),
    "lines": Tile(128, 64, 4),
    "weighted lines": Tile(64, 64, 4),
    "1x32": Tile(32, 128, 1),
    "1x128": Tile(128, 128, 4, 2),
    "128x128": Tile(128, 128, 8),
}
_WHOLE_ROWS = Tile(0, 0, 0)  # `Grid` chooses the sizes from the matrix's width
# Only these kinds of cast share launches, since each combination of casts is one more kernel to compile.
_JOINED_KINDS = ("delayed", "given")
_TILES_PER_GUARD = 16  # for each program of a delayed cast's guard


class Grid:
    """A cast's matrix cut into tiles, and the arguments that every cast kernel takes.

    If the matrix has two parts side by side, as for gate and up, the tiles cover one part.
    """

    def __init__(self, spec: CastSpec, source: Source, tile: Tile) -> None:
        producer, x = PRODUCERS[spec.producer], source.x
        rows, columns = source.shape[-2], int(x.shape[-1]) // producer.reads
        self.members = math.prod(source.shape[:-2])  # the number of matrices in a batch
        multiple = alignment(spec.rule.block)
        self.height, self.width = round_up(rows, multiple), round_up(columns, multiple)
        if not tile.columns:  # each tile holds whole rows
            whole = power_of_two_from(self.width)
            tile = Tile(max(1, min(16, 8192 // whole)), whole, max(8, whole // 2048))
        self.tile = tile
        self.tiles = ceil_div(self.height, tile.rows) * ceil_div(self.width, tile.columns)
        self.gpu = support.properties(x.get_device())
        activation = activations.named(spec.activation) if spec.activation else None
        self.arguments = dict(
            source=source, rows=rows, columns=columns, stride=x.shape[-1] if x.is_contiguous() else x.stride(-2),
            padded_rows=self.height, padded_columns=self.width, eps=spec.eps, cap=spec.cap, tiles=self.tiles,
            ROWS=tile.rows, COLUMNS=tile.columns, LARGEST=spec.rule.largest, POWER_OF_TWO=spec.rule.power_of_two,
            PRODUCE=plain.via_bfloat16 if spec.rule.via_bfloat16 else producer.function,
            FORWARD=activation and activation.forward_tile, BACKWARD=activation and activation.backward_tile,
            OVERLAP=self.gpu.major >= 9,
        )  # fmt: skip

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        """Launch a kernel with `programs` programs for each matrix of a batch."""
        launch(kernel, self.members * programs, self.tile.warps, programs=programs, **self.arguments, **arguments)

    def parts_for(self, out: Buffers, strips: int = 1) -> Tensor | None:
        """Allocate the partial sums of the columns, if the cast sums them: one for each row of tiles or strips."""
        if "column_sums" not in out:
            return None
        return empty_parts(out["column_sums"], ceil_div(self.height, self.tile.rows) * strips)


def _parts_arguments(parts: Tensor | None) -> dict[str, Any]:
    return {} if parts is None else {"parts": parts, "parts_stride": parts.shape[1]}


def tensorwise_grid(spec: CastSpec, source: Source) -> Grid:
    if spec.column_sums and spec.producer == "activated_grad":
        return Grid(spec, source, TILES["activated_grad with sums"])
    layouts = "both layouts" if spec.rows and spec.columns else "columns" if spec.columns else "rows"
    # An activation's own tile has few rows, so a transposed store of it would write only short runs of bytes.
    producer = PRODUCERS[spec.producer]
    is_activation = producer.gradients is not None
    producer_tile = None if spec.columns and is_activation else producer.tile
    return Grid(spec, source, producer_tile or TILES["dynamic" if spec.rule.kind == "dynamic" else layouts])


def _launch_or_join(spec: CastSpec, grid: Grid, kernel: Any, programs: int, writes: Any, **arguments: Any) -> None:
    """Launch a tensorwise kernel, together with other casts if it can be. `writes` is a tree of its outputs."""
    if spec.rule.kind not in _JOINED_KINDS:
        return grid.launch(kernel, programs, **arguments)
    all_programs = grid.members * programs
    prepared = prepare(kernel, all_programs, grid.tile.warps, programs=programs, **grid.arguments, **arguments)
    written = [leaf for leaf in tracing.leaves(writes) if leaf is not None]
    new_matrices = [leaf for leaf in written if leaf.ndim > 1] if kernel is tensorwise.first_pass else []
    new_bytes = sum(leaf.numel() * leaf.element_size() for leaf in new_matrices)
    # More warps would sum a column in another order.
    takes_more_warps = spec.producer == "plain" and not (spec.columns or spec.column_sums)
    joining.launch_or_join(joining.Member(prepared, written, new_bytes, takes_more_warps))


def _guard_programs(spec: CastSpec, grid: Grid) -> int:
    """A delayed cast's guard nearly always exits at once, so it has no more programs than the GPU holds."""
    cores = grid.gpu.multi_processor_count
    if not (spec.rows or spec.columns):
        return 1
    if spec.rule.kind == "dynamic":
        return tracing.smaller(grid.tiles, 64 * cores)
    wanted = tracing.larger(tracing.smaller(grid.tiles, cores), grid.tiles // _TILES_PER_GUARD)
    return tracing.smaller(wanted, max(1, 16 // grid.tile.warps) * cores)


def launch_guard(
    spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes, out: Buffers, amaxes: Tensor, count: int
) -> None:
    """Launch the guard, after a first pass that left `count` amaxes for each matrix of a batch."""
    grid, rule = tensorwise_grid(spec, source), spec.rule
    arguments = dict(
        history=scales.history, history_len=scales.length, predicted_scale=scales.scale, initialized=scales.initialized,
        input_amax=earlier.input, weight_amax=earlier.weight, amaxes=amaxes, count=count, seen=earlier.probes,
        HEADROOM=2.0**rule.margin, SLACK=rule.slack if rule.guard else None, REPORT=spec.report,
    ) | out  # fmt: skip
    _launch_or_join(spec, grid, tensorwise.guard, _guard_programs(spec, grid), (out, earlier.probes), **arguments)


def _launch_tensorwise(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes, out: Buffers) -> None:
    kind, grid = spec.rule.kind, tensorwise_grid(spec, source)
    count = tracing.smaller(grid.tiles, 64 * grid.gpu.multi_processor_count) if kind == "dynamic" else grid.tiles
    is_measured = kind in ("delayed", "dynamic")
    amaxes = tracing.empty("amaxes", dense((grid.members * count,)), source.x) if is_measured else None
    # A fresh state has no scale to try, so the first pass skips its stores. The producers of gradients are short of
    # registers, and for them storing anyway is cheaper than the branch.
    skips_fresh = kind == "delayed" and not spec.producer.endswith("_grad")
    parts = grid.parts_for(out)
    _launch_or_join(
        spec, grid, tensorwise.first_pass, count, (out, amaxes, parts), predicted_scale=scales.scale,
        initialized=scales.initialized, amaxes=amaxes, static_amax=spec.rule.amax, KIND=kind, SKIPS_FRESH=skips_fresh,
        **_parts_arguments(parts), **out,
    )  # fmt: skip
    if amaxes is not None:
        launch_guard(spec, source, scales, earlier, out, amaxes, count)
    add_parts(parts, out.get("column_sums"))


def _zeroed_lines(count: int, like: Tensor) -> Tensor:
    """A buffer in which a kernel collects the amaxes of rows and columns, as the bits of their floats."""
    lines = tracing.empty("lines", dense((count,), torch.int32), like)
    tracing.call(Tensor.zero_, lines)
    return lines


def _launch_blockwise(spec: CastSpec, source: Source, out: Buffers) -> None:
    block = spec.rule.block
    columns = int(source.x.shape[-1]) // PRODUCERS[spec.producer].reads
    # A rowwise cast takes one pass if its tiles hold whole rows. Such a tile has so few rows that the partial sums of
    # its columns would be larger than the matrix, so a cast that sums columns takes two passes.
    two_passes = block == ROW and (spec.columns or spec.column_sums or columns > LONGEST_ROW)
    rowwise_tile = TILES["lines"] if two_passes else _WHOLE_ROWS
    tile = rowwise_tile if block == ROW else TILES["{}x{}".format(*block)]
    grid = Grid(spec, source, tile)
    lines = None
    if two_passes:
        lines = _zeroed_lines(grid.members * (grid.height + grid.width), source.x)
        grid.launch(blocks.measure_lines, grid.tiles, lines=lines)
    size, size_t = (math.prod(out[name].shape[-2:]) if name in out else 0 for name in ("scale", "scale_t"))
    parts = grid.parts_for(out, tile.strips if tile.strips and spec.rows else 1)
    grid.launch(
        blocks.cast_blocks, grid.tiles * (tile.strips * (spec.rows + spec.columns) or 1), lines=lines,
        scale_size=size, scale_t_size=size_t, SQUARE=block[0] > 1, MX=block == MX, STRIPS=tile.strips,
        **_parts_arguments(parts), **out,
    )  # fmt: skip
    add_parts(parts, out.get("column_sums"))


def _launch_weighted(spec: CastSpec, source: Source, out: Buffers) -> None:
    """Launch the kernels of `weighted.py`.

    Each tile writes one partial sum for each of its rows. So it must be as wide as the producer's own tile, from which
    the size of that buffer is computed.
    """
    is_rowwise = spec.rule.block == ROW
    grid = Grid(spec, source, TILES["weighted lines"] if is_rowwise else required(PRODUCERS[spec.producer].tile))
    lines = None
    if is_rowwise:
        lines = _zeroed_lines(grid.height + 3 * grid.width, source.x)
        grid.launch(weighted.measure_weighted, grid.tiles, lines=lines, **out)
    strips = grid.tile.strips
    layouts = 2 if spec.columns or spec.hidden else 1
    grid.launch(
        weighted.cast_weighted, grid.tiles * (strips * layouts or 1), source_without_sums=source._replace(sums=None),
        lines=lines, STRIPS=strips, **out,
    )  # fmt: skip


def _readable(spec: CastSpec, source: Source) -> Source:
    """The source as the kernels take it. Only a plain matrix may have gaps between its rows."""
    x = source.x.to(torch.float32) if source.x.dtype == torch.float64 else source.x
    if spec.producer == "plain" and x.ndim == 2 and x.stride(1) == 1 and is_aligned(x):
        return source._replace(x=x)
    return Source._make(map(aligned, source._replace(x=x)))


def _as_launched(spec: CastSpec, source: Source, scales: Scales) -> CastSpec:
    """The spec as the kernels get it.

    A delayed cast without a state is a dynamic one, and values that are bfloat16 already need no rounding to it.
    """
    rule = spec.rule
    if rule.kind == "delayed" and scales.scale is None:  # as for a frozen layer's grad_output
        rule = rule._replace(kind="dynamic")
    if source.x.dtype == torch.bfloat16:
        rule = rule._replace(via_bfloat16=False)
    return spec._replace(rule=rule)


def _is_transposed(x: Tensor) -> bool:
    return x.ndim == 2 and not x.is_contiguous() and x.shape[0] > 1 and x.stride(0) == 1 and x.stride(1) != 1


def _cast_transposed(spec: CastSpec, x: Tensor, scales: Scales, earlier: Amaxes) -> Buffers:
    """Cast the transposed view of a matrix without copying it: cast the matrix, and swap the two layouts.

    The view's columns are rows to the kernels, which cannot sum those. So torch sums them.
    """
    out = cast(spec._replace(rows=spec.columns, columns=spec.rows, column_sums=""), Source(x.mT), scales, earlier)
    out = {{"data": "data_t", "data_t": "data"}.get(name, name): tensor for name, tensor in out.items()}
    if spec.column_sums:
        out["column_sums"] = exact.sum_tokens(Source(x), getattr(torch, spec.column_sums))
    return out


@tracing.planned
def cast(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> Buffers:
    """Cast by kernels, and return the buffers by name."""
    if spec.producer == "plain" and spec.rule.block == TENSOR and _is_transposed(source.x):
        return _cast_transposed(spec, source.x, scales, earlier)
    source = _readable(spec, source)
    scales = Scales._make(leaf if leaf is None else leaf.contiguous() for leaf in scales)
    earlier = Amaxes._make(leaf if leaf is None else leaf.contiguous() for leaf in earlier)
    checks.check_cast(cast, spec, source, scales, earlier)
    if spec.rule.block == TENSOR and spec.rule.kind in _JOINED_KINDS and spec.report != "added":
        checks.check_cast(_cast_twice, spec, source, scales, earlier, what="joint cast")
    spec = _as_launched(spec, source, scales)
    out = allocate(buffers_for(spec, source.shape, scales.length), source.x)
    source = source._replace(sums=out.get("sums"))
    if spec.rule.block == TENSOR:
        _launch_tensorwise(spec, source, scales, earlier, out)
    elif "sums" in out:
        _launch_weighted(spec, source, out)
    else:
        _launch_blockwise(spec, source, out)
    return out


@tracing.planned
def _cast_twice(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> Buffers:
    """Two casts that share their launches, so that the first-use check covers the joint kernel."""
    return [cast(spec, source, scales, earlier) for _ in range(2)][1]


def transposed_layout(data: Tensor) -> tracing.Buffer:
    return dense((*data.shape[:-2], round_up(data.shape[-1], 16), round_up(data.shape[-2], 16)), data.dtype)


@tracing.planned
def transpose(_: None, data: Tensor) -> Tensor:
    checks.check_transpose(transpose, data)
    *batch, rows, columns = data.shape
    out = tracing.empty("data_t", transposed_layout(data), data)
    tiles = ceil_div(rows, 128) * ceil_div(columns, 128)
    launch(
        tensorwise.transpose, math.prod(batch) * tiles, 4, source=Source(aligned(data)), data_t=out,
        rows=rows, columns=columns, padded_rows=out.shape[-1], padded_columns=out.shape[-2], tiles=tiles, SIDE=128,
    )  # fmt: skip
    return out
