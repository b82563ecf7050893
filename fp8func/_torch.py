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


# The public forms of these cost several times as much, and a cast makes up to seven allocations. CPU builds
# of torch lack the first two.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
empty_on_current_gpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def is_intercepted() -> bool:
    """Whether anything traces, transforms or watches operators."""
    return torch.compiler.is_compiling() or in_transform() or torch._C._len_torch_dispatch_stack() > 0


def is_faked() -> bool:
    """Whether new tensors would be fake ones, as while a model is exported or its memory estimated."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _owns_memory(tensor: Any) -> bool:
    """Autograd's lazy zeros, and wrappers that outlived their transform, have a plain type but no memory."""
    return type(tensor) in _PLAIN_TYPES and torch._C._has_storage(tensor) and tensor.data_ptr() != 0


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor owns real memory and nothing traces or transforms it, so the dispatcher can be skipped."""
    return not is_intercepted() and _owns_memory(tensor)


def is_dense(tensor: Any) -> bool:
    """Whether a kernel can read this by its address alone: real memory, aligned and contiguous."""
    return _owns_memory(tensor) and not tensor.data_ptr() % 16 and tensor.is_contiguous()


def _count_transforms(kind: Any) -> int:
    return sum(layer.key() == kind for layer in _functorch.get_interpreter_stack() or ())


def forward_mode_depth() -> int:
    """How many forward-mode derivatives are being taken. A Function's `jvp` is wrong under two."""
    dual = int(torch.autograd.forward_ad._current_level >= 0)  # compiled graphs do not set this
    return max(dual, _count_transforms(_functorch.TransformType.Jvp)) if in_transform() else dual


def in_vmap() -> bool:
    """Whether a vmap is running, at any depth."""
    return in_transform() and _count_transforms(_functorch.TransformType.Vmap) > 0


# The batching behind `is_grads_batched` and `jacobian(vectorize=True)`, which takes no custom operators.
is_legacy_batched: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than its forward method."""
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return any(len(each) > 0 for each in hooks)


def fused_rms_norm_backward(g: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """F.rms_norm's CUDA backward kernel, which is otherwise reachable only by running its forward again."""
    return torch.ops.aten._fused_rms_norm_backward(g, x, x.shape[-1:], rstd, weight, [True, True])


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


_library = torch.library.Library("fp8func", "FRAGMENT")
_library.define("bitcast(Tensor tensor, ScalarType dtype) -> Tensor")
_library.impl("bitcast", lambda tensor, dtype: tensor.view(dtype).clone(), "CompositeExplicitAutograd")
torch.library.register_vmap(
    "fp8func::bitcast", lambda info, dims, tensor, dtype: (bitcast(tensor, dtype), dims[0]), lib=_library
)


def bitcast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.view(dtype)`, for which torch 2.11 has no vmap rule."""
    return torch.ops.fp8func.bitcast(tensor.detach(), dtype) if in_transform() else tensor.view(dtype)


def triton_launcher(compiled: Any) -> tuple[Any, tuple[Any, ...]]:
    """A compiled Triton kernel's launcher, and its arguments between the stream and the kernel's own.

    This is how Inductor launches; `compiled[grid]` adds profiling hooks that double the cost.
    """
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


# For tensor subclasses that hold other tensors. Without the first, every call would pass through Python twice.
no_torch_function: Any = torch._C._disabled_torch_function_impl
wrapper_subclass: Any = Tensor._make_wrapper_subclass


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """What a call writes to. Only an operator's schema tells."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return [given.get(a.name) for a in schema if a.alias_info is not None and a.alias_info.is_write]


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's parameter and buffer dicts. Assigning an attribute refuses the plain tensors of transforms."""
    return module._parameters, module._buffers


def all_gather_rows(tensor: Tensor, name: str, size: int) -> Tensor:
    """A functional all-gather along the first axis, waited for."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor.contiguous(), size, name))


def reduce_scatter_rows(tensor: Tensor, name: str, size: int) -> Tensor:
    """A functional reduce-scatter of the sum along the first axis, waited for."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.reduce_scatter_tensor(tensor.contiguous(), "sum", size, name))


def group_ranks(name: Any) -> list[int]:
    """The global ranks in the group that `group_name` named. Nothing public looks a group up by its name."""
    return torch.distributed.get_process_group_ranks(torch._C._distributed_c10d._resolve_process_group(name))
