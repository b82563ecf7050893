"""End a model's steps without its optimizer, which `prepare` never sees.

Only the backward pass runs Python under every trainer and every compiler. So the layers' probes tell when one is
running, and one parameter's gradient tells whether the gradients were cleared since the last. That shows how many
passes a step has, and from then on a step ends with its last pass, where no checkpoint has anything left to recompute.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fp8func import compat
from fp8func.nn.linear import StatefulLayer
from fp8func.nn.update import precomputing_layers, update_model

Owner = TypeVar("Owner")

# If the gradients are never seen cleared, a step ends after this many passes. The number is odd, so that it does not
# fall on the last pass of a long first step, after which the user may still want that step's metrics.
_LONGEST = 31
_PATIENCE = 16  # steps that the user may leave unended before they are ended here again
_NEEDS_GROUP = (
    "after float8_all_gather(precompute=True), the ranks must end each step together, which prepare cannot do; "
    "call fp8func.update_after_step(model, optimizer, group=mesh)"
)


def _weak_hook(owner: Owner, method: Callable[[Owner], None]) -> Callable[[Tensor], None]:
    """A tensor's hook that calls a method of `owner` while that lives.

    The garbage collector cannot always see through a tensor's hooks, so a strong reference could keep a model for good.
    """
    reference = weakref.ref(owner)

    def hook(_: Tensor) -> None:
        if (alive := reference()) is not None:
            method(alive)

    return unserializable_hook(hook)


class _Witness:
    """Watches one parameter's gradient, to see when it is cleared.

    The parameter itself would not show a step, since fused optimizers move no version counter.
    """

    def __init__(self) -> None:
        self.parameter: Tensor | None = None
        self.handle: RemovableHandle | None = None
        self.remembered: tuple[weakref.ref[Tensor], int | None] | None = None  # the gradient and its version
        self.was_cleared = False

    def look(self) -> None:
        """Note whether the gradient was cleared. This must run before a backward pass adds to it."""
        if self.remembered is None or self.parameter is None:
            return
        (reference, version), self.remembered = self.remembered, None
        grad = self.parameter.grad
        if grad is None or version is None:  # DDP may move a view to another bucket without clearing it
            self.was_cleared = grad is None
        else:
            self.was_cleared = grad is not reference() or compat.own_version(grad) != version

    def remember(self, model: nn.Module) -> None:
        """Note the gradient after a backward pass. If the parameter has none, as FSDP can cause, watch another."""
        if self.parameter is None or self.parameter.grad is None:
            trained = [each for each in model.parameters() if each.requires_grad and each.is_leaf]
            # The smallest, since a hook keeps a large weight's gradient from being added inside its GEMM.
            self.watch(min((each for each in trained if each.grad is not None), key=Tensor.numel, default=None))
        grad = None if self.parameter is None else self.parameter.grad
        self.remembered = None if grad is None else (weakref.ref(grad), compat.own_version(grad))
        self.was_cleared = False

    def watch(self, parameter: Tensor | None) -> None:
        if self.handle is not None:
            self.handle.remove()
        self.parameter = parameter
        self.handle = None if parameter is None else parameter.register_hook(_weak_hook(self, _Witness.look))


class Clock:
    """Counts one model's backward passes and steps. Its layers hold it, but a copy of a layer gets none."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.hook = _weak_hook(self, Clock._note_pass)  # for the layers' probes
        self.witness = _Witness()
        self.tasks: set[int] = set()  # the running backward pass, and those nested in it
        self.lengths: list[int] = []  # of the last two steps, in passes
        self.passes = 0  # of this step
        self.unended = 0  # passes since a step was last ended
        self.wait = 0  # steps for which the user is still expected to end them
        self.has_ended_step = False  # whether this clock ended a step with the latest pass

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def stand_aside(self) -> None:
        """The user has ended a step, so leave the next ones to the user too."""
        self.wait, self.has_ended_step = _PATIENCE, False

    def _note_pass(self) -> None:
        if (task := compat.backward_id()) in self.tasks or task < 0:
            return
        self.tasks.add(task)
        self.witness.look()
        compat.after_backward(self._queue_last)

    def _queue_last(self) -> None:
        if (node := compat.running_node()) is None:
            compat.after_backward(self._end_pass)  # behind DDP's callback, which writes the gradients
            return

        # This pass ran inside a node of another, as a reentrant checkpoint's does. Only the outermost counts.
        def resume(*_: Any) -> None:
            handle.remove()
            self._note_pass()

        handle = node.register_hook(resume)

    def _end_pass(self) -> None:
        self.tasks.clear()
        if compat.is_traced() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return
        if self.witness.was_cleared:
            self.lengths, self.passes = [*self.lengths[-1:], self.passes], 0
            self.wait = max(0, self.wait - 1)
        self.witness.remember(self.model)
        self.passes += 1
        self.unended += 1
        expected = max(self.lengths, default=0)  # an epoch's last step may be short
        is_due = self.passes == expected or self.unended >= max(_LONGEST, 2 * expected)
        self.has_ended_step = False
        if is_due and not self.wait:
            self._end_step()

    def _end_step(self) -> None:
        """Each rank ends its own step, with no collective: ranks need not agree on a prediction."""
        try:
            update_model(self.model)
        except ValueError:
            if precomputing_layers(_layers(self.model)):
                raise ValueError(_NEEDS_GROUP) from None
            raise
        self.wait, self.unended, self.has_ended_step = 0, 0, True


def _layers(model: nn.Module) -> list[StatefulLayer]:
    return [module for module in model.modules() if isinstance(module, StatefulLayer)]


class OwnSteps:
    """A model's `fp8_steps`. It gives the layers their clock, and those of a copy of the model another."""

    def __init__(self, model: nn.Module, layers: list[StatefulLayer]) -> None:
        self.model, self.layers, self.clock = model, layers, Clock(model)
        for layer in layers:
            layer.fp8_set_clock(self.clock)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "layers": _layers(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        OwnSteps.__init__(self, **state)

    def remove(self) -> None:
        self.clock.witness.watch(None)
        for layer in self.layers:
            if getattr(layer, "fp8_clock", None) is self.clock:
                layer.fp8_set_clock(None)


def _inside_wrappers(model: nn.Module) -> nn.Module:
    """The model inside any wrappers, such as peft's, which are discarded when its adapters are merged.

    A wrapper has no parameters or state of its own, and a single child that has children.
    """
    if isinstance(model, StatefulLayer) or list(model.parameters(recurse=False)):
        return model
    children = list(model.children())
    if len(children) != 1 or not list(children[0].children()):
        return model
    return _inside_wrappers(children[0])


def end_own_steps(model: nn.Module) -> None:
    """From now on the model's steps end by themselves. One clock serves all that is inside it."""
    for module in model.modules():
        if (earlier := vars(module).pop("fp8_steps", None)) is not None:
            earlier.remove()
    inner = _inside_wrappers(model)
    vars(inner)["fp8_steps"] = OwnSteps(inner, _layers(inner))
