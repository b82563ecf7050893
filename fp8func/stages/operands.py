"""Which casts and GEMMs a layer needs, and what it saves between its passes, decided once for each `Options`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import ops, scaling, tracing
from fp8func.ops import Amaxes, CastCall, CastSpec, Float8, GemmSpec, Operand, Product, Scales, Source, required
from fp8func.ops.casts.producers import PRODUCERS
from fp8func.ops.casts.unquantized import produce
from fp8func.ops.spec import dtype_name, pad, round_up
from fp8func.ops.values import NO_AMAXES
from fp8func.recipe import GEMMS, TENSOR, Rule, resolve
from fp8func.stages.call import LayerOptions, Options
from fp8func.stages.stage import Operators


def cast_call(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes = NO_AMAXES) -> CastCall:
    """A cast's arguments. Only a delayed cast reports its amax, by adding to `earlier.probes` if it has them."""
    report = spec.report if spec.rule.kind == "delayed" else ""
    if report == "probes" and earlier.probes is not None:
        return CastCall(spec._replace(report="added"), source, scales, earlier)
    return CastCall(spec._replace(report=report), source, scales, earlier._replace(probes=None))


def run_cast(operators: Operators, call: CastCall, after: Tensor | None = None) -> Operand:
    """Run a cast, unless no float8 GEMM reads the operand."""
    return operators.cast(*call, after) if call.spec.rows or call.spec.columns else Operand(source=call.source)


def _can_share_launch(operators: Operators, specs: Sequence[Any]) -> bool:
    return operators.matmul is ops.matmul and len(set(specs)) == 1


def run_products(operators: Operators, specs: Sequence[Any], products: Sequence[Product]) -> list[Tensor]:
    if _can_share_launch(operators, specs) and (together := ops.matmul_together(specs[0], products, False)):
        return together
    return [operators.matmul(spec, *product) for spec, product in zip(specs, products, strict=True)]


def sum_products(operators: Operators, specs: Sequence[Any], products: Sequence[Product]) -> Tensor | None:
    if _can_share_launch(operators, specs) and (together := ops.matmul_together(specs[0], products, True)):
        return together[0]
    total = None
    for spec, product in zip(specs, products, strict=True):
        total = operators.matmul(spec, *product._replace(addend=total))
    return total


def record(seen: Tensor, rule: Rule, scales: Scales, emulate: bool) -> Scales | None:
    """The state after it has seen an amax, or a matrix that is not cast.

    This is a cast that writes no data. It takes two launches, where torch's operators take twenty.
    """
    if scales.history is None:
        return None
    source = Source(seen if seen.ndim else seen.reshape(1, 1))
    return ops.cast(CastSpec(rule, report="state", emulate=emulate), source, scales).renewed


class ForwardOperand:
    """The input or a weight: cast in the forward pass, and needed transposed in the backward pass."""

    def __init__(
        self,
        spec: CastSpec,
        options: Options,
        operators: Operators,
        *,
        needs_columns: bool,
        needs_source: bool,
        precast: bool = False,
    ) -> None:
        self.spec = spec
        self.options = options
        self.operators = operators
        self.needs_columns = needs_columns  # for a float8 GEMM of the backward pass
        self.needs_source = needs_source  # for a GEMM in high precision, or for a prologue's gradient
        self.precast = precast
        self.again = PRODUCERS[spec.producer].again

    def cast(self, source: Source, scales: Scales) -> Operand:
        spec = self.spec
        if not (self.again and spec.rule.block[1]):
            return run_cast(self.operators, cast_call(spec, source, scales))
        # A norm's moments need whole rows, which a tile of blocks does not hold. So a separate pass measures them.
        measure = spec._replace(rule=Rule("dynamic", spec.rule.format), rows=False, report="")
        source = source._replace(moments=self.operators.cast(measure, source).byproduct)
        return run_cast(self.operators, cast_call(spec._replace(producer=self.again), source, scales))

    def values(self, source: Source, dtype: torch.dtype) -> Tensor:
        """The matrix in high precision, from a saved source."""
        if self.spec.producer == "plain":
            return source.x.to(dtype)
        return produce(self.spec._replace(producer=self.again or self.spec.producer), source, dtype)

    def to_save(self, cast: Operand) -> Operand:
        """As much of a cast as the backward pass needs."""
        columns = cast.columns if self.needs_columns else None
        lacks_columns = self.needs_columns and columns is None
        rows = cast.rows if self.precast and (self.options.exact or lacks_columns) else None
        source = cast.source if self.needs_source or (lacks_columns and rows is None) else None
        if source is not None and cast.byproduct is not None:
            source = source._replace(moments=cast.byproduct)
        return Operand(rows, columns, cast.scale, cast.seen, source=source)

    def columns(self, saved: Operand, grad: Operand) -> Float8:
        """The transposed cast. If it is made again, it waits for `grad`, which keeps it in the backward pass."""
        after = required(grad.rows or grad.columns).scale if self.options.partitioned else None
        if (call := self._second_cast(saved)) is not None:
            return required(run_cast(self.operators, call, after).columns)
        return saved.columns or ops.transpose(required(saved.rows), self.spec.emulate, after)

    def _second_cast(self, saved: Operand) -> CastCall | None:
        """The cast that gives the transpose; or None if that was saved, or can be copied from the saved rows."""
        rule = self.spec.rule
        if saved.columns is not None or (saved.rows is not None and rule.block == TENSOR):
            return None
        source = required(saved.source) if saved.rows is None else Source(_dequantized(saved.rows, rule))
        spec = self.spec._replace(rows=False, columns=True, report="", producer=self.again or self.spec.producer)
        if rule.block == TENSOR:  # rowwise and blockwise scales are simply measured again
            spec = spec._replace(rule=rule.given())
        return cast_call(spec, source, Scales(None, saved.scale))

    def with_fusable_columns(self, saved: Operand) -> Operand:
        """Add a plain input's second cast, made by torch's operators.

        The compiler can fuse those with the code that recomputes the input.
        """
        is_plain = self.spec.producer == "plain" and self.spec.rule.block == TENSOR and not self.options.routing
        is_held = saved.columns is not None or self.precast
        if is_held or not (is_plain and self.needs_columns and self.options.partitioned):
            return saved
        columns = _transposed_cast(required(saved.source).x, required(saved.scale), self.spec.rule)
        return saved._replace(columns=columns, source=saved.source if self.needs_source else None)


