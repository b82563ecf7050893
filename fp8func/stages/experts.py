"""The stage for experts: an ordinary stage over grouped operators, between the tokens and their slots."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import Operand, Route, required
from fp8func.ops.casts import grouped as grouped_casts
from fp8func.ops.gemm import grouped as grouped_gemm
from fp8func.ops.routing.routes import split_weights
from fp8func.ops.routing.sums import sum_rows
from fp8func.recipe import TENSOR, resolve
from fp8func.stages.call import Call, Gradients, Options, Renewed, Trainable
from fp8func.stages.linear import Linear
from fp8func.stages.mlp import MLP
from fp8func.stages.stage import Grads, Operators, Stage


class SavedExperts(NamedTuple):
    inner: Any
    route: Route
    weights: Tensor | None  # of the copies


def grouped_operators(route: Route, emulate: bool) -> Operators:
    return Operators(
        cast=partial(grouped_casts.cast, route),
        matmul=lambda spec, a, b, extent, bias=None, addend=None: grouped_gemm.matmul(route, spec, a, b, extent, bias),
        exact=partial(grouped_gemm.exact, route, emulate),
        sum_tokens=lambda source, dtype: sum_rows(source.x, required(source.picks), route.ends, None, dtype),
    )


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
    return hidden._replace(source=required(hidden.source)._replace(weight=rest), scale=scale), factors


@tracing.step(lambda sums, factors, slots, dtype: tracing.dense(slots.shape, dtype))
def _weights_gradient(sums: Tensor, factors: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(slots >= 0, (sums.sum(1) / factors)[slots], 0.0).to(dtype)


class Experts(Stage[SavedExperts]):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.recipe = resolve(options.layers[-1].recipe)
        # How much of grad_output's range, and of its product's, the weights may take.
        if (self.recipe.grad_output.block, self.recipe.grad_output.format) == (TENSOR, "e4m3"):
            self.least_factor = 1.0
        else:
            self.least_factor = 2.0**-6 if options.dtype == torch.float16 else 2.0**-12

    def _inner(self, route: Route) -> Any:
        kind = MLP if self.options.activation else Linear
        return kind(self.options, grouped_operators(route, self.recipe.emulate))

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], SavedExperts]:
        route, weights = required(call.route), call.gain
        picks = route.picks(self.options.routing == "shared")
        (y,), renewed, inner = self._inner(route).forward(call._replace(gain=None), picks)
        y = sum_rows(y, route.slots_for(weights is not None), None, weights, y.dtype)
        return [y], renewed, SavedExperts(inner, route, weights)

    def backward_flops(self, tokens: int, saved: SavedExperts) -> int:
        return self._inner(saved.route).backward_flops(math.prod(saved.route.slots), saved.inner)

    def products(self, grads: Grads, saved: SavedExperts, totals: Sequence[Trainable]) -> Gradients:
        inner, route, weights = saved
        stage, picks = self._inner(route), route.picks(weights is not None)
        totals = [Trainable(probe=total.probe) for total in totals]  # the grouped GEMM cannot add
        if weights is None:
            grad_x, sums, layers, *_ = stage.products(grads, inner, totals, picks)
        else:
            hidden, factors = _weighted(inner.down.x, weights, route, self.least_factor)
            inner = inner._replace(down=inner.down._replace(x=hidden))
            grad_x, sums, layers, *_ = stage.products(grads, inner, totals, picks, factors)
        if grad_x is not None:
            grad_x = sum_rows(grad_x, route.slots_for(self.options.routing == "shared"), None, None, grad_x.dtype)
        if sums is None:
            return Gradients(grad_x, None, layers)
        return Gradients(grad_x, _weights_gradient(sums, factors, route.slots, required(weights).dtype), layers)
