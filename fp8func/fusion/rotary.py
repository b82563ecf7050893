"""Rotary position embeddings in one kernel for queries and keys. Eager torch takes ten, and more going back."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.fusion import probe
from fp8func.ops.attention import rotary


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
