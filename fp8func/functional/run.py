"""Run a call: check it, find its stage, and hand both to autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat
from fp8func.compat import patches
from fp8func.functional import autograd, checks, plan, whole
from fp8func.functional.call import Call, Layer, Loss, Predictions, Renewed
from fp8func.functional.routed import weighted_sum
from fp8func.ops import Float8, Operand, Route, Scales, Source, need
from fp8func.ops.producers.activated import activate, split
from fp8func.ops.producers.softmax import capped

Outcome = tuple[Sequence[Tensor], list[Renewed]]
_NAMED: tuple[Any, ...] = (Call, Layer, Loss, Predictions, Scales, Operand, Float8, Source, Route)
_TYPES = {"tuple": tuple} | {kind.__name__: kind._make for kind in _NAMED}


def run_known(call: Call) -> Outcome | None:
    """The outcome of a call that looks like an earlier one, and so needs no checks; None for any other."""
    stage = None if torch.compiler.is_compiling() else plan.DIRECT.get(plan.signature(call))
    return None if stage is None else autograd.run_eager(stage, call)


def run(call: Call) -> Outcome:
    """The outputs, and what each layer's forward pass recorded."""
    if (outcome := run_known(call)) is not None:
        return outcome
    if isinstance(call.x, Tensor) and call.x.is_nested:
        return _run_nested(call)
    dtype, autocast = checks.call(call), checks.autocast_dtype(call.x) is not None
    if torch.compiler.is_compiling():
        return _run_traced(_untyped(call), dtype, autocast, compat.is_outermost())
    return _run_checked(call, dtype, autocast, False)


def _untyped(node: Any) -> Any:
    """Plain tuples of tensors and literals. Named ones would be nodes of the graph, at which DDP cannot split it."""
    if isinstance(node, tuple):
        return ("tuple" if type(node) is tuple else type(node).__name__, *[_untyped(each) for each in node])
    return compat.concrete(node) if isinstance(node, int | float) else node  # no cache key may hold a symbolic value


def _typed(node: Any) -> Any:
    return _TYPES[node[0]](map(_typed, node[1:])) if isinstance(node, tuple) else node


# Opaque to Dynamo, which would otherwise ignore the custom backward pass under torch.func.grad.
@torch.compiler.allow_in_graph
def _run_traced(call: Any, dtype: torch.dtype, autocast: bool, outermost: bool) -> Outcome:
    patches.patch_partitioner()
    return _run_checked(_typed(call), dtype, autocast, True, outermost)


def _run_checked(call: Call, dtype: torch.dtype, autocast: bool, compiling: bool, outermost: bool = False) -> Outcome:
    options = plan.options_for(call, dtype, autocast, compiling)
    if not plan.has_stage(call, options):

        def one(x: Tensor, layer: Layer) -> tuple[Tensor, Renewed]:
            (y,), (renewed,) = _run_checked(Call(x, (layer,), route=call.route), dtype, autocast, compiling, outermost)
            return y, renewed

        return compose(call, one)
    if not (compiling or options.exact or compat.in_transform()) and compat.has_memory(call.x):
        return autograd.run_eager(plan.direct(plan.signature(call), call, options), call)
    pairs = zip(call.layers, options.layers, strict=True)
    layers = tuple(layer if own.probed else layer._replace(probe=None) for layer, own in pairs)
    stage, call = plan.dispatched(options), call._replace(layers=layers)
    return autograd.run_general(whole.Whole(stage) if outermost and whole.takes(call, options) else stage, call)


def compose(call: Call, one: Callable[[Tensor, Layer], tuple[Tensor, Renewed]]) -> Outcome:
    """What a call means, given how `one` plain layer runs."""
    x, layers = call.x, call.layers
    if call.gain is not None and call.route is None:
        x = F.rms_norm(x, x.shape[-1:], call.gain, call.eps).to(x.dtype)
    results = [one(x, layer) for layer in (layers[:-1] if call.activation else layers)]
    outputs, renewed = [y for y, _ in results], [each for _, each in results]
    if call.loss is not None:
        options: Any = {"ignore_index": call.loss.ignore_index, "label_smoothing": call.loss.smoothing}
        losses = F.cross_entropy(capped(outputs[0], call.loss.cap), need(call.target), reduction="none", **options)
        losses = losses.sum(0, keepdim=True) if call.loss.summed else losses
        return [(losses / call.loss.divisor(need(call.target)) if call.loss.mean else losses)[:, None]], renewed
    if not call.activation:
        return outputs, renewed
    source = split(Source(outputs[0], up=outputs[1] if outputs[1:] else None), call.merged)
    y, last = one(activate(source, call.activation), layers[-1])
    return [y if call.route is None else weighted_sum(y, need(call.gain), call.route)], [*renewed, last]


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
