"""The mathematics of a float8 linear layer: three casts and three GEMMs.

    output      = input        @ weight.T
    grad_input  = grad_output  @ weight
    grad_weight = grad_output.T @ input

A float8 GEMM contracts the last axis of both operands, so each operand is needed in two layouts, and one pass
writes both. Derivatives are straight-through: a cast counts as the identity.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import ops, scaling
from fp8func.ops import Cast, CastSpec, GemmSpec, probe
from fp8func.ops.spec import pad, round_up
from fp8func.recipe import GEMMS, TENSOR, Rule, resolve

# Tensors that are None in some plans. The plan knows which; a type checker cannot.
Maybe = Any


class Inputs(NamedTuple):
    """Every tensor that a layer reads. The first four can have gradients."""

    x: Maybe
    w: Maybe  # only the gradient's handle, if the weight is cast already
    bias: Maybe
    probe: Maybe
    x_history: Maybe
    x_scale: Maybe
    x_initialized: Maybe
    w_history: Maybe
    w_scale: Maybe
    w_initialized: Maybe
    g_scale: Maybe
    g_initialized: Maybe
    w_data: Maybe = None  # a weight that is cast already
    w_data_scale: Maybe = None
    w_data_t: Maybe = None
    w_data_scale_t: Maybe = None
    w_amax: Maybe = None


class Saved(NamedTuple):
    """What the forward pass makes for the backward pass."""

    x_t: Maybe
    x_scale: Maybe
    x_amax: Maybe
    w_t: Maybe
    w_scale: Maybe
    w_amax: Maybe


class Options(NamedTuple):
    """All that decides a plan."""

    recipe: str  # Recipe.key
    dtype: torch.dtype  # of the output
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    grad_input: bool
    grad_weight: bool
    grad_bias: bool
    probed: bool
    module: bool  # report amaxes through the probe, not in a new state
    precast: bool
    recast_weight: bool  # keep the weight, not its cast, and cast it again in the backward pass
    partitioned: bool  # the compiler will split this graph into a forward and a backward one
    produced: bool  # a fused layer computes the input on the way, in both passes


def again(rule: Rule, emulate: bool) -> CastSpec:
    """An earlier cast's transposed layout. Rowwise and blockwise scales are simply measured again."""
    return CastSpec(rule.given() if rule.block == TENSOR else rule, columns=True, emulate=emulate)


