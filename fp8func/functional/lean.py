"""A short route for the commonest call: plain eager autograd, tensorwise scales, nothing to pad.

Below about 4096 cubed a layer waits for the host, not the GPU. So once a call has been checked and
planned, the plan's own casts and GEMMs are bound to its shapes, and calls that look the same go straight to them.
Any unusual backward pass returns to the general route.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from fp8func import _torch, ops
from fp8func.functional import autograd
from fp8func.functional.plan import Inputs, LinearPlan, Maybe, Saved
from fp8func.recipe import TENSOR

# x, w, bias and probe, then the leaves: the leading fields of `Inputs`.
Tensors = tuple[Maybe, ...]

_traits = operator.attrgetter("__class__", "dtype", "shape", "device", "requires_grad")
_MOST_ROUTES = 4096
ROUTES: dict[Any, "Route | None"] = {}


def _dense(tensor: Tensor) -> bool:
    return _torch.is_plain(tensor) and tensor.is_contiguous() and not tensor.data_ptr() % 16


def signature(key: str, module: bool, recast: bool, tensors: Tensors) -> Any:
    """All that the checks and the plan depend on, or None for a call that no route can take."""
    x, w, bias, _, x_history, _, _, w_history = tensors[:8]
    if not (isinstance(x, Tensor) and isinstance(w, Tensor) and _dense(x) and _dense(w)) or _torch.forward_mode_depth():
        return None
    if bias is not None and not (isinstance(bias, Tensor) and _dense(bias)):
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
        and recipe.input.block == TENSOR
        and not (recipe.high_precision or recipe.higher_order or options.precast)
        and not any(size % 16 or not size for size in (*t.x.shape, *t.w.shape))
        and options.dtype != torch.float64
        and (t.bias is None or options.dtype != torch.float32)
        and (options.grad_input or options.grad_weight or not options.grad_bias)
        and (plan.g_spec.report or not options.probed)
        and all(tensor is None or _torch.is_plain(tensor) for tensor in t)
    )
    if len(ROUTES) >= _MOST_ROUTES:
        ROUTES.clear()
    ROUTES[name] = Route(plan, t) if suits else None


class Route:
    """A plan's operators, bound to one call's shapes and dtypes."""

    def __init__(self, plan: LinearPlan, t: Inputs) -> None:
        self.plan, self.shape, self.module = plan, plan.shape(t), plan.options.module
        self.cast_x, self.cast_w, self.cast_g, self.recast_w = map(
            ops.bind_cast, (plan.x_spec, plan.w_spec, plan.g_spec, plan.w_again)
        )
        self.output, self.grad_input, self.grad_weight = (
            ops.bind_matmul(plan.gemms[gemm], t.x.device) if gemm in plan.gemms else None
            for gemm in ("output", "grad_input", "grad_weight")
        )

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensors]:
        """The output, and the input's and weight's new leaves."""
        x, w, bias, probe = tensors[:4]
        tokens = x if x.ndim == 2 else x.view(self.shape[:2])
        if self.plan.differentiable:
            box = [self, tensors]
            y, leaves = _Lean.apply(box, tokens, w, bias, probe if self.plan.options.probed else None)[0], box[1]
        else:
            y, leaves, _ = self.forward(tokens.detach(), w.detach(), None if bias is None else bias.detach(), tensors)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.shape[2]), leaves  # type: ignore[return-value]

    def forward(self, x: Tensor, w: Tensor, bias: Maybe, t: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        module, bias = self.module, None if bias is None else bias.to(self.plan.options.dtype)
        x_data, x_scale, x_t, _, x_report, *x_leaves = self.cast_x(x, None if module else t[4], t[5], t[6])[:7]
        w_data, w_scale, w_t, _, w_report, *w_leaves = self.cast_w(w, None if module else t[7], t[8], t[9])[:7]
        y = self.output(x_data, x_scale, w_data, w_scale, bias)  # type: ignore[misc]
        if module:
            return y, (None,) * 6, (x_t, x_scale, x_report, w_t, w_scale, w_report)
        return y, (x_report, *x_leaves, w_report, *w_leaves), (x_t, x_scale, None, w_t, w_scale, None)


class _Lean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[Any], x: Tensor, w: Tensor, bias: Maybe, probe: Maybe) -> tuple[Tensor, Tensor]:
        route, tensors = box
        y, box[1], made = route.forward(x, w, bias, tensors)
        token = y.new_empty(1)
        ctx.route, ctx.leaves = route, tensors[10:]
        ctx.set_materialize_grads(False)
        # Checkpointing may recompute by the general route, and checks that the same tensors are saved.
        same = [leaf.data for leaf in ctx.leaves if leaf is not None] if _torch.has_saved_tensor_hooks() else ()
        ctx.save_for_backward(token, w if route.plan.recast_weight else None, *same, *made)
        return y, token

    @staticmethod
    def backward(ctx: Any, g: Maybe, refusal: Maybe) -> Tensors:
        route, (token, w, *made) = ctx.route, ctx.saved_tensors
        made = made[-len(Saved._fields) :]
        usual = refusal is None and g is not None and _dense(g) and (w is None or _dense(w))
        if not usual or torch.is_grad_enabled() or _torch.forward_mode_depth():
            kept = Inputs(None, w, *[None] * 8, *ctx.leaves)  # type: ignore[call-arg]
            return (None, *autograd.gradients(route.plan, route.shape, g, refusal, token, kept, Saved._make(made))[:4])
        x_t, x_scale, x_amax, w_t, w_scale, w_amax = made
        data, scale, data_t, _, probe = route.cast_g(g, None, *ctx.leaves, x_amax, w_amax)[:5]
        grad_x = grad_w = None
        if route.grad_weight is not None:
            grad_w = route.grad_weight(data_t, scale, x_t, x_scale, None)
        if route.grad_input is not None:
            w_t = route.recast_w(w, None, w_scale)[2] if w_t is None else w_t
            grad_x = route.grad_input(data, scale, w_t, w_scale, None)
        return None, grad_x, grad_w, route.plan.grad_bias(g), probe
