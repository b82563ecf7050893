"""What `fuse` puts in front of one module's forward method."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8func import compat
from fp8func.nn import wrappers
from fp8func.nn.engines import is_engine_wrapper, wrapper_is_idle
from fp8func.nn.record import record


@functools.cache
def _method(original: Callable[..., Any]) -> Callable[..., Any]:
    """The forward method of a patched module, with the original's signature.

    It is a plain method, since with anything else Dynamo would compile each layer anew.
    """

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        patch = getattr(self, "fp8_patch", None)  # gone after `revert`, though another library may have wrapped this
        if patch is None or not (type(self).forward is patch.examined or patch.also_serves(type(self).forward)):
            return type(self).forward(self, *args, **kwargs)
        return patch.run(self, args, kwargs)

    # With `__wrapped__`, accelerate's `unwrap_model` would take this off along with its own wrapper.
    vars(forward).update(__signature__=inspect.signature(original))
    forward.__doc__, forward.__qualname__ = original.__doc__, original.__qualname__
    return forward


_CODE = _method(nn.Identity.forward).__code__


def _is_ours(forward: Any) -> bool:
    """Whether it is a patch's method. This compares code, since torch 2.11's Dynamo compares methods wrongly."""
    return getattr(forward, "__code__", None) is _CODE


class Reporter:
    """Something that decides on each call whether layers run fused."""

    reason: Any = None  # why they did not, in the last call

    @property
    def layers(self) -> tuple[nn.Module, ...]:
        return ()

    def report(self, reason: Any) -> None:
        record((self,), "reason", reason)


class Patch(Reporter):
    def __init__(self, module: nn.Module) -> None:
        self.module, self.examined = module, type(module).forward

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def also_serves(self, forward: Any) -> bool:
        """Whether it can stand in front of another forward method than the examined one."""
        return False

    def attributes(self) -> dict[str, Any]:
        """What the module gets, beside a forward method."""
        return {"fp8_patch": self, compat.REPLICATE: functools.partial(_replica, self.module)}

    @property
    def method(self) -> Callable[..., Any]:
        return _method(self.examined)

    def install(self) -> None:
        """Put this patch on its module: inside the wrapper of the forward method, if there is one."""
        module = self.module
        vars(module).update(self.attributes())
        if is_overridden(module):
            wrappers.rebind(module, functools.partial(_is_usual, module), self.method)
        else:
            vars(module)["forward"] = types.MethodType(self.method, module)

    def is_in_place(self, with_output: bool = True) -> bool:
        """Whether calling the module runs this patch, with only hooks before it.

        With `with_output`, no wrapper may change the output either.
        """
        module = self.module
        if not (_is_ours(module.forward) or wrapper_is_idle(module, with_output) or self._reinstall()):
            return False
        return type(module).forward is self.examined and not compat.is_compiled(module)

    def _reinstall(self) -> bool:
        """Put the patch back, if it can be. transformers resets a norm's method in each `train` and `eval`."""
        if torch.compiler.is_compiling() or vars(self.module).get("fp8_patch") is not self:
            return False
        if is_overridden(self.module):
            return False
        self.install()
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Install the patch now: pickle next looks up the module's method by name, before restoring its attributes."""
        vars(self).update(state)
        self.install()


def _replica(module: nn.Module) -> nn.Module:
    """A copy for `nn.DataParallel`, without the patch, which would run the original's layers."""
    replica = getattr(type(module), compat.REPLICATE)(module)
    unfuse(replica)
    return replica


def _is_usual(module: nn.Module, function: Any) -> bool:
    """Whether it is the class's forward method, or a patch's."""
    return function is type(module).forward or _is_ours(function)


def is_overridden(module: nn.Module) -> bool:
    """Whether a module has a forward method of its own. accelerate's `unwrap_model` leaves the class's there."""
    usual = type(module).forward, inspect.unwrap(type(module).forward)
    return "forward" in vars(module) and getattr(module.forward, "__func__", None) not in usual


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else has taken the place of the class's forward method, and does not just wrap it."""
    if is_engine_wrapper(module.forward):
        return not wrappers.holds(module, functools.partial(_is_usual, module))
    inner = inspect.unwrap(module.forward)
    return not (_is_ours(inner) or getattr(inner, "__func__", inner) is inspect.unwrap(type(module).forward))


def is_free(module: nn.Module) -> bool:
    """Whether a patch would be called, and would stand for the class's forward method alone."""
    if not is_overridden(module) or "fp8_patch" in vars(module):
        return True
    return wrappers.holds(module, functools.partial(_is_usual, module))


def is_wrapped(module: nn.Module) -> bool:
    """Whether code other than a patch gets the arguments before the class's forward method does."""
    return is_overridden(module) and not _is_ours(module.forward)


def unfuse(module: nn.Module) -> None:
    if (patch := vars(module).get("fp8_patch")) is None:
        return
    for name in patch.attributes():
        del vars(module)[name]
    if _is_ours(module.forward):
        del vars(module)["forward"]
    else:
        wrappers.rebind(module, _is_ours, type(module).forward)
