"""The cast and the GEMM in plain torch: the path for every device, and the kernels' reference."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import scaling
from fp8func.ops import probe
from fp8func.ops.spec import Cast, CastArgs, CastSpec, GemmSpec, allocate, layout_for, pad
from fp8func.recipe import TENSOR, Rule


def produce(args: CastArgs, spec: CastSpec) -> tuple[Tensor, Tensor | None]:
    """The matrix that a cast quantizes, and the producer's by-product.

    "rms_norm": `x` normalized and multiplied by the weight `first`; the by-product is 1 / RMS.
    "rms_norm_again": the same, given 1 / RMS as `second`.
    "swiglu": `silu(gate) * up`, where `x` holds gate and up side by side.
    "swiglu_grad": the gradient of that with respect to `x`, for the cotangent `first`. Given the activation's
    scale as `second`, the by-product is the activation's transposed cast.

    Values are rounded to `x`'s dtype wherever the unfused operators would store them.
    """
    x, first, second = args.x, args.first, args.second
    if spec.producer in ("rms_norm", "rms_norm_again") and first is not None:
        if second is None:
            second = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + spec.eps)
        return (x.float() * second * first.float().unsqueeze(-2)).to(x.dtype), second
    if spec.producer in ("swiglu", "swiglu_grad"):
        gate, up = x.chunk(2, -1)
        if first is None:
            return F.silu(gate) * up, None
        active, hidden = F.silu(gate), None
        if second is not None:
            hidden = scaling.to_float8(active * up, second[..., None, None], Rule("given", spec.hidden)).mT
        return torch.cat([torch.ops.aten.silu_backward(first * up, gate), first * active], -1), hidden
    return x, None


def _cast_blocks(x: Tensor, rule: Rule, data: Tensor, scale: Tensor) -> None:
    x = F.pad(x, (0, data.shape[-1] - x.shape[-1], 0, data.shape[-2] - x.shape[-2]))
    scales = scaling.scale_of(scaling.block_amax(x, rule.block), rule)
    data.copy_(scaling.to_float8(x, scaling.spread(scales, rule.block, x.shape), rule))
    scale.copy_(F.pad(scales, (0, scale.shape[-1] - scales.shape[-1]), value=1.0))


def _report(amax: Tensor, args: CastArgs, spec: CastSpec) -> tuple[Tensor, ...]:
    if args.history is not None and args.scale is not None and args.initialized is not None:
        return scaling.record(amax, spec.rule, args.history, args.scale, args.initialized)
    if spec.report == "probes":
        return (probe.encode_all(amax, args.input_amax, args.weight_amax, amax),)
    return (probe.encode(amax) if spec.report == "probe" else amax,)


def _cast_tensor(x: Tensor, args: CastArgs, spec: CastSpec, out: Cast) -> None:
    scale = args.scale
    if out.scale is not None:
        amax = scaling.block_amax(x, TENSOR)
        scale = out.scale.copy_(scaling.choose_scale(amax, spec.rule, args.scale, args.initialized))
        targets = (out.report, out.next_scale, out.initialized)
        for target, value in zip(targets, _report(amax, args, spec), strict=False):
            if target is not None:
                target.copy_(value)
    if scale is not None and (spec.rows or spec.columns):
        data = scaling.to_float8(x, scale[..., None, None], spec.rule)
        for target, value in ((out.data, data), (out.data_t, data.mT)):
            if target is not None:
                target.view(torch.uint8).copy_(pad(value, *target.shape[-2:]).view(torch.uint8))


def cast(args: CastArgs, spec: CastSpec) -> Cast:
    out = allocate(layout_for(args, spec), args.x.device)
    x, byproduct = produce(args, spec)
    if out.byproduct is not None and byproduct is not None:
        out.byproduct.copy_(pad(byproduct, *out.byproduct.shape[-2:]))
    x = scaling.as_seen(x, spec.rule)
    if spec.rule.block == TENSOR:
        _cast_tensor(x, args, spec, out)
        return out
    for value, data, scale in ((x, out.data, out.scale), (x.mT, out.data_t, out.scale_t)):
        if data is not None and scale is not None:
            _cast_blocks(value, spec.rule, data, scale)
    return out


def matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, spec: GemmSpec) -> Tensor:
    """`a @ b.T + bias` in float32. Dequantizing first keeps the range of an unquantized product."""
    a, b = scaling.dequantize(a, a_scale, spec.a_block), scaling.dequantize(b, b_scale, spec.b_block)
    out = a.new_empty(*a.shape[:-1], b.shape[-2])
    # One product per member, so that vmap equals a loop exactly. `out=` keeps autocast away.
    for member in itertools.product(*map(range, a.shape[:-2])):
        torch.mm(a[member], b[member].T, out=out[member])
    return out if bias is None else out.add_(bias.unsqueeze(-2))
