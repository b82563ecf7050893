"""Writes a trace as three Python functions.

`match` takes a call's arguments. It returns None unless the plan serves them, and otherwise the arguments of `run`.
`derive` does the arithmetic on sizes for both. A model's layers have the same sizes, so it remembers its last answer.
`run` allocates, takes the steps, frees each buffer after its last step, and returns the results.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch

from fp8func import compat
from fp8func.tracing import trees
from fp8func.tracing.sizes import Condition, Size
from fp8func.tracing.symbols import ALIGNMENT, Address, Storage, Symbol, storages
from fp8func.tracing.trace import Trace
from fp8func.tracing.workspace import temporaries
from fp8func.tracing.writer import Writer, sizes_in, tuple_of, variables_in

_REMEMBERED = functools.lru_cache(maxsize=1)


def _has_address(tree: Any) -> bool:
    return any(isinstance(variable, Address) for variable in variables_in(tree))


class _Run(Writer):
    def __init__(self, trace: Trace, constants: dict[str, Any], derive: Writer) -> None:
        super().__init__(trace, constants)
        self.derive = derive
        self.derived: dict[str, None] = {}  # the names of the sizes that `run` gets from `derive`
        self.alive: dict[Storage, None] = {}  # the buffers and results that exist by now
        self.addressed: set[Storage] = set()

    def expression(self, size: Any, precedence: int = 0) -> str:
        if isinstance(size, Address) or not sizes_in(size) or _has_address(size):
            return super().expression(size, precedence)
        self.derived[name := self.derive.name_of(size)] = None
        return name

    def prepare(self, tree: Any) -> None:
        """Allocate the buffers that are new here, and read their addresses."""
        for storage in storages(tree):
            if storage.origin == "buffer" and storage not in self.alive:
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
        self.derive.count_uses(([step.arguments for step in steps], results, own_layouts))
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
        return tuple_of([_pattern(child) for child in tree]) if tree else "()"
    return tree.storage.name if isinstance(tree, Symbol) else "_"


class _Match(Writer):
    def __init__(self, trace: Trace, constants: dict[str, Any]) -> None:
        super().__init__(trace, constants)
        self.tests: list[str] = []
        self.arguments: list[Storage] = []  # those outside the sealed trees
        self.sealed: dict[str, Any] = {}  # those trees, by name

    def unpack(self, tree: Any) -> str:
        """The pattern that names these arguments' leaves. It notes what each must be."""
        if (name := self.trace.sealed.get(id(tree))) is not None:
            self.sealed[name] = tree
            return name
        if trees.is_branch(tree):
            return tuple_of([self.unpack(child) for child in tree]) if tree else "()"
        if isinstance(tree, Symbol):
            self.arguments.append(tree.storage)
            return tree.storage.name
        if isinstance(tree, Size):
            self.tests.append(f"{tree.name} == {tree.value}" if tree.pinned else f"type({tree.name}) is int")
            return tree.name
        name = self.trace.name("literal")
        self.tests.append(f"{name} {'is' if tree is None or type(tree) is bool else '=='} {self.constant(tree)}")
        return name

    def seal_tests(self, name: str, tree: Any, used: Collection[str]) -> None:
        """Test a sealed tree by its form. Its addresses are in the seal, so its tensors need not be touched."""
        names, form = [storage.name for storage in storages(tree)], self.trace.name("form")
        self.lines.append(f"{form}, {tuple_of([f'{each}_at' for each in names])} = {name}.seal")
        self.require([f"{form} == {self.constant(tree.seal.form)}"])
        if any(each in used for each in names):
            self.lines.append(f"{_pattern(tree)} = {name}")

    def sizes(self, text: str, sizes: tuple[Size, ...]) -> list[str]:
        """The tests for those of these sizes that are pinned. It adds a line that names the others."""
        if all(size.pinned for size in sizes):
            return [f"{text} == {sizes}"]
        self.lines.append(f"{tuple_of([size.name for size in sizes])} = {text}")
        return [f"{size.name} == {size.value}" for size in sizes if size.pinned]

    def fixed_tests(self, read: set[Storage]) -> list[Storage]:
        """Write one test for all tensors whose layout never changes, such as weights, and give those tensors."""
        by_id = {id(storage.example): storage for storage in self.arguments if storage.address and not storage.varies()}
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

    def address_tests(self, conditions: list[Condition]) -> None:
        """Nearly all these conditions say that an argument is aligned. Those become a single test."""
        starts = [_aligned_start(condition) for condition in conditions]
        if names := [f"{storage.name}_at" for storage in dict.fromkeys(starts) if storage is not None]:
            self.require([f"({' | '.join(names)}) % {ALIGNMENT} == 0"])
        self.require_conditions([each for each, start in zip(conditions, starts, strict=True) if start is None])

    def write(self, arguments: Any, results: Any, used: Collection[str], conditions: list[Condition]) -> None:
        """Write all tests but those of sizes. `used` has the names in `run`. The `conditions` are on addresses."""
        self.lines.append(f"{self.unpack(arguments)} = arguments")
        self.require(self.tests)
        for name, tree in self.sealed.items():
            self.seal_tests(name, tree, used)
        read = {storage for step in self.trace.steps for storage in storages(step.arguments)}
        read |= set(storages(variables_in([(each.left, each.right) for each in conditions])))
        needed = read | set(storages(results))
        self.arguments = [each for each in self.arguments if each.is_always_tested or each in needed or each.varies()]
        fixed = self.fixed_tests(read)
        tested = {id(storage.example): storage for storage in fixed}
        for storage in self.arguments:
            if storage in fixed:
                continue
            if storage.varies() or (first := tested.get(id(storage.example))) is None:
                self.tensor_tests(storage, storage in read)
            else:  # the same tensor again, such as the scale of both layouts of a cast
                address = [f"({storage.name}_at := {storage.name}.data_ptr())"] if storage in read else []
                self.require([f"{storage.name} is {first.name}", *address])
        self.address_tests(conditions)

    def parameters(self, used: dict[str, None]) -> list[str]:
        """The names among `used` that `match` defines, and so must hand on to `run`."""
        tensors = [*self.arguments, *storages(self.sealed)]
        known = {name for each in tensors for name in (each.name, f"{each.name}_at")}
        known |= {*self.sealed, *(variable.name for variable in self.trace.variables)}
        return [name for name in used if name in known]


