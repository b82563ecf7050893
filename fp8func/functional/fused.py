"""RMSNorm and SwiGLU fused with the casts that follow them.

The normalized input, the activation and the activation's gradient go straight to float8. Only the tensors that
they are computed from are held, and the backward pass casts those again.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import _torch, ops
from fp8func.functional import autograd, checks
from fp8func.functional.linear import Constants, Layer, as_tokens, like_tokens, plan_layer, run_layer
from fp8func.functional.plan import Inputs, LinearPlan, Maybe, Saved, again
from fp8func.functional.quantize import QuantizedWeight
from fp8func.ops import Cast
from fp8func.ops.spec import LONGEST_ROW
from fp8func.recipe import TENSOR, resolve
from fp8func.state.types import LinearState

Tensors = tuple[Maybe, ...]
_COUNT, _SAVED = len(Inputs._fields), len(Saved._fields)
_NO_GRADS = (None,) * (_COUNT - 4)


class FusedPlan:
    """A norm if `eps` is given, a linear layer, and then SwiGLU and a second one if `down` is.

    Its tensors are the first layer's inputs, the norm's weight, and the second layer's inputs.
    """

    def __init__(self, eps: float | None, first: LinearPlan, down: LinearPlan | None) -> None:
        self.eps, self.first, self.down = eps, first, down
        self.recipe, self.differentiable = first.recipe, (down or first).differentiable

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        first, t = self.first, Inputs._make(tensors[:_COUNT])
        spec = first.x_spec if self.eps is None else first.x_spec._replace(producer="rms_norm", eps=self.eps)
        x = first.cast_input(t, spec, (tensors[_COUNT], None))
        y, leaves, saved = first.project(t, x)
        made = (*saved, x.byproduct)
        if self.down is None:
            return y, leaves, made
        del x
        t = Inputs(y, *tensors[_COUNT + 2 :])
        out, more, saved = self.down.project(t, self.down.cast_input(t, self.down.x_spec._replace(producer="swiglu")))
        return out, (*leaves, *more), (*made, y, *saved)

    def keep(self, tensors: Tensors) -> Tensors:
        kept = self.first.keep(tensors[:_COUNT])
        kept = (kept[0] if self.eps is None else tensors[0], *kept[1:], tensors[_COUNT])
        return kept if self.down is None else (*kept, *self.down.keep(tensors[_COUNT + 1 :]))

    def shape(self, tensors: Tensors) -> tuple[int, ...]:
        shape = self.first.shape(tensors)
        return shape if self.down is None else (*shape, tensors[_COUNT + 2].shape[0])

    def backward(self, g: Tensor, kept: Tensors, made: Tensors, shape: Any) -> Tensors:
        first, t, saved = self.first, Inputs._make(kept[:_COUNT]), Saved._make(made[:_SAVED])
        norm_weight, rstd, options = kept[_COUNT], made[_SAVED], first.options
        if self.down is None:
            cast, down_grads = first.cast_gradient(g, t, saved, first.g_spec), ()
        else:
            cast, down_grads = self._through_swiglu(self.down, g, kept, made, shape)  # type: ignore[assignment]
        grad_x = first.grad_input(g, cast, t, saved, shape) if options.grad_input else None
        grad_w = grad_norm = None
        if options.grad_weight:
            if cast.data_t is None and cast.data is not None:
                cast = cast._replace(data=None, data_t=ops.transpose(cast.data, first.recipe.emulate))
            grad_w = first.grad_weight(cast, self._input_t(t, saved, norm_weight, rstd, cast), saved, shape)
        if grad_x is not None and self.eps is not None:
            grad_x, grad_norm = ops.rms_norm_backward(grad_x, t.x, rstd, norm_weight)
        grad_bias = first.grad_bias(g)
        return (
            grad_x,
            grad_w,
            grad_bias,
            first.grad_probe(cast, t, saved),
            *_NO_GRADS,
            grad_norm,
            *down_grads,
            None,
        )

    def _input_t(self, t: Inputs, saved: Saved, norm_weight: Maybe, rstd: Maybe, cast: Cast) -> Maybe:
        first = self.first
        if self.eps is None:
            return first.input_t(t, saved)
        spec = again(first.recipe.input, first.recipe.emulate)._replace(producer="rms_norm_again")
        leaves, extra = (None, saved.x_scale, None), (norm_weight, rstd)
        return ops.cast(t.x, spec, leaves, extra=extra, after=first.anchor(cast)).data_t

    def _through_swiglu(
        self, down: LinearPlan, g: Tensor, kept: Tensors, made: Tensors, shape: Any
    ) -> tuple[Cast, Tensors]:
        """The first layer's grad_output, already cast, and the second layer's gradients.

        The one pass over gate and up also casts the activation for the second layer's grad_weight. It writes
        the gradient in one layout only, so that the other need not exist beside the activation's cotangent.
        """
        t, gate_up, saved = (
            Inputs._make(kept[_COUNT + 1 :]),
            made[_SAVED + 1],
            Saved._make(made[_SAVED + 2 :]),
        )
        shape, trained = (shape[0], shape[2] // 2, shape[3]), down.options.grad_weight
        outer = down.cast_gradient(g, t, saved, down.g_spec)
        hidden = down.recipe.input.format if trained else ""
        cast = self.first.cast_gradient(
            gate_up,
            Inputs._make(kept[:_COUNT]),
            Saved._make(made[:_SAVED]),
            self.first.g_spec._replace(rows=True, columns=False, producer="swiglu_grad", hidden=hidden),
            (down.grad_input(g, outer, t, saved, shape), saved.x_scale if trained else None),
        )
        grad_w = down.grad_weight(outer, cast.byproduct, saved, shape) if trained else None
        grad_bias = down.grad_bias(g)
        return cast._replace(byproduct=None), (None, grad_w, grad_bias, down.grad_probe(outer, t, saved))


_plan_fused = functools.cache(FusedPlan)


@functools.cache
def _recipe_fuses(key: str) -> bool:
    recipe = resolve(key)
    return recipe.input.block == TENSOR and not (recipe.high_precision or recipe.higher_order)


def _fused_plan(
    constants: tuple[Constants, ...],
    eps: float,
    compiling: bool,
    norm_weight: Maybe,
    t: Inputs,
    second: Inputs | None,
) -> tuple[FusedPlan, Tensors] | None:
    """The plan and its tensors, or None where no fused kernel applies."""
    normed = norm_weight is not None
    if not all(_recipe_fuses(each[0]) for each in constants) or _torch.in_vmap() or _torch.forward_mode_depth():
        return None
    if t.x.dtype == torch.float64 or (normed and t.x.shape[1] > LONGEST_ROW):
        return None
    tracked = _torch.is_tracked(t.x) or _torch.is_tracked(norm_weight)
    first, t = plan_layer(constants[0], compiling, t, t.x.dtype, tracked, normed)
    if second is None:
        return _plan_fused(eps, first, None), (*t, norm_weight)
    down, second = plan_layer(constants[1], compiling, second, first.options.dtype, first.differentiable, True)
    if second.w.shape[1] % 16 or t.bias is not None or down.differentiable != first.differentiable:
        return None
    return _plan_fused(eps if normed else None, first, down), (*t, norm_weight, *second)


@torch.compiler.allow_in_graph
def _run(constants: tuple[Constants, ...], eps: float, compiling: bool, norm_weight: Maybe, *tensors: Maybe) -> Any:
    t, second = Inputs._make(tensors[:_COUNT]), Inputs(None, *tensors[_COUNT:]) if tensors[_COUNT:] else None
    if (fused := _fused_plan(constants, eps, compiling, norm_weight, t, second)) is not None:
        return autograd.run(*fused)
    x = t.x if norm_weight is None else F.rms_norm(t.x, t.x.shape[1:], norm_weight, eps).to(t.x.dtype)
    y, leaves = run_layer(constants[0], compiling, x, *t[1:])
    if second is None:
        return y, leaves
    y, more = run_layer(constants[1], compiling, swiglu(y), *second[1:])
    return y, (*leaves, *more)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def apply_fused(
    x: Tensor, norm_weight: Tensor | None, eps: float | None, first: Layer, down: Layer | None = None
) -> tuple[Tensor, tuple[LinearState, ...]]:
    """The output, and each layer's new state."""
    constants, tensors = [first.check(x)], first.tensors()
    if norm_weight is not None:
        checks.norm(norm_weight, eps, x)
    if down is not None:
        checks.weight(down.weight)
        rows, hidden = first.weight.shape[0], down.weight.shape[1]
        if rows != 2 * hidden:
            raise ValueError(f"w_down takes {hidden} features, so w_gate_up needs {2 * hidden} rows, but has {rows}")
        constants.append(down.check(x.new_empty((0, hidden), dtype=constants[0][1])))
        tensors += down.tensors()
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    y, leaves = _run(tuple(constants), eps, torch.compiler.is_compiling(), norm_weight, as_tokens(x), *tensors)
    states = (first.renewed(leaves[:6]),) if down is None else (first.renewed(leaves[:6]), down.renewed(leaves[6:]))
    return like_tokens(y, x), states


