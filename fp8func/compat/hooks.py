"""Find out whose a hook is. torch marks neither FSDP's hooks nor a checkpoint's, so we look at their Python module."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp8func.compat.lookup import private
from fp8func.compat.modules import has_only_forward_hooks

# `call_with_hooks(module, *args)` is `module(*args)`, for any object that has a module's attributes.
call_with_hooks: Callable[..., Any] = private("nn.Module._call_impl", "the fused loss")


def _is_from(package: str, hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(package)


def is_sharding_hook(hook: Any) -> bool:
    """Whether a tensor's hook is FSDP's. Those wait for the backward pass to begin, and ignore the gradient."""
    return _is_from("torch.distributed.fsdp", hook)


def is_engine_hook(hook: Any) -> bool:
    """Whether a hook is FSDP's, or the one that DeepSpeed puts on each of a model's outputs.

    The loss is an output too, so DeepSpeed's hook still runs if the logits get no gradient.
    """
    return is_sharding_hook(hook) or _is_from("deepspeed.runtime.utils", hook)


def has_only_fsdp_hooks(module: torch.nn.Module) -> bool:
    """Whether all that a call does around the module's forward method is to gather and free parameters for FSDP2."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return has_only_forward_hooks(module) and all(map(is_sharding_hook, hooks))


def is_checkpoint_hook(hook: Any) -> bool:
    return _is_from("torch.utils.checkpoint", hook)
