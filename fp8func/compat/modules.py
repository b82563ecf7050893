"""A module's hooks, children, parameters and buffers."""

from typing import Any

import torch

from fp8func.compat.lookup import private

_has_global_hooks = private("nn.modules.module:_has_any_global_hook", "a fused module")


def has_hooks(*modules: torch.nn.Module) -> bool:
    """Whether calling any of these modules does more than its forward method."""
    usual = torch.nn.Module.__call__
    for each in modules:
        if each._forward_pre_hooks or each._forward_hooks or each._backward_pre_hooks or each._backward_hooks:
            return True
        if type(each).__call__ is not usual:
            return True
    return bool(_has_global_hooks())


def has_only_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a call runs nothing but the module's forward method, and its own hooks before and after that."""
    others = module._backward_pre_hooks or module._backward_hooks or _has_global_hooks()
    return not others and type(module).__call__ is torch.nn.Module.__call__


def hooks_after_forward(module: torch.nn.Module) -> list[Any] | None:
    """The hooks that run after a module's forward method; None if calling it does anything else too."""
    if module._forward_pre_hooks or not has_only_forward_hooks(module):
        return None
    return list(module._forward_hooks.values())


REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module


def is_replica(module: torch.nn.Module) -> bool:
    """Whether the module is a copy made by nn.DataParallel, whose parameters are plain attributes."""
    return "_is_replica" in vars(module)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children by name. Unlike `named_children`, this includes repeated ones, and those that are None."""
    return module._modules


def set_members(module: torch.nn.Module, modules: dict[str, Any], parameters: dict[str, Any]) -> None:
    """Replace a module's children and parameters, with no check and no hook."""
    vars(module).update(_modules=modules, _parameters=parameters)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's parameter and buffer dicts. Assigning an attribute refuses the plain tensors of transforms."""
    return module._parameters, module._buffers


def unsaved_names(module: torch.nn.Module) -> set[str]:
    """The names of its buffers that are not persistent."""
    return module._non_persistent_buffers_set


class _UnsavedNames(set[str]):
    """A set of buffers' names that also claims to contain some parameters' names. Pickles name this class."""

    parameters: frozenset[str] = frozenset()

    def __contains__(self, name: object) -> bool:
        return name in self.parameters or super().__contains__(name)


def set_unsaved_parameters(module: torch.nn.Module, names: frozenset[str]) -> None:
    """Tell torch's distributed checkpoints that these parameters have no key, or they report each as missing.

    Those checkpoints test whether a name is `in` the set of buffers that are not persistent. torch.export iterates over
    that set, and must not find the parameters there.
    """
    buffers = set(module._non_persistent_buffers_set)
    if names:
        buffers = _UnsavedNames(buffers)
        buffers.parameters = names
    module._non_persistent_buffers_set = buffers


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None
