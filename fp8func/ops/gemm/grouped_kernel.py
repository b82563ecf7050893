"""The grouped GEMM of `grouped.py` in plain Triton: one persistent kernel, which reads the groups' sizes on the device.

It serves high precision, and float8 wherever `grouped_hopper.py` cannot run.
"""

from typing import Any

import torch
from torch import Tensor

from fp8func.ops import support
from fp8func.ops.gemm.grouped_tiles import as_stack, empty_product, place, scale_strides, span
from fp8func.ops.spec import GemmSpec
from fp8func.ops.tiles import Value, jit, tl
from fp8func.ops.values import GROUP_ROWS, Float8
from fp8func.recipe import family

_COLUMNS = 128  # of a tile, which has `GROUP_ROWS` rows
_STEP_BYTES = 128  # along the depth
_MOST_STAGES = 4
# Hopper's float8 accumulator drops low bits. On data of one sign that costs 0.6% over 512 values, and half that over
# 256. So without `fast_accum`, it is added to a float32 total after this many steps.
_STEPS_IN_FLOAT8 = 2


@jit
def _scales(
    scale: Value, strides: Value, member: Value, start: Value, step: Value, lines: Value,
    SIZE: tl.constexpr, SQUARE: tl.constexpr,
) -> Value:  # fmt: skip
    """The scales of `SIZE` lines from `start`, for one step along the depth."""
    scale += member.to(tl.int64) * strides[0] + step * strides[2]
    if SQUARE:
        found = tl.full((SIZE,), 1.0, tl.float32) * tl.load(scale + start // 128 * strides[1])
    else:
        which = start + tl.arange(0, SIZE)
        found = tl.load(scale + which * strides[1], which < lines, 0.0)
    return found


@jit
def _store(out: Value, member: Value, row: Value, column: Value, tile: Value) -> None:
    """Store a tile in two halves, which leaves shared memory for one more stage of loads."""
    ROWS: tl.constexpr = tile.shape[0]
    HALF: tl.constexpr = tile.shape[1] // 2
    left, right = tl.split(tl.permute(tl.reshape(tile, (ROWS, 2, HALF)), (0, 2, 1)))
    out.store([member, row, column], tl.reshape(left.to(out.dtype), (1, ROWS, HALF)))
    out.store([member, row, column + HALF], tl.reshape(right.to(out.dtype), (1, ROWS, HALF)))


@jit(do_not_specialize=["rows", "count", "depth"])
def _grouped(
    a: Value, b: Value, out: Value, a_scale: Value, b_scale: Value, bias: Value, groups: Value, ends: Value,
    a_strides: Value, b_strides: Value, rows: Value, columns: Value, depth: Value, count: Value,
    BY_DEPTH: tl.constexpr, SCALES: tl.constexpr, A_SQUARE: tl.constexpr, B_SQUARE: tl.constexpr,
    PROMOTE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One loop runs over all the steps of all a program's tiles, so that its loads never drain.

    Triton cannot flatten loops of varying length itself. It keeps the products asynchronous only while the
    accumulator is read and cleared under a single condition.
    """
    program, programs, zero = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    across, down, whole = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS), tl.cdiv(depth, STEP)
    if BY_DEPTH:
        work, each, ahead = zero, down * across, programs - 1 - program
        for start in range(0, count, 256):
            some = start + tl.arange(0, 256)
            mine = ((some + 1) * each + ahead) // programs - (some * each + ahead) // programs
            lengths = tl.maximum(span(ends, some, count, STEP)[1], 1)
            work += tl.sum(tl.where(some < count, mine * lengths, 0))
    else:
        used = tl.load(ends + count - 1) // ROWS
        work = tl.cdiv(used * across - program, programs) * whole
    if SCALES == "tensorwise":
        factor = tl.load(a_scale) * tl.load(b_scale)
    tile, k, i, j, group, first, length = program - programs, zero, zero, zero, zero, zero, whole
    total, part = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(work):
        if k == 0:
            tile += programs
            if BY_DEPTH:
                group = tile // each
                i, j = place(tile % each, down, across)
                first, length = span(ends, group, count, STEP)
            else:
                i, j = place(tile, used, across)
                group = tl.load(groups + i)
        member = zero if BY_DEPTH else group
        offset = (first + k) * STEP
        if BY_DEPTH:  # an empty group takes one step behind the end, where it reads zeros
            offset = tl.where(length > 0, offset, whole * STEP)
        left = tl.reshape(a.load([zero, i * ROWS, offset]), (ROWS, STEP))
        right = tl.reshape(b.load([member, j * COLUMNS, offset]), (COLUMNS, STEP))
        if SCALES == "blockwise":
            block = tl.minimum(first + k, whole - 1)
            left_scales = _scales(a_scale, a_strides, zero, i * ROWS, block, rows, ROWS, A_SQUARE)
            right_scales = _scales(b_scale, b_strides, member, j * COLUMNS, block, columns, COLUMNS, B_SQUARE)
            part = tl.fma(tl.dot(left, right.T), left_scales[:, None] * right_scales[None, :], part)
        else:
            part = tl.dot(left, right.T, part, input_precision="tf32x3")
        k += 1
        last = k >= length
        if (last | (k % PROMOTE == 0)) if PROMOTE else last:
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
    if not BY_DEPTH:  # the slots behind the last group get zeros
        for spare in range(used * across + program, down * across, programs):
            _store(out, zero, spare // across * ROWS, spare % across * COLUMNS, tl.zeros((ROWS, COLUMNS), tl.float32))


def _described(tensor: Tensor, rows: int, columns: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor  # the reference path runs without Triton

    return TensorDescriptor(tensor, *as_stack(tensor), [1, rows, columns])


def grouped_matmul(
    spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, groups: Tensor, ends: Tensor, rows: int, columns: int
) -> Tensor:
    """See `grouped.py`."""
    out = empty_product(spec, b, ends, rows, columns)
    gpu = support.properties(out.get_device())
    scales = "" if a.scale is None else family(spec.a_block)
    promotes = scales in ("tensorwise", "rowwise") and not spec.fast_accum
    step = _STEP_BYTES // a.data.element_size()
    room = gpu.shared_memory_per_block_optin - GROUP_ROWS * _COLUMNS // 2 * out.element_size() - 2048
    stages = min(_MOST_STAGES, room // ((GROUP_ROWS + _COLUMNS) * _STEP_BYTES))
    with torch.cuda.device_of(out):
        _grouped[(gpu.multi_processor_count,)](
            _described(a.data, GROUP_ROWS, step), _described(b.data, _COLUMNS, step),
            _described(out, GROUP_ROWS, _COLUMNS // 2),
            a.scale, b.scale, None if bias is None else bias.contiguous(), groups, ends,
            scale_strides(a.scale), scale_strides(b.scale), rows, columns, a.data.shape[1], ends.shape[0],
            BY_DEPTH=b.data.ndim == 2, SCALES=scales, A_SQUARE=spec.a_block[0] > 1, B_SQUARE=spec.b_block[0] > 1,
            PROMOTE=_STEPS_IN_FLOAT8 if promotes else 0, ROWS=GROUP_ROWS, COLUMNS=_COLUMNS, STEP=step,
            num_warps=8, num_stages=stages, enable_fp_fusion=True,
        )  # fmt: skip
    return out