def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    w: Tensor | QuantizedWeight,
    state: LinearState,
    *,
    eps: float = 1e-6,
    bias: Tensor | None = None,
) -> tuple[Tensor, LinearState]:
    """`linear(F.rms_norm(x, x.shape[-1:], norm_weight, eps), w, state, bias=bias)`, the norm fused with the cast."""
    checks.state(state, "rms_norm_linear")
    checks.floating("norm_weight", norm_weight)
    y, (state,) = apply_fused(x, norm_weight, eps, Layer(w, bias, state, recast_weight=True))
    return y, state


def swiglu_mlp(
    x: Tensor,
    w_gate_up: Tensor | QuantizedWeight,
    w_down: Tensor | QuantizedWeight,
    state: tuple[LinearState, LinearState],
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, tuple[LinearState, LinearState]]:
    """An optional RMSNorm, one GEMM for gate and up (gate's rows first), `silu(gate) * up`, and the down GEMM.

    `state` is a pair: the first GEMM's state and the second's.
    """
    if not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError("swiglu_mlp takes a pair of states, one for each GEMM: (init_state(), init_state())")
    for each in state:
        checks.state(each, "swiglu_mlp, for each GEMM,")
    layers = (
        Layer(w_gate_up, None, state[0], recast_weight=True),
        Layer(w_down, None, state[1], recast_weight=True),
    )
    y, states = apply_fused(x, norm_weight, eps, *layers)
    return y, list(states) if isinstance(state, list) else states  # type: ignore[return-value]
