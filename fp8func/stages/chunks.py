"""A head and its cross-entropy, with their gradients, over chunks of tokens and slices of classes.

A chunk's logits are held just until its log-sum-exp is known. Their gradient then goes straight to float8, a slice
at a time, and into both backward GEMMs. Three things keep that accurate:

- The target's column dominates the gradient, so it bypasses float8. So does label smoothing's constant.
- A softmax ignores a row that is common to all classes, so the weight is cast without one: the mean of the targets'
  rows, which is nearest to the likely classes. For float8 logits the input's mean row comes out too, and back in
  as a bias. A z-loss does see the common row, so it is given that row's share exactly.
- Probabilities span more than e4m3 holds under one scale, so a tensorwise gradient is always e5m2.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import ops, tracing
from fp8func.ops import CastSpec, Extent, Float8, GemmSpec, Operand, Scales, Source, exact, required
from fp8func.ops.casts import unquantized
from fp8func.ops.gemm.operators import multiply
from fp8func.ops.routing.sums import sum_rows_
from fp8func.ops.spec import ceil_div, round_up
from fp8func.ops.targets import mean_row, read
from fp8func.recipe import GEMMS, TENSOR, Rule, resolve
from fp8func.stages import loss_steps
from fp8func.stages.loss_steps import Targets
from fp8func.tracing import dense

LOGIT_BYTES = 5 * 2**28  # that a chunk may hold
CLASSES = 65536  # in a slice, on average
_LEAN = 0.4  # of those bytes, in slices half as wide, where a float32 sum needs the memory


class HeadSpec(NamedTuple):
    """Literals only, so that it can pass through the dispatcher."""

    recipe: str
    dtype: str  # of the logits
    autocast: bool
    ignore_index: int
    smoothing: float
    cap: float | None
    classes: int | None  # only so many of a padded weight's rows count
    quantized: bool  # the weight is on the float8 grid already, and centring would take it off
    grad_input: bool
    grad_weight: bool
    grad_bias: bool
    z_loss: float = 0.0


class HeadResult(NamedTuple):
    """Each token's loss; the gradients of their weighted sum, empty if not asked for; and the operands' amaxes."""

    losses: Tensor
    grad_input: Tensor
    grad_weight: Tensor
    grad_bias: Tensor
    amaxes: Tensor


class _Slice(NamedTuple):
    classes: slice
    weight: Tensor  # in the logits' dtype if a GEMM needs it so
    cast: Operand
    bias: Tensor | None


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """A sum over tokens may not fit float16 until the cotangent, with its loss scale, has been applied."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def _slices(classes: int, most: int) -> list[slice]:
    """Aligned, but for the few classes left over, which alone need padding.

    The first is narrower, since its gradient is cast while all the logits are still held.
    """
    bulk = classes if classes % 16 == 0 or classes < most else classes // 128 * 128
    count = math.ceil(bulk / most)
    first = round_up(math.ceil(bulk / count * 2 / 3), 128) if count > 1 else bulk
    width = round_up(math.ceil((bulk - first) / max(1, count - 1)), 128)
    edges = sorted({0, *range(first, bulk, max(1, width)), bulk, classes})
    return [slice(start, end) for start, end in itertools.pairwise(edges)]


def _beside_e5m2(rule: Rule) -> Rule:
    """No GEMM takes two e5m2 operands."""
    if rule.block != TENSOR or rule.format != "e5m2":
        return rule
    return rule._replace(format="e4m3", kind="static" if rule.kind == "static" else "dynamic")


