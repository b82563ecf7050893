"""What torchtitan's linear layers and experts need beyond a change of class."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8func import compat
from fp8func.nn.bases import TORCHTITAN_EXPERTS, find_base
from fp8func.nn.buffers import local
from fp8func.nn.experts import Float8Experts, Stack
from fp8func.nn.grouped import GroupedLinear

# Each child that a module of experts gains, and the parameter that it multiplies by.
MATRICES = {"fp8_gate": "w1_EFD", "fp8_up": "w3_EFD", "fp8_down": "w2_EDF"}


class Placeable(nn.Module):
    """A base class for torchtitan's converted layers, which hides their float8 state while torchtitan shards them."""

    def _distribute_states(self, *args: Any) -> None:
        """torchtitan refuses a buffer with no declared placement. Ours need none: each rank keeps its own state."""
        buffers = compat.own_tensors(self)[1]
        hidden = {name: buffers.pop(name) for name in self.fp8_buffer_names()}  # type: ignore[operator]
        try:
            super()._distribute_states(*args)  # type: ignore[misc]
        finally:
            buffers.update(hidden)


def is_placeable(cls: type) -> bool:
    return hasattr(cls, "_distribute_states")


def is_titan_experts(module: Any) -> bool:
    is_derived = find_base(type(module), TORCHTITAN_EXPERTS) is not None
    return is_derived and all(hasattr(module, name) for name in MATRICES.values())


def has_own_code(module: nn.Module) -> bool:
    """Whether a subclass of torchtitan's experts computes in another way."""
    own, base = type(module), find_base(type(module), TORCHTITAN_EXPERTS)
    return any(getattr(own, name, None) is not getattr(base, name, None) for name in ("forward", "_grouped_mm"))


class Matrix(Stack, GroupedLinear):  # type: ignore[misc]
    """A `GroupedLinear` whose weight stays on the module of experts, where torchtitan shards and saves it by name."""

    bias = None
    forward = GroupedLinear.forward  # type: ignore[assignment]

    def __init__(self, owner: Any, name: str) -> None:
        nn.Module.__init__(self)
        self.fp8_owner, self.fp8_name = (owner,), name
        self.groups, self.out_features, self.in_features = self.weight.shape

    def fp8_local(self, parameter: Any) -> Any:
        """This rank's piece, however it is split. If torchtitan splits the hidden features, it sums the outputs."""
        return local(parameter)


class TitanExperts(Float8Experts):
    """torchtitan's `GroupedExperts` in float8. The rows are sorted by expert already."""

    @property
    def fp8_stacks(self) -> Any:
        return tuple([self._modules[child] for child in MATRICES])

    def forward(self, x_RD: Tensor, num_tokens_per_expert_E: Tensor) -> Tensor:  # type: ignore[override]
        gate, up, down = self.fp8_stacks
        offsets = num_tokens_per_expert_E.cumsum(0, dtype=torch.int32)
        hidden = F.silu(gate(x_RD, offsets)) * up(x_RD, offsets)
        return down(hidden, offsets).to(x_RD.dtype)  # torchtitan's experts keep the input's dtype under autocast
