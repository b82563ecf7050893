"""A loss's small passes over its targets. Each is one kernel, where torch's operators would take five to ten."""

import torch
from torch import Tensor

from fp8func import compat, tracing
from fp8func.ops import support
from fp8func.ops.launch import aligned, launch
from fp8func.ops.spec import ceil_div
from fp8func.ops.tiles import Value, jit, tl
from fp8func.tracing import Buffer, dense

# A mean is estimated from about this many tokens. It need not be exact: subtracting any row leaves the same softmax.
_SAMPLE = 1024
_MEAN_COLUMNS = 32  # for each program
_OUT_OF_RANGE = "a target is out of range: each must be a row of the weight, or ignore_index"


@jit(do_not_specialize=["tokens", "ignore_index"])
def _count_targets(target: Value, divisor: Value, share: Value, tokens: Value, ignore_index: Value) -> None:
    counts = tl.zeros((4096,), tl.int32)
    for start in range(0, tokens, 4096):
        at = start + tl.arange(0, 4096)
        counts += ((at < tokens) & (tl.load(target + at, at < tokens) != ignore_index)).to(tl.int32)
    count = tl.maximum(tl.sum(counts), 1)
    tl.store(divisor, count)
    tl.store(share, tl.math.div_rn(1.0, count.to(tl.float32)))


_COUNT_LAYOUTS = dense((), torch.int64), dense(())


@tracing.planned
def count_by_kernel(ignore_index: int, target: Tensor) -> tuple[Tensor, ...]:
    divisor, share = (tracing.empty("count", layout, target) for layout in _COUNT_LAYOUTS)
    arguments = dict(target=aligned(target), divisor=divisor, share=share, tokens=target.numel())
    launch(_count_targets, 1, 8, ignore_index=ignore_index, **arguments)
    return divisor, share


@tracing.step(lambda *_: _COUNT_LAYOUTS)
def _count_by_reference(ignore_index: int, target: Tensor) -> tuple[Tensor, ...]:
    divisor = (target != ignore_index).sum().clamp(min=1)
    return divisor, divisor.float().reciprocal()


def count(target: Tensor, ignore_index: int, emulate: bool) -> tuple[Tensor, ...]:
    """The number of targets that are not ignored, but at least 1; and the reciprocal of that number."""
    has_kernel = target.dtype == torch.int64 and not emulate and support.can_launch(target)
    return (count_by_kernel if has_kernel else _count_by_reference)(ignore_index, target)


@jit(
    do_not_specialize=["tokens", "classes", "ignore_index", "weight_stride"], do_not_specialize_on_alignment=["weight"]
)
def _read_targets(
    target: Value, weight: Value, index: Value, counted: Value, shares: Value, is_valid: Value,
    tokens: Value, classes: Value, ignore_index: Value, weight_stride: Value,
) -> None:  # fmt: skip
    out_of_range = tl.zeros((4096,), tl.int32)
    for start in range(0, tokens, 4096):
        at = start + tl.arange(0, 4096)
        given = tl.load(target + at, at < tokens)
        counts = (at < tokens) & (given != ignore_index)
        nearest = tl.minimum(tl.maximum(given, 0), classes - 1)
        out_of_range += (counts & (nearest != given)).to(tl.int32)
        share = counts.to(tl.float32) if weight is None else tl.load(weight + at * weight_stride, counts, 0.0)
        tl.store(index + at, nearest, at < tokens)
        tl.store(counted + at, counts, at < tokens)
        tl.store(shares + at, share, at < tokens)
    tl.store(is_valid, tl.sum(out_of_range) == 0)


def _read_layouts(target: Tensor) -> tuple[Buffer, ...]:
    return tuple([dense(target.shape[:1], dtype) for dtype in (torch.int32, torch.bool, torch.float32)])


