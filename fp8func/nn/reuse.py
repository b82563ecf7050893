"""Keep each weight's cast from its first use in a step of training until the update that ends the step.

A fused optimizer moves no version counter, so the update itself drops the casts. The counter only has to show the
writes to a weight within a step.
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


class _SealedCast(tracing.Sealed, Operand):
    """A kept cast. Only plans read its tensors, so they can test it by its seal."""


def stamp(weight: Tensor, recipe: str) -> tuple[Any, ...]:
    """What must stay the same for a cast of this weight to stay current."""
    return weight.data_ptr(), compat.versions((weight,)), weight.requires_grad, recipe


class KeptCast:
    """A layer's `fp8_kept`: the cast of its weight in this step, if it has made one."""

    cast: Operand | None = None
    parameter: Tensor | None = None  # the one that was cast
    stamp: tuple[Any, ...] | None = None  # its stamp at that time
    alias: Tensor | None = None  # holds its memory, so that no other tensor gets the address in the stamp

    def __init__(self, stepped: set[int]) -> None:
        self.stepped = stepped  # the ids of the optimizer's parameters

    def is_current(self, module: Any, layer: Layer) -> bool:
        if self.cast is None or self.parameter is not module.fp8_parameter():
            return False
        return self.stamp == stamp(layer.weight, layer.recipe)

    def drop(self) -> None:
        self.cast = self.parameter = self.stamp = self.alias = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no optimizer that would drop its casts, so it keeps none."""
        return type(None), ()


_all_kept: weakref.WeakSet[KeptCast] = weakref.WeakSet()


def _drop_stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Drop the casts of the weights that an optimizer has changed. A compiled step moves their version counters."""
    if torch.compiler.is_compiling() or not (held := [kept for kept in _all_kept if kept.cast is not None]):
        return
    stepped = _parameter_ids(optimizer)
    for kept in held:
        if id(kept.parameter) in stepped:
            kept.drop()


@functools.cache
def _watch_all_optimizers() -> None:
    """A later optimizer may take over the weights. If it is fused, only torch's global hook tells of its steps."""
    register_optimizer_step_post_hook(_drop_stepped)


def _parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


@tracing.planned
def _cast_together(
    keys: tuple[str, ...], weights: Sequence[Tensor], scales: Sequence[Scales]
) -> list[tuple[_SealedCast, tracing.Seal]] | None:
    """Both layouts of each weight, and a seal for them.

    None if a state is damaged and has yet to be mended, or if a tensor has no memory, so that no plan can run.
    """
    if not isinstance(weights[0], tracing.Symbol):
        return None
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
        casts.append(_SealedCast(cast.rows, cast.columns, cast.scale, cast.seen))
    return [(cast, tracing.seal_for(cast)) for cast in casts]


@functools.cache
def _needs_only_casts(key: str) -> bool:
    """Whether float8 GEMMs are all that read a weight with this recipe."""
    recipe = resolve(key)
    return not (recipe.higher_order or {"output", "grad_input"} & set(recipe.high_precision))


def _can_keep(layer: Layer) -> bool:
    """An inference tensor has no version counter."""
    return layer.cast is None and _needs_only_casts(layer.recipe) and not layer.weight.is_inference()


def _is_whole(weight: Any) -> bool:
    """Whether neither FSDP, tensor parallelism nor ZeRO-3 has sharded it. A whole cast would undo their savings."""
    return type(weight) is nn.Parameter and not (hasattr(weight, "_fsdp_flattened") or is_partitioned(weight))


def _changes_only_in_steps(weight: Any, stepped: set[int]) -> bool:
    """A weight that another optimizer trains could change at any time. A replica of `nn.DataParallel` has None."""
    return _is_whole(weight) and (id(weight) in stepped or not weight.requires_grad)


def _renew(stale: list[tuple[Any, Layer]]) -> None:
    """Drop these modules' casts, and make new ones for those that may keep one."""
    renewed, keys, aliases, scales = [], [], [], []
    for module, layer in stale:
        kept, parameter = module.fp8_kept, module.fp8_parameter()
        kept.drop()
        if _can_keep(layer) and _changes_only_in_steps(parameter, kept.stepped):
            renewed.append((kept, parameter, stamp(layer.weight, layer.recipe)))
            keys.append(layer.recipe)
            aliases.append(layer.weight.detach())
            scales.append(layer.state.weight)
    if not renewed or (casts := _cast_together(tuple(keys), aliases, scales)) is None:
        return
    for i, (kept, parameter, own_stamp) in enumerate(renewed):
        cast, seal = casts[i]
        cast.seal = seal
        kept.cast, kept.parameter, kept.stamp, kept.alias = cast, parameter, own_stamp, aliases[i]


def may_reuse(first: nn.Module, call: Call) -> bool:
    """Whether this is a call of eager training, given its first module. A loss casts its weight in its own way."""
    if not (compat.is_eager() and torch.is_grad_enabled() and first.training) or call.loss is not None:
        return False
    # Each replay of a CUDA graph must cast the weight that it finds.
    return not (getattr(call.x, "is_cuda", False) and step.is_capturing())


def with_kept_casts(modules: Sequence[Any], call: Call) -> Call:
    """The call with its weights cast already. Casts that are missing or stale are made now."""
    pairs = list(zip(modules, call.layers, strict=True))
    reusing = [(module, layer) for module, layer in pairs if module.fp8_kept is not None]
    if stale := [(module, layer) for module, layer in reusing if not module.fp8_kept.is_current(module, layer)]:
        _renew(stale)
    return Call(call.x, tuple([_with_cast(layer, module.fp8_kept) for module, layer in pairs]), *call[2:])


def _with_cast(layer: Layer, kept: KeptCast | None) -> Layer:
    if kept is None or (cast := kept.cast) is None:
        return layer
    weight, bias, probe, state, _, recipe, module, recast = layer  # `_replace` takes three times as long
    return Layer(weight, bias, probe, state, cast, recipe, module, recast)


def drop_casts(layers: Sequence[Any]) -> None:
    for layer in layers:
        if layer.fp8_kept is not None:
            layer.fp8_kept.drop()


def _stop(given: "weakref.WeakKeyDictionary[Any, weakref.ref[KeptCast]]") -> None:
    """Take back what `start` gave, unless a layer was reverted or frozen since, or got another `KeptCast`."""
    for layer, kept in list(given.items()):
        if vars(layer).get("fp8_kept") is kept():
            vars(layer).pop("fp8_kept", None)


def start(layers: Sequence[Any], optimizer: torch.optim.Optimizer, owner: object) -> Any:
    """Let trainable layers keep their casts while `owner` lives, or until the result is called."""
    stepped = _parameter_ids(optimizer)
    given = [(layer, KeptCast(stepped)) for layer in layers if _changes_only_in_steps(layer.fp8_parameter(), stepped)]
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
