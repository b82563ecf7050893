"""What a traced function may do beside a symbol's own methods. On real tensors, each of these just runs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8func import compat
from fp8func.tracing import trees
from fp8func.tracing.sizes import Size
from fp8func.tracing.symbols import Buffer, Symbol, dense
from fp8func.tracing.trace import Trace

Function = TypeVar("Function", bound=Callable[..., Any])


def trace_of(arguments: Any) -> Trace | None:
    """The trace that these belong to. Their first tensor or symbol decides."""
    for leaf in trees.leaves(arguments):
        if isinstance(leaf, Tensor):
            return None
        if isinstance(leaf, Symbol | Size):
            return leaf.trace
    return None


def is_direct(first: Any, *others: Any) -> bool:
    """Whether an operator may skip torch's dispatcher: it has symbols, or tensors that nothing watches."""
    return isinstance(first, Symbol) or compat.is_plain(first, *others)


def call(function: Callable[..., Any], *arguments: Any, name: str = "") -> None:
    """Call a function that writes into its arguments."""
    if (trace := trace_of(arguments)) is None:
        function(*arguments)
    else:
        trace.call(function, arguments, None, name)


def step(layouts: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function of real tensors one step of a plan.

    `layouts` takes the same arguments, and gives the `Buffer` of the new tensor that it returns, or a tuple of them.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(*arguments: Any) -> Any:
            trace = trace_of(arguments)
            return function(*arguments) if trace is None else trace.call(function, arguments, layouts(*arguments))

        return wrapper  # type: ignore[return-value]

    return decorate


def empty(name: str, layout: Buffer, like: Any) -> Any:
    """A buffer on the device of `like`."""
    if isinstance(like, Symbol):
        return like.trace.empty(name, layout)
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=like.device)


def stream_for(like: Any) -> Any:
    """The handle of the current CUDA stream on the device of `like`."""
    return Size(like.trace, 0, "stream") if isinstance(like, Symbol) else compat.raw_stream(like.get_device())


def with_shape(result: Any, shape: tuple[Any, ...]) -> Any:
    """A new, contiguous tensor in another shape. It is no view, so its user may write to it in place."""
    if not isinstance(result, Symbol):
        return compat.unsafe_view(result, shape)
    layout = dense(shape, result.dtype)
    if result.storage.origin != "buffer" or not result.is_whole():
        return result.trace.call(compat.unsafe_view, (result, layout.shape), layout, "unsafe_view")
    result.storage.layout = layout  # it is allocated in that shape
    return Symbol(result.trace, result.storage)
