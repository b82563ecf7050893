"""Tests for plain tensors, whose memory a kernel can read, and what tensor subclasses need."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func.compat.lookup import LAYER, Missing, private
from fp8func.compat.tracing import forward_ad, is_intercepted

_has_storage: Callable[[Tensor], bool] = private("_C._has_storage", LAYER)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def has_memory(tensor: Any) -> bool:
    """Whether a tensor is plain and has memory. Autograd's lazy zeros and leftover torch.func wrappers have none."""
    return type(tensor) in PLAIN_TYPES and _has_storage(tensor) and tensor.data_ptr() != 0


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether tensors own real memory and nothing traces or transforms them, so the dispatcher can be skipped."""
    if is_intercepted():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator would double the cost
        if not (tensor is None or has_memory(tensor)):
            return False
    return True


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether tensors are plain and carry no tangents."""
    return is_plain(*tensors) and forward_ad._current_level < 0


def is_symbolic(tensor: Tensor) -> bool:
    """Whether it stands for a tensor while code is traced, so that its values cannot be read."""
    return type(tensor) not in PLAIN_TYPES


def hide_from_fsdp1(cls: type[Tensor]) -> None:
    """FSDP1 then leaves parameters of this class alone. It takes them for ones that it has flattened already."""
    cls._fsdp_flattened = True  # type: ignore[attr-defined]


class _Detach:
    """Replaces the `detach` method of an empty buffer.

    FSDP1 marks each buffer as synced, and then broadcasts into its `detach()`. For a marked buffer this returns
    `sent()`.
    """

    def __init__(self, buffer: Tensor, sent: Callable[[], Tensor]) -> None:
        self.buffer, self.sent = weakref.ref(buffer), sent
        self.plain = functools.partial(torch.empty, 0, dtype=buffer.dtype, device=buffer.device)

    def __call__(self) -> Tensor:
        return self.sent() if getattr(self.buffer(), "_fsdp_synced", False) else self.plain()

    def __reduce__(self) -> Any:
        return self.plain.__reduce__()


def let_fsdp1_send(buffer: Tensor, sent: Callable[[], Tensor]) -> None:
    """Have FSDP1's `sync_module_states` send another tensor in place of an empty buffer."""
    vars(buffer)["detach"] = _Detach(buffer, sent)


def own_version(tensor: Tensor) -> int | None:
    """A tensor's version counter; or None for a view, whose counter also counts writes to the rest of its base."""
    return None if tensor._is_view() else tensor._version


def versions(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    """Counters that writes in place advance."""
    return tuple([tensor._version for tensor in tensors])


def jagged_like(x: Any, values: Tensor) -> Tensor:
    """A jagged tensor with the sequences of `x` and these values.

    It keeps the cached sequence lengths, without which attention would wait for the GPU.
    """
    lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(values, x.offsets(), jagged_dim=x._ragged_idx, **lengths)


_WRAPPERS = "float8_all_gather, or to_inference,"
# These are for tensor subclasses that hold other tensors. Without `no_torch_function`, each of their operators would
# pass through Python twice.
no_torch_function: Any = private("_C._disabled_torch_function_impl", _WRAPPERS)
wrapper_subclass: Any = private("Tensor._make_wrapper_subclass", _WRAPPERS)

# C++ code that asks for a wrapper's memory gets a null pointer, and crashes. After this call it raises instead. torch
# has a variant with a message of our own, but that one also stops the profiler, which only looks at the address.
refuse_memory_access: Callable[[Tensor], None] = private("_C._set_throw_on_mutable_data_ptr", "the fused loss")


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, with the defaults that are not None. Only an operator's schema tells."""
    schema = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.default_value is not None}
    return defaults | dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator's call writes to."""
    given = named_arguments(operator, args, kwargs)
    return [given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


_has_kernel: Callable[[str, str], bool] = private("_C._dispatch_has_kernel_for_dispatch_key", "the fused loss")


def is_composite(operator: Any, device: torch.device) -> bool:
    """Whether torch runs an operator on this device by calling other operators."""
    name, backend = operator.name(), "CUDA" if device.type == "cuda" else "CPU"
    # A few composite operators also have a kernel of their own for some devices, and torch then runs that one.
    return _has_kernel(name, "CompositeImplicitAutograd") and not _has_kernel(name, backend)


def run_composite(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run a composite operator as eager code does.

    The public `decompose` prefers the Python versions that torch keeps for tracing, and some give other values.
    """
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


_TensorGuards = private("_C._dynamo.guards.TensorGuards", "")


def layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Dynamo's test that tensors differ from these only in their values. It is ten times as quick as Python.

    The test fails for a tensor that comes twice, and under another autocast or inference mode. Without it, this returns
    None.
    """
    if isinstance(_TensorGuards, Missing):
        return None
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
