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

# tests/ops compares each of these with the reference byte for byte: see `tiles.store_both` for why.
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
_JOINED = ("delayed", "given")  # the kinds that share launches. Each combination is one more kernel to compile.
_TILES_PER_GUARD = 16  # a small cast's guard has fewer programs still, since it shares its launch with others


class Grid:
    """One part of a cast's matrix, cut into tiles, and the arguments that every cast kernel takes."""

    def __init__(self, spec: CastSpec, source: Source, tile: Tile) -> None:
        producer, multiple, x = PRODUCERS[spec.producer], alignment(spec.rule.block), source.x
        rows, columns = source.shape[-2], int(x.shape[-1]) // producer.reads
        self.members = math.prod(source.shape[:-2])
        self.height, self.width = round_up(rows, multiple), round_up(columns, multiple)
        if not tile.columns:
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
        """With this many programs for each member of a batch."""
        launch(kernel, self.members * programs, self.tile.warps, programs=programs, **self.arguments, **arguments)

    def parts_for(self, out: Buffers, strips: int = 1) -> Tensor | None:
        """If the cast sums its columns, room for a part from each row of tiles, or from each strip of one."""
        if "column_sums" not in out:
            return None
        return empty_parts(out["column_sums"], ceil_div(self.height, self.tile.rows) * strips)


def _parts_arguments(parts: Tensor | None) -> dict[str, Any]:
    return {} if parts is None else {"parts": parts, "parts_stride": parts.shape[1]}


def tensorwise_grid(spec: CastSpec, source: Source) -> Grid:
    if spec.column_sums and spec.producer == "activated_grad":
        return Grid(spec, source, TILES["activated_grad with sums"])
    layouts = "both layouts" if spec.rows and spec.columns else "columns" if spec.columns else "rows"
    # The activation's flat tile would make short rows of a transpose.
    is_activation = spec.producer in ("activated", "merged", "flipped", "clamped")
    own = None if spec.columns and is_activation else PRODUCERS[spec.producer].tile
    return Grid(spec, source, own or TILES["dynamic" if spec.rule.kind == "dynamic" else layouts])


def _launch_or_join(spec: CastSpec, grid: Grid, kernel: Any, programs: int, writes: Any, **arguments: Any) -> None:
    if spec.rule.kind not in _JOINED:
        return grid.launch(kernel, programs, **arguments)
    own = prepare(kernel, grid.members * programs, grid.tile.warps, programs=programs, **grid.arguments, **arguments)
    written = [leaf for leaf in tracing.leaves(writes) if leaf is not None]
    new = [leaf for leaf in written if leaf.ndim > 1] if kernel is tensorwise.first_pass else []
    new_bytes = sum(leaf.numel() * leaf.element_size() for leaf in new)
    # More warps would sum a column in another order.
    takes_more_warps = spec.producer == "plain" and not (spec.columns or spec.column_sums)
    joining.launch_or_join(joining.Member(own, written, new_bytes, takes_more_warps))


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
    """The launch after a first pass that left `count` amaxes for each member."""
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
    # A fresh state has no scale to try. Where registers are scarce, writing anyway is cheaper than a branch.
    waits = kind == "delayed" and not spec.producer.endswith("_grad")
    parts = grid.parts_for(out)
    _launch_or_join(
        spec, grid, tensorwise.first_pass, count, (out, amaxes, parts), predicted_scale=scales.scale,
        initialized=scales.initialized, amaxes=amaxes, static_amax=spec.rule.amax, KIND=kind, WAITS=waits,
        **_parts_arguments(parts), **out,
    )  # fmt: skip
    if amaxes is not None:
        launch_guard(spec, source, scales, earlier, out, amaxes, count)
    add_parts(parts, out.get("column_sums"))


