"""A converted model's tensors as a serving checkpoint holds them, one layer at a time."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import scaling
from fp8func.functional.quantize import quantize_weight
from fp8func.hf import experts, vllm
from fp8func.hf.layout import Layout
from fp8func.hf.names import as_saved, module_of
from fp8func.hf.schemes import INPUT_SCALE, Scheme, as_scheme
from fp8func.hf.source import Source, whole
from fp8func.nn.frozen_weight import trimmed
from fp8func.nn.inference import InferenceLayer
from fp8func.nn.state import get_state
from fp8func.ops import Float8
from fp8func.recipe import TENSOR
from fp8func.state.types import LinearState, fresh_state


def _why_no_input_scale(layer: Any) -> str:
    """The cause, and how to get a scale."""
    if layer.recipe.rules[0].kind != "delayed":
        return "its recipe keeps none. Train a few steps with the default recipe, before any to_inference"
    cause = "it has seen no training step since it was converted, or since it loaded a checkpoint without a state"
    if not layer.fp8_persistent:
        cause += (
            ". After prepare or persistent=False no checkpoint has one, so every load drops the scales, "
            "also that of Trainer's load_best_model_at_end"
        )
    return (
        f"{cause}. Run a few typical batches forward and backward in training mode, which needs no optimizer, "
        "and then call fp8func.update_model(model)"
    )


def _input_scale(name: str, layer: Any, scheme: Scheme) -> Tensor:
    """The scale that the layer's next cast of its input would try, for e4m3."""
    rule, scale = layer.recipe.rules[0], torch.zeros(())
    if rule.kind == "static":
        scale = scaling.scale_of(torch.tensor(rule.amax), rule)
    elif rule.kind == "delayed":
        own: Any = layer.fp8_own().state.input if isinstance(layer, InferenceLayer) else get_state(layer)[""].input
        scale = scale if own.scale is None else scaling.prediction(own.scale, own.initialized)
    if not scale > 0:
        raise ValueError(
            f'scheme="tensor" takes its input scales from the trained state, and {name} has none: '
            f'{_why_no_input_scale(layer)}; or pass scheme="channel"'
        )
    return (scale * (rule.largest / scheme.rule.largest)).reshape(1)


def _cast(weight: Tensor, state: LinearState) -> Float8:
    return trimmed(quantize_weight(weight, state)[0].rows, weight.shape, state.recipe.rules[1].block)


def _values(layer: Any, weight: Tensor | None) -> Tensor:
    if weight is not None:
        return whole(weight)
    data, scale = layer.fp8_cast()
    return scaling.dequantize(data, scale, layer.recipe.rules[1].block)


def _stored(layer: Any, weight: Tensor | None, count: int, scheme: Scheme) -> list[Float8]:
    """A weight as `count` float8 matrices. They have the layer's own bytes, if the scheme can hold those.

    For a frozen layer, `weight` is None.
    """
    own = scheme.fits(layer.recipe) or getattr(layer, "fp8_scheme", None) == scheme.name
    if own and weight is None:
        cast = layer.fp8_cast()
    else:
        weight = _values(layer, weight)
        if own:
            layer.fp8_mend(weight.device)
        cast = _cast(weight, layer.fp8_state() if own else fresh_state(scheme.cast, device=weight.device))
    if cast.data.ndim == 2:
        return [cast]
    if parts := experts.split(cast, (layer.recipe if own else scheme.cast).rules[1].block, count, scheme):
        return parts
    if own:
        warnings.warn(
            "these experts' blocks of 128 rows reach from gate into up, which are stored apart; "
            "they are cast anew, and differ from the bytes that training computes with",
            stacklevel=2,
        )
    state = fresh_state(scheme.cast, device=cast.data.device)
    return [_cast(part, state) for part in experts.matrices(_values(layer, weight), count)]


class Export:
    """Iterates over a checkpoint's tensors. All checks are made when it is built, before any rank starts to gather."""

    def __init__(self, source: Source, scheme: Scheme) -> None:
        self.source, self.layout = source, Layout(source, scheme)
        self.scheme = self.layout.scheme
        scaled = self.layout.float8.items() if scheme.has_input_scale else ()
        self.input_scales = {key: _input_scale(module_of(key), layer, scheme) for key, layer in scaled}

    @torch.no_grad()
    def _quantized(self, key: str) -> dict[str, Tensor]:
        names, scheme, tensors = self.layout.stored[key].keys, self.scheme, {}
        casts = _stored(self.source.layers[key], self.source.tensors.get(key), len(names), scheme)
        for name, (data, scale) in zip(names, casts, strict=True):
            tensors[name] = data
            tensors[f"{module_of(name)}.{scheme.scale}"] = scale.reshape(1) if scheme.rule.block == TENSOR else scale
            if key in self.input_scales:
                tensors[f"{module_of(name)}.{INPUT_SCALE}"] = self.input_scales[key].to(data.device, copy=True)
        return tensors

    @torch.no_grad()
    def _high_precision(self, key: str) -> Tensor:
        if key in self.source.tensors:
            return whole(self.source.tensors[key])
        frozen = self.source.layers[key]
        values = _values(frozen, None).to(self.source.expected[key].dtype)
        return values.mT if frozen.fp8_transposed else values

    def _plain(self, keys: list[str]) -> dict[str, Tensor]:
        return as_saved(self.source.skeleton, {key: self._high_precision(key) for key in keys})

    def _transposed(self, key: str) -> Tensor:
        """A high-precision stack, transposed as vLLM expects it.

        transformers tells the two layouts apart by their shapes alone. It would not turn a square stack back, so that
        is saved as it is.
        """
        stack = self._high_precision(key)
        if stack.shape[1] != stack.shape[2]:
            return stack.mT
        warnings.warn(
            f"{key} has square matrices, which vLLM reads transposed and transformers does not; they are saved for "
            "transformers. For vLLM, convert the model with experts=True",
            stacklevel=2,
        )
        return stack

    def _groups(self) -> Iterator[dict[str, Tensor]]:
        layout, float8 = self.layout, self.layout.float8
        rearranged = []  # transformers may join these with each other, so they are converted together
        for key in self.source.expected:
            if key in float8:
                yield self._quantized(key)
            elif layout.text_type in vllm.TRANSPOSED and layout.is_stack(key):
                yield {layout.stored[key].keys[0]: self._transposed(key)}
            elif layout.how(key) == "whole":
                yield {layout.stored[key].keys[0]: self._high_precision(key)}
            elif layout.how(key) == "experts":
                yield self._plain([key])
            else:
                rearranged.append(key)
        yield self._plain(rearranged)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor.contiguous()) for group in self._groups() for name, tensor in group.items())


def quantized_weights(model: nn.Module, *, scheme: str = "block") -> Iterator[tuple[str, Tensor]]:
    """The model's tensors as `save_quantized` writes them, as `(name, tensor)`, on the model's device.

    Each layer is cast when its turn comes, so finish reading before the next optimizer step. Some tensors share the
    model's memory. Under FSDP2 and ZeRO-3 every rank must read them all, and each gets them whole.

    >>> import transformers
    >>> sizes = dict(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    >>> model = fp8func.convert(model, filter_fn=lambda module, name: name != "lm_head")
    >>> tensors = dict(quantized_weights(model, scheme="channel"))
    >>> tensors["model.layers.0.mlp.up_proj.weight_scale"].shape
    torch.Size([32, 1])
    """
    wanted = as_scheme(scheme)
    export = Export(Source(model), wanted)
    for note in export.layout.notes():
        warnings.warn(note, stacklevel=2)
    return iter(export)
