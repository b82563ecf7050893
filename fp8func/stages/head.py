"""The stage for a head and its cross-entropy. `chunks.py` has the mathematics, which runs as one operator."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import compat, scaling
from fp8func.ops import Scales, exact, library, probe, required
from fp8func.recipe import TENSOR, resolve
from fp8func.stages.call import Call, Gradients, Layer, Options, Predictions, Renewed, Trainable
from fp8func.stages.chunks import HeadResult, HeadSpec, blank_result, run_chunks
from fp8func.stages.operands import record
from fp8func.stages.stage import Grads, Stage


@functools.cache
def _spec(text: str) -> HeadSpec:
    return HeadSpec(*library.from_text(text))


def _flops(spec: str, x: torch.Size, w: torch.Size, *_: Any, out_shape: Any) -> int:
    return 2 * x[0] * w[0] * w[1] * (1 + _spec(spec).grad_input + _spec(spec).grad_weight)


_cross_entropy = library.define_gemm(
    "cross_entropy(str spec, Tensor x, Tensor w, Tensor? bias, Tensor target, Tensor? weight, Tensor? x_scale,"
    " Tensor? x_initialized, Tensor? w_scale, Tensor? w_initialized) -> Tensor[]",
    lambda spec, x, w, bias, target, weight, *leaves: list(
        run_chunks(_spec(spec), x, w, bias, target, weight, Scales(None, *leaves[:2]), Scales(None, *leaves[2:]))
    ),
    lambda spec, x, w, *_: list(blank_result(_spec(spec), x, w)),
    _flops,
    "vmap and jacrev cannot batch linear_cross_entropy; loop, or use linear and F.cross_entropy",
)


class SavedHead(NamedTuple):
    """A sum's gradients are known but for a factor. Those of each token's loss are computed from the call again."""

    result: HeadResult | None
    call: Call | None


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """On a GPU, torch would round a factor without axes to the gradient's dtype first."""
    if not compat.is_plain(grad, factor):
        return (grad * factor[None]).to(dtype)
    spent = grad.dtype == dtype and not compat.keeps_graph()
    return exact.scale_(grad, factor, grad if spent else torch.empty_like(grad, dtype=dtype))


def _for_backward(call: Call) -> Call:
    """Without the probe and the histories, which the backward pass does not read."""
    layer = call.layers[0]
    state = Predictions._make([scales._replace(history=None) for scales in layer.state])
    return call._replace(layers=(layer._replace(probe=None, state=state),))


class Head(Stage[SavedHead]):
    """It loops over chunks of tokens, so it has no plan of its options. Its steps have theirs."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.layer, self.loss = options.layers[0], required(options.loss)
        self.recipe = resolve(self.layer.recipe)
        self.dequantizes = self.layer.precast and not {"output", "grad_input"} & set(self.recipe.high_precision)
        dtype = torch.float32 if options.dtype == torch.float64 else options.dtype
        self.forward_spec = HeadSpec(
            self.layer.recipe, str(dtype).removeprefix("torch."), options.autocast, self.loss.ignore_index,
            self.loss.smoothing, self.loss.cap, self.dequantizes, False, False, False,
        )  # fmt: skip
        wanted = {
            "grad_input": options.grad_input,
            "grad_weight": self.layer.grad_weight,
            "grad_bias": self.layer.grad_bias,
        }
        self.spec = self.forward_spec._replace(**wanted)  # type: ignore[arg-type]

    def _weight(self, layer: Layer) -> Tensor:
        if layer.cast is None or not self.dequantizes:
            return layer.weight
        (data, scale), (rows, columns), block = required(layer.cast.rows), layer.weight.shape, self.recipe.weight.block
        if block == TENSOR:  # without a float32 copy
            return data[:rows, :columns].to(layer.weight.dtype).mul_(scale.view(1, 1))
        return scaling.dequantize(data, scale, block)[:rows, :columns].to(layer.weight.dtype)

    def _run(self, spec: HeadSpec, call: Call, cotangent: Tensor | None) -> HeadResult:
        layer = call.layers[0]
        tensors, state = (call.x, self._weight(layer), layer.bias, call.target, cotangent), layer.state
        # The state knows the centred weight only if forward passes cast it.
        known = self.loss.summed or "output" not in self.recipe.high_precision
        w_scales = state.weight if known and self.dequantizes == self.layer.precast else Scales()
        x_scales, w_scales = state.input._replace(history=None), w_scales._replace(history=None)
        if compat.is_plain(*tensors, *x_scales, *w_scales):
            return run_chunks(spec, *tensors, x_scales, w_scales)
        return HeadResult(*_cross_entropy(library.as_text(spec), *tensors, *x_scales[1:], *w_scales[1:]))

    def _renewed(self, call: Call, result: HeadResult) -> Renewed:
        """An operand that only the backward pass will cast is measured now, while the state can still take it."""
        recipe, layer, x, w = self.recipe, call.layers[0], result.amaxes[0], result.amaxes[1]
        if not (self.loss.summed and self.layer.grad_weight) and "grad_weight" not in recipe.high_precision:
            x = call.x
        if not self.loss.summed and "output" in recipe.high_precision and "grad_input" not in recipe.high_precision:
            w = layer.weight if self.options.grad_input else w
        weight = None if self.layer.precast else record(w, recipe.weight, layer.state.weight, recipe.emulate)
        return Renewed(record(x, recipe.input, layer.state.input, recipe.emulate), weight)

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], SavedHead]:
        # A mean's cotangent is nearly always 1, and the gradients are then final as they are.
        summed, divisor = self.loss.summed, self.loss.divisor(required(call.target)) if self.loss.mean else None
        share = None if divisor is None else divisor.float().reciprocal()
        result = self._run(self.spec if summed else self.forward_spec, call, share)
        renewed = Renewed(None, None) if self.layer.module else self._renewed(call, result)
        losses = result.losses.sum(0, keepdim=True) if summed else result.losses
        saved = SavedHead(result, None) if summed else SavedHead(None, _for_backward(call))
        return [losses[:, None].clone() if divisor is None else losses[:, None] / divisor], [renewed], saved

    def products(self, grads: Grads, saved: SavedHead, totals: Sequence[Trainable]) -> Gradients:
        cotangent = required(grads[0])[:, 0]
        if saved.result is None:
            result, factor = self._run(self.spec, required(saved.call), cotangent), None
        else:
            result, factor = saved.result, cotangent[0]

        def finish(wanted: bool, grad: Tensor, dtype: torch.dtype) -> Tensor | None:
            return (grad.to(dtype) if factor is None else _scaled(grad, factor, dtype)) if wanted else None

        options, seen = self.layer, None
        if options.probed:
            x_amax, w_amax, g_amax = result.amaxes
            g_amax = g_amax if factor is None else scaling.finite_abs(g_amax * factor)
            seen = probe.encode_all(g_amax, x_amax, w_amax, g_amax) if options.module else probe.encode(g_amax)
        layer = Trainable(
            finish(options.grad_weight, result.grad_weight, options.dtype),
            finish(options.grad_bias, result.grad_bias, options.dtype),
            seen,
        )
        return Gradients(finish(self.options.grad_input, result.grad_input, self.options.x_dtype), None, [layer])
