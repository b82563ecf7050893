"""The two buffers that bear the names under which a frozen weight is saved.

Other libraries take each key of a `state_dict` for the name of a tensor in the module. So these buffers exist, but they
start empty, or DDP would send the weight at every step. Reading one as an attribute gives the weight's own memory, and
setting one changes the weight. That is how accelerate loads, moves and offloads it.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.nn.frozen_holder import put_memory
from fp8func.nn.frozen_weight import FrozenWeight
from fp8func.nn.read_only import refuse_write
from fp8func.ops import Float8

DATA, SCALES = "fp8_weight_data", "fp8_weight_scales"


def _weight(layer: Any) -> FrozenWeight | None:
    """The layer's frozen weight. None if FSDP2 has sharded or gathered it, or if another tensor has taken its place."""
    holder, name = layer.fp8_holder()
    weight = compat.own_tensors(holder)[0].get(name)
    return weight if type(weight) is FrozenWeight and weight.fp8_merges is not None else None


def read_buffer(layer: Any, key: str) -> Tensor:
    """The weight's bytes or scales. Compiled code, and a layer for which `_weight` finds none, get the empty buffer."""
    weight = None if torch.compiler.is_compiling() else _weight(layer)
    if weight is None:
        return compat.own_tensors(layer)[1][key]
    data, scales = weight.stored()
    return scales if key == SCALES else data


def _write_buffer(layer: Any, key: str, tensor: Tensor) -> None:
    if (weight := _weight(layer)) is None:
        refuse_write()
    parts = dict(zip((DATA, SCALES), weight.stored(), strict=True))
    if tensor.shape != parts[key].shape:
        raise ValueError(f"this layer's {key} has shape {tuple(parts[key].shape)}, not {tuple(tensor.shape)}")
    parts[key] = tensor.to(parts[key].dtype).contiguous()
    new = FrozenWeight.of(Float8(*parts.values()), weight.fp8_layout, weight.dtype, weight.fp8_merges)
    holder, name = layer.fp8_holder()
    put_memory(holder, name, new)


def _for_fsdp1(reference: Any, key: str) -> Tensor:
    """The tensor that FSDP1 broadcasts in place of an empty buffer.

    FSDP1 has moved the buffer to its device by now, but it does not know of the weight. So a weight that is still on
    the meta device gets its memory here.
    """
    layer = reference()
    if (tensor := read_buffer(layer, key)).is_meta:
        _write_buffer(layer, key, torch.empty_like(tensor, device=compat.own_tensors(layer)[1][key].device))
    return read_buffer(layer, key)


@torch.inference_mode(False)
def empty_buffers(layer: Any, device: torch.device) -> dict[str, Tensor]:
    """The two empty buffers. They are float32, because FSDP1 casts the saved scales to their buffer's dtype."""
    buffers = {key: torch.empty(0, dtype=torch.float32, device=device) for key in (DATA, SCALES)}
    for key, buffer in buffers.items():
        compat.let_fsdp1_send(buffer, functools.partial(_for_fsdp1, weakref.ref(layer), key))
    return buffers


class Buffers(dict[str, Any]):
    """A frozen layer's `_buffers`. torch and accelerate assign to that dict directly, so it passes writes on."""

    def __init__(self, layer: Any, buffers: dict[str, Any]) -> None:
        super().__init__(buffers)
        self.layer = weakref.ref(layer)

    def __setitem__(self, key: str, tensor: Any) -> None:
        if key not in (DATA, SCALES):
            super().__setitem__(key, tensor)
        elif tensor is not None and tensor is not self[key] and (tensor.numel() or hasattr(tensor, "fp8_values")):
            self._replace(key, tensor)

    @torch.compiler.disable(reason="pass a frozen weight as the parameter that it is, not under its state_dict keys")
    def _replace(self, key: str, tensor: Tensor) -> None:
        """Write a tensor into the weight.

        The old values are kept on the old buffer as `fp8_values`. `functional_call` assigns that buffer again when it
        ends, which restores them.
        """
        layer = self.layer()
        old = read_buffer(layer, key)
        _write_buffer(layer, key, vars(tensor).pop("fp8_values", tensor))
        self[key].fp8_values = old
        super().__setitem__(key, tensor.detach() if tensor.numel() else tensor)

    def __reduce__(self) -> Any:
        return dict, ({key: None if key in (DATA, SCALES) else tensor for key, tensor in self.items()},)
