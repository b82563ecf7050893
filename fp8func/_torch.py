"""Every use of a private torch API, each with the reason that no public one will do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils import _pytree

# torch.func and torch.compile see only containers registered here.
pytree = _pytree

# Several microseconds cheaper than torch.nn.functional.scaled_mm, which builds lists of enums.
scaled_mm = torch._scaled_mm

# Whether any torch.func transform is running.
in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def current_device() -> int:
    """torch.cuda.current_device() without its lazy-initialization check."""
    return torch._C._cuda_getDevice()


def raw_stream(index: int) -> int:
    """The current stream's handle. torch.cuda.current_stream() costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_plain(tensor: Tensor) -> bool:
    """Whether nothing traces, transforms or intercepts this tensor, so the dispatcher can be skipped."""
    return (
        type(tensor) in _PLAIN_TYPES
        and not (in_transform() or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())
        and not tensor.is_meta
    )


def _count_transforms(kind: Any) -> int:
    return sum(layer.key() == kind for layer in _functorch.get_interpreter_stack() or ())


def forward_mode_depth() -> int:
    """How many forward-mode derivatives are being taken. A Function's `jvp` is wrong under two."""
    if torch.autograd.forward_ad._current_level < 0:
        return 0
    return max(1, _count_transforms(_functorch.TransformType.Jvp))


def in_vmap() -> bool:
    """Whether a vmap is running, at any depth."""
    return in_transform() and _count_transforms(_functorch.TransformType.Vmap) > 0


def is_tracked(tensor: Tensor | None) -> bool:
    """`requires_grad` at any level of nested transforms; the attribute shows the innermost only."""
    if tensor is None:
        return False
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def has_saved_tensor_hooks() -> bool:
    """Whether activation checkpointing or offloading is intercepting saved tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def refuse_saved_tensor_hooks(message: str) -> Iterator[None]:
    """Make new saved-tensor hooks raise, unless some are active already: torch cannot forbid only new ones."""
    if has_saved_tensor_hooks():
        yield
    else:
        with torch.autograd.graph.disable_saved_tensors_hooks(message):
            yield


def copy_all_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy a list of tensors in one operator call."""
    if targets:
        torch._foreach_copy_(targets, sources)


def zero_all_(tensors: list[Tensor]) -> None:
    """Zero a list of tensors in one operator call."""
    if tensors:
        torch._foreach_zero_(tensors)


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


def all_reduce_max(tensor: Tensor, name: str) -> Tensor:
    """A functional all-reduce, waited for. The public collectives mutate their argument."""
    return torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce(tensor, "max", name))


# Under a transform even a generator's state would come back wrapped, and could not be set again.
outside_transforms = torch._C._DisableFuncTorch
