"""End a step for the state in a model's buffers."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fp8func import compat, scaling
from fp8func.functional.grad import record_probes
from fp8func.nn import idle, reuse
from fp8func.nn.buffers import can_learn
from fp8func.nn.frozen_warnings import warn_if_untrained
from fp8func.nn.linear import StatefulLayer, require_layers, stateful_layers
from fp8func.ops import step
from fp8func.recipe import OPERANDS
from fp8func.state.stack import Group, find_operands, stack, stacked
from fp8func.state.update import advance, over_ranks, step_amax

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Party(Protocol):
    """Some layers' share of the all-reduce."""

    sent: Tensor

    def receive(self, reduced: Tensor) -> None: ...


class Passenger(Protocol):
    """A layer's `fp8_gather`, which `float8_all_gather` sets. What the ranks must agree on rides in the all-reduce."""

    precompute: bool

    def board(self, layers: Sequence[Any], group: Any, predictions: dict[Any, Tensor]) -> Sequence[Party]: ...
    def forget(self) -> None: ...


def passengers(layers: Iterable[StatefulLayer]) -> list[tuple[StatefulLayer, Passenger]]:
    pairs = [(layer, layer.fp8_gather) for layer in layers]
    return [(layer, gather) for layer, gather in pairs if gather is not None and gather.precompute]


def note_ended(layers: Iterable[StatefulLayer]) -> None:
    """Tell a prepared model that it need not end these layers' steps by itself."""
    last = None
    for layer in layers:
        if layer.fp8_clock is not None and layer.fp8_clock is not last:
            last = layer.fp8_clock
            last.stand_aside()


def _buffers(layers: Sequence[StatefulLayer]) -> list[Tensor]:
    return [buffer for layer in layers for buffer in compat.own_tensors(layer)[1].values() if buffer is not None]


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _picks(places: list[tuple[int, int]]) -> tuple[tuple[int, ...], list[int]] | None:
    """A group's layers and operands, if it has the same operands of each, as it does unless recipes are mixed."""
    layers, operands = sorted({layer for layer, _ in places}), sorted({at for _, at in places})
    return (tuple(layers), operands) if len(places) == len(layers) * len(operands) else None


class Stacks:
    """The buffers of many layers, sorted into groups once, so that an update spends little on each layer."""

    def __init__(self, layers: Sequence[StatefulLayer]) -> None:
        for layer in layers:
            layer.fp8_mend()
        self.states = [layer.fp8_state() for layer in layers]
        self.found = find_operands(self.states)
        self.probes = [layer.fp8_probes for layer in layers]
        self.picks = [_picks(places) for _, places, _ in self.found]
        self.staging: list[tuple[Tensor, list[Tensor], list[Tensor]]] = []
        self.bound: tuple[list[int], list[step.InPlace]] = [], []  # with the addresses of the probes' gradients

    def watch(self, layers: Sequence[StatefulLayer]) -> "Stacks":
        """Prepare for many updates. Each stack gets a buffer, with its rows and aliases of the leaves that they are.

        Writes through these aliases pass autograd's check: a backward pass that is still to come may read a new scale.
        """
        self.buffers = _buffers(layers)
        self.addresses = list(map(Tensor.data_ptr, self.buffers))
        for own in (own for *_, leaves in self.found for own in leaves):
            rows = torch.stack(own)
            self.staging.append((rows, list(rows.split(1)), [leaf.data[None] for leaf in own]))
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
        """The groups, for kernels that write the buffers themselves; none if those cannot reach them all."""
        rows = self.pending()
        grads = [grad for grad in rows if grad is not None]
        if not (self.staging and grads and compat.is_plain(*grads)):
            return []
        if not step.has_kernels(grads[0]):
            return []
        if (addresses := [*map(Tensor.data_ptr, grads)]) != self.bound[0]:
            tensors = [*grads, *self.buffers]
            dense = all(compat.has_memory(t) and t.is_contiguous() and step.has_kernels(t) for t in tensors)
            if not dense or step.is_capturing():
                return []
            groups = [step.InPlace(rule, own, [rows[i][at] for i, at in places]) for rule, places, own in self.found]
            self.bound = addresses, groups
        return self.bound[1]

    def current(self) -> list[Group]:
        """The groups, as the buffers hold them."""
        if not self.staging:
            return [stacked(*found) for found in self.found]
        staged = (torch.cat(aliases) for *_, aliases in self.staging)
        return [Group(rule, places, (next(staged), next(staged), next(staged))) for rule, places, _ in self.found]

    def recorded(self, current: list[Group] | None = None) -> list[Group]:
        """The groups, after what the backward passes have reported."""
        pending = self.pending()
        groups, wholes = [], {}
        for group, picks in zip(current or self.current(), self.picks, strict=True):
            if picks is None:
                probes = stack([pending[layer][at] for layer, at in group.places])
            else:
                if picks[0] not in wholes:
                    wholes[picks[0]] = stack([pending[layer] for layer in picks[0]])
                probes = torch.stack([wholes[picks[0]][:, at] for at in picks[1]], 1).flatten(0, 1)
            device = group.leaves[0].device  # a compiled update cannot mend probes that FSDP left behind
            groups.append(record_probes(group, probes.to(device)))
        return groups

    def write(self, groups: list[Group]) -> None:
        values = [leaf for group in groups for leaf in group.leaves]
        if not self.staging:  # compiled
            for own, rows in zip([own for *_, leaves in self.found for own in leaves], values, strict=True):
                compat.copy_all_(own, list(rows.unbind()))
        for rows, (buffer, views, aliases) in zip(values, self.staging, strict=False):
            buffer.copy_(rows)
            compat.copy_all_(aliases, views)

    def forget_pending(self) -> None:
        compat.zero_all_([grad for grad in self.pending() if grad is not None])


