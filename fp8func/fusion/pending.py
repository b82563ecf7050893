"""One call of a head whose logits are pending: its fused loss, its values for other readers, and their gradients.

Autograd's graph has both ways from the loss to the head's input. `_Switch` gives the gradient to one of them:

    loss <- _Switch <- linear_cross_entropy <----------- input, weight
                    <- the model's own steps <- _Defer <- input, weight
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat
from fp8func.functional.linear import cross_entropy_by
from fp8func.fusion.logits import Form, Logits, Step
from fp8func.fusion.usage import Usage
from fp8func.ops import required
from fp8func.recipe import resolve
from fp8func.runtime import checks
from fp8func.runtime.run import run
from fp8func.stages.call import Call, Layer, Predictions
from fp8func.state import tree

_WANTED = "a hook or retain_grad asks for the logits' gradient"
_WRITTEN = "the head's input or weight was written to while its logits were pending; use fuse(model, loss=False)"
_FREED = "a backward pass has already freed the graph of these logits; pass retain_graph=True to the earlier one"
_SECOND_ORDER = "the fused loss has no second derivative; use fuse(model, loss=False)"


class HeadInputs:
    """All that a head's output depends on."""

    def __init__(self, x: Tensor, layer: Layer, autocast: torch.dtype | None) -> None:
        self.x, self.layer, self.autocast = x, layer, autocast
        self.trainable = x, layer.weight, layer.bias
        self.versioned = [tensor for tensor in self.trainable if tensor is not None and not tensor.is_inference()]
        self.versions = compat.versions(self.versioned)

    @property
    def has_exact_output(self) -> bool:
        """Whether the head computes its logits in high precision."""
        return "output" in resolve(self.layer.recipe).high_precision

    def require_unchanged(self) -> None:
        if self.versions != compat.versions(self.versioned):
            raise RuntimeError(_WRITTEN)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The head's output. The arguments are the tensors of `trainable`, or aliases of them."""
        self.require_unchanged()
        with torch.autocast(x.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
            if self.layer.cast is None and not resolve(self.layer.recipe).has_float8_gemm:
                return F.linear(x, weight, bias)  # unlike a float8 layer, this has derivatives of any order
            return run(Call(x, (self.layer._replace(weight=weight, bias=bias),)))[0][0]

    def with_own_weight(self) -> "HeadInputs":
        """These inputs with copies of the parameters, which FSDP cannot free. Gradients still reach the originals."""
        return HeadInputs(self.x, _copy(self.layer, Tensor.clone), self.autocast)

    def snapshot(self, has_own_weight: bool) -> "HeadInputs":
        """Detached copies of all that the output reads, which neither an optimizer's step nor an update can change."""
        layer, state = self.layer, self.layer.state
        if self.has_exact_output:  # no scale is read, and the weight only in this dtype
            dtype, predictions = self.autocast, Predictions()
        else:
            read = (*state.input, *state.weight)
            dtype, predictions = None, Predictions(*[None if leaf is None else leaf.clone() for leaf in read])
        layer = _copy(layer, lambda tensor: tensor.detach().to(dtype or tensor.dtype, copy=not has_own_weight))
        return HeadInputs(self.x.detach().clone(), layer._replace(probe=None, state=predictions), self.autocast)


def _copy(layer: Layer, copy: Step) -> Layer:
    bias = None if layer.bias is None else copy(layer.bias)
    if layer.cast is None:
        return layer._replace(weight=copy(layer.weight), bias=bias)
    # The layer computes with its cast, and the weight only receives the gradient. So the cast is what is copied.
    cast = tree.map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, layer.cast._replace(source=None))
    return layer._replace(bias=bias, cast=cast._replace(source=layer.cast.source))


class Watch:
    """What the backward pass needs to know about one call's logits. It keeps no tensor alive."""

    wants_gradient = False  # whether a hook or `autograd.grad` waits for the gradient of any of the logits

    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        self.members: list[weakref.ref[Logits]] = []  # all of the call's logits, each after those it is computed from

    def alive(self) -> list[Logits]:
        return [logits for member in self.members if (logits := member()) is not None]

    def is_gradient_wanted(self) -> bool:
        return self.wants_gradient or any([logits.retains_grad for logits in self.alive()])


class LossOptions(NamedTuple):
    """The arguments of `F.cross_entropy` after the logits."""

    target: Tensor
    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


