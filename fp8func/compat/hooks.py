"""Whose a hook is. torch marks neither FSDP's hooks nor a checkpoint's, so the module that defines them has to tell."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp8func.compat.lookup import private

_FEATURE = "the fused loss"
_has_global_hooks = private("nn.modules.module:_has_any_global_hook", _FEATURE)
_top_hooks = private("_C._autograd._top_saved_tensors_default_hooks", _FEATURE)

# `call_with_hooks(module, *args)` is `module(*args)`, for any object that has a module's attributes.
call_with_hooks: Callable[..., Any] = private("nn.Module._call_impl", _FEATURE)


def _is_from(package: str, hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(package)


def is_sharding_hook(hook: Any) -> bool:
    """Whether a tensor's hook is FSDP's. Those wait for the backward pass to begin, and ignore the gradient."""
    return _is_from("torch.distributed.fsdp", hook)


def has_only_fsdp_hooks(module: torch.nn.Module) -> bool:
    """Whether all that a call does around the module's forward method is to gather and free parameters for FSDP2."""
    if module._backward_pre_hooks or module._backward_hooks or _has_global_hooks():
        return False
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return type(module).__call__ is torch.nn.Module.__call__ and all(map(is_sharding_hook, hooks))


def pack_hook() -> Callable[..., Any] | None:
    """The innermost saved-tensor hook. A checkpoint's lives until the backward pass has freed what it saved."""
    return None if (hooks := _top_hooks(True)) is None else hooks[0]


def is_checkpoint_hook(hook: Any) -> bool:
    return _is_from("torch.utils.checkpoint", hook)
