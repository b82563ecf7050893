"""Runs a stage under autograd: by one cheap Function in eager code, by two general ones anywhere else.

The operators have no derivatives of their own, so they run only inside a Function's `forward`. That is why the
backward pass is a Function too: transforms may differentiate or batch it.

Without `higher_order`, the gradients depend on the input and weight only through float8 copies, and autograd
would take their derivatives for zero. So the forward pass makes a *token* that depends on every input,
and the backward pass takes it in. A second derivative then reaches `_Backward`, which refuses.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import compat, ops
from fp8func.functional import higher_order, plan
from fp8func.functional.call import Call, Gradients, Renewed, Stage, Trainable
from fp8func.functional.packed import Packed

Flat = tuple[Tensor | None, ...]


def _flat(x: Tensor | None, gain: Tensor | None, layers: Sequence[Any]) -> Flat:
    """A call's tensors that can have gradients, or those gradients, in the order that the Functions take them."""
    flat = (x, gain)
    for layer in layers:
        flat += (layer.weight, layer.bias, layer.probe)  # type: ignore[assignment]
    return flat


def _named(flat: Sequence[Any]) -> Gradients:
    x, gain, *rest = flat
    return Gradients(x, gain, [Trainable(*rest[i : i + 3]) for i in range(0, len(rest), 3)])


