"""The stage for experts: an ordinary stage over grouped operators, between the tokens and their slots."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func.functional.call import Call, Gradients, Options, Renewed
from fp8func.functional.chain import MLP
from fp8func.functional.project import Project
from fp8func.ops import Operand, Operators, Route, grouped, need
from fp8func.ops.routing import split_weights, sum_rows
from fp8func.recipe import TENSOR, resolve

# What the inner stage keeps; the route; and the copies' weights.
Kept = tuple[Any, Route, Tensor | None]


def weighted_sum(copies: Tensor, weights: Tensor, route: Route) -> Tensor:
    """Each token's sum over its copies, in operators that have derivatives."""
    factors = torch.where(route.slots >= 0, weights, 0.0).unsqueeze(-1)
    return (copies.unflatten(0, route.slots.shape) * factors).sum(1).to(copies.dtype)


def _weighted(hidden: Operand, weights: Tensor, route: Route, least: float) -> tuple[Operand, Tensor]:
    """An activation's cast, to be made again with each row times part of its weight; and the other parts.

    If the weights entered grad_output whole, it could not be cast once for each token. If they entered the
    activation whole, their spread would use up e4m3's range. So grad_output takes a power of two, down to `least`,
    which rounds nothing. The weights' own gradient is the activation times its cotangent, so no output is held.
    """
    rest, factors, scale = split_weights(weights, route, hidden.scale, least)
    return hidden._replace(source=need(hidden.source)._replace(weight=rest), scale=scale), factors


class Routed:
    def __init__(self, options: Options, operators: Operators) -> None:
        self.options, self.operators, self.differentiable = options, operators, options.differentiable
        self.recipe = resolve(options.layers[-1].recipe)
        g = self.recipe.grad_output  # how much of its range, and of its product's, the weights may take
        self.least = (
            1.0 if (g.block, g.format) == (TENSOR, "e4m3") else 2.0**-6 if options.dtype == torch.float16 else 2.0**-12
        )

    def _inner(self, route: Route) -> Any:
        kind = MLP if self.options.activation else Project
        return kind(self.options, grouped.operators(route, self.recipe.emulate))

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], Kept]:
        route, weights, shared = need(call.route), call.gain, self.options.routing == "shared"
        (y,), renewed, kept = self._inner(route).forward(call._replace(gain=None), route.picks(shared))
        y = sum_rows(y, route.slots_for(weights is not None), None, weights, y.dtype)
        return [y], renewed, (kept, route, weights)

    def backward(self, grads: Sequence[Tensor | None], kept: Kept) -> Gradients:
        inner, route, weights = kept
        stage, picks = self._inner(route), route.picks(weights is not None)
        if weights is None:
            x, gain, layers, _ = stage.backward(grads, inner, picks)
        else:
            hidden, factors = _weighted(inner[1].x, weights, route, self.least)
            x, gain, layers, _ = stage.backward(grads, (inner[0], inner[1]._replace(x=hidden)), picks, factors)
        if x is not None:
            x = sum_rows(x, route.slots_for(self.options.routing == "shared"), None, None, x.dtype)
        if gain is not None:
            gain = torch.where(route.slots >= 0, (gain.sum(1) / factors)[route.slots], 0.0).to(need(weights).dtype)
        return Gradients(x, gain, layers)

    def borrowed(self, kept: Kept) -> list[Tensor | None]:
        inner, _, weights = kept
        parts = inner if self.options.activation else (inner,)
        return [weights, *[tensor for part in parts for tensor in Project.borrowed(part)]]
