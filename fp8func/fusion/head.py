"""A language model's head and loss. With labels, the model's own forward method gets pending logits from its head."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8func import compat
from fp8func.functional.linear import layer_of
from fp8func.fusion import probe
from fp8func.fusion.logits import Pending, defer
from fp8func.fusion.view import View, with_call
from fp8func.nn.patch import Patch
from fp8func.nn.projection import Projection, can_join, is_untouched, run_modules
from fp8func.recipe import GEMMS, Recipe
from fp8func.runtime.run import run
from fp8func.stages.call import Call, Layer
from fp8func.state.types import fresh_state

_LABELS = ("labels", "targets", "target")
_EXACT = fresh_state(Recipe.dynamic(high_precision=tuple(GEMMS)), device="cpu")


def _layer(head: Any) -> tuple[Layer, Callable[..., Tensor]]:
    """The head as it is now, and how to run its loss."""

    def run_call(call: Call) -> Tensor:
        is_stateless = call.layers[0].probe is None and getattr(head, "fp8_slot", None) is None
        return run(call)[0][0] if is_stateless else run_modules((head,), call)[0]

    if not isinstance(head, Projection):
        return layer_of(head.weight, head.bias, _EXACT, True), run_call
    layer = head.fp8_checked(head.fp8_own())
    return layer if head.fp8_slot is None else layer._replace(probe=None), run_call


def _can_defer(head: Any) -> bool:
    if type(head) is nn.Linear:
        return is_untouched(head) and compat.has_memory(head.weight)
    return can_join(head)


class FusedLoss(Patch):
    def __init__(self, module: nn.Module, head: str, labels: str, position: int) -> None:
        super().__init__(module)
        self.head, self.labels, self.position = head, labels, position

    @property
    def layers(self) -> tuple[nn.Module, ...]:
        return (getattr(self.module, self.head),)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels = args[self.position] if len(args) > self.position else kwargs.get(self.labels)
        head = getattr(module, self.head)
        if labels is None or compat.is_traced() or not _can_defer(head):  # pending logits could not leave a graph
            return self.examined(module, *args, **kwargs)
        calls: list[Pending] = []

        def deferred(*args: Any, **kwargs: Any) -> Tensor:
            x = probe.only_input(args, kwargs)
            if not (probe.is_tokens(x) and compat.has_memory(x)):
                return head(*args, **kwargs)
            logits = defer(x, *_layer(head))
            calls.append(logits.fp8_pending)
            return logits

        overrides: dict[str, Any] = {self.head: with_call(head, deferred)}
        if (compiled := vars(module).get("_loss_function")) is not None:  # where transformers keeps a user's own
            overrides["loss_function"] = compat.uncompiled(compiled)
        output = self.examined(View(module, overrides), *args, **kwargs)
        for pending in calls:
            pending.seal()
        return output


def find_loss(module: nn.Module) -> FusedLoss | None:
    """A language model takes labels, and has a child with one output for each row of an embedding."""
    layers = {n: child for n, child in module.named_children() if isinstance(child, nn.Linear | Projection)}
    names = list(inspect.signature(type(module).forward).parameters)[1:] if layers else []
    if (labels := next((name for name in _LABELS if name in names), None)) is None:
        return None
    sizes = {each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)}
    heads = [name for name, layer in layers.items() if getattr(layer, "out_features", None) in sizes]
    return FusedLoss(module, heads[-1], labels, names.index(labels)) if heads else None
