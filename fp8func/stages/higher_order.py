"""Forward-mode and second derivatives of a plain layer, in differentiable torch.

Tangents are not quantized, but the operands that they are multiplied by are. Each operand has its float8 value and the
derivative of the identity, which keeps these derivatives consistent with the backward pass.
"""

import functools
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.ops import required
from fp8func.recipe import TENSOR, Rule
from fp8func.stages.call import Gradients, Trainable
from fp8func.stages.linear import Linear, SavedLinear


def _straight_through(x: Tensor, rule: Rule, scale: Tensor | None, gemm: object) -> Tensor:
    """`x` as quantized for a GEMM that contracts its last axis, with the identity's derivative.

    `gemm` is None for a GEMM in high precision, which sees `x` itself.
    """
    if gemm is None:
        return x
    value = scaling.as_seen(x.detach(), rule)
    scale = required(scale) if rule.block == TENSOR else scaling.scale_of(scaling.block_amax(value, rule.block), rule)
    scale = scaling.spread(scale.detach(), rule.block, x.shape)
    return scaling.to_float8(value, scale, rule).float() * scale + (x - x.detach())


def _product(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """`a @ b.T`, or None for zero."""
    if a is None or b is None:
        return None
    dtype = torch.promote_types(a.dtype, b.dtype)
    with torch.autocast(a.device.type, enabled=False):
        return a.to(dtype) @ b.to(dtype).mT


def total(dtype: torch.dtype, *terms: Tensor | None) -> Tensor | None:
    """The sum of the terms that are not None, or None if there are none."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present).to(dtype) if present else None


def _transposed(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.mT


def output_tangent(stage: Linear, saved: SavedLinear, dots: Gradients) -> Tensor:
    """The output's tangent, from the tangents `dots` of the input, the weight and the bias."""
    work, dot, layer = stage.layers[0], dots.layers[0], saved.layers[0]
    x, w = required(saved.x.source).x, required(layer.w.source).x
    if layer.w.rows is not None and work.output is not None:  # it was cast already
        value = scaling.dequantize(*layer.w.rows, work.recipe.weight.block).detach()
        w = value[: w.shape[0], : w.shape[1]] + (w - w.detach())
    else:
        w = _straight_through(w, work.recipe.weight, layer.w.scale, work.output)
    seen = None if dot.weight is None else _straight_through(x, work.recipe.input, saved.x.scale, work.output)
    shape, dtype = (x.shape[0], layer.outputs), stage.options.dtype
    y = total(
        dtype, _product(dots.x, w), _product(seen, dot.weight), None if dot.bias is None else dot.bias.expand(shape)
    )
    return x.new_zeros(shape, dtype=dtype) if y is None else y.contiguous()


class Operands(NamedTuple):
    """The quantized operands of the backward GEMMs: `g` and `w_t` for grad_input, `g_t` and `x_t` for grad_weight."""

    g: Tensor
    w_t: Tensor
    g_t: Tensor
    x_t: Tensor
    stage: Linear


def operands(stage: Linear, g: Tensor, g_scale: Tensor | None, saved: SavedLinear) -> Operands:
    work, layer = stage.layers[0], saved.layers[0]
    recipe, first, second = work.recipe, work.grad_input, work.grad_weight
    return Operands(
        _straight_through(g, recipe.grad_output, g_scale, first),
        _straight_through(required(layer.w.source).x.mT, recipe.weight, layer.w.scale, first),
        _straight_through(g.mT, recipe.grad_output, g_scale, second),
        _straight_through(required(saved.x.source).x.mT, recipe.input, saved.x.scale, second),
        stage,
    )


def tangents(seen: Operands, g_dot: Tensor | None, x_dot: Tensor | None, w_dot: Tensor | None) -> Gradients:
    """The tangents of the gradients."""
    x = total(seen.stage.options.x_dtype, _product(g_dot, seen.w_t), _product(seen.g, _transposed(w_dot)))
    w = total(
        seen.stage.options.layers[0].dtype,
        _product(_transposed(g_dot), seen.x_t),
        _product(seen.g_t, _transposed(x_dot)),
    )
    return Gradients(x, None, [Trainable(w, None if g_dot is None else g_dot.sum(0))])


def cotangents(seen: Operands, bars: Gradients) -> tuple[Tensor | None, ...]:
    """The cotangents of grad_output, input and weight, from those of the gradients."""
    options, bar = seen.stage.options, bars.layers[0]
    bias_term = None if bar.bias is None else bar.bias.expand(seen.g.shape)
    return (
        total(options.dtype, _product(bars.x, seen.w_t.mT), _product(seen.x_t.mT, bar.weight), bias_term),
        total(options.x_dtype, _product(seen.g_t.mT, _transposed(bar.weight))),
        total(seen.stage.options.layers[0].dtype, _product(seen.g.mT, _transposed(bars.x))),
    )
