"""peft's LoRA around a float8 layer. While one plain adapter is active, it runs inside that layer's stage.

peft's module stays in place, and each call reads its parameters and switches anew.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.nn.handover import Handover, Skipped, collect
from fp8func.nn.obstacles import CHANGED, UNEXAMINED, Obstacle, disturbance, hook_on
from fp8func.nn.patch import Patch, is_free
from fp8func.nn.projection import projection_in, run_together, shared_output, why_apart
from fp8func.stages.call import Adapter, Adapters, Call

# All that the forward method of peft's `lora.Linear` reads, from 0.16 to 0.22. One that reads more is left alone.
_KNOWN_NAMES = {
    "VARIANT_KWARG_KEYS", "_cast_input_dtype", "_check_forward_args", "_mixed_batch_forward", "active_adapters",
    "base_layer", "disable_adapters", "dtype", "forward", "keys", "lora_A", "lora_B", "lora_dropout", "lora_variant",
    "merged", "pop", "scaling", "to", "unmerge", "weight",
}  # fmt: skip
_NOT_PLAIN = "the adapter of {} has dropout or a bias, or is a variant such as DoRA"
_NOT_LORA = "{} is not peft's LoRA as it is, or was added after fuse and then compiled"


def _is_identity(dropout: nn.Module) -> bool:
    return type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))


def _matrix(linear: nn.Module) -> Any:
    """The weight of a plain layer without a bias; None for any other."""
    if type(linear) is not nn.Linear:
        return None
    parameters = compat.own_tensors(linear)[0]
    if "weight" in parameters and "bias" in parameters:  # a tenth of the cost of getattr
        weight, bias = parameters["weight"], parameters["bias"]
    else:
        weight, bias = linear.weight, linear.bias
    return weight if bias is None and probe.is_tokens(weight) and weight.dtype is not torch.float64 else None


def _pending_unmerge(*modules: nn.Module) -> Obstacle | None:
    """An adapter of any kind that is merged and then disabled writes to its layer's weight when it is next called."""
    for module in modules:
        if getattr(module, "disable_adapters", False) and getattr(module, "merged", False):
            return Obstacle("{} has yet to unmerge its adapter", module)
    return None


def _active(module: Any) -> Adapter | Obstacle | None:
    """What peft's module would add to its layer's output now; None for nothing."""
    if module.disable_adapters or module.merged:
        return _pending_unmerge(module)
    parts = compat.children(module)
    firsts = compat.children(parts["lora_A"])
    names = [name for name in module.active_adapters if name in firsts]
    if len(names) != 1:
        return Obstacle("{} has several active adapters", module) if names else None
    name = names[0]
    first, second = firsts[name], compat.children(parts["lora_B"])[name]
    dropout, scaling = compat.children(parts["lora_dropout"])[name], module.scaling[name]
    if (obstacle := disturbance(first, second, dropout)) is not None:
        return obstacle
    a, b = _matrix(first), _matrix(second)
    if a is None or b is None or name in module.lora_variant or not _is_identity(dropout):
        return Obstacle(_NOT_PLAIN, module)
    return Adapter(a, b, float(scaling)) if isinstance(scaling, int | float) else Obstacle(_NOT_PLAIN, module)


class FusedAdapter(Patch):
    @property
    def layers(self) -> tuple[nn.Module, ...]:
        return (compat.children(self.module)["base_layer"],)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, layer = probe.only_input(args, kwargs), compat.children(module)["base_layer"]
        if type(x) is Skipped:
            return collect(x.outputs, layer)
        adapter = _active(module) if probe.is_tokens(x) else Obstacle(UNEXAMINED, module)
        obstacle = adapter if isinstance(adapter, Obstacle) else why_apart(layer)
        self.report(obstacle)
        if obstacle is not None or not isinstance(adapter, Adapter):
            return self.examined(module, *args, **kwargs)
        if hasattr(x, "fp8_handover") and (output := shared_output(module, x, adapter)) is not None:
            return output
        return run_together((layer,), Call(x, (), adapters=(adapter,)))[0]


def find_adapter(module: nn.Module) -> FusedAdapter | None:
    kind: Any = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    if type(module) is not kind or projection_in(module) is None:
        return None
    is_known = kind.forward.__globals__["__name__"] == kind.__module__
    return FusedAdapter(module) if is_known and set(kind.forward.__code__.co_names) <= _KNOWN_NAMES else None


def adopt(module: nn.Module) -> None:
    """Patch an adapter that was added after `fuse`. Compiled code cannot."""
    if "fp8_patch" in module.__dict__ or torch.compiler.is_compiling():
        return
    if is_free(module) and (patch := find_adapter(module)) is not None:
        patch.install()


def _is_lora(module: nn.Module) -> bool:
    adopt(module)
    patch = module.__dict__.get("fp8_patch")
    return isinstance(patch, FusedAdapter) and patch.is_in_place()


def _adapter_of(caller: Any, layer: Any) -> Adapter | Obstacle | None:
    """What calling `caller` adds to the layer's output."""
    if caller is layer:
        return None
    obstacle = hook_on(caller) if _is_lora(caller) else Obstacle(_NOT_LORA, caller)
    return _active(caller) if obstacle is None else obstacle


def adapters_of(callers: Sequence[Any], layers: Sequence[nn.Module]) -> Adapters | Obstacle:
    """The adapters of one call that stands for calling all `callers`. Each is its layer, or a module around that."""
    adapters: list[Any] = [_adapter_of(caller, layer) for caller, layer in zip(callers, layers, strict=True)]
    for adapter in adapters:
        if isinstance(adapter, Obstacle):
            return adapter
    obstacle = why_apart(*layers)
    if obstacle is not None:
        return obstacle
    return tuple(adapters) if any([adapter is not None for adapter in adapters]) else ()


def note_for(module: nn.Module, readers: tuple[Any, ...]) -> Handover | Obstacle:
    """The note for this module's layers that read one input. A LoRA that is not plain runs by itself, around its layer.

    A layer inside any other module stays out. That module may lend it another weight for the length of its own call,
    as peft's does for `target_parameters`.
    """
    children = [child for child in compat.children(module).values() if child is not None]
    wrappers = [child for child in children if "base_layer" in compat.children(child)]
    # A hook on an adapter could write to the input unseen, as one on a reader could.
    if (obstacle := why_apart(*readers) or hook_on(*wrappers) or _pending_unmerge(*wrappers)) is not None:
        return obstacle
    members: list[tuple[Any, Any, Adapter | None]] = []
    for reader in readers:
        around = [wrapper for wrapper in wrappers if compat.children(wrapper)["base_layer"] is reader]
        if not around and reader in children:
            members.append((reader, reader, None))
        elif len(around) == 1 and _is_lora(around[0]):
            adapter = _active(around[0])
            members.append((reader, around[0], adapter) if isinstance(adapter, Adapter) else (reader, reader, None))
        elif around:
            obstacle = Obstacle(_NOT_LORA, around[0])
        else:
            obstacle = Obstacle(CHANGED, module)
    if obstacle is not None and len(members) < 2:
        return obstacle
    layers, callers, adapters = zip(*members, strict=True) if members else ((), (), ())
    return Handover(layers, callers, adapters)
