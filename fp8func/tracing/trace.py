"""The record of one run of a function on symbols."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import compat
from fp8func.tracing import trees
from fp8func.tracing.sealed import Sealed
from fp8func.tracing.sizes import Condition, Size
from fp8func.tracing.symbols import ALIGNMENT, Buffer, Storage, Symbol, Untraceable, dense, pin

_FLOATS = ALIGNMENT // 4  # how many lie between one aligned address and the next
_MATRIX_ALIGNMENT = 512  # in bytes, as torch's allocator gives. Matrices come first, and each fills a multiple.


class Step(NamedTuple):
    """One call. A kernel's launch is a call of its launcher, with addresses among the arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Any  # a symbol, a tuple of them, or None
    name: str


class Trace:
    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        self.steps: list[Any] = []  # until `close`, one may be an object whose own `close` gives the `Step`
        self.buffers: list[Storage] = []
        self.variables: list[Size] = []
        self.sealed: dict[int, str] = {}  # the name of each sealed argument, by the id of its tree of symbols
        self.device: Any = None  # the first tensor's
        self.is_reusable = True  # whether later calls may use this trace's plan
        self._names = {"arguments", "stream", "empty", "has_memory", "min", "max", "type", "int"}
        self._names |= {"run", "match", "derive", "derived", "remembered", "new"}

    def name(self, wanted: str) -> str:
        """A name that nothing else in the plan has."""
        name, count = wanted, 1
        while name in self._names:
            count += 1
            name = f"{wanted}{count}"
        self._names.update((name, f"{name}_at"))
        return name

    def _variable(self, name: str, value: int) -> Size:
        self.variables.append(Size(self, value, self.name(name)))
        return self.variables[-1]

    def _argument(self, name: str, tensor: Tensor) -> Symbol:
        name = self.name(name)
        shape = tuple([self._variable(f"{name}_size{axis}", size) for axis, size in enumerate(tensor.shape)])
        layout, has_memory = dense(shape, tensor.dtype), compat.has_memory(tensor)
        if has_memory and not tensor.is_contiguous():
            strides = [self._variable(f"{name}_stride{axis}", size) for axis, size in enumerate(tensor.stride())]
            layout = layout._replace(strides=tuple(strides))
        storage = Storage(name, layout, tensor.device, "argument")
        storage.example = tensor
        storage.address = tensor.data_ptr() if has_memory else None
        for size in shape if isinstance(tensor, torch.nn.Parameter) else ():
            size.pinned = True
        self.device = self.device or tensor.device
        return Symbol(self, storage)

    def symbolic(self, tree: Any, name: str, parent: str = "") -> Any:
        """Arguments with a symbol for each tensor and a variable for each integer. Other leaves must recur."""
        if isinstance(tree, Tensor):
            return self._argument(f"{parent}_{name}" if parent else name, tree)
        if type(tree) is int:
            return self._variable(name, tree)
        if not trees.is_branch(tree):
            return tree
        if isinstance(tree, dict):
            raise TypeError(f"a plan cannot take a dict, as {name} is; pass a named tuple")
        if not (fields := getattr(tree, "_fields", None)):
            return trees.with_children(tree, [self.symbolic(child, name, parent) for child in tree])
        symbols = tree._make([self.symbolic(child, field, name) for field, child in zip(fields, tree, strict=True)])
        if isinstance(tree, Sealed) and tree.seal is not None:
            symbols.seal, self.sealed[id(symbols)] = tree.seal, self.name(name)
            pin(symbols)
        return symbols

    def empty(self, name: str, layout: Buffer) -> Symbol:
        """A buffer. It is allocated before the first step that uses it, and freed after the last."""
        self.buffers.append(Storage(self.name(name), layout, self.device, "buffer"))
        return Symbol(self, self.buffers[-1])

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], results: Any, name: str = "") -> Any:
        """Add a step. `results` is the layout of the new tensor that it returns, a tuple of layouts, or None."""
        if any(isinstance(leaf, Symbol) and leaf.storage.address is None for leaf in trees.leaves(arguments)):
            raise Untraceable
        name = (name or function.__name__).strip("_")

        def made(layout: Buffer | None) -> Symbol | None:
            return layout and Symbol(self, Storage(self.name(f"{name}_out"), layout, self.device, "result"))

        symbols = tuple(map(made, results)) if type(results) is tuple else made(results)
        self.steps.append(Step(function, arguments, symbols, name))
        return symbols

    def close(self) -> None:
        self.steps = [step if isinstance(step, Step) else step.close() for step in self.steps]

    def gather(self, name: str, parts: Sequence[Storage]) -> Symbol:
        """Put buffers into one float32 allocation, which has a row for each aligned address."""
        rows: Any = 0
        whole = self.empty(name, dense((0, _FLOATS))).storage
        for part in parts:
            part.parent, part.offset = whole, rows * _FLOATS
            size = Symbol(self, part).numel() * part.layout.dtype.itemsize
            unit = _MATRIX_ALIGNMENT if len(part.layout.shape) > 1 else ALIGNMENT
            rows = rows + (size + (unit - 1)) // unit * (unit // ALIGNMENT)
        whole.layout = dense((rows, _FLOATS))
        return Symbol(self, whole)
