"""The high-precision steps of a head's cross-entropy, in plain torch.

`lse` is each token's log-sum-exp, and `picked` is the logit of its target. `floor` is label smoothing's share for each
class.
"""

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
    counted: Tensor  # false for an ignored target
    weight: Tensor  # the factor of each token's loss in the gradients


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
    """Write each token's loss, from the `softmax_sums` of all slices. It returns `lse` and `picked`."""
    slices_lse, slices_picked, slices_total = zip(*map(Tensor.unbind, sums), strict=True)
    lse, picked = functools.reduce(torch.logaddexp, slices_lse), functools.reduce(torch.add, slices_picked)
    expected = (1 - smoothing) * picked + floor * functools.reduce(torch.add, slices_total) if floor else picked
    torch.sub(lse, expected, out=losses).masked_fill_(~counted, 0.0)
    return lse, picked


@tracing.step(lambda losses, *_: dense(losses.shape))
def add_z_loss_(losses: Tensor, lse: Tensor, counted: Tensor, x: Tensor, centre: Tensor | None, z: float) -> Tensor:
    """Add the z-loss to `losses`, and return its derivative `2 * z * lse`.

    If `centre` was subtracted from the weight's rows, `lse` lacks that row's logit, which is added back here.
    """
    if centre is not None:
        lse = lse + (x * centre).sum(1, dtype=torch.float32)
    lse = torch.where(counted, lse, 0.0)
    losses.addcmul_(lse, lse, value=z)
    return 2 * z * lse


@tracing.step(lambda lse, *_: (dense(lse.shape), dense(lse.shape)))
def softmax_with_z_loss(lse: Tensor, weight: Tensor, z_slope: Tensor) -> tuple[Tensor, Tensor]:
    """A new `lse` and `weight`, which multiply each probability of the softmax by `1 + z_slope`.

    The factor's magnitude goes into `lse`. Only its sign goes into the weight, since under a cap the weight also
    multiplies label smoothing's term.
    """
    factor = 1 + z_slope
    return lse - factor.abs().log(), torch.where(factor < 0, -weight, weight)


def add_centre_(grad: Tensor, centre: Tensor, weight: Tensor, z_slope: Tensor) -> None:
    """Add the centre's term to the input's gradient. It is 0 without a z-loss, as the logits' gradients sum to 0."""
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
    """For each token: the gradient of its target's logit, and a bound on the gradients of its other logits."""
    shortfall = torch.expm1(picked - lse)  # the target's probability, less 1
    grad_target = shortfall + smoothing if smoothing else shortfall
    if z_slope is not None:
        grad_target = grad_target + z_slope * (shortfall + 1)
        shortfall = (1 + z_slope).abs() * shortfall.clamp(max=-1e-4)
    if cap is not None:
        grad_target = grad_target + (picked / cap).square() * (floor - grad_target)
    # The other probabilities sum to `-shortfall`. A tiny sum may round to 0 in float32, so the bound has a minimum.
    return weight * grad_target, (weight * (floor - shortfall).clamp_(min=1e-4))[:, None]


@tracing.step(lambda w, index: dense((index.shape[0], w.shape[1]), w.dtype))
def rows_of(w: Tensor, index: Tensor) -> Tensor:
    return w.index_select(0, index)


@tracing.step(lambda rows, factors: dense(rows.shape))
def scaled_rows(rows: Tensor, factors: Tensor) -> Tensor:
    return (rows * factors[:, None]).float()


def smooth_input_(grad: Tensor, w: Tensor, centre: Tensor | None, weight: Tensor, smoothing: float) -> None:
    """Add label smoothing's constant term to the input's gradient."""
    mean = w.mean(0, dtype=torch.float32)
    grad.addr_(weight, mean if centre is None else mean - centre, alpha=-smoothing)


def smooth_layer_(
    grad_weight: Tensor | None, grad_bias: Tensor | None, x: Tensor, weight: Tensor, floor: float
) -> None:
    """Add label smoothing's constant term to the gradients of the weight and the bias."""
    if grad_weight is not None:
        grad_weight.sub_((x * weight[:, None]).sum(0), alpha=floor)
    if grad_bias is not None:
        grad_bias.sub_(weight.sum(), alpha=floor)


def add_targets_(grad_logits: Tensor, index: Tensor, grad_target: Tensor) -> None:
    """Add the gradients of the targets' logits, for the targets that lie in this slice of classes."""
    nearest = index.clamp(0, grad_logits.shape[1] - 1)
    values = torch.where(nearest == index, grad_target, 0.0).to(grad_logits.dtype)
    grad_logits.scatter_add_(1, nearest.long()[:, None], values[:, None])


def add_sum_(total: Tensor, matrix: Tensor) -> None:
    total += matrix.sum(0, dtype=torch.float32)


def _sorted_layouts(index: Tensor, counted: Tensor, grad_target: Sequence[Tensor], classes: int) -> tuple[Buffer, ...]:
    return dense(index.shape, torch.int32), dense((classes,), torch.int32), dense(index.shape)


@tracing.step(_sorted_layouts)
def sort_by_target(index: Tensor, counted: Tensor, grad_target: Sequence[Tensor], classes: int) -> tuple[Tensor, ...]:
    """Sort the counted tokens by target, for `sum_rows_`. `grad_target` has one tensor for each chunk.

    It returns the order, where each class ends in it, and the gradients of the targets' logits in that order.
    """
    targets, order = torch.where(counted, index, classes).sort(stable=True)
    every = torch.arange(classes, dtype=torch.int32, device=targets.device)
    ends = torch.searchsorted(targets, every, right=True, out_int32=True)
    whole = torch.cat(list(grad_target)) if len(grad_target) > 1 else grad_target[0]
    return order.int(), ends, whole.index_select(0, order)


@tracing.step(lambda *_: dense((3,)))
def largest_of_each(like: Tensor, amaxes: Sequence[Sequence[Tensor]]) -> Tensor:
    """The maximum of each of three lists of amaxes, or 0 for an empty list."""
    longest, zero = max(1, *map(len, amaxes)), like.new_zeros((), dtype=torch.float32)
    padded = [amax for some in amaxes for amax in (*some, *[zero] * (longest - len(some)))]
    return torch.stack(padded).view(3, longest).amax(1)
