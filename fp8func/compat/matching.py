"""Recognize a call whose tensors are like an earlier call's, and take it past the dispatcher."""

import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fp8func.compat.launching import current_device
from fp8func.compat.lookup import private
from fp8func.compat.tensors import PLAIN_TYPES

_traits, _KINDS = operator.attrgetter("dtype", "shape"), frozenset((*PLAIN_TYPES, type(None)))


def signature(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a launch depends on but addresses; None unless each tensor is dense, or None. Each loop runs in C."""
    if not _KINDS.issuperset(kinds := tuple(map(type, tensors))):
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    try:
        addresses = [*map(Tensor.data_ptr, given)]
    except RuntimeError:  # see `has_memory`
        return None
    if not all(addresses) or math.gcd(*addresses) % 16 or not all(map(Tensor.is_contiguous, given)):
        return None
    devices = [*map(Tensor.get_device, given)]
    return kinds, -1 if devices[0] < 0 else current_device(), *devices, *map(_traits, given)


_Guards = private("_C._dynamo.guards.TensorGuards", "", lambda *_, **__: SimpleNamespace(check=lambda *_: False))


def guards(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """The compiler's test for these tensors' types, dtypes, devices and layouts, at a tenth of `signature`'s cost."""
    return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def wrap_calls(operator: Any, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put Python code before an operator's trip through the dispatcher, which compiled code gives no way to skip."""
    if (dispatch := getattr(operator, "_op", None)) is not None:
        operator._op = wrapper(dispatch)
