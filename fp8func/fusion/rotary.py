"""Rotary position embeddings in one kernel for queries and keys. Eager torch takes ten, and more in the backward pass.

Attention calls them as a global function. So its own code runs with globals in which that one name is overridden.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.view import inside_decorators, rebuilt
from fp8func.ops import rotary


@functools.cache
def _is_rotary(function: Callable[..., Any]) -> bool:
    with probe.attempt():
        q, k, cos, sin = (
            probe.sample(*shape, seed=i) for i, shape in enumerate([(2, 3, 5, 16)] * 2 + [(2, 5, 16)] * 2)
        )
        for low, wide in [(dtype, other) for dtype in probe.DTYPES for other in {dtype, torch.float32}]:
            given = q.to(low), k.to(low), cos.to(wide), sin.to(wide)
            with probe.OnlySmooth():
                results = function(*given)
            probe.require(type(results) is tuple and [y.dtype for y in results] == [wide] * 2)
        for x, y in zip((q, k), function(q.clone(), k.clone(), cos, sin), strict=True):
            size = (x * cos[:, None]).abs() + (x.roll(8, -1) * sin[:, None]).abs()
            probe.require(probe.agrees(y, rotary.reference(x, cos, sin), size))
        return True
    return False


def _rotate(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 4 and not kwargs and compat.is_eager() and isinstance(args[0], Tensor)
    if is_usual and _is_rotary(function) and (rotated := rotary.rotate(*args)) is not None:
        return rotated
    return function(*args, **kwargs)


class _Globals(dict[str, Any]):
    """A module's globals, as they are at each lookup."""

    def __init__(self, real: dict[str, Any], names: list[str]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self.real = real
        self.update({name: lambda *args, name=name, **kwargs: _rotate(real[name], *args, **kwargs) for name in names})

    def __missing__(self, name: str) -> Any:
        return self.real[name]


def calling_rotate(forward: types.FunctionType) -> Callable[..., Any]:
    """The same undecorated function, but that it calls `_rotate`."""
    scope = forward.__globals__
    names = [name for name in forward.__code__.co_names if "rot" in name.lower() or "rope" in name.lower()]
    names = [name for name in names if callable(scope.get(name)) and _is_rotary(scope[name])]
    return rebuilt(forward, _Globals(scope, names), forward.__closure__) if names else forward


@functools.cache
def with_fast_rotary(forward: Any) -> Callable[..., Any]:
    return inside_decorators(forward, calling_rotate) or forward
