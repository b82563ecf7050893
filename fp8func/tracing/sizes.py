"""Integers that are known only when a plan runs, such as the number of tokens."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_COMPARISONS = {"==": (operator.eq, "!="), "<": (operator.lt, ">="), ">": (operator.gt, "<=")}


class Condition(NamedTuple):
    """What a trace assumed about two sizes. Its plan serves only calls for which that holds."""

    left: "Size"
    relation: str
    right: "Size | int"


class Size:
    """A variable, or an expression over variables.

    It has the value of the call that is being traced, so Python code may branch on it. The outcome then becomes one
    of the trace's conditions. `int(size)` makes the value itself a condition.
    """

    def __init__(self, trace: Any, value: int, name: str, operands: tuple[Any, ...] = (), multiple: int = 1) -> None:
        self.trace = trace
        self.value = value
        self.name = name  # of the variable, or of the operator
        self.operands = operands
        self.multiple = multiple  # it is always a multiple of this
        self.pinned = False
        self.key: Any = (name, *[each.key if isinstance(each, Size) else each for each in operands])

    def is_constant(self) -> bool:
        """Whether it has the same value in every call that the plan serves."""
        if not self.operands:
            return self.pinned
        return all(not isinstance(each, Size) or each.is_constant() for each in self.operands)

    def __index__(self) -> int:
        if self.operands:
            self._compare("==", self.value)
        else:
            self.pinned = True
        return self.value

    def _compare(self, relation: str, other: Any) -> bool:
        test, opposite = _COMPARISONS[relation]
        holds = test(self.value, _value(other))
        if not (isinstance(other, Size) and other.key == self.key):
            self.trace.conditions.append(Condition(self, relation if holds else opposite, other))
        return holds

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int) and other % self.multiple:
            return False
        return isinstance(other, int | Size) and self._compare("==", other)

    def __lt__(self, other: Any) -> bool:
        return self._compare("<", other)

    def __gt__(self, other: Any) -> bool:
        return self._compare(">", other)

    def __le__(self, other: Any) -> bool:
        return not self._compare(">", other)

    def __ge__(self, other: Any) -> bool:
        return not self._compare("<", other)

    def __bool__(self) -> bool:
        return not self._compare("==", 0)

    def __add__(self, other: Any) -> Any:
        return self if _is(other, 0) else _combine("+", self, other)

    def __sub__(self, other: Any) -> Any:
        return self if _is(other, 0) else _combine("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _combine("-", other, self)

    def __mul__(self, other: Any) -> Any:
        return 0 if _is(other, 0) else self if _is(other, 1) else _combine("*", self, other)

    def __floordiv__(self, other: Any) -> Any:
        return self if _is(other, 1) else _combine("//", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _combine("//", other, self)

    def __mod__(self, other: Any) -> Any:
        return 0 if isinstance(other, int) and self.multiple % other == 0 else _combine("%", self, other)

    __radd__ = __add__
    __rmul__ = __mul__
    __hash__ = None  # type: ignore[assignment]  # no cache may outlive the trace with one as its key

    def __repr__(self) -> str:
        return repr(self.value)


def _is(size: Any, number: int) -> bool:
    """A test that adds no condition."""
    return isinstance(size, int) and size == number


def _value(size: Any) -> int:
    return size.value if isinstance(size, Size) else size


def _combine(name: str, left: Any, right: Any) -> Size:
    multiples = [each.multiple if isinstance(each, Size) else each for each in (left, right)]
    multiple = math.prod(multiples) if name == "*" else 1 if name == "//" else math.gcd(*multiples)
    trace = (left if isinstance(left, Size) else right).trace
    return Size(trace, _ARITHMETIC[name](_value(left), _value(right)), name, (left, right), multiple or 1)


def smaller(a: Any, b: Any) -> Any:
    """`min` with no condition, for a plan's sizes and for the compiler's."""
    return _combine("min", a, b) if isinstance(a, Size) or isinstance(b, Size) else torch.sym_min(a, b)


def larger(a: Any, b: Any) -> Any:
    return _combine("max", a, b) if isinstance(a, Size) or isinstance(b, Size) else torch.sym_max(a, b)
