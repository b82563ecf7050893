"""How a module's own forward method is run with some of the names in it replaced. Nothing else sees the change."""

import types
from collections.abc import Callable
from typing import Any


class View:
    """An object with some attributes overridden. All other reads, and all writes, reach the real one."""

    def __init__(self, real: Any, overrides: dict[str, Any]) -> None:
        vars(self).update({"fp8_real": real, "fp8_call": real} | overrides)

    __class__ = property(lambda self: type(self.fp8_real))  # type: ignore[assignment]  # for isinstance and super()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fp8_real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.fp8_real, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fp8_call(*args, **kwargs)


def with_call(child: Any, function: Callable[..., Any]) -> View:
    """A child that runs `function` when it is called."""
    return View(child, {"fp8_call": function})


def rebuilt(function: types.FunctionType, scope: dict[str, Any], closure: Any) -> Callable[..., Any]:
    """The same code with other globals, or another closure."""
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def inside_decorators(function: Any, replace: Callable[[types.FunctionType], Any]) -> Any:
    """The function's decorators around `replace(undecorated)`; None if they cannot be taken off."""
    if not isinstance(function, types.FunctionType):
        return None
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return replace(function)
    cells, old = function.__closure__ or (), types.CellType(inner)
    if old not in cells or (new := inside_decorators(inner, replace)) is None:
        return None
    closure = tuple([types.CellType(new) if cell == old else cell for cell in cells])
    return rebuilt(function, function.__globals__, closure)
