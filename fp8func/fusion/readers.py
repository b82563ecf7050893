"""Which of a module's layers read its input, found by running its forward method on a copy.

This is only a guess at what later calls will do. A layer gets a shared output only if it is then called on that very
tensor, and no write to the tensor has been counted. So what matters here are the writes that torch does not count.
"""

import collections
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import dataflow, probe
from fp8func.fusion.operators import require
from fp8func.nn.projection import Projection, projection_in

# Through these, code can write to a tensor without changing its version counter.
_UNCOUNTED = {"data", "data_ptr", "numpy", "untyped_storage", "storage", "__array__", "__dlpack__", "from_dlpack"}


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    every = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _required(module: nn.Module) -> list[str]:
    return [each.name for each in parameters_of(module)[1:] if each.default is each.empty]


def _copied(value: Any, is_attribute: bool = True) -> Any:
    """A copy of a module's attribute that a trial may change: of a container, or of an object and its containers.

    Tensors, modules and functions are shared. An object that cannot be copied safely gives None.
    """
    if isinstance(value, list | dict | set | collections.deque):
        return copy.copy(value)
    is_shared = isinstance(value, Tensor | nn.Module | type | types.ModuleType) or inspect.isroutine(value)
    if is_shared or not (is_attribute and hasattr(value, "__dict__")):
        return value
    twin = object.__new__(type(value)) if type(value).__new__ is object.__new__ else None
    if twin is not None:
        vars(twin).update({name: _copied(each, False) for name, each in vars(value).items()})
    return twin


class _Stub(nn.Module):
    """Stands in for a child. It shows the child's attributes but not its methods, and calling it runs `function`."""

    def __init__(self, child: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(fp8_child=child, forward=function)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.fp8_child, name)
        require(not callable(value))
        return _copied(value)


class _NoHiddenAccess(torch.overrides.TorchFunctionMode):
    """Ends the trial before the code gets direct access to a tensor's memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require((func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__ not in _UNCOUNTED)
        return func(*args, **kwargs or {})


class _OnlyOwnWrites(compat.DispatchMode):
    """Ends the trial before the code writes to a tensor other than its input or one that it has made."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.own = [x]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for written in _tensors_in(compat.written_arguments(func, args, kwargs or {})):
            require(any(written is each for each in self.own))
        result = func(*args, **kwargs or {})
        if not func.is_view or any(args[0] is each for each in self.own):
            self.own += _tensors_in(result)
        return result


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in compat.pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _run_on_copy(module: nn.Module, call: Callable[..., Any], x: Tensor, others: Tensor | None) -> None:
    """Run a module's forward method on a copy of the module, with `call` in place of each child.

    Required arguments after `x` are all `others`. So the run may fail, but by then it has usually called its first
    layers.
    """
    with probe.attempt():
        twin = object.__new__(type(module))
        vars(twin).update({name: _copied(value) for name, value in vars(module).items() if not name.startswith("fp8_")})
        stubs = {
            name: None if child is None else _Stub(child, functools.partial(call, child))
            for name, child in compat.children(module).items()
        }
        compat.set_members(twin, stubs, dict(compat.own_tensors(module)[0]))
        twin.training = True
        with _OnlyOwnWrites(x), _NoHiddenAccess():
            type(module).forward(twin, x, **dict.fromkeys(_required(module), others))


def _callers_may_write_unseen() -> bool:
    """Whether the module's running code mentions `.data` or the like, even on a branch that this run does not take."""
    frame: Any = sys._getframe(1)
    while frame.f_code is not _run_on_copy.__code__:
        is_user_code = not frame.f_globals.get("__name__", "").startswith(("torch.", __name__))
        if is_user_code and _UNCOUNTED & set(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False


def _readers(module: nn.Module, width: int, repeats: bool) -> tuple[Projection, ...]:
    """The layers that are called on an input of this width. With `repeats`, it is every required argument too."""
    x = torch.zeros(2, 4, width, device="cpu")
    found: dict[Projection, None] = {}

    def call(child: nn.Module, given: Tensor, *_: Any, **__: Any) -> Tensor:
        if (layer := projection_in(child)) is None:
            return given.clone()
        require(not _callers_may_write_unseen())
        if given is x and layer.fp8_features[1] == width:
            found[layer] = None
        return given.new_zeros(*given.shape[:-1], layer.fp8_features[0])

    _run_on_copy(module, call, x, x if repeats else None)
    return tuple(found)


def find_readers(module: nn.Module) -> tuple[Projection, ...]:
    layers = [layer for child in module.children() if (layer := projection_in(child)) is not None]
    widths = sorted({layer.fp8_features[1] for layer in layers}) if layers[1:] else []
    found = [_readers(module, width, repeats) for width in widths for repeats in (False, True)]
    return max(found, key=len, default=())


def overwritten(module: nn.Module, width: int) -> set[nn.Module]:
    """The children whose input the module later writes to, as `x += f(x)` does."""
    seen: list[tuple[nn.Module, Tensor, Any]] = []

    def call(child: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        seen.append((child, given, compat.versions([given])))
        return given.clone()

    _run_on_copy(module, call, torch.zeros(2, 4, width, device="cpu"), None)
    found = {child for child, given, before in seen if compat.versions([given]) != before}
    if (method := dataflow.method_of(type(module).forward)) is not None:  # the run may have ended early
        found |= {child for name, child in module.named_children() if method.updates_input_of(name)}
    return found
