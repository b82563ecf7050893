"""What `.weight` shows after `to_inference`. Reading it and merging into it work; any other write raises."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from fp8func import compat


def no_weight(*_: Any) -> NoReturn:
    raise RuntimeError(
        "after to_inference a layer keeps only its weight's float8 cast, which can be neither set nor given a "
        "gradient; train an adapter on it, or train the converted model and call to_inference afterwards"
    )


class _ReadOnly(Tensor):
    """Values that refuse every write, as do their views."""

    held: Tensor
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls, held: Tensor) -> Self:
        wrapper = compat.wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=held.device)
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
        written = compat.pytree.tree_leaves(compat.written_arguments(func, args, kwargs or {}))
        if any(isinstance(leaf, _ReadOnly) for leaf in written):
            no_weight()
        args, kwargs = compat.pytree.tree_map_only(_ReadOnly, lambda wrapper: wrapper.read(), (args, kwargs or {}))
        out = func(*args, **kwargs)
        return compat.pytree.tree_map_only(Tensor, cls, out) if func.is_view else out


@torch.compiler.allow_in_graph
def read_only(values: Tensor) -> Tensor:
    """The weight in compiled code, which drops the values if they are not used."""
    return _ReadOnly(values)


class FrozenWeight(_ReadOnly):
    """The weight in eager code: the original dtype and shape for free, and dequantized values if they are used."""

    compute: Callable[[], Tensor] | None = None
    merge: Callable[[Tensor], None] | None = None  # adds a change to the layer's weight
    requires_grad = property(lambda self: False, no_weight)  # type: ignore[assignment]
    grad = property(no_weight, no_weight)  # type: ignore[assignment]

    @classmethod
    def lazy(cls, like: Tensor, compute: Callable[[], Tensor], merge: Callable[[Tensor], None] | None = None) -> Self:
        weight = compat.wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        weight.compute, weight.merge = compute, merge
        return weight

    @property
    def data(self) -> Tensor:
        return self if self.compute is None else _Data.lazy(self, self.compute, self.merge)

    @data.setter
    def data(self, value: Tensor) -> None:
        """Older peft merges by assignment, and `weight.data += change` ends by assigning the data to themselves."""
        if self.merge is None:
            no_weight()
        if not (isinstance(value, FrozenWeight) and value.merge == self.merge):
            self.data.copy_(value)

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
        return compat.no_torch_function(func, types, args, kwargs or {})


class _Data(FrozenWeight):
    """`weight.data`, through which peft merges. It takes a whole matrix, by `=`, `+=`, `-=` or `copy_`."""

    def _change(self, other: Any, options: dict[str, Any], of: Callable[[Tensor], Tensor]) -> Self:
        if self.merge is None or options or not isinstance(other, Tensor) or other.shape != self.shape:
            no_weight()
        self.merge(of(other.detach().to(self.device, torch.float32)))
        return self

    def add_(self, other: Any, **options: Any) -> Self:  # type: ignore[override]
        return self._change(other, options, Tensor.clone)

    def sub_(self, other: Any, **options: Any) -> Self:  # type: ignore[override]
        return self._change(other, options, Tensor.neg)

    def copy_(self, other: Any, **options: Any) -> Self:  # type: ignore[override]
        """The values that were shown are rounded to the model's dtype, and that rounding is no change."""
        return self._change(other, options, lambda values: values - self.read())

    __iadd__, __isub__ = add_, sub_  # type: ignore[assignment]
