"""A module with frozen weights among its parameters: how they are assigned, moved, and kept out of `state_dict`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.nn.frozen_shard import note_ranks, shard_of
from fp8func.nn.frozen_weight import FrozenWeight, Layout
from fp8func.nn.read_only import refuse_write, warn_stays_frozen


@contextlib.contextmanager
def replaced(module: nn.Module, values: Mapping[str, Tensor | None]) -> Iterator[None]:
    """Inside this context the module has other values for some parameters. torch skips a parameter that is None."""
    parameters = compat.own_tensors(module)[0]
    originals = {name: parameters[name] for name in values if name in parameters}
    parameters.update({name: values[name] for name in originals})
    try:
        yield
    finally:
        parameters.update(originals)


@contextlib.contextmanager
def weights_as_bytes(model: nn.Module) -> Iterator[None]:
    """Inside this context each frozen weight is a uint8 tensor of its real size, on the meta device.

    Code that measures a model's memory by its parameters would otherwise count frozen weights in the model's dtype.
    """
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            own = compat.own_tensors(module)[0].items()
            sizes = {name: sum(t.nbytes for t in p.stored()) for name, p in own if isinstance(p, FrozenWeight)}
            blanks = {name: torch.empty(size, dtype=torch.uint8, device="meta") for name, size in sizes.items()}
            stack.enter_context(replaced(module, blanks))
        yield


def put_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    """Replace a trainable parameter with a frozen one, or the other way round."""
    parameters = compat.own_tensors(module)[0]
    parameters[name] = weight
    frozen = [key for key, parameter in parameters.items() if isinstance(parameter, FrozenWeight)]
    compat.set_unsaved_parameters(module, frozenset(frozen))


def put_memory(module: nn.Module, name: str, new: FrozenWeight) -> None:
    """Give a frozen weight other memory. The parameter stays the same object, unless it enters or leaves meta."""
    parameters = compat.own_tensors(module)[0]
    if new.is_meta == parameters[name].is_meta:
        parameters[name].become(new)
    else:
        parameters[name] = nn.Parameter(new, False)


def note_parents(model: nn.Module) -> None:
    """Tell each frozen weight its module's parent, and its module's name there.

    An adapter replaces the module under that name until it is unloaded, so this is how a weight finds its adapter.
    """
    for parent in model.modules():
        for name, child in parent.named_children():
            if isinstance(child, FrozenHolder) and name != "base_layer":
                for weight in compat.own_tensors(child)[0].values():
                    if isinstance(weight, FrozenWeight):
                        weight.fp8_parent = weakref.ref(parent), name


def _applied(weight: FrozenWeight, fn: Callable[[Tensor], Tensor]) -> FrozenWeight:
    """The weight after `Module._apply(fn)`. Its bytes and scales move, but a cast changes only the dtype it shows."""

    def moved(tensor: Tensor) -> Tensor:
        bits = tensor.view(torch.int32) if tensor.is_floating_point() else tensor
        result = fn(bits)
        if result.dtype != bits.dtype:  # `Module.type` casts integers too
            return tensor.to(result.device)
        return tensor if result is bits else result.view(tensor.dtype)

    return weight.mapped(moved, fn(torch.zeros(1, dtype=weight.dtype, device=weight.device)).dtype)


class FrozenHolder(nn.Module):
    """A module with frozen weights. torch neither saves nor loads them: their layers do, under the keys of format 1."""

    fp8_weight_names: tuple[str, ...] = ()

    def fp8_layout_of(self, name: str) -> Layout:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.fp8_weight_names and not compat.is_replica(self):
            self.register_parameter(name, value)
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Any) -> None:
        """A frozen weight can be replaced only by one that is stored alike, or by FSDP2's shard of that."""
        if name in self.fp8_weight_names:
            shard = shard_of(param)
            layout = getattr(param, "fp8_layout", None) if shard is None else shard.fp8_place.layout
            if layout != self.fp8_layout_of(name):
                refuse_write()
            if param.requires_grad:  # FSDP2 wraps the shard in a DTensor, which would accept this flag
                warn_stays_frozen()
                param.requires_grad = False
            if shard is not None:
                note_ranks(shard, param.device_mesh, param.placements)
        super().register_parameter(name, param)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Leave out the frozen weights once accelerate has hooked this module.

        accelerate's hook would look for each of them in the `state_dict` under its name, and fail. It moves the buffers
        that stand for the weight instead. A parent's `named_parameters` does not call this method, and still lists
        them.
        """
        named = super().named_parameters(*args, **kwargs)
        is_hooked = "_old_forward" in vars(self)
        return (pair for pair in named if not (is_hooked and isinstance(pair[1], FrozenWeight)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        parameters: dict[str, Any] = self._parameters
        whole = [name for name in self.fp8_weight_names if isinstance(parameters.get(name), FrozenWeight)]
        for name in whole:
            weight = parameters[name]
            new = _applied(weight, fn)
            if (new.dtype, new.device) != (weight.dtype, weight.device):
                put_memory(self, name, new)
        with replaced(self, dict.fromkeys(whole)):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with replaced(self, dict.fromkeys(self.fp8_weight_names)):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def fp8_refuse_weights(self, state_dict: dict[str, Any], prefix: str) -> None:
        for name in self.fp8_weight_names:
            if prefix + name in state_dict:
                raise ValueError(f"{prefix}{name} is a trainable model's; load it before calling to_inference")
