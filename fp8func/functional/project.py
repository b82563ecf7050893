"""The mathematics of float8 linear layers on one input: three casts and three GEMMs.

    output      = input         @ weight.T
    grad_input  = grad_output   @ weight
    grad_weight = grad_output.T @ input

A float8 GEMM contracts the last axis of both operands, so each operand is needed in two layouts, and one pass
writes both. Derivatives are straight-through: a cast counts as the identity.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8func.functional.call import Call, Gradients, Layer, Options, Renewed, Trainable
from fp8func.functional.steps import Steps, input_side, record
from fp8func.ops import Amaxes, Extent, Float8, Operand, Operators, Scales, Source, need, probe
from fp8func.ops.producers import rms_norm
from fp8func.ops.producers.gathered import gather
from fp8func.ops.spec import make


class Held(NamedTuple):
    """What the backward pass needs of one layer."""

    w: Operand
    grad_output: Scales
    extent: Extent  # of the output's GEMM: tokens, output features, input features


class Kept(NamedTuple):
    x: Operand
    layers: list[Held]


class Project:
    """A producer, one cast of its result, and the layers that read that. Their outputs need not all be used."""

    def __init__(self, options: Options, operators: Operators) -> None:
        self.options, self.operators, self.differentiable = options, operators, options.differentiable
        self.steps = [Steps(options, own, operators) for own in options.layers]
        self.input = input_side(options, self.steps, operators)
        self.shares_state = len(self.steps) > 1 and not options.layers[0].module

    def forward(self, call: Call, picks: Tensor | None = None) -> tuple[list[Tensor], list[Renewed], Kept]:
        return self.project(Source(call.x, call.gain, picks=picks), call.layers)

    def project(self, source: Source, layers: Sequence[Layer]) -> tuple[list[Tensor], list[Renewed], Kept]:
        x, dtype = self.input.cast(source, layers[0].state.input), self.options.dtype
        outputs, renewed, held, tokens = [], [], [], source.shape[0]
        for steps, layer in zip(self.steps, layers, strict=True):
            w = layer.cast or steps.weight.cast(Source(layer.weight), layer.state.weight)
            bias, shape = None if layer.bias is None else layer.bias.to(dtype), layer.weight.shape
            extent = make(Extent, (tokens, shape[-2], shape[-1]))
            if steps.output is None:
                outputs.append(self.operators.exact(gather(source).to(dtype), layer.weight.to(dtype), bias))
            else:
                outputs.append(steps.output(need(x.rows), need(w.rows), extent, bias))
            renewed.append(make(Renewed, (self._recorded(x, layer) if self.shares_state else x.renewed, w.renewed)))
            held.append(make(Held, (steps.weight.hold(w), layer.state.grad_output, extent)))
        return outputs, renewed, Kept(self.input.hold(x), held)

    def backward(self, grads: Sequence[Tensor | None], kept: Kept, picks: Tensor | None = None) -> Gradients:
        grad_x, x_t, layers, scale = None, None, [Trainable()] * len(grads), None
        for i, grad in enumerate(grads):
            if grad is not None:
                g = self.cast_gradient(i, Source(grad, picks=picks), kept)
                x_t, scale = x_t or self.input_columns(i, g, kept), g.scale
                layers[i] = self.layer_gradients(i, g, kept, x_t)
                grad_x = self.grad_input(i, g, kept, grad_x)
        return Gradients(*self.input_gradients(grad_x, kept), layers, scale)

    def grad_input(self, i: int, g: Operand, kept: Kept, addend: Tensor | None) -> Tensor | None:
        steps, (w, _, (tokens, outputs, inputs)) = self.steps[i], kept.layers[i]
        if steps.grad_input is not None:
            return steps.grad_input(
                need(g.rows), steps.weight.columns(w, g), Extent(tokens, inputs, outputs), None, addend
            )
        if not self.options.grad_input:
            return None
        exact = gather(need(g.source))
        return self.operators.exact(exact, need(w.source).x.to(exact.dtype).mT).to(self.options.x_dtype)

    def grad_weight(self, i: int, g: Operand, kept: Kept, x_t: Float8 | None) -> Tensor:
        steps, (tokens, outputs, inputs) = self.steps[i], kept.layers[i].extent
        if steps.grad_weight is not None:
            return steps.grad_weight(need(g.columns), need(x_t), Extent(outputs, inputs, tokens))
        exact = gather(need(g.source))
        return self.operators.exact(exact.mT, gather(need(kept.x.source)).to(exact.dtype).mT).to(steps.options.dtype)

    def cast_gradient(self, i: int, source: Source, kept: Kept) -> Operand:
        held = kept.layers[i]
        return self.steps[i].grad_output(source, held.grad_output, Amaxes(kept.x.seen, held.w.seen))

    def input_columns(self, i: int, g: Operand, kept: Kept) -> Float8 | None:
        return None if self.steps[i].grad_weight is None else self.input.columns(kept.x, g)

    def layer_gradients(self, i: int, g: Operand, kept: Kept, x_t: Float8 | None) -> Trainable:
        """The bias's dtype is explicit, since the compiler traces this pass under autocast and eager code does not."""
        own, seen = self.steps[i].options, g.seen
        if seen is None and own.probed and own.module:  # grad_output has no state, or was not cast
            x_amax, w_amax = kept.x.seen, kept.layers[i].w.seen
            known = w_amax if x_amax is None else x_amax
            seen = None if known is None else probe.encode_all(known, x_amax, w_amax, None)
        grad_weight = self.grad_weight(i, g, kept, x_t) if own.grad_weight else None
        return Trainable(grad_weight, self.operators.total(need(g.source), own.dtype) if own.grad_bias else None, seen)

    def input_gradients(self, grad: Tensor | None, kept: Kept) -> tuple[Tensor | None, Tensor | None]:
        """Those of `x` and the gain, from that of the producer's result."""
        normed = self.options.producer == "rms_norm" and grad is not None
        return rms_norm.backward(need(grad), need(kept.x.source), self.input.spec.emulate) if normed else (grad, None)

    @staticmethod
    def borrowed(kept: Kept) -> list[Tensor | None]:
        source = kept.x.source
        return [
            source and source.x,
            source and source.gain,
            *[held.w.source and held.w.source.x for held in kept.layers],
        ]

    def _recorded(self, x: Operand, layer: Layer) -> Scales | None:
        spec = self.input.spec
        return None if x.seen is None else record(x.seen, spec.rule, layer.state.input, spec.emulate)
