"""Layers that keep a `LinearState` in buffers and call `linear`. docs/modules.md has the user's view."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8func import _torch
from fp8func.functional import lean
from fp8func.functional.linear import Layer, apply_layer
from fp8func.functional.quantize import QuantizedWeight
from fp8func.nn.tensor_parallel import parallel_linear
from fp8func.ops.probe import BUCKETS, decode
from fp8func.recipe import OPERANDS, Recipe, as_recipe
from fp8func.state.flat import header, layer_tensors, read_layer
from fp8func.state.types import LinearState, ScaleState, delayed_operands, init_state

PREFIX = "fp8_"


def buffer_name(entry: str) -> str:
    """The buffer for an entry of the flat format. A dot would name a submodule."""
    return PREFIX + entry.replace(".", "_")


def local(tensor: Any) -> Tensor:
    """This rank's copy of a buffer, which torch's tensor-parallel styles turn into a replicated DTensor."""
    plain = type(tensor) is Tensor or not hasattr(tensor, "placements")
    return tensor if plain else tensor.to_local()  # type: ignore[attr-defined]


class Float8Layer(nn.Module):
    """What every float8 layer adds to the class that it was converted from. All its own names start `fp8_`."""

    recipe: Recipe
    weight: Any
    bias: Any
    fp8_transposed = False  # the weight is (in, out), as in transformers' Conv1D
    # Backward passes add all three amaxes to this buffer's `.grad`. None if no operand is delayed.
    fp8_probes: Tensor | None
    # During `functional_call`, a one-element list with the caller's state, which stands in for the buffers.
    fp8_slot: list[LinearState] | None

    def fp8_reset(self, recipe: Recipe, device: torch.device) -> None:
        """Replace the buffers with a fresh state's."""
        self.fp8_remove_buffers()
        self.recipe, self.fp8_slot = recipe, None
        with torch.inference_mode(False):
            for entry, tensor in layer_tensors(init_state(recipe, device=device)).items():
                self.register_buffer(buffer_name(entry), tensor.to(device))
            self.register_buffer("fp8_probes", _new_probes(device) if delayed_operands(recipe) else None, False)

    def fp8_remove_buffers(self) -> None:
        for name in self.fp8_buffer_names():
            delattr(self, name)

    def fp8_buffer_names(self) -> list[str]:
        return [name for name in self._buffers if name.startswith(PREFIX)]

    def fp8_state(self) -> LinearState:
        """The buffers as a state, sharing their memory."""
        buffers: dict[str, Any] = self._buffers  # a tenth of the cost of getattr
        x, w, g = (
            ScaleState(local(buffers[history]), local(buffers[scale]), local(buffers[initialized]))
            if history in buffers
            else None
            for history, scale, initialized in _LEAF_NAMES
        )
        return LinearState(x, w, g, self.recipe)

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
        state, probes = self.fp8_state(), self._buffers["fp8_probes"]
        if probes is not None:
            if probes.dtype != torch.float32:
                raise TypeError(
                    f"this layer's float8 state was cast to {probes.dtype}, but must stay float32; "
                    "with FSDP1, leave buffer_dtype out of MixedPrecision"
                )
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the state follow the device, but neither a cast to another dtype nor `to_empty`'s garbage."""
        own = {name: self._buffers[name] for name in self.fp8_buffer_names()}
        self._buffers.update(dict.fromkeys(own))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(own)
        device = fn(torch.zeros(1, dtype=torch.uint8, device=self.fp8_device())).device
        if device != self.fp8_device():
            self._fp8_move(device)
        return self

    def fp8_device(self) -> torch.device:
        return self._buffers["fp8_format_version"].device  # type: ignore[union-attr]

    def _fp8_move(self, device: torch.device) -> None:
        old = {name: self._buffers[name] for name in self.fp8_buffer_names()}
        self.fp8_reset(self.recipe, device)
        for name, tensor in old.items():
            if tensor is None or tensor.is_meta:
                continue
            if name != "fp8_probes":
                self._buffers[name] = local(tensor).to(device)
            elif tensor.grad is not None and self.fp8_probes is not None:
                self.fp8_probes.grad = local(tensor.grad).to(device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Between a backward pass and the update, as after a skipped step, some amaxes are still in the probes."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        pending = None if self.fp8_probes is None else self.fp8_probes.grad
        if keep_vars or pending is None or not _torch.is_plain(local(pending)) or not local(pending).any():
            return
        for operand, amax in zip(OPERANDS, decode(local(pending).detach()), strict=True):
            if (key := prefix + buffer_name(f"{operand}.amax_history")) in destination:
                destination[key] = destination[key].clone()
                local(destination[key])[0].clamp_(min=amax)

    def _fp8_fresh_entries(self, device: torch.device | None) -> dict[str, Any]:
        """A fresh state by buffer name, as the kind of tensor that the buffers are."""
        codes = {buffer_name(entry): code for entry, code in header(self.recipe).items()}
        return {
            name: like.new_full(like.shape, codes.get(name, 0), device=device)
            for name in self.fp8_buffer_names()
            if name not in self._non_persistent_buffers_set and (like := self._buffers[name]) is not None
        }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        assign, errors = args[0].get("assign_to_params_buffers"), args[-1]
        saved = {key: local(tensor) for key, tensor in state_dict.items() if key.startswith(prefix + PREFIX)}
        # Pruning and parametrizations store the weight under longer names.
        names = (prefix + "weight", prefix + "parametrizations.weight")
        weight = next((tensor for key, tensor in state_dict.items() if key.startswith(names)), None)
        if saved:
            try:
                read_layer(self.fp8_state(), saved, lambda entry: prefix + buffer_name(entry))
            except (KeyError, ValueError) as error:
                errors.append(error.args[0])
                return
        elif weight is not None:  # from the unconverted model
            fresh = self._fp8_fresh_entries(weight.device if assign else None)
            state_dict.update({prefix + name: tensor for name, tensor in fresh.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)
        probes = self.fp8_probes
        if probes is not None and probes.device != self.fp8_device():  # loaded with assign=True
            self.fp8_probes = _new_probes(self.fp8_device())
        elif probes is not None and probes.grad is not None and (saved or weight is not None):
            probes.grad.zero_()


_LEAF_NAMES = tuple(
    tuple(buffer_name(f"{operand}.{leaf}") for leaf in ("amax_history", "scale", "initialized"))
    for operand in ("input", "weight", "grad_output")
)
_LEAN_NAMES = ("fp8_probes", *_LEAF_NAMES[0], *_LEAF_NAMES[1], *_LEAF_NAMES[2][1:])


def _new_probes(device: torch.device) -> Tensor:
    probes = torch.zeros(3, BUCKETS, dtype=torch.float32, device=device, requires_grad=True)
    # CUDA graphs need the gradient at a fixed address. A CPU one would be left behind when FSDP moves buffers.
    if device.type not in ("cpu", "meta"):
        probes.grad = torch.zeros_like(probes)
    return probes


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
    if not (layers := dict(float8_layers(model))):
        raise ValueError(f"{caller} found no float8 layer in this model; call fp8func.convert(model) first")
    return layers