def _launch_blockwise(spec: CastSpec, source: Source, out: dict[str, Tensor]) -> None:
    block, columns = spec.rule.block, int(source.x.shape[-1]) // PRODUCERS[spec.producer].reads
    # A tile of whole rows has so few of them that the parts of its columns' sums would outweigh the matrix.
    two_passes = block == ROW and (spec.columns or spec.column_sums or columns > LONGEST_ROW)
    tile = TILES["{}x{}".format(*block)] if block != ROW else TILES["lines"] if two_passes else Tile(0, 0, 0)
    grid, lines = Grid(spec, source, tile), None
    if two_passes:
        lines = tracing.empty("lines", dense((grid.members * (grid.height + grid.width),), torch.int32), source.x)
        tracing.call(Tensor.zero_, lines)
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
    """A tile must be as wide as its producer's, since each gives one of a row's sums."""
    is_rowwise, lines = spec.rule.block == ROW, None
    grid = Grid(spec, source, TILES["weighted lines"] if is_rowwise else required(PRODUCERS[spec.producer].tile))
    if is_rowwise:
        lines = tracing.empty("lines", dense((grid.height + 3 * grid.width,), torch.int32), source.x)
        tracing.call(Tensor.zero_, lines)
        grid.launch(weighted.measure_weighted, grid.tiles, lines=lines, **out)
    strips, layouts = grid.tile.strips, 2 if spec.columns or spec.hidden else 1
    unsummed = source._replace(sums=None)
    programs = grid.tiles * (strips * layouts or 1)
    grid.launch(weighted.cast_weighted, programs, unsummed=unsummed, lines=lines, STRIPS=strips, **out)


def _readable(spec: CastSpec, source: Source) -> Source:
    """The source as the kernels take it. Only a plain matrix may have gaps between its rows."""
    x = source.x.to(torch.float32) if source.x.dtype == torch.float64 else source.x
    if spec.producer == "plain" and x.ndim == 2 and x.stride(1) == 1 and is_aligned(x):
        return source._replace(x=x)
    return Source._make(map(aligned, source._replace(x=x)))


def _as_launched(spec: CastSpec, source: Source, scales: Scales) -> CastSpec:
    """The spec without what these tensors make needless."""
    rule = spec.rule
    if rule.kind == "delayed" and scales.scale is None:  # as for a frozen layer's grad_output
        rule = rule._replace(kind="dynamic")
    return spec._replace(rule=rule._replace(via_bfloat16=rule.via_bfloat16 and source.x.dtype != torch.bfloat16))


def _is_transposed(x: Tensor) -> bool:
    return x.ndim == 2 and not x.is_contiguous() and x.shape[0] > 1 and x.stride(0) == 1 and x.stride(1) != 1


def _cast_transposed(spec: CastSpec, x: Tensor, scales: Scales, earlier: Amaxes) -> Buffers:
    """A transposed matrix is its own other layout. The kernels cannot sum what are rows to them, so torch does."""
    out = cast(spec._replace(rows=spec.columns, columns=spec.rows, column_sums=""), Source(x.mT), scales, earlier)
    out = {{"data": "data_t", "data_t": "data"}.get(name, name): tensor for name, tensor in out.items()}
    if spec.column_sums:
        out["column_sums"] = exact.sum_tokens(Source(x), getattr(torch, spec.column_sums))
    return out


@tracing.planned
def cast(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> dict[str, Tensor]:
    """A cast's buffers, by their names."""
    if spec.producer == "plain" and spec.rule.block == TENSOR and _is_transposed(source.x):
        return _cast_transposed(spec, source.x, scales, earlier)
    source = _readable(spec, source)
    scales = Scales._make(leaf if leaf is None else leaf.contiguous() for leaf in scales)
    earlier = Amaxes._make(leaf if leaf is None else leaf.contiguous() for leaf in earlier)
    checks.check_cast(cast, spec, source, scales, earlier)
    if spec.rule.block == TENSOR and spec.rule.kind in _JOINED and spec.report != "added":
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
def _cast_twice(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> dict[str, Tensor]:
    """For the first-use check of a joint launch."""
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
