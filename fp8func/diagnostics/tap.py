"""Recipes under which a layer computes in high precision and shows its operands to a meter.

A recipe is a state's static part, so it follows the state through `tree.map`, `vmap`, `remat` and the fused
functions. Each of those hands its call to the recipe's `observer`, if it has one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.diagnostics.meter import Meter
from fp8func.recipe import GEMMS, Recipe
from fp8func.runtime import checks
from fp8func.runtime.run import compose, run
from fp8func.stages.call import Call, Layer, Renewed, as_tokens
from fp8func.state.types import LinearState

Add = Callable[[Tensor, Tensor, Tensor | None], None]


class _Measure(torch.autograd.Function):
    """Calls `add`. It is an autograd Function only so that its `forward` gets plain tensors under any transform."""

    @staticmethod
    def forward(add: Add, x: Tensor, w: Tensor, g: Tensor | None) -> None:
        add(x, w, g)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, add: Add, *tensors: Any) -> tuple[None, None]:
        for i in range(info.batch_size):
            pairs = zip(tensors, dims[1:], strict=True)
            _Measure.apply(add, *(t if dim is None else t.select(dim, i) for t, dim in pairs))
        return None, None


class _Watch(torch.autograd.Function):
    """Passes a layer's output on, and measures in the backward pass, where all three operands meet."""

    generate_vmap_rule = True

    @staticmethod
    def forward(add: Add, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.add, x, w, _ = inputs
        ctx.save_for_backward(x, w)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        _Measure.apply(ctx.add, *ctx.saved_tensors, as_tokens(g.detach()))
        return None, None, None, g


def watch(add: Add, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    """Return a layer's output `y`, and measure the layer when its gradient arrives, or at once if none will."""
    x, w = as_tokens(x.detach()), w.detach()
    if torch.is_grad_enabled() and compat.is_tracked(y):
        return _Watch.apply(add, x, w, y)
    _Measure.apply(add, x, w, None)
    return y


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _Tapped(Recipe):
    meter: Meter

    @staticmethod
    def observer(call: Call, states: Sequence[LinearState]) -> tuple[Sequence[Tensor], list[LinearState]]:
        recipes: Any = (state.recipe for state in states)

        def one(x: Tensor, layer: Layer) -> tuple[Tensor, Renewed]:
            (y,), (renewed,) = run(Call(x, (layer,), route=call.route))
            meter = next(recipes).meter
            add = meter.add if call.route is None else partial(meter.add_routed, call.route)
            return watch(add, x, layer.weight, y), renewed

        checks.call(call)
        return compose(call, one)[0], list(states)


def tapped(meter: Meter, like: Recipe) -> Recipe:
    """A recipe that shows a layer's operands to `meter`. Its states have the same leaves as those of `like`."""
    return _Tapped(
        input=like.input, weight=like.weight, grad_output=like.grad_output, high_precision=tuple(GEMMS), meter=meter
    )
