"""Logits that are computed only if something other than `F.cross_entropy` reads them.

A model's own code reshapes, scales and caps them, and picks the targets. Those steps stay pending too. The loss
replays them on the head's input and goes through `linear_cross_entropy`; any other operator gets real values.
"""

import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat
from fp8func.functional.linear import cross_entropy_by
from fp8func.ops import required
from fp8func.runtime import checks
from fp8func.runtime.run import run
from fp8func.stages.call import Call, Layer
from fp8func.state import tree

_PENDING = ("view", "_unsafe_view", "slice", "alias", "detach", "clone", "_to_copy", "mul", "div", "tanh")
_READERS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)
_COPIERS = (Tensor.__reduce_ex__, Tensor.__deepcopy__)
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class Form(NamedTuple):
    """The head's output on `rows` of its input, times `scale`; and then, with a cap, `cap * tanh` of that."""

    rows: tuple[Callable[[Tensor], Tensor], ...] = ()
    scale: float = 1.0
    cap: float | None = None

    def after(self, name: str, before: Tensor, after: Tensor, args: Any) -> "Form | None":
        """The form of an operator's result, if it still has one."""
        if after.shape[-1:] != before.shape[-1:] or after.dtype not in (before.dtype, torch.float32):
            return None
        if name in ("mul", "div"):
            if not 0 < args[0] < math.inf:
                return None
            factor = args[0] if name == "mul" else 1 / args[0]
            return (
                self._replace(scale=self.scale * factor) if self.cap is None else self._replace(cap=self.cap * factor)
            )
        if name == "tanh":
            return self._replace(cap=1.0) if self.cap is None else None
        if name == "slice" and after.shape != before.shape:
            return self._replace(rows=(*self.rows, lambda x: torch.ops.aten.slice(x, *args)))
        shape = after.shape[:-1]
        return self._replace(rows=(*self.rows, lambda x: x.reshape(*shape, x.shape[-1])))


