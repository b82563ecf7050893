"""What `.weight` shows after `to_inference`. Reading it works; no write may pass unnoticed."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from fp8func import _torch


def no_weight(*_: Any) -> NoReturn:
    raise RuntimeError(
        "after to_inference a layer keeps only its weight's float8 cast, which can be neither set nor given a "
        "gradient; train or merge in the converted model, and call to_inference afterwards"
    )


class _ReadOnly(Tensor):
    """Values that refuse every write, as do their views."""

    held: Tensor
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def __new__(cls, held: Tensor) -> Self:
        wrapper = _torch.wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=held.device)
        wrapper.held = held
        return wrapper

    def read(self) -> Tensor:
        return self.held

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "_ReadOnly":
        return _ReadOnly(tensors["held"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = _torch.pytree.tree_leaves(_torch.written_arguments(func, args, kwargs or {}))
        if any(isinstance(leaf, _ReadOnly) for leaf in written):
            no_weight()
        args, kwargs = _torch.pytree.tree_map_only(_ReadOnly, lambda wrapper: wrapper.read(), (args, kwargs or {}))
        out = func(*args, **kwargs)
        return _torch.pytree.tree_map_only(Tensor, cls, out) if func.is_view else out


@torch.compiler.allow_in_graph
def read_only(values: Tensor) -> Tensor:
    """The weight in compiled code, which drops the values if they are not used."""
    return _ReadOnly(values)


class FrozenWeight(_ReadOnly):
    """The weight in eager code: the original dtype and shape for free, and dequantized values if they are used."""

    compute: Callable[[], Tensor] | None = None
    requires_grad = property(lambda self: False, no_weight)  # type: ignore[assignment]
    grad = property(no_weight, no_weight)  # type: ignore[assignment]
    data = property(lambda self: self, no_weight)  # type: ignore[assignment]

    @classmethod
    def lazy(cls, like: Tensor, compute: Callable[[], Tensor]) -> Self:
        weight = _torch.wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        weight.compute = compute
        return weight

    def read(self) -> Tensor:
        return self.held if self.compute is None else self.compute().contiguous()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        self.held = self.read()
        return super().__tensor_flatten__()

    def requires_grad_(self, mode: bool = True) -> Self:  # type: ignore[override]
        return no_weight() if mode else self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            no_weight()
        if func in (Tensor.numpy, Tensor.__array__):
            array = func(args[0].read(), *args[1:], **kwargs or {})
            array.flags.writeable = False
            return array
        if func in (Tensor.tolist, Tensor.__reduce_ex__, Tensor.__deepcopy__):
            return func(args[0].read().clone(), *args[1:], **kwargs or {})
        return _torch.no_torch_function(func, types, args, kwargs or {})
