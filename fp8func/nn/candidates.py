"""Find a model's linear layers and experts, and what keeps each from being converted."""

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fp8func.nn import torchtitan, wrappers
from fp8func.nn.bases import CONV1D, LLAMA4_EXPERTS, find_base
from fp8func.nn.experts import (
    STACKS,
    Float8Experts,
    FrozenExperts,
    Part,
    has_flags,
    is_experts,
    weight_names,
)
from fp8func.nn.frozen_warnings import has_frozen_layer
from fp8func.nn.grouped import GroupedLinear
from fp8func.nn.inference import InferenceLayer
from fp8func.nn.linear import Float8Layer
from fp8func.nn.projection import features_of
from fp8func.nn.torchtitan import MATRICES, is_titan_experts
from fp8func.nn.zero3 import whole_shape


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or find_base(type(module), CONV1D) is not None


def is_grouped(module: nn.Module) -> bool:
    """Whether it is a `GroupedLinear` with a weight of its own."""
    return isinstance(module, GroupedLinear) and not isinstance(module, Part)


def stack_names(module: nn.Module) -> dict[str, str]:
    """For a module of experts, each child that holds a state, and its weight. Empty for any other module."""
    if is_titan_experts(module):
        return MATRICES
    return dict(zip(STACKS, weight_names(module), strict=True)) if is_experts(module) else {}


def _offloads(hook: Any) -> bool:
    return getattr(hook, "offload", False) or any(map(_offloads, getattr(hook, "hooks", ())))


def _forward_obstacle(layer: nn.Module) -> str | None:
    if "forward" not in vars(layer):
        return None
    if not wrappers.holds(layer, lambda function: function is type(layer).forward):
        return "its forward method was replaced"
    if _offloads(getattr(layer, "_hf_hook", None)):
        return "accelerate offloads its weight; convert before dispatching the model"
    return None


def stored_weight(layer: Any, name: str = "weight") -> Any:
    """The weight, or a tensor behind a parametrized one. Running a parametrization can have side effects."""
    if is_parametrized(layer, name):
        return next(iter([*layer.parametrizations[name].parameters(), *layer.buffers()]))
    return getattr(layer, name)


def obstacle(module: nn.Module, parents: list[nn.Module]) -> str | None:
    """Why a linear layer would not mean the same in float8, or None."""
    cls = type(module)
    if isinstance(module, InferenceLayer):
        return "to_inference has frozen its weight; call revert first"
    if any(isinstance(parent, nn.MultiheadAttention) for parent in parents):
        return "nn.MultiheadAttention reads its weight and never calls it"
    if reason := _forward_obstacle(module):
        return reason
    if cls.forward is not (find_base(cls, CONV1D) or nn.Linear).forward:
        return f"{cls.__name__} has a forward method of its own"
    if hasattr(module, "recipe"):
        return "it has an attribute named recipe, which a float8 layer needs for itself"
    return _weight_obstacle(stored_weight(module))


def _experts_obstacle(module: nn.Module) -> str | None:
    if isinstance(module, Float8Experts):
        return "to_inference has frozen its weights; call revert first" if has_frozen_layer(module) else None
    if is_titan_experts(module):
        is_known = not torchtitan.has_own_code(module)
    elif has_flags(module):
        is_known = hasattr(type(module).forward, "__wrapped__")  # transformers' own method is such a wrapper
    else:
        is_known = type(module).forward is find_base(type(module), LLAMA4_EXPERTS).forward
    if not is_known:
        return f"{type(module).__name__} has a forward method of its own"
    weights = [stored_weight(module, name) for name in stack_names(module).values()]
    if not all(isinstance(weight, torch.Tensor) and len(whole_shape(weight)) == 3 for weight in weights):
        return "its weights are not stacks of matrices"
    return _forward_obstacle(module) or next(filter(None, map(_weight_obstacle, weights)), None)


def _weight_obstacle(weight: torch.Tensor) -> str | None:
    if isinstance(weight, nn.parameter.UninitializedParameter):
        return "it is lazy; run the model once first"
    if not weight.is_floating_point() or weight.element_size() < 2:
        return f"its weight is {weight.dtype}"
    if weight.layout != torch.strided:
        return f"its weight is {weight.layout}"
    # A DTensor computes as a plain tensor does, and so does the wrapper of `float8_all_gather`.
    if hasattr(weight, "__tensor_flatten__") and not (hasattr(weight, "placements") or hasattr(weight, "fp8_shard")):
        return f"its weight is a {type(weight).__name__}, which may compute a linear layer in its own way"
    return None


def candidates(model: nn.Module, experts: bool = False) -> list[tuple[str, nn.Module, str | None]]:
    """Each linear layer, and perhaps each module of experts, with its name and what keeps it from being converted."""
    parents: dict[nn.Module, list[nn.Module]] = {}
    for parent in model.modules():
        for child in parent.children():
            parents.setdefault(child, []).append(parent)

    def reason(module: nn.Module) -> str | None:
        if isinstance(module, Float8Layer):
            return None
        return obstacle(module, parents.get(module, [])) if is_linear(module) else _experts_obstacle(module)

    return [
        (name, module, reason(module))
        for name, module in model.named_modules()
        if is_linear(module) or is_grouped(module) or (experts and stack_names(module))
    ]


def stacked_experts(model: nn.Module) -> dict[nn.Module, list[nn.Parameter]]:
    """Experts of any layout: stacks of matrices, in a module or parameter that is named for them."""
    found: dict[nn.Module, list[nn.Parameter]] = {}
    for path, module in model.named_modules():
        if is_linear(module) or re.search("Conv|Norm$", type(module).__name__):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if not nn.parameter.is_lazy(parameter):
                words = {2: ("experts",), 3: ("expert", "moe")}.get(len(whole_shape(parameter)), ())
                if any(word in f"{path}.{name} {type(module).__name__}".lower() for word in words):
                    found.setdefault(module, []).append(parameter)
    return found


def count_weights(module: Any) -> int:
    """The number of weights in a linear layer or a module of experts. It does not compute a parametrized layer's."""
    if is_linear(module):
        return math.prod(features_of(module))
    if isinstance(module, FrozenExperts):
        return sum(math.prod(stack.fp8_shape) for stack in module.fp8_stacks)
    if is_grouped(module):
        return module.groups * module.in_features * module.out_features
    if names := stack_names(module):
        return count_elements(getattr(module, name) for name in names.values())
    return count_elements(stacked_experts(nn.ModuleDict({"experts": module}))[module])


def count_elements(parameters: Iterable[torch.Tensor]) -> int:
    return sum(whole_shape(parameter).numel() for parameter in parameters)
