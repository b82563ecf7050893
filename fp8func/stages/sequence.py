"""A sequence whose tokens are split over ranks. Where a layer needs all of them, they travel as float8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8func import compat, ops, tracing
from fp8func.ops import CastCall, Float8, Operand, Scales, Source, required
from fp8func.ops.spec import pad, round_up
from fp8func.stages.call import Call, Gradients, Ranks, Renewed, Trainable
from fp8func.stages.linear import Linear, SavedLinear
from fp8func.stages.stage import Grads


@tracing.step(lambda scale, ranks: tracing.dense(()))
def _largest(scale: Tensor, ranks: Ranks) -> Tensor:
    return compat.all_reduce_max(scale, ranks.group)


def _gathered_layout(data: Tensor, tokens: int, ranks: Ranks, sequences: int) -> tracing.Buffer:
    return tracing.dense((round_up(tokens * ranks.size, 16), data.shape[1]), data.dtype)


@tracing.step(_gathered_layout)
def _gathered(data: Tensor, tokens: int, ranks: Ranks, sequences: int) -> Tensor:
    """All ranks' tokens, in the order of whole sequences, and padded for a GEMM.

    A rank's data hold its piece of each of the `sequences`, in `tokens` rows. The rows after those are padding.
    """
    whole = compat.all_gather_rows(data[:tokens].view(torch.uint8), ranks.group, ranks.size)  # gloo refuses float8
    whole = whole.unflatten(0, (ranks.size, sequences, -1)).transpose(0, 1).flatten(0, 2)
    return pad(whole, round_up(whole.shape[0], 16), whole.shape[1]).view(data.dtype)


@tracing.step(lambda y, ranks: tracing.dense((y.shape[0] // ranks.size, y.shape[1]), y.dtype))
def _scattered(y: Tensor, ranks: Ranks) -> Tensor:
    return compat.reduce_scatter_rows(y, ranks.group, ranks.size)


def gathered_cast(call: CastCall, ranks: Ranks, sequences: int = 1) -> Operand:
    """The tensorwise cast of all ranks' tokens. It reports the amax of this rank's.

    Each rank proposes the scale that its own tokens would get, guard included. A smaller amax never gets a larger
    scale, so the largest proposal is the scale of the whole.
    """
    spec, source = call.spec, call.source
    if spec.rule.kind == "static":
        seen, rule, scales = None, spec.rule, Scales()
    else:
        proposal = ops.cast(spec._replace(rows=False, columns=False), *call[1:])
        scales = Scales(None, _largest(required(proposal.scale), ranks))
        seen, rule = proposal.seen, spec.rule.given()
    own = required(ops.cast(spec._replace(rule=rule, rows=True, columns=False, report=""), source, scales).rows)
    rows = Float8(_gathered(own.data, source.shape[0], ranks, sequences), own.scale)
    return Operand(rows, ops.transpose(rows, spec.emulate) if spec.columns else None, own.scale, seen)


class Scattered(Linear):
    """One layer, with no bias, whose output is summed over the ranks. Each rank gets an equal run of the tokens.

    The backward pass needs grad_output for all the tokens, and gathers it as float8.
    """

    def forward(self, call: Call, picks: Tensor | None = None) -> tuple[list[Tensor], list[Renewed], SavedLinear]:
        (y,), renewed, saved = super().forward(call)
        return [_scattered(y, required(self.options.scatter))], renewed, saved

    def products(
        self, grads: Grads, saved: SavedLinear, totals: Sequence[Trainable], picks: Tensor | None = None
    ) -> Gradients:
        ranks, source = required(self.options.scatter), Source(required(grads[0]))
        casts = {0: gathered_cast(self.gradient_call(0, self.layers[0].grad_output, source, saved, totals[0]), ranks)}
        tokens = source.shape[0] * ranks.size
        grad_x = self.grad_input(casts, tokens, saved)
        return Gradients(grad_x, None, self.layer_gradients(casts, tokens, saved, totals))
