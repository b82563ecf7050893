"""The mathematics of float8 linear layers on one input: three casts and three GEMMs.

    output      = input         @ weight.T
    grad_input  = grad_output   @ weight
    grad_weight = grad_output.T @ input

A float8 GEMM contracts the last axis of both operands, so each operand is needed in two layouts, and one pass
writes both. Derivatives are straight-through: a cast counts as the identity.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8func import tracing
from fp8func.ops import Amaxes, CastCall, CastSpec, Extent, Operand, Product, Scales, Source, probe, required
from fp8func.ops.casts.producers import PRODUCERS
from fp8func.ops.casts.producers.gathered import gather
from fp8func.stages import adapters as lora
from fp8func.stages.call import AdapterGrads, Adapters, Call, Gradients, Layer, Options, Renewed, Trainable
from fp8func.stages.operands import (
    LayerWork,
    cast_call,
    record,
    run_cast,
    run_products,
    shared_input,
    sum_products,
)
from fp8func.stages.stage import PLAIN, Grads, Operators, Stage


class SavedLayer(NamedTuple):
    w: Operand
    grad_output: Scales
    outputs: int  # the number of output features
    inputs: int


class SavedLinear(NamedTuple):
    x: Operand
    layers: list[SavedLayer]
    adapters: tuple[lora.SavedAdapter | None, ...] = ()


ByLayer = dict[int, Operand]  # the casts of grad_output by layer. A layer whose output was not used has none.


def cast_weights(works: Sequence[LayerWork], layers: Sequence[Layer]) -> list[Operand]:
    """Each layer's weight, cast now unless it is cast already."""
    pairs = zip(works, layers, strict=True)
    return [layer.cast or work.weight.cast(Source(layer.weight), layer.state.weight) for work, layer in pairs]


