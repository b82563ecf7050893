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

from fp8func import tracing
from fp8func.ops import Amaxes, CastCall, CastSpec, Extent, Float8, Operand, Scales, Source, probe, required
from fp8func.ops.casts.producers import PRODUCERS
from fp8func.ops.casts.producers.gathered import gather
from fp8func.stages.call import Call, Gradients, Layer, Options, Renewed, Trainable
from fp8func.stages.operands import LayerWork, cast_call, record, run_cast, shared_input
from fp8func.stages.stage import PLAIN, Grads, Operators, Stage


class SavedLayer(NamedTuple):
    w: Operand
    grad_output: Scales
    outputs: int  # features
    inputs: int


class SavedLinear(NamedTuple):
    x: Operand
    layers: list[SavedLayer]


class Linear(Stage[SavedLinear]):
    """A prologue, one cast of its result, and the layers that read that. Their outputs need not all be used."""

    def __init__(self, options: Options, operators: Operators = PLAIN) -> None:
        super().__init__(options)
        self.operators = operators
        self.layers = [LayerWork(options, layer, operators) for layer in options.layers]
        self.input = shared_input(options, self.layers, operators)

    def forward(self, call: Call, picks: Tensor | None = None) -> tuple[list[Tensor], list[Renewed], SavedLinear]:
        return self.project(Source(call.x, call.gain, picks=picks), call.layers)

    def project(self, source: Source, layers: Sequence[Layer]) -> tuple[list[Tensor], list[Renewed], SavedLinear]:
        x = self.input.cast(source, layers[0].state.input)
        outputs, renewed, saved = [], [], []
        for work, layer in zip(self.layers, layers, strict=True):
            w = layer.cast or work.weight.cast(Source(layer.weight), layer.state.weight)
            outputs.append(self._output(work, layer, x, w))
            renewed.append(Renewed(self._renewed_input(x, layer), w.renewed))
            saved.append(SavedLayer(work.weight.to_save(w), layer.state.grad_output, *layer.weight.shape[-2:]))
        return outputs, renewed, SavedLinear(self.input.to_save(x), saved)

    def _output(self, work: LayerWork, layer: Layer, x: Operand, w: Operand) -> Tensor:
        dtype, source = self.options.dtype, required(x.source)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        if work.output is None:
            return self.operators.exact(gather(source).to(dtype), layer.weight.to(dtype), bias, dtype)
        extent = Extent(source.shape[0], *layer.weight.shape[-2:])
        return self.operators.matmul(work.output, required(x.rows), required(w.rows), extent, bias)

    def _renewed_input(self, x: Operand, layer: Layer) -> Scales | None:
        """Each of several layers records the amax in its own state."""
        if len(self.layers) == 1 or self.options.layers[0].module or x.seen is None:
            return x.renewed
        return record(x.seen, self.input.spec.rule, layer.state.input, self.input.spec.emulate)

    def recast_input(self, saved: SavedLinear) -> SavedLinear:
        return saved._replace(x=self.input.with_fusable_columns(saved.x))

    def products(
        self, grads: Grads, saved: SavedLinear, totals: Sequence[Trainable], picks: Tensor | None = None
    ) -> Gradients:
        grad_x, x_columns, scale = None, None, None
        layers = [Trainable()] * len(grads)
        for i, grad in enumerate(grads):
            if grad is not None:
                source = Source(grad, picks=picks)
                g = self.cast_gradient(i, source, saved, totals[i])
                x_columns = x_columns or self.input_columns(i, g, saved)
                layers[i] = self.layer_gradients(i, g, source.shape[0], saved, x_columns, totals[i])
                grad_x = self.grad_input(i, g, source.shape[0], saved, grad_x)
                scale = g.scale
        return Gradients(grad_x, None, layers, scale)

    def through_prologue(self, gradients: Gradients, saved: SavedLinear) -> Gradients:
        backward = PRODUCERS[self.options.producer].backward
        if backward is None or gradients.x is None:
            return gradients
        grad_x, grad_gain = backward(gradients.x, required(saved.x.source), self.input.spec.emulate)
        return gradients._replace(x=grad_x, gain=grad_gain)

    def backward_flops(self, tokens: int, saved: SavedLinear) -> int:
        gemms = [self.options.grad_input + layer.grad_weight for layer in self.options.layers]
        return sum(2 * tokens * each.outputs * each.inputs * gemms[i] for i, each in enumerate(saved.layers))

    def gradient_call(self, i: int, spec: CastSpec, source: Source, saved: SavedLinear, total: Trainable) -> CastCall:
        """The cast of a layer's grad_output also reports what the forward pass measured."""
        layer = saved.layers[i]
        return cast_call(spec, source, layer.grad_output, Amaxes(saved.x.seen, layer.w.seen, total.probe))

    def cast_gradient(self, i: int, source: Source, saved: SavedLinear, total: Trainable) -> Operand:
        return run_cast(self.operators, self.gradient_call(i, self.layers[i].grad_output, source, saved, total))

    def input_columns(self, i: int, g: Operand, saved: SavedLinear) -> Float8 | None:
        return None if self.layers[i].grad_weight is None else self.input.columns(saved.x, g)

    def grad_input(self, i: int, g: Operand, tokens: int, saved: SavedLinear, addend: Tensor | None) -> Tensor | None:
        work, layer = self.layers[i], saved.layers[i]
        if work.grad_input is not None:
            w_columns, extent = work.weight.columns(layer.w, g), Extent(tokens, layer.inputs, layer.outputs)
            return self.operators.matmul(work.grad_input, required(g.rows), w_columns, extent, None, addend)
        if not self.options.grad_input:
            return None
        grad = gather(required(g.source))
        return self.operators.exact(grad, required(layer.w.source).x.to(grad.dtype).mT, None, self.options.x_dtype)

    def layer_gradients(
        self, i: int, g: Operand, tokens: int, saved: SavedLinear, x_columns: Float8 | None, total: Trainable
    ) -> Trainable:
        work, layer = self.layers[i], saved.layers[i]
        grad_weight, grad_bias = None, None
        if work.grad_weight is not None:
            operands = required(g.columns), required(x_columns), Extent(layer.outputs, layer.inputs, tokens)
            product = self.operators.matmul(work.grad_weight, *operands, None, total.weight)
            grad_weight = product if total.weight is None else None
        elif work.options.grad_weight:
            grad, x = gather(required(g.source)), gather(required(saved.x.source))
            grad_weight = self.operators.exact(grad.mT, x.to(grad.dtype).mT, None, work.options.dtype)
        if work.options.grad_bias:
            grad_bias = self.operators.sum_tokens(required(g.source), work.options.dtype)
        return Trainable(grad_weight, grad_bias, self._amaxes(i, g, saved))

    def _amaxes(self, i: int, g: Operand, saved: SavedLinear) -> Tensor | None:
        """The probe's gradient. A module's forward pass has amaxes to report even if grad_output's cast has none."""
        work, x_amax, w_amax = self.layers[i], saved.x.seen, saved.layers[i].w.seen
        is_reported = work.recipe.grad_output.kind == "delayed" and g.scale is not None
        if is_reported or not (work.options.probed and work.options.module) or (x_amax is None and w_amax is None):
            return g.seen
        return _forward_amaxes(x_amax, w_amax)


@tracing.step(lambda *_: tracing.dense((3, probe.BUCKETS)))
def _forward_amaxes(x_amax: Tensor | None, w_amax: Tensor | None) -> Tensor:
    return probe.encode_all(required(w_amax if x_amax is None else x_amax), x_amax, w_amax, None)
