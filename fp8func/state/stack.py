"""Stack many layers' operands, so that the number of operator calls in an update does not grow with the layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func.recipe import OPERANDS, Rule
from fp8func.state.types import LEAVES, LinearState, ScaleState

# Inductor turns torch.stack into a copy kernel per input. As an opaque operator it stays one call.
_library = torch.library.Library("fp8func", "FRAGMENT")
_library.define("stack(Tensor[] tensors) -> Tensor")
_library.impl("stack", torch.stack, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fp8func::stack", lambda tensors: tensors[0].new_empty(len(tensors), *tensors[0].shape), lib=_library
)


@torch.library.register_vmap("fp8func::stack", lib=_library)
def _stack_batched(info: Any, dims: Any, tensors: list[Tensor]) -> tuple[Tensor, int]:
    pairs = zip(tensors, dims[0], strict=True)
    return stack([batch_first(tensor, dim, info.batch_size) for tensor, dim in pairs]), 1


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """A vmapped operator's argument with the batch as its first axis, whether or not it was batched."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def stack(tensors: list[Tensor]) -> Tensor:
    return torch.ops.fp8func.stack(tensors) if torch.compiler.is_compiling() else torch.stack(tensors)


def unstack(stacked: Tensor) -> tuple[Tensor, ...]:
    """Views of the rows, each 16-byte aligned: compiled code copies every input that is not."""
    rows = stacked.reshape(stacked.shape[0], -1)
    width = rows.shape[1]
    padded = torch.nn.functional.pad(rows, (0, -width % (16 // stacked.element_size())))
    return padded[:, :width].view(stacked.shape).unbind()


class Group(NamedTuple):
    """Delayed operands that share a rule, a shape and a device, with their leaves stacked."""

    rule: Rule
    places: list[tuple[int, int]]  # each member's layer, and its position in OPERANDS
    leaves: tuple[Tensor, Tensor, Tensor]


def find_operands(
    states: Sequence[LinearState | Tensor], operands: Sequence[int] = (0, 1, 2)
) -> list[tuple[Rule, list[tuple[int, int]], list[list[Tensor]]]]:
    """Each group's rule, places and members' leaves, in order of first appearance so that all ranks agree."""
    members: dict[Any, list[tuple[tuple[int, int], ScaleState]]] = {}
    for layer, state in enumerate(states):
        for position in operands:
            if isinstance(state, LinearState) and (operand := getattr(state, OPERANDS[position])) is not None:
                history = operand.amax_history
                # The last field, `via_bfloat16`, is left out so that weights and inputs can share a group.
                rule = tuple(state.recipe.rules[position])[:-1]
                key = (rule, tuple(map(int, history.shape)), history.device)
                members.setdefault(key, []).append(((layer, position), operand))
    return [
        (Rule(*key[0]), [place for place, _ in group], [[getattr(s, leaf) for _, s in group] for leaf in LEAVES])
        for key, group in members.items()
    ]


def stacked(rule: Rule, places: list[tuple[int, int]], leaves: list[list[Tensor]]) -> Group:
    return Group(rule, places, (stack(leaves[0]), stack(leaves[1]), stack(leaves[2])))


def group_operands(states: Sequence[LinearState | Tensor], operands: Sequence[int] = (0, 1, 2)) -> list[Group]:
    """The states' delayed operands, grouped and stacked."""
    return [stacked(*found) for found in find_operands(states, operands)]


def ungroup(states: Sequence[LinearState | Tensor], groups: Sequence[Group]) -> list[Any]:
    """`states`, with the grouped operands replaced by rows of the groups' leaves."""
    operands: list[Any] = [[s.input, s.weight, s.grad_output] if isinstance(s, LinearState) else None for s in states]
    for group in groups:
        history, scale, initialized = (unstack(leaf) for leaf in group.leaves)
        for row, (layer, position) in enumerate(group.places):
            operands[layer][position] = ScaleState(history[row], scale[row], initialized[row])
    pairs = zip(operands, states, strict=True)
    return [LinearState(own[0], own[1], own[2], s.recipe) if isinstance(s, LinearState) else s for own, s in pairs]
