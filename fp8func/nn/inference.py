"""Layers whose weight exists only as its float8 cast."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8func import compat, scaling
from fp8func.formats import FORMATS
from fp8func.functional.quantize import quantize_weight
from fp8func.nn.buffers import LEAF_NAMES, PREFIX, buffer_name, local, real
from fp8func.nn.frozen_buffers import DATA, SCALES, Buffers, empty_buffers, read_buffer
from fp8func.nn.frozen_holder import FrozenHolder, put_weight, replaced
from fp8func.nn.frozen_shard import local_weight, shard_of
from fp8func.nn.frozen_weight import FrozenWeight, Layout, dequantized, frozen_parameter, kept_operand, operand
from fp8func.nn.linear import PREDICTIONS, Float8Layer, StatefulLayer
from fp8func.nn.read_only import refuse_write
from fp8func.nn.zero3 import is_partitioned
from fp8func.ops import Float8, Source
from fp8func.runtime.parallel import from_local
from fp8func.stages.call import Layer, Predictions
from fp8func.state.flat import check_header
from fp8func.state.types import LinearState, fresh_state

(_X_HISTORY, *_X_SAVED), _W_NAMES, _G_NAMES = LEAF_NAMES
_LAYOUT = "fp8_weight_layout"


def _layout_entry(layout: Layout) -> list[int]:
    """The shape, the format and the block of a weight. They are saved, since its padded bytes do not show them."""
    return [*layout.shape, FORMATS[layout.rule.format].code, *layout.rule.block]


@torch.inference_mode(False)
def _layout_buffer(layout: Layout, device: torch.device) -> Tensor:
    return torch.tensor(_layout_entry(layout), dtype=torch.int32, device=device)


def _add_weight_buffers(layer: Any, layout: Layout, device: torch.device) -> None:
    """Give a layer a buffer for each key under which its weight is saved."""
    own = layer._buffers | empty_buffers(layer, device) | {_LAYOUT: _layout_buffer(layout, device)}
    layer._buffers = Buffers(layer, own)


def _save_only_format_1(layer: Any) -> None:
    """Keep out of the `state_dict` what format 1 lacks: the input's history, and all of grad_output's state."""
    layer.fp8_set_persistent(True)
    compat.unsaved_names(layer).update({_X_HISTORY, *_G_NAMES} & layer._buffers.keys())


class InferenceLayer(FrozenHolder, StatefulLayer):
    """A converted layer after `to_inference`. Its input and bias still get gradients, and it learns its scales."""

    fp8_shape: tuple[int, ...]
    fp8_format_version: Tensor
    fp8_weight_names: tuple[str, ...] = ("weight",)
    # True during `functional_call`, which may pass in any tensor as the weight, and must not change the state.
    fp8_is_lent = False

    @staticmethod
    def check(name: str, layer: Float8Layer) -> None:
        """Raise if this layer cannot be frozen."""
        if "output" in layer.recipe.high_precision:
            problem = "its recipe computes the output in high precision; revert it, or convert it with another"
        elif nn.utils.parametrize.is_parametrized(layer) or type(layer.weight) is not nn.Parameter:
            problem = "its weight is sharded or computed; load the full weight into a plain converted layer first"
        elif is_partitioned(layer.weight):
            problem = (
                "ZeRO-3 has partitioned its weight; leave the model unfrozen, or load and freeze it before making "
                "TrainingArguments or the DeepSpeed engine"
            )
        else:
            return
        raise ValueError(f"to_inference cannot take {name or 'the model'}: {problem}")

    @staticmethod
    @torch.no_grad()
    def freeze(layer: Any) -> None:
        """Give a float8 layer a frozen weight in place of its own, and drop that operand's state."""
        weight = layer.fp8_weight(layer.weight)
        layer.fp8_mend(weight.device)
        state = fresh_state(layer.recipe, device="meta") if weight.is_meta else layer.fp8_state()
        cast = Float8(*[tensor.contiguous() for tensor in quantize_weight(weight, state)[0].rows])
        vars(layer).pop("fp8_kept", None)  # the cast that `reuse_weights` kept refers to the high-precision weight
        layer.fp8_shape = tuple(weight.shape)
        layout = Layout(layer.fp8_shape, layer.fp8_transposed, layer.recipe.rules[1])
        holder, name = layer.fp8_holder()
        put_weight(holder, name, frozen_parameter(cast, layout, weight.dtype))
        _add_weight_buffers(layer, layout, real(weight.device))
        for name in layer._buffers.keys() & _W_NAMES:
            delattr(layer, name)
        _save_only_format_1(layer)
        if state.input is None and state.grad_output is None:
            layer.fp8_probes = None
        elif layer.fp8_probes.grad is not None:
            layer.fp8_probes.grad[1].zero_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "fp8_like" in state["_buffers"]:
            self._fp8_upgrade(state)
        else:
            super().__setstate__(state)
        _add_weight_buffers(self, self.fp8_layout, real(self.fp8_format_version.device))

    def _fp8_upgrade(self, state: dict[str, Any]) -> None:
        """Open an earlier release's pickle. It has the weight in buffers, and no state but the input's scale."""
        old = state["_buffers"]
        merges = state.pop("fp8_merges", ())
        own = {name: buffer for name, buffer in old.items() if not name.startswith(PREFIX)}
        super().__setstate__(state | {"_buffers": own, "fp8_probes": None})
        compat.unsaved_names(self).discard("fp8_like")
        self.fp8_reset(self.recipe, old[DATA].device)
        _save_only_format_1(self)
        self._fp8_load_input_scale(old, "")
        weight = frozen_parameter(Float8(old[DATA], old[SCALES]), self.fp8_layout, old["fp8_like"].dtype, merges)
        self._parameters = {"weight": None, **self._parameters}  # the weight comes before the bias, as in any layer
        put_weight(self, "weight", weight)

    @property
    def fp8_weight_data(self) -> Tensor:
        return read_buffer(self, DATA)

    @property
    def fp8_weight_scales(self) -> Tensor:
        return read_buffer(self, SCALES)

    @property
    def fp8_layout(self) -> Layout:
        return Layout(self.fp8_shape, self.fp8_transposed, self.recipe.rules[1])

    def fp8_layout_of(self, name: str) -> Layout:
        return self.fp8_layout

    def fp8_fresh_state(self, device: torch.device) -> LinearState:
        return dataclasses.replace(fresh_state(self.recipe, device=device), weight=None)

    def _fp8_fresh_buffers(self, device: torch.device) -> dict[str, Tensor]:
        own = empty_buffers(self, device) | {_LAYOUT: _layout_buffer(self.fp8_layout, device)}
        return super()._fp8_fresh_buffers(device) | own

    def fp8_remove_buffers(self) -> None:
        super().fp8_remove_buffers()
        self._buffers = dict(self._buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Empty the weight's two buffers if a loader has filled them. The weight itself already has those values."""
        super()._apply(fn, recurse)
        if any(self._buffers[key].numel() for key in (DATA, SCALES)):  # type: ignore[union-attr]
            self._buffers.update(empty_buffers(self, self.fp8_device()))
        return self

    def fp8_whole(self) -> FrozenWeight:
        """The whole weight. Under FSDP2 it is a gathered copy, and every rank must call this."""
        shard = shard_of(self.weight)
        return self.weight if shard is None else shard.whole()

    def fp8_cast(self) -> Float8:
        """`FrozenWeight.cast` of the whole weight."""
        return self.fp8_whole().cast()

    def fp8_set_cast(self, cast: Float8) -> None:
        whole = self.fp8_whole()
        whole.set_cast(cast)
        whole.forget_merges()
        if (shard := shard_of(self.weight)) is not None:
            shard.copy_part_of(whole)

    def fp8_allocate(self) -> None:
        """Give a layer that was frozen on the meta device a weight of zeros, on the CPU."""
        like: Any = self.weight.stored()
        ones = torch.ones(scaling.unpacked(like.scale).shape, dtype=torch.float32, device="cpu")
        scales = ones if like.scale.is_floating_point() else scaling.packed(ones)
        cast = Float8(torch.zeros_like(like.data, device="cpu"), scales)
        setattr(*self.fp8_holder(), frozen_parameter(cast, self.fp8_layout, self.weight.dtype))

    def fp8_layer(self, weight: Any, bias: Tensor | None) -> Layer:
        recipe, state = self.recipe, Predictions(*map(self._buffers.get, PREDICTIONS))
        if type(weight) is not FrozenWeight or weight.fp8_layout.rule != recipe.rules[1]:
            return Layer(self._fp8_plain(weight), bias, None, state, None, recipe.key, True, True)
        cast: Any = operand(weight) if torch.compiler.is_compiling() else weight.fp8_operand or kept_operand(weight)
        if not torch.is_grad_enabled():
            return Layer(cast.source.x, bias, None, state, cast, recipe.key, True, False)
        if recipe.higher_order or "grad_input" in recipe.high_precision:  # only these derivatives read the values
            cast = cast._replace(source=Source(dequantized(weight)))
        probe = None if self.fp8_is_lent else self.fp8_probes
        return Layer(cast.source.x, bias, probe, state, cast, recipe.key, True, False)

    def _fp8_plain(self, weight: Tensor) -> Tensor:
        """The weight as `(out, in)`, to be cast again. Transforms and `nn.DataParallel` pass only its values."""
        if hasattr(weight, "placements"):
            raise TypeError(
                "this frozen layer's weight is a DTensor; under FSDP2, call the module that fully_shard got, not a "
                "layer inside it or its forward method. Tensor parallelism does not take layers after to_inference"
            )
        if not (self.fp8_is_lent or compat.in_transform() or compat.is_replica(self)):
            refuse_write()
        values = weight.detach().clone()
        return values.mT if self.fp8_transposed else values

    def fp8_checked(self, layer: Layer) -> Layer:
        checked = super().fp8_checked(layer)
        return checked._replace(probe=None) if layer.probe is None else checked

    def extra_repr(self) -> str:
        return f"in_features={self.fp8_shape[-1]}, out_features={self.fp8_shape[-2]}, recipe={self.recipe!r}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight, shard = self.weight, shard_of(self.weight)
        data = weight.stored().data if shard is None else shard.saved_bytes(weight.device_mesh, weight.placements)
        destination[prefix + DATA] = data  # as uint8, which every file format takes and no cast touches
        destination[prefix + SCALES] = local_weight(self.weight).fp8_scales.detach()
        destination[prefix + _LAYOUT] = _layout_buffer(self.fp8_layout, real(weight.device))

    def _fp8_check(self, saved: dict[str, Any], prefix: str, keys: list[str]) -> None:
        check_header(self.recipe, saved, lambda entry: prefix + buffer_name(entry))
        for key in keys:
            if key not in saved:
                raise KeyError(f"the checkpoint has no {key!r}; it is incomplete")
        if (layout := saved[prefix + _LAYOUT].tolist()) != _layout_entry(self.fp8_layout):
            raise ValueError(
                f"{prefix}{_LAYOUT} is {layout}, but {_layout_entry(self.fp8_layout)} here; "
                "load with the layer sizes and the recipe that it was saved with"
            )
        scales = local_weight(self.weight).fp8_scales
        for name, shape in ((DATA, self.fp8_layout.padded_shape), (SCALES, tuple(scales.shape))):
            if (found := tuple(saved[prefix + name].shape)) != shape:
                raise ValueError(f"{prefix}{name} has shape {found}, not {shape}; the checkpoint is damaged")

    @torch.no_grad()
    def _fp8_load_weight(self, data: Any, scales: Tensor, assign: bool) -> None:
        weight, shard = self.weight, shard_of(self.weight)
        if hasattr(data, "placements"):
            data = data.full_tensor()
        data = data.to(torch.uint8).contiguous()
        scales = local(scales).to(data.device, local_weight(weight).fp8_scales.dtype).contiguous()
        loaded = frozen_parameter(Float8(data, scales), self.fp8_layout, weight.dtype)
        if shard is None and assign:
            setattr(*self.fp8_holder(), loaded)
        elif shard is None:
            weight.copy_from(loaded)
        elif assign and shard.is_meta:
            own: Any = torch.empty_like(shard, device=data.device)
            own.copy_part_of(loaded)
            sharded = from_local(own, weight.device_mesh, weight.placements, weight.shape)
            setattr(*self.fp8_holder(), nn.Parameter(sharded, False))
        else:
            shard.copy_part_of(loaded)

    @torch.no_grad()
    def _fp8_load_input_scale(self, saved: dict[str, Any], prefix: str) -> None:
        """Load the input's scale, and start the rest of the state fresh."""
        self.fp8_write(self.fp8_fresh_state(torch.device("cpu")))
        for name in self._buffers.keys() & _X_SAVED:
            if not saved[prefix + name].is_meta:
                local(self._buffers[name]).data.copy_(local(saved[prefix + name]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        metadata, _, missing, _, errors = args
        keys = [prefix + name for name in self.fp8_buffer_names() if name not in compat.unsaved_names(self)]
        is_saved = any(key.startswith(prefix + PREFIX) for key in state_dict)
        try:
            self.fp8_refuse_weights(state_dict, prefix)
            if is_saved:
                self._fp8_check(state_dict, prefix, keys)
        except (KeyError, ValueError) as error:
            return errors.append(error.args[0])
        with replaced(self, {"weight": None}):
            self.fp8_load_others(state_dict, prefix, *args)
        if not is_saved:
            return missing.extend(keys)
        assign = metadata.get("assign_to_params_buffers", False)
        self._fp8_load_weight(state_dict[prefix + DATA], state_dict[prefix + SCALES], assign)
        self.fp8_mend()
        self._fp8_load_input_scale(state_dict, prefix)
