"""Read, write and update the state in a model's buffers."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fp8func import _torch, scaling
from fp8func.functional import checks
from fp8func.functional.grad import record_probes
from fp8func.nn.buffers import local
from fp8func.nn.linear import Float8Layer, require_layers
from fp8func.recipe import OPERANDS
from fp8func.state.stack import Group, group_operands, stack, ungroup
from fp8func.state.types import LEAVES, LinearState, tree
from fp8func.state.update import advance, end_step, step_amax


class Passenger(Protocol):
    """A layer's `fp8_gather`, which `float8_all_gather` sets. What the ranks must agree on rides in the all-reduce."""

    precompute: bool

    def send(self, layer: Float8Layer, group: Any, scale: Tensor | None) -> Tensor | None: ...
    def receive(self, layer: Float8Layer, group: Any, reduced: Tensor | None) -> None: ...
    def forget(self) -> None: ...


def _passengers(layers: Iterable[Float8Layer]) -> list[tuple[Float8Layer, Passenger]]:
    pairs: list[Any] = [(layer, getattr(layer, "fp8_gather", None)) for layer in layers]
    return [(layer, gather) for layer, gather in pairs if gather is not None and gather.precompute]


def _require_group(passengers: list[Any], group: Any, caller: str) -> None:
    if passengers and group is None:
        raise ValueError(
            f"after float8_all_gather(precompute=True), {caller} needs the ranks that share the weights; "
            "pass group=mesh"
        )


def _mended_states(layers: Iterable[Float8Layer]) -> list[LinearState]:
    for layer in layers:
        layer.fp8_mend()
    return [layer.fp8_state() for layer in layers]


def _next_weight_scales(groups: list[Group]) -> dict[int, Tensor]:
    """What each layer would predict for its weight if this rank ended the step alone."""
    scales: dict[int, Tensor] = {}
    for group in groups:
        predicted = scaling.prediction(*advance(group, step_amax(group)).leaves[1:]).unbind()
        scales |= {
            layer: scale for (layer, position), scale in zip(group.places, predicted, strict=True) if position == 1
        }
    return scales


def _pending(layers: list[Float8Layer]) -> list[Any]:
    """What each layer's backward passes have reported. A probe's own zeros stand in where none has run."""
    probes = [layer.fp8_probes for layer in layers]
    return [None if p is None else local(p.detach() if p.grad is None else p.grad) for p in probes]


def _recorded(states: list[LinearState], pending: list[Any]) -> list[Group]:
    return [
        record_probes(group, stack([pending[layer][position] for layer, position in group.places]))
        for group in group_operands(states)
    ]


def _forget_pending(layers: list[Float8Layer]) -> None:
    probes = [layer.fp8_probes for layer in layers]
    _torch.zero_all_([local(p.grad) for p in probes if p is not None and p.grad is not None])


def _unversioned(tensor: Tensor) -> Tensor:
    """An alias to write through. A backward pass that is still to come may read the new scale, and must not raise."""
    return tensor if torch.compiler.is_compiling() else tensor.data


@torch.no_grad()
def get_state(model: nn.Module) -> dict[str, LinearState]:
    """A copy of the model's state by layer name, with what this step has recorded so far."""
    named = require_layers(model, "get_state")
    layers = list(named.values())
    states = _mended_states(layers)
    return dict(zip(named, ungroup(states, _recorded(states, _pending(layers))), strict=True))


def match_layers(model: nn.Module, state: Any, caller: str) -> dict[str, Float8Layer]:
    """The model's layers, after checking that `state` has one state for each and no more."""
    layers = require_layers(model, caller)
    if not isinstance(state, Mapping):
        raise TypeError(f"{caller} takes a dict of states, as get_state(model) returns; got {type(state).__name__}")
    missing, extra = (
        [name for name in layers if name not in state],
        [name for name in state if name not in layers],
    )
    if missing or extra:
        raise ValueError(
            f"{caller} needs one state for each float8 layer, as get_state(model) returns; "
            f"missing: {missing}, unexpected: {extra}"
        )
    for name in layers:
        checks.state(state[name], f"{caller}, for {name!r},")
    return layers


@torch.no_grad()
def set_state(model: nn.Module, state: Mapping[str, LinearState]) -> None:
    """Copy a state into the model's buffers, in place of whatever this step has recorded."""
    layers = match_layers(model, state, "set_state")
    copies: list[tuple[Tensor, Tensor]] = []
    _mended_states(layers.values())
    for name, layer in layers.items():
        if state[name].recipe != layer.recipe:
            raise ValueError(
                f"the state of {name!r} has {state[name].recipe}, but the layer has {layer.recipe}; "
                "convert the model with that recipe first"
            )
        for operand in OPERANDS:
            own, new = getattr(layer.fp8_state(), operand), getattr(state[name], operand)
            copies += zip(tree.leaves(own), tree.leaves(new), strict=False)
        if any(target.shape != source.shape for target, source in copies[-9:]):
            raise ValueError(f"the state of {name!r} is stacked; pick one member, or use merge_state(state, dim=0)")
    for target, source in copies:
        target.data.copy_(source)
    _forget_pending(list(layers.values()))
    for _, gather in _passengers(layers.values()):
        gather.forget()  # the ranks' scales may differ now, so gathers must agree on one again


@torch.no_grad()
def update_model(model: nn.Module, *, group: Any = None) -> None:
    """End a step: `update_state` on the model's buffers, in place.

    With a process group or device mesh, the step's amaxes first go through one MAX all-reduce.
    """
    layers = list(require_layers(model, "update_model").values())
    states = _mended_states(layers)
    passengers = _passengers(layers)
    _require_group(passengers, group, "update_model")
    groups = _recorded(states, _pending(layers))
    scales = {layers[i]: scale for i, scale in _next_weight_scales(groups).items()} if passengers else {}
    sent = [gather.send(layer, group, scales.get(layer)) for layer, gather in passengers]
    groups, reduced = end_step(groups, group, [amax for amax in sent if amax is not None])
    arrivals = iter(reduced)
    for (layer, gather), amax in zip(passengers, sent, strict=True):
        gather.receive(layer, group, None if amax is None else next(arrivals))
    for each in groups:
        operands = [getattr(states[layer], OPERANDS[position]) for layer, position in each.places]
        for name, values in zip(LEAVES, each.leaves, strict=True):
            _torch.copy_all_([_unversioned(getattr(operand, name)) for operand in operands], list(values.unbind()))
    _forget_pending(layers)


def update_after_step(model: nn.Module, optimizer: torch.optim.Optimizer, *, group: Any = None) -> RemovableHandle:
    """Call `update_model` after each step of `optimizer`. Call `.remove()` on the result to stop."""
    _require_group(_passengers(require_layers(model, "update_after_step").values()), group, "update_after_step")
    # accelerate's wrapper claims to be an optimizer, but runs only the hooks of the one inside it.
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"update_after_step takes the model and then its optimizer, got {type(optimizer).__name__}")
    if group is not None:
        _torch.group_name(group)
    return optimizer.register_step_post_hook(lambda *_: update_model(model, group=group))
