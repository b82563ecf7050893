"""Which layers ran fused in the last step, and what stopped the others. It only gathers what the calls recorded."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fp8func.fusion.head import FusedLoss
from fp8func.fusion.pairs import FusedPairs, Pair
from fp8func.nn import idle, record
from fp8func.nn.experts import Float8Experts, fused_activation
from fp8func.nn.fused import RMSNormLinear, SwiGLUMLP
from fp8func.nn.grouped import GroupedLinear
from fp8func.nn.obstacles import Obstacle
from fp8func.nn.patch import Reporter, has_foreign_forward
from fp8func.nn.projection import COMPOSED, FUSED, Projection
from fp8func.nn.torchtitan import TitanExperts

_UNRECORDED = "compiled code recorded no call from inside its checkpoint, so this is only what fuse has found"
_NO_STAGE = (
    "its group fits no one stage, as with different recipes, high_precision or higher_order, "
    "or if its input needs no gradient and only some of its layers train or have an adapter"
)


class Status(NamedTuple):
    fused: bool
    reason: str  # why not; or, if it is fused, what still runs apart
    is_bypassed: bool = False  # whether the last step did not call the layer, though it may have read its weight


def _reporters(model: nn.Module) -> Iterator[Reporter]:
    """The model's patches and pairs, with those of children before their parent's."""
    for module in reversed(list(model.modules())):
        if (patch := vars(module).get("fp8_patch")) is not None:
            yield from patch.pairs if isinstance(patch, FusedPairs) else [patch]


def float8_layers_of(module: nn.Module) -> tuple[Any, ...]:
    """The layers that hold a module's states: its stacks of experts, or itself. None do if it is not converted."""
    if isinstance(module, Float8Experts):
        return module.fp8_stacks
    return (module,) if isinstance(module, Projection) else ()


class _Survey:
    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        layers = [module for module in self.names if isinstance(module, Projection)]
        is_prepared = any(getattr(layer, "fp8_clock", None) is not None for layer in layers)
        self.was_fused = is_prepared or any("fp8_patch" in vars(module) for module in self.names)
        self.has_run = any(map(idle.last_run, layers))
        self.has_gaps = record.may_have_gaps(model)
        missing = [layer for layer in layers if not idle.last_run(layer)]
        self.bypassed = idle.bypassed_layers(model, missing) if self.has_run else {}
        self.reporters: dict[nn.Module, list[Reporter]] = {}
        for reporter in _reporters(model):
            for layer in reporter.layers:
                self.reporters.setdefault(getattr(layer, "base_layer", layer), []).append(reporter)
        own = [module for module in self.names if isinstance(module, RMSNormLinear | SwiGLUMLP)]
        self.in_own_modules = {child for module in own for child in module.children()}

    def text(self, reason: Obstacle | str) -> str:
        return reason if isinstance(reason, str) else reason.reason.format(self.names.get(reason.module, "a module"))

    def is_found(self, module: nn.Module) -> bool:
        if isinstance(module, GroupedLinear | TitanExperts):
            return False
        if isinstance(module, Float8Experts):
            return bool(fused_activation(module))
        return module in self.reporters or module in self.in_own_modules

    def why_alone(self, module: nn.Module) -> str:
        if isinstance(module, GroupedLinear | TitanExperts):
            return "a GroupedLinear always runs by itself"
        if reasons := [each.reason for each in self.reporters.get(module, ()) if each.reason]:
            return self.text(reasons[0])
        if isinstance(module, Float8Experts):
            return "they have an activation or a norm of their own"
        if self.is_found(module):
            return "it was called apart from its group, or on another input"
        return "fuse found nothing to join it with" if self.was_fused else "call fuse, if you have not yet"

    def of_layer(self, module: nn.Module) -> Status:
        layer = float8_layers_of(module)[0]
        how = idle.last_run(layer)
        if layer in self.bypassed:
            return Status(False, f"another library has replaced the forward method of {self.bypassed[layer]}", True)
        if not how and self.has_run and not self.has_gaps:
            return Status(False, "it did not run in the last step", True)
        if not how and self.has_gaps:
            return Status(self.is_found(module), _UNRECORDED)
        if how == COMPOSED:
            return Status(False, _NO_STAGE)
        is_fused = how == FUSED if how else self.is_found(module)
        if not is_fused:
            return Status(False, self.why_alone(module))
        stopped = [each for each in self.reporters.get(module, ()) if each.reason]
        if pairs := [each for each in stopped if isinstance(each, Pair)]:
            return Status(True, f"{self.text(pairs[0].reason)}, so no norm is fused with it")
        return Status(True, self.text(stopped[0].reason) if stopped else "")

    def of_head(self, head: nn.Module, patch: FusedLoss) -> Status:
        if has_foreign_forward(patch.module):
            reason = f"another library has replaced the forward method of {self.names[patch.module]}"
            return Status(False, reason, head in self.bypassed)
        under_trl = head.fp8_record.under_trl if isinstance(head, Projection) else ""
        if under_trl == record.OUR_LOSS:
            return Status(True, "")
        if under_trl == record.BYPASSED:
            return Status(False, "TRL computed its gradients itself", True)
        if patch.reason is None and self.has_run and not self.has_gaps:
            is_idle = isinstance(head, Projection) and not idle.last_run(head)
            return Status(False, "the model's own forward method did not run", is_idle)
        return Status(not patch.reason, patch.reason or "")


def fusion_status(model: nn.Module) -> dict[nn.Module, Status]:
    """The status of each float8 layer, module of experts and head. Before any call, it is what `fuse` has found."""
    survey = _Survey(model)
    status = {module: survey.of_layer(module) for module in survey.names if float8_layers_of(module)}
    for layer, reporters in survey.reporters.items():
        if isinstance(reporters[-1], FusedLoss):
            status[layer] = survey.of_head(layer, reporters[-1])
    return status
