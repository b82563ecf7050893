"""Two linear stages chained through an activation, which goes straight to float8, as does its gradient.

Only what the activation is computed from is saved. The first stage has one layer, or two for gate and up.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8func import ops
from fp8func.ops import CastSpec, Float8, Source, required
from fp8func.ops.casts.producers import activated
from fp8func.ops.casts.unquantized import produce, produce_with_sums
from fp8func.ops.spec import alignment
from fp8func.recipe import ROW, TENSOR
from fp8func.stages.call import AdapterGrads, Call, Gradients, Options, Renewed, Trainable
from fp8func.stages.linear import ByLayer, Linear, SavedLinear, cast_weights
from fp8func.stages.operands import run_cast
from fp8func.stages.stage import PLAIN, Grads, Operators, Stage

# For experts, the producer of an activation's gradient also gives that of each row's weight.
_WEIGHTED_GRADIENTS = {"merged": "weighted_grad", "activated": "ungated_grad", "clamped": "clamped_grad"}
# Those of a merged one whose cast has a scale for each row or block.
_WEIGHTED_BY_BLOCK = {ROW: "weighted_grad", (1, 128): "weighted_blocks_grad"}


def _activation_producer(options: Options) -> str:
    if not options.merged:
        return "activated"
    return "clamped" if options.limit is not None else "flipped" if options.gate_last else "merged"


class SavedMLP(NamedTuple):
    up: SavedLinear
    down: SavedLinear


class MLP(Stage[SavedMLP]):
    def __init__(self, options: Options, operators: Operators = PLAIN) -> None:
        super().__init__(options)
        self.operators = operators
        *first, last = options.layers
        self.up = Linear(options._replace(layers=tuple(first), activation="", limit=None), operators)
        producer = _activation_producer(options)
        inner = options._replace(x_dtype=options.dtype, grad_input=self.up.differentiable, producer=producer, eps=0.0)
        self.down = Linear(inner._replace(layers=(last,)), operators)

        gate = self.up.layers[0].grad_output
        is_tensorwise = gate.rule.block == TENSOR
        # Whether the activation's backward pass is part of the casts of its results. An adapter, and a bias's
        # gradient that no cast sums, need the values themselves. Only a tensorwise cast takes both halves of a merged
        # gradient, or writes the sums of experts; but see `_weighted_spec`.
        needs_values = any(work.options.grad_bias and not work.grad_output.column_sums for work in self.up.layers)
        needs_values = needs_values or any(layer.adapted for layer in first) or producer == "clamped"
        self.fuses_backward = not needs_values and (is_tensorwise or not (options.merged or options.routing))
        # Whether that pass also casts the activation again, for the last layer's weight.
        both_tensorwise = is_tensorwise and self.down.input.spec.rule.block == TENSOR
        self.casts_hidden = self.fuses_backward and (gate.rows or gate.columns) and both_tensorwise and last.grad_weight
        self.gradient_specs = self._gradient_specs(
            _WEIGHTED_GRADIENTS[producer] if options.routing else producer + "_grad"
        )
        is_weighted = bool(options.routing) and producer == "merged" and not needs_values
        self.weighted_spec = self._weighted_spec() if is_weighted else None
        # Only a predicted scale lets the pass that measures two gradients also cast them.
        specs = [work.grad_output._replace(column_sums=gate.column_sums) for work in self.up.layers]
        is_pair = specs == [gate, gate] and not options.routing
        self.casts_pair = is_pair and gate.rule.kind == "delayed" and gate.rows and gate.columns

    def _gradient_specs(self, producer: str) -> list[CastSpec]:
        """The casts of the first stage's grad_outputs, from the activation's cotangent."""
        gate, *ups = (layer.grad_output._replace(activation=self.options.activation) for layer in self.up.layers)
        hidden_format = self.down.input.spec.rule.format if self.casts_hidden else ""
        gate = gate._replace(producer=producer, hidden=hidden_format, cap=self.options.limit)
        if self.options.merged or self.options.routing:
            # In one layout, so that the other need not exist beside the activation's cotangent.
            gate = gate._replace(rows=gate.rows or gate.columns, columns=False)
        return [gate, *(up._replace(producer="activated") for up in ups)]

    def _weighted_spec(self) -> CastSpec | None:
        """For experts with scales for rows or blocks: one cast for the activation's gradient and the activation."""
        spec = self.up.layers[0].grad_output
        if not (spec.rows and spec.rule.block in _WEIGHTED_BY_BLOCK):
            return None
        casts_hidden = self.down.input.needs_columns and self.down.input.spec.rule == spec.rule
        producer, hidden = _WEIGHTED_BY_BLOCK[spec.rule.block], spec.rule.format if casts_hidden else ""
        return spec._replace(producer=producer, activation=self.options.activation, hidden=hidden)

    def forward(self, call: Call, picks: Tensor | None = None) -> tuple[list[Tensor], list[Renewed], SavedMLP]:
        *first_weights, last_weight = cast_weights(self.up.layers + self.down.layers, call.layers)
        source = call.source(picks)
        inner, first_renewed, up = self.up.project(source, call.layers[:-1], first_weights, call.adapters[:-1])
        del first_weights  # as large as the weights, for experts
        hidden = Source(inner[0], up=inner[1] if inner[1:] else None)
        outputs, last_renewed, down = self.down.project(hidden, call.layers[-1:], [last_weight], call.adapters[-1:])
        return outputs, first_renewed + last_renewed, SavedMLP(up, down)

    def recast_input(self, saved: SavedMLP) -> SavedMLP:
        return saved._replace(up=self.up.recast_input(saved.up))

    def through_prologue(self, gradients: Gradients, saved: SavedMLP) -> Gradients:
        return self.up.through_prologue(gradients, saved.up)

    def backward_flops(self, tokens: int, saved: SavedMLP) -> int:
        return self.up.backward_flops(tokens, saved.up) + self.down.backward_flops(tokens, saved.down)

    def products(
        self,
        grads: Grads,
        saved: SavedMLP,
        totals: Sequence[Trainable],
        picks: Tensor | None = None,
        factors: Tensor | None = None,
    ) -> Gradients:
        """`factors` multiply the picked rows of grad_output."""
        source = Source(required(grads[0]), picks=picks, weight=factors)
        tokens = source.shape[0]
        inner, last = self._through_last_layer(source, saved, totals)
        if not inner:
            adapters = (AdapterGrads(),) * len(saved.up.adapters) + last.adapters
            return Gradients(None, None, [Trainable()] * len(self.up.layers) + last.layers, adapters=adapters)
        grad_x, adapters = self.up.through_adapters(inner, saved.up, self.up.grad_input(inner, tokens, saved.up))
        if inner[0].columns is None and self.up.layers[0].grad_weight is not None:
            columns = ops.transpose(required(inner[0].rows), self.up.input.spec.emulate)
            inner[0] = inner[0]._replace(rows=None, columns=columns)
        layers = self.up.layer_gradients(inner, tokens, saved.up, totals)
        return Gradients(grad_x, last.gain, layers + last.layers, adapters=adapters + last.adapters)

    def _through_last_layer(
        self, source: Source, saved: SavedMLP, totals: Sequence[Trainable]
    ) -> tuple[ByLayer, Gradients]:
        """The first stage's grad_outputs, cast; and the last layer's gradients, with experts' weights as the gain."""
        down, tokens = saved.down, source.shape[0]
        outer = self.down.cast_gradients({0: source}, down, totals[-1:])
        inner: ByLayer = {}
        grad_weights = None
        grad_hidden, adapters = self.down.through_adapters(outer, down, self.down.grad_input(outer, tokens, down))
        if self.up.differentiable:
            inner, grad_weights = self._through_activation(grad_hidden, saved, totals)
        del grad_hidden
        if inner and inner[0].byproduct is not None:
            scale = down.x.scale if self.casts_hidden else inner[0].byproduct_scale
            down = down._replace(x=down.x._replace(columns=Float8(inner[0].byproduct, required(scale))))
            inner[0] = inner[0]._replace(byproduct=None, byproduct_scale=None)
        layers = self.down.layer_gradients(outer, tokens, down, totals[-1:])
        return inner, Gradients(None, grad_weights, layers, adapters=adapters)

    def _through_activation(
        self, grad: Tensor | None, saved: SavedMLP, totals: Sequence[Trainable]
    ) -> tuple[ByLayer, Tensor | None]:
        hidden = saved.down.x
        source = required(hidden.source)._replace(grad=grad, hidden_scale=hidden.scale if self.casts_hidden else None)
        spec = self.weighted_spec
        if spec is not None and source.x.shape[1] % (2 * alignment(spec.rule.block)) == 0:  # no block spans both halves
            cast = self.operators.cast(spec, source)
            return {0: cast._replace(source=None)}, cast.sums
        if self.options.routing and not self.fuses_backward:
            values, sums = produce_with_sums(self.gradient_specs[0], source, self.options.dtype)
            return self.up.cast_gradients({0: Source(values)}, saved.up, totals), sums
        inner = self._cast_inner_gradients(source, saved.up, totals)
        return inner, inner[0].sums

    def _inner_gradients(self, sources: Sequence[Source]) -> Sequence[Tensor]:
        """In high precision."""
        if self.options.merged:
            return activated.gradients(sources[0], self.options.activation, True, self.options.gate_last)
        return [produce(spec, sources[i], self.options.dtype) for i, spec in enumerate(self.gradient_specs)]

    def _cast_inner_gradients(self, source: Source, saved: SavedLinear, totals: Sequence[Trainable]) -> ByLayer:
        sources = source, Source(source.x, up=source.grad)
        if not self.fuses_backward:
            grads = self._inner_gradients(sources)
            return self.up.cast_gradients(dict(enumerate(map(Source, grads))), saved, totals)
        calls = [
            self.up.gradient_call(i, spec, sources[i], saved, totals[i]) for i, spec in enumerate(self.gradient_specs)
        ]
        casts = ops.cast_gated(*calls) if self.casts_pair else [run_cast(self.operators, call) for call in calls]
        return {i: cast._replace(source=None) for i, cast in enumerate(casts)}