_stacks: weakref.WeakKeyDictionary[nn.Module, Stacks] = weakref.WeakKeyDictionary()


def stacks_of(model: nn.Module, layers: Sequence[StatefulLayer]) -> Stacks:
    if torch.compiler.is_compiling() or compat.is_faked():
        return Stacks(layers)
    if (known := _stacks.get(model)) is None or not known.is_current(layers):
        with torch.inference_mode(False), torch.no_grad():
            known = _stacks[model] = Stacks(layers).watch(layers)
    return known


# A CUDA graph holds only addresses, and nothing tells us when it is dropped. So what a captured update has used stays
# here for good, or a replay would write through freed memory once the model changes or goes away.
_captured: list[object] = []


def _is_capturing() -> bool:
    return not torch.compiler.is_compiling() and torch.cuda.is_initialized() and step.is_capturing()


def _require_group(riders: list[Any], group: Any, caller: str) -> None:
    if riders and group is None:
        raise ValueError(
            f"after float8_all_gather(precompute=True), {caller} needs the ranks that share the weights; "
            "pass group=mesh"
        )


def _for_weights(stacks: Stacks, layers: Sequence[StatefulLayer], values: list[Tensor]) -> dict[Any, Tensor]:
    """By layer, its weight's element of these vectors, one for each group."""
    found: dict[Any, Tensor] = {}
    for (_, places, _), vector in zip(stacks.found, values, strict=True):
        pairs = zip(places, vector.unbind(), strict=True)
        found |= {layers[layer]: value for (layer, at), value in pairs if OPERANDS[at] == "weight"}
    return found


@torch.no_grad()
def update_model(model: nn.Module, *, group: "ProcessGroup | DeviceMesh | None" = None) -> None:
    """End a step: `update_state` on the model's buffers, in place.

    With a process group or device mesh, the step's amaxes first go through one MAX all-reduce.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> model(torch.full((4, 16), 3.0)).sum().backward()
    >>> update_model(model)
    >>> fp8func.get_state(model)["0"].input.amax_history[:2]
    tensor([0., 3.])
    """
    layers = list(stateful_layers(model, "update_model").values())
    stacks, riders = stacks_of(model, layers), passengers(layers)
    _require_group(riders, group, "update_model")
    note_ended(layers)
    if not torch.compiler.is_compiling():
        idle.end_step(model, layers)
        warn_if_untrained(model)
    reuse.drop_casts(layers)
    parts = stacks.in_place()
    if _is_capturing():
        _captured.append((stacks, parts, stacks.pending()))  # the last two can be replaced while `stacks` lives
    groups = [] if parts else stacks.recorded()
    amaxes = [part.record() for part in parts] + [step_amax(each) for each in groups]
    parties: Sequence[Party] = ()
    if riders:  # they also agree on the scales that each rank would predict if it ended the step alone
        scales = [part.foresee(amaxes[i]) for i, part in enumerate(parts)]
        scales += [scaling.prediction(*advance(each, amaxes[i]).leaves[1:]) for i, each in enumerate(groups)]
        parties = riders[0][1].board([layer for layer, _ in riders], group, _for_weights(stacks, layers, scales))
    reduced = over_ranks(amaxes + [party.sent for party in parties], group)
    for party, own in zip(parties, reduced[len(amaxes) :], strict=True):
        party.receive(own)
    for part, own in zip(parts, reduced, strict=False):
        part.advance(own)
    if not parts:
        stacks.write([advance(each, reduced[i]) for i, each in enumerate(groups)])
        stacks.forget_pending()


def innermost(optimizer: Any) -> Any:
    """accelerate's wrapper claims to be an optimizer, but runs only the hooks of the one inside it.

    DeepSpeed's, which makes no such claim, may be between the two.
    """
    inner = optimizer
    while (inner := getattr(inner, "optimizer", None)) is not None and inner is not optimizer:
        if isinstance(inner, torch.optim.Optimizer):
            optimizer = inner
    return optimizer


def update_after_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    group: "ProcessGroup | DeviceMesh | None" = None,
    reuse_weights: bool = False,
) -> RemovableHandle:
    """Call `update_model` after each step of `optimizer`. Call `.remove()` on the result to stop.

    With `reuse_weights`, eager training casts each weight once in a step, for all microbatches and recomputations. The
    results are the same bits, and the casts take two bytes for each element of the weights.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> optimizer = torch.optim.SGD(model.parameters())
    >>> handle = update_after_step(model, optimizer)
    >>> model(torch.full((4, 16), 3.0)).sum().backward()
    >>> optimizer.step()
    >>> fp8func.get_state(model)["0"].input.amax_history[:2]
    tensor([0., 3.])
    """
    layers = stateful_layers(model, "update_after_step").values()
    _require_group(passengers(layers), group, "update_after_step")
    optimizer = innermost(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"update_after_step takes the model and then its optimizer, got {type(optimizer).__name__}")
    if group is not None:
        compat.group_name(group)
    for layer in layers:
        layer.fp8_mend()  # FSDP leaves the probes behind when it moves a model, and compiled code cannot fetch them
    note_ended(layers)

    def hook(*_: Any) -> None:
        update_model(model, group=group)

    if reuse_weights:  # until the hook is removed
        reuse.start(list(require_layers(model, "update_after_step").values()), optimizer, hook)
    return optimizer.register_step_post_hook(hook)
