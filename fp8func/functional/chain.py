"""Two stages chained through an activation, which goes straight to float8, as does its gradient.

Only what the activation is computed from is held. The first stage has one layer, or two for gate and up.
"""

from collections.abc import Sequence

from torch import Tensor

from fp8func import ops
from fp8func.functional.call import Call, Gradients, Options, Renewed, Trainable
from fp8func.functional.project import Kept, Project
from fp8func.functional.steps import bind_cast
from fp8func.ops import Amaxes, Float8, Operand, Operators, Source, gated, need
from fp8func.ops.library import CastCall
from fp8func.ops.producers import activated
from fp8func.recipe import TENSOR


class MLP:
    def __init__(self, options: Options, operators: Operators) -> None:
        self.options, self.operators, self.differentiable = options, operators, options.differentiable
        *first, last = options.layers
        self.up = Project(options._replace(layers=tuple(first), activation=""), operators)
        producer = "merged" if options.merged else "activated"
        inner = dict(x_dtype=options.dtype, grad_input=self.up.differentiable, producer=producer, eps=0.0)
        self.down = Project(options._replace(layers=(last,), **inner), operators)  # type: ignore[arg-type]
        specs = [steps.grad_spec._replace(activation=options.activation) for steps in self.up.steps]
        tensorwise = specs[0].rule.block == TENSOR
        # A bias's gradient needs the values themselves; and one scale must serve both halves of a merged gradient.
        self.fuses = not any(own.grad_bias for own in first) and (tensorwise or not options.merged)
        writes = specs[0].rows or specs[0].columns
        hidden, producer = self.down.input.spec.rule, "weighted" if options.routing else producer
        self.recasts = self.fuses and writes and tensorwise and last.grad_weight and hidden.block == TENSOR
        gate = specs[0]._replace(producer=producer + "_grad", hidden=hidden.format * self.recasts)
        if options.merged:  # in one layout, so that the other need not exist beside the activation's cotangent
            gate = gate._replace(rows=writes, columns=False)
        self.specs = [gate, *(up._replace(producer="activated") for up in specs[1:])]
        self.casts = [bind_cast(spec, operators) for spec in self.specs]
        self.is_gated = len(specs) == 2 and specs[0] == specs[1] and not options.routing and gated.suits(gate)

    def forward(self, call: Call, picks: Tensor | None = None) -> tuple[list[Tensor], list[Renewed], tuple[Kept, Kept]]:
        inner, first, up = self.up.project(Source(call.x, call.gain, picks=picks), call.layers[:-1])
        outputs, second, down = self.down.project(
            Source(inner[0], up=inner[1] if inner[1:] else None), call.layers[-1:]
        )
        return outputs, first + second, (up, down)

    def _inner_gradients(self, source: Source, kept: Kept) -> list[Operand]:
        """The first stage's grad_outputs, cast."""
        if not self.fuses:
            grads = activated.gradients(source, self.options.activation, self.options.merged)
            return [self.up.cast_gradient(i, Source(grad), kept) for i, grad in enumerate(grads)]
        parts = zip(self.specs, (source, Source(source.x, up=source.grad)), kept.layers, strict=False)
        calls = [CastCall(spec, own, held.grad_output, Amaxes(kept.x.seen, held.w.seen)) for spec, own, held in parts]
        if self.is_gated:
            operands = gated.cast(*calls)
        else:
            operands = [cast(*call[1:]) for cast, call in zip(self.casts, calls, strict=True)]
        return [operand._replace(source=None) for operand in operands]

    def backward(
        self,
        grads: Sequence[Tensor | None],
        kept: tuple[Kept, Kept],
        picks: Tensor | None = None,
        factors: Tensor | None = None,
    ) -> Gradients:
        """Each large tensor is dropped as soon as it can be. `factors` multiply the picked rows of grad_output."""
        up, down = kept
        outer, inner = self.down.cast_gradient(0, Source(need(grads[0]), picks=picks, weight=factors), down), []
        grad_weights = None
        if self.up.differentiable:
            source = need(down.x.source)._replace(hidden_scale=down.x.scale if self.recasts else None)
            source = source._replace(grad=self.down.grad_input(0, outer, down, None))
            inner = self._inner_gradients(source, up)
            if source.weight is not None and (grad_weights := inner[0].sums) is None:
                grad_weights = activated.weight_gradient(source, self.options.activation)
            del source
        if self.recasts:
            hidden, inner[0] = Float8(need(inner[0].byproduct), need(down.x.scale)), inner[0]._replace(byproduct=None)
        last = self.down.layer_gradients(
            0, outer, down, hidden if self.recasts else self.down.input_columns(0, outer, down)
        )
        outer = hidden = None  # type: ignore[assignment]
        grad_x, x_t, layers = None, None, [Trainable()] * len(up.layers)
        for i in range(len(inner)):
            g = inner.pop(0)
            grad_x = self.up.grad_input(i, g, up, grad_x)
            if g.columns is None and self.up.steps[i].grad_weight is not None:
                g = g._replace(rows=None, columns=ops.transpose(need(g.rows), self.up.input.spec.emulate))
            x_t = x_t or self.up.input_columns(i, g, up)
            layers[i] = self.up.layer_gradients(i, g, up, x_t)
        g = x_t = None  # type: ignore[assignment]
        grad_x, grad_gain = self.up.input_gradients(grad_x, up)
        return Gradients(grad_x, grad_gain if grad_weights is None else grad_weights, [*layers, last])

    def borrowed(self, kept: tuple[Kept, Kept]) -> list[Tensor | None]:
        return self.up.borrowed(kept[0]) + self.down.borrowed(kept[1])
