"""A head's weight in slices of classes, cast once for all chunks of tokens. `chunks.py` explains the method."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import ops
from fp8func.ops import CastSpec, Extent, Float8, GemmSpec, Operand, Scales, Source, required
from fp8func.ops.spec import dtype_name, round_up
from fp8func.ops.targets import mean_row
from fp8func.recipe import GEMMS, TENSOR, Rule, resolve
from fp8func.stages import loss_steps
from fp8func.stages.loss_steps import Targets


class HeadSpec(NamedTuple):
    """The options of a head and its loss. Every field is a literal, so that it can pass through the dispatcher."""

    recipe: str
    dtype: str  # the logits' dtype
    autocast: bool
    ignore_index: int
    smoothing: float
    cap: float | None
    classes: int | None  # only the first `classes` rows of a padded weight count
    quantized: bool  # the weight holds dequantized float8 values, which a cast keeps exactly unless it is centred
    grad_input: bool
    grad_weight: bool
    grad_bias: bool
    z_loss: float = 0.0


class Slice(NamedTuple):
    classes: slice
    weight: Tensor  # in the logits' dtype, if a GEMM reads it in high precision
    cast: Operand
    bias: Tensor | None


def _slices(classes: int, most: int) -> list[slice]:
    """Slices of about `most` classes at most. Their sizes are aligned, so only a small last one may need padding.

    The first is narrower, since its gradient is cast while all the logits are still held.
    """
    bulk = classes if classes % 16 == 0 or classes < most else classes // 128 * 128
    count = math.ceil(bulk / most)
    first = round_up(math.ceil(bulk / count * 2 / 3), 128) if count > 1 else bulk
    width = round_up(math.ceil((bulk - first) / max(1, count - 1)), 128)
    edges = sorted({0, *range(first, bulk, max(1, width)), bulk, classes})
    return [slice(start, end) for start, end in itertools.pairwise(edges)]


def _beside_e5m2(rule: Rule) -> Rule:
    """The rule for an operand that is multiplied by the e5m2 gradient. No GEMM takes two e5m2 operands."""
    if rule.block != TENSOR or rule.format != "e5m2":
        return rule
    return rule._replace(format="e4m3", kind="static" if rule.kind == "static" else "dynamic")


class SlicedHead:
    """Computes a chunk's logits, and makes the casts of the weight and the input, whose amaxes it collects."""

    # The rows that are subtracted from the weight and the input before their casts, if any.
    w_mean: Tensor | None = None
    x_mean: Tensor | None = None

    def __init__(self, spec: HeadSpec, w: Tensor, bias: Tensor | None, widest: int, has_logits: bool) -> None:
        self.spec, self.w = spec, w
        self.recipe = resolve(spec.recipe)
        self.dtype = getattr(torch, spec.dtype)
        # The names of the GEMMs that run in float8, and of those that run in high precision.
        needed = {"output": not has_logits, "grad_input": spec.grad_input, "grad_weight": spec.grad_weight}
        self.float8 = {name for name in GEMMS if needed[name] and name not in self.recipe.high_precision}
        self.exact = {name for name in GEMMS if needed[name]} - self.float8
        g = Rule("given", "e5m2") if self.recipe.grad_output.block == TENSOR else self.recipe.grad_output
        self.rules = dict(input=_beside_e5m2(self.recipe.input), weight=_beside_e5m2(self.recipe.weight), grad_output=g)
        self.amaxes: dict[str, list[Tensor]] = {name: [] for name in self.rules}
        # Centring shifts all of a token's logits alike, which a softmax ignores and a cap does not. Logits that are
        # given in float8 came from the uncentred weight, so the state must go on predicting that weight's scale.
        is_cast_plainly = spec.quantized or (has_logits and "output" not in self.recipe.high_precision)
        self.centres_weight = spec.cap is None and not is_cast_plainly
        classes = int(w.shape[0])
        self.floor = spec.smoothing / classes  # label smoothing's share for each class
        self.softmax = CastSpec(g, emulate=self.recipe.emulate, producer="softmax", eps=self.floor, cap=spec.cap)
        # Given logits stay whole, since the kernels would copy a slice of their columns.
        slices = [slice(0, classes)] if has_logits else _slices(classes, widest)
        self.slices = [self._slice(some, bias) for some in slices]

    def _slice(self, classes: slice, bias: Tensor | None) -> Slice:
        w = self.w[classes].to(self.dtype) if self.exact & {"output", "grad_input"} else self.w[classes]
        return Slice(classes, w, Operand(), None if bias is None else bias[classes])

    def cast_weight(self, x: Tensor, targets: Targets, scales: Scales) -> None:
        if self.float8 & {"output", "grad_input"} and self.centres_weight:
            self.w_mean = mean_row(self.w, targets.index, targets.counted, self.recipe.emulate)
        if "output" in self.float8:
            self.x_mean = mean_row(x, None, targets.counted, self.recipe.emulate).to(self.dtype)
        self.slices = [self._with_cast(part, scales) for part in self.slices]

    def _with_cast(self, part: Slice, scales: Scales) -> Slice:
        w, bias = self.w[part.classes], part.bias
        layouts = "output" in self.float8, "grad_input" in self.float8
        cast = self.cast("weight", Source(w, centre=self.w_mean), scales, *layouts)
        if self.x_mean is not None:
            bias = loss_steps.bias_with_mean(w, bias, self.x_mean, self.w_mean).to(self.dtype)
        return part._replace(cast=cast, bias=bias)

    def cast(self, operand: str, source: Source, scales: Scales, rows: bool, columns: bool) -> Operand:
        rule, centred = self.rules[operand], source.centre is not None
        if not (rows or columns):
            return Operand()
        if centred:  # a static amax was chosen for the uncentred values, so it does not apply
            rule = rule._replace(via_bfloat16=False, kind="dynamic" if rule.kind == "static" else rule.kind)
        predicted = rule.kind == "delayed" and scales.scale is not None
        report = "amax" if predicted else ""
        producer = "centred" if centred else "plain"
        spec = CastSpec(rule, rows, columns, report, self.recipe.emulate, producer)
        cast = ops.cast(spec, source, scales if predicted else Scales())
        if cast.seen is not None:
            self.amaxes[operand].append(cast.seen)
        return cast._replace(source=None)

    def gemm(self, name: str, dtype: torch.dtype) -> GemmSpec:
        a, b = (self.rules[operand].block for operand in GEMMS[name])
        narrow = self.dtype.itemsize == 2  # with 16-bit logits, each term of a float32 sum may be rounded to 16 bits
        return GemmSpec(a, b, dtype_name(dtype), name in self.recipe.fast_accum, self.recipe.emulate, narrow)

    def logits(self, x: Tensor, given: Tensor | None) -> list[Tensor]:
        """The logits of the tokens `x`, one tensor for each slice."""
        if given is not None:
            return [given.mT[self.slices[0].classes].mT.contiguous()]  # a symbol can slice only its first axis
        if self.x_mean is None:  # the logits are computed in high precision
            x = x.to(self.dtype)
            return [loss_steps.exact_logits(x, part.weight, part.bias) for part in self.slices]
        rows = required(self.cast("input", Source(x, centre=self.x_mean.to(torch.float32)), Scales(), True, False).rows)
        return [self._float8_logits(rows, x.shape[0], part) for part in self.slices]

    def _float8_logits(self, x: Float8, tokens: int, part: Slice) -> Tensor:
        w = part.cast.rows or ops.transpose(required(part.cast.columns), self.recipe.emulate)
        return ops.matmul(self.gemm("output", self.dtype), x, w, Extent(tokens, *part.weight.shape), part.bias)

    def drop_rows(self) -> None:
        """Free the weight's cast for the logits, if it can be made again by transposing the other layout."""
        if self.rules["weight"].block == TENSOR and "grad_input" in self.float8:
            self.slices = [part._replace(cast=part.cast._replace(rows=None)) for part in self.slices]
