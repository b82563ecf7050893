"""The float8 grouped GEMM of `grouped.py` on Hopper: one persistent kernel, whose warps have different roles.

Hopper's float8 accumulator drops low bits, and blockwise scales change along the depth. So the product of each step of
128 values is added to a float32 total, and the tensor cores would rest meanwhile. To keep them busy, two sets of four
warps each compute 64 rows of a tile, and one multiplies while the other adds. One more warp does all the loading.

Plain Triton cannot express that, so this is in Gluon, Triton's lower-level language. Import it only where
`support.has_gluon` holds.
"""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp8func.ops import support
from fp8func.ops.gemm.grouped_tiles import as_stack, empty_product, place, scale_strides, span
from fp8func.ops.spec import GemmSpec
from fp8func.ops.values import GROUP_ROWS, Float8
from fp8func.recipe import family

Value: TypeAlias = gl.tensor
Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor

# A tile, and its step along the depth. A narrower tile would wait for L2.
ROWS, COLUMNS, STEP = gl.constexpr(GROUP_ROWS), gl.constexpr(256), gl.constexpr(128)
# A set of warps has registers for the totals of two such parts of a tile, and for the product of one.
PART_ROWS, PART_COLUMNS = gl.constexpr(64), gl.constexpr(128)
STAGES = gl.constexpr(3)  # the steps that are in shared memory at once

_PART = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))  # as the tensor cores write it
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# The second name in each line is the one in Triton 3.6.
_wait_for_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_begin_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_begin_tile_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_begin_tile_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Work(NamedTuple):
    """The kernel's arguments, as every role gets them."""

    a: Descriptor
    b: Descriptor
    out: Descriptor
    a_scale: Value
    b_scale: Value
    a_strides: Value
    b_strides: Value
    groups: Value
    ends: Value
    rows: Value
    columns: Value
    depth: Value
    count: Value


class Ring(NamedTuple):
    """Shared memory, with one entry for each stage."""

    a: Shared
    b: Shared
    row_scales: Shared
    column_scales: Shared
    loaded: Shared  # barriers, on which the multiplying warps wait
    free: Shared  # barriers, on which the loading warp waits


@gluon.jit
def _count_tiles(work: Work, BY_DEPTH: gl.constexpr) -> tuple:
    """How many tiles there are down one matrix of the result, and in all. Slots behind the last group have none."""
    down = gl.cdiv(work.rows, ROWS) if BY_DEPTH else gl.load(work.ends + work.count - 1) // ROWS
    return down, down * gl.cdiv(work.columns, COLUMNS) * (work.count if BY_DEPTH else 1)


@gluon.jit
def _locate(work: Work, tile: Value, down: Value, BY_DEPTH: gl.constexpr) -> tuple:
    """A tile's group, its first row and column, its first step along the depth, and the number of its steps."""
    across = gl.cdiv(work.columns, COLUMNS)
    if BY_DEPTH:
        group = tile // (down * across)
        i, j = place(tile % (down * across), down, across)
        first, steps = span(work.ends, group, work.count, STEP)
    else:
        i, j = place(tile, down, across)
        group = gl.load(work.groups + i)
        first, steps = 0, gl.cdiv(work.depth, STEP)
    return group, i * ROWS, j * COLUMNS, first, steps


