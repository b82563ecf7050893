"""A `LinearState` kept in a module's buffers: moved, saved and loaded with the module, and mended when damaged.

Other libraries treat buffers as their own. They fill them with junk, leave them on the meta device, and detach,
cast or average them. The casts and the update cope with any values; this module restores the tensors themselves.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8func import compat, scaling
from fp8func.nn.record import Record
from fp8func.ops.probe import BUCKETS, decode
from fp8func.recipe import OPERANDS, Recipe
from fp8func.state.flat import header, layer_tensors, read_layer
from fp8func.state.types import LEAVES, LinearState, ScaleState, fresh_state

PREFIX = "fp8_"


def buffer_name(entry: str) -> str:
    """The name of the buffer that holds an entry of the flat format. torch allows no dot in a buffer's name."""
    return PREFIX + entry.replace(".", "_")


LEAF_NAMES = tuple(tuple(buffer_name(f"{operand}.{leaf}") for leaf in LEAVES) for operand in OPERANDS)
_DTYPES = {
    name: dtype
    for names in LEAF_NAMES
    for name, dtype in zip(names, (torch.float32, torch.float32, torch.bool), strict=True)
}


def local(tensor: Any) -> Tensor:
    """This rank's copy of a buffer, which torch's tensor-parallel styles turn into a replicated DTensor."""
    plain = type(tensor) is Tensor or not hasattr(tensor, "placements")
    return tensor if plain else tensor.to_local()  # type: ignore[attr-defined]


def rewrite_header(recipe: Recipe, destination: dict[str, Tensor], prefix: str) -> None:
    """Put the recipe's own header into a `state_dict`, since an average over buffers rounds the integers down."""
    for entry, code in header(recipe).items():
        if (saved := destination.get(key := prefix + buffer_name(entry))) is not None:
            destination[key] = saved.new_full((), code, dtype=torch.int32)


@torch.inference_mode(False)
def _fresh_probes(device: torch.device) -> Tensor:
    probes = torch.zeros(3, BUCKETS, dtype=torch.float32, device=device, requires_grad=True)
    probes.grad = torch.zeros_like(probes)
    return probes


def can_learn(probes: Tensor) -> bool:
    """Whether backward passes can add amaxes to these probes' gradient."""
    is_leaf = probes.requires_grad and probes.is_leaf and not probes.is_inference()
    return is_leaf and probes.dtype == torch.float32 and probes.grad is not None


def real(device: torch.device) -> torch.device:
    """The CPU in place of the meta device. accelerate's loaders would fail on a state that has no values."""
    return torch.device("cpu") if device.type == "meta" else device


