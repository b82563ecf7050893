"""Recipes under which a layer computes in high precision and shows its operands to a meter.

A recipe is a state's static part, so it follows the state through `tree.map`, `vmap`, `remat` and the fused
functions. Its key selects the plan below, and plans are cached by key: other layers never look for a meter.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func.diagnostics.meter import Meter
from fp8func.functional.plan import PLAN_TYPES, Inputs, LinearPlan, Maybe
from fp8func.recipe import GEMMS, Recipe, as_recipe

# By recipe key, while a diagnosis runs. Keys are used again afterwards, so the cache of plans stays bounded.
_meters: dict[str, Meter] = {}


class _Measure(torch.autograd.Function):
    """A Function only because its `forward` gets plain tensors under any transform."""

    @staticmethod
    def forward(meter: Meter, x: Tensor, w: Tensor, g: Tensor | None) -> None:
        meter.add(x, w, g)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, meter: Meter, *tensors: Maybe) -> tuple[None, None]:
        for i in range(info.batch_size):
            pairs = zip(tensors, dims[1:], strict=True)
            _Measure.apply(meter, *(t if dim is None else t.select(dim, i) for t, dim in pairs))
        return None, None


class _TappedPlan(LinearPlan):
    """Measures in the backward pass, where all three operands meet, or at once if there will be none."""

    def forward(self, tensors: tuple[Maybe, ...]) -> tuple[Tensor, tuple[Maybe, ...], tuple[Maybe, ...]]:
        if not self.differentiable:
            self._measure(Inputs._make(tensors), None)
        return super().forward(tensors)

    def backward(self, g: Tensor, kept: tuple[Maybe, ...], made: tuple[Maybe, ...], shape: Any) -> tuple[Maybe, ...]:
        self._measure(Inputs._make(kept), g.detach())
        return super().backward(g, kept, made, shape)

    def _measure(self, t: Inputs, g: Tensor | None) -> None:
        if (meter := _meters.get(self.options.recipe)) is not None:
            _Measure.apply(meter, t.x.detach(), t.w.detach(), g)


@contextlib.contextmanager
def tapped(meters: Sequence[Meter], like: Sequence[Recipe | None]) -> Iterator[list[Recipe]]:
    """A recipe for each meter, whose states have the same leaves as those of the recipe that it is like."""
    recipes, numbers = [], itertools.count()
    try:
        for meter, original in zip(meters, like, strict=True):
            # With higher_order the backward pass gets both the input and the weight, whichever is frozen.
            recipe = dataclasses.replace(as_recipe(original), high_precision=tuple(GEMMS), higher_order=True)
            keys = (f"{recipe.key}  # tap {number}" for number in numbers)  # a key is a Python literal
            object.__setattr__(recipe, "key", next(k for k in keys if _meters.setdefault(k, meter) is meter))
            PLAN_TYPES[recipe.key] = _TappedPlan
            recipes.append(recipe)
        yield recipes
    finally:
        for recipe in recipes:
            del _meters[recipe.key]
