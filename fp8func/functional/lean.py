"""A short route for the commonest call: plain eager autograd, all GEMMs in float8, nothing to pad.

A small layer waits for the host, not the GPU. So once a call has been checked and planned, the
plan's own casts and GEMMs are bound to its shapes, and calls that look the same go straight to them. Any unusual
backward pass returns to the general route.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from fp8func import _torch, ops
from fp8func.functional import autograd
from fp8func.functional.plan import Inputs, LinearPlan, Maybe, Saved
from fp8func.ops.spec import alignment

# The fields of `Inputs`. Those of a weight that is cast already, from position 12 on, are absent for any other.
Tensors = tuple[Maybe, ...]

_traits = operator.attrgetter("__class__", "dtype", "shape", "device", "requires_grad")
_dense = _torch.is_dense
_MOST_ROUTES = 4096
ROUTES: dict[Any, "Route | None"] = {}


def signature(key: str, module: bool, recast: bool, tensors: Tensors) -> Any:
    """All that the checks and the plan depend on, or None for a call that no route can take."""
    x, w, bias, _, x_history, _, _, w_history = tensors[:8]
    if _torch.is_intercepted() or _torch.forward_mode_depth() or not (_dense(x) and (bias is None or _dense(bias))):
        return None
    if not (all(t is None or _dense(t) for t in tensors[12:]) if len(tensors) > 12 else _dense(w)):
        return None
    if not ((x_history is None or x_history.is_contiguous()) and (w_history is None or w_history.is_contiguous())):
        return None
    if x.is_cuda and x.get_device() != _torch.current_device():
        return None
    kind = "cuda" if x.is_cuda else x.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return key, module, recast, torch.is_grad_enabled(), autocast, *[t is None or _traits(t) for t in tensors]


def prepare(name: Any, plan: LinearPlan, t: Inputs) -> None:
    """Remember the route for calls with this signature, or that they have none."""
    recipe, options = plan.recipe, plan.options
    suits = (
        type(plan) is LinearPlan
        and not (recipe.high_precision or recipe.higher_order)
        and not any(size % alignment(recipe.input.block) or not size for size in (*t.x.shape, *t.w.shape))
        and options.dtype != torch.float64
        and (t.bias is None or options.dtype != torch.float32)
        and (options.grad_input or options.grad_weight or not options.grad_bias)
        and (plan.g_spec.report or not options.probed)
        and not (options.precast and (t.w_amax is not None or (options.grad_input and t.w_data_t is None)))
        and all(tensor is None or _torch.is_plain(tensor) for tensor in t)
    )
    if len(ROUTES) >= _MOST_ROUTES:
        ROUTES.clear()
    ROUTES[name] = Route(plan, t) if suits else None


class Route:
    """A plan's operators, bound to one call's shapes and dtypes."""

    def __init__(self, plan: LinearPlan, t: Inputs) -> None:
        self.plan, self.shape, self.options = plan, plan.shape(t), plan.options
        self.cast_x, self.cast_w, self.cast_g, self.recast_w = map(
            ops.bind_cast, (plan.x_spec, plan.w_spec, plan.g_spec, plan.w_again)
        )
        if t.x.is_cuda:
            self.new_token = functools.partial(_torch.empty_on_current_gpu, (1,), (1,), plan.options.dtype)
        else:
            self.new_token = functools.partial(torch.empty, 1, dtype=plan.options.dtype, device=t.x.device)
        self.gemms = {gemm: ops.bind_matmul(spec, t.x.device) for gemm, spec in plan.gemms.items()}

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensors]:
        """The output, and the input's and weight's new leaves."""
        x, w, bias, probe = tensors[:4]
        tokens = x if x.ndim == 2 else x.view(self.shape[:2])
        if self.plan.differentiable:
            box: list[Any] = [self, tensors]  # autograd need not look at what goes in and comes out in this
            y, leaves = _Lean.apply(box, tokens, w, bias, probe if self.options.probed else None)[0], box[1]
        else:
            y, leaves, _ = self.forward(tokens, w, bias, tensors)  # nothing requires grad, or grad mode is off
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.shape[2]), leaves

    def forward(self, x: Tensor, w: Tensor, bias: Maybe, t: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        """`LinearPlan.forward`."""
        module, bias = self.options.module, None if bias is None else bias.to(self.options.dtype)
        x_data, x_scale, x_t, x_scale_t, *x_new = self.cast_x(x, None if module else t[4], t[5], t[6])[:7]
        if self.options.precast:
            w_data, w_scale, w_t, w_scale_t, w_new = t[12], t[13], None, None, [None] * 3
        else:
            w_data, w_scale, w_t, w_scale_t, *w_new = self.cast_w(w, None if module else t[7], t[8], t[9])[:7]
            w_scale_t = w_scale if w_scale_t is None else w_scale_t
        y = self.gemms["output"](x_data, x_scale, w_data, w_scale, bias)
        x_scale_t = x_scale if x_scale_t is None else x_scale_t
        if module:
            return y, (None,) * 6, (x_t, x_scale_t, x_new[0], w_t, w_scale_t, w_new[0])
        return y, (*x_new, *w_new), (x_t, x_scale_t, None, w_t, w_scale_t, None)

    def backward(self, g: Tensor, w: Maybe, leaves: Tensors, precast: Tensors, made: Tensors) -> Tensors:
        """`LinearPlan.backward`."""
        x_t, x_scale, x_amax, w_t, w_scale, w_amax = made
        data, scale, data_t, scale_t, probe = self.cast_g(g, None, *leaves, x_amax, w_amax)[:5]
        grad_x = grad_w = None
        if self.options.grad_weight:
            grad_w = self.gemms["grad_weight"](data_t, scale if scale_t is None else scale_t, x_t, x_scale, None)
        if self.options.grad_input:
            own = None
            if precast:
                w_scale, w_t, own = precast
            elif w_t is None:
                w_t, own = self.recast_w(w, None, None if w_scale.ndim else w_scale)[2:4]
            grad_x = self.gemms["grad_input"](data, scale, w_t, w_scale if own is None else own, None)
        return grad_x, grad_w, self.plan.grad_bias(g), probe


class _Lean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[Any], x: Tensor, w: Tensor, bias: Maybe, probe: Maybe) -> tuple[Tensor, Tensor]:
        route, tensors = box
        y, box[1], made = route.forward(x, w, bias, tensors)
        token, precast = route.new_token(), tensors[13:16] if route.options.grad_input else ()
        ctx.route, ctx.leaves, ctx.precast = route, tensors[10:12], len(precast)
        ctx.set_materialize_grads(False)
        # Checkpointing may recompute by the general route, and checks that the same tensors are saved.
        ctx.hooked = _torch.has_saved_tensor_hooks()
        same = [leaf.data for leaf in ctx.leaves if leaf is not None] if ctx.hooked else ()
        ctx.save_for_backward(token, w if route.plan.recast_weight else None, *same, *precast, *made)
        return y, token

    @staticmethod
    def backward(ctx: Any, g: Maybe, refusal: Maybe) -> Tensors:
        route, saved = ctx.route, ctx.saved_tensors
        token, w, precast, made = saved[0], saved[1], saved[-6 - ctx.precast : -6], saved[-6:]
        # A hook may hand back another layout or a subclass, and the bound operators read only addresses.
        unusual = ctx.hooked or torch.is_grad_enabled() or _torch.is_intercepted() or _torch.forward_mode_depth()
        if refusal is None and not unusual and _dense(g) and (w is None or _dense(w)):
            return (None, *route.backward(g, w, ctx.leaves, precast, made))
        kept = Inputs(None, w, *[None] * 8, *ctx.leaves, None, *precast)  # type: ignore[call-arg]
        return (None, *autograd.gradients(route.plan, route.shape, g, refusal, token, kept, Saved._make(made))[:4])
