"""The grouped GEMM of `grouped.py`: one persistent kernel, which reads the groups' sizes on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func.ops import support
from fp8func.ops.spec import GemmSpec, round_up
from fp8func.ops.tiles import Value, jit, tl
from fp8func.ops.values import GROUP_ROWS, Float8
from fp8func.recipe import family


class Tiling(NamedTuple):
    columns: int  # of a tile
    stages: int  # at most
    units: int = 1  # in a step, each of 128 bytes along the depth
    promote: int = 0  # add to float32 after this many steps; two accumulators leave no room for a wide tile
    rows: int = GROUP_ROWS  # of a tile, with a warp for each 16
    programs: int = 1  # on each multiprocessor


# Hopper's accumulator drops low bits. On data of one sign that costs 0.6% over 512 values, and half that over 256.
TILINGS = {
    "fast": Tiling(256, 4),
    "promoted": Tiling(128, 3, 2, 1),
    "narrow": Tiling(128, 4),
    "narrow, promoted": Tiling(128, 4, 1, 2),
    # Blockwise scales are applied at every step. While one program does that, its neighbour can multiply.
    "small": Tiling(128, 4, rows=64, programs=2),
}
_UNIT_BYTES = 128
_DEEP = 4096  # from this depth on, small tiles are the slower ones for a weight with 128x128 blocks
_BAND = 1024  # rows that share a pass over the columns, so that both operands stay in L2


@jit
def _place(tile: Value, down: Value, across: Value, BAND: tl.constexpr) -> tuple:
    first = tile // (BAND * across) * BAND
    height, within = tl.minimum(down - first, BAND), tile % (BAND * across)
    return first + within % height, within // height


@jit
def _scales(
    scale: Value, strides: Value, member: Value, start: Value, step: Value, lines: Value,
    SIZE: tl.constexpr, SQUARE: tl.constexpr,
) -> Value:  # fmt: skip
    """Those of `SIZE` lines from `start`."""
    scale += member.to(tl.int64) * strides[0] + step * strides[2]
    if SQUARE:
        found = tl.full((SIZE,), 1.0, tl.float32) * tl.load(scale + start // 128 * strides[1])
    else:
        which = start + tl.arange(0, SIZE)
        found = tl.load(scale + which * strides[1], which < lines, 0.0)
    return found


@jit
def _store(out: Value, member: Value, row: Value, column: Value, tile: Value) -> None:
    """In halves, which leaves shared memory for one more stage of loads."""
    ROWS: tl.constexpr = tile.shape[0]
    HALF: tl.constexpr = tile.shape[1] // 2
    left, right = tl.split(tl.permute(tl.reshape(tile, (ROWS, 2, HALF)), (0, 2, 1)))
    out.store([member, row, column], tl.reshape(left.to(out.dtype), (1, ROWS, HALF)))
    out.store([member, row, column + HALF], tl.reshape(right.to(out.dtype), (1, ROWS, HALF)))


@jit
def _span(ends: Value, group: Value, count: Value, UNIT: tl.constexpr) -> tuple:
    """A group's first unit along the depth, and how many it has."""
    first = tl.load(ends + group - 1, (group > 0) & (group < count), 0) // UNIT
    return first, tl.load(ends + group, group < count, 0) // UNIT - first


