"""The host side of the cast kernels. All that depends only on shapes and dtypes is worked out once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func import _torch, scaling
from fp8func.ops import reference
from fp8func.ops.kernels import blocks, tensorwise
from fp8func.ops.kernels.launch import Launch, run
from fp8func.ops.spec import LONGEST_ROW, Buffer, Cast, CastArgs, CastSpec, alignment, layout, round_up
from fp8func.recipe import ROW, TENSOR

_DTYPES = {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    strips: int = 0  # see `blocks.cast_blocks`


# tests/ops compares each of these with the reference byte for byte: see `rules.store_both` for why.
TILES = {
    "both layouts": Tile(64, 128, 4),
    "rows": Tile(32, 256, 4),
    "columns": Tile(64, 64, 4),
    "dynamic": Tile(128, 128, 8),
    "rms_norm_again": Tile(64, 128, 4),
    "swiglu": Tile(8, 512, 4),
    "swiglu_grad": Tile(64, 64, 4),
    "lines": Tile(128, 64, 4),
    "1x128": Tile(128, 128, 4, 2),
    "128x128": Tile(128, 128, 8),
}


def _whole_rows(columns: int) -> Tile:
    width = triton.next_power_of_2(columns)
    return Tile(max(1, min(16, 8192 // width)), width, max(8, width // 2048))


class _Matrix(NamedTuple):
    """The extent that tiles cover. Its fields after `members` are every cast kernel's first integers."""

    members: int
    rows: int
    columns: int
    stride: int
    padded_rows: int
    padded_columns: int

    def count(self, tile: Tile) -> int:
        return triton.cdiv(self.padded_rows, tile.rows) * triton.cdiv(self.padded_columns, tile.columns)


def _tensorwise_tile(matrix: _Matrix, spec: CastSpec) -> Tile:
    if spec.producer:
        return _whole_rows(matrix.padded_columns) if spec.producer == "rms_norm" else TILES[spec.producer]
    if spec.rule.kind == "dynamic":
        return TILES["dynamic"]
    if spec.rows and spec.columns:
        return TILES["both layouts"]
    return TILES["columns" if spec.columns else "rows"]


