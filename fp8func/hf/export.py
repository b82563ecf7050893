"""A converted model's tensors as a serving checkpoint holds them, one layer at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import scaling
from fp8func.functional.quantize import quantize_weight
from fp8func.hf.names import as_saved, locate, module_of
from fp8func.hf.schemes import INPUT_SCALE, Scheme, as_scheme
from fp8func.hf.source import Source, whole
from fp8func.nn.inference import InferenceLayer, trimmed
from fp8func.nn.state import get_state
from fp8func.ops import Float8
from fp8func.recipe import TENSOR
from fp8func.state.types import init_state


def _input_scale(name: str, layer: Any, scheme: Scheme) -> Tensor:
    """The scale that the layer's next cast of its input would try, for e4m3."""
    rule, scale = layer.recipe.rules[0], torch.zeros(())
    if rule.kind == "static":
        scale = scaling.scale_of(torch.tensor(rule.amax), rule)
    elif rule.kind == "delayed" and isinstance(layer, InferenceLayer):
        scale = scaling.prediction(layer.fp8_input_scale.float(), layer.fp8_input_initialized)
    elif rule.kind == "delayed":
        state: Any = get_state(layer)[""].input
        scale = scaling.prediction(state.scale, state.initialized)
    if not scale > 0:
        cause = "it has seen no training step" if rule.kind == "delayed" else "its recipe keeps none"
        raise ValueError(
            f'scheme="tensor" takes its input scales from the trained state, and {name} has none: {cause}. '
            'Train a few steps with the default recipe, before any to_inference, or pass scheme="channel"'
        )
    return (scale * (rule.largest / scheme.rule.largest)).reshape(1)


def _cast(layer: Any, weight: Tensor | None, scheme: Scheme) -> Float8:
    """The bytes that the layer computes with, if the scheme can hold them. A frozen layer has no `weight`."""
    own = scheme.fits(layer.recipe)
    if weight is None:
        if own:
            return layer.fp8_cast()
        weight = scaling.dequantize(*layer.fp8_cast(), layer.recipe.rules[1].block)
    weight = whole(weight)
    if own:
        layer.fp8_mend(weight.device)
    state = layer.fp8_state() if own else init_state(scheme.cast, device=weight.device)
    return trimmed(quantize_weight(weight, state)[0].rows, weight.shape, scheme.rule.block)


class Export:
    """Building one makes every check, so that reading it is no more than gathering and casting."""

    def __init__(self, model: nn.Module, scheme: str) -> None:
        self.scheme, self.source = as_scheme(scheme), (source := Source(model))
        self.stored = locate(source.skeleton, as_saved(source.skeleton, dict(source.expected)))
        for name, layer in source.layers.items():
            self._check(name, layer)
        scaled = source.layers.items() if self.scheme.has_input_scale else ()
        self.input_scales = {name: _input_scale(name, layer, self.scheme) for name, layer in scaled}

    def how(self, key: str) -> str:
        return self.stored[key].how if key in self.stored else "rearranged"

    def _check(self, name: str, layer: Any) -> None:
        if (cls := type(self.source.skeleton.get_submodule(name))) is not nn.Linear:
            problem = f"it is a {cls.__name__}, and transformers reads float8 weights only into nn.Linear"
        elif self.how(f"{name}.weight") != "whole":
            problem = "transformers cuts or joins its weight when it loads it, and would not do so to its scales"
        else:
            return
        raise ValueError(f"{name} cannot be saved in float8: {problem}; leave it out with convert's filter_fn")

    @torch.no_grad()
    def _quantized(self, name: str) -> dict[str, Tensor]:
        layer, prefix = self.source.layers[name], module_of(self.stored[f"{name}.weight"].keys[0])
        data, scale = _cast(layer, self.source.tensors.get(f"{name}.weight"), self.scheme)
        tensors = {"weight": data, self.scheme.scale: scale.reshape(1) if self.scheme.rule.block == TENSOR else scale}
        if name in self.input_scales:
            tensors[INPUT_SCALE] = self.input_scales[name].to(data.device)
        return {f"{prefix}.{entry}": tensor for entry, tensor in tensors.items()}

    def _plain(self, keys: list[str]) -> dict[str, Tensor]:
        return as_saved(self.source.skeleton, {key: whole(self.source.tensors[key]) for key in keys})

    def _groups(self) -> Iterator[dict[str, Tensor]]:
        together = [key for key in self.source.expected if self.how(key) == "rearranged"]
        for key in self.source.expected:
            if key.endswith(".weight") and module_of(key) in self.source.layers:
                yield self._quantized(module_of(key))
            elif self.how(key) == "whole":
                yield {self.stored[key].keys[0]: whole(self.source.tensors[key])}
            elif self.how(key) == "experts":
                yield self._plain([key])
        yield self._plain(together)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor.contiguous()) for group in self._groups() for name, tensor in group.items())


def quantized_weights(model: nn.Module, *, scheme: str = "block") -> Iterator[tuple[str, Tensor]]:
    """The tensors that `save_quantized` writes, as `(name, tensor)`, on the model's device.

    Each layer is cast when its turn comes, so finish reading before the next optimizer step. Some tensors share the
    model's memory. Under FSDP2 every rank must read them all, and each gets them whole.
    """
    return iter(Export(model, scheme))
