"""The backward pass of an MLP's activation, which ends in the casts of the first layers' grad_outputs.

Where it can, the cast itself computes the activation's gradient, which is then never stored in high precision.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from fp8func import ops
from fp8func.ops import CastSpec, Float8, Operand, Source, required
from fp8func.ops.casts.producers import PRODUCERS, activated
from fp8func.ops.casts.unquantized import produce, produce_with_sums
from fp8func.ops.spec import alignment
from fp8func.recipe import TENSOR
from fp8func.stages.call import Options, Trainable
from fp8func.stages.linear import ByLayer, Linear, SavedLinear
from fp8func.stages.operands import run_cast


class ActivationBackward:
    """For the activation between the stages `up` and `down`. The activation's result is called `hidden`."""

    def __init__(self, options: Options, up: Linear, down: Linear) -> None:
        self.options, self.up, self.down = options, up, down
        self.producers = required(PRODUCERS[down.options.producer].gradients)
        self.gate = up.layers[0].grad_output  # the cast of the first layer's grad_output

    @functools.cached_property
    def _needs_values(self) -> bool:
        """Whether the gradient must be stored: for an adapter, or for a bias's gradient that no cast sums."""
        sums_apart = any(work.options.grad_bias and not work.grad_output.column_sums for work in self.up.layers)
        has_adapter = any(layer.adapted for layer in self.up.options.layers)
        return sums_apart or has_adapter or self.producers.is_stored

    @functools.cached_property
    def _is_fused(self) -> bool:
        """Whether the ordinary cast kernels compute the gradient on their way.

        Only the tensorwise ones take both halves of a merged gradient, or write the sums that experts need.
        """
        needs_tensorwise = self.options.merged or self.options.routing
        return not self._needs_values and (self.gate.rule.block == TENSOR or not needs_tensorwise)

    @functools.cached_property
    def _casts_hidden(self) -> bool:
        """Whether such a cast also casts the activation again, for the gradient of the last layer's weight."""
        is_cast = self.gate.rows or self.gate.columns
        is_tensorwise = self.gate.rule.block == self.down.input.spec.rule.block == TENSOR
        return self._is_fused and is_cast and is_tensorwise and self.down.options.layers[0].grad_weight

    @functools.cached_property
    def _casts_pair(self) -> bool:
        """Whether one pass casts the gradients of both gate and up. It can only do so with predicted scales."""
        gate = self.gate
        specs = [work.grad_output._replace(column_sums=gate.column_sums) for work in self.up.layers]
        is_pair = specs == [gate, gate] and not self.options.routing
        return is_pair and gate.rule.kind == "delayed" and gate.rows and gate.columns

    @functools.cached_property
    def _specs(self) -> list[CastSpec]:
        """The casts of the first layers' grad_outputs, each with the producer that computes its matrix."""
        options = self.options
        gate, *ups = (work.grad_output._replace(activation=options.activation) for work in self.up.layers)
        producer = self.producers.weighted if options.routing else self.producers.plain
        hidden_format = self.down.input.spec.rule.format if self._casts_hidden else ""
        gate = gate._replace(producer=producer, hidden=hidden_format, cap=options.limit)
        if options.merged or options.routing:
            # Only the rows are cast now. They are transposed later, when the activation's cotangent has been freed.
            gate = gate._replace(rows=gate.rows or gate.columns, columns=False)
        # The gradient of a separate up is the activation of the gate times the cotangent, which is a forward pass.
        return [gate, *(up._replace(producer=self.down.options.producer) for up in ups)]

    def _weighted_spec(self, x: Tensor) -> CastSpec | None:
        """The cast by the kernels of `casts/weighted.py`, which serve rowwise and blockwise experts; or None."""
        spec, hidden = self.gate, self.down.input
        producer = self.producers.weighted_by_block.get(spec.rule.block)
        if producer is None or not self.options.routing or not spec.rows or self._needs_values:
            return None
        if x.shape[1] % (2 * alignment(spec.rule.block)) != 0:  # a block would span both gate and up
            return None
        hidden_format = spec.rule.format if hidden.needs_columns and hidden.spec.rule == spec.rule else ""
        return spec._replace(producer=producer, activation=self.options.activation, hidden=hidden_format)

    def cast_gradients(
        self, grad: Tensor | None, hidden: Operand, saved: SavedLinear, totals: Sequence[Trainable]
    ) -> tuple[ByLayer, Tensor | None]:
        """The casts of the first layers' grad_outputs; and for experts, the sums for the routing weights' gradient.

        `grad` is the activation's cotangent. `hidden` is what `down` saved of its input, and `saved` what `up` saved.
        """
        hidden_scale = hidden.scale if self._casts_hidden else None
        source = required(hidden.source)._replace(grad=grad, hidden_scale=hidden_scale)
        if (spec := self._weighted_spec(source.x)) is not None:
            cast = self.up.operators.cast(spec, source)
            return {0: cast._replace(source=None)}, cast.sums
        sources = source, Source(source.x, up=source.grad)  # for the gradients of the gate, and of a separate up
        if self._is_fused:
            casts = self._fused_casts(sources, saved, totals)
            return casts, casts[0].sums
        grads, sums = self._stored_gradients(sources)
        return self.up.cast_gradients(dict(enumerate(map(Source, grads))), saved, totals), sums

    def _fused_casts(self, sources: Sequence[Source], saved: SavedLinear, totals: Sequence[Trainable]) -> ByLayer:
        calls = [self.up.gradient_call(i, spec, sources[i], saved, totals[i]) for i, spec in enumerate(self._specs)]
        casts = ops.cast_gated(*calls) if self._casts_pair else [run_cast(self.up.operators, call) for call in calls]
        return {i: cast._replace(source=None) for i, cast in enumerate(casts)}

    def _stored_gradients(self, sources: Sequence[Source]) -> tuple[Sequence[Tensor], Tensor | None]:
        """The first layers' grad_outputs in high precision, and the sums for experts."""
        options = self.options
        if options.routing:
            grad, sums = produce_with_sums(self._specs[0], sources[0], options.dtype)
            return [grad], sums
        if options.merged:
            return activated.gradients(sources[0], options.activation, True, options.gate_last), None
        return [produce(spec, sources[i], options.dtype) for i, spec in enumerate(self._specs)], None

    def hidden_columns(self, gate: Operand, hidden: Operand) -> Float8:
        """The activation's transposed cast, for a cast of the gate's gradient that has it as its by-product."""
        scale = hidden.scale if self._casts_hidden else gate.byproduct_scale
        return Float8(required(gate.byproduct), required(scale))
