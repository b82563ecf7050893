"""The state buffers of a model's layers, stacked so that all of them can be read and written at once."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.functional.grad import record_probes
from fp8func.nn.buffers import can_learn
from fp8func.nn.linear import StatefulLayer
from fp8func.ops import step
from fp8func.state.stack import Group, find_operands, stack, stacked


def _buffers(layers: Sequence[StatefulLayer]) -> list[Tensor]:
    return [buffer for layer in layers for buffer in compat.own_tensors(layer)[1].values() if buffer is not None]


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _as_grid(places: list[tuple[int, int]]) -> tuple[tuple[int, ...], list[int]] | None:
    """A group's layers and operands, if it has every such operand of every such layer. Mixed recipes may give None."""
    layers, operands = sorted({layer for layer, _ in places}), sorted({at for _, at in places})
    return (tuple(layers), operands) if len(places) == len(layers) * len(operands) else None


class _Staging(NamedTuple):
    """Memory through which new values reach one leaf, such as the scale, of all the operands in a group."""

    stack: Tensor
    rows: list[Tensor]  # views of `stack`, one for each operand
    aliases: list[Tensor]  # of the operands' buffers, in the shape of those rows


class Stacks:
    """The buffers of many layers, sorted into groups once, so that an update spends little on each layer."""

    def __init__(self, layers: Sequence[StatefulLayer]) -> None:
        for layer in layers:
            layer.fp8_mend()
        self.states = [layer.fp8_state() for layer in layers]
        self.found = find_operands(self.states)
        self.probes = [layer.fp8_probes for layer in layers]
        self.grids = [_as_grid(places) for _, places, _ in self.found]
        self.staging: list[_Staging] = []  # empty until `watch`
        self.kernels: list[step.InPlace] = []
        self.grad_addresses: list[int] = []  # where the probes' gradients were when `kernels` was made

    def watch(self, layers: Sequence[StatefulLayer]) -> "Stacks":
        """Prepare for many eager updates: note where the buffers are, and make the staging memory.

        An update writes the buffers through aliases, whose version counters autograd does not check. So it may come
        before a backward pass, which then reads the new scale.
        """
        self.buffers = _buffers(layers)
        self.addresses = list(map(Tensor.data_ptr, self.buffers))
        for own in (own for *_, leaves in self.found for own in leaves):
            rows = torch.stack(own)
            self.staging.append(_Staging(rows, list(rows.split(1)), [leaf.data[None] for leaf in own]))
        return self

    def is_current(self, layers: Sequence[StatefulLayer]) -> bool:
        """Whether these layers still have the very buffers and probes that were sorted."""
        buffers = _buffers(layers)
        if not (_are_same(buffers, self.buffers) and _are_same([layer.fp8_probes for layer in layers], self.probes)):
            return False
        learning = all(probes is None or can_learn(probes) for probes in self.probes)
        return learning and list(map(Tensor.data_ptr, buffers)) == self.addresses

    def pending(self) -> list[Any]:
        """For each layer, the probes' gradient, in which amaxes wait for the update; or None if it has no probes."""
        return [None if probes is None else probes.grad for probes in self.probes]

    def in_place(self) -> list[step.InPlace]:
        """For each group, the kernels that update its buffers in place. Empty unless they can serve every group."""
        rows = self.pending()
        grads = [grad for grad in rows if grad is not None]
        if not (self.staging and grads and compat.is_plain(*grads)):
            return []
        if not step.has_kernels(grads[0]):
            return []
        if (addresses := [*map(Tensor.data_ptr, grads)]) != self.grad_addresses:
            tensors = [*grads, *self.buffers]
            dense = all(compat.has_memory(t) and t.is_contiguous() and step.has_kernels(t) for t in tensors)
            if not dense or step.is_capturing():
                return []
            self.kernels = [
                step.InPlace(rule, leaves, [rows[layer][at] for layer, at in places])
                for rule, places, leaves in self.found
            ]
            self.grad_addresses = addresses
        return self.kernels

    def current(self) -> list[Group]:
        """The groups, as the buffers hold them."""
        if not self.staging:
            return [stacked(*found) for found in self.found]
        staged = (torch.cat(each.aliases) for each in self.staging)
        return [Group(rule, places, (next(staged), next(staged), next(staged))) for rule, places, _ in self.found]

    def recorded(self, current: list[Group] | None = None) -> list[Group]:
        """The groups, after what the backward passes have reported."""
        pending = self.pending()
        groups = []
        by_layers: dict[tuple[int, ...], Tensor] = {}  # groups with the same layers share one stack of their probes
        for group, grid in zip(current or self.current(), self.grids, strict=True):
            if grid is None:
                probes = stack([pending[layer][at] for layer, at in group.places])
            else:
                layers, operands = grid
                if layers not in by_layers:
                    by_layers[layers] = stack([pending[layer] for layer in layers])
                probes = torch.stack([by_layers[layers][:, at] for at in operands], 1).flatten(0, 1)
            device = group.leaves[0].device  # a compiled update cannot mend probes that FSDP left behind
            groups.append(record_probes(group, probes.to(device)))
        return groups

    def write(self, groups: list[Group]) -> None:
        """Copy the groups' leaves into the layers' buffers."""
        values = [leaf for group in groups for leaf in group.leaves]
        if self.staging:
            for staging, rows in zip(self.staging, values, strict=True):
                staging.stack.copy_(rows)
                compat.copy_all_(staging.aliases, staging.rows)
        else:  # a compiled update has no staging memory
            buffers = [own for *_, leaves in self.found for own in leaves]
            for own, rows in zip(buffers, values, strict=True):
                compat.copy_all_(own, list(rows.unbind()))

    def forget_pending(self) -> None:
        compat.zero_all_([grad for grad in self.pending() if grad is not None])


_stacks: weakref.WeakKeyDictionary[nn.Module, Stacks] = weakref.WeakKeyDictionary()


def stacks_of(model: nn.Module, layers: Sequence[StatefulLayer]) -> Stacks:
    """The model's stacks. Eager code keeps them between calls, for as long as the buffers stay the same."""
    if torch.compiler.is_compiling() or compat.is_faked():
        return Stacks(layers)
    if (known := _stacks.get(model)) is None or not known.is_current(layers):
        with torch.inference_mode(False), torch.no_grad():
            known = _stacks[model] = Stacks(layers).watch(layers)
    return known