class Pending:
    """One call of a head, and all the tensors that wait for it."""

    reason = "the model's forward method does not give the logits to F.cross_entropy"  # "" once a loss is fused
    is_sealed = False  # the model's forward method has returned
    has_own_weight = False
    fused_tokens = 0
    _output: Tensor | None = None  # the head's output, once it has been computed

    def __init__(
        self, x: Tensor, layer: Layer, run_call: Callable[[Call], Tensor], usage: Usage, is_read_expected: bool
    ) -> None:
        """`run_call` runs a call of the layer with a loss."""
        self.inputs = HeadInputs(x, layer, checks.autocast_dtype(x))
        self.run_call = run_call
        self.watch = Watch(usage)
        self.device, self.tokens = x.device, x.shape[:-1].numel()
        self.is_grad_enabled = torch.is_grad_enabled()
        self.is_inference = torch.is_inference_mode_enabled()
        self.pack_hook = compat.pack_hook()
        self.is_read_expected = is_read_expected
        # The logits of few tokens are smaller than the copy of the weight that would stand in for them.
        self.keeps_output = self.is_read_expected or (not self.is_grad_enabled and self.tokens < x.shape[-1])

    def logits(self, is_weight_freed: bool) -> Logits:
        """The head's output. `is_weight_freed` tells that FSDP will free the parameters before the loss runs."""
        inputs = self.inputs
        logits = _defer(self, checks.call(Call(inputs.x, (inputs.layer,))), *inputs.trainable)
        self.requires_grad = logits.requires_grad
        if is_weight_freed:
            self.inputs, self.has_own_weight = inputs.with_own_weight(), True
        return logits

    def add(self, layout: Tensor, form: Form | None, source: tuple[Logits, Step] | None) -> Logits:
        if layout.is_inference() == torch.is_inference_mode_enabled():
            logits = Logits(layout, self.device)
        else:  # a view is an inference tensor only if its base is one
            with torch.inference_mode(layout.is_inference()):
                logits = Logits(layout, self.device)
        logits.fp8_pending, logits.fp8_watch = self, self.watch
        logits.fp8_layout, logits.fp8_form, logits.fp8_source = layout, form, source
        self.watch.members.append(weakref.ref(logits))
        return logits

    def output(self) -> Tensor:
        if self._output is None:
            with torch.inference_mode(self.is_inference), torch.no_grad():
                self._output = self.inputs.output(*self.inputs.trainable)
        return self._output

    def settle(self) -> None:
        """Compute all of the call's pending logits together, since a reader may write to one that others depend on.

        No logits are changed before all values exist, so a read that runs out of memory can be tried again.
        """
        waiting = self.watch.alive()
        values = {id(waiting[0]): self.output()}
        for logits in waiting[1:]:
            source, step = required(logits.fp8_source)
            with torch.inference_mode(logits.is_inference()), torch.no_grad():
                values[id(logits)] = step(values[id(source)])
        for logits in waiting:
            logits.fp8_take(values[id(logits)])
        if self.fused_tokens:
            self.watch.usage.note_read()
        elif not self.is_sealed:
            self.reason = self.watch.usage.refusal or "the logits are read before F.cross_entropy gets them"
        self.is_sealed = True

    def seal(self) -> None:
        """Prepare for readers that come after an optimizer's step, or after FSDP has freed the weight."""
        if self.is_sealed:
            return
        self.is_sealed, self.pack_hook = True, None
        if self.watch.members[0]() is None:  # the head's output is gone, so all are: the others refer to it
            return
        self.inputs.require_unchanged()
        if self.keeps_output:
            self.output()
            del self.inputs
        else:
            self.inputs = self.inputs.snapshot(self.has_own_weight)

    def _refusal(self, logits: Logits, options: LossOptions) -> str:
        """Why this cross-entropy cannot be fused; "" if it can."""
        target, layout = options.target, logits.fp8_layout
        if logits.fp8_form is None or logits.requires_grad != (self.requires_grad and torch.is_grad_enabled()):
            return "the model changes the logits in a way that the fused loss does not offer"
        if not (options.weight is None and options.size_average is None and options.reduce is None):
            return "the loss has class weights, size_average or reduce"
        if type(target) is not Tensor or target.dtype != torch.int64 or target.device != self.device:
            return "the targets are not class indices on the logits' device"
        if layout.ndim != 2 or target.shape != layout.shape[:1]:
            return "the logits are not a matrix with a row for each target"
        # A checkpoint would repeat the loss after the seal, unfused, and find other saved tensors than the first time.
        if compat.pack_hook() not in (None, self.pack_hook) or compat.is_traced():
            return "the loss is checkpointed or transformed without the head"
        if self.watch.wants_gradient:
            return _WANTED
        if self.is_read_expected and options.reduction == "none" and logits.requires_grad:
            return 'the logits are read, and with reduction="none" the backward pass would compute them again'
        return ""

    def loss(self, logits: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
        """`F.cross_entropy` of pending logits, or None if it cannot be fused."""
        if self.is_sealed:
            return None
        options, usage = LossOptions(*args, **kwargs), self.watch.usage
        if refusal := self._refusal(logits, options):
            usage.refusal = refusal
            return None
        form = required(logits.fp8_form)
        loss = self._fused(form, options)
        self.reason = ""
        self.fused_tokens += options.target.shape[0]
        if self.fused_tokens > self.tokens:
            usage.note_obstacle("several losses share the logits")
        loss = loss.to(logits.fp8_layout.dtype if checks.autocast_dtype(loss) is None else torch.float32)
        if not loss.requires_grad:
            return loss
        return _switch(_Unfused(self.watch, self.inputs, form.steps, options), loss, logits)

    def _fused(self, form: Form, options: LossOptions) -> Tensor:
        self.inputs.require_unchanged()
        x, layer, autocast = self.inputs.x, self.inputs.layer, self.inputs.autocast
        # In float8, the fused loss takes the mean rows out before it casts, so its logits are more accurate than the
        # head's. Only training reuses the head's inexact ones, so that it runs no more GEMMs than it would unfused.
        reuses_output = self.keeps_output and (self.inputs.has_exact_output or self.is_grad_enabled)
        output = self.output() if reuses_output else None
        for step in form.rows:
            x, output = step(x), None if output is None else step(output)
        if not math.isclose(scale := form.scale * (form.cap or 1.0), 1.0):
            x, output = x * scale, None if output is None else output * scale
            layer = layer._replace(bias=None if layer.bias is None else layer.bias * scale)
            if scale < 1:  # the state must not learn an amax below that of the head's own input
                layer = layer._replace(probe=None)
        with torch.autocast(self.device.type, autocast, autocast is not None):
            return cross_entropy_by(
                self.run_call, x, layer, options.target, options.ignore_index, options.reduction,
                options.label_smoothing, form.cap, form.classes, output,
            )  # fmt: skip


class _Unfused(NamedTuple):
    """A fused loss as the model's own code would have computed it."""

    watch: Watch
    inputs: HeadInputs
    steps: tuple[Step, ...]
    options: LossOptions

    def grad_logits(self, grad_loss: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise NotImplementedError(_SECOND_ORDER)
        logits = self.inputs.output(*self.inputs.trainable)
        for step in self.steps:
            logits = step(logits)
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            loss = F.cross_entropy(logits.to(grad_loss.dtype), *self.options)
        return torch.autograd.grad(loss, logits, grad_loss)[0]


def _take_held(ctx: Any) -> Any:
    """`ctx.held`, which the last backward pass frees as it does saved tensors, since a kept loss keeps its nodes."""
    held = ctx.held
    if held is None:
        raise RuntimeError(_FREED)
    if not compat.keeps_graph():
        ctx.held = None
    return held


class _Switch(torch.autograd.Function):
    """Sends the loss's gradient to the fused loss, or through the logits if something has asked for their gradient."""

    @staticmethod
    def forward(ctx: Any, unfused: _Unfused, loss: Tensor, logits: Logits) -> Tensor:
        ctx.held = unfused
        ctx.set_materialize_grads(False)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, Tensor | None]:
        unfused = _take_held(ctx)
        if grad is None or not unfused.watch.is_gradient_wanted():
            return None, grad, None
        unfused.watch.usage.note_obstacle(_WANTED)
        return None, None, unfused.grad_logits(grad)


class _Defer(torch.autograd.Function):
    """Returns the pending logits. If a gradient does reach them, the backward pass runs the head again."""

    @staticmethod
    def forward(ctx: Any, pending: Pending, dtype: torch.dtype, x: Tensor, weight: Tensor, _: Tensor | None) -> Tensor:
        ctx.held, ctx.usage = pending.inputs, pending.watch.usage
        ctx.set_materialize_grads(False)
        return pending.add(torch.empty(*x.shape[:-1], weight.shape[0], dtype=dtype, device="meta"), Form(), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = _take_held(ctx)
        if grad is None:
            return (None,) * 5
        ctx.usage.note_obstacle(ctx.usage.refusal or "the logits are read with a gradient, as for a z-loss")
        needed, create_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        pairs = zip(inputs.trainable, needed, strict=True)
        aliases = [_alias(tensor) if is_needed else tensor for tensor, is_needed in pairs]
        with torch.enable_grad():
            output = inputs.output(*aliases)
        wanted = [alias for alias, is_needed in zip(aliases, needed, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
        return None, None, *[next(grads) if is_needed else None for is_needed in needed]


def _alias(tensor: Tensor) -> Tensor:
    """An alias at which an inner backward pass ends without running the tensor's hooks.

    With `create_graph` it is a view, so that a second derivative still reaches the tensor.
    """
    return tensor.view_as(tensor) if torch.is_grad_enabled() else tensor.detach().requires_grad_()


_switch, _defer = compat.eager_apply(_Switch), compat.eager_apply(_Defer)
