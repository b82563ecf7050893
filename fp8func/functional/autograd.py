"""Runs a plan under autograd: by one cheap Function in plain eager code, by two general ones anywhere else.

The operators have no derivatives of their own, so they run only inside a Function's `forward`. That is why the
backward pass is a Function too: transforms may differentiate or batch it.

Without `higher_order`, the gradients depend on the input and weight only through float8 copies, and autograd
would take their derivatives for zero. So the forward pass makes a *token* that depends on every input,
and the backward pass takes it in. A second derivative then reaches `_Backward`, which refuses.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from fp8func import _torch, ops
from fp8func.functional import higher_order
from fp8func.functional.plan import Inputs, Maybe, Saved

Tensors = tuple[Maybe, ...]

_SECOND_ORDER = (
    "this needs a second derivative through a float8 layer, which kept only float8 copies of its operands; "
    "build the state from a recipe with higher_order=True"
)


class Plan(Protocol):
    """A layer's passes. `backward` returns gradients for the leading inputs, then one tensor of its own."""

    recipe: Any
    differentiable: bool

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensors, Tensors]: ...
    def keep(self, tensors: Tensors) -> Tensors: ...
    def shape(self, tensors: Tensors) -> tuple[int, ...]: ...
    def backward(self, g: Tensor, kept: Tensors, made: Tensors, shape: Any) -> Tensors: ...


def gradients(
    plan: Plan, shape: Any, g: Maybe, refusal: Maybe, token: Tensor, kept: Tensors, made: Tensors, eager: bool = True
) -> Tensors:
    """One gradient for each of the plan's inputs. `eager` says that the forward pass ran under no transform."""
    if refusal is not None:
        g = refusal.sum().expand(shape[0], shape[-1]) if g is None else g + refusal.sum()
    if g is None:
        grads: Tensors = ()
    elif eager and not torch.is_grad_enabled() and _torch.is_plain(g) and not _torch.forward_mode_depth():
        grads = plan.backward(g, kept, made, shape)[:-1]
    elif not torch.compiler.is_compiling() and _torch.is_legacy_batched(g):
        raise NotImplementedError("is_grads_batched and vectorize=True cannot batch float8; use torch.func.jacrev")
    else:
        grads = _Backward.apply(_Call(plan, len(kept), shape), g, token, *kept, *made)[:-1]
    return (*grads, *[None] * (len(kept) - len(grads)))


def _gradients(ctx: Any, g: Tensor | None, refusal: Tensor | None, eager: bool) -> Tensors:
    token, *saved = ctx.saved_tensors[: 1 + ctx.saved_count]
    return gradients(ctx.plan, ctx.shape, g, refusal, token, saved[: ctx.count], saved[ctx.count :], eager)


def _remember(ctx: Any, plan: Plan, tensors: Tensors, token: Tensor, made: Tensors) -> None:
    ctx.plan, ctx.shape = plan, plan.shape(tensors)
    ctx.count, ctx.saved_count = len(tensors), len(tensors) + len(made)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(token, *plan.keep(tensors), *made)


