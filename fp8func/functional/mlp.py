"""Two stages chained through an activation, which goes straight to float8, as does its gradient.

Only what the activation is computed from is held.
"""

from torch import Tensor

from fp8func import ops
from fp8func.functional.call import Call, Gradients, Options, Renewed
from fp8func.functional.project import Kept, Project
from fp8func.functional.steps import bind_cast
from fp8func.ops import Amaxes, Float8, Operators, Source, need


class MLP:
    def __init__(self, options: Options, operators: Operators) -> None:
        self.options, self.operators, self.differentiable = options, operators, options.differentiable
        self.up = Project(options._replace(layers=options.layers[:-1], activation=""), operators)
        self.down = Project(
            options._replace(
                layers=options.layers[-1:],
                x_dtype=options.dtype,
                grad_input=self.differentiable,
                producer="gated",
                eps=0.0,
            ),
            operators,
        )
        # The gradient is written in one layout, so that the other need not exist beside the activation's cotangent.
        hidden = self.down.steps.recipe.input.format if options.layers[-1].grad_weight else ""
        spec = self.up.steps.grad_spec._replace(rows=True, columns=False, producer="gated_grad", hidden=hidden)
        self.cast_inner = bind_cast(spec._replace(activation=options.activation), operators)

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], tuple[Kept, Kept]]:
        (gate_up,), first, up = self.up.forward(call)
        outputs, second, down = self.down.project(Source(gate_up), call.layers[-1])
        return outputs, first + second, (up, down)

    def backward(self, grads: list[Tensor], kept: tuple[Kept, Kept]) -> Gradients:
        up, down = kept
        scale = down.x.scale if self.down.steps.options.grad_weight else None
        outer = self.down.steps.grad_output(Source(grads[0]), down.grad_output, Amaxes(down.x.seen, down.w.seen))
        source = Source(need(down.x.source).x, grad=self.down.grad_input(outer, down), hidden_scale=scale)
        g = self.cast_inner(source, up.grad_output, Amaxes(up.x.seen, up.w.seen))._replace(source=None)
        del source  # each large tensor goes as soon as it can
        second = self.down.layer_gradients(outer, down, None if scale is None else Float8(need(g.byproduct), scale))
        del outer
        g = g._replace(byproduct=None)
        grad = self.up.grad_input(g, up)
        if self.up.steps.options.grad_weight:
            g = g._replace(rows=None, columns=ops.transpose(need(g.rows), self.up.steps.recipe.emulate))
        first = self.up.layer_gradients(g, up)
        return Gradients(*self.up.input_gradients(grad, up), [first, second])

    def borrowed(self, kept: tuple[Kept, Kept]) -> list[Tensor | None]:
        return self.up.borrowed(kept[0]) + self.down.borrowed(kept[1])
