"""The stage for experts: an ordinary stage over grouped operators, between the tokens and their slots."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.functional.call import Call, Gradients, Options, Renewed
from fp8func.functional.chain import MLP
from fp8func.functional.project import Project
from fp8func.ops import Operand, Operators, Route, grouped, need
from fp8func.ops.routing import sum_rows

# What the inner stage keeps; the route; and the copies' weights.
Kept = tuple[Any, Route, Tensor | None]


def weighted_sum(copies: Tensor, weights: Tensor, route: Route) -> Tensor:
    """Each token's sum over its copies, in operators that have derivatives."""
    factors = torch.where(route.slots >= 0, weights, 0.0).unsqueeze(-1)
    return (copies.unflatten(0, route.slots.shape) * factors).sum(1).to(copies.dtype)


def _weighted(hidden: Operand, weights: Tensor, route: Route) -> Operand:
    """An activation's cast, to be made again with each row times its weight.

    The weights enter the backward pass here and not in grad_output, which can then be cast once for each token.
    Their own gradient is the activation times its cotangent, so the experts' outputs need not be held.
    """
    weight = torch.nn.functional.pad(weights.float().flatten(), (1, 0))[route.copies + 1]
    scale = hidden.scale
    if scale is not None:
        scale = (scale * scaling.finite_abs(weight).max()).clamp(2.0**-126, 2.0**126)
    return hidden._replace(source=need(hidden.source)._replace(weight=weight), scale=scale)


class Routed:
    def __init__(self, options: Options, operators: Operators) -> None:
        self.options, self.operators, self.differentiable = options, operators, options.differentiable

    def _inner(self, route: Route) -> Any:
        return (MLP if self.options.activation else Project)(self.options, grouped.operators(route))

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], Kept]:
        route, weights, shared = need(call.route), call.gain, self.options.routing == "shared"
        (y,), renewed, kept = self._inner(route).forward(call._replace(gain=None), route.picks(shared))
        y = sum_rows(y, route.slots_for(weights is not None), None, weights, y.dtype)
        return [y], renewed, (kept, route, weights)

    def backward(self, grads: Sequence[Tensor | None], kept: Kept) -> Gradients:
        inner, route, weights = kept
        if weights is not None:
            inner = inner[0], inner[1]._replace(x=_weighted(inner[1].x, weights, route))
        x, gain, layers, _ = self._inner(route).backward(grads, inner, route.picks(weights is not None))
        if x is not None:
            x = sum_rows(x, route.slots_for(self.options.routing == "shared"), None, None, x.dtype)
        if gain is not None:
            gain = torch.where(route.slots >= 0, gain.sum(1)[route.slots], 0.0).to(need(weights).dtype)
        return Gradients(x, gain, layers)

    def borrowed(self, kept: Kept) -> list[Tensor | None]:
        inner, _, weights = kept
        parts = inner if self.options.activation else (inner,)
        return [weights, *[tensor for part in parts for tensor in Project.borrowed(part)]]
