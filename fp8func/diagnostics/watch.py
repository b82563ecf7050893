"""A step's amaxes and misses, for a logger."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import scaling
from fp8func.diagnostics.names import named_states
from fp8func.nn.linear import stateful_layers
from fp8func.nn.stacks import stacks_of
from fp8func.recipe import OPERANDS
from fp8func.state.stack import Group, group_operands
from fp8func.state.update import step_amax

TOTALS = ("misses", "predictions", "miss_rate")


@torch.no_grad()
def metrics(before: Any, after: Any = None, /) -> dict[str, Tensor]:
    """Each delayed operand's amax and misses in this step, and the totals, without waiting for the GPU.

    `metrics(model)` goes between the backward pass and the update. `metrics(before, after)` takes the state that a step
    got and the one that it returned, ahead of `update_state`.

    Each value is a float32 scalar.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> model(torch.full((4, 16), 3.0)).sum().backward()
    >>> metrics(model)["0.input.amax"]
    tensor(3.)
    """
    if isinstance(before, nn.Module) != (after is None):
        raise TypeError("metrics takes a model, or two states: the one that a step got and the one that it returned")
    if isinstance(before, nn.Module):
        layers = stateful_layers(before, "metrics")
        if any(layer.fp8_clock is not None and layer.fp8_clock.has_ended_step for layer in layers.values()):
            raise ValueError(
                "this prepared model has ended the step with its backward pass, which leaves metrics nothing to read; "
                "call fp8func.update_after_step(model, optimizer) before training, or pass hf.Callback()"
            )
        stacks = stacks_of(before, list(layers.values()))
        groups = stacks.current()
        return _metrics(list(layers), groups, stacks.recorded(groups))
    old, new = named_states(before, "metrics"), named_states(after, "metrics")
    groups, recorded = group_operands(list(old.values())), group_operands(list(new.values()))
    if list(old) != list(new) or list(map(_form, groups)) != list(map(_form, recorded)):
        raise ValueError(
            "metrics takes two states of the same layers, recipes and stacking; after vmap, call merge_state first"
        )
    return _metrics(list(old), groups, recorded)


def _form(group: Group) -> Any:
    return group.rule, group.places, group.leaves[0].shape


def _metrics(names: Sequence[str], before: Sequence[Group], after: Sequence[Group]) -> dict[str, Tensor]:
    found: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
    devices = sorted({group.leaves[0].device for group in before}, key=str) or [torch.device("cpu")]
    # The totals go to a GPU if any state is on one, since a copy to the CPU would wait for it.
    counts = torch.zeros(2, dtype=torch.float32, device=devices[-1])
    for old, new in zip(before, after, strict=True):
        amax = step_amax(new)
        _, scale, initialized = old.leaves
        predicted = (scaling.prediction(scale, initialized) > 0) & (amax > 0)
        # A stacked state counts each member's miss, and shows their largest amax.
        flags = torch.stack([predicted & scaling.missed(amax, scale, old.rule), predicted]).view(2, len(amax), -1)
        sums = flags.sum(2, dtype=torch.float32)
        counts = counts + sums.sum(1).to(counts.device, non_blocking=True)
        largest = amax.view(len(amax), -1).amax(1)
        pairs = zip(largest.unbind(), sums[0].unbind(), strict=True)
        found.update(zip(old.places, pairs, strict=True))
    misses, predictions = counts.unbind()
    values = dict(zip(TOTALS, (misses, predictions, misses / predictions.clamp(min=1)), strict=True))
    for (layer, operand), (amax, missed) in sorted(found.items()):
        key = f"{names[layer]}.{OPERANDS[operand]}".removeprefix(".")
        values[key + ".amax"], values[key + ".misses"] = amax, missed
    return values
