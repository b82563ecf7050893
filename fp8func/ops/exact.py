"""High-precision steps for the inside of an operator: they take plain tensors only."""

import torch
from torch import Tensor

from fp8func.ops import support
from fp8func.ops.producers import PRODUCERS
from fp8func.ops.producers.softmax import capped
from fp8func.ops.spec import CastSpec
from fp8func.ops.values import Source, need


def softmax_sums(spec: CastSpec, source: Source) -> Tensor:
    """For each row of capped logits: their log-sum-exp, the target's or 0 if it is not among them, and their sum."""
    if not spec.emulate and support.has_triton(source.x.device):
        return support.kernels().softmax_sums(spec, source)
    logits, target = capped(source.x, spec.cap), need(source.target)
    nearest = target.clamp(0, logits.shape[1] - 1)
    picked = torch.where(nearest == target, logits.gather(1, nearest.long()[:, None])[:, 0], 0.0)
    return torch.stack([logits.logsumexp(1), picked, logits.sum(1)])


def produce(spec: CastSpec, source: Source, dtype: torch.dtype) -> Tensor:
    """A producer's matrix, not quantized."""
    if not spec.emulate and support.has_triton(source.x.device):
        return support.kernels().produce(spec, source, dtype)
    return PRODUCERS[spec.producer].reference(source, spec)[0].to(dtype)


def add_product_(total: Tensor, a: Tensor, b: Tensor, fresh: bool) -> None:
    """`total += a @ b`, or `total = a @ b` if it is `fresh`. The product is not rounded to the operands' dtype."""
    if total.dtype != a.dtype and not (support.has_triton(total.device) and total.dtype == torch.float32):
        a, b = a.to(total.dtype), b.to(total.dtype)
    wider = {} if total.dtype == a.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, a, b, beta=0 if fresh else 1, out=total, **wider)  # type: ignore[call-overload]


def scale_(x: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """`out = x * factor`, rounded once and without a float32 copy. `out` may be `x`."""
    if support.has_triton(x.device) and x.numel() and x.is_contiguous() and out.dtype != torch.float64:
        return support.kernels().scale_(x, factor, out)
    return torch.mul(x, factor[None], out=out)