@gluon.jit
def _next_stage(stage: Value, phase: Value) -> tuple:
    """A barrier's phase flips with each turn of the ring."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _b_scales(work: Work, member: Value, step: Value) -> Value:
    """Where the scales of one matrix of `b` begin, for one step."""
    return work.b_scale + gl.cast(member, gl.int64) * work.b_strides[0] + step * work.b_strides[2]


@gluon.jit
def _copy_scales(target: Shared, scale: Value, stride: Value, start: Value, lines: Value, SQUARE: gl.constexpr) -> None:
    """Begin to copy a scale for each of a tile's lines."""
    line = start + gl.arange(0, target.shape[0], gl.BlockedLayout([1], [32], [1], [0]))
    _begin_load(target, scale + (line // 128 if SQUARE else line) * stride, line < lines)


@gluon.jit
def _load(
    work: Work, ring: Ring, BY_DEPTH: gl.constexpr, SCALES: gl.constexpr, A_SQUARE: gl.constexpr, B_SQUARE: gl.constexpr
) -> None:
    """The role of one warp: fill each stage as soon as it is free."""
    down, tiles = _count_tiles(work, BY_DEPTH)
    stage, phase = 0, 1  # at first every stage is free, and a wait for this phase returns at once
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        group, row, column, first, steps = _locate(work, tile, down, BY_DEPTH)
        member = 0 if BY_DEPTH else group
        for step in range(first, first + steps):
            loaded = ring.loaded.index(stage)
            mbarrier.wait(ring.free.index(stage), phase)
            if SCALES == "blockwise":
                scale = work.a_scale + step * work.a_strides[2]
                _copy_scales(ring.row_scales.index(stage), scale, work.a_strides[1], row, work.rows, A_SQUARE)
                if not B_SQUARE:
                    scale = _b_scales(work, member, step)
                    _copy_scales(ring.column_scales.index(stage), scale, work.b_strides[1], column, work.columns, False)
                # Every thread must add its copies to the barrier before `expect` lets that complete.
                async_copy.mbarrier_arrive(loaded)
                _wait_for_warps()
            mbarrier.expect(loaded, (ROWS + COLUMNS) * STEP)
            _begin_tile_load(work.a, [0, row, step * STEP], loaded, ring.a.index(stage))
            _begin_tile_load(work.b, [member, column, step * STEP], loaded, ring.b.index(stage))
            stage, phase = _next_stage(stage, phase)


@gluon.jit
def _add_scaled(total: Value, product: Value, factor: Value) -> Value:
    """LLVM would move `gl.fma` behind the next product. That would then need registers of its own, and spill."""
    operands = [product, factor, total]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


@gluon.jit
def _add_product(
    total: Value, last: Value, work: Work, ring: Ring, stage: Value, member: Value, step: Value, column: Value,
    TOP: gl.constexpr, LEFT: gl.constexpr, SCALES: gl.constexpr, B_SQUARE: gl.constexpr,
) -> tuple:  # fmt: skip
    """Add one step to the total of the part that begins `TOP` rows and `LEFT` columns into its tile.

    The step's product is returned too. The next one gets it as `last`, only so as to take over its registers.
    """
    a = ring.a.index(stage).reshape([ROWS, STEP]).slice(TOP, PART_ROWS)
    b = ring.b.index(stage).reshape([COLUMNS, STEP]).slice(LEFT, PART_COLUMNS)
    running = hopper.warpgroup_mma(a, b.permute((1, 0)), last, use_acc=False, is_async=True)
    if SCALES == "blockwise":
        factor = ring.row_scales.index(stage).slice(TOP, PART_ROWS).load(gl.SliceLayout(1, _PART))
        if B_SQUARE:
            scale = _b_scales(work, member, step) + (column + LEFT) // 128 * work.b_strides[1]
            factor *= gl.load(scale, column + LEFT < work.columns, 0.0)
    last = hopper.warpgroup_mma_wait(0, (running,))
    product = last
    if SCALES == "blockwise" and not B_SQUARE:
        product *= ring.column_scales.index(stage).slice(LEFT, PART_COLUMNS).load(gl.SliceLayout(0, _PART))[None, :]
    if LEFT + PART_COLUMNS == COLUMNS:  # these warps have now read all that they need of the stage
        _wait_for_warps()
        mbarrier.arrive(ring.free.index(stage))
    total = _add_scaled(total, product, factor[:, None]) if SCALES == "blockwise" else total + product
    return total, last


@gluon.jit
def _finish(
    total: Value, work: Work, bias: Value, member: Value, row: Value, column: Value, SCALES: gl.constexpr
) -> Value:
    """Apply the scales that do not change along the depth, and the bias."""
    r = row + gl.arange(0, PART_ROWS, gl.SliceLayout(1, _PART))
    c = column + gl.arange(0, PART_COLUMNS, gl.SliceLayout(0, _PART))
    if SCALES == "tensorwise":
        total *= gl.load(work.a_scale) * gl.load(work.b_scale)
    if SCALES == "rowwise":
        total *= gl.load(work.a_scale + r * work.a_strides[1], r < work.rows, 0.0)[:, None]
        total *= gl.load(_b_scales(work, member, 0) + c * work.b_strides[1], c < work.columns, 0.0)[None, :]
    if bias is not None:
        total += gl.load(bias + member * work.columns + c, c < work.columns, 0.0).to(gl.float32)[None, :]
    return total


@gluon.jit
def _store(
    result: Value, out: Descriptor, outbox: Shared, matrix: Value, row: Value, column: Value, PART: gl.constexpr
) -> None:
    """Put a part into its entry of `outbox`, from where the hardware copies it out while the warps go on."""
    ENTRIES: gl.constexpr = outbox.shape[0]
    entry = outbox.index(PART % ENTRIES)
    result = result.to(out.dtype)
    tma.store_wait(ENTRIES - 1)  # for the last copy from this entry
    _wait_for_warps()
    entry.reshape([PART_ROWS, PART_COLUMNS]).store(result)
    hopper.fence_async_shared()
    _wait_for_warps()
    _begin_tile_store(out, [matrix, row, column + PART * PART_COLUMNS], entry)


@gluon.jit
def _multiply(
    work: Work, ring: Ring, bias: Value, outbox: Shared,
    TOP: gl.constexpr, BY_DEPTH: gl.constexpr, SCALES: gl.constexpr, B_SQUARE: gl.constexpr,
) -> None:  # fmt: skip
    """The role of a set of warps: compute and store the 64 rows of each tile that begin at `TOP`."""
    zeros = gl.zeros([PART_ROWS, PART_COLUMNS], gl.float32, _PART)
    down, tiles = _count_tiles(work, BY_DEPTH)
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        group, row, column, first, steps = _locate(work, tile, down, BY_DEPTH)
        member = 0 if BY_DEPTH else group  # of `b`
        matrix = group if BY_DEPTH else 0  # of the result
        left, right, last = zeros, zeros, zeros
        for step in range(first, first + steps):
            mbarrier.wait(ring.loaded.index(stage), phase)
            left, last = _add_product(left, last, work, ring, stage, member, step, column, TOP, 0, SCALES, B_SQUARE)
            right, last = _add_product(
                right, last, work, ring, stage, member, step, column, TOP, PART_COLUMNS, SCALES, B_SQUARE
            )
            stage, phase = _next_stage(stage, phase)
        left = _finish(left, work, bias, member, row + TOP, column, SCALES)
        _store(left, work.out, outbox, matrix, row + TOP, column, 0)
        right = _finish(right, work, bias, member, row + TOP, column + PART_COLUMNS, SCALES)
        _store(right, work.out, outbox, matrix, row + TOP, column, 1)
    if not BY_DEPTH:  # the slots behind the last group get zeros
        across = gl.cdiv(work.columns, COLUMNS)
        for spare in range(tiles + gl.program_id(0), gl.cdiv(work.rows, ROWS) * across, gl.num_programs(0)):
            for PART in gl.static_range(2):
                _store(zeros, work.out, outbox, 0, spare // across * ROWS + TOP, spare % across * COLUMNS, PART)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "count", "depth"])
def _grouped_on_hopper(
    a: Descriptor, b: Descriptor, out: Descriptor, a_scale: Value, b_scale: Value, bias: Value,
    groups: Value, ends: Value, a_strides: Value, b_strides: Value,
    rows: Value, columns: Value, depth: Value, count: Value,
    BY_DEPTH: gl.constexpr, SCALES: gl.constexpr, A_SQUARE: gl.constexpr, B_SQUARE: gl.constexpr,
) -> None:  # fmt: skip
    work = Work(a, b, out, a_scale, b_scale, a_strides, b_strides, groups, ends, rows, columns, depth, count)
    ring = Ring(
        gl.allocate_shared_memory(a.dtype, [STAGES, 1, ROWS, STEP], a.layout),
        gl.allocate_shared_memory(b.dtype, [STAGES, 1, COLUMNS, STEP], b.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], _VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, COLUMNS], _VECTOR),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    ENTRIES: gl.constexpr = 1 if out.dtype == gl.float32 else 2  # as many as fit in the rest of shared memory
    upper = gl.allocate_shared_memory(out.dtype, [ENTRIES, 1, PART_ROWS, PART_COLUMNS], out.layout)
    lower = gl.allocate_shared_memory(out.dtype, [ENTRIES, 1, PART_ROWS, PART_COLUMNS], out.layout)
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.loaded.index(stage), count=1)
        mbarrier.init(ring.free.index(stage), count=2)  # one arrival from each set of warps
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (work, ring, bias, upper, 0, BY_DEPTH, SCALES, B_SQUARE)),
            (_multiply, (work, ring, bias, lower, PART_ROWS, BY_DEPTH, SCALES, B_SQUARE)),
            (_load, (work, ring, BY_DEPTH, SCALES, A_SQUARE, B_SQUARE)),
        ],
        [4, 1],  # the warps of the second and third roles; the first has the launch's four
        [232, 40],  # the registers of each of their threads; the first role gets the rest, which is 232 too
    )


