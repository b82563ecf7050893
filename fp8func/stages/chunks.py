"""A head and its cross-entropy, with their gradients, over chunks of tokens and slices of classes.

A chunk's logits are held just until its log-sum-exp is known. Their gradient then goes straight to float8, a slice
at a time, and into both backward GEMMs. Three things keep that accurate:

- The target's column dominates the gradient, so it is added in high precision. So is label smoothing's constant.
- A softmax does not change if one row is subtracted from all the weight's rows. So the weight is *centred* before its
  cast, on the mean of the targets' rows, which is nearest to the likely classes. For float8 logits the input is centred
  too, and its mean row's logits are added as a bias. A z-loss does depend on the weight's centre, so that row's share
  is added to it in high precision.
- Probabilities span more than e4m3 holds under one scale, so a tensorwise gradient is always e5m2.

`sliced_head.py` casts the weight and computes logits, `chunk_loss.py` handles one chunk, and this file has the loop.
"""

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import Scales
from fp8func.ops.routing.sums import sum_rows_
from fp8func.ops.spec import ceil_div, round_up
from fp8func.ops.targets import read
from fp8func.stages import loss_steps
from fp8func.stages.chunk_loss import ChunkLoss, HeadResult
from fp8func.stages.loss_steps import Targets
from fp8func.stages.sliced_head import HeadSpec, SlicedHead
from fp8func.tracing import dense

LOGIT_BYTES = 5 * 2**28  # the most that a chunk's logits may take
CLASSES = 65536  # the most classes in a slice, on average
# Summing a bfloat16 weight's gradient in float32 takes more memory. A chunk then gets only this share of `LOGIT_BYTES`,
# and slices half as wide.
_LEAN = 0.4


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a gradient is held until its cotangent is known.

    Before the cotangent and its loss scale are applied, a sum over tokens may not fit float16, so float32 replaces
    that.
    """
    return dtype if dtype == torch.bfloat16 else torch.float32


def blank_result(spec: HeadSpec, x: Tensor, w: Tensor, w_dtype: torch.dtype | None = None) -> HeadResult:
    layouts = (
        dense(x.shape[:1]),
        dense(x.shape if spec.grad_input else (0,), gradient_dtype(x.dtype)),
        dense(w.shape if spec.grad_weight else (0,), w_dtype or gradient_dtype(w.dtype)),
        dense(w.shape[:1] if spec.grad_bias else (0,)),
        dense((3,)),
    )
    return HeadResult._make(tracing.empty(*named, x) for named in zip(HeadResult._fields, layouts, strict=True))


def _without_padding(spec: HeadSpec, out: HeadResult) -> HeadResult:
    """Views of the gradients for the classes that count. Those of the other rows are set to 0."""
    if spec.classes is None:
        return out
    if spec.grad_weight:
        tracing.call(Tensor.zero_, out.grad_weight[spec.classes :])
        out = out._replace(grad_weight=out.grad_weight[: spec.classes])
    return out._replace(grad_bias=out.grad_bias[: spec.classes]) if spec.grad_bias else out


def _chunk_limit(spec: HeadSpec, tokens: int, classes: int, w_dtype: torch.dtype) -> tuple[int, torch.dtype | None]:
    """The most tokens in a chunk, and a wider dtype for summing the weight's gradient, if it needs one."""
    most = max(128, LOGIT_BYTES // (classes * getattr(torch, spec.dtype).itemsize) // 128 * 128)
    if w_dtype == torch.bfloat16 and tokens > 2 * most:  # bfloat16 would lose too much in a sum of over two terms
        return round_up(int(most * _LEAN), 128), torch.float32
    return most, None


def _chunks(tokens: int, most: int) -> list[slice]:
    """Chunks of nearly equal size. All but the last have a multiple of 128 tokens."""
    size = round_up(ceil_div(tokens, int(ceil_div(tokens, most))), 128)
    count = int(ceil_div(tokens, size))
    return [slice(i * size if i else 0, (i + 1) * size if i + 1 < count else None) for i in range(count)]


@tracing.planned
def run_chunks(
    spec: HeadSpec,
    x: Tensor,
    w: Tensor,
    logits: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    x_scales: Scales,
    w_scales: Scales,
) -> HeadResult:
    """Each token's loss, and the gradients that `spec` asks for. Each number of chunks gets its own plan.

    `weight` is the factor of each token's loss in the gradients, or None for 1. `logits` are computed here unless they
    are given, in which case they are only read.
    """
    tracing.pin((w, bias))
    tokens, classes = x.shape[0], spec.classes or int(w.shape[0])
    most, total_dtype = _chunk_limit(spec, tokens, classes, w.dtype)
    out = padded = blank_result(spec, x, w, total_dtype)
    if spec.grad_bias:
        tracing.call(Tensor.zero_, out.grad_bias)
    if not tokens:
        tracing.call(Tensor.zero_, out.grad_weight)
        tracing.call(Tensor.zero_, out.amaxes)
        return out
    out = _without_padding(spec, padded)
    head = SlicedHead(spec, w[: spec.classes], bias, CLASSES // 2 if total_dtype else CLASSES, logits is not None)
    chunks = _chunks(tokens, most)
    grad_targets = []  # for each chunk, the gradients of its targets' logits
    # Exact logits need nothing else. They go first, to keep the GPU busy while the host issues the small steps.
    ready = [head.logits(x[chunks[0]], None)] if "output" in head.exact else []
    targets = Targets(*read(target, weight, classes, spec.ignore_index, head.recipe.emulate))
    head.cast_weight(x, targets, w_scales)
    for i, rows in enumerate(chunks):
        own_targets = Targets._make(each[rows] for each in targets)
        given = None if logits is None else logits[rows]
        # No variable here may refer to the logits, or the chunk could not free them slice by slice.
        chunk = ChunkLoss(
            head, x[rows], ready.pop() if ready else head.logits(x[rows], given), own_targets, out.losses[rows]
        )
        if len(chunks) <= 2:  # with more chunks, transposing the weight for each would cost too much
            head.drop_rows()
        if spec.grad_input or spec.grad_weight or spec.grad_bias:
            own_out = out._replace(grad_input=out.grad_input[rows]) if spec.grad_input else out
            chunk.add_gradients_(own_out, x_scales, i == 0)
            grad_targets.append(chunk.grad_target)
    if "grad_weight" in head.float8:  # each token, times the gradient of its target's logit, goes to that class's row
        order, ends, factors = loss_steps.sort_by_target(targets.index, targets.counted, grad_targets, classes)
        sum_rows_(out.grad_weight, x, order, ends, factors, True)
    amaxes = loss_steps.largest_of_each(out.losses, list(head.amaxes.values()))
    return padded._replace(grad_weight=padded.grad_weight.to(gradient_dtype(w.dtype)), amaxes=amaxes)
