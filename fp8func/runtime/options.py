"""From a call to the stage that runs it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fp8func import compat
from fp8func.ops.spec import LONGEST_ROW
from fp8func.recipe import Resolved, resolve
from fp8func.stages.call import AdapterGrads, Call, LayerOptions, Options
from fp8func.stages.experts import Experts
from fp8func.stages.head import Head
from fp8func.stages.linear import Linear
from fp8func.stages.mlp import MLP
from fp8func.stages.sequence import Scattered
from fp8func.stages.stage import Stage


def options_for(call: Call, dtype: torch.dtype, autocast: bool, compiling: bool) -> Options:
    """The options for what is being differentiated right now."""
    training, partitioned = torch.is_grad_enabled(), compiling and not compat.in_transform()
    grad_input = earlier = training and any(map(compat.is_tracked, (call.x, call.gain, call.shift)))
    layers = []
    for layer, adapter in itertools.zip_longest(call.layers, call.adapters):
        tensors = (layer.weight, layer.bias, *(adapter or AdapterGrads())[:2])
        weight, bias, a, b = (training and compat.is_tracked(tensor) for tensor in tensors)
        flows = weight or bias or a or b or (earlier if call.activation and layer is call.layers[-1] else grad_input)
        earlier = earlier or flows
        probed = flows and compat.is_tracked(layer.probe)  # a probe alone must not make an output require grad
        precast, recast = layer.cast is not None, layer.recast or partitioned
        own = layer.recipe, layer.weight.dtype, precast, layer.module, recast, weight, bias, probed
        layers.append(LayerOptions(*own, adapted=adapter is not None, grad_a=a, grad_b=b))
    exact = bool(compat.forward_mode_depth()) or any(resolve(layer.recipe).higher_order for layer in call.layers)
    routing = "" if call.route is None else "shared" if call.route.is_shared(call.x) else "copies"
    return Options(
        tuple(layers),
        call.x.dtype,
        dtype,
        autocast,
        grad_input,
        call.producer,
        0.0 if call.producer == "plain" else call.eps,
        call.activation,
        call.merged,
        call.gate_last,
        call.limit,
        partitioned,
        exact,
        call.loss,
        routing,
        call.cast is not None,
        call.scatter,
    )


def second_order_refusal(options: Options) -> str:
    """Why a stage has no second derivative; empty if it has."""
    if options.loss is not None:
        return "linear_cross_entropy has no second derivative; use linear with higher_order=True, and F.cross_entropy"
    if options.routing:
        return "float8 experts have no second derivative; use linear for each, with higher_order=True"
    if resolve(options.layers[0].recipe).higher_order:
        return ""
    return (
        "this needs a second derivative through a float8 layer, which kept only float8 copies of its operands; "
        "build the state from a recipe with higher_order=True"
    )


def can_share(recipes: Sequence[Resolved], readers: int) -> bool:
    """Whether layers with these recipes fit one stage, in which the first `readers` of them read one cast."""
    return not any(r.high_precision for r in recipes) and len({(r.input, r.emulate) for r in recipes[:readers]}) < 2


def has_stage(call: Call, options: Options) -> bool:
    """Whether one stage can run the call. If not, it is composed of plain layers."""
    if call.loss is not None and (compat.in_vmap() or compat.forward_mode_depth()):
        raise NotImplementedError(
            "linear_cross_entropy supports neither vmap nor forward mode; use linear and F.cross_entropy"
        )
    if call.route is not None and (compat.in_vmap() or compat.forward_mode_depth()):
        raise NotImplementedError("float8 experts support neither vmap nor forward mode; use linear for each")
    first = call.layers[:-1] if call.activation else call.layers
    if options.producer == "plain" and not (call.activation or call.adapters) and len(first) == 1:
        return True
    if options.exact or compat.in_vmap() or call.x.dtype == torch.float64 or len({own.module for own in first}) > 1:
        return False
    if not can_share([resolve(layer.recipe) for layer in call.layers], len(first)):
        return False
    # An output that depends on nothing trained must not require grad, and its layer's backward pass would not run.
    trains = {options._replace(layers=(own,)).differentiable for own in options.layers[: len(first)]}
    if trains != {options.differentiable} or (options.producer != "plain" and call.x.shape[-1] > LONGEST_ROW):
        return False
    return not (call.merged and call.layers[-1].weight.shape[-1] % 16)


@functools.cache
def stage_for(options: Options) -> Stage[Any]:
    if options.scatter is not None:
        return Scattered(options)
    kind = Head if options.loss else Experts if options.routing else MLP if options.activation else Linear
    return kind(options)
