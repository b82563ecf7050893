"""How layers that read one input get their outputs from one call, though their module calls them one by one."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.runtime import checks
from fp8func.stages.call import Adapters, Call

Outputs = list[tuple[nn.Module, Tensor]]  # each layer that has yet to collect its output, with that output


def collect(outputs: Outputs, layer: nn.Module) -> Any:
    """Take this layer's output off the list; None if it has none there."""
    for i, (reader, output) in enumerate(outputs):
        if reader is layer:
            del outputs[i]
            return output
    return None


class Handover:
    """A note on a tensor that names the layers that read it. The first of them to be called runs them all."""

    def __init__(self, readers: tuple[Any, ...], callers: tuple[Any, ...], adapters: Adapters) -> None:
        self.readers = readers
        self.callers = callers  # who collects each output: the reader, or the module of the adapter that is in it
        self.adapters = adapters
        self.outputs: Outputs | None = None


class Skipped:
    """Stands for a norm's output that is never computed. It goes only to code that is known to read no values."""

    def __init__(self, start: Call, outputs: Outputs) -> None:
        self.start = start  # the fused call, without its layers
        self.outputs = outputs
        self.shape = start.x.shape

    ndim = property(lambda self: self.start.x.ndim)
    dtype = property(lambda self: self.start.x.dtype)
    device = property(lambda self: self.start.x.device)

    def size(self, *args: Any, **kwargs: Any) -> Any:
        return self.start.x.size(*args, **kwargs)

    def dim(self) -> int:
        return self.start.x.ndim


def _circumstances(x: Tensor) -> Any:
    """What must not change between a note and its use. A checkpointed region is replayed without outer notes."""
    if x.is_inference():  # it has no version
        return None
    return compat.versions([x]), torch.is_grad_enabled(), checks.autocast_dtype(x), compat.saved_tensor_hook()


def _is_fresh(x: Tensor) -> bool:
    stamp = getattr(x, "fp8_stamp", None)
    return stamp is not None and stamp == _circumstances(x)


# Dynamo can read none of the circumstances. It runs these two on its fake tensors, and can read their results' sizes.
@torch.compiler.allow_in_graph
def _stamp_in_graph(x: Any) -> Tensor:
    x.fp8_stamp = _circumstances(x)
    return torch.empty(0)


@torch.compiler.allow_in_graph
def _check_in_graph(x: Tensor) -> Tensor:
    return torch.empty(int(_is_fresh(x)))


def hand_over(x: Any, note: Handover) -> Any:
    """`x` with this note. Compiled code may not mark its inputs, so it gets an alias."""
    if torch.compiler.is_compiling():
        x = x.view_as(x)
        _stamp_in_graph(x)
    else:
        x.fp8_stamp = _circumstances(x)
    x.fp8_handover = note
    return x


def take_back(x: Any) -> None:
    """Void the note once the readers' module has run, since that may have kept or returned its input."""
    if torch.compiler.is_compiling():
        x.fp8_handover.outputs = []
    else:
        vars(x).pop("fp8_handover", None)
        vars(x).pop("fp8_stamp", None)


def handover_of(x: Any) -> Handover | None:
    """The note on a tensor that has one, unless it is stale."""
    is_fresh = _check_in_graph(x).shape[0] if torch.compiler.is_compiling() else _is_fresh(x)
    return x.fp8_handover if is_fresh else None
