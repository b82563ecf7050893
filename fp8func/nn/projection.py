"""What trainable and frozen float8 layers have in common, and how several of them run as one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.functional.linear import apply, layer_of
from fp8func.nn.bases import CONV1D, find_base
from fp8func.nn.handover import Skipped, collect, handover_of
from fp8func.nn.obstacles import Obstacle, disturbance
from fp8func.nn.record import Record, record
from fp8func.nn.reuse import KeptCast, may_reuse, with_kept_casts
from fp8func.ops import required
from fp8func.recipe import Recipe
from fp8func.runtime.run import is_one_stage, run, run_planned
from fp8func.stages.call import Adapter, Call, Layer

ALONE, FUSED, COMPOSED = "alone", "fused", "composed"  # the last is a fused call that had to run as plain layers


def features_of(layer: Any) -> tuple[int, int]:
    """The numbers of output and of input features of a linear layer or a `Conv1D`.

    They come from its attributes, since its weight may be sharded or flattened. But peft swaps those two attributes on
    a head that it ties to a saved embedding, and then the weight's shape decides.
    """
    if find_base(type(layer), CONV1D):
        return layer.nf, layer.nx
    declared = layer.out_features, layer.in_features
    weight = compat.own_tensors(layer)[0].get("weight")
    is_swapped = weight is not None and not nn.parameter.is_lazy(weight) and weight.shape == declared[::-1]
    return declared[::-1] if is_swapped else declared


class Projection(nn.Module):
    """A module that stands for one `Layer`."""

    recipe: Recipe
    fp8_transposed = False  # the weight is (in, out), as in transformers' Conv1D
    fp8_slot: Any = None
    fp8_record: Record
    fp8_kept: KeptCast | None = None  # with `reuse_weights`

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"fp8_record": Record()} | state)  # an earlier release's pickle has none

    @property
    def fp8_features(self) -> tuple[int, int]:
        """The numbers of its output features and of its input features."""
        return features_of(self)

    def fp8_own(self) -> Layer:
        """This layer's share of a call, with its parameters and buffers just as they are."""
        raise NotImplementedError

    def fp8_with_kept_cast(self) -> Layer | None:
        """A shortcut for `fp8_own` and then `with_kept_casts`, if the kept cast is current; otherwise None."""
        return None

    def fp8_checked(self, layer: Layer) -> Layer:
        """`layer`, after mending any of this module's buffers that are damaged."""
        return layer

    def fp8_recording(self, layer: Layer) -> Layer:
        """`layer` in the form whose forward pass gives a renewed state."""
        return layer

    def fp8_alone(self, x: Tensor) -> Tensor:
        return run_together((self,), Call(x, ()))[0]

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Skipped:
            return collect(input.outputs, self)
        if hasattr(input, "fp8_handover") and (output := shared_output(self, input)) is not None:
            return output
        return self.fp8_alone(input)


def projection_in(child: Any) -> Projection | None:
    """A child that is a float8 layer, or the one inside a peft adapter."""
    layer = child if isinstance(child, Projection) else getattr(child, "base_layer", None)
    return layer if isinstance(layer, Projection) else None


def is_untouched(*modules: nn.Module) -> bool:
    return disturbance(*modules) is None


def why_apart(*layers: Any, last: nn.Module | None = None) -> Obstacle | None:
    """None if these layers can run in one call, without being called themselves, and nothing is lost."""
    for layer in layers:
        if not isinstance(layer, Projection) or type(layer).forward is not Projection.forward:
            return Obstacle("{} is not a plain float8 layer", layer)
        if (layer.fp8_slot is None) != (layers[0].fp8_slot is None):
            return Obstacle("functional_call has a state for only some of the layers beside {}", layer)
    return disturbance(*layers, last=last)


def can_join(*layers: Any) -> bool:
    return why_apart(*layers) is None


def _is_same(first: Adapter | None, second: Adapter | None) -> bool:
    if first is None or second is None:
        return first is None and second is None
    return first.a is second.a and first.b is second.b and first.scaling == second.scaling


def shared_output(caller: nn.Module, x: Any, adapter: Adapter | None = None) -> Tensor | None:
    """The first of a tensor's readers runs them all, and each collects its own output."""
    if (note := handover_of(x)) is None:
        return None
    if not any([each is caller and _is_same(note.adapters[i], adapter) for i, each in enumerate(note.callers)]):
        return None
    if note.outputs is None:
        adapters = note.adapters if any([each is not None for each in note.adapters]) else ()
        note.outputs = list(zip(note.callers, run_together(note.readers, Call(x, (), adapters=adapters)), strict=True))
    return collect(note.outputs, caller)


