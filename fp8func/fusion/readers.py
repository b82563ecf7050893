"""Which of a module's layers read its input, found by running its forward method on a copy.

This is only a guess at what later calls will do. A layer gets a shared output only if it is then called on that very
tensor, and no write to the tensor has been counted. So what matters here are the writes that torch does not count.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.operators import require
from fp8func.nn.projection import Projection

_UNCOUNTED = {"data", "data_ptr", "numpy", "untyped_storage", "storage", "__array__", "__dlpack__", "from_dlpack"}


def projection_in(child: Any) -> Projection | None:
    """A child that is a float8 layer, or the one inside a peft adapter."""
    layer = getattr(child, "base_layer", child)
    return layer if isinstance(layer, Projection) else None


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    every = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _required(module: nn.Module) -> list[str]:
    return [each.name for each in parameters_of(module)[1:] if each.default is each.empty]


class _Stub(nn.Module):
    """A child with another's attributes, and a function for its forward method."""

    def __init__(self, child: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(fp8_child=child, forward=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fp8_child, name)


class _NoHiddenWrites(torch.overrides.TorchFunctionMode):
    """Ends the run before it gets at a tensor's memory, or writes to a parameter."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__
        is_write = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[0] != "_")
        require(name not in _UNCOUNTED and not (is_write and args and isinstance(args[0], nn.Parameter)))
        return func(*args, **kwargs or {})


def _run_on_copy(module: nn.Module, call: Callable[..., Any], x: Tensor, others: Tensor | None) -> None:
    """It lacks its real arguments, so it may fail; by then it has usually called its first layers."""
    twin = object.__new__(type(module))
    vars(twin).update({k: copy.copy(v) if type(v) in (list, dict, set) else v for k, v in vars(module).items()})
    stubs = {
        name: child and _Stub(child, lambda *args, child=child, **kwargs: call(child, *args, **kwargs))
        for name, child in compat.children(module).items()
    }
    compat.set_members(twin, stubs, dict(compat.own_tensors(module)[0]))
    twin.training = True
    with probe.attempt(), _NoHiddenWrites():
        type(module).forward(twin, x, **dict.fromkeys(_required(module), others))


def _callers_name_hidden_writes() -> bool:
    """Whether the module's code that is running now could make one, on a branch that this run does not take."""
    frame: Any = sys._getframe(1)
    while frame.f_code is not _run_on_copy.__code__:
        is_module_s = not frame.f_globals.get("__name__", "").startswith(("torch.", __name__))
        if is_module_s and _UNCOUNTED & set(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False


def _readers(module: nn.Module, width: int, repeats: bool) -> tuple[Projection, ...]:
    x = torch.zeros(2, 4, width, device="cpu")
    found: dict[Projection, None] = {}

    def call(child: nn.Module, given: Tensor, *_: Any, **__: Any) -> Tensor:
        if (layer := projection_in(child)) is None:
            return given.clone()
        require(not _callers_name_hidden_writes())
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


def overwritten(module: nn.Module, norms: list[nn.Module], width: int) -> list[nn.Module]:
    """The norms whose input the module goes on to write to, as `x += f(norm(x))` does. A fused norm would need it."""
    seen: list[tuple[nn.Module, Tensor, Any]] = []

    def call(child: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        seen.append((child, given, compat.versions([given])))
        return given.clone()

    _run_on_copy(module, call, torch.zeros(2, 4, width, device="cpu"), None)
    return [child for child, given, before in seen if child in norms and compat.versions([given]) != before]