@jit(do_not_specialize=["rows", "count", "depth"])
def _grouped(
    a: Value, b: Value, out: Value, a_scale: Value, b_scale: Value, bias: Value, groups: Value, ends: Value,
    a_strides: Value, b_strides: Value, rows: Value, columns: Value, depth: Value, count: Value,
    BY_DEPTH: tl.constexpr, SCALES: tl.constexpr, A_SQUARE: tl.constexpr, B_SQUARE: tl.constexpr,
    UNITS: tl.constexpr, PROMOTE: tl.constexpr, BAND: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNIT: tl.constexpr, GROUP_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """One loop runs over all the steps of all a program's tiles, so that its loads never drain.

    Triton cannot flatten loops of varying length itself. It keeps the products asynchronous only while the
    accumulator is read and cleared under a single condition.
    """
    program, programs, zero = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    across, down, whole = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS), tl.cdiv(depth, UNIT)
    if BY_DEPTH:
        work, each, ahead = zero, down * across, programs - 1 - program
        for start in range(0, count, 256):
            some = start + tl.arange(0, 256)
            mine = ((some + 1) * each + ahead) // programs - (some * each + ahead) // programs
            lengths = tl.maximum(tl.cdiv(_span(ends, some, count, UNIT)[1], UNITS), 1)
            work += tl.sum(tl.where(some < count, mine * lengths, 0))
    else:
        used = tl.load(ends + count - 1) // ROWS
        work = tl.cdiv(used * across - program, programs) * tl.cdiv(whole, UNITS)
    if SCALES == "tensorwise":
        factor = tl.load(a_scale) * tl.load(b_scale)
    tile, k, i, j, group, first, length = program - programs, zero, zero, zero, zero, zero, whole
    total, part = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(work):
        if k == 0:
            tile += programs
            if BY_DEPTH:
                group = tile // each
                i, j = _place(tile % each, down, across, BAND)
                first, length = _span(ends, group, count, UNIT)
            else:
                i, j = _place(tile, used, across, BAND)
                group = tl.load(groups + i // GROUP_TILES)
        member = zero if BY_DEPTH else group
        if BY_DEPTH:  # see `_windows`
            a_at, b_at, offset = first + k, first + k, tl.minimum(length - k - UNITS, 0) * UNIT
        else:
            a_at, b_at, offset = zero, member, k * UNIT
        left = tl.reshape(a.load([a_at, i * ROWS, offset]), (ROWS, UNITS * UNIT))
        right = tl.reshape(b.load([b_at, j * COLUMNS, offset]), (COLUMNS, UNITS * UNIT))
        if SCALES == "blockwise":
            block = tl.minimum(first + k, whole - 1)
            left_scales = _scales(a_scale, a_strides, zero, i * ROWS, block, rows, ROWS, A_SQUARE)
            right_scales = _scales(b_scale, b_strides, member, j * COLUMNS, block, columns, COLUMNS, B_SQUARE)
            part = tl.fma(tl.dot(left, right.T), left_scales[:, None] * right_scales[None, :], part)
        else:
            part = tl.dot(left, right.T, part, input_precision="tf32x3")
        k += UNITS
        last = k >= length
        # Even where this always holds, the test lets the next loads start while the product runs.
        if (last | (k % (PROMOTE * UNITS) == 0)) if PROMOTE else last:
            if PROMOTE:
                total += part
            if last:
                result = total if PROMOTE else part
                total = tl.zeros((ROWS, COLUMNS), tl.float32)
                if SCALES == "tensorwise":
                    result *= factor
                if SCALES == "rowwise":
                    result *= _scales(a_scale, a_strides, zero, i * ROWS, zero, rows, ROWS, False)[:, None]
                    result *= _scales(b_scale, b_strides, member, j * COLUMNS, zero, columns, COLUMNS, False)[None, :]
                if bias is not None:
                    c = j * COLUMNS + tl.arange(0, COLUMNS)
                    result += tl.load(bias + member * columns + c, c < columns, 0.0).to(tl.float32)[None, :]
                _store(out, group if BY_DEPTH else zero, i * ROWS, j * COLUMNS, result)
            part = tl.zeros((ROWS, COLUMNS), tl.float32)
        k = tl.where(last, 0, k)
    if not BY_DEPTH:
        for spare in range(used * across + program, down * across, programs):
            _store(out, zero, spare // across * ROWS, spare % across * COLUMNS, tl.zeros((ROWS, COLUMNS), tl.float32))


def _descriptor(*arguments: Any) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor  # the reference path runs without Triton

    return TensorDescriptor(*arguments)


def _described(tensor: Tensor, *block: int) -> Any:
    shape, strides = list(tensor.shape), list(tensor.stride())
    if tensor.ndim == 2:
        shape, strides = [1, *shape], [0, *strides]
    if shape[0] == 1:  # whose stride means nothing, but must be aligned
        strides[0] = strides[1]
    return _descriptor(tensor, shape, strides, [1, *block])


def _windows(matrix: Tensor, lines: int, unit: int, units: int) -> Any:
    """One member for each unit along the depth, which starts there and is a step wide.

    A step that would pass its group's end starts before its window instead, where it reads zeros.
    """
    shape, strides = [matrix.shape[1] // unit, matrix.shape[0], unit * units], [unit, matrix.stride(0), 1]
    return _descriptor(matrix, shape, strides, [1, lines, unit * units])


def _strides(scale: Tensor | None) -> tuple[int, ...] | None:
    """Between members, lines and blocks."""
    return None if scale is None or not scale.ndim else (0, *scale.stride())[-3:]


def _tiling(spec: GemmSpec, scales: str, by_depth: bool, depth: int, is_hopper: bool) -> Tiling:
    if scales == "blockwise" and is_hopper:
        is_deep = not by_depth and spec.b_block[0] > 1 and depth >= _DEEP
        return TILINGS["narrow" if is_deep else "small"]
    if scales in ("", "blockwise"):
        return TILINGS["narrow"]
    if spec.fast_accum:
        return TILINGS["fast" if is_hopper else "narrow"]
    return TILINGS["promoted" if is_hopper else "narrow, promoted"]


def grouped_matmul(
    spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, groups: Tensor, ends: Tensor, rows: int, columns: int
) -> Tensor:
    """See `grouped.py`. The result's columns are padded to a multiple of 16."""
    by_depth, depth, gpu = b.data.ndim == 2, a.data.shape[1], support.properties(a.data.get_device())
    scales, unit = "" if a.scale is None else family(spec.a_block), _UNIT_BYTES // a.data.element_size()
    dtype = torch.float32 if spec.dtype == "float64" else getattr(torch, spec.dtype)
    out = a.data.new_empty((*ends.shape[:by_depth], rows, round_up(columns, 16)), dtype=dtype)
    tiling = _tiling(spec, scales, by_depth, depth, gpu.major == 9)
    room = gpu.shared_memory_per_block_optin // tiling.programs
    room -= tiling.rows * tiling.columns // 2 * out.element_size() + 2048
    stages = min(tiling.stages, room // ((tiling.rows + tiling.columns) * tiling.units * _UNIT_BYTES))
    operands = [
        _windows(data, lines, unit, tiling.units) if by_depth else _described(data, lines, unit * tiling.units)
        for data, lines in ((a.data, tiling.rows), (b.data, tiling.columns))
    ]
    with torch.cuda.device_of(out):
        _grouped[(gpu.multi_processor_count * tiling.programs,)](
            *operands, _described(out, tiling.rows, tiling.columns // 2),
            a.scale, b.scale, None if bias is None else bias.contiguous(), groups, ends,
            _strides(a.scale), _strides(b.scale), rows, columns, depth, ends.shape[0],
            by_depth, scales, spec.a_block[0] > 1, spec.b_block[0] > 1,
            tiling.units, tiling.promote, _BAND // tiling.rows,
            tiling.rows, tiling.columns, unit, GROUP_ROWS // tiling.rows,
            num_warps=tiling.rows // 16, num_stages=stages,
        )  # fmt: skip
    return out