def as_tokens(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _gradients(stage: Stage[Any], grads: Flat, refusal: Any, token: Tensor, kept: Any, shapes: Any) -> Gradients | None:
    """The backward pass, in a form that can be batched and differentiated."""
    if refusal is not None:
        grads = (refusal.sum().expand(shapes[0]) if grads[0] is None else grads[0] + refusal.sum(), *grads[1:])
    present = [g for g in grads if g is not None]
    if not present:
        return None
    if not torch.compiler.is_compiling() and any(map(compat.is_legacy_batched, present)):
        raise NotImplementedError("is_grads_batched and vectorize=True cannot batch float8; use torch.func.jacrev")
    packed = Packed(([None if g is None else as_tokens(g) for g in grads], kept), [token])
    return _named(_Backward.apply(stage, packed, *packed.take())[:-1])


class _Eager(torch.autograd.Function):
    """The `ctx` style costs a fraction of `setup_context`'s host time, but no transform accepts it."""

    @staticmethod
    def forward(ctx: Any, box: list[Any], *_: Tensor | None) -> tuple[Tensor, ...]:
        stage, call = box  # autograd need not look at what goes in and comes out in this
        outputs, box[1], kept = _forward(stage, call)
        token, shapes = stage.operators.blank(outputs[0]), [y.shape for y in outputs]
        ctx.set_materialize_grads(False)
        if compat.has_saved_tensor_hooks():  # which may hand back another layout, or a subclass
            stage, kept = plan.dispatched(stage.options), Packed(kept, [token])
            ctx.save_for_backward(*kept.take())
        else:  # autograd need only watch the caller's tensors, for writes in place
            ctx.save_for_backward(token, *stage.borrowed(kept))
        ctx.held = stage, kept, call.x.shape, shapes, True
        return *outputs, token  # torch 2.11's pipeline schedules take the first for the only one

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        grads, refusal = cotangents[:-1], cotangents[-1]
        saved, (stage, kept, x_shape, shapes, first), again = ctx.saved_tensors, ctx.held, compat.keeps_graph()
        ctx.held = (stage, kept, x_shape, shapes, False) if again else None
        kept, final = kept.unpack(saved) if type(kept) is Packed else kept, not torch.is_grad_enabled()
        if again or not first:  # as in zero-bubble pipelines, which ask for inputs first and weights later
            stage = _narrowed(ctx, stage)
            if not first and len(grads) > 1 and _sums_cotangents(stage, grads):
                raise NotImplementedError(_SUMMED)
        if final and refusal is None and grads[0] is not None and compat.is_direct(*grads):
            result = stage.backward([None if g is None else as_tokens(g) for g in grads], kept)
        elif (result := _gradients(plan.dispatched(stage.options), grads, refusal, saved[0], kept, shapes)) is None:
            return (None,) * len(ctx.needs_input_grad)
        reports = first and final and stage.options.layers[-1].module and stage.options.layers[-1].probed
        if reports and not compat.will_run(ctx.next_functions[-1][0]):
            _deliver_amaxes(ctx, result)
        grad_x = result.x if result.x is None or len(x_shape) == 2 else result.x.view(x_shape)
        return None, *_flat(grad_x, result.gain, result.layers)


_apply_eager = compat.eager_apply(_Eager)


def _edges(ctx: Any) -> Gradients:
    """For each input of `_Eager`, the node that its gradient goes to and which input of that node it is; or None."""
    edges = (edge for edge in ctx.next_functions if edge[0] is not None)
    return _named([next(edges) if needed else None for needed in ctx.needs_input_grad[1:]])


def _narrowed(ctx: Any, stage: Stage[Any]) -> Stage[Any]:
    """The stage for just the gradients that this backward pass will use."""
    wanted = _named([edge and compat.will_run(edge[0]) for edge in _flat(*_edges(ctx)[:3])])
    pairs = zip(stage.options.layers, wanted.layers, strict=True)
    layers = tuple(own._replace(grad_weight=bool(each.weight), grad_bias=bool(each.bias)) for own, each in pairs)
    options = stage.options._replace(layers=layers, grad_input=bool(wanted.x or wanted.gain))
    return stage if options == stage.options or not options.differentiable else plan.dispatched(options)


_SUMMED = (
    "before torch 2.14, zero-bubble schedules add up the gradients of layers that share an input; "
    "upgrade torch, or use another schedule, or leave out fuse"
)


def _sums_cotangents(stage: Stage[Any], grads: Sequence[Tensor | None]) -> bool:
    """Whether a pass for the weights alone asks about layers whose outputs it gives no gradient for."""
    lacking = any(g is None and own.grad_weight for g, own in zip(grads, stage.options.layers, strict=True))
    return lacking and not stage.options.grad_input and torch.__version__ < "2.14"


def _deliver_amaxes(ctx: Any, result: Gradients) -> None:
    """Under `autograd.grad` and `backward(inputs=...)` the engine would drop what is meant for a module's probes."""
    for edges, grads in zip(_edges(ctx).layers, result.layers, strict=True):
        if edges.probe and grads.probe is not None:
            torch.autograd.backward([torch.autograd.graph.GradientEdge(*edges.probe)], [grads.probe])


def _forward(stage: Stage[Any], call: Call) -> tuple[list[Tensor], list[Renewed], Any]:
    """`stage.forward` for an input of any shape, without the cost of autograd's views."""
    if call.x.ndim == 2:
        return stage.forward(call)
    outputs, renewed, kept = stage.forward(Call(as_tokens(call.x), *call[1:]))
    return [compat.unsafe_view(y, (*call.x.shape[:-1], y.shape[1])) for y in outputs], renewed, kept


def run_eager(stage: Stage[Any], call: Call) -> tuple[Sequence[Tensor], list[Renewed]]:
    if not stage.differentiable:
        return _forward(stage, call)[:2]
    box: list[Any] = [stage, call]
    return _apply_eager(box, *_flat(call.x, call.gain, call.layers))[:-1], box[1]


def _zeros(tangents: Flat, outputs: Flat) -> Flat:
    """A tangent for each floating output, as forward mode insists, though most outputs are constants."""
    padded = (*tangents, *[None] * (len(outputs) - len(tangents)))
    return tuple(
        None if out is None or not out.is_floating_point() else torch.zeros_like(out) if dot is None else dot
        for dot, out in zip(padded, outputs, strict=True)
    )


class _Work:
    """What a general Function's methods share, in an object that transforms do not look into."""

    renewed: Packed
    kept: Packed
    count: int  # of the outputs

    def __init__(self, stage: Stage[Any], call: Packed) -> None:
        self.stage, self.call = stage, call


class _Forward(torch.autograd.Function):
    """It returns the token, the outputs, and every other tensor that the stage made and still needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(work: _Work, *tensors: Tensor | None) -> Flat:
        outputs, renewed, kept = work.stage.forward(work.call.unpack(tensors))
        work.count, work.kept = len(outputs), Packed(kept, (*tensors, outputs[0].new_empty(1), *outputs))
        work.renewed = Packed(renewed, work.kept.take())
        return tuple(work.renewed.take()[len(tensors) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        work, *tensors = inputs
        ctx.work, ctx.inputs, ctx.shapes = work, len(tensors), [y.shape for y in output[1 : 1 + work.count]]
        ctx.set_materialize_grads(False)
        saved, used = (*tensors, *output), {len(tensors), *(place for place, _ in work.kept.leaves)}
        if compat.forward_mode_depth():
            # vmap remembers the batch axes of only one list of saved tensors, so both passes save the same.
            ctx.save_for_forward(*saved)
            used = set(range(len(saved)))
        ctx.save_for_backward(*(tensor if place in used else None for place, tensor in enumerate(saved)))

    @staticmethod
    def backward(ctx: Any, refusal: Tensor | None, *grads: Tensor | None) -> Flat:  # type: ignore[override]
        work, saved = ctx.work, ctx.saved_tensors
        kept = work.kept.unpack(saved)
        result = _gradients(work.stage, grads[: work.count], refusal, saved[ctx.inputs], kept, ctx.shapes)
        flat = () if result is None else _flat(*result[:3])
        return None, *flat, *[None] * (ctx.inputs - len(flat))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Flat:  # type: ignore[override]
        work, saved = ctx.work, ctx.saved_tensors
        dots = _named(tangents[: len(_flat(None, None, [Trainable()]))])
        y_dot = higher_order.output_tangent(work.stage, work.kept.unpack(saved), dots)
        return _zeros((None, y_dot), saved[ctx.inputs :])


class _Backward(torch.autograd.Function):
    """It takes the token, grad_output and what was kept; and returns the gradients and grad_output's scale."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stage: Stage[Any], packed: Packed, *tensors: Tensor | None) -> Flat:
        result = stage.backward(*packed.unpack(tensors))
        return *_flat(*result[:3]), result.scale

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Flat) -> None:
        ctx.stage, ctx.packed, *tensors = inputs
        ctx.count, ctx.refusal = len(tensors), plan.second_order_refusal(ctx.stage.options)
        ctx.set_materialize_grads(False)
        needed = tensors[:1] if ctx.refusal else (*tensors, *output)
        ctx.save_for_backward(*needed)
        if compat.forward_mode_depth():
            ctx.save_for_forward(*needed)

    @staticmethod
    def _operands(ctx: Any) -> tuple[higher_order.Operands, list[int]]:
        """And where grad_output, the input and the weight are among this Function's tensors."""
        saved = ctx.saved_tensors
        ((g,), kept), ((g_at,), at) = ctx.packed.unpack(saved), ctx.packed.unpack(range(ctx.count))
        return higher_order.operands(ctx.stage, g, saved[-1], kept), [g_at, at.x.source.x, at.layers[0].w.source.x]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Flat:  # type: ignore[override]
        grads: list[Tensor | None] = [None] * ctx.count
        causes = [cotangent for cotangent in cotangents if cotangent is not None]
        if causes and not ctx.refusal:
            operands, places = _Backward._operands(ctx)
            for place, bar in zip(places, higher_order.cotangents(operands, _named(cotangents[:-1])), strict=True):
                grads[place] = higher_order.total(ctx.saved_tensors[place].dtype, grads[place], bar)
        elif causes:  # the refusal travels as the token's cotangent, so that the compiler cannot prune it as unused
            cause = torch.stack([cause.sum().float() for cause in causes]).sum(0, keepdim=True)
            grads[0] = ops.refuse(cause.detach(), ctx.refusal).to(ctx.saved_tensors[0].dtype)
        return None, None, *grads

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *dots: Tensor | None) -> Flat:  # type: ignore[override]
        if ctx.refusal:
            raise RuntimeError(ctx.refusal)
        operands, places = _Backward._operands(ctx)
        tangents = higher_order.tangents(operands, *(dots[place] for place in places))
        return _zeros(_flat(*tangents[:3]), ctx.saved_tensors[ctx.count :])


def run_general(stage: Stage[Any], call: Call) -> tuple[Sequence[Tensor], list[Renewed]]:
    """A stage's outputs and renewed states, differentiable in whatever way the caller is."""
    if compat.forward_mode_depth() > 1:
        raise NotImplementedError(
            "forward mode over forward mode would give zeros through a float8 layer; take one of the two "
            "derivatives in reverse mode, as torch.func.hessian does, with higher_order=True"
        )
    shape, call = call.x.shape[:-1], call._replace(x=as_tokens(call.x))
    work = _Work(stage, Packed(call, _flat(call.x, call.gain, call.layers)))
    tensors = work.call.take()
    if torch.compiler.is_exporting():
        outputs, renewed, _ = stage.forward(work.call.unpack([None if t is None else t.detach() for t in tensors]))
        outputs = [
            ops.forward_only(y, [t for t in _flat(call.x, call.gain, call.layers) if t is not None]) for y in outputs
        ]
    else:
        made = _Forward.apply(work, *tensors)
        outputs = made[1 : 1 + work.count]
        renewed = work.renewed.unpack((*tensors, *(None if t is None else t.detach() for t in made)))
    return [y if len(shape) == 1 else y.view(*shape, y.shape[1]) for y in outputs], renewed
