"""Calls of an operator that skip the dispatcher and the checks, because one just like them has passed both.

Compiled code calls our operators dozens of times a layer, and the dispatcher costs more than a launch.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp8func import _torch
from fp8func.ops.spec import remember

Args = tuple[Any, ...]
Run = Callable[[Args], Any]
_MOST_VARIANTS = 16
# By an operator's leading literals and its first tensor's shape: a test for each kind of call, and what runs that.
known: dict[Any, list[tuple[Callable[[Args], bool], Run]]] = {}


def add(operator: Any, first: int, bind: Callable[..., Run | None]) -> None:
    """`bind` takes plain arguments, and gives what runs any just like them; or None. `first` is the first tensor."""
    is_intercepted, has_memory, name = _torch.is_intercepted, _torch.has_memory, str(operator)

    def wrapper(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs or is_intercepted() or not has_memory(args[first]):
                return dispatch(*args, **kwargs)
            variants = known.get(key := (name, args[:first], args[first].shape), ())
            for matches, run in variants:
                if matches(args):
                    return run(args)
            plain = _torch.is_plain(*[each for each in args if isinstance(each, Tensor)])
            if not plain or (bound := bind(*args)) is None:
                return dispatch(*args)
            if (matches := _torch.matcher(args))(args):  # which it does not if one tensor comes twice
                known.pop(key, None)
                remember(known, key, [*variants[-_MOST_VARIANTS:], (matches, bound)])
            return bound(args)

        return call

    _torch.wrap_calls(operator, wrapper)