def _described(tensor: Tensor, rows: gl.constexpr, columns: gl.constexpr) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * tensor.element_size(), rank=3)
    return TensorDescriptor(tensor, *as_stack(tensor), [1, rows.value, columns.value], layout)


def grouped_matmul(
    spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, groups: Tensor, ends: Tensor, rows: int, columns: int
) -> Tensor:
    """See `grouped.py`. It ignores `fast_accum`, since a kernel that used it was no faster."""
    out = empty_product(spec, b, ends, rows, columns)
    with torch.cuda.device_of(out):
        _grouped_on_hopper[(support.properties(out.get_device()).multi_processor_count,)](
            _described(a.data, ROWS, STEP), _described(b.data, COLUMNS, STEP), _described(out, PART_ROWS, PART_COLUMNS),
            a.scale, b.scale, None if bias is None else bias.contiguous(), groups, ends,
            scale_strides(a.scale), scale_strides(b.scale), rows, columns, a.data.shape[1], ends.shape[0],
            BY_DEPTH=b.data.ndim == 2, SCALES=family(spec.a_block),
            A_SQUARE=spec.a_block[0] > 1, B_SQUARE=spec.b_block[0] > 1,
            num_warps=4, maxnreg=168,  # the mean over the three roles, for which the hardware counts four warps each
            enable_fp_fusion=True,
        )  # fmt: skip
    return out