def _aligned_start(condition: Condition) -> Storage | None:
    """The argument, if this condition says just that it starts at an aligned address."""
    left, relation, right = condition
    if left.name != "%" or relation != "==" or isinstance(right, Size) or right:
        return None
    address, divisor = left.operands
    if not isinstance(address, Address) or isinstance(divisor, Size) or divisor != ALIGNMENT:
        return None
    offset = address.in_root
    multiple = offset.multiple if isinstance(offset, Size) else offset
    return None if multiple % ALIGNMENT else address.symbol.storage


def _open_conditions(trace: Trace) -> list[Condition]:
    """The trace's conditions, without repeats and without those that the pinned sizes settle."""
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
    """The first lines of `run`. They make the plan's GPU current, since allocations and launches go to that one."""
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


def _function(name: str, parameters: list[str], lines: list[str]) -> str:
    return "\n".join([f"def {name}({', '.join(parameters)}):", *_indented(lines), ""])


def write(trace: Trace, arguments: Any, results: Any, runs: bool) -> tuple[str, dict[str, Any]]:
    """The plan's source, and its globals. Unless the plan `runs`, the source has no function `run`."""
    constants = {"empty": _allocator(trace.device), "has_memory": compat.has_memory, "remembered": _REMEMBERED}
    constants["new"] = tuple.__new__
    derive, match = Writer(trace, constants), _Match(trace, constants)
    run = _Run(trace, constants, derive)
    if runs:
        trace.gather("workspace", temporaries(trace, results))
    conditions = _open_conditions(trace)
    on_sizes = [each for each in conditions if not _has_address((each.left, each.right))]
    derive.count_uses([(each.left, each.right) for each in on_sizes])
    derive.require_conditions(on_sizes)
    if runs:
        run.write(results)
    derived = tuple_of(list(run.derived))
    derive.lines.append(f"return {derived}")

    match.write(arguments, results, run.used, [each for each in conditions if _has_address((each.left, each.right))])
    parameters = [*match.parameters(run.used), "derived"]
    match.require([f"(derived := derive({', '.join(derive.used)})) is not None"])
    match.lines.append(f"return {tuple_of(parameters)}")
    # A tuple of another length cannot be unpacked, a plain one has no seal, and a tensor without memory has no address.
    refusal = ["except (TypeError, ValueError, AttributeError, RuntimeError):", "    return None"]
    functions = [
        _function("match", ["arguments"], ["try:", *_indented(match.lines), *refusal]),
        "@remembered\n" + _function("derive", list(derive.used), derive.lines),
    ]
    if runs:
        start = [*_on_its_gpu(run, ", ".join(parameters)), f"{derived} = derived"]
        functions.insert(0, _function("run", parameters, start + run.lines))
    return "\n\n".join(functions), constants
