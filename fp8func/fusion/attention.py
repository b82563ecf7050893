"""An attention module's own code, run with globals in which a few names stand for quicker functions."""

import functools
import types
from collections.abc import Callable
from typing import Any

from fp8func.fusion import rotary, sdpa
from fp8func.fusion.view import inside_decorators, with_globals


def with_overrides(forward: types.FunctionType) -> Callable[..., Any]:
    """The same undecorated function, with the rotary kernel and quicker arguments for sdpa if it has a use for them."""
    overrides = rotary.overrides(forward) | sdpa.overrides(forward)
    return with_globals(forward, overrides) if overrides else forward


@functools.cache
def fast_attention(forward: Any) -> Callable[..., Any]:
    return inside_decorators(forward, with_overrides) or forward
