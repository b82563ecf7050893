"""Collectives that work under torch.func and the compiler."""

from typing import Any

import torch
from torch import Tensor

from fp8func.compat.lookup import private

# Functional collectives. The public ones mutate their argument, which transforms refuse.
_all_reduce, _all_gather, _reduce_scatter, _wait = (
    private(f"ops._c10d_functional.{name}", "a float8 collective")
    for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor")
)
_resolve_group = private("_C._distributed_c10d._resolve_process_group", "a float8 collective")


@torch.compiler.assume_constant_result
def group_name(group: Any) -> str:
    """The name under which functional collectives know a process group, or all the ranks of a mesh.

    Only a flattened mesh has one group for all its axes, and flattening has no public name.
    """
    if isinstance(group, torch.distributed.device_mesh.DeviceMesh):
        return (group if group.ndim == 1 else group._flatten()).get_group().group_name
    if isinstance(group, torch.distributed.ProcessGroup):
        return group.group_name
    raise TypeError(f"group must be a ProcessGroup that this rank belongs to, or a DeviceMesh, got {group!r}")


def group_ranks(name: Any) -> list[int]:
    """The global ranks in the group that `group_name` named. Nothing public looks a group up by its name."""
    return torch.distributed.get_process_group_ranks(_resolve_group(name))


def all_reduce_max(tensor: Tensor, name: str) -> Tensor:
    """A functional all-reduce, waited for."""
    return _wait(_all_reduce(tensor, "max", name))


def all_gather_rows(tensor: Tensor, name: str, size: int) -> Tensor:
    """A functional all-gather along the first axis, waited for."""
    return _wait(_all_gather(tensor.contiguous(), size, name))


def reduce_scatter_rows(tensor: Tensor, name: str, size: int) -> Tensor:
    """A functional reduce-scatter of the sum along the first axis, waited for."""
    return _wait(_reduce_scatter(tensor.contiguous(), "sum", size, name))
