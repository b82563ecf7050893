"""Merge small launches of one kernel into one launch, if they do not depend on each other.

A launch moves up to the earliest one that it can join, so a stage's weights and input are cast together. Each keeps its
own arguments, and writes the bytes that it would write alone. The kernel's last parameter must be `first_program`,
which tells it where its own programs start in the joint launch.
"""

from typing import Any, NamedTuple

from fp8func import tracing
from fp8func.ops.launch import Launch, Pointer
from fp8func.ops.tiles import Value, jit, tl
from fp8func.tracing import Step, Storage, Symbol

# The most that one joint launch may allocate. A launch that moves up needs its memory earlier, and a large launch
# gains nothing from joining.
MOST_BYTES = 2**26
_MOST_MEMBERS = 8  # each adds to the time that Triton takes to compile
# Inside a tuple, Triton specializes every integer that is 1 or a multiple of 16. This example is neither.
_ANY_NUMBER = 3


@jit
def _joint(kernels: Value, programs: Value, arguments: Value) -> None:
    first = 0
    for i in tl.static_range(len(programs)):
        if (tl.program_id(0) >= first) & (tl.program_id(0) < first + programs[i]):
            kernels[i](*arguments[i], first)
        first += programs[i]


class Member(NamedTuple):
    launch: Launch
    writes: list[Symbol]
    new_bytes: Any  # the size of the matrices that are allocated for this launch
    takes_more_warps: bool  # more warps than it asks for change neither its result nor its speed

    @property
    def warps(self) -> int:
        return self.launch.options["num_warps"]


def _nested_example(parameter: Any, example: Any) -> Any:
    """An example for which Triton treats an element of a tuple as it would treat this parameter."""
    if example is None or callable(example):
        return example
    if parameter.is_constexpr:
        return tl.constexpr(example)
    if parameter.do_not_specialize or parameter.do_not_specialize_on_alignment:
        return Pointer(example.dtype, False) if isinstance(example, Pointer) else _ANY_NUMBER
    return example


class _Joint:
    """A step that later launches may still join."""

    def __init__(self, first: Member) -> None:
        self.members = [first]

    def takes(self, member: Member) -> bool:
        members = [*self.members, member]
        if member.launch.kernel is not members[0].launch.kernel or len(members) > _MOST_MEMBERS:
            return False
        warps = max(each.warps for each in members)
        if not all(each.warps == warps or each.takes_more_warps for each in members):
            return False
        return sum(each.new_bytes for each in members) < MOST_BYTES

    def close(self) -> Step:
        launches = [member.launch for member in self.members]
        if len(launches) == 1:
            return launches[0].step()
        kernel, parameters = launches[0].kernel, launches[0].kernel.params[:-1]
        kernels, programs = (kernel,) * len(launches), tuple([each.programs for each in launches])
        values = tuple([tuple(each.values[:-1]) for each in launches])
        examples = tuple([tuple(map(_nested_example, parameters, each.examples)) for each in launches])
        joint = Launch(
            _joint,
            sum(programs),
            [kernels, programs, values],
            [kernels, (_ANY_NUMBER,) * len(launches), examples],
            launches[0].options | {"num_warps": max(member.warps for member in self.members)},
        )
        return joint.step(f"joint_{kernel.fn.__name__}")


def _storages(tree: Any) -> set[Storage]:
    return set(tracing.storages(tree))


def _must_follow(member: Member, step: Step | _Joint) -> bool:
    """Whether the member or the step writes what the other uses.

    Only a joint step declares what it writes. Any other may write any buffer that it is given.
    """
    uses, writes = _storages(member.launch.values), _storages(member.writes)
    if isinstance(step, _Joint):
        return any(uses & _storages(each.writes) or writes & _storages(each.launch.values) for each in step.members)
    # The only arguments of a plan that steps write are gradients. A member that reads a gradient also writes it.
    shared = uses & _storages((step.arguments, step.results))
    return any(storage.origin != "argument" or storage in writes for storage in shared)


def launch_or_join(member: Member) -> None:
    steps = member.launch.symbols()[0].trace.steps
    start = len(steps)
    while start and not _must_follow(member, steps[start - 1]):
        start -= 1
    for step in steps[start:]:
        if isinstance(step, _Joint) and step.takes(member):
            step.members.append(member)
            return
    steps.append(_Joint(member))
