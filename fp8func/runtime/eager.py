"""The one autograd Function of eager code. Its `ctx` style costs little host time, but no transform accepts it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.runtime import general, passes
from fp8func.runtime.general import Flat, flatten, unflatten
from fp8func.runtime.options import stage_for
from fp8func.runtime.passes import Forward, Saving
from fp8func.runtime.totals import weight_total
from fp8func.stages.call import Call, Gradients, Renewed, Trainable
from fp8func.stages.stage import Stage

_SUMMED = (
    "before torch 2.14, zero-bubble schedules add up the gradients of layers that share an input; "
    "upgrade torch, or use another schedule, or leave out fuse"
)


class _Work:
    """What the Function's two passes share, in an object that autograd does not look into."""

    __slots__ = ("arguments", "is_first", "probes", "renewed", "run", "saved", "saving", "shapes", "shown", "x_shape")
    saving: Saving
    saved: list[Any]  # with None for those that autograd holds
    shown: list[int]  # and their positions
    shapes: list[torch.Size]  # of the outputs
    renewed: Any

    def __init__(self, run: Callable[..., Forward], arguments: Any, probes: list[Any], x_shape: torch.Size) -> None:
        self.run, self.arguments = run, arguments
        self.probes = probes  # for each layer, a module's probe or None
        self.x_shape = x_shape
        self.is_first = True  # no backward pass has run yet


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, *_: Tensor | None) -> tuple[Tensor, ...]:
        outputs, work.renewed, saving, saved, token = work.run(*work.arguments)
        work.arguments = None
        work.shown = saving.hooked if compat.has_saved_tensor_hooks() else saving.watched
        ctx.save_for_backward(token, *[saved[i] for i in work.shown])
        for i in work.shown:
            saved[i] = None
        work.saving, work.saved, work.shapes = saving, saved, [y.shape for y in outputs]
        ctx.work = work
        ctx.set_materialize_grads(False)
        return *outputs, token  # torch 2.11's pipeline schedules take the first for the only one

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        token, *shown = ctx.saved_tensors
        work, is_last = ctx.work, not compat.keeps_graph()
        saved = work.saved.copy()
        for i, tensor in zip(work.shown, shown, strict=True):
            saved[i] = tensor
        if is_last:
            ctx.work = None
        stage = work.saving.stage
        if not (work.is_first and is_last):  # as in zero-bubble pipelines, which ask for inputs first and weights later
            stage = _narrowed(ctx, stage, cotangents[:-1], work.is_first)
        reports = work.is_first or stage is work.saving.stage
        work.is_first = False
        if stage is work.saving.stage and _is_ordinary(cotangents):
            gradients = _ordinary_gradients(ctx, work, cotangents[:-1], saved)
        elif (gradients := _general_gradients(stage, work, cotangents, token, saved)) is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *flatten(gradients.x, gradients.gain, _report(gradients.layers, work.probes, reports))


_apply = compat.eager_apply(_Eager)


def run_eager(
    stage: Stage[Any], call: Call, run: Callable[..., Forward], arguments: tuple[Any, ...]
) -> tuple[Sequence[Tensor], list[Renewed]]:
    """`run(*arguments)` is the stage's forward pass on this call."""
    if not stage.differentiable:
        return run(*arguments)[:2]
    layers, probes = call.layers, [None] * len(call.layers)
    inputs = list(flatten(call.x, call.gain, layers))
    for i, options in enumerate(stage.options.layers):
        if options.module:  # its amaxes go straight to `probe.grad`, whatever gradients the caller asks for
            inputs[i - len(layers)] = None
            probes[i] = layers[i].probe if options.probed else None
    work = _Work(run, arguments, probes, call.x.shape)
    outputs = _apply(work, *inputs)[:-1]
    renewed, work.renewed = work.renewed, None
    return outputs, renewed


def _is_ordinary(cotangents: Sequence[Tensor | None]) -> bool:
    """Whether the backward pass has plain gradients for outputs alone, and is not itself differentiated."""
    is_first_order = cotangents[-1] is None and not torch.is_grad_enabled()
    return is_first_order and cotangents[0] is not None and compat.is_direct(*cotangents)


def _ordinary_gradients(ctx: Any, work: _Work, grads: Sequence[Tensor | None], saved: list[Any]) -> Gradients:
    if not work.saving.is_planned:
        return passes.backward(work.saving, grads, saved, None)
    edges = ctx.next_functions  # the weights' come first
    weights = [weight_total(edges[i][0]) for i in range(len(work.probes))]
    if any(total is not None for total in weights) and compat.has_post_hooks(ctx):
        weights = [None] * len(weights)
    totals = [
        Trainable(weight, None, None if probe is None else probe.grad)
        for weight, probe in zip(weights, work.probes, strict=True)
    ]
    return passes.planned_backward(work.saving, grads, saved, totals)


def _general_gradients(stage: Stage[Any], work: _Work, cotangents: Flat, token: Tensor, saved: Any) -> Gradients | None:
    tree = work.saving.unpack(saved)
    gradients = general.gradients(stage, cotangents[:-1], cotangents[-1], token, tree, work.shapes)
    if gradients is None or gradients.x is None or len(work.x_shape) == 2:
        return gradients
    return gradients._replace(x=gradients.x.view(work.x_shape))


def _report(layers: list[Trainable], probes: list[Any], reports: bool) -> list[Trainable]:
    """The layers' gradients, less modules' amaxes. Those that no cast has added to `probe.grad` are added now."""
    layers = layers.copy()
    for i, probe in enumerate(probes):
        if probe is not None and (amaxes := layers[i].probe) is not None:
            layers[i] = layers[i]._replace(probe=None)
            if reports and not compat.in_transform():
                probe.grad = amaxes.detach() if probe.grad is None else probe.grad.add_(amaxes.detach())
    return layers


def _narrowed(ctx: Any, stage: Stage[Any], grads: Sequence[Tensor | None], is_first: bool) -> Stage[Any]:
    """The stage for just the gradients that this backward pass will use."""
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    wanted = unflatten([needed and compat.will_run(next(nodes)) for needed in ctx.needs_input_grad[1:]])
    layers = tuple(
        layer._replace(grad_weight=bool(each.weight), grad_bias=bool(each.bias))
        for layer, each in zip(stage.options.layers, wanted.layers, strict=True)
    )
    options = stage.options._replace(layers=layers, grad_input=bool(wanted.x or wanted.gain))
    if options == stage.options or not options.differentiable:
        return stage
    # A pass for the weights alone may ask about layers whose outputs it gives no gradient for.
    lacks_grad = any(grad is None and layer.grad_weight for grad, layer in zip(grads, layers, strict=False))
    if not is_first and len(grads) > 1 and lacks_grad and not options.grad_input and torch.__version__ < "2.14":
        raise NotImplementedError(_SUMMED)
    return stage_for(options)
