"""Keep each weight's cast from its first use in a step of training until the update that ends the step.

A fused optimizer moves no version counter, so the update must drop the casts. Only the writes in between are left for
the counter to show.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8func import compat, ops, tracing
from fp8func.nn.zero3 import is_partitioned
from fp8func.ops import CastSpec, Operand, Scales, Source, step
from fp8func.ops.casts.grouped import cast_stack
from fp8func.recipe import resolve
from fp8func.runtime import checks
from fp8func.stages.call import Call, Layer


class KeptCast:
    """One layer's, as its `fp8_kept`."""

    cast: Operand | None = None
    stamp: tuple[Any, ...] | None = None  # of the weight that was cast
    weight: Tensor | None = None  # an alias, so that no other tensor gets its address
    parameter = 0  # the id of that weight's parameter

    def __init__(self, stepped: set[int]) -> None:
        self.stepped = stepped  # the ids of the optimizer's parameters

    def is_of(self, layer: Layer) -> bool:
        return self.stamp is not None and self.stamp == _stamp(layer)

    def drop(self) -> None:
        self.cast = self.stamp = self.weight = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no optimizer that would drop its casts, so it keeps none."""
        return type(None), ()


_all_kept: weakref.WeakSet[KeptCast] = weakref.WeakSet()


def _drop_stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Compiled code moves the version counters, so it needs no help."""
    if torch.compiler.is_compiling() or not (held := [kept for kept in _all_kept if kept.cast is not None]):
        return
    stepped = _parameter_ids(optimizer)
    for kept in held:
        if kept.parameter in stepped:
            kept.drop()


@functools.cache
def _watch_all_optimizers() -> None:
    """A later optimizer may take over the weights. If it is fused, only torch's global hook tells of its steps."""
    register_optimizer_step_post_hook(_drop_stepped)


def _parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _stamp(layer: Layer) -> tuple[Any, ...]:
    return layer.weight.data_ptr(), compat.versions([layer.weight]), layer.weight.requires_grad, layer.recipe


@tracing.planned
def _cast_together(keys: tuple[str, ...], weights: Sequence[Tensor], scales: Sequence[Scales]) -> list[Operand] | None:
    """Both layouts of each weight. None for a state that the layer's own checks have yet to mend."""
    tracing.pin((weights, scales))
    try:
        for weight, own in zip(weights, scales, strict=True):
            checks.placement(own, weight.device)
    except (TypeError, ValueError):
        return None
    casts = []
    for recipe, weight, own in zip(map(resolve, keys), weights, scales, strict=True):
        spec = CastSpec(recipe.weight, True, True, "amax" if recipe.weight.kind == "delayed" else "", recipe.emulate)
        cast = (ops.cast if weight.ndim == 2 else cast_stack)(spec, Source(weight), own)
        casts.append(Operand(cast.rows, cast.columns, cast.scale, cast.seen))
    return casts


def _can_keep(layer: Layer) -> bool:
    """Whether float8 GEMMs are all that read the weight, and it is not cast already."""
    recipe, state = resolve(layer.recipe), layer.state
    if layer.cast is not None or recipe.higher_order or {"output", "grad_input"} & set(recipe.high_precision):
        return False
    is_plain = compat.is_plain(layer.weight, state.weight_scale, state.weight_initialized)
    return is_plain and not layer.weight.is_inference()


def _is_whole(weight: Any) -> bool:
    """Not sharded by FSDP2, tensor parallelism, FSDP1 or ZeRO-3, whose savings a whole cast would undo."""
    return type(weight) is nn.Parameter and not (hasattr(weight, "_fsdp_flattened") or is_partitioned(weight))


def _parameter(module: Any) -> Any:
    holder, name = module.fp8_holder()
    return compat.own_tensors(holder)[0].get(name)


def _changes_only_in_steps(module: Any, stepped: set[int]) -> bool:
    """A weight that another optimizer trains could change at any time. A replica of `nn.DataParallel` has no weight."""
    weight = _parameter(module)
    return _is_whole(weight) and (id(weight) in stepped or not weight.requires_grad)


def _renew(modules: list[tuple[Any, Layer]]) -> None:
    stale = []
    for module, layer in modules:
        module.fp8_kept.drop()
        if _can_keep(layer) and _changes_only_in_steps(module, module.fp8_kept.stepped):
            module.fp8_kept.parameter = id(_parameter(module))
            stale.append((module.fp8_kept, layer))
    if not stale:
        return
    keys, weights, scales = zip(*[(layer.recipe, layer.weight, layer.state.weight) for _, layer in stale], strict=True)
    with torch.no_grad():
        casts = _cast_together(keys, weights, scales)
    for (kept, layer), cast in zip(stale, casts or (), strict=False):
        kept.cast, kept.stamp, kept.weight = cast, _stamp(layer), layer.weight.detach()


def with_kept_casts(modules: Sequence[Any], call: Call) -> Call:
    """The call with its weights cast already, if it is one of eager training. A loss casts its weight otherwise."""
    if not (compat.is_eager() and torch.is_grad_enabled() and modules[0].training) or call.loss is not None:
        return call
    if call.layers[0].weight.is_cuda and step.is_capturing():  # a replay must cast the weight that it finds
        return call
    pairs = [(module.fp8_kept, layer) for module, layer in zip(modules, call.layers, strict=True)]
    if stale := [(modules[i], it) for i, (kept, it) in enumerate(pairs) if kept is not None and not kept.is_of(it)]:
        _renew(stale)
    layers = [layer if kept is None or kept.cast is None else _with_cast(layer, kept.cast) for kept, layer in pairs]
    return Call(call.x, tuple(layers), *call[2:])


def _with_cast(layer: Layer, cast: Operand) -> Layer:
    """A third of the cost of `_replace`."""
    return Layer(layer.weight, layer.bias, layer.probe, layer.state, cast, layer.recipe, layer.module, layer.recast)


def drop_casts(layers: Sequence[Any]) -> None:
    for layer in layers:
        if layer.fp8_kept is not None:
            layer.fp8_kept.drop()


def _stop(given: "weakref.WeakKeyDictionary[Any, weakref.ref[KeptCast]]") -> None:
    """A layer may have been reverted or frozen since, or have been given another `KeptCast`."""
    for layer, kept in list(given.items()):
        if vars(layer).get("fp8_kept") is kept():
            vars(layer).pop("fp8_kept", None)


def start(layers: Sequence[Any], optimizer: torch.optim.Optimizer, owner: object) -> Any:
    """Let trainable layers keep their casts while `owner` lives, or until the result is called."""
    stepped = _parameter_ids(optimizer)
    given = [(layer, KeptCast(stepped)) for layer in layers if _changes_only_in_steps(layer, stepped)]
    if layers and not given:
        raise ValueError(
            "reuse_weights found no float8 layer whose whole weight this optimizer holds; pass the optimizer of those "
            "weights, or leave the option out if they are sharded or the optimizer trains copies of them"
        )
    for layer, kept in given:
        layer.fp8_kept = kept
        _all_kept.add(kept)
    _watch_all_optimizers()
    # Python itself holds a finalizer's arguments, so they must keep neither a layer nor its cast alive.
    return weakref.finalize(owner, _stop, weakref.WeakKeyDictionary({key: weakref.ref(kept) for key, kept in given}))
