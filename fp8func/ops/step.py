"""The end of a step for operands in buffers, in place: two launches, where torch's operators take fifty."""

import torch
from torch import Tensor

from fp8func.ops import library, support
from fp8func.recipe import Rule


def has_kernels(like: Tensor) -> bool:
    """Whether `InPlace` can serve tensors on this one's device, right now."""
    return like.is_cuda and support.has_triton(like.device) and library.is_current(like)


def is_capturing() -> bool:
    """No `InPlace` can be made during a graph capture, since its table comes from the host."""
    return torch.cuda.is_current_stream_capturing()


class InPlace:
    """Operands that share a rule and a device. Their tensors must be contiguous, and stay where they are."""

    def __init__(self, rule: Rule, leaves: list[list[Tensor]], probes: list[Tensor]) -> None:
        """For each operand: its history, scale and flag, and its probe's cotangent."""
        rows = [[tensor.data_ptr() for tensor in own] for own in zip(*leaves, probes, strict=True)]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=probes[0].is_cuda)
        self.table = table.to(probes[0].device, non_blocking=True)
        self._record, self._advance = support.kernels().bind_step(rule, self.table, leaves[0][0].shape[-1])

    def record(self) -> Tensor:
        """Move what the probes report into the states, and give the amax that each has seen in this step."""
        return self._record((self.table,))[0]

    def advance(self, amaxes: Tensor) -> None:
        self._advance((self.table, amaxes))
