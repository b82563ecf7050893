"""The host side of the cast kernels. All that depends only on shapes and dtypes is worked out once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fp8func.ops import activations, reference, verify
from fp8func.ops.kernels import blocks, tensorwise
from fp8func.ops.kernels import rows as row_kernels
from fp8func.ops.kernels.launch import Launch, aligned, bind, names_of, shared_kernels
from fp8func.ops.producers import PRODUCERS, buffers_for, plain
from fp8func.ops.spec import LONGEST_ROW, Buffer, CastSpec, alignment, dense, round_up
from fp8func.ops.tiles import Tile
from fp8func.ops.values import Amaxes, Scales, Source
from fp8func.recipe import MX, ROW, TENSOR

# What `launch.bind` gives, and the names of the buffers that it returns.
Bound = tuple[Callable[..., Sequence[Any]], tuple[str, ...]]
# `Source`, `Scales` and `Amaxes`, by the names that kernels give them.
GIVEN = (*Source._fields, "history", "predicted_scale", "initialized", "input_amax", "weight_amax")

# tests/ops compares each of these with the reference byte for byte: see `tiles.store_both` for why.
TILES = {
    "both layouts": Tile(64, 128, 4),
    "rows": Tile(32, 256, 4),
    "columns": Tile(64, 64, 4),
    "dynamic": Tile(128, 128, 8),
    "unquantized": Tile(8, 1024, 4),
    "lines": Tile(128, 64, 4),
    "1x32": Tile(32, 128, 1),
    "1x128": Tile(128, 128, 4, 2),
    "128x128": Tile(128, 128, 8),
}


class Grid:
    """One part of a cast's matrix, cut into tiles, and the scalars that every cast kernel takes."""

    def __init__(self, spec: CastSpec, shape: tuple[int, ...], stride: int, tile: Tile) -> None:
        producer, multiple = PRODUCERS[spec.producer], alignment(spec.rule.block)
        self.members, rows, columns = math.prod(shape[:-2]), shape[-2], shape[-1] // producer.reads
        self.height, self.width = round_up(rows, multiple), round_up(columns, multiple)
        if not tile.columns:
            whole = triton.next_power_of_2(self.width)
            tile = Tile(max(1, min(16, 8192 // whole)), whole, max(8, whole // 2048))
        self.tile, self.tiles = tile, triton.cdiv(self.height, tile.rows) * triton.cdiv(self.width, tile.columns)
        activation = activations.named(spec.activation) if spec.activation else None
        self.scalars = dict(
            rows=rows, columns=columns, stride=stride, padded_rows=self.height, padded_columns=self.width,
            eps=spec.eps, cap=spec.cap, tiles=self.tiles, ROWS=tile.rows, COLUMNS=tile.columns,
            LARGEST=spec.rule.largest, POWER_OF_TWO=spec.rule.power_of_two,
            PRODUCE=plain.via_bfloat16 if spec.rule.via_bfloat16 else producer.function,
            FORWARD=activation and activation.forward_tile, BACKWARD=activation and activation.backward_tile,
        )  # fmt: skip

    def launch(self, kernel: Any, each: int, **scalars: Any) -> Launch:
        return Launch(kernel, self.members * each, self.tile.warps, programs=each, **self.scalars, **scalars)


def tensorwise_grid(spec: CastSpec, shape: tuple[int, ...], stride: int) -> Grid:
    layouts = "both layouts" if spec.rows and spec.columns else "columns" if spec.columns else "rows"
    # The activation's flat tile would make short rows of a transpose.
    own = None if spec.columns and spec.producer in ("activated", "merged") else PRODUCERS[spec.producer].tile
    return Grid(spec, shape, stride, own or TILES["dynamic" if spec.rule.kind == "dynamic" else layouts])


def guard(spec: CastSpec, grid: Grid, count: int, history_len: int, index: int) -> Launch:
    """The launch after a first pass that left `count` amaxes for each member."""
    rule, gpu = spec.rule, properties(index)
    # A delayed cast's guard nearly always exits at once, so its grid is no larger than the GPU holds.
    programs = min(grid.tiles, (64 if rule.kind == "dynamic" else 16 // grid.tile.warps) * gpu.multi_processor_count)
    return grid.launch(
        tensorwise.guard, programs if spec.rows or spec.columns else 1, count=count, history_len=history_len,
        HEADROOM=2.0**rule.margin, SLACK=rule.slack if rule.guard else None, REPORT=spec.report, OVERLAP=gpu.major >= 9,
    )  # fmt: skip


def _tensorwise(spec: CastSpec, shape: tuple[int, ...], stride: int, history_len: int, index: int) -> tuple[Any, ...]:
    rule, gpu, grid = spec.rule, properties(index), tensorwise_grid(spec, shape, stride)
    count = min(grid.tiles, 64 * gpu.multi_processor_count) if rule.kind == "dynamic" else grid.tiles
    # A fresh state has no scale to try. Where registers are scarce, writing anyway is cheaper than a branch.
    waits = rule.kind == "delayed" and not spec.producer.endswith("_grad")
    first = grid.launch(
        tensorwise.first_pass, count, static_amax=rule.amax, KIND=rule.kind, WAITS=waits, OVERLAP=gpu.major >= 9
    )
    if rule.kind in ("static", "given"):
        return {}, first
    return {"amaxes": dense((grid.members * count,))}, first, guard(spec, grid, count, history_len, index)


def _blockwise(spec: CastSpec, shape: tuple[int, ...], stride: int, buffers: dict[str, Buffer]) -> tuple[Any, ...]:
    block = spec.rule.block
    two_passes = block == ROW and (spec.columns or shape[-1] // PRODUCERS[spec.producer].reads > LONGEST_ROW)
    tile = TILES["{}x{}".format(*block)] if block != ROW else TILES["lines"] if two_passes else Tile(0, 0, 0)
    grid = Grid(spec, shape, stride, tile)
    size, size_t = (math.prod(buffers[name].shape[-2:]) if name in buffers else 0 for name in ("scale", "scale_t"))
    cast_blocks = grid.launch(
        blocks.cast_blocks, grid.tiles * (tile.strips * (spec.rows + spec.columns) or 1),
        scale_size=size, scale_t_size=size_t, SQUARE=block[0] > 1, MX=block == MX, STRIPS=tile.strips,
    )  # fmt: skip
    if not two_passes:
        return {}, cast_blocks
    lines = dense((grid.members * (grid.height + grid.width),), torch.int32)
    return {"lines": lines}, grid.launch(blocks.measure_lines, grid.tiles), cast_blocks


@functools.cache
def properties(index: int) -> Any:
    return torch.cuda.get_device_properties(index)


@functools.lru_cache(maxsize=4096)
def _prepare(spec: CastSpec, shape: tuple[int, ...], stride: int, history_len: int, index: int, *dtypes: Any) -> Bound:
    buffers = buffers_for(spec, shape, history_len)
    if spec.rule.block == TENSOR:
        scratch, *launches = _tensorwise(spec, shape, stride, history_len, index)
    else:
        scratch, *launches = _blockwise(spec, shape, stride, buffers)
    buffers, compiled = buffers | scratch, shared_kernels(spec, shape[-1], stride, index, *dtypes)
    return bind(launches, names_of(GIVEN, dtypes), buffers, compiled, index), tuple(buffers)


def bind_cast(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> Bound:
    """The cast for arguments just like these, on the current device."""
    x, rule = source.x, spec.rule
    verify.cast(cast, spec, source, scales, earlier)
    if rule.kind == "delayed" and scales.scale is None:  # as for an inference layer's grad_output
        rule = rule._replace(kind="dynamic")
    spec = spec._replace(rule=rule._replace(via_bfloat16=rule.via_bfloat16 and x.dtype != torch.bfloat16))
    stride = x.shape[-1] if x.is_contiguous() else x.stride(-2)
    dtypes = [None if tensor is None else tensor.dtype for tensor in (*source, *scales, *earlier)]
    return _prepare(spec, source.shape, stride, scales.length, x.get_device(), *dtypes)


def cast(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> dict[str, Tensor]:
    """Bring any arguments to the form that the kernels take: aligned rows, and dense batches."""
    x, produced = source.x, spec.producer != "plain"
    if x.ndim > 2 and produced:  # only the backward pass of a fused layer under jacrev comes here
        return reference.cast(spec, source, scales, earlier)
    if x.ndim == 2 and len(x) > 1 and x.stride(0) == 1 != x.stride(1) and spec.rule.block == TENSOR and not produced:
        # A transposed matrix is its own other layout.
        out = cast(spec._replace(rows=spec.columns, columns=spec.rows), Source(x.t()), scales, earlier)
        return {{"data": "data_t", "data_t": "data"}.get(name, name): tensor for name, tensor in out.items()}
    if produced or x.ndim > 2 or x.stride(1) != 1 or x.data_ptr() % 16 or x.dtype == torch.float64:
        source = Source._make(map(aligned, source._replace(x=x.float() if x.dtype == torch.float64 else x)))
    if x.ndim > 2 or not (scales.history is None or scales.history.is_contiguous()):
        scales, earlier = Scales._make(map(aligned, scales)), Amaxes._make(map(aligned, earlier))
    with torch.cuda.device_of(x):
        run, names = bind_cast(spec, source, scales, earlier)
        return {
            name: t
            for name, t in zip(names, run(source + scales + earlier), strict=False)
            if name not in ("amaxes", "lines")
        }


@functools.lru_cache(maxsize=4096)
def _transposer(shape: torch.Size, dtype: torch.dtype, index: int) -> Callable[..., Sequence[Any]]:
    *batch, rows, columns = shape
    height, width, tiles = round_up(rows, 16), round_up(columns, 16), -(-rows // 128) * -(-columns // 128)
    sizes = dict(rows=rows, columns=columns, padded_rows=height, padded_columns=width, tiles=tiles)
    launch = Launch(tensorwise.transpose, math.prod(batch) * tiles, 4, SIDE=128, **sizes)
    buffers = {"data_t": dense((*batch, width, height), dtype)}
    return bind([launch], ["x"], buffers, shared_kernels(columns, dtype, index), index)


def transpose(data: Tensor) -> Tensor:
    verify.transpose(transpose, data)
    with torch.cuda.device_of(data):
        return _transposer(data.shape, data.dtype, data.get_device())([aligned(data)])[0]


@functools.lru_cache(maxsize=4096)
def _unquantized(
    spec: CastSpec, shape: tuple[int, ...], out: torch.dtype | None, index: int, *dtypes: Any
) -> Callable[..., Any]:
    """`produce` to this dtype; or, for None, `softmax_sums`."""
    grid = Grid(spec._replace(rule=spec.rule._replace(block=TENSOR)), shape, shape[1], TILES["unquantized"])
    if out is None:
        launch, buffers = (
            Launch(row_kernels.softmax_sums, shape[0], 8, BLOCK=4096, **grid.scalars),
            {"sums": dense((3, shape[0]))},
        )
    else:
        tiles = triton.cdiv(shape[0], grid.tile.rows) * triton.cdiv(shape[1], grid.tile.columns)
        launch, buffers = grid.launch(row_kernels.produce, tiles), {"data": dense(tuple(shape), out)}
    given = names_of(Source._fields, dtypes)
    return bind([launch], given, buffers, shared_kernels(spec, out, shape[1], index, *dtypes), index)


def produce(spec: CastSpec, source: Source, dtype: torch.dtype | None) -> Tensor:
    source, dtypes = Source._make(map(aligned, source)), [None if t is None else t.dtype for t in source]
    with torch.cuda.device_of(source.x):
        return _unquantized(spec, source.x.shape, dtype, source.x.get_device(), *dtypes)(source)[0]


def softmax_sums(spec: CastSpec, source: Source) -> Tensor:
    return produce(spec, source, None)
