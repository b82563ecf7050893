"""The losses of one chunk of tokens, and their share of the gradients. `chunks.py` explains the method."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import ops, tracing
from fp8func.ops import CastSpec, Extent, Float8, Scales, Source, exact, required
from fp8func.ops.casts import unquantized
from fp8func.ops.gemm.operators import multiply
from fp8func.recipe import TENSOR, Rule
from fp8func.stages import loss_steps
from fp8func.stages.loss_steps import Targets
from fp8func.stages.sliced_head import Slice, SlicedHead
from fp8func.tracing import dense


class HeadResult(NamedTuple):
    """Each token's loss; the gradients of their weighted sum, empty if not asked for; and the operands' amaxes."""

    losses: Tensor
    grad_input: Tensor
    grad_weight: Tensor
    grad_bias: Tensor
    amaxes: Tensor


class ChunkLoss:
    """Making one writes the chunk's losses. It holds the logits until `add_gradients_` frees them, slice by slice."""

    def __init__(self, head: SlicedHead, x: Tensor, slices: list[Tensor], targets: Targets, losses: Tensor) -> None:
        self.head, self.x, self.targets = head, x, targets
        self.logits = []
        for logits, part in zip(slices, head.slices, strict=True):
            first = part.classes.start
            target = loss_steps.shifted(targets.index, first) if first else targets.index  # counted within the slice
            self.logits.append(Source(logits, target=target))
        sums = [unquantized.softmax_sums(head.softmax, source) for source in self.logits]
        self.lse, self.picked = loss_steps.write_losses(sums, targets.counted, losses, head.spec.smoothing, head.floor)
        self.z_slope: Tensor | None = None  # the z-loss's derivative by each token's log-sum-exp
        if head.spec.z_loss:
            centre = head.w_mean if "output" in head.float8 else None
            self.z_slope = loss_steps.add_z_loss_(losses, self.lse, targets.counted, x, centre, head.spec.z_loss)

    def add_gradients_(self, out: HeadResult, scales: Scales, is_first: bool) -> None:
        """Write this chunk's rows of the input's gradient, and add to the other gradients.

        The first chunk overwrites the weight's gradient, which is not zeroed beforehand.
        """
        head, spec, weight = self.head, self.head.spec, self.targets.weight
        self.grad_target, bounds = loss_steps.target_gradients(
            self.lse, self.picked, weight, spec.smoothing, head.floor, spec.cap, self.z_slope
        )
        lse, factor = self.lse, weight
        if self.z_slope is not None:
            lse, factor = loss_steps.softmax_with_z_loss(lse, weight, self.z_slope)
        # A scale that fits the bounds fits all slices, so none has to be measured.
        measure = CastSpec(Rule("dynamic", "e5m2", power_of_two=True), report="amax", emulate=head.recipe.emulate)
        measured = ops.cast(measure, Source(bounds))
        head.amaxes["grad_output"].append(required(measured.seen))
        x_columns = head.cast("input", Source(self.x), scales, False, "grad_weight" in head.float8).columns
        grad_x = self._initial_grad_input() if spec.grad_input else out.grad_input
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

    def _initial_grad_input(self) -> Tensor:
        """The terms of the input's gradient that the slices' GEMMs leave out, in float32."""
        head = self.head
        centre = head.w_mean if "grad_input" in head.float8 else None
        if "grad_input" not in head.float8:
            tracing.call(Tensor.zero_, grad := tracing.empty("grad_input", dense(self.x.shape), self.x))
        elif centre is None:
            grad = loss_steps.scaled_rows(loss_steps.rows_of(head.w, self.targets.index), self.grad_target)
        else:
            source = Source(loss_steps.rows_of(head.w, self.targets.index), centre=centre, weight=self.grad_target)
            grad = unquantized.produce(head.softmax._replace(producer="centred"), source, torch.float32)
        if head.spec.smoothing:
            tracing.call(loss_steps.smooth_input_, grad, head.w, centre, self.targets.weight, head.spec.smoothing)
        if centre is not None and self.z_slope is not None:
            tracing.call(loss_steps.add_centre_, grad, centre, self.targets.weight, self.z_slope)
        return grad

    def _add_float8_(
        self, out: HeadResult, is_first: bool, part: Slice, source: Source, scale: Tensor, x_columns: Float8 | None
    ) -> None:
        """Cast the gradient of one slice's logits, and run the backward GEMMs that are in float8."""
        head, width = self.head, self.head.w.shape[1]
        tokens, classes = source.x.shape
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

    def _add_exact_(self, out: HeadResult, is_first: bool, part: Slice, source: Source) -> None:
        """Run one slice's backward GEMMs that are in high precision, and sum the bias's gradient."""
        head = self.head
        wide = torch.bfloat16 if head.dtype == torch.float16 else head.dtype  # small probabilities need the range
        grad = unquantized.produce(head.softmax, source, wide)
        tracing.call(loss_steps.add_targets_, grad, source.target, self.grad_target)
        if "grad_input" in head.exact:
            tracing.call(exact.add_product_, out.grad_input, grad, part.weight.to(wide), False)
        if "grad_weight" in head.exact:
            tracing.call(exact.add_product_, out.grad_weight[part.classes], grad.mT, self.x.to(wide), is_first)
        if head.spec.grad_bias:
            tracing.call(loss_steps.add_sum_, out.grad_bias[part.classes], grad)