def _without_backward(modules: Sequence[Projection], call: Call) -> list[bool]:
    """Which layers are frozen in a step of training, with nothing before them that trains.

    No backward pass will bring their amaxes. Evaluation, which is `no_grad` in `eval` mode, must record nothing.
    """
    grad, flags = torch.is_grad_enabled(), []
    norm_trains = any([vector is not None and vector.requires_grad for vector in (call.gain, call.shift)])
    flows = grad and (getattr(call.x, "requires_grad", True) or norm_trains)
    trained = grad and any([each.a.requires_grad or each.b.requires_grad for each in call.adapters[:-1] if each])
    for module, layer in zip(modules, call.layers, strict=True):
        trains = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
        follows = trained and bool(call.activation) and layer is call.layers[-1]
        flags.append(layer.probe is not None and not (flows or trains or follows) and (grad or module.training))
        trained = trained or (grad and trains)
    return flags


def _recording(modules: Sequence[Projection], flags: list[bool], call: Call) -> Call:
    layers = [modules[i].fp8_recording(layer) if flags[i] else layer for i, layer in enumerate(call.layers)]
    return call._replace(layers=tuple(layers))


def _is_alone(call: Call) -> bool:
    has_extras = call.gain is not None or call.norm != "" or call.loss is not None or len(call.adapters) > 0
    return len(call.layers) == 1 and not has_extras


def _record_call(modules: Sequence[Projection], call: Call) -> None:
    records = [module.fp8_record for module in modules]
    if torch.compiler.is_compiling():
        record(records, "was_compiled", True)
    record(records, "ran", ALONE if _is_alone(call) else FUSED if is_one_stage(call) else COMPOSED)


def _run_by_plan(modules: Sequence[Projection], call: Call) -> Sequence[Tensor] | None:
    """The outputs of a call that renews no state, if a plan serves it; otherwise None."""
    if (outcome := run_planned(call)) is None:
        return None
    how = FUSED if len(modules) > 1 or not _is_alone(call) else ALONE
    for module in modules:
        module.fp8_record.ran = how
    return outcome[0]


def _run_with_kept_casts(modules: Sequence[Projection], start: Call) -> Sequence[Tensor] | None:
    """A shortcut for the usual call with `reuse_weights`, in which every cast is current; None for any other."""
    first = modules[0]
    if not (may_reuse(first, start) and first.fp8_slot is None and getattr(start.x, "requires_grad", False)):
        return None
    layers = []
    for module in modules:
        if (layer := module.fp8_with_kept_cast()) is None:
            return None
        layers.append(layer)
    return _run_by_plan(modules, Call._make((start.x, tuple(layers)) + start[2:]))


def run_together(modules: Sequence[Projection], start: Call) -> Sequence[Tensor]:
    """The outputs of a call that has these modules as its layers, and all else from `start`."""
    if modules[0].fp8_kept is not None and (outputs := _run_with_kept_casts(modules, start)) is not None:
        return outputs
    return run_modules(modules, Call(start.x, tuple([module.fp8_own() for module in modules]), *start[2:]))


def run_modules(modules: Sequence[Projection], call: Call) -> Sequence[Tensor]:
    """The outputs of a call whose layers stand for these modules."""
    if modules[0].fp8_slot is not None:  # inside `functional_call`
        slots = [module.fp8_slot for module in modules]
        layers = tuple([layer_of(layer.weight, layer.bias, slots[i][0], True) for i, layer in enumerate(call.layers)])
        outputs, states = apply(call._replace(layers=layers), [slot[0] for slot in slots])
        for slot, state in zip(slots, states, strict=True):
            slot[0] = state
        _record_call(modules, call)
        return outputs
    has_backward = torch.is_grad_enabled() and getattr(call.x, "requires_grad", False)
    flags = [False] * len(modules) if has_backward else _without_backward(modules, call)
    if True not in flags:
        if modules[0].fp8_kept is not None and may_reuse(modules[0], call):
            call = with_kept_casts(modules, call)
        if (planned := _run_by_plan(modules, call)) is not None:
            return planned
    if True in flags and (call.layers[0].weight.is_meta or not compat.is_outermost()):
        flags = [False] * len(flags)
    if True not in flags or (outcome := run_planned(final := _recording(modules, flags, call))) is None:
        checked = [module.fp8_checked(layer) for module, layer in zip(modules, call.layers, strict=True)]
        outcome = run(final := _recording(modules, flags, call._replace(layers=tuple(checked))))
    outputs, renewed = outcome
    _record_call(modules, final)
    for layer, new in zip(final.layers, renewed, strict=True):
        for before, after in ((layer.state.input, new.input), (layer.state.weight, new.weight)):
            if after is not None:  # only the history, which no cast reads: the scales wait for the update
                required(before.history).copy_(required(after.history))
    return outputs
