"""Forward-mode and second derivatives of a linear layer, in plain differentiable torch.

Tangents are not quantized. The operands that they meet are: each has its float8 value and the derivative of
the identity, which keeps these consistent with the backward pass.
"""

import functools
import operator

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.functional.plan import Inputs, LinearPlan, Maybe, Saved
from fp8func.recipe import TENSOR, Rule


def _through(x: Tensor, rule: Rule, scale: Maybe, quantized: bool = True) -> Tensor:
    """`x` as a GEMM that contracts its last axis sees it."""
    if not quantized:
        return x
    value = scaling.as_seen(x.detach(), rule)
    if rule.block != TENSOR:
        scale = scaling.scale_of(scaling.block_amax(value, rule.block), rule)
    scale = scaling.spread(scale.detach(), rule.block, x.shape)
    return scaling.to_float8(value, scale, rule).float() * scale + (x - x.detach())


def _product(a: Maybe, b: Maybe) -> Tensor | None:
    """`a @ b.T`, or None for zero."""
    if a is None or b is None:
        return None
    dtype = torch.promote_types(a.dtype, b.dtype)
    with torch.autocast(a.device.type, enabled=False):
        return a.to(dtype) @ b.to(dtype).mT


def _sum(dtype: torch.dtype, *terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present).to(dtype) if present else None


def _t(x: Maybe) -> Maybe:
    return None if x is None else x.mT


def output_tangent(plan: LinearPlan, t: Inputs, saved: Saved, dot: Inputs) -> Tensor:
    recipe, quantized = plan.recipe, "output" in plan.gemms
    if plan.options.precast and quantized:
        value = scaling.dequantize(t.w_data, t.w_data_scale, recipe.weight.block).detach()
        w = value[: t.w.shape[0], : t.w.shape[1]] + (t.w - t.w.detach())
    else:
        w = _through(t.w, recipe.weight, saved.w_scale, quantized)
    x = None if dot.w is None else _through(t.x, recipe.input, saved.x_scale, quantized)
    shape = (t.x.shape[0], t.w.shape[0])
    bias = None if dot.bias is None else dot.bias.expand(shape)
    total = _sum(plan.options.dtype, _product(dot.x, w), _product(x, dot.w), bias)
    return t.x.new_zeros(shape, dtype=plan.options.dtype) if total is None else total.contiguous()


def _operands(plan: LinearPlan, g: Tensor, g_scale: Maybe, t: Inputs, saved: Saved) -> tuple[Tensor, ...]:
    """grad_output and weight.T as grad_input's GEMM saw them; grad_output.T and input.T as grad_weight's did."""
    recipe, first, second = plan.recipe, "grad_input" in plan.gemms, "grad_weight" in plan.gemms
    w_scale = t.w_data_scale if plan.options.precast else saved.w_scale
    return (
        _through(g, recipe.grad_output, g_scale, first),
        _through(t.w.mT, recipe.weight, w_scale, first),
        _through(g.mT, recipe.grad_output, g_scale, second),
        _through(t.x.mT, recipe.input, saved.x_scale, second),
    )


def gradient_tangents(
    plan: LinearPlan, g: Tensor, g_scale: Maybe, t: Inputs, saved: Saved, g_dot: Maybe, dot: Inputs
) -> tuple[Maybe, Maybe, Maybe]:
    """The tangents of grad_input, grad_weight and grad_bias."""
    g_rows, w_t, g_t, x_t = _operands(plan, g, g_scale, t, saved)
    return (
        _sum(plan.options.x_dtype, _product(g_dot, w_t), _product(g_rows, _t(dot.w))),
        _sum(plan.options.w_dtype, _product(_t(g_dot), x_t), _product(g_t, _t(dot.x))),
        None if g_dot is None else g_dot.sum(0),
    )


def gradient_cotangents(
    plan: LinearPlan,
    g: Tensor,
    g_scale: Maybe,
    t: Inputs,
    saved: Saved,
    x_bar: Maybe,
    w_bar: Maybe,
    bias_bar: Maybe,
) -> tuple[Maybe, Maybe, Maybe]:
    """The cotangents of grad_output, input and weight, from those of the three gradients."""
    g_rows, w_t, g_t, x_t = _operands(plan, g, g_scale, t, saved)
    bias_term = None if bias_bar is None else bias_bar.expand(g.shape)
    return (
        _sum(g.dtype, _product(x_bar, w_t.mT), _product(x_t.mT, w_bar), bias_term),
        _sum(plan.options.x_dtype, _product(g_t.mT, _t(w_bar))),
        _sum(plan.options.w_dtype, _product(g_rows.mT, _t(x_bar))),
    )
