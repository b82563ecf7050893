"""The high-precision steps of a head's cross-entropy, in plain torch. `chunks.py` puts them in order."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import exact
from fp8func.tracing import Buffer, dense


class Targets(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # int32, and in range
    counted: Tensor  # not ignored
    weight: Tensor  # each one's share of the gradients


def _vectors(like: Tensor, *dtypes: torch.dtype) -> tuple[Buffer, ...]:
    return tuple([dense(like.shape[:1], dtype) for dtype in dtypes])


@tracing.step(lambda w, *_: dense(w.shape[:1]))
def bias_with_mean(w: Tensor, bias: Tensor | None, x_mean: Tensor, w_mean: Tensor | None) -> Tensor:
    """The bias, plus what the input's mean row adds to the logits."""
    share = w.new_empty((len(w), 1), dtype=torch.float32)
    exact.add_product_(share, w.to(x_mean.dtype), x_mean[:, None], True)
    share = share[:, 0] if w_mean is None else share[:, 0] - (w_mean * x_mean).sum()
    return share if bias is None else share + bias


@tracing.step(lambda x, w, bias: dense((x.shape[0], w.shape[0]), x.dtype))
def exact_logits(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), len(w))  # `out=` keeps autocast away
    return torch.mm(x, w.T, out=out) if bias is None else torch.addmm(bias.to(x.dtype), x, w.T, out=out)


@tracing.step(lambda index, first: dense(index.shape, index.dtype))
def shifted(index: Tensor, first: int) -> Tensor:
    return index - first


@tracing.step(lambda sums, counted, *_: _vectors(counted, torch.float32, torch.float32))
def write_losses(
    sums: Sequence[Tensor], counted: Tensor, losses: Tensor, smoothing: float, floor: float
) -> tuple[Tensor, Tensor]:
    """From each slice's `softmax_sums`. It returns each token's log-sum-exp, and its target's logit."""
    slices_lse, slices_picked, slices_total = zip(*map(Tensor.unbind, sums), strict=True)
    lse, picked = functools.reduce(torch.logaddexp, slices_lse), functools.reduce(torch.add, slices_picked)
    expected = (1 - smoothing) * picked + floor * functools.reduce(torch.add, slices_total) if floor else picked
    torch.sub(lse, expected, out=losses).masked_fill_(~counted, 0.0)
    return lse, picked


@tracing.step(lambda losses, *_: dense(losses.shape))
def add_z_loss_(losses: Tensor, lse: Tensor, counted: Tensor, x: Tensor, lacking: Tensor | None, z: float) -> Tensor:
    """It returns `2 * z * lse`. The logits behind `lse` may come from a weight that is `lacking` a common row."""
    if lacking is not None:
        lse = lse + (x * lacking).sum(1, dtype=torch.float32)
    lse = torch.where(counted, lse, 0.0)
    losses.addcmul_(lse, lse, value=z)
    return 2 * z * lse


@tracing.step(lambda lse, *_: (dense(lse.shape), dense(lse.shape)))
def softmax_with_z_loss(lse: Tensor, weight: Tensor, z_slope: Tensor) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the weight that make each probability `1 + z_slope` times itself.

    The weight takes only the factor's sign, since under a cap it also multiplies label smoothing's term.
    """
    factor = 1 + z_slope
    return lse - factor.abs().log(), torch.where(factor < 0, -weight, weight)


def add_centre_(grad: Tensor, centre: Tensor, weight: Tensor, z_slope: Tensor) -> None:
    """With a z-loss the gradients of a token's logits do not sum to 0, so the weight's common row counts."""
    grad.addr_(weight * z_slope, centre)


@tracing.step(lambda lse, *_: (dense(lse.shape), dense((*lse.shape, 1))))
def target_gradients(
    lse: Tensor,
    picked: Tensor,
    weight: Tensor,
    smoothing: float,
    floor: float,
    cap: float | None,
    z_slope: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For each token: the gradient of its target's logit, and a bound on those of the others."""
    short = torch.expm1(picked - lse)  # the target's probability, less 1
    own = short + smoothing if smoothing else short
    if z_slope is not None:
        own, short = own + z_slope * (short + 1), (1 + z_slope).abs() * short.clamp(max=-1e-4)
    if cap is not None:
        own = own + (picked / cap).square() * (floor - own)
    # The other classes share what the target lacks, which float32 cannot tell from 0 if it is tiny.
    return weight * own, (weight * (floor - short).clamp_(min=1e-4))[:, None]


@tracing.step(lambda w, index: dense((index.shape[0], w.shape[1]), w.dtype))
def rows_of(w: Tensor, index: Tensor) -> Tensor:
    return w.index_select(0, index)


@tracing.step(lambda rows, factors: dense(rows.shape))
def scaled_rows(rows: Tensor, factors: Tensor) -> Tensor:
    return (rows * factors[:, None]).float()


def smooth_input_(grad: Tensor, w: Tensor, centre: Tensor | None, weight: Tensor, smoothing: float) -> None:
    mean = w.mean(0, dtype=torch.float32)
    grad.addr_(weight, mean if centre is None else mean - centre, alpha=-smoothing)


def smooth_layer_(
    grad_weight: Tensor | None, grad_bias: Tensor | None, x: Tensor, weight: Tensor, floor: float
) -> None:
    if grad_weight is not None:
        grad_weight.sub_((x * weight[:, None]).sum(0), alpha=floor)
    if grad_bias is not None:
        grad_bias.sub_(weight.sum(), alpha=floor)


def add_targets_(grad_logits: Tensor, index: Tensor, own: Tensor) -> None:
    """Put in the targets' columns, for the targets that are among these classes."""
    nearest = index.clamp(0, grad_logits.shape[1] - 1)
    values = torch.where(nearest == index, own, 0.0).to(grad_logits.dtype)
    grad_logits.scatter_add_(1, nearest.long()[:, None], values[:, None])


def add_sum_(total: Tensor, matrix: Tensor) -> None:
    total += matrix.sum(0, dtype=torch.float32)


def _sorted_layouts(index: Tensor, counted: Tensor, own: Sequence[Tensor], classes: int) -> tuple[Buffer, ...]:
    return dense(index.shape, torch.int32), dense((classes,), torch.int32), dense(index.shape)


@tracing.step(_sorted_layouts)
def sort_by_target(index: Tensor, counted: Tensor, own: Sequence[Tensor], classes: int) -> tuple[Tensor, ...]:
    """The counted tokens in that order; where each class's end; and their targets' gradients, which come in chunks."""
    targets, order = torch.where(counted, index, classes).sort(stable=True)
    every = torch.arange(classes, dtype=torch.int32, device=targets.device)
    ends = torch.searchsorted(targets, every, right=True, out_int32=True)
    return order.int(), ends, (torch.cat(list(own)) if own[1:] else own[0]).index_select(0, order)


@tracing.step(lambda *_: dense((3,)))
def largest_of_each(like: Tensor, amaxes: Sequence[Sequence[Tensor]]) -> Tensor:
    """Of three lists of amaxes; 0 for an empty one."""
    longest, zero = max(1, *map(len, amaxes)), like.new_zeros((), dtype=torch.float32)
    padded = [amax for some in amaxes for amax in (*some, *[zero] * (longest - len(some)))]
    return torch.stack(padded).view(3, longest).amax(1)