class Pending:
    """One call of a head, and all the tensors that wait for it."""

    def __init__(self, call: Call, run_call: Callable[[Call], Tensor]) -> None:
        self.call, self.autocast = call, checks.autocast_dtype(call.x)
        self.run_call: Callable[[Call], Tensor] | None = run_call  # None once the loss can no longer be fused
        self.waiting: list[weakref.ref[Logits]] = []
        self.versions = self._versions()

    def _versions(self) -> Any:
        return compat.versions([t for t in _trainable(self.call) if t is not None and not t.is_inference()])

    def _require_unchanged(self) -> None:
        if self.versions != self._versions():
            raise RuntimeError(
                "the head's input or weight was written to while its logits were pending; use fuse(model, loss=False)"
            )

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._require_unchanged()
        with torch.autocast(x.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
            return run(Call(x, (self.call.layers[0]._replace(weight=weight, bias=bias),)))[0][0]

    def add(self, like: Tensor, form: Form | None, compute: Callable[[], Tensor]) -> "Logits":
        logits = Logits(like, self.call.x.device)
        logits.fp8_pending, logits.fp8_form, logits.fp8_compute = self, form, compute
        self.waiting.append(weakref.ref(logits))
        return logits

    def _alive(self) -> list["Logits"]:
        return [logits for each in self.waiting if (logits := each()) is not None]

    def settle(self) -> None:
        """Compute all at once, since from now on anything may write to any of them."""
        waiting, self.waiting, self.run_call = self._alive(), [], None
        for logits in waiting:
            with torch.inference_mode(logits.is_inference()), torch.no_grad():
                logits.fp8_value, logits.fp8_compute = logits.fp8_compute(), None
            logits.fp8_pending = None  # whoever keeps the logits must not keep a copy of the weight too

    def seal(self) -> None:
        """Take copies, for readers that come after an optimizer's step, or after FSDP has freed the weight."""
        self._require_unchanged()
        layer, self.run_call = self.call.layers[0], None
        if not self._alive():  # only the backward pass is still to come, and it checks the versions
            return
        if not torch.is_grad_enabled() and self.call.x.shape[:-1].numel() < layer.weight.shape[1]:  # they are smaller
            return self.settle()
        kept = {"weight": layer.weight, "probe": layer.probe} if layer.cast else {"probe": layer.probe}
        bare = layer._replace(cast=layer.cast and layer.cast._replace(source=None), **dict.fromkeys(kept))  # type: ignore[arg-type]
        x, copy = tree.map(lambda t: t.detach().clone() if isinstance(t, Tensor) else t, (self.call.x, bare))
        cast = copy.cast and copy.cast._replace(source=layer.cast.source)  # type: ignore[union-attr]
        self.call = Call(x, (copy._replace(cast=cast, **kept),))
        self.versions = self._versions()

    def loss(self, logits: "Logits", options: dict[str, Any]) -> Tensor | None:
        """`F.cross_entropy` of pending logits, or None if the fused loss does not offer these options."""
        form, target, (x, _, bias) = logits.fp8_form, options["target"], _trainable(self.call)
        plain = all(options[name] is None for name in ("weight", "size_average", "reduce"))
        classes = type(target) is Tensor and target.dtype == torch.int64 and target.shape == logits.shape[:1]
        if not (form and self.run_call and plain and classes and logits.ndim == 2 and target.device == x.device):
            return None
        if logits.requires_grad != (torch.is_grad_enabled() and any(map(compat.is_tracked, _trainable(self.call)))):
            return None
        self._require_unchanged()
        for step in form.rows:
            x = step(x)
        for each in self._alive():
            each.fp8_bypassed = True
        layer = self.call.layers[0]
        if not math.isclose(scale := form.scale * (form.cap or 1.0), 1.0):
            x, layer = x * scale, layer._replace(bias=None if bias is None else bias * scale)
            if scale < 1:  # the state must not learn an amax below that of the head's own input
                layer = layer._replace(probe=None)
        dtype = logits.dtype if checks.autocast_dtype(x) is None else torch.float32
        rest = [options[name] for name in ("ignore_index", "reduction", "label_smoothing")]
        with torch.autocast(x.device.type, self.autocast, self.autocast is not None):
            return cross_entropy_by(self.run_call, x, layer, target, *rest, form.cap).to(dtype)  # type: ignore[call-arg]


def _trainable(call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    return call.x, call.layers[0].weight, call.layers[0].bias


class Logits(Tensor):
    """A tensor whose values are computed when they are first read."""

    fp8_form: Form | None
    fp8_pending: Any = None  # both are None once there is a value
    fp8_compute: Any = None
    fp8_value: Tensor
    fp8_bypassed = False  # a fused loss has taken its gradient past them

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device) -> Self:
        layout = like.shape, like.stride(), like.storage_offset()
        return compat.wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)

    def fp8_read(self) -> Tensor:
        if self.fp8_compute is not None:
            self.fp8_pending.settle()
        return self.fp8_value

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.fp8_read())

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """Compiled code takes the values."""
        self.fp8_read()
        return ["fp8_value"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "Logits":
        logits = Logits(value := tensors["fp8_value"], value.device)
        logits.fp8_value = value
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            pass
        elif func is F.cross_entropy and (pending := getattr(args[0], "fp8_pending", None)):
            options = _CROSS_ENTROPY.bind(*args, **kwargs)
            options.apply_defaults()
            if (loss := pending.loss(args[0], options.arguments)) is not None:
                return loss
        elif func is Tensor.retain_grad and args[0].fp8_bypassed:
            raise RuntimeError("the fused loss gives the logits no gradient; to get one, use fuse(model, loss=False)")
        elif func in (Tensor.register_hook, Tensor.retain_grad) and (pending := args[0].fp8_pending):
            pending.run_call = None  # the loss's gradient must pass through here
        elif func in _READERS or func in _COPIERS:
            return func(args[0].fp8_read(), *args[1:], **kwargs)
        return compat.no_torch_function(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name, (first, *rest) = kwargs or {}, func.overloadpacket.__name__, args
        if isinstance(first, Logits) and first.fp8_compute is not None:
            if name in ("to", "reshape", "contiguous"):  # these arrive whole in inference mode
                return func.decompose(*args, **kwargs)
            stays = kwargs.get("device", first.device) == first.device and "rounding_mode" not in kwargs
            if name == "slice" and first.fp8_pending.run_call is None:  # a part may be kept for long
                stays = False
            if name in _PENDING and stays and not any(isinstance(value, Tensor) for value in rest):
                meta = _on_meta(first)
                like = func(meta, *rest, **{key: value for key, value in kwargs.items() if key != "device"})
                form = None if name == "detach" else first.fp8_form and first.fp8_form.after(name, meta, like, rest)
                with torch.inference_mode(first.is_inference() if func.is_view else like.is_inference()):
                    return first.fp8_pending.add(like, form, lambda: func(first.fp8_value, *rest, **kwargs))
        args, kwargs = compat.pytree.tree_map_only(Logits, Logits.fp8_read, (args, kwargs))
        return func(*args, **kwargs)


def _on_meta(x: Tensor) -> Tensor:
    span = 1 + x.storage_offset() + sum(size * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return torch.empty(span, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())


class _Defer(torch.autograd.Function):
    """A gradient that does reach the logits runs the head again."""

    @staticmethod
    def forward(ctx: Any, pending: Pending, dtype: torch.dtype, x: Tensor, weight: Tensor, _: Tensor | None) -> Tensor:
        ctx.pending = pending
        ctx.set_materialize_grads(False)
        like = torch.empty(*x.shape[:-1], weight.shape[0], dtype=dtype, device="meta")
        return pending.add(like, Form(), lambda: pending.compute(*_trainable(pending.call)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        wanted = ctx.needs_input_grad[2:]
        pairs = zip(_trainable(ctx.pending.call), wanted, strict=True)
        leaves: list[Any] = [
            required(tensor).detach().requires_grad_() if needed else tensor for tensor, needed in pairs
        ]
        with torch.enable_grad():
            output = ctx.pending.compute(*leaves)
        grads = iter(torch.autograd.grad(output, [t for t, needed in zip(leaves, wanted, strict=True) if needed], grad))
        return None, None, *[next(grads) if needed else None for needed in wanted]


def defer(x: Tensor, layer: Layer, run_call: Callable[[Call], Tensor]) -> Logits:
    """The layer's output on `x`. `run_call` runs its loss."""
    call = Call(x, (layer,))
    return _Defer.apply(Pending(call, run_call), checks.call(call), *_trainable(call))
