"""Writes a trace as two Python functions.

`match` takes a call's arguments. It returns None unless the plan serves them, and otherwise the arguments of `run`.
`run` allocates, takes the steps, frees each buffer after its last step, and returns the results.
"""

import collections
import math
from typing import Any

import torch

from fp8func import compat
from fp8func.tracing import trees
from fp8func.tracing.sizes import Condition, Size
from fp8func.tracing.symbols import Address, Storage, Symbol, storages
from fp8func.tracing.trace import Trace

_LARGE_BYTES = 2**26  # with a temporary of this size, the GPU is busy for long enough to hide all the allocations
_MOST_SHARED_BYTES = 2**29  # they are all held until the last one is used
_MOST_SHARED = 48  # each one's address is a sum over those before it
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}


def _sizes(tree: Any) -> list[Size]:
    """The expressions that a plan must evaluate for these values."""
    leaves = [leaf.in_root if isinstance(leaf, Address) else leaf for leaf in trees.leaves(tree)]
    return [leaf for leaf in leaves if isinstance(leaf, Size) and leaf.operands and not leaf.is_constant()]


def _variables(tree: Any) -> list[Size]:
    """The variables and addresses in these expressions."""
    sizes = [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Size)]
    return [variable for size in sizes for variable in (_variables(size.operands) if size.operands else [size])]


def _has_names(tree: Any) -> bool:
    return hasattr(tree, "_fields") or (trees.is_branch(tree) and any(map(_has_names, trees.children(tree))))


def _tuple(parts: list[str]) -> str:
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


class _Writer:
    """The lines of one function, and the text of the values in them."""

    def __init__(self, trace: Trace, constants: dict[str, Any]) -> None:
        self.trace = trace
        self.constants = constants  # the globals of both functions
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

    def work_out(self, tree: Any) -> None:
        """Give a name to each size in here that the plan needs more than once."""
        for size in _sizes(tree):
            if size.key not in self.computed:
                self.work_out(size.operands)
                if self.uses[size.key] > 1:
                    text, name = self.expression(size), self.trace.name("n")
                    self.lines.append(f"{name} = {text}")
                    self.computed[size.key] = name

    def count_uses(self, tree: Any) -> None:
        for size in _sizes(tree):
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
        is_traced = any(isinstance(leaf, Size | Symbol) for leaf in trees.leaves(tree))
        if not trees.is_branch(tree) or (isinstance(tree, tuple) and not is_traced and _has_names(tree)):
            return self.constant(tree)
        parts = [self.value(child) for child in trees.children(tree)]
        if isinstance(tree, dict):
            return "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(tree, parts, strict=True)) + "}"
        if isinstance(tree, list):
            return f"[{', '.join(parts)}]"
        return _tuple(parts) if type(tree) is tuple else f"{self.constant(type(tree))}({', '.join(parts)})"


class _Run(_Writer):
    def __init__(self, trace: Trace, constants: dict[str, Any]) -> None:
        super().__init__(trace, constants)
        self.alive: dict[Storage, None] = {}  # the buffers and results that exist by now
        self.addressed: set[Storage] = set()

    def prepare(self, tree: Any) -> None:
        """Work out the sizes that are new here, allocate the buffers that are, and read their addresses."""
        self.work_out(tree)
        for storage in storages(tree):
            if storage.origin == "buffer" and storage not in self.alive:
                self.work_out(storage.layout)
                self.lines.append(f"{storage.name} = empty({', '.join(map(self.value, storage.layout))})")
                self.alive[storage] = None
        for storage in storages([leaf for leaf in trees.leaves(tree) if isinstance(leaf, Address)]):
            if storage.origin != "argument" and storage not in self.addressed:
                self.lines.append(f"{storage.name}_at = {storage.name}.data_ptr()")
                self.addressed.add(storage)

    def write(self, results: Any) -> None:
        steps, returned = self.trace.steps, set(storages(results))
        last_step = {storage: i for i, step in enumerate(steps) for storage in storages(step.arguments)}
        own_layouts = [storage.layout for storage in self.trace.buffers if storage.parent is None]
        self.count_uses(([step.arguments for step in steps], results, own_layouts))
        for i, step in enumerate(steps):
            self.prepare(step.arguments)
            line = f"{self.constant(step.function, step.name)}({', '.join(map(self.value, step.arguments))})"
            if step.results is not None:
                line = f"{_pattern(step.results)} = {line}"
                self.alive.update(dict.fromkeys(storages(step.results)))
            self.lines.append(line)
            if dead := [each for each in self.alive if each not in returned and last_step.get(each, i) <= i]:
                self.lines.append(f"del {', '.join(each.name for each in dead)}")
                self.alive = {each: None for each in self.alive if each not in dead}
        self.prepare(results)
        self.lines.append(f"return {self.value(results)}")