class LayerWork:
    """One layer's casts and GEMMs. A GEMM is None if it runs in high precision, or not at all."""

    def __init__(self, options: Options, layer: LayerOptions, operators: Operators) -> None:
        self.options = layer
        self.recipe = recipe = resolve(layer.recipe)
        self.output = self._gemm("output", options.dtype, options)
        is_narrow = PRODUCERS[options.producer].narrow_grad and options.x_dtype == torch.float32
        grad_dtype = options.dtype if is_narrow else options.x_dtype
        self.grad_input = self._gemm("grad_input", grad_dtype, options) if options.grad_input else None
        self.grad_weight = self._gemm("grad_weight", layer.dtype, options) if layer.grad_weight else None
        output, grad_input, grad_weight = (
            gemm is not None for gemm in (self.output, self.grad_input, self.grad_weight)
        )

        report = "state" if not layer.module else "amax" if layer.probed else ""
        spec = CastSpec(recipe.weight, output, grad_input and not (layer.recast and output), report, recipe.emulate)
        needs_source = options.exact or (options.grad_input and not grad_input)
        self.weight = ForwardOperand(
            spec, options, operators, needs_columns=grad_input, needs_source=needs_source, precast=layer.precast
        )

        report = "" if not layer.probed else "probes" if layer.module else "probe"
        self.grad_output = CastSpec(recipe.grad_output, grad_input, grad_weight, report, recipe.emulate)
        # grad_output's cast can sum the bias's gradient, but only in float32, and not for each expert.
        is_float64 = torch.float64 in (options.dtype, layer.dtype)
        if layer.grad_bias and (grad_input or grad_weight) and not (is_float64 or options.routing):
            self.grad_output = self.grad_output._replace(column_sums=dtype_name(layer.dtype))

    def _gemm(self, name: str, dtype: torch.dtype, options: Options) -> GemmSpec | None:
        if name in self.recipe.high_precision:
            return None
        a, b = (getattr(self.recipe, operand) for operand in GEMMS[name])
        out_dtype, is_fast = dtype_name(dtype), name in self.recipe.fast_accum
        return GemmSpec(a.block, b.block, out_dtype, is_fast, self.recipe.emulate, options.autocast, b.format)


def shared_input(options: Options, layers: list[LayerWork], operators: Operators) -> ForwardOperand:
    """The input of layers that all scale it in the same way."""
    recipe, is_cast = layers[0].recipe, layers[0].output is not None
    needs_columns = any(layer.grad_weight is not None for layer in layers)
    # In three cases the transposed cast is made in the backward pass, and not held. A prologue's source is held anyway.
    # The compiler can fuse the cast with its recomputation of the input, and then holds neither. And the tokens of
    # experts take less memory than a cast of all their copies.
    has_prologue = options.producer != "plain"
    fuses = options.partitioned and recipe.input.block == TENSOR and not options.routing
    is_cast_again = is_cast and (has_prologue or fuses or options.routing == "shared")
    if options.layers[0].module:
        report = "amax" if any(layer.probed for layer in options.layers) else ""
    else:
        report = "amax" if layers[1:] else "state"
    spec = CastSpec(recipe.input, is_cast, needs_columns and not is_cast_again, report, recipe.emulate)
    spec = spec._replace(producer=options.producer, activation=options.activation, eps=options.eps)
    spec = spec._replace(cap=options.limit)
    has_exact_gemm = any(layer.options.grad_weight and layer.grad_weight is None for layer in layers)
    needs_source = options.exact or has_prologue or has_exact_gemm or any(layer.adapted for layer in options.layers)
    return ForwardOperand(
        spec, options, operators, needs_columns=needs_columns, needs_source=needs_source, precast=options.precast
    )


@tracing.step(lambda cast, rule: tracing.dense(cast.data.shape))
def _dequantized(cast: Float8, rule: Rule) -> Tensor:
    return scaling.dequantize(*cast, rule.block).contiguous()


def _transposed_cast(x: Tensor, scale: Tensor, rule: Rule) -> Float8:
    if x.dtype in (torch.bfloat16, torch.float16):
        # Fused code skips rounding to 16 bits, and would cast other values than the forward pass did.
        # Arithmetic on the bits forces the rounding; this one changes only the sign of a negative zero.
        bits = x.view(torch.int16)
        x = torch.where(bits == -0x8000, 0, bits).view(x.dtype)
    data = scaling.to_float8(x, scale, rule).view(torch.uint8)  # as bytes, because `scan` cannot stack float8
    return Float8(pad(data.mT, round_up(x.shape[1], 16), round_up(x.shape[0], 16)).contiguous(), scale)
