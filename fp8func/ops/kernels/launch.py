"""The host side of the cast kernels. All that depends only on shapes and dtypes is worked out once."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func import _torch, scaling
from fp8func.ops import reference
from fp8func.ops.kernels import blocks, tensorwise
from fp8func.ops.spec import Buffer, Cast, CastArgs, CastSpec, alignment, allocate, layout, round_up
from fp8func.recipe import ROW, TENSOR

_DTYPES = {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}
LONGEST_ROW = 32768  # that one tile can hold


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


# Tuned on an H100. tests/ops compares each with the reference byte for byte: see `rules.store_both` for why.
TILES = {
    "": Tile(128, 128, 8),
    "rms_norm_again": Tile(128, 128, 8),
    "swiglu": Tile(16, 256, 4),
    "swiglu_grad": Tile(64, 64, 4),
    "lines": Tile(128, 128, 8),
    "blocks": Tile(128, 128, 8),  # fixed by the size of a block
}


def _whole_rows(columns: int) -> Tile:
    width = triton.next_power_of_2(columns)
    return Tile(max(1, min(16, 8192 // width)), width, 8 if width <= 8192 else 16)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


class Launch:
    """A kernel with its grid and all but its tensors bound.

    After the first call it goes straight to the compiled kernel, at half the host time. Triton then checks
    nothing, so the tensors must keep their dtypes and alignment.
    """

    def __init__(self, kernel: Any, programs: int, warps: int, *bound: Any) -> None:
        self.kernel, self.grid, self.warps, self.bound = kernel, (programs, 1, 1), warps, bound
        self.compiled: Any = None

    def __call__(self, x: Tensor, *tensors: Tensor | None) -> None:
        index = x.get_device()
        if self.compiled is not None and index == _torch.current_device():
            self.compiled(x, *tensors, *self.bound, stream=_torch.raw_stream(index))
            return
        with torch.cuda.device(index):
            # Fused multiply-adds would round differently from one pass over a tile to the next.
            compiled = self.kernel[self.grid](x, *tensors, *self.bound, num_warps=self.warps, enable_fp_fusion=False)
            self.compiled = compiled and compiled[self.grid]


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


Runner = Callable[[CastArgs, Cast], None]


def _tensorwise(matrix: _Matrix, spec: CastSpec, history_len: int, reload: bool, device: torch.device) -> Runner:
    rule, processors = spec.rule, _multiprocessors(device)
    tile = _whole_rows(matrix.padded_columns) if spec.producer == "rms_norm" else TILES[spec.producer]
    tiles, largest, dynamic = matrix.count(tile), scaling.LARGEST[rule.format], rule.kind == "dynamic"
    common = (_DTYPES[rule.format], spec.producer, tile.rows, tile.columns, reload)
    count = min(tiles, 16 * processors) if dynamic else tiles
    first_pass = Launch(
        tensorwise.first_pass, matrix.members * count, tile.warps,
        *matrix[1:], spec.eps, tiles, count, rule.amax, rule.kind, largest, *common,
    )  # fmt: skip
    # A delayed cast's guard nearly always exits at once, so its grid is small.
    programs = min(tiles, (16 if dynamic else 2) * processors) if spec.rows or spec.columns else 1
    slack = scaling.SLACK[rule.format] if rule.guard else None
    guard = Launch(
        tensorwise.guard, matrix.members * programs, tile.warps,
        *matrix[1:], spec.eps, tiles, programs, count, history_len,
        largest, 2.0**rule.margin, rule.power_of_two, slack, spec.report, *common,
    )  # fmt: skip
    measures, size = dynamic or rule.kind == "delayed", (matrix.members * count,)

    def run(args: CastArgs, out: Cast) -> None:
        x, history, scale, initialized, input_amax, weight_amax, first, second = args
        partials = torch.empty(size, dtype=torch.float32, device=device) if measures else None
        first_pass(x, first, second, out.data, out.data_t, out.byproduct, scale, initialized, partials, out.scale)
        if measures:
            guard(
                x, first, second, out.data, out.data_t, history, scale, initialized, input_amax, weight_amax,
                partials, out.scale, out.report, out.next_scale, out.initialized,
            )  # fmt: skip

    return run


def _blockwise(matrix: _Matrix, spec: CastSpec, buffers: list[Buffer | None], reload: bool) -> Runner:
    rule = spec.rule
    two_passes = rule.block == ROW and (spec.columns or matrix.padded_columns > LONGEST_ROW)
    tile = TILES["lines"] if two_passes else _whole_rows(matrix.padded_columns) if rule.block == ROW else TILES["blocks"]
    tiles = matrix.count(tile)
    sizes = [0 if buffer is None else math.prod(buffer.shape[-2:]) for buffer in (buffers[1], buffers[3])]
    measure = Launch(blocks.measure_lines, matrix.members * tiles, tile.warps, *matrix[1:], tiles, *tile[:2])
    cast_blocks = Launch(
        blocks.cast_blocks, matrix.members * tiles, tile.warps, *matrix[1:], tiles, *sizes,
        rule.block[0] > 1, scaling.LARGEST[rule.format], rule.power_of_two, _DTYPES[rule.format], *tile[:2], reload,
    )  # fmt: skip

    def run(args: CastArgs, out: Cast) -> None:
        amaxes = None
        if two_passes:
            amaxes = args.x.new_zeros(matrix.members * (matrix.padded_rows + matrix.padded_columns), dtype=torch.int32)
            measure(args.x, amaxes)
        cast_blocks(args.x, amaxes, out.data, out.scale, out.data_t, out.scale_t)

    return run


@functools.lru_cache(maxsize=4096)
def _prepare(
    spec: CastSpec, shape: torch.Size, stride: int, history_len: int, device: torch.device, *dtypes: torch.dtype | None
) -> tuple[list[Buffer | None], Runner]:
    rows, columns = shape[-2], shape[-1] // 2 if spec.producer.startswith("swiglu") else shape[-1]
    multiple = alignment(spec.rule.block)
    matrix = _Matrix(math.prod(shape[:-2]), rows, columns, stride, round_up(rows, multiple), round_up(columns, multiple))
    buffers = layout(shape, history_len, spec)
    reload = spec.rows and spec.columns and (dtypes[0] == torch.float32 or columns % 16 != 0 or stride % 16 != 0)
    if spec.rule.block == TENSOR:
        return buffers, _tensorwise(matrix, spec, history_len, reload, device)
    return buffers, _blockwise(matrix, spec, buffers, reload)


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def cast(args: CastArgs, spec: CastSpec) -> Cast:
    x = args.x
    if x.ndim > 2:
        if spec.producer:  # only the backward pass of a fused layer under jacrev comes here
            return reference.cast(args, spec)
        args = CastArgs._make([None if tensor is None else _aligned(tensor) for tensor in args])  # type: ignore[misc]
    elif x.stride(1) != 1 or x.data_ptr() % 16:
        # A transposed matrix is its own other layout.
        if x.stride(0) == 1 and spec.rule.block == TENSOR and not (spec.producer or x.data_ptr() % 16):
            out = cast(args._replace(x=x.t()), spec._replace(rows=spec.columns, columns=spec.rows))
            return out._replace(data=out.data_t, data_t=out.data)
        args = args._replace(x=x.clone(memory_format=torch.contiguous_format))
    if x.dtype == torch.float64:
        args = args._replace(x=args.x.float())
    if spec.producer:
        first, second = (None if tensor is None else _aligned(tensor) for tensor in (args.first, args.second))
        args = args._replace(first=first, second=second)
    x, history = args[:2]
    if history is not None and not history.is_contiguous():
        args = args._replace(history=history.contiguous())
    buffers, run = _prepare(
        spec, x.shape, x.stride(0) if x.ndim == 2 else x.shape[-1], 0 if history is None else history.shape[-1],
        x.device, *[None if tensor is None else tensor.dtype for tensor in args],
    )  # fmt: skip
    out = allocate(buffers, x.device)
    run(args, out)
    return out


@functools.lru_cache(maxsize=4096)
def _transposer(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Launch:
    programs = triton.cdiv(rows, 128) * triton.cdiv(columns, 128)
    return Launch(tensorwise.transpose, programs, 4, rows, columns, round_up(rows, 16), round_up(columns, 16), 128)


def transpose(data: Tensor, out: Tensor) -> Tensor:
    _transposer(*data.shape, data.dtype, data.device)(_aligned(data), out)
    return out