def _pattern(tree: Any) -> str:
    """The left side of an assignment."""
    if trees.is_branch(tree):
        return _tuple([_pattern(child) for child in tree]) if tree else "()"
    return "_" if tree is None else tree.storage.name


class _Match(_Writer):
    def __init__(self, trace: Trace, constants: dict[str, Any]) -> None:
        super().__init__(trace, constants)
        self.tests: list[str] = []
        self.arguments: list[Storage] = []
        self.names: set[str] = set()  # all that this function can hand to `run`

    def unpack(self, tree: Any) -> str:
        """The pattern that names these arguments' leaves. It notes what each must be."""
        if trees.is_branch(tree):
            return _tuple([self.unpack(child) for child in tree]) if tree else "()"
        if isinstance(tree, Symbol):
            self.arguments.append(tree.storage)
            return tree.storage.name
        if isinstance(tree, Size):
            self.tests.append(f"{tree.name} == {tree.value}" if tree.pinned else f"type({tree.name}) is int")
            return tree.name
        name = self.trace.name("literal")
        self.tests.append(f"{name} {'is' if tree is None or type(tree) is bool else '=='} {self.constant(tree)}")
        return name

    def require(self, tests: list[str]) -> None:
        if tests:
            self.lines += [f"if not ({' and '.join(dict.fromkeys(tests))}):", "    return None"]

    def sizes(self, text: str, sizes: tuple[Size, ...]) -> list[str]:
        """Tests for the sizes that are pinned. The others get their names."""
        if all(size.pinned for size in sizes):
            return [f"{text} == {sizes}"]
        self.lines.append(f"{_tuple([size.name for size in sizes])} = {text}")
        return [f"{size.name} == {size.value}" for size in sizes if size.pinned]

    def fixed_tests(self, read: set[Storage]) -> list[Storage]:
        """One test for the tensors whose layout never changes, such as weights and scales. It returns those."""
        by_id = {id(storage.example): storage for storage in self.arguments if storage.address and not _varies(storage)}
        fixed = list(by_id.values())
        test = compat.layout_test([storage.example for storage in fixed]) if fixed else None  # type: ignore[misc]
        if test is None:
            return []
        self.require([f"{self.constant(test, 'same_layouts')}({', '.join(storage.name for storage in fixed)})"])
        self.require([f"({each.name}_at := {each.name}.data_ptr())" for each in fixed if each in read])
        return fixed

    def tensor_tests(self, storage: Storage, is_read: bool) -> None:
        name, (shape, strides, dtype), device = storage.name, storage.layout, storage.device
        self.require([f"type({name}) is {self.constant(type(storage.example))}"])
        tests = self.sizes(f"{name}.shape", shape) if shape else [f"not {name}.ndim"]
        tests.append(f"{name}.dtype is {self.constant(dtype)}")
        if device.type == "cuda":
            tests.append(f"{name}.get_device() == {device.index}")
        else:
            tests.append(f"{name}.device == {self.constant(device)}")
        if storage.is_grad_pinned:
            tests.append(f"{name}.requires_grad is {getattr(storage.example, 'requires_grad', False)}")
        if storage.address is None:
            tests.append(f"not has_memory({name})")
        elif is_read:
            tests.append(f"({name}_at := {name}.data_ptr())")
        if shape and storage.address is not None:
            is_dense = type(strides[-1]) is int
            tests += [f"{name}.is_contiguous()"] if is_dense else self.sizes(f"{name}.stride()", strides)
        self.require(tests)

    def write(self, arguments: Any, read: set[Storage], used: dict[str, None]) -> list[str]:
        """It returns the names that `run` takes."""
        self.lines.append(f"{self.unpack(arguments)} = arguments")
        self.require(self.tests)
        conditions = _open_conditions(self.trace)
        sides = [(each.left, each.right) for each in conditions]
        read = read | set(storages(_variables(sides)))
        fixed = self.fixed_tests(read)
        for storage in self.arguments:
            if storage not in fixed:
                self.tensor_tests(storage, storage in read)
        self.count_uses(sides)
        self.work_out(sides)
        self.require([f"{self.expression(left)} {how} {self.expression(right)}" for left, how, right in conditions])
        known = {name for each in self.arguments for name in (each.name, f"{each.name}_at")}
        known |= {variable.name for variable in self.trace.variables}
        parameters = [name for name in used if name in known]
        self.lines.append(f"return {_tuple(parameters)}")
        return parameters


