"""How a module's own forward method is run with some of the names in it replaced. Nothing else sees the change."""

import types
from collections.abc import Callable
from typing import Any


class View:
    """An object with some attributes overridden. All other reads, and all writes, reach the real one."""

    def __init__(self, viewed: Any, overrides: dict[str, Any]) -> None:
        vars(self).update({"fp8_real": viewed, "fp8_call": viewed} | overrides)

    __class__ = property(lambda self: type(self.fp8_real))  # type: ignore[assignment]  # for isinstance and super()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fp8_real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.fp8_real, name, value)

    def __eq__(self, other: object) -> bool:
        return self.fp8_real == real(other)

    def __hash__(self) -> int:
        return hash(self.fp8_real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fp8_call(*args, **kwargs)


def real(value: Any) -> Any:
    return value.fp8_real if type(value) is View else value


def with_call(child: Any, function: Callable[..., Any]) -> View:
    """A child that runs `function` when it is called."""
    return View(child, {"fp8_call": function})


def _rebuilt(function: types.FunctionType, scope: dict[str, Any], closure: Any) -> Callable[..., Any]:
    """The same code with other globals, or another closure."""
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class _Globals(dict[str, Any]):
    """A Python module's globals with some overridden. The others are read from the module at each lookup."""

    def __init__(self, scope: dict[str, Any], overrides: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in scope.items() if name.startswith("__")} | overrides)
        self.scope = scope

    def __missing__(self, name: str) -> Any:
        return self.scope[name]


def with_globals(function: types.FunctionType, overrides: dict[str, Any]) -> Callable[..., Any]:
    return _rebuilt(function, _Globals(function.__globals__, overrides), function.__closure__)


def with_names(function: types.FunctionType, names: dict[str, str]) -> Callable[..., Any]:
    """The same code, with other names for some of the attributes and globals that it reads."""
    twin: Any = _rebuilt(function, function.__globals__, function.__closure__)
    twin.__code__ = twin.__code__.replace(co_names=tuple([names.get(name, name) for name in twin.__code__.co_names]))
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
    return _rebuilt(function, function.__globals__, closure)
