"""Combine states within a step, and end the step."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from fp8func import compat, scaling
from fp8func.recipe import OPERANDS
from fp8func.state.foreign import flatten_states
from fp8func.state.stack import Group, group_operands, ungroup
from fp8func.state.types import LEAVES, LinearState, ProbedState, ScaleState

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

State = TypeVar("State")


def update_state(state: State, *, group: "ProcessGroup | DeviceMesh | None" = None) -> State:
    """End a step, for any pytree of states: shift each history and predict the next scales.

    With a process group or device mesh, the step's amaxes first go through one MAX all-reduce. Operands that
    saw nothing stay as they are, and so do other tensors in the pytree. Every leaf keeps its shape, stacked or not.

    >>> _, state = fp8func.linear(torch.full((1, 2), 3.0), torch.ones(1, 2), fp8func.init_state())
    >>> state.input.amax_history[:2], update_state(state).input.amax_history[:2]
    (tensor([3., 0.]), tensor([0., 3.]))
    """
    states, structure = flatten_states(state, "update_state")
    groups = group_operands(states)
    amaxes = over_ranks([step_amax(each) for each in groups], group)
    return structure.unflatten(ungroup(states, [advance(each, amaxes[i]) for i, each in enumerate(groups)]))


def over_ranks(tensors: list[Tensor], process_group: Any) -> list[Tensor]:
    """Each tensor's elementwise maximum over the ranks, in one all-reduce. Without a group, they stay as they are."""
    name = None if process_group is None else compat.group_name(process_group)
    if name is None or not tensors:
        return tensors
    flat = compat.all_reduce_max(torch.cat([tensor.flatten() for tensor in tensors]), name)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def step_amax(group: Group) -> Tensor:
    """What each operand has seen in this step; 0 if nothing."""
    return scaling.sound_amaxes(group.leaves[0][..., 0])


def advance(group: Group, amax: Tensor) -> Group:
    """The group after a step in which its operands saw `amax`."""
    history, scale, initialized = group.leaves
    active = amax > 0
    window = torch.cat([amax.unsqueeze(-1), scaling.sound_amaxes(history[..., 1:])], -1)
    shifted = torch.cat([torch.zeros_like(window[..., :1]), window[..., :-1]], -1)
    leaves = (
        torch.where(active.unsqueeze(-1), shifted, history),
        torch.where(active, scaling.scale_of(window.amax(-1), group.rule), scale),
        torch.logical_or(initialized, active),
    )
    return Group(group.rule, group.places, leaves)


def merge_state(*states: State, dim: int | None = None) -> State:
    """The elementwise maximum of states from one step: across arguments, and along `dim` of vmap's output.

    The states have one structure and the same shapes. With `dim`, every leaf loses that stacked axis.

    >>> run = lambda x: fp8func.linear(x, torch.ones(1, 2), fp8func.init_state())[1]
    >>> merge_state(run(torch.ones(2)), run(torch.full((2,), 5.0))).input.amax_history[0]
    tensor(5.)
    """
    if not states:
        raise TypeError("merge_state needs at least one state")
    flat = [flatten_states(state, "merge_state", tensors=False) for state in states]
    structure = flat[0][1]
    if any(other.paths() != structure.paths() for _, other in flat[1:]):
        raise ValueError("merge_state takes states of one structure, but these have different layers")
    layers = zip(*(leaves for leaves, _ in flat), strict=True)
    return structure.unflatten([_merge_layer(versions, dim) for versions in layers])


def _merge_layer(versions: Sequence[LinearState], dim: int | None) -> LinearState:
    recipe = versions[0].recipe
    for other in versions[1:]:
        if other.recipe.key != recipe.key:
            raise ValueError(f"merge_state takes states of one recipe, but got {recipe} and {other.recipe}")
    x, w, g = (_merge([getattr(version, name) for version in versions], dim) for name in OPERANDS)
    return LinearState(x, w, g, recipe)


def _merge(versions: Sequence[ScaleState], dim: int | None) -> ScaleState | None:
    if versions[0] is None:
        return None
    if any(version.amax_history.shape != versions[0].amax_history.shape for version in versions):
        raise ValueError("merge_state got states that differ in history_len or stacking; merge along dim first")
    leaves = [functools.reduce(torch.maximum, [getattr(v, name) for v in versions]) for name in LEAVES]
    # Every version's probe is a view of the same one, so any of them carries later uses' amaxes.
    probes = [version.probe for version in versions if isinstance(version, ProbedState)][:1]
    if dim is not None:
        stacked = leaves[1].ndim
        if not -stacked <= dim < stacked:
            raise ValueError(f"merge_state got dim={dim}, but the state has {stacked} stacked axes")
        leaves = [leaf.amax(dim % stacked) for leaf in leaves]
        probes = [probe.select(dim % stacked, 0) for probe in probes]
    return ProbedState(*leaves, *probes) if probes else ScaleState(*leaves)
