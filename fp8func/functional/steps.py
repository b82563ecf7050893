"""Which casts and GEMMs a layer needs, and what it holds between its passes, decided once for each `Options`."""

import torch
from torch import Tensor

from fp8func import ops, scaling
from fp8func.functional.call import LayerOptions, Options
from fp8func.ops import CastSpec, Float8, GemmSpec, Operand, Operators, Scales, Source, need
from fp8func.ops.binding import Cast, Matmul
from fp8func.ops.spec import make, pad, round_up
from fp8func.recipe import GEMMS, TENSOR, Rule, resolve


def bind_cast(spec: CastSpec, operators: Operators) -> Cast:
    if spec.rows or spec.columns:
        return operators.cast(spec if spec.rule.kind == "delayed" else spec._replace(report=""))
    return lambda source, scales=None, earlier=None, after=None: Operand(source=source)  # type: ignore[misc]


def record(seen: Tensor, rule: Rule, scales: Scales, emulate: bool) -> Scales | None:
    """A state after it has seen a matrix that is not cast, or an amax. That takes two launches, and torch twenty."""
    if scales.history is None:
        return None
    source = Source(seen if seen.ndim else seen.reshape(1, 1))
    return ops.cast(CastSpec(rule, report="state", emulate=emulate), source, scales).renewed


class Side:
    """The input or a weight: cast in the forward pass, and needed transposed in the backward pass."""

    def __init__(
        self,
        spec: CastSpec,
        options: Options,
        operators: Operators,
        *,
        wanted: bool,
        exact: bool,
        precast: bool = False,
    ) -> None:
        """The transpose is `wanted` for a float8 GEMM, and the operand itself held if `exact`."""
        self.spec, self.options, self.cast = spec, options, bind_cast(spec, operators)
        self.wanted, self.exact, self.precast = wanted, exact, precast
        # Rowwise and blockwise scales are simply measured again.
        rule = spec.rule.given() if spec.rule.block == TENSOR else spec.rule
        producer = "rms_norm_again" if spec.producer == "rms_norm" else spec.producer
        self.again = operators.cast(spec._replace(rule=rule, rows=False, columns=True, report="", producer=producer))
        if spec.producer == "rms_norm" and spec.rule.block[1]:  # a tile of blocks holds no whole row
            measure = operators.cast(spec._replace(rule=Rule("dynamic", rule.format), rows=False, report=""))
            cast = bind_cast(spec._replace(producer=producer), operators)
            self.cast = lambda source, scales: cast(source._replace(rstd=measure(source).byproduct))  # type: ignore[assignment, misc]

    def hold(self, x: Operand) -> Operand:
        """As much of a cast as the backward pass needs."""
        columns, source, rows = x.columns if self.wanted else None, x.source, None
        if self.precast:
            rows = x.rows if self.options.exact or (self.wanted and columns is None) else None
        if not (self.exact or (self.wanted and columns is None and rows is None)):
            source = None
        elif source is not None and x.byproduct is not None:
            source = source._replace(rstd=x.byproduct)
        return make(Operand, (rows, columns, x.scale, x.seen, None, source, None, None))

    def columns(self, held: Operand, g: Operand) -> Float8:
        """The transposed cast. One that is made again waits for `g`, so the compiler leaves it in this pass."""
        if held.columns is not None:
            return held.columns
        rule, after = self.spec.rule, need(g.rows or g.columns).scale if self.options.partitioned else None
        if held.rows is not None and rule.block == TENSOR:
            return ops.transpose(held.rows, self.spec.emulate, after)
        source = need(held.source) if held.rows is None else Source(scaling.dequantize(*held.rows, rule.block))
        if self.spec.producer == "plain" and not (
            rule.via_bfloat16 or self.options.routing
        ):  # an input left to the compiler
            return _transposed_cast(source.x, need(held.scale), rule)
        return need(self.again(source, Scales(None, held.scale), after=after).columns)


class Steps:
    """One layer's operators. A GEMM is None if it runs in high precision, or not at all."""

    def __init__(self, options: Options, own: LayerOptions, operators: Operators) -> None:
        self.options, self.recipe = own, (recipe := resolve(own.recipe))

        def gemm(name: str, needed: bool, dtype: torch.dtype) -> Matmul | None:
            a, b = (getattr(recipe, operand) for operand in GEMMS[name])
            dtype_name, fast = str(dtype).removeprefix("torch."), name in recipe.fast_accum
            spec = GemmSpec(a.block, b.block, dtype_name, fast, recipe.emulate, options.autocast, b.format)
            return operators.matmul(spec) if needed and name not in recipe.high_precision else None

        self.output = gemm("output", True, options.dtype)
        self.grad_input = gemm("grad_input", options.grad_input, options.x_dtype)
        self.grad_weight = gemm("grad_weight", own.grad_weight, own.dtype)
        output, grad_input, grad_weight = (
            each is not None for each in (self.output, self.grad_input, self.grad_weight)
        )

        report = "state" if not own.module else "amax" if own.probed else ""
        spec = CastSpec(recipe.weight, output, grad_input and not (own.recast and output), report, recipe.emulate)
        exact = options.exact or (options.grad_input and not grad_input)
        self.weight = Side(spec, options, operators, wanted=grad_input, exact=exact, precast=own.precast)

        report = "" if not own.probed else "probes" if own.module else "probe"
        self.grad_spec = CastSpec(recipe.grad_output, grad_input, grad_weight, report, recipe.emulate)
        self.grad_output = bind_cast(self.grad_spec, operators)


def input_side(options: Options, layers: list[Steps], operators: Operators) -> Side:
    """The input of these layers, which scale it alike."""
    recipe, output = layers[0].recipe, layers[0].output is not None
    wanted = any(steps.grad_weight is not None for steps in layers)
    # A produced input is computed again in the backward pass. So is any other that the compiler can recompute:
    # its second cast then fuses with that, and neither is held. Tokens are smaller than a cast of all their copies.
    produced = options.producer != "plain"
    fuses = options.partitioned and recipe.input.block == TENSOR and not options.routing
    late = output and (produced or fuses or options.routing == "shared")
    if options.layers[0].module:
        report = "amax" if any(own.probed for own in options.layers) else ""
    else:
        report = "amax" if layers[1:] else "state"
    spec = CastSpec(recipe.input, output, wanted and not late, report, recipe.emulate, options.producer)
    exact = options.exact or produced or any(steps.options.grad_weight and not steps.grad_weight for steps in layers)
    return Side(
        spec._replace(activation=options.activation, eps=options.eps), options, operators, wanted=wanted, exact=exact
    )


def _transposed_cast(x: Tensor, scale: Tensor, rule: Rule) -> Float8:
    """The forward pass's cast of `x` again, transposed, in operators that the compiler can fuse."""
    if x.dtype in (torch.bfloat16, torch.float16):
        # Fused code skips rounding to 16 bits, and would cast other values than the forward pass did.
        # Arithmetic on the bits forces the rounding; this one changes only the sign of a negative zero.
        bits = x.view(torch.int16)
        x = torch.where(bits == -0x8000, 0, bits).view(x.dtype)
    data = scaling.to_float8(x, scale, rule).view(torch.uint8)  # it may be held, and `scan` cannot stack float8
    return Float8(pad(data.mT, round_up(x.shape[1], 16), round_up(x.shape[0], 16)).contiguous(), scale)
