"""What each recipe would do to one layer, as running sums. No tensor outlives the call that brought it.

The casts follow `scaling`, as every path does, and the GEMMs multiply their values in float32. So a recipe is
measured alike on any device, also one that could not run it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.ops import Route, Source
from fp8func.ops.casts.producers.gathered import gather
from fp8func.recipe import GEMMS, OPERANDS, TENSOR, Recipe, Rule
from fp8func.stages.experts import grouped_operators
from fp8func.stages.stage import PLAIN
from fp8func.state.types import LinearState

# A layer's size is tokens x in_features x out_features. On Hopper, in a CUDA graph, float8 beats bfloat16 from about
# this size up. It still loses at 1536 cubed.
BREAK_EVEN = 2048**3

Product = Callable[[str, Tensor, Tensor], Tensor]  # takes a GEMM's name and its two operands

# For each GEMM's two operands, whether it contracts their first axis.
_TRANSPOSED = {"output": (False, False), "grad_input": (False, True), "grad_weight": (True, True)}
# Rounding in a measured scale can put the amax itself a hair beyond the format's maximum.
_ROUNDING = 1 + 2.0**-20


def _energy(x: Tensor) -> float:
    """The sum of squares, in float64, since float32 has neither the range nor the digits for it."""
    return torch.linalg.vector_norm(x, dtype=torch.float64).item() ** 2


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


class _Operand:
    """One call's input, weight or grad_output, and the facts about it that all recipes share."""

    def __init__(self, tensor: Tensor) -> None:
        self.value = tensor.float()
        magnitude = scaling.finite_abs(self.value)
        self.amax, self.energy, self.nonzero = magnitude.max(), _energy(self.value), int(magnitude.count_nonzero())

    def cast(self, rule: Rule, transposed: bool, predicted: tuple[Any, Any]) -> tuple[Tensor, dict[str, float]]:
        """The values after a cast, in their original layout, and what the cast lost."""
        seen = scaling.as_seen(self.value, rule)
        if rule.block == TENSOR:
            scale = scaling.choose_scale(scaling.as_seen(self.amax, rule), rule, *predicted)
        else:
            block = rule.block[::-1] if transposed else rule.block
            scale = scaling.spread(scaling.scale_of(scaling.block_amax(seen, block), rule), block, seen.shape)
        rounded = scaling.to_float8(seen, scale, rule).float().mul_(scale)
        ceiling = scale * (rule.largest * _ROUNDING)
        return rounded, {
            "nonzero": self.nonzero,
            "underflow": int(self.value.count_nonzero() - rounded.count_nonzero()),
            "saturation": int((scaling.finite_abs(seen) > ceiling).count_nonzero()),
            "signal": self.energy,
            "noise": _energy(rounded - self.value),
        }