class Linear(Stage[SavedLinear]):
    """A prologue, one cast of its result, and the layers that read the cast. Some outputs may get no gradient."""

    def __init__(self, options: Options, operators: Operators = PLAIN) -> None:
        super().__init__(options)
        self.operators = operators
        self.layers = [LayerWork(options, layer, operators) for layer in options.layers]
        self.input = shared_input(options, self.layers, operators)

    def forward(self, call: Call, picks: Tensor | None = None) -> tuple[list[Tensor], list[Renewed], SavedLinear]:
        weights = cast_weights(self.layers, call.layers)
        return self.project(call.source(picks), call.layers, weights, call.adapters, call.cast)

    def project(
        self,
        source: Source,
        layers: Sequence[Layer],
        weights: Sequence[Operand],
        adapters: Adapters,
        cast: Operand | None = None,
    ) -> tuple[list[Tensor], list[Renewed], SavedLinear]:
        """The forward pass with weights that are cast already. `cast` is the input's cast, if that exists too."""
        x = self.input.cast(source, layers[0].state.input) if cast is None else cast._replace(source=source)
        renewed, saved = [], []
        for work, layer, w in zip(self.layers, layers, weights, strict=True):
            renewed.append(Renewed(self._renewed_input(x, layer), w.renewed))
            saved.append(SavedLayer(work.weight.to_save(w), layer.state.grad_output, *layer.weight.shape[-2:]))
        outputs, saved_x = self._outputs(x, layers, weights), self.input.to_save(x)
        outputs, saved_adapters = lora.forward(self.options, adapters, self._input_values(saved_x), outputs)
        return outputs, renewed, SavedLinear(saved_x, saved, saved_adapters)

    def _input_values(self, saved: Operand) -> lora.Matrix:
        return functools.partial(self.input.values, saved.source)  # type: ignore[arg-type]

    def _outputs(self, x: Operand, layers: Sequence[Layer], weights: Sequence[Operand]) -> list[Tensor]:
        dtype, source = self.options.dtype, required(x.source)
        biases = [None if layer.bias is None else layer.bias.to(dtype) for layer in layers]
        if self.layers[0].output is None:  # a layer with a GEMM in high precision has a stage to itself
            return [self.operators.exact(gather(source).to(dtype), layers[0].weight.to(dtype), biases[0], dtype)]
        products = [
            Product(required(x.rows), required(w.rows), Extent(source.shape[0], *layer.weight.shape[-2:]), bias)
            for layer, w, bias in zip(layers, weights, biases, strict=True)
        ]
        return run_products(self.operators, [work.output for work in self.layers], products)

    def _renewed_input(self, x: Operand, layer: Layer) -> Scales | None:
        """A layer's new state for its input. If layers share the cast, each records the amax separately."""
        if self.options.layers[0].module or x.seen is None:
            return x.renewed
        return record(x.seen, self.input.spec.rule, layer.state.input, self.input.spec.emulate)

    def recast_input(self, saved: SavedLinear) -> SavedLinear:
        return saved._replace(x=self.input.with_fusable_columns(saved.x))

    def products(
        self, grads: Grads, saved: SavedLinear, totals: Sequence[Trainable], picks: Tensor | None = None
    ) -> Gradients:
        sources = {i: Source(grad, picks=picks) for i, grad in enumerate(grads) if grad is not None}
        tokens = next(iter(sources.values())).shape[0]
        casts = self.cast_gradients(sources, saved, totals)
        grad_x, adapters = self.through_adapters(casts, saved, self.grad_input(casts, tokens, saved))
        layers = self.layer_gradients(casts, tokens, saved, totals)
        return Gradients(grad_x, None, layers, next(iter(casts.values())).scale, adapters=adapters)

    def through_adapters(
        self, casts: ByLayer, saved: SavedLinear, grad_x: Tensor | None
    ) -> tuple[Tensor | None, tuple[AdapterGrads, ...]]:
        """The input's gradient with the adapters' share, and their own gradients."""
        grad_outputs = {i: required(g.source).x for i, g in casts.items() if self.options.layers[i].adapted}
        return lora.backward(self.options, saved.adapters, self._input_values(saved.x), grad_outputs, grad_x)

    def through_prologue(self, gradients: Gradients, saved: SavedLinear) -> Gradients:
        backward = PRODUCERS[self.options.producer].backward
        if backward is None or gradients.x is None:
            return gradients
        grad_x, grad_gain, grad_shift = backward(gradients.x, required(saved.x.source), self.input.spec.emulate)
        return gradients._replace(x=grad_x, gain=grad_gain, shift=grad_shift)

    def backward_flops(self, tokens: int, saved: SavedLinear) -> int:
        gemms = [self.options.grad_input + layer.grad_weight for layer in self.options.layers]
        return sum(2 * tokens * each.outputs * each.inputs * gemms[i] for i, each in enumerate(saved.layers))

    def gradient_call(self, i: int, spec: CastSpec, source: Source, saved: SavedLinear, total: Trainable) -> CastCall:
        """The cast of layer `i`'s grad_output. It also reports the amaxes that the forward pass measured."""
        layer = saved.layers[i]
        return cast_call(spec, source, layer.grad_output, Amaxes(saved.x.seen, layer.w.seen, total.probe))

    def cast_gradients(self, sources: dict[int, Source], saved: SavedLinear, totals: Sequence[Trainable]) -> ByLayer:
        calls = [self.gradient_call(i, self.layers[i].grad_output, sources[i], saved, totals[i]) for i in sources]
        return {i: run_cast(self.operators, call) for i, call in zip(sources, calls, strict=True)}

    def grad_input(self, casts: ByLayer, tokens: int, saved: SavedLinear) -> Tensor | None:
        if not self.options.grad_input:
            return None
        works, layers = [self.layers[i] for i in casts], [saved.layers[i] for i in casts]
        first = next(iter(casts.values()))
        if works[0].grad_input is None:
            grad = gather(required(first.source))
            weight = required(layers[0].w.source).x.to(grad.dtype)
            return self.operators.exact(grad, weight.mT, None, self.options.x_dtype)
        weights = [work.weight.columns(layer.w, first) for work, layer in zip(works, layers, strict=True)]
        products = [
            Product(required(g.rows), w, Extent(tokens, layer.inputs, layer.outputs))
            for g, w, layer in zip(casts.values(), weights, layers, strict=True)
        ]
        return sum_products(self.operators, [work.grad_input for work in works], products)

    def layer_gradients(
        self, casts: ByLayer, tokens: int, saved: SavedLinear, totals: Sequence[Trainable]
    ) -> list[Trainable]:
        gradients, weights = [Trainable()] * len(self.layers), self._grad_weights(casts, tokens, saved, totals)
        for i, g in casts.items():
            options, bias = self.layers[i].options, g.column_sums
            if options.grad_bias and bias is None:
                bias = self.operators.sum_tokens(required(g.source), options.dtype)
            gradients[i] = Trainable(weights.get(i), bias, self._amaxes(i, g, saved))
        return gradients

    def _grad_weights(
        self, casts: ByLayer, tokens: int, saved: SavedLinear, totals: Sequence[Trainable]
    ) -> dict[int, Tensor]:
        """The weights' gradients by layer, without those that were added to their totals."""
        trained = [i for i in casts if self.layers[i].options.grad_weight]
        if not trained:
            return {}
        first = casts[trained[0]]
        if self.layers[trained[0]].grad_weight is None:
            grad, x = gather(required(first.source)), gather(required(saved.x.source))
            return {0: self.operators.exact(grad.mT, x.to(grad.dtype).mT, None, self.layers[0].options.dtype)}
        x_columns = self.input.columns(saved.x, first)
        products = []
        for i in trained:
            extent = Extent(saved.layers[i].outputs, saved.layers[i].inputs, tokens)
            products.append(Product(required(casts[i].columns), x_columns, extent, None, totals[i].weight))
        grads = run_products(self.operators, [self.layers[i].grad_weight for i in trained], products)
        return {i: grad for i, grad in zip(trained, grads, strict=True) if totals[i].weight is None}

    def _amaxes(self, i: int, g: Operand, saved: SavedLinear) -> Tensor | None:
        """The probe's gradient. A module must report its forward amaxes even if grad_output's cast reports none."""
        work, x_amax, w_amax = self.layers[i], saved.x.seen, saved.layers[i].w.seen
        is_reported = work.recipe.grad_output.kind == "delayed" and g.scale is not None
        if is_reported or not (work.options.probed and work.options.module) or (x_amax is None and w_amax is None):
            return g.seen
        return _forward_amaxes(x_amax, w_amax)


@tracing.step(lambda *_: tracing.dense((3, probe.BUCKETS)))
def _forward_amaxes(x_amax: Tensor | None, w_amax: Tensor | None) -> Tensor:
    return probe.encode_all(required(w_amax if x_amax is None else x_amax), x_amax, w_amax, None)
