"""What `fuse` puts in front of one module's forward method."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn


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
        vars(self.module).setdefault("forward", types.MethodType(_method(self.examined), self.module))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle holds a method as its name, which is looked up next, before the module has its attributes."""
        vars(self).update(state)
        self.install()


def is_free(module: nn.Module) -> bool:
    """Whether a patch would be called, and would stand for the class's forward method alone."""
    return "forward" not in vars(module) or "fp8_patch" in vars(module)


def unfuse(module: nn.Module) -> None:
    patch = vars(module).pop("fp8_patch", None)
    if patch is not None and getattr(module.forward, "__func__", None) is _method(patch.examined):
        del vars(module)["forward"]