class Meter:
    """One layer's statistics under each recipe, pooled over its calls."""

    def __init__(self, recipes: Mapping[str, Recipe], state: LinearState | None) -> None:
        self.recipes, self.state = recipes, state
        self._clear()

    def _clear(self) -> None:
        self.shape = (0, 0, 0)  # tokens (for each expert), in_features and out_features of the largest call
        self.differentiated = 0  # tokens that had a gradient
        self.amax: dict[str, float] = {}
        # By recipe, then by operand or GEMM, then by quantity.
        self.sums: dict[str, Any] = {label: defaultdict(lambda: defaultdict(float)) for label in self.recipes}

    def add_routed(self, route: Route, x: Tensor, w: Tensor, g: Tensor | None) -> None:
        """Measure a call of experts. The rows are first sorted by expert, as the casts see them."""

        def slotted(rows: Tensor) -> Tensor:
            return gather(Source(rows, picks=route.picks(route.is_shared(rows))))

        self.add(slotted(x), w, g if g is None else slotted(g), route)

    def add(self, x: Tensor, w: Tensor, g: Tensor | None, route: Route | None = None) -> None:
        """Measure one call. Calls without a gradient count only if no call has one, since `remat` makes both kinds."""
        if not (x.numel() and w.numel()) or (g is None and self.differentiated):
            return
        if g is not None and not self.differentiated:
            self._clear()
        tokens = len(x) if route is None else len(route.slots)
        per_matrix = len(x) if route is None else route.slots.numel() // len(w)
        self.shape = max(self.shape, (per_matrix, x.shape[1], w.shape[-2]), key=math.prod)
        self.differentiated += 0 if g is None else tokens
        exact_gemm = (PLAIN if route is None else grouped_operators(route, False)).exact

        def multiply(gemm: str, a: Tensor, b: Tensor) -> Tensor:
            first, second = _TRANSPOSED[gemm]
            return exact_gemm(a.T if first else a, b.mT if second else b, None, a.dtype)

        tensors = zip(OPERANDS, (x, w, g), strict=True)
        operands = {name: _Operand(tensor) for name, tensor in tensors if tensor is not None}
        for name, operand in operands.items():
            self.amax[name] = max(self.amax.get(name, 0.0), operand.amax.item())
        values = {name: operand.value for name, operand in operands.items()}
        with torch.autocast(x.device.type, enabled=False):
            exact = {
                gemm: multiply(gemm, *(values[name] for name in names))
                for gemm, names in GEMMS.items()
                if g is not None or gemm == "output"
            }
            signals = {gemm: _energy(product) for gemm, product in exact.items()}
            for label in self.recipes:
                self._add_recipe(label, operands, exact, signals, multiply)

    def _add_recipe(
        self,
        label: str,
        operands: dict[str, _Operand],
        exact: dict[str, Tensor],
        signals: dict[str, float],
        multiply: Product,
    ) -> None:
        recipe, sums = self.recipes[label], self.sums[label]
        casts: dict[tuple[str, bool], Tensor] = {}

        def cast(name: str, transposed: bool) -> Tensor:
            rule = recipe.rules[OPERANDS.index(name)]
            key = name, transposed and rule.block[0] != rule.block[1]  # a square block serves both layouts
            if key not in casts:
                casts[key], losses = operands[name].cast(rule, transposed, self._predicted(name, rule))
                for quantity, amount in losses.items():
                    sums[name][quantity] += amount
            return casts[key]

        for gemm, product in exact.items():
            sums[gemm]["signal"] += signals[gemm]
            if gemm in recipe.high_precision:
                continue
            error = multiply(gemm, *map(cast, GEMMS[gemm], _TRANSPOSED[gemm])).sub_(product)
            sums[gemm]["noise"] += _energy(error)
            if gemm == "output" and "grad_output" in operands:
                sums[gemm]["loss"] += _energy(error.mul_(operands["grad_output"].value).sum(-1))

    def _predicted(self, name: str, rule: Rule) -> tuple[Tensor | None, Tensor | None]:
        """The scale that the layer would try next, if it has one of its own under this very rule."""
        own = getattr(self.state, name, None)
        if self.state is None or own is None or own.scale.ndim:
            return None, None
        same = self.state.recipe.rules[OPERANDS.index(name)] == rule
        return (own.scale, own.initialized) if same else (None, None)

    def row(self, layer: str, label: str, samples: int) -> dict[str, Any]:
        """The report's row for one recipe, where the loss is a mean over `samples` tokens."""
        sums = self.sums[label]
        row: dict[str, Any] = {"layer": layer, "recipe": label}
        # The rise in loss to second order, with the gradients' outer product as the Hessian. The first-order term
        # averages out.
        row["loss_cost"] = samples / 2 * sums["output"]["loss"] if self.differentiated else None
        for gemm in GEMMS:
            ran = self.differentiated or gemm == "output"
            row[f"{gemm}_error"] = _ratio(sums[gemm]["noise"], sums[gemm]["signal"]) ** 0.5 if ran else None
        row |= dict(zip(("tokens", "in_features", "out_features"), self.shape, strict=True))
        row["large_enough"] = math.prod(self.shape) >= BREAK_EVEN
        for name in OPERANDS:
            cast = sums[name]
            facts = {
                "amax": self.amax.get(name),
                "underflow": _ratio(cast["underflow"], cast["nonzero"]),
                "saturation": _ratio(cast["saturation"], cast["nonzero"]),
                "cast_error": _ratio(cast["noise"], cast["signal"]) ** 0.5,
            }
            row |= {f"{name}_{key}": value if name in self.amax else None for key, value in facts.items()}
        return row
