"""The small cases on which `verify` tries a cast or a transpose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.ops import verify
from fp8func.ops.casts import reference
from fp8func.ops.casts.producers import PRODUCERS
from fp8func.ops.probe import BUCKETS
from fp8func.ops.spec import CastSpec, alignment, round_up
from fp8func.ops.values import GROUP_ROWS, Amaxes, Scales, Source
from fp8func.ops.verify import COLUMNS, ROWS
from fp8func.recipe import TENSOR

# A relative error. On sm_89 Triton casts through float16, which moves about 0.4% of the values by one step:
# in e5m2 that can reach 0.016.
_TOLERANCE = 0.04


def _cast_arguments(spec: CastSpec, batch: tuple[int, ...], dtypes: tuple[Any, ...]) -> tuple[Source, Scales, Amaxes]:
    """Sample arguments for a cast. `dtypes` has an entry for each of their fields, which is None if it is absent."""
    producer, one = PRODUCERS[spec.producer], torch.ones(batch)
    # Parts that lie side by side must be whole blocks.
    columns = round_up(COLUMNS, alignment(spec.rule.block)) if producer.writes > 1 else COLUMNS
    x = verify.sample(*batch, ROWS, columns * producer.reads)
    weight = verify.sample(2 * GROUP_ROWS if spec.producer == "gathered" else ROWS)
    moments = verify.sample(producer.moments, ROWS).abs().T.contiguous()
    source = Source(
        x, gain=verify.sample(COLUMNS), moments=moments, up=verify.sample(*x.shape, seed=1),
        grad=verify.sample(ROWS, columns, seed=2), hidden_scale=one / 8, centre=verify.sample(COLUMNS), weight=weight,
        target=torch.arange(ROWS), lse=x.logsumexp(-1), picks=torch.arange(2 * GROUP_ROWS) % (ROWS + 1) - 1,
        shift=verify.sample(COLUMNS, seed=3),
    )  # fmt: skip
    scale = scaling.scale_of(scaling.block_amax(x, TENSOR), spec.rule)
    scales = Scales(torch.zeros(*batch, 4), scale, one)
    earlier = Amaxes(one, 3 * one, torch.zeros(3, BUCKETS))
    every: Any = (*source, *scales, *earlier)
    given: Any = iter([None if dtype is None else each.to(dtype) for each, dtype in zip(every, dtypes, strict=True)])
    return tuple(cls(*[next(given) for _ in cls._fields]) for cls in (Source, Scales, Amaxes))  # type: ignore[return-value]


def _cast_values(spec: CastSpec, buffers: dict[str, Tensor]) -> list[Tensor]:
    """A cast's buffers as values to compare. Rowwise and blockwise data are dequantized, and probes are summed."""
    buffers = dict(sorted(verify.moved(buffers, torch.device("cpu")).items()))
    for name, scale in (("data", "scale"), ("data_t", "scale_t"), ("byproduct", "byproduct_scale")):
        if spec.rule.block != TENSOR and scale in buffers:
            buffers[name] = scaling.dequantize(buffers[name], buffers.pop(scale), spec.rule.block)
    return [values.sum(-1) if name == "seen" else values.float() for name, values in buffers.items()]


def check_cast(
    run: Callable[..., dict[str, Tensor]], spec: CastSpec, source: Source, *state: Any, what: str = "cast"
) -> None:
    if not verify.is_due(source.x.device):
        return
    batch, dtypes = (2,) * (source.x.ndim > 2), verify.dtypes_of(*source, *state[0], *state[1])

    def case(device: torch.device) -> Any:
        arguments = _cast_arguments(spec, batch, dtypes)
        results = run(spec, *verify.moved(arguments, device)), reference.cast(spec, *arguments)
        return [_cast_values(spec, each) for each in results]

    verify.once((spec, batch, dtypes), case, _TOLERANCE, what, spec.rule.block, source.x.dtype, source.x)


def check_gated(run: Callable[..., list[dict[str, Tensor]]], specs: tuple[CastSpec, CastSpec], *pair: Any) -> None:
    x = pair[0][0].x
    if not verify.is_due(x.device):
        return
    dtypes = tuple([verify.dtypes_of(*source, *scales, *earlier) for source, scales, earlier in pair])

    def case(device: torch.device) -> Any:
        gate, up = (_cast_arguments(spec, (), each) for spec, each in zip(specs, dtypes, strict=True))
        up = up[0]._replace(up=gate[0].grad), *up[1:]
        results = run(specs, *verify.moved((gate, up), device))
        expected = [reference.cast(specs[0], *gate), reference.cast(specs[1], *up)]
        return [_cast_values(specs[0], each[0]) + _cast_values(specs[1], each[1]) for each in (results, expected)]

    verify.once((specs, dtypes), case, _TOLERANCE, "gated cast", TENSOR, x.dtype, x)


def check_transpose(run: Callable[..., Tensor], data: Tensor) -> None:
    dtype = data.dtype

    def case(device: torch.device) -> Any:
        values = verify.sample(ROWS, COLUMNS).abs().to(dtype)
        return [run(None, values.to(device))], [values.T]

    if verify.is_due(data.device):
        verify.once(dtype, case, 0.0, "transpose", TENSOR, dtype, data)
