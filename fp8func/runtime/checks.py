"""Argument checks for the functions of this package. Kernels check nothing, so these must."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func.ops import Scales
from fp8func.stages.call import Adapter, Call, Layer
from fp8func.state.types import LinearState

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)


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


def stack(w: Tensor) -> None:
    floating("the weight", w)
    if w.ndim != 3 or w.shape[0] == 0:
        raise ValueError(f"the weight must have shape (groups, out_features, in_features), got {tuple(w.shape)}")
    if hasattr(w, "placements"):
        raise NotImplementedError("float8 experts take no DTensor; pass this rank's experts, as in w.to_local()")


def _integers(name: str, tensor: object, x: Tensor) -> None:
    if not (isinstance(tensor, Tensor) and tensor.dtype in _INTEGERS):
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of integers, got {got}")
    if tensor.device != x.device:
        raise ValueError(f"the input is on device {x.device} but {name} is on {tensor.device}; move one")


def offsets(x: Tensor, w: Tensor, ends: Tensor) -> None:
    floating("the input", x)
    stack(w)
    _integers("offsets", ends, x)
    if x.is_nested or x.ndim != 2:
        raise ValueError(f"the input must be a matrix whose rows are sorted by group, got shape {tuple(x.shape)}")
    if ends.shape != w.shape[:1]:
        raise ValueError(f"offsets must hold one end for each of {w.shape[0]} groups, got shape {tuple(ends.shape)}")


def choices(x: Tensor, index: Tensor, weights: Tensor, w: Tensor) -> None:
    floating("the input", x)
    floating("weights", weights)
    stack(w)
    _integers("index", index, x)
    if x.is_nested or not (x.ndim and index.ndim) or index.shape[:-1] != x.shape[:-1] or not index.shape[-1]:
        raise ValueError(
            f"index must have a row of experts for each token of the input, whose shape is {tuple(x.shape)}; "
            f"got shape {tuple(index.shape)}"
        )
    if weights.shape != index.shape or weights.device != x.device:
        raise ValueError(
            f"weights must have index's shape and device, {tuple(index.shape)} on {x.device}; "
            f"got {tuple(weights.shape)} on {weights.device}"
        )


def state(value: object, caller: str) -> None:
    if not isinstance(value, LinearState):
        fix = "pass this layer's own, as in state['name']" if isinstance(value, dict | list | tuple) else "make one"
        raise TypeError(f"{caller} takes one LinearState from init_state(), got {type(value).__name__}; {fix}")


def several(values: Any, count: int, name: str, caller: str) -> Sequence[Any]:
    """Check that `values` has one entry for each of `count` weights."""
    if not (isinstance(values, tuple | list) and len(values) == count and count):
        got = f"{len(values)} of them" if isinstance(values, tuple | list) else type(values).__name__
        raise TypeError(f"{caller} has {count} weights, so {name} must be a tuple with one entry for each; got {got}")
    return values


def placement(scales: Scales, device: torch.device) -> None:
    """An operand's state is one layer's, on the tensors' device, and in the dtypes that the kernels read."""
    for leaf, dtype, ndim in zip(scales, (torch.float32, torch.float32, torch.bool), (1, 0, 0), strict=True):
        if leaf is not None and leaf.device != device:
            raise ValueError(
                f"the state is on device {leaf.device} but the tensors are on {device}; "
                f"use init_state(device='{device}'), or move it with fp8func.tree.map"
            )
        if leaf is not None and leaf.ndim != ndim:
            raise ValueError(
                f"the state is stacked (a leaf has shape {tuple(leaf.shape)}); "
                "vmap over it, or combine it with merge_state(state, dim=0)"
            )
        if leaf is not None and leaf.dtype != dtype:
            raise TypeError(
                f"the state's dtypes must stay float32 and bool, but a {dtype} leaf is {leaf.dtype}; "
                "leave the state out when casting parameters"
            )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def layer(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor, own: Layer) -> torch.dtype:
    """The dtype that `F.linear` would return for such an input, after checking what it would check."""
    w, bias, device, autocast = own.weight, own.bias, like.device, autocast_dtype(like)
    if len(shape) == 0 or shape[-1] != w.shape[-1]:
        raise ValueError(
            f"the input's shape {tuple(shape)} does not end in the weight's in_features: the weight's shape is "
            f"{tuple(w.shape)}, read as (out_features, in_features)"
        )
    if bias is not None:
        floating("the bias", bias)
        if bias.shape != w.shape[:-1]:
            raise ValueError(f"the bias must have shape {tuple(w.shape[:-1])}, got {tuple(bias.shape)}")
    for name, other in (("weight", w), ("bias", bias)):
        if other is not None and other.device != device:
            raise ValueError(f"the input is on device {device} but the {name} is on {other.device}; move one")
        if other is not None and other.dtype != dtype and (autocast is None or torch.float64 in (dtype, other.dtype)):
            raise TypeError(
                f"the input's dtype is {dtype} but the {name}'s is {other.dtype}; convert one, or use torch.autocast"
            )
    for scales in (own.state.input, own.state.weight, own.state.grad_output):
        placement(scales, device)
    return dtype if autocast is None or dtype == torch.float64 else autocast