@tracing.planned
def read_by_kernel(ignore_index: int, target: Tensor, weight: Tensor | None, classes: int) -> tuple[Tensor, ...]:
    index, counted, shares = (tracing.empty("targets", layout, target) for layout in _read_layouts(target))
    is_valid = tracing.empty("is_valid", dense((), torch.bool), target)
    launch(
        _read_targets, 1, 8, target=aligned(target), weight=weight, index=index, counted=counted, shares=shares,
        is_valid=is_valid, tokens=target.shape[0], classes=classes, ignore_index=ignore_index,
        weight_stride=0 if weight is None or weight.numel() == 1 else weight.stride(0),
    )  # fmt: skip
    tracing.call(compat.assert_async, is_valid, _OUT_OF_RANGE, name="require")
    return index, counted, shares


@tracing.step(lambda ignore_index, target, *_: _read_layouts(target))
def _read_by_reference(ignore_index: int, target: Tensor, weight: Tensor | None, classes: int) -> tuple[Tensor, ...]:
    counted, nearest = target != ignore_index, target.clamp(0, classes - 1)
    compat.assert_async(((nearest == target) >= counted).all(), _OUT_OF_RANGE)
    return nearest.int(), counted, counted.float() if weight is None else torch.where(counted, weight, 0.0)


def read(target: Tensor, weight: Tensor | None, classes: int, ignore_index: int, emulate: bool) -> tuple[Tensor, ...]:
    """Check the targets, and return three vectors.

    They hold each target as an int32 clamped to the classes, whether it is counted, and its `weight`. An ignored
    target's weight is 0, and without `weight` that of the others is 1.
    """
    has_kernel = target.dtype == torch.int64 and not emulate and support.can_launch(target, weight)
    return (read_by_kernel if has_kernel else _read_by_reference)(ignore_index, target, weight, classes)


@jit(do_not_specialize=["tokens", "step"])
def _mean_row(
    matrix: Value, index: Value, counted: Value, mean: Value, tokens: Value, step: Value, columns: Value,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total, counts = tl.zeros((256, COLUMNS), tl.float32), tl.zeros((256,), tl.float32)
    for start in range(0, tokens, 256 * step):
        at = start + tl.arange(0, 256) * step
        is_counted = tl.load(counted + at, at < tokens, 0) != 0
        r = (at if index is None else tl.load(index + at, at < tokens, 0)).to(tl.int64)
        wanted = is_counted[:, None] & (c < columns)[None, :]
        total += tl.load(matrix + r[:, None] * columns + c[None, :], wanted, 0.0).to(tl.float32)
        counts += is_counted.to(tl.float32)
    value = tl.sum(total, 0) / tl.sum(counts)
    tl.store(mean + c, tl.where(tl.abs(value) < float("inf"), value, 0.0), c < columns)


@tracing.planned
def mean_by_kernel(_: None, matrix: Tensor, index: Tensor | None, counted: Tensor) -> Tensor:
    tokens, columns = counted.shape[0], int(matrix.shape[1])
    mean = tracing.empty("mean", dense((columns,)), matrix)
    launch(
        _mean_row, ceil_div(columns, _MEAN_COLUMNS), 8, matrix=matrix, index=index, counted=counted, mean=mean,
        tokens=tokens, step=tracing.larger(1, tokens // _SAMPLE), columns=columns, COLUMNS=_MEAN_COLUMNS,
    )  # fmt: skip
    return mean


@tracing.step(lambda _, matrix, *others: dense(matrix.shape[1:]))
def _mean_by_reference(_: None, matrix: Tensor, index: Tensor | None, counted: Tensor) -> Tensor:
    some = slice(None, None, max(1, len(counted) // _SAMPLE))
    rows, counted = matrix[some] if index is None else matrix.index_select(0, index[some]), counted[some]
    total = torch.where(counted[:, None], rows, 0.0).sum(0, dtype=torch.float32)
    return (total / counted.sum()).nan_to_num(0.0, 0.0, 0.0)


def mean_row(matrix: Tensor, index: Tensor | None, counted: Tensor, emulate: bool) -> Tensor:
    """The mean row of a sample of the counted tokens. Token `t` has row `t` of the matrix, or row `index[t]`."""
    has_kernel = not emulate and support.can_launch(matrix, index, counted) and matrix.is_contiguous()
    return (mean_by_kernel if has_kernel else _mean_by_reference)(None, matrix, index, counted)