class _Head:
    """The weight, cast once for all chunks; and a chunk's logits."""

    w_mean: Tensor | None = None
    x_mean: Tensor | None = None

    def __init__(self, spec: HeadSpec, w: Tensor, bias: Tensor | None, widest: int, has_logits: bool) -> None:
        self.spec, self.recipe, self.dtype, self.w = spec, resolve(spec.recipe), getattr(torch, spec.dtype), w
        needed = {"output": not has_logits, "grad_input": spec.grad_input, "grad_weight": spec.grad_weight}
        self.float8 = {name for name in GEMMS if needed[name] and name not in self.recipe.high_precision}
        self.exact = {name for name in GEMMS if needed[name]} - self.float8
        g = Rule("given", "e5m2") if self.recipe.grad_output.block == TENSOR else self.recipe.grad_output
        self.rules = dict(input=_beside_e5m2(self.recipe.input), weight=_beside_e5m2(self.recipe.weight), grad_output=g)
        self.amaxes: dict[str, list[Tensor]] = {name: [] for name in self.rules}
        # A cap sees the logits themselves, not just their differences. Given float8 logits come from a cast of the
        # weight as it is, so that is what the state has to learn.
        is_cast_plainly = spec.quantized or (has_logits and "output" not in self.recipe.high_precision)
        self.centres_weight = spec.cap is None and not is_cast_plainly
        classes = int(w.shape[0])
        self.floor = spec.smoothing / classes
        self.softmax = CastSpec(g, emulate=self.recipe.emulate, producer="softmax", eps=self.floor, cap=spec.cap)
        # Given logits stay whole, since the kernels would copy a slice of their columns.
        slices = [slice(0, classes)] if has_logits else _slices(classes, widest)
        self.slices = [self._slice(some, bias) for some in slices]

    def _slice(self, classes: slice, bias: Tensor | None) -> _Slice:
        w = self.w[classes].to(self.dtype) if self.exact & {"output", "grad_input"} else self.w[classes]
        return _Slice(classes, w, Operand(), None if bias is None else bias[classes])

    def cast_weight(self, x: Tensor, targets: Targets, scales: Scales) -> None:
        if self.float8 & {"output", "grad_input"} and self.centres_weight:
            self.w_mean = mean_row(self.w, targets.index, targets.counted, self.recipe.emulate)
        if "output" in self.float8:
            self.x_mean = mean_row(x, None, targets.counted, self.recipe.emulate).to(self.dtype)
        self.slices = [self._with_cast(part, scales) for part in self.slices]

    def _with_cast(self, part: _Slice, scales: Scales) -> _Slice:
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
        if centred:  # these are other values than a static amax was meant for
            rule = rule._replace(via_bfloat16=False, kind="dynamic" if rule.kind == "static" else rule.kind)
        predicted = rule.kind == "delayed" and scales.scale is not None
        report, producer = "amax" if predicted else "", "centred" if centred else "plain"
        spec = CastSpec(rule, rows, columns, report, self.recipe.emulate, producer)
        cast = ops.cast(spec, source, scales if predicted else Scales())
        self.amaxes[operand] += [] if cast.seen is None else [cast.seen]
        return cast._replace(source=None)

    def gemm(self, name: str, dtype: torch.dtype) -> GemmSpec:
        (a, b), recipe = (self.rules[operand].block for operand in GEMMS[name]), self.recipe
        narrow = self.dtype.itemsize == 2  # so each term of a float32 sum may be rounded to 16 bits
        return GemmSpec(a, b, str(dtype).removeprefix("torch."), name in recipe.fast_accum, recipe.emulate, narrow)

    def logits(self, x: Tensor, given: Tensor | None) -> list[Tensor]:
        if given is not None:
            return [given.mT[self.slices[0].classes].mT.contiguous()]  # a symbol slices only its rows
        if self.x_mean is None:  # they are exact
            x = x.to(self.dtype)
            return [loss_steps.exact_logits(x, part.weight, part.bias) for part in self.slices]
        rows = required(self.cast("input", Source(x, centre=self.x_mean.to(torch.float32)), Scales(), True, False).rows)
        return [self._float8_logits(rows, x.shape[0], part) for part in self.slices]

    def _float8_logits(self, x: Float8, tokens: int, part: _Slice) -> Tensor:
        w = part.cast.rows or ops.transpose(required(part.cast.columns), self.recipe.emulate)
        return ops.matmul(self.gemm("output", self.dtype), x, w, Extent(tokens, *part.weight.shape), part.bias)

    def drop_rows(self) -> None:
        """Hold one layout of the weight, if the other can be made from it."""
        if self.rules["weight"].block == TENSOR and "grad_input" in self.float8:
            self.slices = [part._replace(cast=part.cast._replace(rows=None)) for part in self.slices]


