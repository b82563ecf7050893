"""Layers that keep a `LinearState` in buffers and call `linear`. docs/modules.md has the user's view."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import _torch
from fp8func.functional import lean
from fp8func.functional.linear import Layer, apply_layer
from fp8func.functional.quantize import QuantizedWeight
from fp8func.nn.buffers import LEAF_NAMES, Stateful, local
from fp8func.nn.tensor_parallel import parallel_linear
from fp8func.recipe import Recipe, as_recipe
from fp8func.state.types import LinearState, ScaleState, init_state


class Float8Layer(Stateful):
    """What every float8 layer adds to the class that it was converted from."""

    weight: Any
    bias: Any
    fp8_transposed = False  # the weight is (in, out), as in transformers' Conv1D

    def fp8_weight(self, weight: Tensor) -> Tensor | QuantizedWeight:
        """The weight as `linear` takes it. One that FSDP gathered in float8 is cast already."""
        if hasattr(weight, "fp8_data"):  # Dynamo sees a subclass's inner tensors, but not its methods
            w: Any = weight
            return QuantizedWeight(w, w.fp8_data, w.fp8_scale, None, None, w.fp8_amax, self.recipe)
        return weight.t() if self.fp8_transposed else weight

    def fp8_layer(self, weight: Tensor, bias: Tensor | None) -> Layer:
        """This layer's share of a call, with these as its parameters."""
        if self.fp8_slot is not None:
            return Layer(self.fp8_weight(weight), bias, self.fp8_slot[0], None, True)
        if not (_torch.in_transform() or weight.is_meta):
            self.fp8_mend(weight.device)
        if not self.fp8_is_readable(weight.device):  # until the next update mends it
            return Layer(self.fp8_weight(weight), bias, init_state(self.recipe, device=weight.device), None, True)
        state, probes = self.fp8_state(), self._buffers["fp8_probes"]
        if probes is not None:
            probes = local(probes).detach() if _torch.in_transform() else local(probes)
        if (g := state.grad_output) is not None and not torch.compiler.is_compiling():
            # Autograd must not mind if an update or DDP's broadcast writes these before the backward pass.
            g = ScaleState(g.amax_history, g.scale.data, g.initialized.data)
            state = LinearState(state.input, state.weight, g, state.recipe)
        return Layer(self.fp8_weight(weight), bias, state, probes, True)

    def fp8_hand_back(self, state: LinearState) -> None:
        if self.fp8_slot is not None:
            self.fp8_slot[0] = state

    def fp8_apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.fp8_slot is None and not (self.fp8_transposed or torch.compiler.is_compiling()):
            # What `apply_layer` would do, without the cost of building a state from the buffers.
            call = (x, weight, bias, *map(self._buffers.get, _LEAN_NAMES))
            route = lean.ROUTES.get(lean.signature(self.recipe.key, call[3] is not None, True, call))
            if route is not None:
                return route(call)[0]
        y, state = apply_layer(x, self.fp8_layer(weight, bias))
        self.fp8_hand_back(state)
        return y

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if hasattr(weight, "placements"):
            return parallel_linear(self.fp8_apply, input, weight, self.bias)
        return self.fp8_apply(input, weight, self.bias)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"recipe={self.recipe!r}")))


_LEAN_NAMES = ("fp8_probes", *LEAF_NAMES[0], *LEAF_NAMES[1], *LEAF_NAMES[2][1:])


class Linear(Float8Layer, nn.Linear):
    """An `nn.Linear` that computes in float8. Its forward pass mutates nothing.

    The amaxes arrive with the backward pass, and `update_model` turns them into the next step's scales.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str | None = None,
    ) -> None:
        recipe = as_recipe(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fp8_reset(recipe, self.weight.device)


def float8_layers(model: nn.Module) -> Iterator[tuple[str, Float8Layer]]:
    """Each float8 layer once, under its first name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    return ((name, module) for name, module in model.named_modules() if isinstance(module, Float8Layer))


def require_layers(model: nn.Module, caller: str) -> dict[str, Float8Layer]:
    """The layers that have a state. A model that `to_inference` froze has none, and that is no mistake."""
    layers = dict(float8_layers(model))
    if not (layers or any(hasattr(module, "fp8_weight_data") for module in model.modules())):
        raise ValueError(f"{caller} found no float8 layer in this model; call fp8func.convert(model) first")
    return layers
