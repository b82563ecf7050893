"""An attention module's own code, run with globals in which a few names stand for quicker functions."""

import functools
import types
from collections.abc import Callable
from typing import Any

from fp8func.fusion import mask, rotary
from fp8func.fusion.view import inside_decorators, rebuilt


class _Globals(dict[str, Any]):
    """A Python module's globals, as they are at each lookup, but for some."""

    def __init__(self, real: dict[str, Any], overrides: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")} | overrides)
        self.real = real

    def __missing__(self, name: str) -> Any:
        return self.real[name]


def with_overrides(forward: types.FunctionType) -> Callable[..., Any]:
    """The same undecorated function, with the rotary kernel and a shared mask if it has a use for them."""
    overrides = rotary.overrides(forward) | mask.overrides(forward)
    return rebuilt(forward, _Globals(forward.__globals__, overrides), forward.__closure__) if overrides else forward


@functools.cache
def fast_attention(forward: Any) -> Callable[..., Any]:
    return inside_decorators(forward, with_overrides) or forward
