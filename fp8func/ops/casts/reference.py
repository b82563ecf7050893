"""The cast in plain torch: the path for every device, and the kernels' reference."""

import torch.nn.functional as F
from torch import Tensor

from fp8func import scaling
from fp8func.formats import NAMES
from fp8func.ops import probe
from fp8func.ops.casts.producers import PRODUCERS, buffers_for
from fp8func.ops.spec import CastSpec, allocate, pad
from fp8func.ops.values import Amaxes, Float8, Scales, Source, required
from fp8func.recipe import MX, TENSOR, Rule


def _cast_blocks(x: Tensor, rule: Rule, out: Float8) -> None:
    x = F.pad(x, (0, out.data.shape[-1] - x.shape[-1], 0, out.data.shape[-2] - x.shape[-2]))
    amax = scaling.block_amax(x, rule.block)
    scales = scaling.scale_of(amax, rule)
    out.data.copy_(scaling.to_float8(x, scaling.spread(scales, rule.block, x.shape), rule))
    if rule.block == MX:  # a block of zeros has the exponent 0, as padding has in other libraries
        out.scale.copy_(scaling.packed(scales * (amax > 0)))
    else:
        out.scale.copy_(F.pad(scales, (0, out.scale.shape[-1] - scales.shape[-1]), value=1.0))


def _report(amax: Tensor, spec: CastSpec, scales: Scales, earlier: Amaxes) -> dict[str, Tensor]:
    if spec.report == "state":
        renewed = scaling.record(
            amax, spec.rule, required(scales.history), required(scales.scale), required(scales.initialized)
        )
        return dict(zip(("next_history", "next_scale", "next_initialized"), renewed, strict=True))
    if spec.report == "added":
        required(earlier.probes).add_(probe.encode_all(amax, earlier.input, earlier.weight, amax))
        return {}
    if spec.report == "probes":
        return {"seen": probe.encode_all(amax, earlier.input, earlier.weight, amax)}
    return {"seen": probe.encode(amax) if spec.report == "probe" else amax}


def _cast_tensor(x: Tensor, spec: CastSpec, scales: Scales, earlier: Amaxes) -> dict[str, Tensor]:
    scale, values = scales.scale, {}
    if spec.rule.kind != "given":
        amax = scaling.block_amax(x, TENSOR)
        scale = scaling.choose_scale(amax, spec.rule, scales.scale, scales.initialized)
        values = {"scale": scale, **_report(amax, spec, scales, earlier)}
    if spec.rows or spec.columns:
        data = scaling.to_float8(x, required(scale)[..., None, None], spec.rule)
        values |= {"data": data, "data_t": data.mT}
    return values


def cast(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> dict[str, Tensor]:
    out = allocate(buffers_for(spec, source.shape, scales.length), source.x)
    x, byproduct = PRODUCERS[spec.producer].reference(source, spec)
    values = {}
    if "byproduct_scale" in out:
        _cast_blocks(required(byproduct).mT, spec.rule, Float8(out["byproduct"], out["byproduct_scale"]))
    elif byproduct is not None:
        values["byproduct"] = byproduct
    if sums := PRODUCERS[spec.producer].sums:
        values["sums"] = sums.reference(source, spec)
    if spec.column_sums:
        values["column_sums"] = x.sum(-2, dtype=out["column_sums"].dtype)
    if spec.rule.block == TENSOR:
        values |= _cast_tensor(x, spec, scales, earlier)
    for suffix, matrix in (("", x), ("_t", x.mT)):
        if spec.rule.block != TENSOR and "data" + suffix in out:
            _cast_blocks(matrix, spec.rule, Float8(out["data" + suffix], out["scale" + suffix]))
    for name in out.keys() & values.keys():
        out[name].copy_(pad(values[name], *out[name].shape[-2:]) if out[name].dtype in NAMES else values[name])
    return out
