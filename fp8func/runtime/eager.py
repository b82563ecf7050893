"""The one autograd Function of eager code. Its `ctx` style costs little host time, but no transform accepts it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import compat, tracing
from fp8func.runtime import general, passes
from fp8func.runtime.general import Flat, unflatten
from fp8func.runtime.options import stage_for
from fp8func.runtime.passes import Forward, Pending
from fp8func.runtime.totals import weight_totals
from fp8func.stages.call import AdapterGrads, Call, Renewed
from fp8func.stages.stage import Stage

_grad_of = operator.attrgetter("grad")
_SUMMED = (
    "before torch 2.14, zero-bubble schedules add up the gradients of layers that share an input; "
    "upgrade torch, or use another schedule, or leave out fuse"
)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[Any], *_: Tensor | None) -> tuple[Tensor, ...]:
        """`box` brings in the pass and its arguments, and takes out the renewed states. Autograd ignores a list."""
        run, arguments = box
        outputs, box[1], shown, ctx.pending = run(*arguments)
        ctx.is_first = True  # no backward pass has run yet
        ctx.save_for_backward(*shown)
        ctx.set_materialize_grads(False)
        return outputs  # the token is last, since torch 2.11's pipeline schedules take the first for the only one

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        saved, pending, is_first = ctx.saved_tensors, ctx.pending, ctx.is_first
        is_last = not compat.keeps_graph()
        ctx.pending, ctx.is_first = None if is_last else pending, False
        form, grads = pending.backward, cotangents[:-1]
        if pending.probes:  # amaxes bypass autograd, so it does not run the hook by which a `Clock` learns of the pass
            compat.run_accumulation_hooks(pending.probes[0])
        shown = saved[form.first_shown :]
        # Zero-bubble pipelines ask for the inputs' gradients first, and for the weights' later.
        stage = form.stage if is_first and is_last else _narrowed(ctx, form.stage, grads, is_first)
        is_first_order = cotangents[-1] is None and not torch.is_grad_enabled()
        if stage is form.stage and is_first_order and grads[0] is not None and compat.is_eager():
            totals = weight_totals(ctx, form.weight_edges) if form.weight_edges else []
            arguments = grads, shown, pending.held, tuple(map(_grad_of, pending.probes)), totals
            found = tracing.find((passes.backward, form), arguments)
            if found is not None and (run := found[0].run) is not None:  # its `match` has tested the gradients
                return run(*found[1])
            if compat.is_plain(*grads):
                return (passes.planned_backward if form.is_planned else passes.backward)(form, *arguments)
        reports = (is_first or stage is form.stage) and not compat.in_transform()
        flat = _general_backward(stage, pending, cotangents, saved[0], shown, reports)
        return flat or (None,) * len(ctx.needs_input_grad)


_apply = compat.eager_apply(_Eager)
compat.note_post_hooks(_Eager)


def run_eager(
    stage: Stage[Any], call: Call, run: Callable[..., Forward], arguments: tuple[Any, ...]
) -> tuple[Sequence[Tensor], Sequence[Renewed]]:
    """`run(*arguments)` is the stage's forward pass on this call."""
    if not stage.differentiable:
        return run(*arguments)[:2]
    box: list[Any] = [run, arguments]
    inputs = [box, call.x, call.gain, call.shift]
    for layer in call.layers:
        inputs += (layer.weight, layer.bias, None if layer.module else layer.probe)
    for adapter in call.adapters:
        inputs += (None, None) if adapter is None else adapter[:2]
    return _apply(*inputs)[:-1], box[1]


def _general_backward(
    stage: Stage[Any], pending: Pending, cotangents: Flat, token: Tensor, shown: Sequence[Tensor], reports: bool
) -> Flat | None:
    saved, shape = pending.backward.saving.unpack(shown, pending.held), pending.shape
    gradients = general.gradients(stage, cotangents[:-1], cotangents[-1], token, saved, shape)
    if gradients is None:
        return None
    if gradients.x is not None and len(shape) != 2:
        gradients = gradients._replace(x=gradients.x.view(*shape[:-1], gradients.x.shape[1]))
    return passes.report(pending.backward, gradients, [probe.grad if reports else None for probe in pending.probes])


def _narrowed(ctx: Any, stage: Stage[Any], grads: Sequence[Tensor | None], is_first: bool) -> Stage[Any]:
    """The stage for just the gradients that this backward pass will use."""
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    flags = [needed and compat.will_run(next(nodes)) for needed in ctx.needs_input_grad[1:]]
    wanted = unflatten(flags, len(stage.options.layers))
    adapters = wanted.adapters or [AdapterGrads()] * len(wanted.layers)
    layers = tuple(
        layer._replace(grad_weight=bool(own.weight), grad_bias=bool(own.bias), grad_a=bool(a), grad_b=bool(b))
        for layer, own, (a, b) in zip(stage.options.layers, wanted.layers, adapters, strict=True)
    )
    options = stage.options._replace(layers=layers, grad_input=bool(wanted.x or wanted.gain or wanted.shift))
    if options == stage.options or not options.differentiable:
        return stage
    # A pass for the weights alone may ask about layers whose outputs it gives no gradient for.
    lacks_grad = any(grad is None and layer.trains for grad, layer in zip(grads, layers, strict=False))
    if not is_first and len(grads) > 1 and lacks_grad and not options.grad_input and torch.__version__ < "2.14":
        raise NotImplementedError(_SUMMED)
    return stage_for(options)
