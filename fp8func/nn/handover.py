"""A note that rides on a tensor, and tells the layers that read it how it was made and which others will read it.

`fuse` leaves such notes, only on tensors that it has just made. They change no result, and a layer that finds none,
or a stale one, computes from the tensor itself.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.runtime import checks
from fp8func.stages.call import Call


class Handover:
    def __init__(self, call: Call, readers: tuple[Any, ...]) -> None:
        self.call = call  # without layers: the tensor's values, or the norm that gives them
        self.readers = readers
        self.outputs: list[tuple[nn.Module, Tensor]] | None = None  # those that their layers have yet to collect


def _circumstances(y: Tensor, x: Tensor, gain: Tensor | None) -> Any:
    """What must not change between a note and its use. A checkpointed region is replayed without outer notes."""
    versions = compat.watched_versions(y, x, gain)
    return versions and (versions, torch.is_grad_enabled(), checks.autocast_dtype(y), compat.saved_tensor_hook())


def _is_fresh(y: Tensor, x: Tensor, gain: Tensor | None) -> bool:
    stamp = getattr(y, "fp8_stamp", None)
    return stamp is not None and stamp == _circumstances(y, x, gain)


# Dynamo can read none of the circumstances. It runs these two on its fake tensors, and can read their results' sizes.
@torch.compiler.allow_in_graph
def _stamp_in_graph(y: Any, x: Tensor, gain: Tensor | None) -> Tensor:
    y.fp8_stamp = _circumstances(y, x, gain)
    return torch.empty(0)


@torch.compiler.allow_in_graph
def _check_in_graph(y: Tensor, x: Tensor, gain: Tensor | None) -> Tensor:
    return torch.empty(int(_is_fresh(y, x, gain)))


def hand_over(y: Any, call: Call, readers: tuple[Any, ...] = ()) -> Tensor:
    """`y`, with a note that it is what `call` would give its first layers."""
    if torch.compiler.is_compiling():
        _stamp_in_graph(y, call.x, call.gain)
    else:
        y.fp8_stamp = _circumstances(y, call.x, call.gain)
    y.fp8_handover = Handover(call, readers)
    return y


def handover_of(y: Tensor) -> Handover | None:
    if (note := getattr(y, "fp8_handover", None)) is None:
        return None
    if torch.compiler.is_compiling():
        return note if _check_in_graph(y, note.call.x, note.call.gain).shape[0] else None
    return note if _is_fresh(y, note.call.x, note.call.gain) else None


def origin(y: Tensor) -> Call:
    """The start of a call that reads `y`."""
    note = handover_of(y)
    return Call(y, ()) if note is None else note.call
