"""The stage for experts. It runs `Linear` or `MLP` with grouped operators, on tokens sorted into their slots."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops import Operand, Route, Source, required
from fp8func.ops.casts import grouped as grouped_casts
from fp8func.ops.gemm import grouped as grouped_gemm
from fp8func.ops.routing.routes import split_weights
from fp8func.ops.routing.sums import sum_rows
from fp8func.ops.values import GROUP_ROWS
from fp8func.recipe import TENSOR, resolve
from fp8func.stages.call import Call, Gradients, Options, Renewed, Trainable
from fp8func.stages.linear import Linear
from fp8func.stages.mlp import MLP
from fp8func.stages.stage import Grads, Operators, Stage


class SavedExperts(NamedTuple):
    inner: Any
    route: Route
    weights: Tensor | None  # the routing weight of each copy
    bias: Tensor | None  # the last layer's bias. The routing weights multiply it too, so their gradient needs it.


@tracing.step(lambda copies: tracing.dense(copies.shape, copies.dtype))
def _filled_slots(copies: Tensor) -> Tensor:
    return torch.where(copies >= 0, torch.arange(copies.shape[0], dtype=copies.dtype, device=copies.device), -1)


def _sum_groups(route: Route, weights: Tensor | None, source: Source, dtype: torch.dtype) -> Tensor:
    """A bias's gradient. The last layer's grad_output comes as picked rows, which `weights` multiply."""
    if source.picks is None:
        return sum_rows(source.x, _filled_slots(route.copies), route.ends, None, dtype)
    return sum_rows(source.x, source.picks, route.ends, weights, dtype)


def grouped_operators(route: Route, emulate: bool, slot_weights: Tensor | None = None) -> Operators:
    return Operators(
        cast=partial(grouped_casts.cast, route),
        matmul=lambda spec, a, b, extent, bias=None, addend=None: grouped_gemm.matmul(route, spec, a, b, extent, bias),
        exact=partial(grouped_gemm.exact, route, emulate),
        sum_tokens=partial(_sum_groups, route, slot_weights),
    )


def weighted_sum(copies: Tensor, weights: Tensor, route: Route) -> Tensor:
    """Each token's sum over its copies, in operators that have derivatives."""
    factors = torch.where(route.slots >= 0, weights, 0.0).unsqueeze(-1)
    return (copies.unflatten(0, route.slots.shape) * factors).sum(1).to(copies.dtype)


def _split_routing_weights(hidden: Operand, weights: Tensor, route: Route, least: float) -> tuple[Operand, Tensor]:
    """Split the routing weights between the activation and grad_output, for the last layer's backward GEMMs.

    If the weights entered grad_output whole, it could not be cast once for each token. If they entered the activation
    whole, their spread would use up e4m3's range. So grad_output takes a power of two, no smaller than `least`, which
    causes no rounding, and the activation takes the rest.

    It returns the activation, to be cast again with its part, and grad_output's factors. The routing weights' own
    gradient is the activation times its cotangent, so the experts' outputs need not be held.
    """
    rest, factors, scale = split_weights(weights, route, hidden.scale, least)
    return hidden._replace(source=required(hidden.source)._replace(weight=rest), scale=scale), factors


@tracing.step(lambda rest, factors: tracing.dense(rest.shape))
def _whole_weights(rest: Tensor, factors: Tensor) -> Tensor:
    return rest * factors


@tracing.step(lambda grad, bias, route: tracing.dense(route.slots.shape))
def _times_bias(grad: Tensor, bias: Tensor, route: Route) -> Tensor:
    """For each copy, the product of its token's grad_output and its expert's bias."""
    experts = route.groups[route.slots.clamp(min=0) // GROUP_ROWS]
    with torch.autocast(grad.device.type, enabled=False):
        return (grad @ bias.to(grad.dtype).T).gather(1, experts.long()).float()


@tracing.step(lambda sums, factors, of_bias, slots, dtype: tracing.dense(slots.shape, dtype))
def _weights_gradient(
    sums: Tensor, factors: Tensor, of_bias: Tensor | None, slots: Tensor, dtype: torch.dtype
) -> Tensor:
    grad = (sums.sum(1) / factors)[slots]
    return torch.where(slots >= 0, grad if of_bias is None else grad + of_bias, 0.0).to(dtype)


class Experts(Stage[SavedExperts]):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.recipe = resolve(options.layers[-1].recipe)
        # The routing weights' smallest factor. It uses up range in grad_output's cast, and in the GEMM's result.
        if (self.recipe.grad_output.block, self.recipe.grad_output.format) == (TENSOR, "e4m3"):
            self.least_factor = 1.0
        else:
            self.least_factor = 2.0**-6 if options.dtype == torch.float16 else 2.0**-12

    def _inner(self, route: Route, slot_weights: Tensor | None = None) -> Any:
        kind = MLP if self.options.activation else Linear
        return kind(self.options, grouped_operators(route, self.recipe.emulate, slot_weights))

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], SavedExperts]:
        route, weights = required(call.route), call.gain
        picks = route.picks(self.options.routing == "shared")
        (y,), renewed, inner = self._inner(route).forward(call._replace(gain=None), picks)
        y = sum_rows(y, route.slots_for(weights is not None), None, weights, y.dtype)
        bias = call.layers[-1].bias if weights is not None and self.options.grad_input else None
        return [y], renewed, SavedExperts(inner, route, weights, bias)

    def backward_flops(self, tokens: int, saved: SavedExperts) -> int:
        return self._inner(saved.route).backward_flops(math.prod(saved.route.slots), saved.inner)

    def products(self, grads: Grads, saved: SavedExperts, totals: Sequence[Trainable]) -> Gradients:
        inner, route, weights, bias = saved
        picks = route.picks(shared=weights is not None)  # an MLP's grad_output has one row for each token
        totals = [Trainable(probe=total.probe) for total in totals]  # the grouped GEMM cannot add to a gradient
        if weights is None:
            grad_x, sums, layers, *_ = self._inner(route).products(grads, inner, totals, picks)
        else:
            hidden, factors = _split_routing_weights(inner.down.x, weights, route, self.least_factor)
            inner = inner._replace(down=inner.down._replace(x=hidden))
            rest = required(required(hidden.source).weight)
            whole = _whole_weights(rest, factors) if self.options.layers[-1].grad_bias else None
            grad_x, sums, layers, *_ = self._inner(route, whole).products(grads, inner, totals, picks, factors)
        if grad_x is not None:
            grad_x = sum_rows(grad_x, route.slots_for(self.options.routing == "shared"), None, None, grad_x.dtype)
        if sums is None:
            return Gradients(grad_x, None, layers)
        of_bias = None if bias is None else _times_bias(required(grads[0]), bias, route)
        grad_weights = _weights_gradient(sums, factors, of_bias, route.slots, required(weights).dtype)
        return Gradients(grad_x, grad_weights, layers)
