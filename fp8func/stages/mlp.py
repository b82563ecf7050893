"""Two linear stages chained through an activation, which goes straight to float8, as does its gradient.

Only what the activation is computed from is saved. The first stage has one layer, or two for gate and up.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8func import ops
from fp8func.ops import Source, required
from fp8func.ops.casts.producers import activation_producer
from fp8func.stages.activation import ActivationBackward
from fp8func.stages.call import AdapterGrads, Call, Gradients, Options, Renewed, Trainable
from fp8func.stages.linear import ByLayer, Linear, SavedLinear, cast_weights
from fp8func.stages.stage import PLAIN, Grads, Operators, Stage


class SavedMLP(NamedTuple):
    up: SavedLinear
    down: SavedLinear


class MLP(Stage[SavedMLP]):
    def __init__(self, options: Options, operators: Operators = PLAIN) -> None:
        super().__init__(options)
        *first, last = options.layers
        self.up = Linear(options._replace(layers=tuple(first), activation="", limit=None), operators)
        producer = activation_producer(options.merged, options.gate_last, options.limit)
        inner = options._replace(x_dtype=options.dtype, grad_input=self.up.differentiable, producer=producer, eps=0.0)
        self.down = Linear(inner._replace(layers=(last,)), operators)
        self.activation = ActivationBackward(options, self.up, self.down)

    def forward(self, call: Call, picks: Tensor | None = None) -> tuple[list[Tensor], list[Renewed], SavedMLP]:
        *first_weights, last_weight = cast_weights(self.up.layers + self.down.layers, call.layers)
        source = call.source(picks)
        inner, first_renewed, up = self.up.project(source, call.layers[:-1], first_weights, call.adapters[:-1])
        del first_weights  # experts' casts are large, so they are freed before the last layer runs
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
        """For experts, `picks` gives each slot's row of grad_output, and `factors` multiply those rows."""
        source = Source(required(grads[0]), picks=picks, weight=factors)
        tokens = source.shape[0]
        inner, last = self._through_last_layer(source, saved, totals)
        if not inner:  # nothing before the last layer needs a gradient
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
        """The casts of the first layers' grad_outputs, and the last layer's gradients.

        For experts, the `gain` of those gradients holds the sums for the routing weights' gradient.
        """
        down, tokens = saved.down, source.shape[0]
        outer = self.down.cast_gradients({0: source}, down, totals[-1:])
        inner: ByLayer = {}
        sums = None
        grad_hidden, adapters = self.down.through_adapters(outer, down, self.down.grad_input(outer, tokens, down))
        if self.up.differentiable:
            inner, sums = self.activation.cast_gradients(grad_hidden, down.x, saved.up, totals)
        del grad_hidden
        if inner and inner[0].byproduct is not None:
            down = down._replace(x=down.x._replace(columns=self.activation.hidden_columns(inner[0], down.x)))
            inner[0] = inner[0]._replace(byproduct=None, byproduct_scale=None)
        layers = self.down.layer_gradients(outer, tokens, down, totals[-1:])
        return inner, Gradients(None, sums, layers, adapters=adapters)