def eps(value: float | None, x: Tensor) -> float:
    if value is None:
        floating("the input", x)
        return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"eps must be a number of at least 0, got {value!r}")
    return float(value)


def _norm(value: Call) -> None:
    x = value.x
    if value.norm not in ("", "layer", "rms"):
        raise ValueError(f"norm must be 'layer', 'rms' or '', got {value.norm!r}")
    if value.shift is not None and value.norm != "layer":
        raise ValueError("only a LayerNorm has a bias; pass norm='layer'")
    if value.norm and not (value.route is None and value.loss is None):
        raise NotImplementedError("neither experts nor a loss take a norm; apply it first")
    for name, vector in (("norm_weight", value.gain), ("the norm's bias", value.shift)):
        if vector is None or value.route is not None:
            continue
        floating(name, vector)
        if vector.ndim != 1 or vector.shape[0] != x.shape[-1]:
            raise ValueError(f"{name} must have shape ({x.shape[-1]},), got {tuple(vector.shape)}")
        if vector.device != x.device:
            raise ValueError(f"the input is on device {x.device} but {name} is on {vector.device}; move one")


def _adapter(adapter: Adapter, w: Tensor) -> None:
    a, b = adapter.a, adapter.b
    if a.ndim != 2 or a.shape[1] != w.shape[1] or b.shape != (w.shape[0], a.shape[0]):
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise ValueError(f"an adapter's matrices have shapes {shapes}, which do not fit a weight of {tuple(w.shape)}")
    if not a.device == b.device == w.device:
        raise ValueError(f"a weight is on device {w.device} but its adapter is on {a.device} and {b.device}; move one")


def call(value: Call) -> torch.dtype:
    """Check a call, and give its outputs' dtype."""
    x, layers = value.x, value.layers
    floating("the input", x)
    for each in layers:
        (weight if value.route is None else stack)(each.weight)
        if each.weight.shape[:-2] != layers[0].weight.shape[:-2]:
            counts = layers[0].weight.shape[0], each.weight.shape[0]
            raise ValueError("w_gate_up has {} experts, but w_down has {}".format(*counts))
    first = layers[:-1] if value.activation else layers
    for each in first:
        dtype = layer(x.shape, x.dtype, x, each)
    _norm(value)
    for i, adapter in enumerate(value.adapters):
        if adapter is not None:
            _adapter(adapter, layers[i].weight)
    if value.activation:
        hidden = layers[-1].weight.shape[-1]
        for rows in [each.weight.shape[-2] for each in first]:
            if value.merged and rows != 2 * hidden:
                raise ValueError(
                    f"w_down takes {hidden} features, so w_gate_up needs {2 * hidden} rows, but has {rows}"
                )
            if not value.merged and rows != hidden:
                raise ValueError(
                    f"w_out takes {hidden} features, so each of w_in needs {hidden} rows, but one has {rows}"
                )
        layer((hidden,), dtype, x, layers[-1])
    return dtype


def loss(
    x: Tensor, w: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float, cap: float | None
) -> None:
    floating("the input", x)
    weight(w)
    if not (isinstance(target, Tensor) and target.dtype in _INTEGERS):
        got = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise TypeError(f"target must be a tensor of class indices, got {got}")
    if any(hasattr(tensor, "placements") for tensor in (x, w, target)):
        raise NotImplementedError(
            "linear_cross_entropy takes no DTensor, since a softmax needs all the classes; pass whole, plain tensors, "
            "or use a converted layer and torch's loss_parallel"
        )
    if x.is_nested or target.shape != x.shape[:-1] or target.device != x.device:
        raise ValueError(
            f"target must have the input's device and its shape without the last axis, {tuple(x.shape[:-1])} on "
            f"{x.device}; got {tuple(target.shape)} on {target.device}"
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    if not (isinstance(smoothing, int | float) and 0 <= smoothing <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, got {smoothing!r}")
    if cap is not None and not (isinstance(cap, int | float) and 0 < cap < float("inf")):
        raise ValueError(f"softcap must be a positive number or None, got {cap!r}")
    if w.shape[0] == 0:
        raise ValueError("the weight has no rows, so there is no class to predict")


def z_loss(value: float, smoothing: float, cap: float | None) -> None:
    if not (isinstance(value, int | float) and 0 <= value < float("inf")):
        raise ValueError(f"z_loss must be a finite number of at least 0, got {value!r}")
    if smoothing and cap is not None and 2 * value * cap > 1:  # `loss_steps.softmax_with_z_loss` has the reason
        raise ValueError(
            f"with both softcap and label_smoothing, z_loss can be at most 1 / (2 * softcap) = {0.5 / cap:g}, "
            f"got {value!r}; lower it, or use linear and F.cross_entropy"
        )


def num_classes(value: int | None, w: Tensor) -> None:
    if value is not None and not (isinstance(value, int) and not isinstance(value, bool) and 0 < value <= w.shape[0]):
        raise ValueError(
            f"num_classes must be None, or an integer from 1 to the weight's {w.shape[0]} rows; got {value!r}"
        )
