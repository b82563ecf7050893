"""The mathematics of float8 linear layers on one input: three casts and three GEMMs.

    output      = input         @ weight.T
    grad_input  = grad_output   @ weight
    grad_weight = grad_output.T @ input

A float8 GEMM contracts the last axis of both operands, so each operand is needed in two layouts, and one pass
writes both. Derivatives are straight-through: a cast counts as the identity.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8func.functional.call import Call, Gradients, Layer, Options, Renewed, Trainable
from fp8func.functional.steps import Side, Steps
from fp8func.ops import Amaxes, Extent, Float8, Operand, Operators, Scales, Source, need, probe
from fp8func.ops.producers import rms_norm


class Kept(NamedTuple):
    x: Operand
    w: Operand
    grad_output: Scales
    extent: Extent  # of the output's GEMM: tokens, output features, input features


class Project:
    """A producer, the cast of its result, and a layer."""

    def __init__(self, options: Options, operators: Operators) -> None:
        self.options, self.operators, self.differentiable = options, operators, options.differentiable
        self.steps, self.normed = Steps(options, options.layers[0], operators), options.producer == "rms_norm"
        self.input: Side = self.steps.input

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], Kept]:
        return self.project(Source(call.x, call.gain), call.layers[0])

    def project(self, source: Source, layer: Layer) -> tuple[list[Tensor], list[Renewed], Kept]:
        steps, dtype, extent = self.steps, self.options.dtype, Extent(source.x.shape[0], *layer.weight.shape)
        x = self.input.cast(source, layer.state.input)
        w = layer.cast or steps.weight.cast(Source(layer.weight), layer.state.weight)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        if steps.output is None:
            y = torch.nn.functional.linear(source.x.to(dtype), layer.weight.to(dtype), bias)
        else:
            y = steps.output(need(x.rows), need(w.rows), extent, bias)
        kept = Kept(self.input.hold(x), steps.weight.hold(w), layer.state.grad_output, extent)
        return [y], [Renewed(x.renewed, w.renewed)], kept

    def backward(self, grads: list[Tensor], kept: Kept) -> Gradients:
        g = self.steps.grad_output(Source(grads[0]), kept.grad_output, Amaxes(kept.x.seen, kept.w.seen))
        layer = self.layer_gradients(g, kept)
        return Gradients(*self.input_gradients(self.grad_input(g, kept), kept), [layer], g.scale)

    def grad_input(self, g: Operand, kept: Kept) -> Tensor | None:
        steps, (tokens, outputs, inputs) = self.steps, kept.extent
        if not self.options.grad_input:
            return None
        if steps.grad_input is None:
            exact = need(g.source).x
            return (exact @ need(kept.w.source).x.to(exact.dtype)).to(self.options.x_dtype)
        return steps.grad_input(need(g.rows), steps.weight.columns(kept.w, g), Extent(tokens, inputs, outputs))

    def grad_weight(self, g: Operand, kept: Kept, x_t: Float8 | None) -> Tensor:
        steps, (tokens, outputs, inputs) = self.steps, kept.extent
        if steps.grad_weight is None:
            exact = need(g.source).x
            return (exact.mT @ need(kept.x.source).x.to(exact.dtype)).to(steps.options.dtype)
        return steps.grad_weight(need(g.columns), x_t or self.input.columns(kept.x, g), Extent(outputs, inputs, tokens))

    def layer_gradients(self, g: Operand, kept: Kept, x_t: Float8 | None = None) -> Trainable:
        """The bias's dtype is explicit, since the compiler traces this pass under autocast and eager code does not."""
        own, seen = self.steps.options, g.seen
        if seen is None and own.probed and own.module:  # grad_output has no state, or was not cast
            known = kept.w.seen if kept.x.seen is None else kept.x.seen
            seen = None if known is None else probe.encode_all(known, kept.x.seen, kept.w.seen, None)
        grad_weight = self.grad_weight(g, kept, x_t) if own.grad_weight else None
        return Trainable(grad_weight, need(g.source).x.sum(0, dtype=own.dtype) if own.grad_bias else None, seen)

    def input_gradients(self, grad: Tensor | None, kept: Kept) -> tuple[Tensor | None, Tensor | None]:
        """Those of `x` and the gain, from that of the producer's result."""
        return rms_norm.backward(grad, need(kept.x.source)) if self.normed and grad is not None else (grad, None)

    def borrowed(self, kept: Kept) -> list[Tensor | None]:
        return [*(kept.x.source or ()), kept.w.source and kept.w.source.x]
