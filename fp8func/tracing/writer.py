"""The text of sizes, tensors and constants in a plan's functions."""

import collections
import math
from typing import Any

import torch

from fp8func.tracing import trees
from fp8func.tracing.sizes import Condition, Size
from fp8func.tracing.symbols import Address, Symbol
from fp8func.tracing.trace import Trace

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}


def sizes_in(tree: Any) -> list[Size]:
    """The expressions that a plan must evaluate for these values."""
    leaves = [leaf.in_root if isinstance(leaf, Address) else leaf for leaf in trees.leaves(tree)]
    return [leaf for leaf in leaves if isinstance(leaf, Size) and leaf.operands and not leaf.is_constant()]


def variables_in(tree: Any) -> list[Size]:
    """The variables and addresses in these expressions."""
    sizes = [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Size)]
    return [variable for size in sizes for variable in (variables_in(size.operands) if size.operands else [size])]


def _has_names(tree: Any) -> bool:
    return hasattr(tree, "_fields") or (trees.is_branch(tree) and any(map(_has_names, trees.children(tree))))


def tuple_of(parts: list[str]) -> str:
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


class Writer:
    """The lines of one function, and the text of the values in them."""

    def __init__(self, trace: Trace, constants: dict[str, Any]) -> None:
        self.trace = trace
        self.constants = constants  # the globals of all the plan's functions
        self.lines: list[str] = []
        self.used: dict[str, None] = {}  # the names of arguments, their addresses and their sizes
        self.computed: dict[Any, str] = {}  # the names of the sizes that earlier lines have worked out
        self.uses: collections.Counter[Any] = collections.Counter()  # of each size, by its key

    def constant(self, value: Any, name: str = "") -> str:
        if type(value) in (type(None), bool, int) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if type(value) is str and len(value) < 40:
            return repr(value)
        for known, each in self.constants.items():
            if each is value:
                return known
        name = name or (str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else "")
        name = name or getattr(value, "__name__", "") or type(value).__name__.lower() + "_"
        self.constants[name := self.trace.name(name if name.isidentifier() else "constant")] = value
        return name

    def use(self, name: str) -> str:
        self.used[name] = None
        return name

    def require(self, tests: list[str]) -> None:
        if tests:
            self.lines += [f"if not ({' and '.join(dict.fromkeys(tests))}):", "    return None"]

    def require_conditions(self, conditions: list[Condition]) -> None:
        self.work_out([(each.left, each.right) for each in conditions])
        self.require([f"{self.expression(left)} {how} {self.expression(right)}" for left, how, right in conditions])

    def name_of(self, size: Size) -> str:
        if size.key not in self.computed:
            self.work_out(size.operands)
            text, name = self.expression(size), self.trace.name("n")
            self.lines.append(f"{name} = {text}")
            self.computed[size.key] = name
        return self.computed[size.key]

    def work_out(self, tree: Any) -> None:
        """Give a name to each size in here that the plan needs more than once."""
        for size in sizes_in(tree):
            if self.uses[size.key] > 1:
                self.name_of(size)
            else:
                self.work_out(size.operands)

    def count_uses(self, tree: Any) -> None:
        for size in sizes_in(tree):
            self.uses[size.key] += 1
            if self.uses[size.key] == 1:
                self.count_uses(size.operands)

    def expression(self, size: Any, precedence: int = 0) -> str:
        if not isinstance(size, Size) or size.is_constant():
            return repr(size)
        if isinstance(size, Address):
            offset = self.expression(size.in_root)
            start = self.use(f"{size.symbol.storage.root.name}_at")
            return start if offset == "0" else f"({start} + {offset})"
        if not size.operands:
            return self.use(size.name)
        if size.key in self.computed:
            return self.computed[size.key]
        left, right = size.operands
        if (own := _PRECEDENCE.get(size.name)) is None:
            return f"{size.name}({self.expression(left)}, {self.expression(right)})"
        text = f"{self.expression(left, own)} {size.name} {self.expression(right, own + 1)}"
        return f"({text})" if own < precedence else text

    def tensor(self, symbol: Symbol) -> str:
        storage = symbol.storage
        text = self.use(storage.root.name)
        if symbol.dtype != storage.layout.dtype:
            text = f"{text}.view({self.constant(symbol.dtype)})"
        if (
            storage.parent is None
            and symbol.shape is storage.layout.shape
            and symbol.stride() is storage.layout.strides
        ):
            return text
        layout = f"{self.value(symbol.shape)}, {self.value(symbol.stride())}"
        if (offset := self.value(storage.offset + symbol.offset)) != "0":
            layout += f", {text}.storage_offset() + {offset}"
        return f"{text}.as_strided({layout})"

    def value(self, tree: Any) -> str:
        if isinstance(tree, Size):
            return self.expression(tree)
        if isinstance(tree, Symbol):
            return self.tensor(tree)
        if id(tree) in self.trace.sealed:
            return self.use(self.trace.sealed[id(tree)])
        is_traced = any(isinstance(leaf, Size | Symbol) for leaf in trees.leaves(tree))
        if not trees.is_branch(tree) or (isinstance(tree, tuple) and not is_traced and _has_names(tree)):
            return self.constant(tree)
        parts = [self.value(child) for child in trees.children(tree)]
        if isinstance(tree, dict):
            return "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(tree, parts, strict=True)) + "}"
        if isinstance(tree, list):
            return f"[{', '.join(parts)}]"
        # A named tuple's own constructor is a Python function, and takes twice as long as `tuple.__new__`.
        return tuple_of(parts) if type(tree) is tuple else f"new({self.constant(type(tree))}, {tuple_of(parts)})"