class Stateful(nn.Module):
    """A module that holds one layer's state. Every name that it adds starts with `fp8_`, except `recipe`."""

    recipe: Recipe
    # Backward passes add all three amaxes to this leaf's `.grad`, which always exists. None if no operand is delayed.
    # It is no buffer, because `make_graphed_callables` refuses a buffer that requires grad.
    fp8_probes: Tensor | None
    # During `functional_call`, a one-element list with the caller's state, which stands in for the buffers.
    fp8_slot: list[LinearState] | None
    fp8_gather: Any = None  # how FSDP2 gathers the weight, after `float8_all_gather`
    fp8_gather_obstacle: str | None = None  # why `float8_all_gather` left this layer out, if it did
    fp8_clock: Any = None  # the `Clock` that ends this layer's steps, after `prepare`

    def fp8_reset(self, recipe: Recipe, device: torch.device, persistent: bool = True) -> None:
        """Replace the buffers and the probes with a fresh state's."""
        self.fp8_remove_buffers()
        self.recipe, self.fp8_slot, self.fp8_record = recipe, None, Record()
        self._fp8_renew(real(device))
        self.fp8_set_persistent(persistent)

    def fp8_fresh_state(self, device: torch.device) -> LinearState:
        return fresh_state(self.recipe, device=device)

    @torch.inference_mode(False)
    def _fp8_fresh_buffers(self, device: torch.device) -> dict[str, Tensor]:
        entries = layer_tensors(self.fp8_fresh_state(device))
        return {buffer_name(entry): tensor.to(device) for entry, tensor in entries.items()}

    def _fp8_renew(self, device: torch.device) -> None:
        self._buffers.update(self._fp8_fresh_buffers(device))
        self.fp8_probes = _fresh_probes(device) if _DTYPES.keys() & self._buffers.keys() else None
        self.fp8_set_clock(self.fp8_clock)

    def fp8_set_clock(self, clock: Any) -> None:
        """Give the layer a clock, or None, and hook the probes so that they tell the clock of each backward pass."""
        self.fp8_clock = clock
        if self.fp8_probes is not None and can_learn(self.fp8_probes):
            compat.set_accumulation_hook(self.fp8_probes, None if clock is None else clock.hook)

    @property
    def fp8_persistent(self) -> bool:
        return "fp8_format_version" not in self._non_persistent_buffers_set

    def fp8_set_persistent(self, persistent: bool) -> None:
        if persistent:
            self._non_persistent_buffers_set.difference_update(self.fp8_buffer_names())
        else:
            self._non_persistent_buffers_set.update(self.fp8_buffer_names())

    def fp8_remove_buffers(self) -> None:
        for name in self.fp8_buffer_names():
            delattr(self, name)

    def fp8_buffer_names(self) -> list[str]:
        return [name for name in self._buffers if name.startswith(PREFIX)]

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        """Leave out the `fp8_` buffers when TRL asks. It sends each saved buffer to vLLM, which refuses unknown names.

        torch's distributed checkpoints make the very same call and need those buffers, so this has to look at which
        module is calling. A parent's `named_buffers` does not call this method.
        """
        named = super().named_buffers(*args, **kwargs)
        if torch.compiler.is_compiling():  # the compiler cannot read frames
            return named
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not caller.startswith("trl."):
            return named
        return ((name, buffer) for name, buffer in named if not name.rpartition(".")[2].startswith(PREFIX))

    def fp8_state(self) -> LinearState:
        """The buffers as a state, sharing their memory."""
        buffers: dict[str, Any] = self._buffers  # reading this dict takes a tenth of the time of getattr
        x, w, g = (
            ScaleState(local(buffers[history]), local(buffers[scale]), local(buffers[initialized]))
            if history in buffers
            else None
            for history, scale, initialized in LEAF_NAMES
        )
        return LinearState(x, w, g, self.recipe)

    def fp8_device(self) -> torch.device:
        """Where the state belongs: with the parameters, unless those are offloaded or not loaded yet."""
        devices = [parameter.device for parameter in self._parameters.values() if parameter is not None]
        accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        if accelerators:
            return accelerators[0]
        return real(self._buffers["fp8_format_version"].device)  # type: ignore[union-attr]

    def fp8_is_readable(self, device: torch.device) -> bool:
        """Whether a cast on this device can use the buffers."""
        buffers = [(self._buffers.get(name), dtype) for name, dtype in _DTYPES.items()]
        return all(buffer is None or (buffer.dtype == dtype and buffer.device == device) for buffer, dtype in buffers)

    def fp8_mend(self, device: torch.device | None = None) -> None:
        """Bring the buffers and the probes back to their device and dtypes, and to a form that can learn."""
        if torch.compiler.is_compiling() or compat.is_faked():
            return
        device = real(device or self.fp8_device())
        self._fp8_mend_buffers(device)
        self._fp8_mend_probes(device)

    def _fp8_mend_buffers(self, device: torch.device) -> None:
        """Replace the buffers if any has a wrong device or dtype, or is an inference tensor. Their values are kept."""
        old = {name: tensor for name in self.fp8_buffer_names() if (tensor := self._buffers[name]) is not None}
        in_place = all(tensor.device == device and not tensor.is_inference() for tensor in old.values())
        if in_place and self.fp8_is_readable(device):
            return
        self._buffers.update(self._fp8_fresh_buffers(device))
        with torch.no_grad():
            for name in _DTYPES.keys() & old.keys():
                if not old[name].is_meta:
                    getattr(self, name).copy_(local(old[name]))

    def _fp8_mend_probes(self, device: torch.device) -> None:
        """Replace the probes if they are on a wrong device or cannot learn. Their pending amaxes are kept.

        The old tensor is not changed, since `nn.DataParallel`'s replicas share it.
        """
        old = self.fp8_probes
        if old is None or (old.device == device and can_learn(old)):
            return
        new: Any = _fresh_probes(device)
        if old.is_leaf and old.grad is not None and not old.is_meta:
            new.grad.copy_(old.grad.detach())
        self.fp8_probes = new
        self.fp8_set_clock(self.fp8_clock)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give the probes a `.grad`, which a pickle does not hold. Earlier releases pickled them as a buffer."""
        super().__setstate__(state)
        if "fp8_probes" in self._buffers:
            probes = self.fp8_probes
            del self.fp8_probes
            self.fp8_probes = probes
        if self.fp8_probes is not None:
            self._fp8_mend_probes(real(self.fp8_probes.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the state with the module, but keep its dtypes, and keep its values through `to_empty`."""
        own = {name: self._buffers[name] for name in self.fp8_buffer_names()}
        before = self.fp8_device()
        self._buffers.update(dict.fromkeys(own))  # torch skips a buffer that is None
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(own)
        device = fn(torch.zeros(1, dtype=torch.uint8, device=before)).device
        if device.type == "meta":
            self._fp8_renew(real(device))
        self.fp8_mend(device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save the buffers, and add to their histories the amaxes that are still in the probes.

        Amaxes wait there between a backward pass and the update, and also after a skipped step.
        """
        if not keep_vars:
            self.fp8_mend()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        rewrite_header(self.recipe, destination, prefix)
        pending = None if self.fp8_probes is None else self.fp8_probes.grad
        if pending is None or not compat.is_plain(pending) or not pending.any():
            return
        for (history, *_), amax in zip(LEAF_NAMES, decode(pending.detach()), strict=True):
            if (key := prefix + history) in destination:
                destination[key] = destination[key].clone()
                current = local(destination[key])[0]
                current.copy_(torch.maximum(scaling.sound_amaxes(current), amax))

    def fp8_load(self, state_dict: dict[str, Any], prefix: str, errors: list[str]) -> None:
        """Take the state from a checkpoint, or start a fresh one if it is the unconverted model's."""
        saved = {key: local(tensor) for key, tensor in state_dict.items() if key.startswith(prefix + PREFIX)}
        self.fp8_mend()
        state = self.fp8_fresh_state(torch.device("cpu"))
        if saved and not any(tensor.is_meta for tensor in saved.values()):
            try:
                state = read_layer(self.fp8_state(), saved, lambda entry: prefix + buffer_name(entry))
            except (KeyError, ValueError) as error:
                errors.append(error.args[0])
                return
        self.fp8_write(state)

    @torch.no_grad()
    def fp8_write(self, state: LinearState) -> None:
        """Copy a state into the buffers, in place of whatever this step has recorded."""
        for entry, tensor in layer_tensors(state).items():
            local(self._buffers[buffer_name(entry)]).data.copy_(tensor)
        if self.fp8_probes is not None and self.fp8_probes.grad is not None:
            self.fp8_probes.grad.zero_()

    def fp8_has_weight(self, state_dict: dict[str, Any], prefix: str) -> bool:
        """Whether a checkpoint has this layer's weight. Pruning and parametrizations save it under longer names."""
        return any(key.startswith((prefix + "weight", prefix + "parametrizations.weight")) for key in state_dict)

    def fp8_load_others(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Let torch load the module's other tensors. It neither loads the state's buffers nor reports them missing."""
        names = self.fp8_buffer_names()
        keys = {prefix + name for name in names}
        others = {key: value for key, value in state_dict.items() if key not in keys}
        persistent = set(names) - self._non_persistent_buffers_set
        self._non_persistent_buffers_set.update(persistent)
        try:
            super()._load_from_state_dict(others, prefix, *args)
        finally:
            self._non_persistent_buffers_set.difference_update(persistent)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        has_state = any(prefix + name in state_dict for name in self.fp8_buffer_names())
        if not (has_state or self.fp8_has_weight(state_dict, prefix)):
            return super()._load_from_state_dict(state_dict, prefix, *args)
        self.fp8_load_others(state_dict, prefix, *args)
        self.fp8_load(state_dict, prefix, errors=args[-1])
