"""Calls of an operator that skip the dispatcher and the checks, because one just like them has passed both.

Compiled code calls our operators dozens of times a layer, and the dispatcher costs more than a launch.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8func import compat
from fp8func.ops.spec import remember

Args = Sequence[Any]
Run = Callable[[Args], Any]
_MOST_VARIANTS = 16
# By a key that is quick to make: a test for each kind of arguments, and what was worked out for that kind.
known: dict[Any, list[tuple[Callable[[Args], bool], Any]]] = {}


def matcher(args: Args) -> Callable[[Args], bool]:
    """A test for arguments that differ from these only in their tensors' addresses, which must be aligned."""
    is_tensor = [isinstance(each, Tensor) for each in args]
    is_literal, pick = [not each for each in is_tensor], itertools.compress
    tensors, literals = [*pick(args, is_tensor)], [*pick(args, is_literal)]
    check, address, index = compat.guards(tensors), Tensor.data_ptr, tensors[0].get_device()

    def matches(args: Args) -> bool:
        given = [*pick(args, is_tensor)]
        if not (check(*given) and [*pick(args, is_literal)] == literals):
            return False
        addresses = [*map(address, given)]
        return all(addresses) and not math.gcd(*addresses) % 16 and (index < 0 or index == compat.current_device())

    return matches


def find(key: Any, args: Args) -> Any:
    """What was kept for arguments just like these, or None."""
    for matches, value in known.get(key, ()):
        if matches(args):
            return value
    return None


def _is_plain(args: Args) -> bool:
    return compat.is_plain(*[each for each in args if isinstance(each, Tensor)])


def keep(key: Any, args: Args, value: Any) -> None:
    if _is_plain(args) and (matches := matcher(args))(args):  # which it does not if one tensor comes twice
        remember(known, key, [*known.pop(key, ())[-_MOST_VARIANTS:], (matches, value)])


def add(operator: Any, first: int, bind: Callable[..., Run | None]) -> None:
    """`bind` takes plain arguments, and gives what runs any just like them; or None. `first` is the first tensor."""
    is_intercepted, name = compat.is_intercepted, str(operator)

    def wrapper(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs or is_intercepted() or type(args[first]) not in compat.PLAIN_TYPES:
                return dispatch(*args, **kwargs)
            if (run := find(key := (name, args[:first], args[first].shape), args)) is None:
                if not _is_plain(args) or (run := bind(*args)) is None:
                    return dispatch(*args)
                keep(key, args, run)
            return run(args)

        return call

    compat.wrap_calls(operator, wrapper)


def bypass(operator: Any, real: Callable[[str, list[Any]], Any]) -> None:
    """For an operator that takes a text and a list of tensors, and whose implementation has shortcuts of its own."""

    def wrapper(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            direct = not kwargs and compat.is_plain(args[1][0])
            return real(*args) if direct else dispatch(*args, **kwargs)

        return call

    compat.wrap_calls(operator, wrapper)
