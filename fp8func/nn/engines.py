"""What is known about the wrappers with which torchtitan and transformers move a module's tensors between ranks."""

import types
from typing import Any

import torch
from torch import nn

_TORCHTITAN = "torchtitan.protocols.module"
_TRANSFORMERS = "transformers.distributed."


def is_engine_wrapper(forward: Any) -> bool:
    """Whether it is torchtitan's or transformers' wrapper. Those always call the method that they have wrapped."""
    return getattr(forward, "__globals__", {}).get("__name__", "").startswith((_TORCHTITAN, _TRANSFORMERS))


def _moves(source: Any, target: Any, sizes: Any) -> bool:
    """Whether two of torchtitan's layouts differ on an axis that has several ranks."""
    if target is None:
        return False
    if source is None:
        return True
    before, after = source.per_axis_spmd_types(), target.per_axis_spmd_types()
    return any(before.get(axis) != kind and getattr(sizes, axis.value, 0) != 1 for axis, kind in after.items())


def _calls_own_code(module: Any, inner: Any) -> bool:
    """Whether the wrapped method is the class's forward method or the module's patch, and not another wrapper."""
    if not (isinstance(inner, types.MethodType) and inner.__self__ is module):
        return False
    cls: Any = type(module)
    patch = vars(module).get("fp8_patch")
    return inner.__func__ is (cls.forward if patch is None else patch.method)


@torch.compiler.assume_constant_result
def _leaves_alone(forward: Any, with_output: bool) -> bool:
    """Whether it is torchtitan's wrapper, and the module's sharding config makes it move no tensor between ranks."""
    if forward.__globals__.get("__name__") != _TORCHTITAN:
        return False
    cells = zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)
    variables = {name: cell.cell_contents for name, cell in cells}
    if variables.keys() != {"self", "fn", "parallel_dims"}:  # as in torchtitan 0.3
        return False
    module, sizes = variables["self"], variables["parallel_dims"]
    if sizes.spmd_backend != "spmd_types":  # torchtitan's other backends turn the inputs into DTensors
        return False
    if not _calls_own_code(module, variables["fn"]):
        return False
    config = module._sharding_config
    sources = config.in_src_shardings or {}
    if any(_moves(sources.get(name), target, sizes) for name, target in (config.in_dst_shardings or {}).items()):
        return False
    return not (with_output and _moves(config.out_src_shardings, config.out_dst_shardings, sizes))


def wrapper_is_idle(module: nn.Module, with_output: bool = True) -> bool:
    """Whether the module's wrapper leaves the inputs as they are. With `with_output`, it must leave the output too."""
    attributes = module.__dict__
    if "_sharding_config" not in attributes or not isinstance(attributes.get("forward"), types.FunctionType):
        return False
    return _leaves_alone(attributes["forward"], with_output)
