"""Layers whose weight exists only as its float8 cast."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from fp8func import _torch, scaling
from fp8func.functional.linear import Layer, apply_layer
from fp8func.functional.quantize import QuantizedWeight, quantize_weight
from fp8func.nn.linear import Float8Layer, buffer_name
from fp8func.recipe import Recipe
from fp8func.state.flat import check_header
from fp8func.state.types import LinearState, ScaleState


def _no_weight(*_: Any) -> NoReturn:
    raise RuntimeError(
        "after to_inference a layer keeps only its weight's float8 cast, which can be neither set nor given a "
        "gradient; train the converted model, and call to_inference afterwards"
    )


class _WeightView(Tensor):
    """What `.weight` shows: the original dtype and shape for free, and dequantized values if they are used."""

    values: Callable[[], Tensor]
    requires_grad = property(lambda self: False, _no_weight)  # type: ignore[assignment]
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def __new__(cls, like: Tensor, values: Callable[[], Tensor]) -> Self:
        view = _torch.wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        view.values = values
        return view

    def requires_grad_(self, mode: bool = True) -> Self:  # type: ignore[override]
        return _no_weight() if mode else self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _torch.mutates_first_argument(func) and isinstance(args[0], cls):
            _no_weight()
        args, kwargs = _torch.pytree.tree_map_only(cls, lambda view: view.values(), (args, kwargs or {}))
        return func(*args, **kwargs)


class InferenceLayer(nn.Module):
    """A converted layer after `to_inference`. Gradients still reach its input and its bias."""

    recipe: Recipe
    bias: Any
    fp8_transposed: bool
    fp8_shape: tuple[int, int]
    fp8_like: Tensor  # one zero, which follows the model's dtype as the weight would have
    fp8_weight_data: Tensor  # as uint8, which every file format takes and no cast touches
    fp8_weight_scales: Tensor

    @staticmethod
    def check(name: str, layer: Float8Layer) -> None:
        if {"output", "grad_input"} & set(layer.recipe.high_precision) or layer.recipe.higher_order:
            problem = (
                f"its recipe, {layer.recipe}, needs the weight itself; convert it with one that does not"
            )
        elif type(layer.weight) is not nn.Parameter:
            problem = (
                "its weight is sharded or computed; load a full checkpoint into a plain converted model first"
            )
        else:
            return
        raise ValueError(f"to_inference cannot take {name or 'the model'}: {problem}")

    @staticmethod
    @torch.no_grad()
    def freeze(layer: Any, cls: type) -> None:
        weight = layer.fp8_weight(layer.weight)
        cast = quantize_weight(weight, layer.fp8_state())[0]
        for name in layer.fp8_buffer_names():
            if not (
                name.endswith(("_kind", "_version")) or name in ("fp8_input_scale", "fp8_input_initialized")
            ):
                delattr(layer, name)
        del layer.weight, layer.fp8_slot
        layer.__class__, layer.fp8_shape = cls, tuple(weight.shape)
        layer.register_buffer("fp8_weight_data", cast.data.view(torch.uint8))
        layer.register_buffer("fp8_weight_scales", cast.scale)
        layer.register_buffer("fp8_like", weight.new_zeros(()), persistent=False)

    def _fp8_weight(self) -> QuantizedWeight:
        data = self.fp8_weight_data.view(self.recipe.rules[1].dtype)
        handle = self.fp8_like.expand(self.fp8_shape)
        return QuantizedWeight(handle, data, self.fp8_weight_scales, None, None, None, self.recipe)

    def _fp8_dequantized(self) -> Tensor:
        cast, (rows, columns) = self._fp8_weight(), self.fp8_shape
        values = scaling.dequantize(cast.data, cast.scale, self.recipe.rules[1].block)[:rows, :columns]
        return (values.t() if self.fp8_transposed else values).to(self.fp8_like.dtype)

    @property
    def weight(self) -> Tensor:
        """Models read this for its dtype, and cast their activations to it."""
        if torch.compiler.is_compiling():  # the compiler drops what is not used
            return self._fp8_dequantized()
        like = self.fp8_like.expand(self.fp8_shape[:: -1 if self.fp8_transposed else 1])
        return _WeightView(like, self._fp8_dequantized)

    def __setattr__(self, name: str, value: Any) -> None:
        return _no_weight() if name == "weight" else super().__setattr__(name, value)

    def fp8_layer(self) -> Layer:
        buffers: dict[str, Any] = self._buffers
        scale = buffers.get("fp8_input_scale")
        # Nothing is recorded, since the probe never requires grad. So the scale can stand in for a history.
        x = None if scale is None else ScaleState(scale[None], scale, buffers["fp8_input_initialized"])
        return Layer(self._fp8_weight(), self.bias, LinearState(x, None, None, self.recipe), self.fp8_like)

    def forward(self, input: Tensor) -> Tensor:
        return apply_layer(input, self.fp8_layer())[0]

    def extra_repr(self) -> str:
        return f"in_features={self.fp8_shape[1]}, out_features={self.fp8_shape[0]}, recipe={self.recipe!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Scales follow the device, but stay float32."""
        scales = {
            name: tensor for name, tensor in self._buffers.items() if name.endswith(("scale", "scales"))
        }
        super()._apply(fn, recurse)
        for name, old in scales.items():
            if old is not None and not old.is_meta:
                self._buffers[name] = old.to(self.fp8_like.device)
            else:
                self._buffers[name] = self._buffers[name].float()  # type: ignore[union-attr]
        self.fp8_like.zero_()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "weight" in state_dict:
            args[-1].append(f"{prefix}weight is a trainable model's; load it before calling to_inference")
            return
        if prefix + "fp8_weight_data" in state_dict:
            try:
                check_header(self.recipe, state_dict, lambda entry: prefix + buffer_name(entry))
            except (KeyError, ValueError) as error:
                args[-1].append(error.args[0])
                return
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.fp8_like = torch.zeros_like(self.fp8_like, device=self.fp8_weight_data.device)
