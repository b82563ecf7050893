"""Argument checks for the functions of this package. Kernels check nothing, so these must."""

import torch
from torch import Tensor

from fp8func.state.types import LinearState, ScaleState

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


def floating(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must have a floating-point dtype of 16 bits or more, got {tensor.dtype}; "
            "convert it, for example with .float()"
        )


def weight(w: Tensor) -> None:
    floating("the weight", w)
    if w.ndim != 2:
        raise ValueError(
            f"the weight must have shape (out_features, in_features), got {tuple(w.shape)}; "
            "use vmap for a stack of weights"
        )


def state(value: object, caller: str) -> None:
    if not isinstance(value, LinearState):
        fix = "pass this layer's own, as in state['name']" if isinstance(value, dict | list | tuple) else "make one"
        raise TypeError(f"{caller} takes one LinearState from init_state(), got {type(value).__name__}; {fix}")


def leaves(operand: ScaleState | None) -> tuple[Tensor | None, ...]:
    return (None, None, None) if operand is None else (operand.amax_history, operand.scale, operand.initialized)


def placement(value: LinearState, like: Tensor) -> None:
    """The state is one layer's, on the tensor's device, and in the dtypes that the kernels read."""
    device = like.device
    for operand in (value.input, value.weight, value.grad_output):
        if operand is None:
            continue
        history, scale, initialized = operand.amax_history, operand.scale, operand.initialized
        if not history.device == scale.device == initialized.device == device:
            raise ValueError(
                f"the state is on device {scale.device} but the tensors are on {device}; "
                f"use init_state(device='{device}'), or move it with fp8func.tree.map"
            )
        if history.ndim != 1 or scale.ndim or initialized.ndim:
            raise ValueError(
                f"the state is stacked (its scale has shape {tuple(scale.shape)}); "
                "vmap over it, or combine it with merge_state(state, dim=0)"
            )
        if not (history.dtype == scale.dtype == torch.float32 and initialized.dtype == torch.bool):
            raise TypeError(
                f"the state's dtypes must stay float32 and bool, got {history.dtype}, {scale.dtype} and "
                f"{initialized.dtype}; leave the state out when casting parameters"
            )


def output_dtype(x: Tensor, w: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype that `F.linear` would return, after checking what it would check."""
    floating("the input", x)
    weight(w)
    if x.ndim == 0 or x.shape[-1] != w.shape[1]:
        raise ValueError(
            f"the input's shape {tuple(x.shape)} does not end in the weight's in_features: the weight's shape is "
            f"{tuple(w.shape)}, read as (out_features, in_features)"
        )
    if bias is not None:
        floating("the bias", bias)
        if bias.ndim != 1 or bias.shape[0] != w.shape[0]:
            raise ValueError(f"the bias must have shape ({w.shape[0]},), got {tuple(bias.shape)}")
    device, dtype = x.device, x.dtype
    autocast = not x.is_meta and torch.is_autocast_enabled(device.type)
    for name, other in (("weight", w), ("bias", bias)):
        if other is None:
            continue
        if other.device != device:
            raise ValueError(f"the input is on device {device} but the {name} is on {other.device}; move one")
        if other.dtype != dtype and not (autocast and torch.float64 not in (dtype, other.dtype)):
            raise TypeError(
                f"the input's dtype is {dtype} but the {name}'s is {other.dtype}; convert one, or use torch.autocast"
            )
    return torch.get_autocast_dtype(device.type) if autocast and dtype != torch.float64 else dtype


def norm(norm_weight: Tensor, eps: float | None, x: Tensor) -> None:
    floating("norm_weight", norm_weight)
    if norm_weight.ndim != 1 or norm_weight.shape[0] != x.shape[-1]:
        raise ValueError(f"norm_weight must have shape ({x.shape[-1]},), got {tuple(norm_weight.shape)}")
    if norm_weight.device != x.device:
        raise ValueError(f"the input is on device {x.device} but norm_weight is on {norm_weight.device}; move one")
    if eps is not None and not (isinstance(eps, int | float) and eps >= 0):
        raise ValueError(f"eps must be a number of at least 0, got {eps!r}")
