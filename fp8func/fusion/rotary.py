"""Rotary position embeddings in one kernel for queries and keys. Eager torch takes ten, and more going back."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.operators import DTYPES, Operators, require
from fp8func.fusion.recorder import Recorder, Settings
from fp8func.ops.attention import rotary


def _unwrapped(function: Any) -> Any:
    """The `kernels` package puts the function into a module, which may call a kernel of the same meaning instead."""
    forward: Any = getattr(type(function), "forward", None)
    if not getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return function
    return inspect.getclosurevars(forward).nonlocals["func"]


@functools.cache
def _settings(function: Callable[..., Any]) -> Settings | None:
    """What must stay the same for this function to be the usual rotary embedding; None if it is not."""
    with probe.attempt():
        shapes, recorder, logs = [(2, 3, 5, 16)] * 2 + [(2, 5, 16)] * 2, Recorder(), []
        q, k, cos, sin = (probe.sample(*shape, seed=i) for i, shape in enumerate(shapes))
        for low, wide in [(dtype, other) for dtype in reversed(DTYPES) for other in {dtype, torch.float32}]:
            given = q.to(low, copy=True), k.to(low, copy=True), cos.to(wide), sin.to(wide)
            with Operators() as operators:
                results = recorder.function(_unwrapped(function))(*given)
            logs.append(operators.log)
            require(type(results) is tuple and [y.dtype for y in results] == [wide] * 2 and logs[0] == logs[-1])
        for x, y in zip((q, k), results, strict=True):  # the last were in float32
            size = (x * cos[:, None]).abs() + (x.roll(8, -1) * sin[:, None]).abs()
            require(probe.agrees(y, rotary.reference(x, cos, sin), size))
        return recorder.settings()
    return None


def _is_rotary(function: Callable[..., Any]) -> bool:
    return (settings := _settings(function)) is not None and settings.hold()


def _rotate(scope: dict[str, Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    function = scope[name]
    is_usual = len(args) == 4 and not kwargs and compat.is_eager() and isinstance(args[0], Tensor)
    if is_usual and _is_rotary(function) and (rotated := rotary.rotate(*args)) is not None:
        return rotated
    return function(*args, **kwargs)


def overrides(forward: types.FunctionType) -> dict[str, Any]:
    """For each of the globals that this function names, and that is the usual rotary embedding: what to call."""
    scope = forward.__globals__
    names = [name for name in forward.__code__.co_names if "rot" in name.lower() or "rope" in name.lower()]
    names = [name for name in names if callable(scope.get(name)) and _is_rotary(scope[name])]
    return {name: functools.partial(_rotate, scope, name) for name in names}
