"""The gradients of an MLP's gate and of its up layer, cast in one pass over the three tensors that they come from.

Each has its own state, and gets the bytes that a cast of its own would give it.
"""

from typing import Any

from torch import Tensor

from fp8func import compat
from fp8func.ops import library, support
from fp8func.ops.library import CAST_TENSORS, CastCall, by_name
from fp8func.ops.spec import CastSpec
from fp8func.ops.values import Operand


def suits(spec: CastSpec) -> bool:
    """Only a predicted scale lets the pass that measures a gradient also cast it."""
    return spec.rule.kind == "delayed" and spec.rows and spec.columns


def _run(gate: CastCall, up: CastCall) -> list[dict[str, Tensor]]:
    x, predicted = gate.source.x, gate.scales.scale is not None and up.scales.scale is not None
    # `verify` proves one cast at a time, so an untested GPU takes them one at a time.
    if predicted and x.ndim == 2 and library.has_kernel(x, gate.spec) and not support.is_untested(x.device):
        return support.kernels().cast_gated(gate, up)
    return [gate.run(), up.run()]


def _calls(args: tuple[Any, ...]) -> list[CastCall]:
    half = len(args) // 2
    return [CastCall.of(text, tensors) for text, *tensors in (args[:half], args[half:])]


def _arguments(layer: str) -> str:
    return ", ".join([f"str {layer}_spec", *(f"Tensor? {layer}_{name}" for name in CAST_TENSORS)])


_cast_gated = library.define(
    f"cast_gated({_arguments('gate')}, {_arguments('up')}) -> Tensor[]",
    lambda *args: [tensor for made in _run(*_calls(args)) for tensor in by_name(made)],
    lambda *args: [tensor for call in _calls(args) for tensor in by_name(call.blank())],
)


def cast(gate: CastCall, up: CastCall) -> list[Operand]:
    if compat.is_plain(*gate.source, *gate.scales, *up.scales):
        made = _run(gate, up)
    else:
        tensors = iter(_cast_gated(*gate.flat(), *up.flat()))
        made = [{name: next(tensors) for name in call.buffers()} for call in (gate, up)]
    return [gate.operand(made[0]), up.operand(made[1])]
