"""A language model's head and loss. With labels, the model's own forward method gets pending logits from its head."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.functional.linear import layer_of
from fp8func.fusion import probe
from fp8func.fusion.pending import Pending
from fp8func.fusion.usage import Usage
from fp8func.fusion.view import View, with_call
from fp8func.nn.patch import Patch
from fp8func.nn.projection import Projection, features_of, run_modules
from fp8func.recipe import GEMMS, Recipe
from fp8func.runtime.run import run
from fp8func.stages.call import Call, Layer
from fp8func.state.types import fresh_state

_LABELS = ("labels", "targets", "target")
_EXACT = fresh_state(Recipe.dynamic(high_precision=tuple(GEMMS)), device="cpu")


def _layer(head: Any) -> tuple[Layer, Callable[..., Tensor]]:
    """The head's present parameters and state, and a function that runs a call of its loss."""

    def run_call(call: Call) -> Tensor:
        is_stateless = call.layers[0].probe is None and getattr(head, "fp8_slot", None) is None
        return run(call)[0][0] if is_stateless else run_modules((head,), call)[0]

    if not isinstance(head, Projection):
        return layer_of(head.weight, head.bias, _EXACT, True), run_call
    layer = head.fp8_checked(head.fp8_own())
    if head.fp8_slot is not None:  # inside `functional_call`, which must leave the module's own state alone
        layer = layer._replace(probe=None)
    return layer, run_call


def copies_of(head: Any) -> list[nn.Module]:
    """If peft's `modules_to_save` names the head, its original and then each adapter's copy. Otherwise none."""
    children = compat.children(head) if isinstance(head, nn.Module) else {}
    return [head.original_module, *head.modules_to_save.values()] if "modules_to_save" in children else []


def active_copy(head: Any) -> Any:
    """The copy that peft's wrapper would call.

    Any other head is returned as it is. So is a wrapper with hooks or a forward method of its own, since skipping its
    call would lose those.
    """
    if not copies_of(head) or compat.has_hooks(head) or "forward" in vars(head):
        return head
    names = [] if head.disable_adapters else head.active_adapters
    is_adapted = names and all(name in head.modules_to_save for name in names)
    return head.modules_to_save[names[0]] if is_adapted else head.original_module


def head_obstacle(head: nn.Module) -> str:
    """Why the head itself must be called; "" if skipping that call loses nothing."""
    if type(head).forward not in (nn.Linear.forward, Projection.forward) or "forward" in vars(head):
        return "the head has an adapter, or another forward method"
    return "a hook is on the head" if compat.has_hooks(head) and not compat.has_only_fsdp_hooks(head) else ""


def _is_deferrable(head: Any, x: Any) -> bool:
    """Whether the input and the weight are plain tensors. A float8 layer may also have a weight that is cast."""
    if not (probe.is_tokens(x) and compat.has_memory(x)):
        return False
    weight = compat.own_tensors(head)[0].get("weight")
    return not hasattr(weight, "placements") if isinstance(head, Projection) else compat.has_memory(weight)


class _HeadCalls:
    """Stands in for the head during one call of the model."""

    def __init__(self, head: Any, usage: Usage) -> None:
        self.head, self.usage = head, usage
        # This is read once, since a checkpoint may repeat the head's call after `usage` has changed.
        self.is_read_expected = usage.expected.is_read
        self.is_sharded = compat.has_hooks(head)
        self.pending: list[Pending] = []
        self.reason = "the model's forward method does not call the head itself"

    def call(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_sharded:  # FSDP's hooks gather the weight before the forward method, and free it afterwards
            return compat.call_with_hooks(View(self.head, {"forward": self.forward}), *args, **kwargs)
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x = probe.only_input(args, kwargs)
        if compat.is_traced() or not _is_deferrable(self.head, x):
            self.reason = "the head's input or weight is not a plain tensor"
            return self.head.forward(*args, **kwargs)
        layer, run_call = _layer(self.head)
        pending = Pending(x, layer, run_call, self.usage, self.is_read_expected)
        self.pending.append(pending)
        return pending.logits(self.is_sharded)

    def finish(self) -> str:
        """Seal the logits, and tell why no loss was fused; "" if one was."""
        reasons = []
        while self.pending:  # a checkpoint may hold this object, which must then hold no logits
            pending = self.pending.pop()
            pending.seal()
            reasons.append(pending.reason)
        return min(reasons, default=self.reason)  # "" sorts first


class FusedLoss(Patch):
    """A language model's patch. Its `reason` is "" if the latest call's loss was fused, and None before any call."""

    usages: dict[bool, Usage] | None = None  # by whether gradients are enabled

    def __init__(self, module: nn.Module, head: str, labels: str, position: int) -> None:
        super().__init__(module)
        self.head, self.labels, self.position = head, labels, position

    def _head_of(self, module: nn.Module) -> Any:
        return active_copy(getattr(module, self.head))

    @property
    def layers(self) -> tuple[nn.Module, ...]:
        return (self._head_of(self.module),)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what earlier calls did with their logits. A copy of the model learns that anew."""
        return {name: value for name, value in vars(self).items() if name not in ("reason", "usages")}

    def _usage(self) -> Usage:
        if self.usages is None:
            self.usages = {False: Usage(), True: Usage()}
        return self.usages[torch.is_grad_enabled()]

    def _obstacle(self, module: Any, labels: Any) -> str:
        """Why this call's head cannot return pending logits; "" if it can."""
        if labels is None:
            return "the model was called without labels"
        if compat.is_traced():  # pending logits could not leave a graph
            return "the whole model is compiled or transformed"
        usage = self._usage()
        usage.start_call()
        return head_obstacle(self._head_of(module)) or usage.expected.obstacle

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels = args[self.position] if len(args) > self.position else kwargs.get(self.labels)
        if reason := self._obstacle(module, labels):
            self.report(reason)
            return self.examined(module, *args, **kwargs)
        calls = _HeadCalls(self._head_of(module), self._usage())
        overrides: dict[str, Any] = {self.head: with_call(calls.head, calls.call)}
        # transformers keeps a loss function that the user has set under this name. It may be compiled.
        if (compiled := vars(module).get("_loss_function")) is not None:
            overrides["loss_function"] = compat.uncompiled(compiled)
        output = self.examined(View(module, overrides), *args, **kwargs)
        if isinstance(calls.head, Projection) and torch.is_grad_enabled():  # a call in training that is not TRL's
            calls.head.fp8_record.under_trl = ""
        self.report(calls.finish())
        return output


def find_loss(module: nn.Module) -> FusedLoss | None:
    """The patch for a module that takes labels, and has a child with one output for each row of an embedding."""
    children = {name: active_copy(child) for name, child in module.named_children()}
    layers = {name: child for name, child in children.items() if isinstance(child, nn.Linear | Projection)}
    names = list(inspect.signature(type(module).forward).parameters)[1:] if layers else []
    if (labels := next((name for name in _LABELS if name in names), None)) is None:
        return None
    sizes = {each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)}
    outputs = {name: features_of(layer)[0] for name, layer in layers.items() if hasattr(layer, "out_features")}
    heads = [name for name, count in outputs.items() if count in sizes]
    return FusedLoss(module, heads[-1], labels, names.index(labels)) if heads else None
