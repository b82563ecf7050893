"""A stage's passes as two operators that run its plans. That spares compiled code a call for each cast and GEMM.

An operator takes a list of tensors, and a text with the stage's options and the tree that those tensors fill.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8func import compat, tracing
from fp8func.ops import library
from fp8func.recipe import resolve
from fp8func.runtime import literals, shared_casts
from fp8func.runtime.options import stage_for
from fp8func.runtime.packing import Packed, fill
from fp8func.stages.call import Call, Gradients, Layer, Options, Renewed, Trainable, WeightShape
from fp8func.stages.stage import Grads, Stage, no_totals

_UNBATCHED = "a compiled float8 layer cannot be batched"


@functools.cache
def _decode(text: str) -> tuple[Stage[Any], Any]:
    options, template = literals.typed(library.from_text(text))
    return stage_for(options), template


def _new_tensors(result: Any, given: list[Tensor]) -> list[Tensor]:
    return Packed(result, given).take()[len(given) :]


def _forward_pass(text: str, tensors: list[Tensor]) -> list[Tensor]:
    stage, template = _decode(text)
    call = fill(template, tensors)
    tracing.pin((call.layers, call.adapters))
    return _new_tensors(stage.forward(call), tensors)


def _backward_pass(text: str, tensors: list[Tensor]) -> list[Tensor]:
    stage, template = _decode(text)
    grads, saved = fill(template, tensors)
    return _new_tensors(stage.products(grads, saved, no_totals(stage.options))._replace(scale=None), tensors)


def _forward_flops(text: str, shapes: list[Any], **_: Any) -> int:
    call = fill(_decode(text)[1], shapes)
    rows = call.x[0] if call.route is None else math.prod(call.route.slots)
    weights = [layer.weight.shape if isinstance(layer.weight, WeightShape) else layer.weight for layer in call.layers]
    return 2 * rows * sum(shape[-2] * shape[-1] for shape in weights)


def _backward_flops(text: str, shapes: list[Any], **_: Any) -> int:
    stage, template = _decode(text)
    grads, saved = fill(template, shapes)
    return stage.backward_flops(next(grad for grad in grads if grad is not None)[0], saved)


def _define(name: str, function: Callable[..., Any], flops: Callable[..., int]) -> Any:
    schema = f"{name}(str form, Tensor[] tensors) -> Tensor[]"
    return library.define_gemm(schema, tracing.planned(function), function, flops, _UNBATCHED)


_forward = _define("forward", _forward_pass, _forward_flops)
_backward = _define("backward", _backward_pass, _backward_flops)


def _by_operator(operator: Any, options: Options, arguments: Any, parts_result: Any) -> Any:
    """Run a pass as one operator. `parts_result` comes from tracing the same pass cast by cast.

    It gives only the form of the result. Nothing reads its tensors, so the compiler drops the code that makes them.
    """
    packed = Packed(arguments)
    tensors = packed.take()
    text = library.as_text(literals.untyped((options, packed.template)))
    return Packed(parts_result, tensors).unpack(tensors + operator(text, tensors))


def _as_argument(layer: Layer) -> Layer:
    """A weight that is cast already may be a subclass without values. The pass needs only its shape."""
    if layer.cast is None:
        return layer._replace(probe=None)
    weight: Any = WeightShape(tuple(layer.weight.shape))
    return layer._replace(weight=weight, probe=None, cast=layer.cast._replace(source=None))


class Compiled(Stage[Any]):
    """A stage whose GEMMs and casts are operators. The compiler still sees what it can fuse with other code."""

    def __init__(self, stage: Stage[Any], has_whole_forward: bool) -> None:
        super().__init__(stage.options)
        self.stage, self.has_whole_forward = stage, has_whole_forward

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], Any]:
        if not self.has_whole_forward:
            return self.stage.forward(call)
        call = call._replace(layers=tuple(map(_as_argument, call.layers)))
        return _by_operator(_forward, self.options, call, self.stage.forward(call))

    def recast_input(self, saved: Any) -> Any:
        return self.stage.recast_input(saved)

    def products(self, grads: Grads, saved: Any, totals: Sequence[Trainable]) -> Gradients:
        parts = self.stage.products(grads, saved, totals)._replace(scale=None)
        return _by_operator(_backward, self.options, (list(grads), saved), parts)

    def through_prologue(self, gradients: Gradients, saved: Any) -> Gradients:
        return self.stage.through_prologue(gradients, saved)


def _is_repeated(call: Call) -> bool:
    """Whether the graph that is being traced has used one of these weights before. This marks them."""
    is_repeated = any(hasattr(layer.weight, "fp8_traced") for layer in call.layers)
    for layer in call.layers:
        if compat.may_mutate(layer.weight):
            vars(layer.weight)["fp8_traced"] = True
    return is_repeated


def for_compiler(stage: Stage[Any], call: Call, is_outermost: bool) -> Stage[Any]:
    """The stage as the compiler should see it.

    It gets the forward pass in parts where it gains by that. It can merge the casts of a weight that comes again, and
    those of an input that has no state. In a checkpoint or with a memory budget, it chooses which GEMMs to run again.
    """
    options = stage.options
    recipes = [resolve(layer.recipe) for layer in options.layers]
    if options.loss or options.exact or any(recipe.high_precision for recipe in recipes):
        return stage
    if options.precast or options.scatter:  # collectives must stay visible, and operators need the real input
        return stage
    sharing = shared_casts.stage_for(options, call)
    if not compat.may_mutate(call.x):
        return sharing or stage
    if sharing is not None:
        return Compiled(sharing, False)
    is_shareable = recipes[0].input.kind != "delayed" and options.producer == "plain" and not options.routing
    chooses = not is_outermost or compat.has_memory_budget()
    return Compiled(stage, not (chooses or _is_repeated(call) or is_shareable))
