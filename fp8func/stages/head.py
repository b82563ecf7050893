"""The stage for a head and its cross-entropy. The mathematics is one operator, which `chunks.py` implements."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import compat, ops, scaling, tracing
from fp8func.ops import Amaxes, CastSpec, Float8, Scales, Source, exact, library, required, targets
from fp8func.ops.spec import dtype_name
from fp8func.recipe import TENSOR, Block, Rule, resolve
from fp8func.stages.call import Call, Gradients, Layer, Options, Renewed, Trainable
from fp8func.stages.chunk_loss import HeadResult
from fp8func.stages.chunks import blank_result, run_chunks
from fp8func.stages.operands import record
from fp8func.stages.sliced_head import HeadSpec
from fp8func.stages.stage import Grads, Stage
from fp8func.tracing import dense


@functools.cache
def _spec(text: str) -> HeadSpec:
    return HeadSpec(*library.from_text(text))


def _flops(text: str, x: torch.Size, w: torch.Size, logits: torch.Size | None, *_: Any, out_shape: Any) -> int:
    spec = _spec(text)
    gemms = (logits is None) + spec.grad_input + spec.grad_weight
    return 2 * x[0] * (spec.classes or w[0]) * w[1] * gemms


def _run_flat(spec: str, x: Tensor, w: Tensor, *tensors: Any) -> list[Tensor]:
    logits, bias, target, weight, *leaves = tensors
    x_scales, w_scales = Scales(None, *leaves[:2]), Scales(None, *leaves[2:])
    return list(run_chunks(_spec(spec), x, w, logits, bias, target, weight, x_scales, w_scales))


_cross_entropy = library.define_gemm(
    "cross_entropy(str spec, Tensor x, Tensor w, Tensor? logits, Tensor? bias, Tensor target, Tensor? weight,"
    " Tensor? x_scale, Tensor? x_initialized, Tensor? w_scale, Tensor? w_initialized) -> Tensor[]",
    _run_flat,
    lambda spec, x, w, *_: list(blank_result(_spec(spec), x, w)),
    _flops,
    "vmap and jacrev cannot batch linear_cross_entropy; loop, or use linear and F.cross_entropy",
)


class SavedHead(NamedTuple):
    """Either the result or the call.

    For a sum or a mean, the forward pass computes the gradients, and the backward pass only multiplies them by the
    cotangent. With a loss for each token, the backward pass runs the call again.
    """

    result: HeadResult | None
    call: Call | None


@tracing.step(lambda grad, factor, dtype: dense(grad.shape, dtype))
def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad * factor`, in place if nothing else will read `grad`.

    The factor is given an axis, or on a GPU torch would round it to the gradient's dtype first.
    """
    if not compat.is_plain(grad, factor):
        return (grad * factor[None]).to(dtype)
    is_spent = grad.dtype == dtype and not compat.keeps_graph()
    return exact.scale_(grad, factor, grad if is_spent else grad.new_empty(grad.shape, dtype=dtype), False)


@tracing.step(lambda cast, weight, block: dense(weight.shape, weight.dtype))
def _dequantized(cast: Float8, weight: tracing.Buffer, block: Block) -> Tensor:
    (data, scale), (rows, columns) = cast, weight.shape
    if block == TENSOR:  # without a float32 copy
        return data[:rows, :columns].to(weight.dtype).mul_(scale.view(1, 1))
    return scaling.dequantize(data, scale, block)[:rows, :columns].to(weight.dtype).contiguous()


@tracing.step(lambda losses, summed, divisor: dense((1 if summed else losses.shape[0], 1)))
def _reduced(losses: Tensor, summed: bool, divisor: Tensor | None) -> Tensor:
    column = (losses.sum(0, keepdim=True) if summed else losses)[:, None]
    return column.clone() if divisor is None else column / divisor


@tracing.step(lambda x: dense((x.shape[0], 1)))
def _zero_losses(x: Tensor) -> Tensor:
    return x.new_zeros((x.shape[0], 1), dtype=torch.float32)


@tracing.step(lambda amax, factor: dense(amax.shape))
def _times(amax: Tensor, factor: Tensor) -> Tensor:
    return amax * factor


def _for_backward(call: Call) -> Call:
    """The call without the probe and the histories, which the backward pass does not read."""
    layer = call.layers[0]
    return call._replace(layers=(layer._replace(probe=None, state=layer.state.without_histories()),))


