"""Passes over a matrix that cast nothing: a softmax's sums, and a producer's values in high precision.

Neither is a registered operator, and `softmax_sums` takes only symbols or plain tensors.
"""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.casts.launches import TILES, Grid
from fp8func.ops.casts.producers import PRODUCERS
from fp8func.ops.casts.producers.softmax import capped, capped_tile
from fp8func.ops.launch import aligned, launch
from fp8func.ops.spec import CastSpec, ceil_div
from fp8func.ops.tiles import Matrix, Value, inside, jit, offsets, tl
from fp8func.ops.values import Source, required
from fp8func.recipe import TENSOR


@jit(do_not_specialize=["rows"])
def _softmax_sums(
    source: Source, sums: Value, rows: Value, columns: Value, stride: Value, cap: Value, BLOCK: tl.constexpr
) -> None:
    """Each lane keeps its own running maximum and sums, so the loop needs no reduction."""
    row = rows - 1 - tl.program_id(0)  # backwards: the GEMM left its last rows in L2
    x, target = source.x + row.to(tl.int64) * stride, tl.load(source.target + row)
    lanes: tl.constexpr = BLOCK // 16
    top = tl.full((lanes,), -3e38, tl.float32)  # the largest logit so far
    mass = tl.zeros((lanes,), tl.float32)  # the sum of exp(logit - top)
    total = tl.zeros((lanes,), tl.float32)  # the sum of the logits
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, lanes)[:, None] * 16 + tl.arange(0, 16)[None, :]
        logits = capped_tile(tl.load(x + c, c < columns, 0.0).to(tl.float32), cap)
        total += tl.sum(logits, 1)
        logits = tl.where(c < columns, logits, float("-inf"))
        higher = tl.maximum(top, tl.max(logits, 1))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        top = higher
    highest = tl.max(top)
    picked = tl.load(x + target, (target >= 0) & (target < columns), 0.0).to(tl.float32)
    tl.store(sums + row, highest + tl.log(tl.sum(mass * tl.exp(top - highest))))
    tl.store(sums + rows + row, capped_tile(picked, cap))
    tl.store(sums + 2 * rows + row, tl.sum(total))


@jit(do_not_specialize=["rows"])
def _produce(
    source: Source, data: Value, rows: Value, columns: Value, stride: Value, eps: Value, cap: Value,
    PRODUCE: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, COLUMNS)
    r = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    parts = PRODUCE(source, None, r, c, Matrix(rows, columns, stride, rows, columns, 0, eps, cap), FORWARD, BACKWARD)
    for i in tl.static_range(len(parts)):  # side by side
        values = parts[i].to(data.dtype.element_ty)
        tl.store(data + i * columns + offsets(r, c, len(parts) * columns), values, inside(r, c, rows, columns))


def _grid(spec: CastSpec, source: Source) -> Grid:
    unpadded = spec._replace(rule=spec.rule._replace(block=TENSOR))
    producer = PRODUCERS[spec.producer]
    # A producer's buffer of sums has one column for each column of its own tiles, so those must be used.
    tile = required(producer.tile) if producer.sums else TILES["unquantized"]
    return Grid(unpadded, Source._make(map(aligned, source)), tile)


@tracing.planned
def sums_by_kernel(spec: CastSpec, source: Source) -> Tensor:
    rows = source.x.shape[0]
    sums = tracing.empty("sums", tracing.dense((3, rows)), source.x)
    launch(_softmax_sums, rows, 8, sums=sums, BLOCK=4096, **_grid(spec, source).arguments)
    return sums


def softmax_sums(spec: CastSpec, source: Source) -> Tensor:
    """Three numbers for each row of capped logits, as a tensor of shape (3, rows).

    They are the log-sum-exp, the target's logit, and the sum of the logits. The second is 0 if the target is not among
    these classes.
    """
    if not spec.emulate and support.has_triton(source.x.device):
        return sums_by_kernel(spec, source)
    return _sums_by_reference(spec, source)


@tracing.step(lambda spec, source: tracing.dense((3, source.x.shape[0])))
def _sums_by_reference(spec: CastSpec, source: Source) -> Tensor:
    logits, target = capped(source.x, spec.cap), required(source.target)
    nearest = target.clamp(0, logits.shape[1] - 1)
    picked = torch.where(nearest == target, logits.gather(1, nearest.long()[:, None])[:, 0], 0.0)
    return torch.stack([logits.logsumexp(1), picked, logits.sum(1)])


def _layout(spec: CastSpec, source: Source, dtype: torch.dtype) -> tracing.Buffer:
    producer = PRODUCERS[spec.producer]
    return tracing.dense((source.x.shape[0], source.x.shape[1] // producer.reads * producer.writes), dtype)


@tracing.planned
def produce_by_kernel(spec: CastSpec, source: Source, dtype: torch.dtype) -> Tensor:
    grid, data = _grid(spec, source), tracing.empty("data", _layout(spec, source, dtype), source.x)
    rows, columns = data.shape[0], data.shape[1] // PRODUCERS[spec.producer].writes
    grid.launch(_produce, ceil_div(rows, grid.tile.rows) * ceil_div(columns, grid.tile.columns), data=data)
    return data


def _has_kernel(spec: CastSpec, source: Source) -> bool:
    return not spec.emulate and support.can_launch(*source)


def produce(spec: CastSpec, source: Source, dtype: torch.dtype) -> Tensor:
    """A producer's matrix, not quantized. A norm must be given its moments."""
    if _has_kernel(spec, source):
        return produce_by_kernel(spec, source, dtype)
    return _produce_by_reference(spec, source, dtype)


@tracing.step(_layout)
def _produce_by_reference(spec: CastSpec, source: Source, dtype: torch.dtype) -> Tensor:
    return PRODUCERS[spec.producer].reference(source, spec)[0].to(dtype)


def _row_sums_layout(spec: CastSpec, source: Source) -> tracing.Buffer:
    return required(PRODUCERS[spec.producer].sums).layout(source.x.shape)


@tracing.step(_row_sums_layout)
def _row_sums_by_reference(spec: CastSpec, source: Source) -> Tensor:
    return required(PRODUCERS[spec.producer].sums).reference(source, spec)


@tracing.planned
def produce_with_sums_by_kernel(spec: CastSpec, source: Source, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    sums = tracing.empty("sums", _row_sums_layout(spec, source), source.x)
    return produce_by_kernel(spec, source._replace(sums=sums), dtype), sums


def produce_with_sums(spec: CastSpec, source: Source, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`produce` for a producer that also sums along rows. It returns the matrix and those sums."""
    if _has_kernel(spec, source):
        return produce_with_sums_by_kernel(spec, source, dtype)
    return _produce_by_reference(spec, source, dtype), _row_sums_by_reference(spec, source)
