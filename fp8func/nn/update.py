"""End a step for the state in a model's buffers."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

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


class ShardGroup(Protocol):
    """Shards of weights whose amaxes and predicted scales are added to the update's all-reduce as one tensor."""

    sent: Tensor

    def receive(self, reduced: Tensor) -> None:
        """Take the maximum of `sent` over the ranks, and keep the weights' scales for the next step's gathers."""


class WeightGather(Protocol):
    """What the update needs of a layer's `fp8_gather`. It is `distributed.fsdp.Gather`, which `nn` may not import."""

    def measure_shards(
        self, layers: Sequence[Any], group: Any, predictions: dict[Any, Tensor]
    ) -> Sequence[ShardGroup]: ...


def precomputing_layers(layers: Iterable[StatefulLayer]) -> list[StatefulLayer]:
    """The layers that `float8_all_gather` has prepared with `precompute=True`."""
    return [layer for layer in layers if layer.fp8_gather is not None and layer.fp8_gather.precompute]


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


# A CUDA graph holds only addresses, and nothing tells us when it is dropped. So what a captured update has used stays
# here for good, or a replay would write through freed memory once the model changes or goes away.
_captured: list[object] = []


def is_capturing() -> bool:
    """Whether eager code is being captured in a CUDA graph."""
    return not torch.compiler.is_compiling() and torch.cuda.is_initialized() and step.is_capturing()


def _require_group(precomputing: list[StatefulLayer], group: Any, caller: str) -> None:
    if precomputing and group is None:
        raise ValueError(
            f"after float8_all_gather(precompute=True), {caller} needs the ranks that share the weights; "
            "pass group=mesh"
        )


def _for_weights(stacks: Stacks, layers: Sequence[StatefulLayer], values: list[Tensor]) -> dict[Any, Tensor]:
    """Each layer's value for its weight. `values` has a vector for each group, with an element for each operand."""
    found: dict[Any, Tensor] = {}
    for (_, places, _), vector in zip(stacks.found, values, strict=True):
        pairs = zip(places, vector.unbind(), strict=True)
        found |= {layers[layer]: value for (layer, at), value in pairs if OPERANDS[at] == "weight"}
    return found


def _all_reduce(
    amaxes: list[Tensor], precomputing: list[StatefulLayer], predictions: dict[Any, Tensor], group: Any
) -> list[Tensor]:
    """The largest amaxes of all ranks. In the same all-reduce, the precomputing layers agree on their next gathers.

    `predictions` has the scale that this rank would predict for each layer's weight if it ended the step alone.
    """
    if not precomputing:
        return over_ranks(amaxes, group)
    gather: WeightGather = precomputing[0].fp8_gather
    shards = gather.measure_shards(precomputing, group, predictions)
    reduced = over_ranks(amaxes + [each.sent for each in shards], group)
    for each, received in zip(shards, reduced[len(amaxes) :], strict=True):
        each.receive(received)
    return reduced[: len(amaxes)]


def _update_with_kernels(
    stacks: Stacks, layers: list[StatefulLayer], precomputing: list[StatefulLayer], group: Any
) -> None:
    """Eager code on a GPU. The kernels write the buffers and clear the probes' gradients."""
    amaxes = [kernels.record() for kernels in stacks.kernels]
    predictions = {}
    if precomputing:
        scales = [kernels.foresee(amaxes[i]) for i, kernels in enumerate(stacks.kernels)]
        predictions = _for_weights(stacks, layers, scales)
    amaxes = _all_reduce(amaxes, precomputing, predictions, group)
    for kernels, amax in zip(stacks.kernels, amaxes, strict=True):
        kernels.advance(amax)


def _update_with_operators(
    stacks: Stacks, layers: list[StatefulLayer], precomputing: list[StatefulLayer], group: Any
) -> None:
    """The same steps in torch's operators, on stacked copies of the buffers, for any device and for the compiler."""
    recorded = stacks.recorded()
    amaxes = [step_amax(each) for each in recorded]
    predictions = {}
    if precomputing:
        scales = [scaling.prediction(*advance(each, amaxes[i]).leaves[1:]) for i, each in enumerate(recorded)]
        predictions = _for_weights(stacks, layers, scales)
    amaxes = _all_reduce(amaxes, precomputing, predictions, group)
    stacks.write([advance(each, amaxes[i]) for i, each in enumerate(recorded)])
    stacks.forget_pending()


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
    stacks = stacks_of(model, layers)
    precomputing = precomputing_layers(layers)
    _require_group(precomputing, group, "update_model")
    note_ended(layers)
    if not torch.compiler.is_compiling():
        idle.end_step(model, layers)
        warn_if_untrained(model)
    reuse.drop_casts(layers)
    kernels = stacks.in_place()
    if is_capturing():
        _captured.append((stacks, kernels, stacks.pending()))  # the last two can be replaced while `stacks` lives
        # A replay would change the agreed scales, and FSDP2's hooks would not notice. So gathers agree by themselves.
        for layer in precomputing:
            layer.fp8_gather.forget()
        precomputing = []
    if kernels:
        _update_with_kernels(stacks, layers, precomputing, group)
    else:
        _update_with_operators(stacks, layers, precomputing, group)


def innermost(optimizer: Any) -> Any:
    """The torch optimizer inside any wrappers, whose step hooks are the ones that run.

    accelerate's wrapper is a `torch.optim.Optimizer` too, but never runs hooks of its own. DeepSpeed's wrapper is not
    one, and may lie between the two.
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
    _require_group(precomputing_layers(layers), group, "update_after_step")
    optimizer = innermost(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"update_after_step takes the model and then its optimizer, got {type(optimizer).__name__}")
    if group is not None:
        compat.group_name(group)  # a wrong group raises now, and not in the first step
    for layer in layers:
        layer.fp8_mend()  # FSDP leaves the probes behind when it moves a model, and compiled code cannot fetch them
    note_ended(layers)

    def hook(*_: Any) -> None:
        if not any(isinstance(module, StatefulLayer) for module in model.modules()):
            raise ValueError("this model was reverted after update_after_step; call .remove() on what that returned")
        update_model(model, group=group)

    if reuse_weights:  # casts are reused until the hook is removed
        reuse.start(list(require_layers(model, "update_after_step").values()), optimizer, hook)
    return optimizer.register_step_post_hook(hook)
