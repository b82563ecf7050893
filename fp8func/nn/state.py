"""Read and write the state in a model's buffers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8func.nn.linear import Float8Layer, require_layers
from fp8func.nn.stacks import Stacks
from fp8func.nn.update import note_ended, precomputing_layers
from fp8func.recipe import OPERANDS
from fp8func.runtime import checks
from fp8func.state.stack import ungroup
from fp8func.state.types import LinearState, admit_states, tree


@torch.no_grad()
def get_state(model: nn.Module) -> dict[str, LinearState]:
    """A copy of the model's state by layer name, with what this step has recorded so far.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> model(torch.full((4, 16), 3.0)).sum().backward()
    >>> get_state(model)["0"].input.amax_history[0]
    tensor(3.)
    """
    layers = require_layers(model, "get_state")
    admit_states()
    stacks = Stacks(list(layers.values()))
    return dict(zip(layers, ungroup(stacks.states, stacks.recorded()), strict=True))


def match_layers(model: nn.Module, state: Any, caller: str) -> dict[str, Float8Layer]:
    """The model's layers, after checking that `state` has one state for each and no more."""
    layers = require_layers(model, caller)
    if not isinstance(state, Mapping):
        raise TypeError(f"{caller} takes a dict of states, as get_state(model) returns; got {type(state).__name__}")
    missing = [name for name in layers if name not in state]
    extra = [name for name in state if name not in layers]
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
    """Copy a state into the model's buffers, in place of whatever this step has recorded.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> fresh = get_state(model)
    >>> model(torch.full((4, 16), 3.0)).sum().backward()
    >>> set_state(model, fresh)
    >>> get_state(model)["0"].input.amax_history[0]
    tensor(0.)
    """
    layers = match_layers(model, state, "set_state")
    copies: list[tuple[Tensor, Tensor]] = []
    stacks = Stacks(list(layers.values()))
    for name, layer in layers.items():
        if state[name].recipe != layer.recipe:
            raise ValueError(
                f"the state of {name!r} has {state[name].recipe}, but the layer has {layer.recipe}; "
                "convert the model with that recipe first"
            )
        own = layer.fp8_state()
        for operand in OPERANDS:
            pairs = zip(tree.leaves(getattr(own, operand)), tree.leaves(getattr(state[name], operand)), strict=False)
            for target, source in pairs:
                if target.shape != source.shape:
                    raise ValueError(
                        f"the state of {name!r} is stacked; pick one member, or use merge_state(state, dim=0)"
                    )
                copies.append((target, source))
    for target, source in copies:
        target.data.copy_(source)
    stacks.forget_pending()
    note_ended(layers.values())
    for each in precomputing_layers(layers.values()):
        each.fp8_gather.forget()  # the ranks' scales may differ now, so gathers must agree on one again
