"""Runs a stage under any transform and under the compiler, by two autograd Functions.

The operators have no derivatives of their own, so they run only inside a Function's `forward`. That is why the
backward pass is a Function too: transforms may differentiate or batch it.

Without `higher_order`, the gradients depend on the input and weight only through float8 copies, and autograd
would take their derivatives for zero. So the forward pass makes a *token* that depends on every input,
and the backward pass takes it in. A second derivative then reaches `_Backward`, which refuses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import compat, ops
from fp8func.runtime.options import second_order_refusal
from fp8func.runtime.packing import Packed, places_in
from fp8func.stages import higher_order
from fp8func.stages.call import AdapterGrads, Call, Gradients, Layer, Renewed, Trainable, as_tokens
from fp8func.stages.stage import Stage

Flat = tuple[Tensor | None, ...]


def flatten(values: Call | Gradients) -> Flat:
    """A call's tensors that can have gradients, or those gradients, in the order that the Functions take them."""
    layers: Sequence[Layer | Trainable] = values.layers
    of_layers = [tensor for layer in layers for tensor in (layer.weight, layer.bias, layer.probe)]
    of_adapters = [tensor for adapter in values.adapters for tensor in (adapter or AdapterGrads())[:2]]
    return values.x, values.gain, values.shift, *of_layers, *of_adapters


def flat_length(layers: int) -> int:
    """How many tensors `flatten` gives for a call without adapters."""
    return 3 + 3 * layers


def unflatten(flat: Sequence[Any], count: int = 1) -> Gradients:
    """`count` is the number of layers."""
    (x, gain, shift), end = flat[:3], flat_length(count)
    layers = [Trainable(*flat[i : i + 3]) for i in range(3, end, 3)]
    adapters = tuple([AdapterGrads(*flat[i : i + 2]) for i in range(end, len(flat), 2)])
    return Gradients(x, gain, layers, shift=shift, adapters=adapters)


def gradients(stage: Stage[Any], grads: Flat, refusal: Any, token: Tensor, saved: Any, shape: Any) -> Gradients | None:
    """The backward pass, in a form that can be batched and differentiated. `shape` is the first output's."""
    if refusal is not None:
        grads = (refusal.sum().expand(shape) if grads[0] is None else grads[0] + refusal.sum(), *grads[1:])
    present = [g for g in grads if g is not None]
    if not present:
        return None
    if not torch.compiler.is_compiling() and any(map(compat.is_legacy_batched, present)):
        raise NotImplementedError("is_grads_batched and vectorize=True cannot batch float8; use torch.func.jacrev")
    packed = Packed(([None if g is None else as_tokens(g) for g in grads], saved), [token])
    return unflatten(_Backward.apply(stage, packed, *packed.take())[:-1], len(stage.options.layers))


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
    saved: Packed
    count: int  # of the outputs

    def __init__(self, stage: Stage[Any], call: Packed) -> None:
        self.stage, self.call = stage, call


class _Forward(torch.autograd.Function):
    """It returns the token, the outputs, and every other tensor that the stage made and still needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(work: _Work, *tensors: Tensor | None) -> Flat:
        outputs, renewed, saved = work.stage.forward(work.call.unpack(tensors))
        work.count, work.saved = len(outputs), Packed(saved, (*tensors, outputs[0].new_empty(1), *outputs))
        work.renewed = Packed(renewed, work.saved.take())
        return tuple(work.renewed.take()[len(tensors) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        work, *tensors = inputs
        ctx.work, ctx.inputs, ctx.shape = work, len(tensors), output[1].shape
        ctx.set_materialize_grads(False)
        every, used = (*tensors, *output), {len(tensors), *(place.position for place in places_in(work.saved.template))}
        if compat.forward_mode_depth():
            # vmap remembers the batch axes of only one list of saved tensors, so both passes save the same.
            ctx.save_for_forward(*every)
            used = set(range(len(every)))
        ctx.save_for_backward(*(tensor if place in used else None for place, tensor in enumerate(every)))

    @staticmethod
    def backward(ctx: Any, refusal: Tensor | None, *grads: Tensor | None) -> Flat:  # type: ignore[override]
        work, tensors = ctx.work, ctx.saved_tensors
        saved = work.saved.unpack(tensors)
        result = gradients(work.stage, grads[: work.count], refusal, tensors[ctx.inputs], saved, ctx.shape)
        flat = () if result is None else flatten(result)
        return None, *flat, *[None] * (ctx.inputs - len(flat))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Flat:  # type: ignore[override]
        work, tensors = ctx.work, ctx.saved_tensors
        dots = unflatten(tangents[: flat_length(1)])
        y_dot = higher_order.output_tangent(work.stage, work.saved.unpack(tensors), dots)
        return _zeros((None, y_dot), tensors[ctx.inputs :])


class _Backward(torch.autograd.Function):
    """It takes the token, grad_output and what was saved; and returns the gradients and grad_output's scale."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stage: Stage[Any], packed: Packed, *tensors: Tensor | None) -> Flat:
        result = stage.backward(*packed.unpack(tensors))
        return *flatten(result), result.scale

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Flat) -> None:
        ctx.stage, ctx.packed, *tensors = inputs
        ctx.count, ctx.refusal = len(tensors), second_order_refusal(ctx.stage.options)
        ctx.set_materialize_grads(False)
        needed = tensors[:1] if ctx.refusal else (*tensors, *output)
        ctx.save_for_backward(*needed)
        if compat.forward_mode_depth():
            ctx.save_for_forward(*needed)

    @staticmethod
    def _operands(ctx: Any) -> tuple[higher_order.Operands, list[int]]:
        """The operands, and the places of grad_output, the input and the weight among this Function's tensors."""
        tensors = ctx.saved_tensors
        ((g,), saved), ((g_at,), at) = ctx.packed.unpack(tensors), ctx.packed.unpack(range(ctx.count))
        return higher_order.operands(ctx.stage, g, tensors[-1], saved), [g_at, at.x.source.x, at.layers[0].w.source.x]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Flat:  # type: ignore[override]
        grads: list[Tensor | None] = [None] * ctx.count
        causes = [cotangent for cotangent in cotangents if cotangent is not None]
        if causes and not ctx.refusal:
            operands, places = _Backward._operands(ctx)
            for place, bar in zip(places, higher_order.cotangents(operands, unflatten(cotangents[:-1])), strict=True):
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
        return _zeros(flatten(tangents), ctx.saved_tensors[ctx.count :])


def run_general(stage: Stage[Any], call: Call) -> tuple[Sequence[Tensor], list[Renewed]]:
    """A stage's outputs and renewed states, differentiable in whatever way the caller is."""
    if compat.forward_mode_depth() > 1:
        raise NotImplementedError(
            "forward mode over forward mode would give zeros through a float8 layer; take one of the two "
            "derivatives in reverse mode, as torch.func.hessian does, with higher_order=True"
        )
    shape, call = call.x.shape[:-1], call._replace(x=as_tokens(call.x))
    work = _Work(stage, Packed(call, flatten(call)))
    tensors = work.call.take()
    if torch.compiler.is_exporting():
        outputs, renewed, _ = stage.forward(work.call.unpack([None if t is None else t.detach() for t in tensors]))
        outputs = [ops.forward_only(y, [t for t in flatten(call) if t is not None]) for y in outputs]
    else:
        made = _Forward.apply(work, *tensors)
        outputs = made[1 : 1 + work.count]
        renewed = work.renewed.unpack((*tensors, *(None if t is None else t.detach() for t in made)))
    return [y if len(shape) == 1 else y.view(*shape, y.shape[1]) for y in outputs], renewed
