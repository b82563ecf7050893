"""Operators, allocations and kernel launches whose public forms are slower or do not exist."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fp8func.compat.lookup import LAYER, private

# Several microseconds cheaper than torch.nn.functional.scaled_mm, which builds lists of enums.
scaled_mm = private("_scaled_mm", "a rowwise GEMM, or a tensorwise one without cuBLASLt,")

# The public forms of these cost several times as much, and a cast makes up to seven allocations.
current_device: Callable[[], int] = private("_C._cuda_getDevice", LAYER, torch.cuda.current_device)
raw_stream: Callable[[int], int] = private(
    "_C._cuda_getCurrentRawStream", LAYER, lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_current_gpu: Callable[..., Tensor] = private(
    "_C._dynamo.guards._empty_strided_cuda",
    LAYER,
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# A Function's output must not be a view, or nobody could write to it in place.
unsafe_view: Callable[..., Tensor] = private(
    "ops.aten._unsafe_view.default._op", LAYER, lambda y, shape: y.view(shape).clone()
)


# Raises at once on a CPU. On a GPU it fails on the device, as torch's own losses do, so the host need not wait.
assert_async = private("_assert_async", "linear_cross_entropy")


_foreach_copy = private("_foreach_copy_", "update_model")
_foreach_zero = private("_foreach_zero_", "update_model")


def copy_all_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy a list of tensors in one operator call."""
    if targets:
        _foreach_copy(targets, sources)


def zero_all_(tensors: list[Tensor]) -> None:
    """Zero a list of tensors in one operator call."""
    if tensors:
        _foreach_zero(tensors)


def _leaves(tree: Any, signature: Any) -> list[Any]:
    """The arguments that a kernel gets when it runs, flattened. Triton has compiled the constants into it."""
    if isinstance(signature, tuple):
        return [leaf for branch in zip(tree, signature, strict=True) for leaf in _leaves(*branch)]
    return [] if signature == "constexpr" else [tree]


def triton_arguments(compiled: Any, arguments: Sequence[Any]) -> list[Any]:
    """What `triton_launcher`'s function takes, out of all of a kernel's arguments."""
    return _leaves(arguments, tuple(compiled.src.signature.values()))


@functools.cache
def _loaded(compiled: Any) -> Any:
    """A loaded copy of a compiled kernel, whose launcher takes no constants and no tuples.

    Most of a cast's arguments are constants, and passing them would cost the host time.
    """
    types = triton_arguments(compiled, list(compiled.src.signature.values()))
    twin = copy.copy(compiled)
    twin.src = SimpleNamespace(signature=dict(enumerate(types)), constants={})
    twin.module = twin._run = None
    twin._init_handles()
    return twin


def triton_launcher(compiled: Any) -> tuple[Any, tuple[Any, ...]]:
    """A compiled Triton kernel's launcher, and its arguments between the stream and the kernel's own.

    This is how Inductor launches; `compiled[grid]` adds profiling hooks that double the cost.
    """
    loaded = _loaded(compiled)
    run, rest = loaded.run, (loaded.packed_metadata, None, None, None)
    if sys.modules["triton"].__version__.startswith("3.6."):  # its wrapper only adds scratch memory, and we need none
        return run.launch, (loaded.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest)
    return run, (loaded.function, *rest)
