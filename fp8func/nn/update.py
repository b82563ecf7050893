"""End a step for the state in a model's buffers."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fp8func import compat, scaling
from fp8func.nn import idle, reuse
from fp8func.nn.frozen_warnings import warn_if_untrained
from fp8func.nn.linear import StatefulLayer, require_layers, stateful_layers
from fp8func.nn.stacks import Stacks, stacks_of
from fp8func.ops import step
from fp8func.recipe import OPERANDS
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
