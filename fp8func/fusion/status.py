"""Which layers would run fused if the model were called now, and what stops the others."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from fp8func import compat
from fp8func.fusion.block import FusedBlock
from fp8func.fusion.head import FusedLoss
from fp8func.fusion.norm import FusedNorm
from fp8func.nn.experts import Float8Experts, fused_activation
from fp8func.nn.fused import RMSNormLinear, SwiGLUMLP
from fp8func.nn.patch import is_overridden
from fp8func.nn.projection import Projection
from fp8func.recipe import resolve
from fp8func.runtime.options import can_share


class Status(NamedTuple):
    fused: bool
    reason: str  # why not; or, if it is fused, what still runs apart


_FUSED = Status(True, "")
_CHANGED = "its module has changed since fuse, as when an adapter is added"


def _disturbance(modules: Sequence[nn.Module], names: dict[nn.Module, str]) -> str:
    """Sharding is no reason here: FSDP2 undoes it for each call, and tensor parallelism has hooks."""
    if compat.has_hooks(nn.Identity()):
        return "a global hook is on every module"
    for module in modules:
        if compat.has_hooks(module):
            return f"a hook is on {names.get(module, 'it')}"
        if "forward" in vars(module) and "fp8_patch" not in vars(module):
            return f"the forward method of {names.get(module, 'it')} was replaced"
    return ""


def _misfit(layers: Sequence[Any], readers: Sequence[Any]) -> str:
    """Why these layers cannot be one stage. The `readers` among them share the input."""
    if not all(isinstance(layer, Projection) and type(layer).forward is Projection.forward for layer in layers):
        return "one of its group is not a plain float8 layer"
    return _recipe_misfit(layers, len(readers))


def _recipe_misfit(layers: Sequence[Any], readers: int) -> str:
    recipes = [resolve(layer.recipe.key) for layer in layers]
    if any(recipe.higher_order for recipe in recipes) or not can_share(recipes, readers):
        return "its group's recipes differ, or have high_precision or higher_order"
    return ""


def _readers(readers: Sequence[Any], least: int, names: dict[nn.Module, str]) -> Iterator[tuple[nn.Module, str]]:
    """Each reader that is free joins the others, if `least` of them are."""
    reasons = {layer: _disturbance([layer], names) for layer in readers}
    free = [layer for layer in readers if not reasons[layer]]
    shared = _misfit(free, free) if len(free) >= least else next(filter(None, reasons.values()), None)
    return ((layer, reasons[layer] or shared) for layer in readers if shared is not None)  # type: ignore[misc]


def _reasons(module: Any, names: dict[nn.Module, str]) -> Iterator[tuple[nn.Module, str]]:
    """For each layer that this module would fuse: why it does not, or ""."""
    patch = vars(module).get("fp8_patch")
    stale = _CHANGED if patch is not None and type(module).forward is not patch.examined else ""
    if patch is not None and not is_overridden(module):
        stale = "its module's forward method was reset; call fuse again"
    if isinstance(module, Float8Experts):
        own = "" if fused_activation(module) else "they have biases or an activation of their own"
        odd = "their hidden size is not a multiple of 16" * bool(module.fp8_stacks[1].fp8_own().weight.shape[-1] % 16)
        yield module, own or odd or _recipe_misfit(module.fp8_stacks, 0)
    elif isinstance(module, RMSNormLinear | SwiGLUMLP):
        layers = [module.linear] if isinstance(module, RMSNormLinear) else [module.gate_up, module.down]
        reason = _disturbance(list(module.children()), names) or _misfit(layers, ())
        yield from ((layer, reason) for layer in layers)
    elif isinstance(patch, FusedLoss):
        head = getattr(module, patch.head)
        plain = type(head) is nn.Linear or type(head).forward is Projection.forward
        yield getattr(head, "base_layer", head), stale or ("" if plain else _CHANGED) or _disturbance([head], names)
    elif isinstance(patch, FusedNorm):
        own = stale or _disturbance([module], names) or ("" if patch.settings.hold() else _CHANGED)
        yield from ((layer, own or reason) for layer, reason in _readers(patch.readers, 1, names))
    elif isinstance(patch, FusedBlock):
        if (mlp := patch.mlp) is not None:
            reason = _disturbance([*mlp.layers, *(child for child, _ in mlp.between)], names)
            reason = stale or reason or ("" if mlp.is_unchanged() else _CHANGED) or _misfit(mlp.layers, mlp.layers[:-1])
            yield from ((layer, reason) for layer in mlp.layers)
            if reason:  # its first layers may still share their input, but most of the gain is gone
                return
        yield from ((layer, stale or reason) for layer, reason in _readers(patch.readers, 2, names))


def _parted_norms(module: nn.Module, names: dict[nn.Module, str]) -> Iterator[tuple[nn.Module, str]]:
    """A hook may look at what a norm gives a block, so the block's first layers read that instead of computing it."""
    patches = [vars(child).get("fp8_patch") for child in module.children()]
    norms = [patch.module for patch in patches if isinstance(patch, FusedNorm) and patch.hands_over]
    for block in patches if norms else ():
        if isinstance(block, FusedBlock):
            hooked = [names[each] for each in (block.module, *norms) if compat.has_hooks(each)]
            for layer in block.readers if hooked else ():
                yield layer, f"a hook is on {hooked[0]}, so no norm is fused across it"


def fusion_status(model: nn.Module) -> dict[nn.Module, Status]:
    """For each float8 layer, module of float8 experts, and head whose loss is fused."""
    names = {module: name or "the model" for name, module in model.named_modules()}
    was_fused = any("fp8_patch" in vars(module) for module in names)
    unmatched = Status(False, "fuse found nothing to join it with" if was_fused else "call fuse")
    status: dict[nn.Module, Status] = {module: unmatched for module in names if isinstance(module, Projection)}
    for module in names:
        for layer, reason in _reasons(module, names):
            if status.get(layer) != _FUSED:
                status[layer] = Status(not reason, reason)
    for module in names:
        status |= {layer: Status(True, note) for layer, note in _parted_norms(module, names) if status[layer].fused}
    return status
