"""A head and its cross-entropy, with their gradients, over chunks of tokens and slices of classes.

A chunk's logits are held just until its log-sum-exp is known. Their gradient then goes straight to float8, a slice
at a time, and into both backward GEMMs. Three things keep that accurate:

- The target's column dominates the gradient, so it bypasses float8. So does label smoothing's constant.
- A softmax ignores a row that is common to all classes, so the weight is cast without one: the mean of the targets'
  rows, which is nearest to the likely classes. For float8 logits the input's mean row comes out too, and back in
  as a bias.
- Probabilities span more than e4m3 holds under one scale, so a tensorwise gradient is always e5m2.
"""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat, ops, scaling
from fp8func.ops import CastSpec, Extent, Float8, GemmSpec, Operand, Scales, Source, exact, required
from fp8func.ops.casts import unquantized
from fp8func.ops.gemm.operators import multiply
from fp8func.ops.routing.sums import sum_rows_
from fp8func.ops.spec import round_up
from fp8func.recipe import GEMMS, TENSOR, Rule, resolve

LOGIT_BYTES = 5 * 2**28  # that a chunk may hold
CLASSES = 65536  # in a slice, on average
_LEAN = 0.4  # of those bytes, in slices half as wide, where a float32 sum needs the memory
_SAMPLE = 1024  # tokens from which a mean is estimated; any row would give the same softmax
_OUT_OF_RANGE = "a target is out of range: each must be a row of the weight, or ignore_index"


class HeadSpec(NamedTuple):
    """Literals only, so that it can pass through the dispatcher."""

    recipe: str
    dtype: str  # of the logits
    autocast: bool
    ignore_index: int
    smoothing: float
    cap: float | None
    quantized: bool  # the weight is on the float8 grid already, and centring would take it off
    grad_input: bool
    grad_weight: bool
    grad_bias: bool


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


def _mean_row(rows: Tensor, counted: Tensor) -> Tensor:
    total = torch.where(counted[:, None], rows, 0.0).sum(0, dtype=torch.float32)
    return (total / counted.sum()).nan_to_num(0.0, 0.0, 0.0)


def _beside_e5m2(rule: Rule) -> Rule:
    """No GEMM takes two e5m2 operands."""
    if rule.block != TENSOR or rule.format != "e5m2":
        return rule
    return rule._replace(format="e4m3", kind="static" if rule.kind == "static" else "dynamic")


class _Tokens(NamedTuple):
    x: Tensor
    target: Tensor  # in range
    counted: Tensor  # not ignored
    weight: Tensor  # each one's share of the gradients

    def take(self, at: slice) -> "_Tokens":
        return _Tokens._make(each[at] for each in self)


