"""What stands for a tensor while a function is traced."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func.tracing import trees
from fp8func.tracing.sizes import Size

ALIGNMENT = 16  # in bytes: every buffer of a plan starts at a multiple of this


class Untraceable(Exception):
    """A step needs the memory of an argument that has none, such as a tensor subclass."""


class Buffer(NamedTuple):
    """A tensor's layout."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


def dense(shape: tuple[Any, ...], dtype: torch.dtype = torch.float32) -> Buffer:
    """The contiguous layout."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * (size if isinstance(size, Size) else torch.sym_max(size, 1))  # type: ignore[assignment]
    return Buffer(tuple(shape), tuple(reversed(strides)), dtype)


class Storage:
    """One tensor that exists when the plan runs: an argument, a buffer that the plan allocates, or a step's result."""

    def __init__(self, name: str, layout: Buffer, device: torch.device, origin: str) -> None:
        self.name = name
        self.layout = layout
        self.device = device
        self.origin = origin  # "argument", "buffer" or "result"
        self.address: int | None = 0  # an argument's in the traced call; None if it has no memory
        self.is_grad_pinned = False  # whether the plan depends on an argument's `requires_grad`
        self.is_always_tested = True  # whether `match` tests an argument even if the plan does not use it
        self.example: Tensor | None = None  # an argument's tensor in the traced call
        self.parent: Storage | None = None  # the larger buffer that this one was put into
        self.offset: Any = 0  # in the parent, whose elements are float32

    @property
    def root(self) -> "Storage":
        return self.parent or self

    def varies(self) -> bool:
        """Whether its layout may differ between the calls that the plan serves."""
        sizes = (*self.layout.shape, *self.layout.strides)
        return any(isinstance(size, Size) and not size.is_constant() for size in sizes)


class Address(Size):
    """A symbol's `data_ptr()`."""

    def __init__(self, symbol: "Symbol") -> None:
        storage = symbol.storage
        if storage.address is None:
            raise Untraceable
        self.symbol = symbol
        self.offset = symbol.offset * symbol.dtype.itemsize
        offset = self.offset.value if isinstance(self.offset, Size) else self.offset
        super().__init__(symbol.trace, storage.address + offset, storage.name)
        self.key = ("address", storage.name, getattr(self.offset, "key", offset))

    @property
    def in_root(self) -> Any:
        """The offset in bytes from the start of the allocation."""
        return self.symbol.storage.offset * torch.float32.itemsize + self.offset

    def __mod__(self, other: Any) -> Any:
        is_new = self.symbol.storage.origin != "argument"
        return self.offset % other if is_new and ALIGNMENT % other == 0 else super().__mod__(other)


class Symbol:
    """A view of a storage, with those of a tensor's methods that stages and operators use."""

    def __init__(self, trace: Any, storage: Storage, layout: Buffer | None = None, offset: Any = 0) -> None:
        self.trace = trace
        self.storage = storage
        self.layout = layout or storage.layout
        self.offset = offset  # in elements
        self.shape, _, self.dtype = self.layout
        self.ndim = len(self.shape)
        self.device = storage.device

    def is_whole(self) -> bool:
        """Whether it is its storage's own tensor, and needs no view."""
        return self.layout is self.storage.layout and self.storage.parent is None

    @property
    def requires_grad(self) -> bool:
        self.storage.is_grad_pinned = True
        return self.storage.example is not None and self.storage.example.requires_grad

    def stride(self, axis: int | None = None) -> Any:
        return self.layout.strides if axis is None else self.layout.strides[axis]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def data_ptr(self) -> Address:
        return Address(self)

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.layout.strides, dense(self.shape).strides, strict=True)
        return all(stride == wanted or size == 1 for size, stride, wanted in reversed(list(axes)))

    def _view(self, shape: Any, strides: Any, offset: Any = 0) -> "Symbol":
        return Symbol(self.trace, self.storage, Buffer(tuple(shape), tuple(strides), self.dtype), self.offset + offset)

    def __getitem__(self, index: Any) -> "Symbol":
        """One row, or a slice of rows within the bounds."""
        if not isinstance(index, slice):
            return self._view(self.shape[1:], self.stride()[1:], index * self.stride(0))
        start = 0 if index.start is None else index.start
        if type(start) is int and start == 0 and index.stop is None:
            return self
        rows = (self.shape[0] if index.stop is None else index.stop) - start
        return self._view((rows, *self.shape[1:]), self.stride(), start * self.stride(0))

    def view(self, dtype: torch.dtype) -> "Symbol":
        """The same bytes as another dtype of the same size."""
        return Symbol(self.trace, self.storage, self.layout._replace(dtype=dtype), self.offset)

    def reshape(self, *shape: Any) -> "Symbol":
        return self.contiguous()._view(*dense(shape)[:2])

    def transpose(self, first: int, second: int) -> "Symbol":
        shape, strides = list(self.shape), list(self.stride())
        for sizes in (shape, strides):
            sizes[first], sizes[second] = sizes[second], sizes[first]
        return self._view(shape, strides)

    @property
    def mT(self) -> "Symbol":
        return self.transpose(-2, -1)

    def contiguous(self) -> "Symbol":
        return self if self.is_contiguous() else self.clone()

    def clone(self, memory_format: Any = None) -> "Symbol":
        """A contiguous copy, whatever the `memory_format`."""
        return self.trace.call(copy_as, (self, self.dtype), dense(self.shape, self.dtype))

    def to(self, dtype: torch.dtype) -> "Symbol":
        if dtype == self.dtype:
            return self
        if self.ndim > 1 and not self.is_contiguous() and self.mT.is_contiguous():  # torch keeps this layout too
            return self.mT.to(dtype).mT
        return self.trace.call(copy_as, (self, dtype), dense(self.shape, dtype))


def copy_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def storages(tree: Any) -> list[Storage]:
    """The allocations that these symbols and addresses are in."""
    symbols = (leaf.symbol if isinstance(leaf, Address) else leaf for leaf in trees.leaves(tree))
    return [symbol.storage.root for symbol in symbols if isinstance(symbol, Symbol)]


def pin(tree: Any) -> None:
    """Let the plan serve only calls in which these symbols have the same layouts, and these sizes the same values."""
    for leaf in trees.leaves(tree):
        for size in (*leaf.shape, *leaf.stride()) if isinstance(leaf, Symbol) else (leaf,):
            if isinstance(size, Size):
                int(size)


def pin_requires_grad(tree: Any) -> None:
    """Let the plan serve only calls in which the same ones of these symbols require grad."""
    for leaf in trees.leaves(tree):
        if isinstance(leaf, Symbol):
            leaf.storage.is_grad_pinned = True


def ignore_if_unused(tree: Any) -> None:
    """Let the plan take anything in the place of those of these symbols that it neither reads nor returns."""
    for leaf in trees.leaves(tree):
        if isinstance(leaf, Symbol):
            leaf.storage.is_always_tested = False
