"""The float8 layers of one weight, during one call of a transformed function."""

import torch
from torch import Tensor

from fp8func import compat
from fp8func.functional.linear import linear
from fp8func.runtime.shared_casts import shared
from fp8func.state.types import LEAVES, LinearState, ScaleState
from fp8func.state.update import merge_state


@torch.compiler.allow_in_graph
def _unbatched(leaf: Tensor) -> Tensor:
    return compat.largest_over_ended_vmaps(leaf)


def _outside_transforms(operand: ScaleState | None) -> ScaleState | None:
    """A state that was recorded inside a `vmap` or a `grad` which has ended, as ordinary tensors."""
    return None if operand is None else ScaleState(*[_unbatched(getattr(operand, leaf)) for leaf in LEAVES])


class Weight:
    """The states of one leaf of `params`, and the new states that its products have returned.

    Every product starts from the state that the call was given. So no product depends on another, and a recomputation
    gives the same bits.
    """

    is_surveyed = False

    def __init__(self, states: dict[str, LinearState]) -> None:
        self.states = states  # one, or one for each matrix of a stack
        self.records: list[tuple[str, LinearState]] = []
        self.depth = compat.subgraph_depth()

    def multiply(self, name: str, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if name not in self.states:
            raise ValueError(
                f"the weight {name!r} meets a product, but the state has no entry for it; call this function's init "
                "with arguments that reach that product, or give the weight the rule None"
            )
        y, state = linear(shared(x) if torch.compiler.is_compiling() else x, w, self.states[name], bias=bias)
        self.record(name, state)
        return y

    def record(self, name: str, state: LinearState) -> None:
        if compat.subgraph_depth() == self.depth:  # inside the body of `cond` or `scan`, a record could not get out
            self.records.append((name, state))

    def note(self, use: str) -> None:
        """Note a use of the weight in high precision. This does nothing except in a `Survey`."""

    def renewed(self) -> dict[str, LinearState]:
        """The new states of the layers that ran."""
        states: dict[str, LinearState] = {}
        for name, state in self.records:
            x, w = _outside_transforms(state.input), _outside_transforms(state.weight)
            new = LinearState(x, w, self.states[name].grad_output, state.recipe)
            states[name] = merge_state(states[name], new) if name in states else new
        return states
