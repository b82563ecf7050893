"""Run a call: check it, find its stage, and hand both to autograd."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat, tracing
from fp8func.compat import patches
from fp8func.ops import Source, required, targets
from fp8func.ops.casts.producers import PRODUCERS, clamped
from fp8func.ops.casts.producers.activated import activate, split
from fp8func.ops.casts.producers.softmax import capped
from fp8func.runtime import checks, compiled, eager, general, literals, passes
from fp8func.runtime.options import has_stage, options_for, stage_for
from fp8func.runtime.parallel import refuse_dtensors
from fp8func.stages.call import Call, Layer, Renewed
from fp8func.stages.experts import weighted_sum
from fp8func.stages.stage import Stage

Outcome = tuple[Sequence[Tensor], Sequence[Renewed]]


def _plan_key(call: Call) -> tuple[Hashable, ...]:
    """The modes that a plan depends on, and enough about the call that few plans share a key."""
    first = call.layers[0]
    modes = torch.is_grad_enabled(), checks.autocast_dtype(call.x), compat.has_saved_tensor_hooks()
    return modes, first.weight.shape, first.recipe, len(call.layers)


def run_planned(call: Call) -> Outcome | None:
    """The outcome of a call that a plan serves, and so needs no checks; None for any other."""
    if not (compat.is_eager() and isinstance(call.x, Tensor) and isinstance(call.layers[0].weight, Tensor)):
        return None
    if (found := tracing.find(_plan_key(call), (call,))) is None:
        return None
    plan, arguments = found
    return None if plan.run is None else eager.run_eager(plan.note, call, plan.run, arguments)


def run(call: Call) -> Outcome:
    """The outputs, and what each layer's forward pass recorded."""
    if (outcome := run_planned(call)) is not None:
        return outcome
    if isinstance(call.x, Tensor) and call.x.is_nested:
        return _run_nested(call)
    dtype, autocast = checks.call(call), checks.autocast_dtype(call.x) is not None
    if torch.compiler.is_compiling():
        return _run_traced(literals.untyped(call), dtype, autocast, compat.is_outermost())
    return _run_checked(call, dtype, autocast, False)


# Opaque to Dynamo, which would otherwise ignore the custom backward pass under torch.func.grad.
@torch.compiler.allow_in_graph
def _run_traced(call: Any, dtype: torch.dtype, autocast: bool, outermost: bool) -> Outcome:
    patches.patch_partitioner()
    return _run_checked(literals.typed(call), dtype, autocast, True, outermost)


def is_one_stage(call: Call) -> bool:
    """Whether `run` gives a valid call to one stage, and does not compose it of plain layers."""
    if call.x.is_nested:
        return True
    if torch.compiler.is_compiling():
        return bool(_count_stages(literals.untyped(call)).shape[0])
    return has_stage(call, options_for(call, call.x.dtype, False, False))


# Dynamo cannot trace the answer, but it can read a result's size.
@torch.compiler.allow_in_graph
def _count_stages(untyped: Any) -> Tensor:
    call = literals.typed(untyped)
    return torch.empty(int(has_stage(call, options_for(call, call.x.dtype, False, True))))


def _run_checked(call: Call, dtype: torch.dtype, autocast: bool, compiling: bool, outermost: bool = False) -> Outcome:
    refuse_dtensors(call)
    options = options_for(call, dtype, autocast, compiling)
    if not has_stage(call, options):

        def one(x: Tensor, layer: Layer) -> tuple[Tensor, Renewed]:
            (y,), (renewed,) = _run_checked(Call(x, (layer,), route=call.route), dtype, autocast, compiling, outermost)
            return y, renewed

        return compose(call, one)
    stage = stage_for(options)
    if not (compiling or options.exact or compat.in_transform()) and compat.has_memory(call.x):
        return _run_eager(stage, call)
    pairs = zip(call.layers, options.layers, strict=True)
    call = call._replace(layers=tuple(layer if each.probed else layer._replace(probe=None) for layer, each in pairs))
    return general.run_general(compiled.for_compiler(stage, call, outermost) if compiling else stage, call)


