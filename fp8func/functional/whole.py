"""A stage's whole forward pass as one operator, which spares compiled code a call for each cast and GEMM."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.functional import plan
from fp8func.functional.call import Call, LayerOptions, Options
from fp8func.functional.replay import Forward, Replayed, Wrapper, call_of, made_by, tensors_of
from fp8func.ops import library, shortcut
from fp8func.recipe import resolve


def _can_be_taped(call: Call, options: Options) -> bool:
    if options.loss or options.routing or options.exact or any(own.precast for own in options.layers):
        return False
    readers = options.layers[:-1] if options.activation else options.layers
    renews_several = len(readers) > 1 and not readers[0].module
    rounds_bias = any(layer.bias is not None and layer.bias.dtype != options.dtype for layer in call.layers)
    return not (renews_several or rounds_bias or any(resolve(own.recipe).high_precision for own in options.layers))


def takes(call: Call, options: Options) -> bool:
    """Whether the compiler would gain nothing from seeing the parts. This marks the weights that it is tracing.

    It can merge the casts of an input that has no state, and those of a weight that comes again. With a memory budget,
    it chooses which GEMMs to compute again.
    """
    if not (compat.may_mutate(call.x) and _can_be_taped(call, options)) or compat.has_memory_budget():
        return False
    is_repeated = any(hasattr(layer.weight, "fp8_traced") for layer in call.layers)
    for layer in call.layers:
        if compat.may_mutate(layer.weight):
            vars(layer.weight)["fp8_traced"] = True
    return not is_repeated and all(resolve(own.recipe).input.kind == "delayed" for own in options.layers)


@functools.cache
def _stage(text: str) -> Replayed:
    options: Any = Options(*library.from_text(text))
    layers = tuple(LayerOptions(recipe, getattr(torch, dtype), *flags) for recipe, dtype, *flags in options.layers)
    dtypes = {name: getattr(torch, getattr(options, name)) for name in ("x_dtype", "dtype")}
    return Replayed(plan.dispatched(options._replace(layers=layers, **dtypes)), plan.build)


def _real(text: str, tensors: list[Any]) -> list[Tensor]:
    return _stage(text).made(tensors)


def _fake(text: str, tensors: list[Any]) -> list[Tensor]:
    stage = _stage(text).stage
    return made_by(stage.forward(call_of(stage.options, tensors)), tensors)[1]


def _flops(text: str, shapes: list[Any], **_: Any) -> int:
    call: Any = call_of(_stage(text).options, shapes)
    return 2 * call.x[0] * sum(math.prod(layer.weight) for layer in call.layers)


_forward = library.define_gemm(
    "forward(str options, Tensor?[] tensors) -> Tensor[]",
    _real,
    _fake,
    _flops,
    "a compiled float8 layer cannot be batched",
)
shortcut.bypass(_forward, _real)


class Whole(Wrapper):
    def forward(self, call: Call) -> Forward:
        """The parts are traced only for the form of their result. Nothing reads them, so the compiler drops them."""
        form = made_by(self.stage.forward(call), given := tensors_of(call))[0]
        return form.unpack(given + _forward(library.as_text(self.options), given))
