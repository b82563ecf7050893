"""A wrapper that another library has put in place of one module's forward method.

It holds the bound method that it found there, and calls that. So a new class or a patch would never be reached, unless
its method takes that one's place inside the wrapper.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

_DEEPEST = 8  # references from the outermost wrapper to the method


class _Reference(NamedTuple):
    """A place where a wrapper keeps a value, and a function that puts another value there."""

    value: Any
    replace: Callable[[Any], None]
    is_callee: bool = True  # False for a function's attribute such as `__wrapped__`, which only describes it


def _items(mapping: dict[str, Any], is_callee: bool = True) -> list[_Reference]:
    return [_Reference(mapping[key], functools.partial(mapping.__setitem__, key), is_callee) for key in mapping]


def _members(values: tuple[Any, ...], store: Callable[[tuple[Any, ...]], None]) -> list[_Reference]:
    """The members of a tuple. Replacing one builds a new tuple, and hands that to `store`."""
    members = list(values)

    def replace(index: int, new: Any) -> None:
        members[index] = new
        store(tuple(members))

    return [_Reference(value, functools.partial(replace, index)) for index, value in enumerate(values)]


def _of_function(function: types.FunctionType, module: nn.Module) -> Iterator[_Reference]:
    """A function's closure, its defaults, the module's attributes that its code names, and its own attributes."""
    for cell in function.__closure__ or ():
        try:
            yield _Reference(cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
        except ValueError:  # the variable has no value yet
            continue
    yield from _members(function.__defaults__ or (), functools.partial(setattr, function, "__defaults__"))
    yield from _items(function.__kwdefaults__ or {})
    own = vars(module)
    for name in own.keys() & set(function.__code__.co_names) - {"forward"}:  # as accelerate's `_old_forward`
        yield _Reference(own[name], functools.partial(own.__setitem__, name))
    yield from _items(vars(function), False)


def _of_partial(partial: Any) -> Iterator[_Reference]:
    def store(values: tuple[Any, ...]) -> None:
        partial.__setstate__((values[0], values[1:], partial.keywords, vars(partial)))

    yield from _members((partial.func, *partial.args), store)
    yield from _items(partial.keywords)
    yield from _items(vars(partial), False)


def _references(holder: Any, module: nn.Module) -> Iterator[_Reference]:
    """The values that a wrapper holds directly. Modules and classes are not searched."""
    if isinstance(holder, types.FunctionType):
        yield from _of_function(holder, module)
    elif isinstance(holder, functools.partial):
        yield from _of_partial(holder)
    elif isinstance(holder, types.MethodType):
        yield from _references(holder.__func__, module)
        yield from _references(holder.__self__, module)
    elif not isinstance(holder, nn.Module | type):
        yield from _items(getattr(holder, "__dict__", {}))


def _inner_methods(module: nn.Module, accepts: Callable[[Any], bool]) -> list[_Reference]:
    """Each place where the module's wrappers hold one of its bound methods, if `accepts` takes its function."""
    if "forward" not in vars(module):
        return []
    found, seen = [], set()
    level = [_Reference(module.forward, functools.partial(vars(module).__setitem__, "forward"))]
    for _ in range(_DEEPEST):
        following: list[_Reference] = []
        for reference in level:
            value = reference.value
            # A proxy such as wrapt's passes `isinstance`, but it is a wrapper, and replacing it would drop its code.
            if type(value) is types.MethodType and value.__self__ is module and accepts(value.__func__):
                found.append(reference)
            elif callable(value) and (key := (id(value), reference.is_callee)) not in seen:
                seen.add(key)
                inner = _references(value, module)
                following += [each._replace(is_callee=each.is_callee and reference.is_callee) for each in inner]
        level = following
    return found


def holds(module: nn.Module, accepts: Callable[[Any], bool]) -> bool:
    """Whether the module's own `forward` attribute is, or wraps, a bound method whose function `accepts` takes."""
    return any(reference.is_callee for reference in _inner_methods(module, accepts))


def rebind(module: nn.Module, accepts: Callable[[Any], bool], function: Callable[..., Any]) -> None:
    """Bind `function` to the module, and put it wherever a wrapper holds a method whose function `accepts` takes."""
    for reference in _inner_methods(module, accepts):
        reference.replace(types.MethodType(function, module))
