"""Layers that keep a `LinearState` in buffers and call `linear`. docs/modules.md has the user's view."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.functional.linear import layer_of
from fp8func.functional.quantize import QuantizedWeight, as_weight
from fp8func.nn.buffers import LEAF_NAMES, Stateful, local
from fp8func.nn.projection import Projection, run_modules, run_together
from fp8func.nn.reuse import stamp
from fp8func.recipe import Recipe, as_recipe
from fp8func.runtime.parallel import parallel_linear
from fp8func.stages.call import Call, Layer, Predictions
from fp8func.state.types import LinearState

(_X_HISTORY, *_X_NAMES), (_W_HISTORY, *_W_NAMES), (_, *_G_NAMES) = LEAF_NAMES
# For each field of `Predictions`, its buffer. A module's casts read no history.
PREDICTIONS = ("", *_X_NAMES, "", *_W_NAMES, *_G_NAMES)
_new = tuple.__new__  # makes a named tuple in half the time that its constructor takes
_LOST_GATHER = (
    "a layer has lost its float8 gather, since its weight was replaced after float8_all_gather, so FSDP gathers it in "
    "high precision; call float8_all_gather after whatever rebuilds the parameters, just before fully_shard. "
    "fp8func.diagnostics.describe(model) names the layers"
)


@torch.compiler.assume_constant_result
def _warn_of_lost_gather() -> bool:
    """The compiler runs this as it traces."""
    warnings.warn(_LOST_GATHER, stacklevel=1)
    return True


class StatefulLayer(Stateful, Projection):
    """A layer, trainable or frozen, that learns its scales."""

    weight: Any
    bias: Any

    def fp8_layer(self, weight: Tensor, bias: Tensor | None) -> Layer:
        """`fp8_own`, with these as the parameters."""
        raise NotImplementedError

    def fp8_own(self) -> Layer:
        parameters: dict[str, Any] = self._parameters
        if "weight" in parameters and "bias" in parameters:  # a tenth of the cost of getattr
            return self.fp8_layer(parameters["weight"], parameters["bias"])
        return self.fp8_layer(self.weight, self.bias)

    def fp8_holder(self) -> tuple[nn.Module, str]:
        """The module that has the weight, and under which name."""
        return self, "weight"

    def fp8_parameter(self) -> Any:
        """The weight as its module stores it. None if it is no parameter there, as under a parametrization."""
        holder, name = self.fp8_holder()
        return holder._parameters.get(name)

    def fp8_checked(self, layer: Layer) -> Layer:
        device = layer.weight.device
        if not (compat.in_transform() or layer.weight.is_meta):
            self.fp8_mend(device)
        readable = self.fp8_is_readable(device)
        state = self.fp8_state() if readable else self.fp8_fresh_state(device)  # until the next update
        predictions = layer_of(layer.weight, None, state, True).state
        probes = self.fp8_probes if readable and not compat.is_exporting() else None
        if probes is not None:
            # FSDP moves only buffers, and traced code cannot mend. Until an update does, the amaxes cross devices.
            probes = probes.to(device)
            probes = probes.detach() if compat.in_transform() else probes
        return layer._replace(probe=probes, state=predictions.without_histories())

    def fp8_recording(self, layer: Layer) -> Layer:
        if layer.probe is None or (not torch.compiler.is_compiling() and layer.probe.is_inference()):
            return layer  # `fp8_checked` will mend the buffers, or has found that it cannot
        x, w = (local(self._buffers[name]) if name in self._buffers else None for name in (_X_HISTORY, _W_HISTORY))
        return layer._replace(probe=None, state=layer.state._replace(input_history=x, weight_history=w), module=False)


class Float8Layer(StatefulLayer):
    """What every trainable float8 layer adds to the class that it was converted from."""

    _fp8_scatter_axis: int | None = None  # along which `RowwiseParallel` shards the output

    def fp8_weight(self, weight: Tensor) -> Tensor | QuantizedWeight:
        """The weight as `linear` takes it."""
        return weight.t() if self.fp8_transposed else as_weight(weight, self.recipe)

    def fp8_layer(self, weight: Tensor, bias: Tensor | None) -> Layer:
        state = Predictions(*map(self._buffers.get, PREDICTIONS))  # a tenth of the cost of getattr
        if self.fp8_gather is not None and not (hasattr(weight, "fp8_data") or hasattr(weight, "fp8_shard")):
            _warn_of_lost_gather()
        if type(weight) is nn.Parameter and not self.fp8_transposed:
            return Layer(weight, bias, self.fp8_probes, state, None, self.recipe.key, True, True)
        w = self.fp8_weight(weight)
        source, cast = (w.source, w.operand(self.recipe)) if isinstance(w, QuantizedWeight) else (w, None)
        return Layer(source, bias, self.fp8_probes, state, cast, self.recipe.key, True, True)

    def fp8_with_kept_cast(self) -> Layer | None:
        kept, parameters, key = self.fp8_kept, self._parameters, self.recipe.key
        if kept is None or (cast := kept.cast) is None or self.fp8_transposed or "bias" not in parameters:
            return None
        weight = parameters.get("weight")
        if weight is None or weight is not kept.parameter or stamp(weight, key) != kept.stamp:
            return None
        state = _new(Predictions, map(self._buffers.get, PREDICTIONS))
        return _new(Layer, (weight, parameters["bias"], self.fp8_probes, state, cast, key, True, True))

    def fp8_current_state(self, device: torch.device) -> LinearState:
        """The state that a call on this device would read."""
        if self.fp8_slot is not None:
            return self.fp8_slot[0]
        if not self.fp8_is_readable(device):
            self.fp8_mend(device)
        return self.fp8_state() if self.fp8_is_readable(device) else self.fp8_fresh_state(device)

    def fp8_apply(self, start: Call, weight: Tensor, bias: Tensor | None) -> Tensor:
        return run_modules((self,), Call(start.x, (self.fp8_layer(weight, bias),), *start[2:]))[0]

    def fp8_alone(self, x: Tensor) -> Tensor:
        if type(self._parameters.get("weight")) is nn.Parameter:
            return run_together((self,), Call(x, ()))[0]
        weight = self.weight
        if hasattr(weight, "placements"):
            state = functools.partial(self.fp8_current_state, x.device)
            return parallel_linear(self.fp8_apply, state, x, weight, self.bias, self._fp8_scatter_axis)
        return self.fp8_apply(Call(x, ()), weight, self.bias)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"recipe={self.recipe!r}")))


class Linear(Float8Layer, nn.Linear):
    """An `nn.Linear` that computes in float8. Its forward pass changes no scale.

    The amaxes arrive with the backward pass, and `update_model` turns them into the next step's scales. A frozen
    layer that will have no backward pass writes them into its history at once.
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


def stateful_layers(model: nn.Module, caller: str) -> dict[str, StatefulLayer]:
    """The trainable and the frozen layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, StatefulLayer)}
    if not layers:
        raise ValueError(f"{caller} found no float8 layer in this model; call fp8func.convert(model) first")
    return layers


def require_layers(model: nn.Module, caller: str) -> dict[str, Float8Layer]:
    """The trainable layers. A model that `to_inference` froze has none, and that is no mistake."""
    return {name: layer for name, layer in stateful_layers(model, caller).items() if isinstance(layer, Float8Layer)}
