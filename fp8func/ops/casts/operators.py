"""The casts as stages call them: on symbols, on plain tensors, or through torch's dispatcher."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import library, support
from fp8func.ops.casts import gated, launches, reference
from fp8func.ops.casts.producers import buffers_for
from fp8func.ops.spec import CastSpec, allocate, pad
from fp8func.ops.values import NO_AMAXES, NO_SCALES, Amaxes, Float8, Operand, Scales, Source
from fp8func.recipe import MX, TENSOR, Rule

Buffers = dict[str, Tensor]
_TENSORS = (*Source._fields, *Scales._fields, "input_amax", "weight_amax")
_SCALES_START = len(Source._fields)
_AMAXES_START = _SCALES_START + len(Scales._fields)


def has_kernel(x: Tensor, spec: CastSpec) -> bool:
    block = TENSOR if spec.rule.block == MX else spec.rule.block  # MXFP8's casts run even where its GEMM does not
    if spec.emulate or not support.is_native(x.device, block):
        return False
    if x.ndim > 2 and spec.producer != "plain":  # only the backward pass of a fused layer under jacrev comes here
        return False
    # ptxas crashes on a kernel that writes rows of one element, as a layer with one output has.
    return x.numel() > 0 and not (spec.rows and x.shape[-1] == 1)


def _fill_by_reference(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes, out: Buffers) -> None:
    for name, values in reference.cast(spec, source, scales, earlier).items():
        out[name].copy_(values)


@functools.cache
def _spec(text: str) -> CastSpec:
    rule, *rest = library.from_text(text)
    return CastSpec(Rule(*rule), *rest)


class CastCall(NamedTuple):
    """One cast's arguments. A registered operator takes them as a flat list, and returns buffers sorted by name."""

    spec: CastSpec
    source: Source
    scales: Scales
    earlier: Amaxes

    @staticmethod
    def of(text: str, *tensors: Any) -> "CastCall":
        source = Source(*tensors[:_SCALES_START])
        scales = Scales(*tensors[_SCALES_START:_AMAXES_START])
        return CastCall(_spec(text), source, scales, Amaxes(*tensors[_AMAXES_START : len(_TENSORS)]))

    def flat(self) -> tuple[Any, ...]:
        return library.as_text(self.spec), *self.source, *self.scales, self.earlier.input, self.earlier.weight

    def is_direct(self) -> bool:
        return tracing.is_direct(*self.source, *self.scales, *self.earlier)

    def layouts(self) -> dict[str, tracing.Buffer]:
        return dict(sorted(buffers_for(self.spec, self.source.shape, self.scales.length).items()))

    def blank(self) -> Buffers:
        return allocate(self.layouts(), self.source.x)

    def run(self) -> Buffers:
        if has_kernel(self.source.x, self.spec):
            return launches.cast(*self)
        if isinstance(self.source.x, Tensor):
            return reference.cast(*self)
        out = self.blank()
        tracing.call(_fill_by_reference, *self, out)
        return out

    def operand(self, made: Buffers) -> Operand:
        """The cast's result, from its buffers."""
        rule = self.spec.rule
        # A tensorwise cast has one scale for both layouts.
        shared = self.scales.scale if rule.kind == "given" else made["scale"] if rule.block == TENSOR else None
        rows, columns = (
            Float8(made[data], made[scale] if shared is None else shared) if data in made else None
            for data, scale in (("data", "scale"), ("data_t", "scale_t"))
        )
        renewed = None
        if self.spec.report == "state":
            renewed = Scales(made["next_history"], made["next_scale"], made["next_initialized"])
        extras = made.get("byproduct"), made.get("sums"), made.get("column_sums"), made.get("byproduct_scale")
        return Operand(rows, columns, shared, made.get("seen"), renewed, self.source, *extras)


def _by_name(made: Buffers) -> list[Tensor]:
    return [made[name] for name in sorted(made)]


def _schema(prefix: str = "") -> str:
    return ", ".join([f"str {prefix}spec", *(f"Tensor? {prefix}{name}" for name in _TENSORS)])


_cast = library.define(
    f"cast({_schema()}, Tensor? after) -> Tensor[]",
    lambda *args: _by_name(CastCall.of(*args).run()),
    lambda *args: _by_name(CastCall.of(*args).blank()),
)


def cast(
    spec: CastSpec, source: Source, scales: Scales = NO_SCALES, earlier: Amaxes = NO_AMAXES, after: Tensor | None = None
) -> Operand:
    """Cast a matrix as `spec` says.

    `after` is never read. It keeps the compiler from running the cast before that tensor exists, and so from
    moving a cast that is meant for the backward pass into the forward pass.
    """
    call = CastCall(spec, source, scales, earlier)
    if call.is_direct():
        return call.operand(call.run())
    return call.operand(dict(zip(call.layouts(), _cast(*call.flat(), after), strict=True)))


def _run_gated(gate: CastCall, up: CastCall) -> list[Buffers]:
    x = gate.source.x
    is_predicted = gate.scales.scale is not None and up.scales.scale is not None
    if is_predicted and has_kernel(x, gate.spec):
        return gated.cast_gated((gate.spec, up.spec), gate[1:], up[1:])
    return [gate.run(), up.run()]


def _both_calls(args: Sequence[Any]) -> list[CastCall]:
    half = len(args) // 2
    return [CastCall.of(*args[:half]), CastCall.of(*args[half:])]


_cast_gated = library.define(
    f"cast_gated({_schema('gate_')}, {_schema('up_')}) -> Tensor[]",
    lambda *args: [tensor for made in _run_gated(*_both_calls(args)) for tensor in _by_name(made)],
    lambda *args: [tensor for call in _both_calls(args) for tensor in _by_name(call.blank())],
)


def cast_gated(gate: CastCall, up: CastCall) -> list[Operand]:
    """The delayed casts of the gradients of gate and up, each in both layouts. They share one pass if they can."""
    if gate.is_direct() and up.is_direct():
        made = _run_gated(gate, up)
    else:
        tensors = iter(_cast_gated(*gate.flat(), *up.flat()))
        made = [{name: next(tensors) for name in call.layouts()} for call in (gate, up)]
    return [gate.operand(made[0]), up.operand(made[1])]


@tracing.step(launches.transposed_layout)
def _transpose_by_reference(data: Tensor) -> Tensor:
    return pad(data.mT, *launches.transposed_layout(data).shape[-2:]).clone(memory_format=torch.contiguous_format)


def _run_transpose(data: Tensor, emulate: bool, after: Tensor | None = None) -> Tensor:
    if emulate or not support.is_native(data.device, TENSOR) or not data.numel():
        return _transpose_by_reference(data)
    return launches.transpose(None, data)


_transpose = library.define(
    "transpose(Tensor data, bool emulate, Tensor? after) -> Tensor",
    _run_transpose,
    lambda data, emulate, after: data.new_empty(launches.transposed_layout(data).shape),
)


def transpose(x: Float8, emulate: bool, after: Tensor | None = None) -> Float8:
    """The other layout of a tensorwise cast."""
    run = _run_transpose if tracing.is_direct(x.data) else _transpose
    return Float8(run(x.data, emulate, after), x.scale)
