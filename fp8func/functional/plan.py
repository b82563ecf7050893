"""From a call to the stage that runs it."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fp8func import compat, ops
from fp8func.functional import checks
from fp8func.functional.call import Call, LayerOptions, Options, Stage
from fp8func.functional.chain import MLP
from fp8func.functional.loss import Head
from fp8func.functional.project import Project
from fp8func.functional.replay import Replayed
from fp8func.functional.routed import Routed
from fp8func.ops import shortcut
from fp8func.ops.spec import LONGEST_ROW
from fp8func.recipe import Resolved, resolve

_traits = operator.attrgetter("__class__", "dtype", "shape", "device", "requires_grad")
_MOST_STAGES = 4096
# Stages over direct operators, by signature.
DIRECT: dict[Any, Stage[Any]] = {}


def options_for(call: Call, dtype: torch.dtype, autocast: bool, compiling: bool) -> Options:
    """The options for what is being differentiated right now."""
    training, partitioned = torch.is_grad_enabled(), compiling and not compat.in_transform()
    grad_input = earlier = training and (compat.is_tracked(call.x) or compat.is_tracked(call.gain))
    layers = []
    for layer in call.layers:
        weight, bias = (training and compat.is_tracked(tensor) for tensor in (layer.weight, layer.bias))
        flows = weight or bias or (earlier if call.activation and layer is call.layers[-1] else grad_input)
        earlier = earlier or flows
        probed = flows and compat.is_tracked(layer.probe)  # a probe alone must not make an output require grad
        precast, recast = layer.cast is not None, layer.recast or partitioned
        layers.append(
            LayerOptions(layer.recipe, layer.weight.dtype, precast, layer.module, recast, weight, bias, probed)
        )
    exact = bool(compat.forward_mode_depth()) or any(resolve(layer.recipe).higher_order for layer in call.layers)
    producer, eps = ("plain", 0.0) if call.gain is None or call.route else ("rms_norm", call.eps)
    routing = "" if call.route is None else "shared" if call.route.is_shared(call.x) else "copies"
    return Options(
        tuple(layers),
        call.x.dtype,
        dtype,
        autocast,
        grad_input,
        producer,
        eps,
        call.activation,
        call.merged,
        partitioned,
        exact,
        call.loss,
        routing,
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
    """Whether layers with these recipes fit one stage, in which the first few read one cast."""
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
    if call.gain is None and not call.activation and len(first) == 1:
        return True
    if options.exact or compat.in_vmap() or call.x.dtype == torch.float64 or len({own.module for own in first}) > 1:
        return False
    if not can_share([resolve(layer.recipe) for layer in call.layers], len(first)):
        return False
    # An output that depends on nothing trained must not require grad, and its layer's backward pass would not run.
    trains = {options._replace(layers=(own,)).differentiable for own in options.layers[: len(first)]}
    if trains != {options.differentiable} or (options.producer == "rms_norm" and call.x.shape[-1] > LONGEST_ROW):
        return False
    return not (call.merged and call.layers[-1].weight.shape[-1] % 16)


def build(options: Options, operators: ops.Operators) -> Stage[Any]:
    kind = Head if options.loss else Routed if options.routing else MLP if options.activation else Project
    return kind(options, operators)


@functools.cache
def dispatched(options: Options) -> Stage[Any]:
    return build(options, ops.DISPATCHED)


def signature(call: Call) -> Any:
    """All that the checks and the options depend on, or None for a call that direct operators cannot take."""
    x, layers, gain, eps, activation, merged, _, loss, route = call
    dense = compat.is_dense
    if loss is not None or route is not None:
        return None
    if not (compat.is_direct(x) and not x.is_nested and x.ndim and ops.is_current(x) and (gain is None or dense(gain))):
        return None
    name = [x.dtype, x.shape[-1], x.device, x.requires_grad, torch.is_grad_enabled(), checks.autocast_dtype(x)]
    name += (eps, activation, merged, gain is None or _traits(gain))
    for weight, bias, probe, (x_state, w_state, g_state), cast, *literals in layers:
        if not isinstance(weight, torch.Tensor):
            return None
        read = (bias,) if cast is None else (bias, *_cast_tensors(cast))
        tensors = (weight, probe, *x_state, *w_state, *g_state[1:], *read)
        if (traits := shortcut.find(key := (type(bias), len(read), weight.shape), tensors)) is None:
            histories = (x_state.history, w_state.history)
            if not (
                all(t is None or dense(t) for t in read) and all(t is None or t.is_contiguous() for t in histories)
            ):
                return None
            traits = _interned(tuple([t is None or _traits(t) for t in tensors]))
            shortcut.keep(key, tensors, traits)
        name += (*literals, traits)
    return tuple(name)


def _cast_tensors(cast: ops.Operand) -> tuple[torch.Tensor | None, ...]:
    """A scale that both layouts share comes once, as `shortcut.keep` needs."""
    (data, scale), (data_t, scale_t) = ops.need(cast.rows), cast.columns or (None, None)
    return data, scale, data_t, None if scale_t is scale else scale_t, cast.seen


@functools.lru_cache(maxsize=_MOST_STAGES)
def _interned(traits: tuple[Any, ...]) -> object:
    """A stand-in that is quicker to hash."""
    return object()


def direct(name: Any, call: Call, options: Options) -> Stage[Any]:
    """The stage for this signature, now that a call with it has passed the checks."""
    if name is None or not all(compat.is_plain(*scales) for layer in call.layers for scales in layer.state):
        return dispatched(options)
    if len(DIRECT) >= _MOST_STAGES:
        DIRECT.clear()
    stage, precast = build(options, ops.DIRECT), any(own.precast for own in options.layers)
    return DIRECT.setdefault(name, stage if precast else Replayed(stage, build))