def _varies(storage: Storage) -> bool:
    sizes = (*storage.layout.shape, *storage.layout.strides)
    return any(isinstance(size, Size) and not size.is_constant() for size in sizes)


def _open_conditions(trace: Trace) -> list[Condition]:
    """Each once, and without those that the pinned sizes settle."""
    by_key = {}
    for left, relation, right in trace.conditions:
        if any(isinstance(side, Size) and not side.is_constant() for side in (left, right)):
            by_key[left.key, relation, getattr(right, "key", right)] = Condition(left, relation, right)
    return list(by_key.values())


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _allocator(device: torch.device) -> Any:
    if device.type == "cuda":
        return compat.empty_on_current_gpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _on_its_gpu(run: _Run, parameters: str) -> list[str]:
    """Allocations and launches go to the current device."""
    index, lines = run.trace.device.index, []
    if run.trace.device.type == "cuda":
        lines += [
            f"if {run.constant(compat.current_device, 'current_device')}() != {index}:",
            f"    with {run.constant(torch.cuda.device)}({index}):",
            f"        return run({parameters})",
        ]
    if "stream" in run.used:
        lines.append(f"stream = {run.constant(compat.raw_stream, 'current_stream')}({index})")
    return lines


def write(trace: Trace, arguments: Any, results: Any, runs: bool) -> tuple[str, dict[str, Any]]:
    """The source, and its globals. Unless the plan `runs`, there is only `match`."""
    constants = {"empty": _allocator(trace.device), "has_memory": compat.has_memory}
    run, match = _Run(trace, constants), _Match(trace, constants)
    if runs:
        trace.gather("workspace", _temporaries(trace, results))
        run.write(results)
    read = {storage for step in trace.steps for storage in storages(step.arguments)}
    parameters = ", ".join(match.write(arguments, read, run.used))
    # A tuple of another length cannot be unpacked, and a tensor without memory has no address.
    refusal = ["except (TypeError, ValueError, RuntimeError):", "    return None"]
    lines = ["def match(arguments):", *_indented(["try:", *_indented(match.lines), *refusal])]
    if runs:
        lines = [f"def run({parameters}):", *_indented(_on_its_gpu(run, parameters) + run.lines), "", "", *lines]
    return "\n".join(lines) + "\n", constants


def _temporaries(trace: Trace, results: Any) -> list[Storage]:
    """The buffers that share one allocation. If a matrix is large, each has its own, and can be freed early."""
    leaves = [leaf for step in trace.steps for leaf in trees.leaves(step.arguments)]
    used, returned = set(storages(leaves)), set(storages(results))
    # A step that takes a tensor would need a view, which costs more than an allocation, and might keep that view.
    as_tensors = set(storages([leaf for leaf in leaves if isinstance(leaf, Symbol)]))
    buffers = [each for each in trace.buffers if each in used and each not in returned]
    by_address = [each for each in buffers if each not in as_tensors]
    small = [each for each in by_address if each.layout.dtype == torch.float32 and len(each.layout.shape) < 2]
    if len(buffers) > _MOST_SHARED:  # as in a head with many chunks
        return [each for each in small if not each.layout.shape]
    matrices = [each for each in by_address if each not in small]
    sizes = [math.prod(each.layout.shape) * each.layout.dtype.itemsize for each in matrices]
    if not (all(size < _LARGE_BYTES for size in sizes) and sum(sizes) < _MOST_SHARED_BYTES):
        matrices = []
    # Those of a fixed size come first, where their addresses need no arithmetic.
    return sorted(matrices, key=_varies) + sorted(small, key=_varies)