class Head(Stage[SavedHead]):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.layer, self.loss = options.layers[0], required(options.loss)
        self.recipe = resolve(self.layer.recipe)
        # A weight that is cast already is read from its cast, unless a GEMM needs it in high precision.
        self.dequantizes = self.layer.precast and not {"output", "grad_input"} & set(self.recipe.high_precision)
        self.spec = HeadSpec(
            recipe=self.layer.recipe,
            dtype=dtype_name(torch.float32 if options.dtype == torch.float64 else options.dtype),
            autocast=options.autocast,
            ignore_index=self.loss.ignore_index,
            smoothing=self.loss.smoothing,
            cap=self.loss.cap,
            classes=self.loss.classes,
            quantized=self.dequantizes,
            grad_input=options.grad_input,
            grad_weight=self.layer.grad_weight,
            grad_bias=self.layer.grad_bias,
            z_loss=self.loss.z_loss,
        )
        self.forward_spec = self.spec._replace(grad_input=False, grad_weight=False, grad_bias=False)

    def _weight(self, layer: Layer) -> Tensor:
        if layer.cast is None or not self.dequantizes:
            return layer.weight
        layout = dense(layer.weight.shape, layer.weight.dtype)
        return _dequantized(required(layer.cast.rows), layout, self.recipe.weight.block)

    def _run(self, spec: HeadSpec, call: Call, cotangent: Tensor | None) -> HeadResult:
        layer = call.layers[0]
        state = layer.state
        tensors = (call.x, self._weight(layer), call.logits, layer.bias, required(call.target), cotangent)
        # The state can predict the centred weight's scale only if that weight is cast in forward passes.
        known = self.loss.summed or "output" not in self.recipe.high_precision
        w_scales = state.weight if known and self.dequantizes == self.layer.precast else Scales()
        x_scales, w_scales = state.input._replace(history=None), w_scales._replace(history=None)
        if tracing.is_direct(*tensors, *x_scales, *w_scales):
            return run_chunks(spec, *tensors, x_scales, w_scales)
        return HeadResult(*_cross_entropy(library.as_text(spec), *tensors, *x_scales[1:], *w_scales[1:]))

    def _renewed(self, call: Call, result: HeadResult) -> Renewed:
        """The new state. The backward pass returns none, so an operand that only it casts is measured here."""
        recipe, layer = self.recipe, call.layers[0]
        x, w = result.amaxes[0], result.amaxes[1]  # `record` takes an amax or a whole matrix
        if not (self.loss.summed and self.layer.grad_weight) and "grad_weight" not in recipe.high_precision:
            x = call.x
        if not self.loss.summed and "output" in recipe.high_precision and "grad_input" not in recipe.high_precision:
            w = layer.weight if self.options.grad_input else w
        weight = None if self.layer.precast else record(w, recipe.weight, layer.state.weight, recipe.emulate)
        return Renewed(record(x, recipe.input, layer.state.input, recipe.emulate), weight)

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], SavedHead]:
        if self.loss.is_known and self.layer.module:
            return [_zero_losses(call.x)], [Renewed(None, None)], SavedHead(None, _for_backward(call))
        # A mean's divisor goes into the gradients now. Its cotangent is nearly always 1, so they then need no scaling.
        summed = self.loss.summed
        divisor = share = None
        if self.loss.mean:
            divisor, share = targets.count(required(call.target), self.loss.ignore_index, self.recipe.emulate)
        result = self._run(self.spec if summed else self.forward_spec, call, share)
        renewed = Renewed(None, None) if self.layer.module else self._renewed(call, result)
        saved = SavedHead(result, None) if summed else SavedHead(None, _for_backward(call))
        return [_reduced(result.losses, summed, divisor)], [renewed], saved

    def products(self, grads: Grads, saved: SavedHead, totals: Sequence[Trainable]) -> Gradients:
        cotangent, options, total = required(grads[0]).mT[0], self.layer, totals[0]
        if saved.result is None:
            result, factor = self._run(self.spec, required(saved.call), cotangent), None
        else:
            result, factor = saved.result, cotangent[0]

        def finish(wanted: bool, grad: Tensor, dtype: torch.dtype) -> Tensor | None:
            return (grad.to(dtype) if factor is None else _scaled(grad, factor, dtype)) if wanted else None

        is_added = total.weight is not None and factor is not None
        if is_added:
            tracing.call(exact.scale_, result.grad_weight, factor, total.weight, True)
        layer = Trainable(
            finish(options.grad_weight and not is_added, result.grad_weight, options.dtype),
            finish(options.grad_bias, result.grad_bias, options.dtype),
            self._amaxes(result, factor, total.probe) if options.probed else None,
        )
        return Gradients(finish(self.options.grad_input, result.grad_input, self.options.x_dtype), None, [layer])

    def _amaxes(self, result: HeadResult, factor: Tensor | None, total: Tensor | None) -> Tensor | None:
        """The probe's gradient, from a cast that only measures grad_output's amax."""
        g_amax = result.amaxes[2].reshape(1, 1)
        source = Source(g_amax if factor is None else _times(g_amax, factor))
        report = "probe" if not self.layer.module else "probes" if total is None else "added"
        spec = CastSpec(Rule("dynamic", "e5m2"), report=report, emulate=self.recipe.emulate)
        return ops.cast(spec, source, Scales(), Amaxes(result.amaxes[0], result.amaxes[1], total)).seen