class LinearPlan:
    """Which casts and GEMMs a call needs, decided once for all calls with the same options."""

    def __init__(self, options: Options) -> None:
        self.options, self.recipe = options, (recipe := resolve(options.recipe))
        self.differentiable = options.grad_input or options.grad_weight or options.grad_bias
        needed = {"output": True, "grad_input": options.grad_input, "grad_weight": options.grad_weight}
        dtypes = {"output": options.dtype, "grad_input": options.x_dtype, "grad_weight": options.w_dtype}
        self.gemms = {
            gemm: GemmSpec(
                getattr(recipe, a).block,
                getattr(recipe, b).block,
                str(dtypes[gemm]).removeprefix("torch."),
                gemm in recipe.fast_accum,
                recipe.emulate,
            )
            for gemm, (a, b) in GEMMS.items()
            if needed[gemm] and gemm not in recipe.high_precision
        }
        output, grad_input, grad_weight = (gemm in self.gemms for gemm in GEMMS)
        self.recast_weight = options.recast_weight and output and grad_input and not options.precast
        # Left to the compiler, the input's second cast fuses with whatever recomputes the input, and neither
        # is held.
        self.recast_input = output and grad_weight and recipe.input.block == TENSOR
        self.recast_input &= options.partitioned or options.produced
        report = "state" if not options.module else "amax" if options.probed else ""
        self.x_spec = self._spec(recipe.input, output, grad_weight and not self.recast_input, report)
        self.w_spec = self._spec(recipe.weight, output, grad_input and not self.recast_weight, report)
        report = "" if not options.probed else "probes" if options.module else "probe"
        self.g_spec = self._spec(recipe.grad_output, grad_input, grad_weight, report)
        self.w_again = again(recipe.weight, recipe.emulate)
        self.keeps_x = recipe.higher_order or self.recast_input or (options.grad_weight and not grad_weight)
        self.keeps_w = recipe.higher_order or self.recast_weight or (options.grad_input and not grad_input)

    def _spec(self, rule: Rule, rows: bool, columns: bool, report: str) -> CastSpec:
        report = report if rule.kind == "delayed" and (rows or columns) else ""
        return CastSpec(rule, rows, columns, report, self.recipe.emulate)

    def forward(self, tensors: tuple[Maybe, ...]) -> tuple[Tensor, tuple[Maybe, ...], tuple[Maybe, ...]]:
        """The output, the input's and weight's new leaves, and what the backward pass needs."""
        t = Inputs._make(tensors)
        return self.project(t, self.cast_input(t, self.x_spec))

    def cast_input(self, t: Inputs, spec: CastSpec, extra: tuple[Maybe, Maybe] = (None, None)) -> Cast:
        return _cast(t.x, spec, t.x_history, t.x_scale, t.x_initialized, extra)

    def project(self, t: Inputs, x: Cast) -> tuple[Tensor, tuple[Maybe, ...], Saved]:
        options = self.options
        w = Cast() if options.precast else _cast(t.w, self.w_spec, t.w_history, t.w_scale, t.w_initialized)
        bias = None if t.bias is None else t.bias.to(options.dtype)
        if (spec := self.gemms.get("output")) is None:
            y = torch.nn.functional.linear(t.x.to(options.dtype), t.w.to(options.dtype), bias)
        else:
            data, scale = (t.w_data, t.w_data_scale) if options.precast else (w.data, w.scale)
            y = ops.matmul(x.data, x.scale, data, scale, bias, t.x.shape[0], t.w.shape[0], spec)
        x_amax, w_amax = (x.report, w.report) if options.module else (None, None)
        saved = Saved(x.data_t, _scale_t(x), x_amax, w.data_t, _scale_t(w), w_amax)
        return y, (None,) * 6 if options.module else (*x[4:7], *w[4:7]), saved

    def keep(self, tensors: tuple[Maybe, ...]) -> tuple[Maybe, ...]:
        """The inputs that the backward pass reads, with None for the others."""
        t = Inputs._make(tensors)
        kept = (
            t.x if self.keeps_x else None,
            t.w if self.keeps_w else None,
            *[None] * 8,
            t.g_scale,
            t.g_initialized,
        )
        if not (self.options.precast and self.options.grad_input):
            return (*kept, None, None, None, None, t.w_amax)
        return (*kept, t.w_data if t.w_data_t is None else None, *t[13:])

    def backward(self, g: Tensor, kept: tuple[Maybe, ...], made: tuple[Maybe, ...], shape: Any) -> tuple[Maybe, ...]:
        """Gradients for the input, weight, bias and probe, and last the scale that grad_output got."""
        t, saved = Inputs._make(kept), Saved._make(made)
        cast = self.cast_gradient(g, t, saved, self.g_spec)
        grad_input = grad_weight = None
        if self.options.grad_weight:
            grad_weight = self._grad_weight(g, cast, t, saved, shape)
        if self.options.grad_input:
            grad_input = self.grad_input(g, cast, t, saved, shape)
        return grad_input, grad_weight, self.grad_bias(g), self.grad_probe(cast, t, saved), cast.scale

    def cast_gradient(
        self, g: Tensor, t: Inputs, saved: Saved, spec: CastSpec, extra: tuple[Maybe, Maybe] = (None, None)
    ) -> Cast:
        if not (spec.rows or spec.columns):
            return Cast()
        amaxes = self._amaxes(t, saved) if spec.report == "probes" else (None, None)
        return ops.cast(g, spec, (None, t.g_scale, t.g_initialized), amaxes, extra)

    def _amaxes(self, t: Inputs, saved: Saved) -> tuple[Maybe, Maybe]:
        return saved.x_amax, t.w_amax if self.options.precast else saved.w_amax

    def grad_bias(self, g: Tensor) -> Tensor | None:
        """The dtype is explicit, since the compiler traces this pass under autocast and eager code does not."""
        return g.sum(0, dtype=self.options.w_dtype) if self.options.grad_bias else None

    def grad_probe(self, g: Cast, t: Inputs, saved: Saved) -> Tensor | None:
        if g.report is not None or not self.options.module:
            return g.report
        known = [amax for amax in self._amaxes(t, saved) if amax is not None and self.options.probed]
        return probe.encode_all(known[0], *self._amaxes(t, saved), None) if known else None

    def grad_input(self, g: Maybe, cast: Cast, t: Inputs, saved: Saved, shape: Any) -> Tensor:
        if (spec := self.gemms.get("grad_input")) is None:
            return (g @ t.w.to(g.dtype)).to(self.options.x_dtype)
        w_t, scale = self._weight_t(t, saved, self.anchor(cast))
        return ops.matmul(cast.data, cast.scale, w_t, scale, None, shape[0], shape[1], spec)

    def anchor(self, g: Cast) -> Tensor | None:
        """What a repeated cast waits for, so that the compiler leaves it in the backward pass."""
        return (g.scale_t if g.scale is None else g.scale) if self.options.partitioned else None

    def _weight_t(self, t: Inputs, saved: Saved, after: Tensor | None) -> tuple[Maybe, Maybe]:
        rule = self.recipe.weight
        if saved.w_t is not None:
            return saved.w_t, saved.w_scale
        if t.w_data_t is not None:
            return t.w_data_t, t.w_data_scale if t.w_data_scale_t is None else t.w_data_scale_t
        if rule.block == TENSOR and self.options.precast:
            return ops.transpose(t.w_data, self.recipe.emulate, after), t.w_data_scale
        if rule.block == TENSOR:
            return ops.cast(t.w, self.w_again, (None, saved.w_scale, None), after=after).data_t, saved.w_scale
        w = scaling.dequantize(t.w_data, t.w_data_scale, rule.block) if self.options.precast else t.w
        return ops.cast(w, self.w_again, after=after)[2:4]

    def _grad_weight(self, g: Tensor, cast: Cast, t: Inputs, saved: Saved, shape: Any) -> Tensor:
        if "grad_weight" not in self.gemms:
            return (g.mT @ t.x.to(g.dtype)).to(self.options.w_dtype)
        return self.grad_weight(cast, self.input_t(t, saved), saved, shape)

    def input_t(self, t: Inputs, saved: Saved) -> Tensor:
        return _transposed_cast(t.x, saved.x_scale, self.recipe.input) if self.recast_input else saved.x_t

    def grad_weight(self, cast: Cast, x_t: Maybe, saved: Saved, shape: Any) -> Tensor:
        spec = self.gemms["grad_weight"]
        return ops.matmul(cast.data_t, _scale_t(cast), x_t, saved.x_scale, None, shape[2], shape[1], spec)

    def shape(self, tensors: tuple[Maybe, ...]) -> tuple[int, int, int]:
        """Tokens, input features and output features."""
        return (*tensors[0].shape, tensors[1].shape[0])


