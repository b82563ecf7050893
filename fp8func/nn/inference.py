"""Layers whose weight exists only as its float8 cast."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8func import scaling
from fp8func.formats import FORMATS
from fp8func.functional.quantize import quantize_weight
from fp8func.nn.buffers import PREFIX, buffer_name, real, rewrite_header
from fp8func.nn.frozen_weight import FrozenWeight, no_weight, read_only
from fp8func.nn.linear import Float8Layer
from fp8func.nn.merge import Undo, forget_on_unloading, merged, sketch
from fp8func.nn.projection import Projection
from fp8func.ops import Float8, Operand, Scales, Source
from fp8func.ops.values import NO_SCALES
from fp8func.recipe import TENSOR, Block, Recipe
from fp8func.stages.call import Layer, Predictions
from fp8func.state.flat import check_header
from fp8func.state.types import fresh_state

_UNREADABLE = (
    "from_pretrained would give this model's frozen float8 layers random weights: only load_state_dict reads what "
    "save_pretrained writes for them. To get a checkpoint that transformers loads, call fp8func.hf.save_quantized"
)


def _is_save_pretrained(frame: Any) -> bool:
    """transformers has no hook for saving, and a layer does not know its model."""
    return frame.f_code.co_name == "save_pretrained" and frame.f_globals["__name__"] == "transformers.modeling_utils"


def _layout(shape: Sequence[int], recipe: Recipe) -> list[int]:
    rule = recipe.rules[1]
    return [*shape, FORMATS[rule.format].code, *rule.block]


def trimmed(cast: Float8, shape: Sequence[int], block: Block) -> Float8:
    """Views of a cast of matrices of this shape, without the padding of its data and scales."""
    rows, columns = shape[-2:]
    down, across = (-(-size // extent) if extent else 1 for size, extent in zip((rows, columns), block, strict=True))
    return Float8(cast.data[..., :rows, :columns], cast.scale if block == TENSOR else cast.scale[..., :down, :across])


class InferenceLayer(Projection):
    """A converted layer after `to_inference`. Gradients still reach its input and its bias."""

    bias: Any
    fp8_shape: tuple[int, int]
    fp8_like: Tensor  # one zero, which follows the model's dtype as the weight would have
    fp8_weight_data: Tensor  # as uint8, which every file format takes and no cast touches
    fp8_weight_scales: Tensor
    fp8_weight_layout: Tensor  # what padded bytes do not show: the shape, the format and the block
    fp8_merges: tuple[Undo, ...] = ()  # those that may yet be unmerged

    @staticmethod
    def check(name: str, layer: Float8Layer) -> None:
        if "output" in layer.recipe.high_precision:
            problem = "its recipe computes the output in high precision; revert it, or convert it with another"
        elif nn.utils.parametrize.is_parametrized(layer) or type(layer.weight) is not nn.Parameter:
            problem = "its weight is sharded or computed; load the full weight into a plain converted layer first"
        else:
            return
        raise ValueError(f"to_inference cannot take {name or 'the model'}: {problem}")

    @staticmethod
    @torch.no_grad()
    def freeze(layer: Any) -> None:
        """Give a float8 layer this class's buffers in place of its weight."""
        weight = layer.fp8_weight(layer.weight)
        layer.fp8_mend(weight.device)
        state = fresh_state(layer.recipe, device="meta") if weight.is_meta else layer.fp8_state()
        cast = quantize_weight(weight, state)[0].rows
        layer.fp8_set_persistent(True)
        for name in layer.fp8_buffer_names():
            if not (name.endswith(("_kind", "_version")) or name in ("fp8_input_scale", "fp8_input_initialized")):
                delattr(layer, name)
        del layer.weight, layer.fp8_slot, layer.fp8_probes
        layer.fp8_shape, layout = tuple(weight.shape), _layout(weight.shape, layer.recipe)
        layer.register_buffer("fp8_weight_data", cast.data.view(torch.uint8))
        layer.register_buffer("fp8_weight_scales", cast.scale.contiguous())
        layer.register_buffer("fp8_weight_layout", weight.new_tensor(layout, dtype=torch.int32))
        layer.register_buffer("fp8_like", torch.zeros((), dtype=weight.dtype, device=real(weight.device)), False)

    def _fp8_data(self) -> Tensor:
        return self.fp8_weight_data.view(self.recipe.rules[1].dtype)

    def fp8_cast(self) -> Float8:
        """The weight as `(out, in)` without padding. All but MXFP8's scales are in the layer's own memory."""
        return self._fp8_trimmed(scaling.unpacked(self.fp8_weight_scales))

    def _fp8_trimmed(self, scales: Tensor) -> Float8:
        return trimmed(Float8(self._fp8_data(), scales), self.fp8_shape, self.recipe.rules[1].block)

    def fp8_allocate(self) -> None:
        """Give a layer that was frozen on the meta device a weight of zeros, on the CPU."""
        self.fp8_weight_data = torch.zeros(self.fp8_weight_data.shape, dtype=torch.uint8, device="cpu")
        self.fp8_weight_scales = torch.ones(self.fp8_weight_scales.shape, dtype=torch.float32, device="cpu")
        self.fp8_weight_layout = torch.tensor(_layout(self.fp8_shape, self.recipe), dtype=torch.int32, device="cpu")

    def fp8_set_cast(self, cast: Float8) -> None:
        scales = scaling.unpacked(self.fp8_weight_scales)
        for own, new in zip(self._fp8_trimmed(scales), cast, strict=True):
            own.copy_(new)
        if scales is not self.fp8_weight_scales:
            self.fp8_weight_scales.copy_(scaling.packed(scales))

    @torch.no_grad()
    def _fp8_merge(self, change: Tensor) -> None:
        if not change.isfinite().all():
            raise ValueError("the change to this float8 weight is not finite, so it was not merged; check the adapter")
        change, old, rule = change.t() if self.fp8_transposed else change, self.fp8_cast(), self.recipe.rules[1]
        mark = sketch(change)
        if self.fp8_merges and self.fp8_merges[-1].is_asked_by(mark):
            new, merges = self.fp8_merges[-1].before, self.fp8_merges[:-1]
        else:
            before = Float8(*(tensor.to("cpu", copy=True) for tensor in old))
            undo = Undo(before, mark, float(sketch(self._fp8_dequantized()).norm()))
            new, merges = merged(old, change, rule), (*self.fp8_merges, undo)
        self.fp8_set_cast(new)
        self.fp8_merges = merges
        forget_on_unloading()

    def _fp8_dequantized(self) -> Tensor:
        values = scaling.dequantize(self._fp8_data(), self.fp8_weight_scales, self.recipe.rules[1].block)
        return values[..., : self.fp8_shape[-2], : self.fp8_shape[-1]].to(self.fp8_like.dtype)

    @property
    def weight(self) -> Tensor:
        """Models read this for its dtype, and cast their activations to it."""

        def values() -> Tensor:
            return self._fp8_dequantized().mT if self.fp8_transposed else self._fp8_dequantized()

        if torch.compiler.is_compiling():
            return read_only(values())
        blank = self._fp8_blank()
        merge = self._fp8_merge if blank.ndim == 2 else None  # a stack of experts takes no adapter
        return FrozenWeight.lazy(blank.mT if self.fp8_transposed else blank, values, merge)

    def _fp8_blank(self) -> Tensor:
        """The weight's shape, dtype and device, in one element of memory."""
        like = self._buffers["fp8_like"]
        if like.device != self.fp8_weight_data.device:  # type: ignore[union-attr]
            like = torch.zeros_like(like, device=self.fp8_weight_data.device)  # type: ignore[arg-type]
        return like.expand(self.fp8_shape)  # type: ignore[union-attr]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, FrozenWeight) and value.merge == self._fp8_merge):  # peft assigns a layer's own
            no_weight()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        return no_weight() if name == "weight" else super().register_parameter(name, param)

    def fp8_own(self) -> Layer:
        buffers: dict[str, Any] = self._buffers
        recipe, rows = self.recipe, Float8(self._fp8_data(), buffers["fp8_weight_scales"])
        # Only these derivatives read the weight itself; the others need no more than its shape and dtype.
        is_read = torch.is_grad_enabled() and (recipe.higher_order or "grad_input" in recipe.high_precision)
        weight = self._fp8_dequantized() if is_read else self._fp8_blank()
        scale, known, x = buffers.get("fp8_input_scale"), buffers.get("fp8_input_initialized"), NO_SCALES
        if scale is not None and known is not None and scale.device == known.device == weight.device:
            x = Scales(None, scale.float(), known.bool())
        cast, state = Operand(rows, None, rows.scale, source=Source(weight)), Predictions(*x)
        return Layer(weight, self.bias, None, state, cast, recipe.key, True, False)

    def extra_repr(self) -> str:
        return f"in_features={self.fp8_shape[1]}, out_features={self.fp8_shape[0]}, recipe={self.recipe!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the cast and its scales follow the device, but not the dtype."""
        old = {name: tensor for name, tensor in self._buffers.items() if name.startswith(PREFIX)}
        super()._apply(fn, recurse)
        del old["fp8_like"]
        for name, tensor in old.items():
            new: Any = self._buffers[name]
            if tensor is not None and new.dtype != tensor.dtype:
                self._buffers[name] = (new if tensor.is_meta else tensor).to(new.device, tensor.dtype)
        self.fp8_like = torch.zeros_like(self.fp8_like)  # to_empty leaves garbage that no checkpoint replaces
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if any(_is_save_pretrained(frame) for frame, _ in traceback.walk_stack(None)):
            warnings.warn(_UNREADABLE, stacklevel=1)
        if not keep_vars:
            rewrite_header(self.recipe, destination, prefix)

    def _fp8_check(self, state_dict: dict[str, Any], prefix: str) -> None:
        if prefix + "weight" in state_dict:
            raise ValueError(f"{prefix}weight is a trainable model's; load it before calling to_inference")
        if not any(key.startswith(prefix + PREFIX) for key in state_dict):
            return
        check_header(self.recipe, state_dict, lambda entry: prefix + buffer_name(entry))
        for name in self._buffers:
            if name.startswith(PREFIX) and name != "fp8_like" and prefix + name not in state_dict:
                raise KeyError(f"the checkpoint has no {prefix + name!r}; it is incomplete")
        if (saved := state_dict[prefix + "fp8_weight_layout"].tolist()) != _layout(self.fp8_shape, self.recipe):
            raise ValueError(
                f"{prefix}fp8_weight_layout is {saved}, but {_layout(self.fp8_shape, self.recipe)} here; "
                "load with the layer sizes and the recipe that it was saved with"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        try:
            self._fp8_check(state_dict, prefix)
        except (KeyError, ValueError) as error:
            args[-1].append(error.args[0])
            return
        super()._load_from_state_dict(state_dict, prefix, *args)
        if prefix + "fp8_weight_data" in state_dict:
            self.fp8_merges = ()
        self.fp8_like = torch.zeros_like(self.fp8_like, device=real(self.fp8_weight_data.device))