class _Head:
    """The weight, cast once for all chunks; and a chunk's logits."""

    def __init__(
        self, spec: HeadSpec, tokens: _Tokens, w: Tensor, bias: Tensor | None, scales: Scales, widest: int
    ) -> None:
        self.spec, self.recipe, self.dtype, self.w = spec, resolve(spec.recipe), getattr(torch, spec.dtype), w
        needed = {"output": True, "grad_input": spec.grad_input, "grad_weight": spec.grad_weight}
        self.float8 = {name for name in GEMMS if needed[name] and name not in self.recipe.high_precision}
        self.exact = {name for name in GEMMS if needed[name]} - self.float8
        g = Rule("given", "e5m2") if self.recipe.grad_output.block == TENSOR else self.recipe.grad_output
        self.rules = dict(input=_beside_e5m2(self.recipe.input), weight=_beside_e5m2(self.recipe.weight), grad_output=g)
        self.amaxes: dict[str, list[Tensor]] = {name: [] for name in self.rules}
        self.softmax = CastSpec(
            g, emulate=self.recipe.emulate, producer="softmax", eps=spec.smoothing / len(w), cap=spec.cap
        )
        some = tokens.take(slice(None, None, max(1, len(tokens.x) // _SAMPLE)))
        # A cap sees the logits themselves, not just their differences.
        centred = self.float8 & {"output", "grad_input"} and spec.cap is None and not spec.quantized
        self.w_mean = _mean_row(w[some.target], some.counted) if centred else None
        self.x_mean = _mean_row(some.x, some.counted).to(self.dtype) if "output" in self.float8 else None
        self.slices = [self._slice(classes, bias, scales) for classes in _slices(len(w), widest)]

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

    def _slice(self, classes: slice, bias: Tensor | None, scales: Scales) -> _Slice:
        w, bias = self.w[classes], None if bias is None else bias[classes]
        layouts = "output" in self.float8, "grad_input" in self.float8
        cast = self.cast("weight", Source(w, centre=self.w_mean), scales, *layouts)
        if self.x_mean is not None:
            share = w.new_empty((len(w), 1), dtype=torch.float32)
            exact.add_product_(share, w.to(self.dtype), self.x_mean[:, None], True)
            share = share[:, 0] if self.w_mean is None else share[:, 0] - (self.w_mean * self.x_mean).sum()
            bias = share if bias is None else share + bias
        w = w.to(self.dtype) if self.exact & {"output", "grad_input"} else w
        return _Slice(classes, w, cast, None if bias is None else bias.to(self.dtype))

    def logits(self, x: Tensor) -> list[Tensor]:
        if self.x_mean is None:
            x = x.to(self.dtype)
            return [F.linear(x, part.weight, part.bias) for part in self.slices]
        rows = required(self.cast("input", Source(x, centre=self.x_mean.float()), Scales(), True, False).rows)
        return [self._float8_logits(rows, len(x), part) for part in self.slices]

    def _float8_logits(self, x: Float8, tokens: int, part: _Slice) -> Tensor:
        w = part.cast.rows or ops.transpose(required(part.cast.columns), self.recipe.emulate)
        return ops.matmul(self.gemm("output", self.dtype), x, w, Extent(tokens, *part.weight.shape), part.bias)

    def drop_rows(self) -> None:
        """Hold one layout of the weight, if the other can be made from it."""
        if self.rules["weight"].block == TENSOR and "grad_input" in self.float8:
            self.slices = [part._replace(cast=part.cast._replace(rows=None)) for part in self.slices]


class _Chunk:
    """Some tokens' losses, and their share of the gradients."""

    def __init__(self, head: _Head, tokens: _Tokens) -> None:
        self.head, self.tokens, spec, floor = head, tokens, head.spec, head.softmax.eps
        pairs, target = zip(head.logits(tokens.x), head.slices, strict=True), tokens.target.int()
        self.logits = [Source(logits, target=target - part.classes.start) for logits, part in pairs]
        sums = torch.stack([unquantized.softmax_sums(head.softmax, source) for source in self.logits], 1)
        self.lse, (self.picked, total) = sums[0].logsumexp(0), sums[1:].sum(1)
        self.losses = self.lse - ((1 - spec.smoothing) * self.picked + floor * total if floor else self.picked)

    def add_gradients_(self, out: HeadResult, scales: Scales, first: bool) -> None:
        head, (x, _, _, weight), spec, floor = self.head, self.tokens, self.head.spec, self.head.softmax.eps
        short = torch.expm1(self.picked - self.lse)  # the target's probability, less 1
        own = short + spec.smoothing
        self.own = weight * (own if spec.cap is None else own + (self.picked / spec.cap).square() * (floor - own))
        # The other classes share what the target lacks, which float32 cannot tell from 0 if it is tiny.
        bound = scaling.finite_abs(weight * (floor - short).clamp(min=1e-4)).max()
        head.amaxes["grad_output"].append(bound)
        scale = scaling.scale_of(bound, Rule("given", "e5m2", power_of_two=True))
        x_t = head.cast("input", Source(x), scales, False, "grad_weight" in head.float8).columns
        grad_x = self._sparse_input() if spec.grad_input else out.grad_input
        for part in head.slices:
            source = self.logits.pop(0)._replace(lse=self.lse, weight=weight)
            self._add_slice_(out._replace(grad_input=grad_x), first, part, source, scale, x_t)
        out.grad_input.copy_(grad_x)
        if floor and spec.grad_weight:
            out.grad_weight.sub_((x * weight[:, None]).sum(0), alpha=floor)
        if floor and spec.grad_bias:
            out.grad_bias.sub_(weight.sum(), alpha=floor)

    def _sparse_input(self) -> Tensor:
        """The share of the input's gradient that is not in the slices' products."""
        head, (x, target, _, weight) = self.head, self.tokens
        centre = head.w_mean if "grad_input" in head.float8 else None
        if "grad_input" not in head.float8:
            grad = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        elif centre is None:
            grad = (head.w[target] * self.own[:, None]).float()
        else:
            source = Source(head.w[target], centre=centre, weight=self.own)
            grad = unquantized.produce(head.softmax._replace(producer="centred"), source, torch.float32)
        if head.spec.smoothing:
            mean = head.w.mean(0, dtype=torch.float32)
            grad.addr_(weight, mean if centre is None else mean - centre, alpha=-head.spec.smoothing)
        return grad

    def _add_slice_(
        self, out: HeadResult, first: bool, part: _Slice, source: Source, scale: Tensor, x_t: Float8 | None
    ) -> None:
        head, (tokens, classes), width = self.head, source.x.shape, self.head.w.shape[1]
        wide = torch.bfloat16 if head.dtype == torch.float16 else head.dtype  # small probabilities need the range
        spec = head.softmax._replace(rows="grad_input" in head.float8, columns=x_t is not None)
        if spec.rows or spec.columns:
            g = ops.cast(spec, source, Scales(None, scale) if spec.rule.block == TENSOR else Scales())
        if spec.rows:
            product = required(g.rows), required(part.cast.columns), Extent(tokens, width, classes)
            multiply(head.gemm("grad_input", torch.float32), *product, None, out.grad_input, True)
        if x_t is not None:
            total, product = out.grad_weight[part.classes], (required(g.columns), x_t, Extent(classes, width, tokens))
            multiply(head.gemm("grad_weight", total.dtype), *product, None, total, not first)
        if not (head.exact - {"output"} or head.spec.grad_bias):
            return
        dense, target = unquantized.produce(head.softmax, source, wide), required(source.target)
        at = target.clamp(0, classes - 1)
        dense.scatter_add_(1, at.long()[:, None], torch.where(at == target, self.own, 0.0).to(wide)[:, None])
        if "grad_input" in head.exact:
            exact.add_product_(out.grad_input, dense, part.weight.to(wide), False)
        if "grad_weight" in head.exact:
            exact.add_product_(out.grad_weight[part.classes], dense.T, self.tokens.x.to(wide), first)
        if head.spec.grad_bias:
            out.grad_bias[part.classes] += dense.sum(0, dtype=torch.float32)


def _add_targets_(grad_weight: Tensor, tokens: _Tokens, own: Tensor) -> None:
    """Add each token, times the gradient of its target's logit, to that class's row."""
    targets, order = torch.where(tokens.counted, tokens.target, len(grad_weight)).int().sort(stable=True)
    classes = torch.arange(len(grad_weight), dtype=torch.int32, device=targets.device)
    ends = torch.searchsorted(targets, classes, right=True, out_int32=True)
    sum_rows_(grad_weight, tokens.x, order.int(), ends, own[order], True)


def blank_result(spec: HeadSpec, x: Tensor, w: Tensor, w_dtype: torch.dtype | None = None) -> HeadResult:
    return HeadResult(
        x.new_empty(x.shape[0], dtype=torch.float32),
        x.new_empty(x.shape if spec.grad_input else 0, dtype=gradient_dtype(x.dtype)),
        w.new_empty(w.shape if spec.grad_weight else 0, dtype=w_dtype or gradient_dtype(w.dtype)),
        w.new_zeros(w.shape[0] if spec.grad_bias else 0, dtype=torch.float32),
        x.new_zeros(3, dtype=torch.float32),
    )


def run_chunks(
    spec: HeadSpec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    x_scales: Scales,
    w_scales: Scales,
) -> HeadResult:
    """`weight` is each token's share of the gradients, if it is not 1."""
    counted, nearest = target != spec.ignore_index, target.clamp(0, len(w) - 1)
    compat.assert_async(((nearest == target) | ~counted).all(), _OUT_OF_RANGE)
    tokens = _Tokens(x, nearest, counted, counted.float() if weight is None else torch.where(counted, weight, 0.0))
    step, total_dtype = max(128, LOGIT_BYTES // (len(w) * getattr(torch, spec.dtype).itemsize) // 128 * 128), None
    if len(x) > 2 * step and w.dtype == torch.bfloat16:  # a sum of more than two terms needs float32, and its memory
        step, total_dtype = round_up(int(step * _LEAN), 128), torch.float32
    out = blank_result(spec, x, w, total_dtype)
    if not len(x):
        out.grad_weight.zero_()
        return out
    step = round_up(math.ceil(len(x) / math.ceil(len(x) / step)), 128)
    with torch.autocast(x.device.type, enabled=False):
        head, own = _Head(spec, tokens, w, bias, w_scales, CLASSES // 2 if total_dtype else CLASSES), []
        for start in range(0, len(x), step):
            at = slice(start, start + step)
            chunk = _Chunk(head, tokens.take(at))
            if len(x) <= 2 * step:  # a transpose for each of many chunks would cost too much
                head.drop_rows()
            out.losses[at] = torch.where(counted[at], chunk.losses, 0.0)
            if spec.grad_input or spec.grad_weight or spec.grad_bias:
                chunk.add_gradients_(out._replace(grad_input=out.grad_input[at]), x_scales, start == 0)
                own.append(chunk.own)
            del chunk
    if "grad_weight" in head.float8:
        _add_targets_(out.grad_weight, tokens, torch.cat(own))
    for i, seen in enumerate(head.amaxes.values()):
        if seen:
            torch.amax(torch.stack(seen), 0, out=out.amaxes[i])
    del head
    return out._replace(grad_weight=out.grad_weight.to(gradient_dtype(w.dtype)))