def _cast(
    x: Tensor,
    spec: CastSpec,
    history: Maybe,
    scale: Maybe,
    initialized: Maybe,
    extra: tuple[Maybe, Maybe] = (None, None),
) -> Cast:
    if not (spec.rows or spec.columns):
        return Cast()
    return ops.cast(x, spec, (history if spec.report == "state" else None, scale, initialized), extra=extra)


def _scale_t(cast: Cast) -> Tensor | None:
    return cast.scale if cast.scale_t is None else cast.scale_t


def _transposed_cast(x: Tensor, scale: Tensor, rule: Rule) -> Tensor:
    """The forward pass's cast of `x` again, transposed, in operators that the compiler can fuse."""
    if x.dtype in (torch.bfloat16, torch.float16):
        # Fused code skips rounding to 16 bits, and would cast other values than the forward pass did.
        # Arithmetic on the bits forces the rounding; this one changes only the sign of a negative zero.
        bits = x.view(torch.int16)
        x = torch.where(bits == -0x8000, 0, bits).view(x.dtype)
    data = scaling.to_float8(x, scale, rule)
    return pad(data.mT, round_up(x.shape[1], 16), round_up(x.shape[0], 16)).contiguous()


# Plans of other kinds by recipe key, for the diagnostics. Read when a plan is built, never on a later call.
PLAN_TYPES: dict[str, type[LinearPlan]] = {}
plan_linear = functools.cache(lambda *options: PLAN_TYPES.get(options[0], LinearPlan)(Options(*options)))
