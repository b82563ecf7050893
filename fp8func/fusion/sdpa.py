"""transformers' `sdpa` attention on a padded batch, with its arguments prepared in fewer launches.

Given a boolean mask, `scaled_dot_product_attention` makes an additive one and pads its rows, in every layer. Given
that additive mask, it computes the same bits, so all layers share one. With a mask, transformers also repeats the
keys and values for each head of queries, and autocast then casts all three. One kernel does both.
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
from torch.utils.weak import WeakIdKeyDictionary

from fp8func import compat
from fp8func.fusion.view import View, real
from fp8func.ops.attention.repeat import Target, repeat_heads
from fp8func.runtime import checks

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_SDPA = "transformers.integrations.sdpa_attention"
_ALIGNMENT = 16  # of a row, in elements
_MOST_MASKS = 4  # a pass has one for each kind of layer; a user may keep any number


class _Conversion(NamedTuple):
    additive: Tensor
    version: tuple[int, ...]
    users: set[int]  # the ids of the modules that have had it


_conversions = WeakIdKeyDictionary()  # by boolean mask, oldest first


def _to_additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    *leading, length = mask.shape
    padded = mask.new_full((*leading, -(-length // _ALIGNMENT) * _ALIGNMENT), -math.inf, dtype=dtype)
    return padded[..., :length].masked_fill_(mask, 0.0)


def _shared(mask: Tensor, dtype: torch.dtype, module: nn.Module) -> Tensor:
    """The additive mask that the layers of one pass share.

    A module that comes again starts a new pass. The mask may have new values then, even at the same version.
    """
    known, version = _conversions.get(mask), compat.versions([mask])
    if known is None or id(module) in known.users or known.version != version or known.additive.dtype != dtype:
        for old in list(_conversions)[: 1 - _MOST_MASKS]:
            _conversions.pop(old, None)
        known = _conversions[mask] = _Conversion(_to_additive(mask, dtype), version, set())
    known.users.add(id(module))
    return known.additive


def _can_share(mask: Any) -> bool:
    if type(mask) is not Tensor or mask.dtype is not torch.bool or mask.ndim != 4 or mask.is_inference():
        return False
    # A CUDA graph of one layer must not read what another layer's graph has made.
    is_captured = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    return torch.is_grad_enabled() and compat.is_eager() and not is_captured


def _would_repeat(mask: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether transformers would repeat the heads. False in its older releases, whose test takes other arguments."""
    test: Any = getattr(sys.modules[_SDPA], "use_gqa_in_sdpa", None)
    return test is not None and test.__code__.co_argcount == 3 and not test(mask, key, value)


@functools.cache
def _targets(heads: int, dtype: torch.dtype) -> tuple[Target, ...]:
    """The targets for queries, keys and values, with the layouts that torch would give them."""
    return Target(heads, dtype, True), Target(heads, dtype, False), Target(heads, dtype, False)


def _repeated(
    module: Any, query: Any, key: Any, value: Any, mask: Tensor, dtype: torch.dtype
) -> tuple[Tensor, ...] | None:
    """The three with as many heads each, and in this dtype. None if transformers would not repeat any."""
    groups = getattr(module, "num_key_value_groups", 1)
    if groups == 1 or not query.shape[1] == groups * key.shape[1] == groups * value.shape[1]:
        return None
    if query.shape[2] == 1 or not _would_repeat(mask, key, value):
        return None
    targets = _targets(query.shape[1], dtype)
    if query.dtype is not dtype:
        return repeat_heads((query, key, value), targets)
    pair = repeat_heads((key, value), targets[1:])
    return pair and (query, *pair)


def _attend(function: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    module = real(module)  # a user's own attention may tell the layers apart by identity
    is_sdpa = function is getattr(sys.modules.get(_SDPA), "sdpa_attention_forward", None)
    if not (is_sdpa and len(args) == 4 and _can_share(args[3])) or kwargs.get("position_bias") is not None:
        return function(module, *args, **kwargs)
    query, key, value, mask = args
    autocast = None if query.dtype is torch.float64 else checks.autocast_dtype(query)
    dtype = autocast or query.dtype
    # For cuDNN, torch's additive mask has another value, which shows in a query that sees no key at all.
    may_be_cudnn = mask.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
    given = mask if may_be_cudnn else _shared(mask, dtype, module)
    is_valid = autocast is not None or query.dtype is key.dtype is value.dtype
    if is_valid and (repeated := _repeated(module, query, key, value, mask, dtype)) is not None:
        return function(View(module, {"num_key_value_groups": 1}), *repeated, given, **kwargs)
    return function(module, query, key, value, given, **kwargs)


def _get_interface(scope: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return functools.partial(_attend, scope[_REGISTRY].get_interface(*args, **kwargs))


def overrides(forward: types.FunctionType) -> dict[str, Any]:
    """If this function asks transformers' registry for its attention: a registry whose answers go through `_attend`."""
    scope = forward.__globals__
    if not ({_REGISTRY, "get_interface"} <= set(forward.__code__.co_names) and _REGISTRY in scope):
        return {}
    registry = copy.copy(scope[_REGISTRY])
    registry.get_interface = functools.partial(_get_interface, scope)
    return {_REGISTRY: registry}
