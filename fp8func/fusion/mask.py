"""One additive mask for all the layers of a transformers model.

Given a boolean mask, `scaled_dot_product_attention` makes an additive one and pads its rows, in every layer. That is
several launches and a saved tensor each time. Given that additive mask, it computes the same bits.
"""

import copy
import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.runtime import checks

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_ALIGNMENT = 16  # of a row, in elements


class _Conversion(NamedTuple):
    """It rides on the boolean mask."""

    additive: Tensor
    version: tuple[int, ...]
    users: set[int]  # the ids of the modules that have had it


def _to_additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    *leading, length = mask.shape
    padded = mask.new_full((*leading, -(-length // _ALIGNMENT) * _ALIGNMENT), -math.inf, dtype=dtype)
    return padded[..., :length].masked_fill_(mask, 0.0)


def _shared(mask: Any, dtype: torch.dtype, module: nn.Module) -> Tensor:
    """A module that comes again starts a new pass. The mask may have new values then, even at the same version."""
    known, version = getattr(mask, "fp8_conversion", None), compat.versions([mask])
    if known is None or id(module) in known.users or known.version != version or known.additive.dtype != dtype:
        known = mask.fp8_conversion = _Conversion(_to_additive(mask, dtype), version, set())
    known.users.add(id(module))
    return known.additive


def _can_share(mask: Any) -> bool:
    if type(mask) is not Tensor or mask.dtype is not torch.bool or mask.ndim != 4 or mask.is_inference():
        return False
    # A CUDA graph of one layer must not read what another layer's graph has made.
    is_captured = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    return torch.is_grad_enabled() and compat.is_eager() and not is_captured


def _attend(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 5 or not _can_share(args[4]) or kwargs.get("position_bias") is not None:
        return function(*args, **kwargs)
    module, query, key, value, mask = args
    autocast = None if query.dtype is torch.float64 else checks.autocast_dtype(query)
    return function(module, query, key, value, _shared(mask, autocast or query.dtype, module), **kwargs)


def _get_interface(scope: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    function = scope[_REGISTRY].get_interface(*args, **kwargs)
    sdpa: Any = getattr(sys.modules.get("transformers.integrations.sdpa_attention"), "sdpa_attention_forward", None)
    return functools.partial(_attend, function) if function is sdpa else function


def overrides(forward: types.FunctionType) -> dict[str, Any]:
    """If this function asks transformers' registry for its attention: a registry that gives `_attend` for sdpa."""
    scope = forward.__globals__
    if not ({_REGISTRY, "get_interface"} <= set(forward.__code__.co_names) and _REGISTRY in scope):
        return {}
    registry = copy.copy(scope[_REGISTRY])
    registry.get_interface = functools.partial(_get_interface, scope)
    return {_REGISTRY: registry}