class _Eager(torch.autograd.Function):
    """The `ctx` style costs a fraction of `setup_context`'s host time, but no transform accepts it."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, leaves: list[Maybe], *tensors: Maybe) -> tuple[Tensor, Tensor]:
        y, leaves[:], made = plan.forward(tensors)
        token = y.new_empty(1)
        _remember(ctx, plan, tensors, token, made)
        return y, token

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, refusal: Tensor | None) -> Tensors:  # type: ignore[override]
        return (None, None, *_gradients(ctx, g, refusal, True))


class _Call:
    """Constants for a general Function, in an object that transforms do not look into."""

    def __init__(self, plan: Plan, count: int = 0, shape: Any = None) -> None:
        self.plan, self.count, self.shape = plan, count, shape


def _detached(tensors: Tensors) -> Tensors:
    return tuple(None if tensor is None else tensor.detach() for tensor in tensors)


def _zeros(tangents: Tensors, outputs: Tensors) -> Tensors:
    """A tangent for each floating output, as forward mode insists, though most outputs are constants."""
    padded = (*tangents, *[None] * (len(outputs) - len(tangents)))
    return tuple(
        None if out is None or not out.is_floating_point() else torch.zeros_like(out) if dot is None else dot
        for dot, out in zip(padded, outputs, strict=True)
    )


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Maybe) -> Tensors:
        y, leaves, made = call.plan.forward(tensors)
        call.count = len(made)
        return (y, y.new_empty(1), *made, *leaves)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        call, *tensors = inputs
        _remember(ctx, call.plan, tuple(tensors), output[1], output[2 : 2 + call.count])
        if _torch.forward_mode_depth():
            # vmap remembers the batch axes of only one list of saved tensors, so both passes save the same.
            ctx.save_for_backward(output[1], *tensors, *output[2:])
            ctx.save_for_forward(output[1], *tensors, *output[2:])

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, refusal: Tensor | None, *_: Tensor | None) -> Tensors:  # type: ignore[override]
        return (None, *_gradients(ctx, g, refusal, False))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Maybe) -> Tensors:  # type: ignore[override]
        token, *saved = ctx.saved_tensors
        t, made = Inputs._make(saved[: ctx.count]), Saved._make(saved[ctx.count : ctx.saved_count])
        y_dot = higher_order.output_tangent(ctx.plan, t, made, Inputs._make(tangents))
        return (y_dot, *_zeros((), (token, *made, *saved[ctx.saved_count :])))


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, g: Tensor, token: Tensor, *saved: Maybe) -> Tensors:
        return call.plan.backward(g, saved[: call.count], saved[call.count :], call.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.call, g, token, *saved = inputs
        ctx.set_materialize_grads(False)
        ctx.blanks = (None,) * len(saved)
        needed = (token, g, *output, *saved) if ctx.call.plan.recipe.higher_order else (token,)
        ctx.save_for_backward(*needed)
        if _torch.forward_mode_depth():
            ctx.save_for_forward(*needed)

    @staticmethod
    def _unpack(ctx: Any) -> tuple[Tensors, tuple[Any, Tensor, Maybe, Inputs, Saved]]:
        _, g, *rest = ctx.saved_tensors
        outputs, saved, count = rest[:5], rest[5:], ctx.call.count
        return tuple(outputs), (
            ctx.call.plan,
            g,
            outputs[4],
            Inputs._make(saved[:count]),
            Saved._make(saved[count:]),
        )

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Tensors:  # type: ignore[override]
        causes = [cotangent for cotangent in cotangents if cotangent is not None]
        if not causes:
            return (None, None, None, *ctx.blanks)
        if not ctx.call.plan.recipe.higher_order:
            # The refusal travels as the token's cotangent, so that the compiler cannot prune it as unused.
            cause = torch.stack([cause.sum().float() for cause in causes]).sum(0, keepdim=True)
            return (
                None,
                None,
                ops.refuse(cause.detach(), _SECOND_ORDER).to(ctx.saved_tensors[0].dtype),
                *ctx.blanks,
            )
        g_bar, x_bar, w_bar = higher_order.gradient_cotangents(*_Backward._unpack(ctx)[1], *cotangents[:3])
        return (None, g_bar, None, x_bar, w_bar, *ctx.blanks[2:])

    @staticmethod
    def jvp(ctx: Any, _: None, g_dot: Maybe, token_dot: Maybe, *dots: Maybe) -> Tensors:  # type: ignore[override]
        if not ctx.call.plan.recipe.higher_order:
            raise RuntimeError(_SECOND_ORDER)
        outputs, operands = _Backward._unpack(ctx)
        return _zeros(higher_order.gradient_tangents(*operands, g_dot, Inputs._make(dots[: ctx.call.count])), outputs)


def run(plan: Plan, tensors: Tensors) -> tuple[Tensor, Tensors]:
    """A plan's output and new leaves, differentiable in whatever way the caller is."""
    depth = _torch.forward_mode_depth()
    if depth > 1:
        raise NotImplementedError(
            "forward mode over forward mode would give zeros through a float8 layer; take one of the two "
            "derivatives in reverse mode, as torch.func.hessian does, with higher_order=True"
        )
    if not depth and _torch.is_plain(tensors[0]):
        if not plan.differentiable:
            with torch.no_grad():
                return plan.forward(tensors)[:2]
        leaves: list[Maybe] = []
        return _Eager.apply(plan, leaves, *tensors)[0], tuple(leaves)
    call = _Call(plan)
    y, _, *rest = _Forward.apply(call, *tensors)
    return y, _detached(tuple(rest[call.count :]))