def _trace_forward(stage: Stage[Any], call: Call) -> passes.Forward:
    """The forward pass on symbols. Its plan must serve only calls that pass the same checks with the same options."""
    tracing.pin((call.layers, call.adapters, call.loss, call.scatter))
    tracing.pin((call.x.shape[-1], None if call.route else call.gain, call.shift))
    tracing.pin_requires_grad(general.flatten(call))
    # A module's damaged buffer is no error: it is mended by the first call that reads it, or else by the update.
    tracing.ignore_if_unused([layer.state for layer in call.layers if layer.module])
    if call.route is not None:
        call.route.is_shared(call.x)
    return passes.forward(stage, call, compat.has_saved_tensor_hooks())


def _run_eager(stage: Stage[Any], call: Call) -> Outcome:
    """Run a stage by a plan, unless a dispatch mode is watching, or a tensor has no memory of its own."""
    if compat.is_eager():
        key, trace = _plan_key(call), functools.partial(_trace_forward, stage)
        plan, arguments = tracing.find(key, (call,)) or tracing.make_plan(key, trace, {"call": call}, stage)
        if plan.run is not None:
            return eager.run_eager(stage, call, plan.run, arguments)
    return eager.run_eager(stage, call, passes.forward, (stage, call, compat.has_saved_tensor_hooks()))


def compose(call: Call, one: Callable[[Tensor, Layer], tuple[Tensor, Renewed]]) -> Outcome:
    """Run a call as torch's operators and plain layers, each by `one`. This defines what a fused call means."""
    x, layers = call.x, call.layers
    if (norm := PRODUCERS[call.producer].unfused) is not None:
        x = norm(call.source(), call.eps)

    def adapted(x: Tensor, i: int) -> tuple[Tensor, Renewed]:
        y, renewed = one(x, layers[i])
        if call.adapters and (adapter := call.adapters[i]) is not None:
            y = (y + F.linear(F.linear(x.to(adapter.a.dtype), adapter.a), adapter.b) * adapter.scaling).to(y.dtype)
        return y, renewed

    results = [adapted(x, i) for i in range(len(layers) - bool(call.activation))]
    outputs, renewed = [y for y, _ in results], [each for _, each in results]
    if call.loss is not None:
        options: Any = {"ignore_index": call.loss.ignore_index, "label_smoothing": call.loss.smoothing}
        logits = capped(outputs[0][..., : call.loss.classes], call.loss.cap)
        losses = F.cross_entropy(logits, required(call.target), reduction="none", **options)
        if call.loss.z_loss:
            lse = torch.where(required(call.target) != call.loss.ignore_index, logits.logsumexp(-1), 0.0)
            losses = losses + call.loss.z_loss * lse.square()
        losses = losses.sum(0, keepdim=True) if call.loss.summed else losses
        if call.loss.mean:
            losses = losses / targets.count(required(call.target), call.loss.ignore_index, True)[0]
        return [losses[:, None]], renewed
    if not call.activation:
        return outputs, renewed
    source = Source(outputs[0], up=outputs[1] if outputs[1:] else None)
    source = split(source, call.merged, call.gate_last) if call.limit is None else clamped.split(source, call.limit)
    y, last = adapted(activate(source, call.activation), -1)
    return [y if call.route is None else weighted_sum(y, required(call.gain), call.route)], [*renewed, last]


def _run_nested(call: Call) -> Outcome:
    """All the sequences of a nested tensor are one matrix of tokens."""
    x: Any = call.x
    if x.layout != torch.jagged:
        parts = x.unbind()
        outputs, renewed = run(call._replace(x=torch.cat(parts)))
        return [torch.nested.as_nested_tensor(list(y.split(list(map(len, parts))))) for y in outputs], renewed
    if x.lengths() is not None:
        raise ValueError("this jagged input has holes, whose values would enter the scale; pass x.contiguous()")
    outputs, renewed = run(call._replace(x=x.values()))
    return [compat.jagged_like(x, y) for y in outputs], renewed