def _tensorwise(matrix: _Matrix, spec: CastSpec, history_len: int, index: int) -> tuple[Buffer | None, list[Launch]]:
    rule, tile, gpu = spec.rule, _tensorwise_tile(matrix, spec), _properties(index)
    tiles, largest, dynamic = matrix.count(tile), scaling.LARGEST[rule.format], rule.kind == "dynamic"
    overlap = gpu.major >= 9
    common = (_DTYPES[rule.format], spec.producer, rule.via_bfloat16, tile.rows, tile.columns, overlap)
    count = min(tiles, 64 * gpu.multi_processor_count) if dynamic else tiles
    first_pass = Launch(
        tensorwise.first_pass, matrix.members * count, tile.warps,
        (*matrix[1:], spec.eps, tiles, count, rule.amax, rule.kind, largest, *common), overlap,
    )  # fmt: skip
    if rule.kind in ("static", "given"):
        return None, [first_pass]
    # A delayed cast's guard nearly always exits at once, so its grid is no larger than the GPU holds.
    programs = min(tiles, (64 if dynamic else 16 // tile.warps) * gpu.multi_processor_count)
    programs = programs if spec.rows or spec.columns else 1
    slack = scaling.SLACK[rule.format] if rule.guard else None
    guard = Launch(
        tensorwise.guard, matrix.members * programs, tile.warps,
        (*matrix[1:], spec.eps, tiles, programs, count, history_len,
         largest, 2.0**rule.margin, rule.power_of_two, slack, spec.report, *common), overlap,
    )  # fmt: skip
    return Buffer((matrix.members * count,), (1,), torch.float32), [first_pass, guard]


def _blockwise(matrix: _Matrix, spec: CastSpec, buffers: list[Buffer | None]) -> tuple[Buffer | None, list[Launch]]:
    rule = spec.rule
    two_passes = rule.block == ROW and (spec.columns or matrix.padded_columns > LONGEST_ROW)
    if rule.block == ROW:
        tile = TILES["lines"] if two_passes else _whole_rows(matrix.padded_columns)
    else:
        tile = TILES["{}x{}".format(*rule.block)]
    tiles = matrix.count(tile)
    sizes = [0 if buffer is None else math.prod(buffer.shape[-2:]) for buffer in (buffers[1], buffers[3])]
    cast_blocks = Launch(
        blocks.cast_blocks, matrix.members * tiles * (tile.strips * (spec.rows + spec.columns) or 1), tile.warps,
        (*matrix[1:], tiles, *sizes, rule.block[0] > 1, scaling.LARGEST[rule.format], rule.power_of_two,
         _DTYPES[rule.format], rule.via_bfloat16, tile.rows, tile.columns, tile.strips),
    )  # fmt: skip
    if not two_passes:
        return None, [cast_blocks]
    measure = Launch(
        blocks.measure_lines, matrix.members * tiles, tile.warps, (*matrix[1:], tiles, rule.via_bfloat16, *tile[:2])
    )
    lines = matrix.members * (matrix.padded_rows + matrix.padded_columns)
    return Buffer((lines,), (1,), torch.int32), [measure, cast_blocks]


def _properties(index: int) -> Any:
    return torch.cuda.get_device_properties(index)


@functools.lru_cache(maxsize=4096)
def _prepare(
    spec: CastSpec, shape: torch.Size, stride: int, history_len: int, index: int, *dtypes: torch.dtype | None
) -> Callable[[Sequence[Any]], list[Any]]:
    rows, columns = shape[-2], shape[-1] // 2 if spec.producer.startswith("swiglu") else shape[-1]
    multiple = alignment(spec.rule.block)
    matrix = _Matrix(
        math.prod(shape[:-2]), rows, columns, stride, round_up(rows, multiple), round_up(columns, multiple)
    )
    buffers = layout(shape, history_len, spec)
    if spec.rule.block == TENSOR:
        scratch, launches = _tensorwise(matrix, spec, history_len, index)
    else:
        scratch, launches = _blockwise(matrix, spec, buffers)
    buffers.append(scratch)
    empty, zeroed = _torch.empty_on_current_gpu, launches[0].kernel is blocks.measure_lines

    def bound(args: Sequence[Any]) -> list[Any]:
        made: list[Any] = [buffer and empty(*buffer) for buffer in buffers]
        if zeroed:
            made[-1].zero_()
        run(launches, (*args, *made), index)
        return made

    return bound


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _cast_unusual(args: CastArgs, spec: CastSpec) -> Cast:
    """Bring arguments to the form that the kernels take: aligned rows, and dense batches."""
    x = args.x
    if x.ndim > 2 and spec.producer:  # only the backward pass of a fused layer under jacrev comes here
        return reference.cast(args, spec)
    transposed = x.ndim == 2 and x.shape[0] > 1 and x.stride(0) == 1 != x.stride(1)
    if transposed and spec.rule.block == TENSOR and not spec.producer:
        # A transposed matrix is its own other layout.
        out = cast(args._replace(x=x.t()), spec._replace(rows=spec.columns, columns=spec.rows))
        return out._replace(data=out.data_t, data_t=out.data)
    dense = [None if tensor is None else _aligned(tensor) for tensor in args[1:]]
    x = _aligned(x.float() if x.dtype == torch.float64 else x)
    with torch.cuda.device_of(x):
        return _run(CastArgs(x, *dense), spec, x.shape[-1])


def cast(args: CastArgs, spec: CastSpec) -> Cast:
    x, history = args[:2]
    strides = x.stride()
    usual = (
        len(strides) == 2
        and strides[1] == 1
        and not (x.data_ptr() % 16 or x.dtype == torch.float64 or spec.producer)
        and (history is None or history.is_contiguous())
        and x.get_device() == _torch.current_device()
    )
    return _run(args, spec, strides[0]) if usual else _cast_unusual(args, spec)


def bind_cast(args: CastArgs, spec: CastSpec, stride: int) -> Callable[[Sequence[Any]], list[Any]]:
    """The cast for arguments just like these, on the current device. It returns `Cast`'s fields and one more."""
    x, history = args[:2]
    if spec.rule.kind == "delayed" and args.scale is None:  # as for an inference layer's grad_output
        spec = spec._replace(rule=spec.rule._replace(kind="dynamic"))
    if x.dtype == torch.bfloat16:
        spec = spec._replace(rule=spec.rule._replace(via_bfloat16=False))
    return _prepare(
        spec, x.shape, stride, 0 if history is None else history.shape[-1], x.get_device(),
        *[None if tensor is None else tensor.dtype for tensor in args],
    )  # fmt: skip


def _run(args: CastArgs, spec: CastSpec, stride: int) -> Cast:
    return Cast._make(bind_cast(args, spec, stride)(args)[:-1])


@functools.lru_cache(maxsize=4096)
def _transposer(rows: int, columns: int, dtype: torch.dtype, index: int) -> Launch:
    programs = triton.cdiv(rows, 128) * triton.cdiv(columns, 128)
    bound = (rows, columns, round_up(rows, 16), round_up(columns, 16), 128)
    return Launch(tensorwise.transpose, programs, 4, bound, names=("data", "data_t"))


def transpose(data: Tensor, out: Tensor) -> Tensor:
    index = data.get_device()
    with torch.cuda.device_of(data):
        run([_transposer(*data.shape, data.dtype, index)], (_aligned(data), out), index)
    return out
