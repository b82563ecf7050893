"""What `fuse` puts in front of one module's forward method."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from fp8func import compat


@functools.cache
def _method(original: Callable[..., Any]) -> Callable[..., Any]:
    """It has the original's signature. With anything but a plain method, Dynamo would compile each layer anew."""

    @functools.wraps(original, ("__doc__", "__qualname__"), ())
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        patch = getattr(self, "fp8_patch", None)  # gone after `revert`, though another library may have wrapped this
        if patch is None or type(self).forward is not patch.examined:
            return type(self).forward(self, *args, **kwargs)
        return patch.run(self, args, kwargs)

    return forward


class Patch:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.examined = module, type(module).forward

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        vars(self.module)["fp8_patch"] = self
        if not is_overridden(self.module):
            vars(self.module)["forward"] = types.MethodType(_method(self.examined), self.module)
        vars(self.module)[compat.REPLICATE] = functools.partial(_replica, self.module)

    def is_in_place(self) -> bool:
        """Whether calling the module runs this patch, and nothing before it but hooks."""
        module = self.module
        method = getattr(module.__dict__.get("forward"), "__func__", None)
        is_ours = method is _method(self.examined) and type(module).forward is self.examined
        return is_ours and not compat.is_compiled(module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle holds a method as its name, which is looked up next, before the module has its attributes."""
        vars(self).update(state)
        self.install()


def _replica(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes as they are, so a patch would run the original's layers."""
    replica = getattr(type(module), compat.REPLICATE)(module)
    unfuse(replica)
    return replica


def is_overridden(module: nn.Module) -> bool:
    """Whether a module has a forward method of its own. accelerate's `unwrap_model` leaves the class's there."""
    usual = type(module).forward, inspect.unwrap(type(module).forward)
    return "forward" in vars(module) and getattr(module.forward, "__func__", None) not in usual


def is_free(module: nn.Module) -> bool:
    """Whether a patch would be called, and would stand for the class's forward method alone."""
    return not is_overridden(module) or "fp8_patch" in vars(module)


def unfuse(module: nn.Module) -> None:
    patch = vars(module).pop("fp8_patch", None)
    if patch is not None:
        del vars(module)[compat.REPLICATE]
    if patch is not None and getattr(module.forward, "__func__", None) is _method(patch.examined):
        del vars(module)["forward"]