class _Chunk:
    """Some tokens' losses, and their share of the gradients."""

    def __init__(self, head: _Head, x: Tensor, slices: list[Tensor], targets: Targets, losses: Tensor) -> None:
        self.head, self.x, self.targets = head, x, targets
        self.logits = []
        for logits, part in zip(slices, head.slices, strict=True):
            first = part.classes.start
            self.logits.append(
                Source(logits, target=loss_steps.shifted(targets.index, first) if first else targets.index)
            )
        sums = [unquantized.softmax_sums(head.softmax, source) for source in self.logits]
        self.lse, self.picked = loss_steps.write_losses(sums, targets.counted, losses, head.spec.smoothing, head.floor)
        self.z_slope: Tensor | None = None  # the z-loss's derivative by each token's log-sum-exp
        if head.spec.z_loss:
            lacking = head.w_mean if "output" in head.float8 else None
            self.z_slope = loss_steps.add_z_loss_(losses, self.lse, targets.counted, x, lacking, head.spec.z_loss)

    def add_gradients_(self, out: HeadResult, scales: Scales, is_first: bool) -> None:
        head, spec, weight = self.head, self.head.spec, self.targets.weight
        self.own, bounds = loss_steps.target_gradients(
            self.lse, self.picked, weight, spec.smoothing, head.floor, spec.cap, self.z_slope
        )
        lse, factor = self.lse, weight
        if self.z_slope is not None:
            lse, factor = loss_steps.softmax_with_z_loss(lse, weight, self.z_slope)
        measure = CastSpec(Rule("dynamic", "e5m2", power_of_two=True), report="amax", emulate=head.recipe.emulate)
        measured = ops.cast(measure, Source(bounds))
        head.amaxes["grad_output"].append(required(measured.seen))
        x_columns = head.cast("input", Source(self.x), scales, False, "grad_weight" in head.float8).columns
        grad_x = self._sparse_input() if spec.grad_input else out.grad_input
        for part in head.slices:
            source = self.logits.pop(0)._replace(lse=lse, weight=factor)
            totals = out._replace(grad_input=grad_x)
            self._add_float8_(totals, is_first, part, source, required(measured.scale), x_columns)
            if head.exact - {"output"} or spec.grad_bias:
                self._add_exact_(totals, is_first, part, source)
        if spec.grad_input:
            tracing.call(Tensor.copy_, out.grad_input, grad_x)
        if head.floor:
            grads = out.grad_weight if spec.grad_weight else None, out.grad_bias if spec.grad_bias else None
            tracing.call(loss_steps.smooth_layer_, *grads, self.x, weight, head.floor)

    def _sparse_input(self) -> Tensor:
        """The share of the input's gradient that is not in the slices' products."""
        head = self.head
        centre = head.w_mean if "grad_input" in head.float8 else None
        if "grad_input" not in head.float8:
            tracing.call(Tensor.zero_, grad := tracing.empty("grad_input", dense(self.x.shape), self.x))
        elif centre is None:
            grad = loss_steps.scaled_rows(loss_steps.rows_of(head.w, self.targets.index), self.own)
        else:
            source = Source(loss_steps.rows_of(head.w, self.targets.index), centre=centre, weight=self.own)
            grad = unquantized.produce(head.softmax._replace(producer="centred"), source, torch.float32)
        if head.spec.smoothing:
            tracing.call(loss_steps.smooth_input_, grad, head.w, centre, self.targets.weight, head.spec.smoothing)
        if centre is not None and self.z_slope is not None:
            tracing.call(loss_steps.add_centre_, grad, centre, self.targets.weight, self.z_slope)
        return grad

    def _add_float8_(
        self, out: HeadResult, is_first: bool, part: _Slice, source: Source, scale: Tensor, x_columns: Float8 | None
    ) -> None:
        head, (tokens, classes), width = self.head, source.x.shape, self.head.w.shape[1]
        spec = head.softmax._replace(rows="grad_input" in head.float8, columns=x_columns is not None)
        if not (spec.rows or spec.columns):
            return
        g = ops.cast(spec, source, Scales(None, scale) if spec.rule.block == TENSOR else Scales())
        if spec.rows:
            product = required(g.rows), required(part.cast.columns), Extent(tokens, width, classes)
            multiply(head.gemm("grad_input", torch.float32), *product, None, out.grad_input, True)
        if x_columns is not None:
            total = out.grad_weight[part.classes]
            product = required(g.columns), x_columns, Extent(classes, width, tokens)
            multiply(head.gemm("grad_weight", total.dtype), *product, None, total, not is_first)

    def _add_exact_(self, out: HeadResult, is_first: bool, part: _Slice, source: Source) -> None:
        head = self.head
        wide = torch.bfloat16 if head.dtype == torch.float16 else head.dtype  # small probabilities need the range
        grad = unquantized.produce(head.softmax, source, wide)
        tracing.call(loss_steps.add_targets_, grad, source.target, self.own)
        if "grad_input" in head.exact:
            tracing.call(exact.add_product_, out.grad_input, grad, part.weight.to(wide), False)
        if "grad_weight" in head.exact:
            tracing.call(exact.add_product_, out.grad_weight[part.classes], grad.mT, self.x.to(wide), is_first)
        if head.spec.grad_bias:
            tracing.call(loss_steps.add_sum_, out.grad_bias[part.classes], grad)


def blank_result(spec: HeadSpec, x: Tensor, w: Tensor, w_dtype: torch.dtype | None = None) -> HeadResult:
    layouts = (
        dense(x.shape[:1]),
        dense(x.shape if spec.grad_input else (0,), gradient_dtype(x.dtype)),
        dense(w.shape if spec.grad_weight else (0,), w_dtype or gradient_dtype(w.dtype)),
        dense(w.shape[:1] if spec.grad_bias else (0,)),
        dense((3,)),
    )
    return HeadResult._make(tracing.empty(*named, x) for named in zip(HeadResult._fields, layouts, strict=True))


def _without_padding(spec: HeadSpec, out: HeadResult) -> HeadResult:
    """Views of the gradients for the classes that count. Those of the other rows are set to 0."""
    if spec.classes is None:
        return out
    if spec.grad_weight:
        tracing.call(Tensor.zero_, out.grad_weight[spec.classes :])
        out = out._replace(grad_weight=out.grad_weight[: spec.classes])
    return out._replace(grad_bias=out.grad_bias[: spec.classes]) if spec.grad_bias else out


@tracing.planned
def run_chunks(
    spec: HeadSpec,
    x: Tensor,
    w: Tensor,
    logits: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    x_scales: Scales,
    w_scales: Scales,
) -> HeadResult:
    """`weight` is each token's share of the gradients, if it is not 1. Each number of chunks has a plan.

    `logits` are computed here unless they are given. They are only read.
    """
    tracing.pin((w, bias))
    tokens, classes, total_dtype = x.shape[0], spec.classes or int(w.shape[0]), None
    most = max(128, LOGIT_BYTES // (classes * getattr(torch, spec.dtype).itemsize) // 128 * 128)
    if w.dtype == torch.bfloat16 and tokens > 2 * most:  # a sum of more than two terms needs float32, and its memory
        most, total_dtype = round_up(int(most * _LEAN), 128), torch.float32
    out = padded = blank_result(spec, x, w, total_dtype)
    if spec.grad_bias:
        tracing.call(Tensor.zero_, out.grad_bias)
    if not tokens:
        tracing.call(Tensor.zero_, out.grad_weight)
        tracing.call(Tensor.zero_, out.amaxes)
        return out
    out = _without_padding(spec, padded)
    head = _Head(spec, w[: spec.classes], bias, CLASSES // 2 if total_dtype else CLASSES, logits is not None)
    size = round_up(ceil_div(tokens, int(ceil_div(tokens, most))), 128)
    count, own = int(ceil_div(tokens, size)), []
    chunks = [slice(i * size if i else 0, (i + 1) * size if i + 1 < count else None) for i in range(count)]
    # Exact logits need nothing else. They go first, to keep the GPU busy while the host issues the small steps.
    ready = [head.logits(x[chunks[0]], None)] if "output" in head.exact else []
    targets = Targets(*read(target, weight, classes, spec.ignore_index, head.recipe.emulate))
    head.cast_weight(x, targets, w_scales)
    for i, rows in enumerate(chunks):
        own_targets = Targets._make(each[rows] for each in targets)
        given = None if logits is None else logits[rows]
        # No name here may hold the slices, which the chunk frees one by one.
        chunk = _Chunk(
            head, x[rows], ready.pop() if ready else head.logits(x[rows], given), own_targets, out.losses[rows]
        )
        if count <= 2:  # a transpose for each of many chunks would cost too much
            head.drop_rows()
        if spec.grad_input or spec.grad_weight or spec.grad_bias:
            own_out = out._replace(grad_input=out.grad_input[rows]) if spec.grad_input else out
            chunk.add_gradients_(own_out, x_scales, i == 0)
            own.append(chunk.own)
    if "grad_weight" in head.float8:  # each token, times the gradient of its target's logit, goes to that class's row
        order, ends, factors = loss_steps.sort_by_target(targets.index, targets.counted, own, classes)
        sum_rows_(out.grad_weight, x, order, ends, factors, True)
    amaxes = loss_steps.largest_of_each(out.losses, list(head.amaxes.values()))
    return padded._replace(grad_weight=padded.grad_weight.to(gradient_dtype(w.dtype)), amaxes=amaxes)
