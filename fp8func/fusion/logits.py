"""Logits that are computed only if something other than `F.cross_entropy` reads them.

A model's own code reshapes, slices, scales and caps them. Those steps stay pending too, and a `Form` sums them up for
the loss. Any other operator gets real values. `pending.py` has the head's call, which the logits wait for.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat

if TYPE_CHECKING:
    from fp8func.fusion.pending import Pending, Watch

Step = Callable[[Tensor], Tensor]

# These operators leave the logits pending.
_PENDING = ("view", "_unsafe_view", "slice", "alias", "detach", "clone", "_to_copy", "mul", "div", "tanh")


class Form(NamedTuple):
    """What the model has done to the head's output, in the terms of the fused loss.

    The logits are `scale * head(rows(x))`, or with a cap, `cap * tanh` of that.
    """

    steps: tuple[Step, ...] = ()  # the operators that were applied to the head's output, in order
    rows: tuple[Step, ...] = ()  # the slices and reshapes among them, as they apply to the head's input
    scale: float = 1.0
    cap: float | None = None
    classes: int | None = None  # the number of leading columns that a slice has left

    def after(self, name: str, step: Step, before: Tensor, after: Tensor, args: Any) -> "Form | None":
        """The form of an operator's result, if it still has one."""
        if name == "detach" or not after.ndim or after.dtype not in (before.dtype, torch.float32):
            return None
        steps, rows, scale, cap, classes = self
        if after.shape[-1] != before.shape[-1]:
            is_prefix = name == "slice" and (after.stride(), after.storage_offset()) == _place(before)
            if not (is_prefix and after.shape[-1]):
                return None
            classes = after.shape[-1]
        elif name in ("mul", "div"):
            if not 0 < args[0] < math.inf:
                return None
            factor = args[0] if name == "mul" else 1 / args[0]
            if cap is None:
                scale *= factor
            else:
                cap *= factor
        elif name == "tanh":
            if cap is not None:
                return None
            cap = 1.0
        elif after.shape != before.shape:
            shape = after.shape[:-1]
            rows = (*rows, step if name == "slice" else lambda x: x.reshape(*shape, x.shape[-1]))
        return Form((*steps, step), rows, scale, cap, classes)


def _place(x: Tensor) -> tuple[tuple[int, ...], Any]:
    return x.stride(), x.storage_offset()


class Logits(Tensor):
    """A tensor whose values are computed when they are first read. From then on it shares their memory."""

    fp8_pending: "Pending | None" = None  # None once there is a value
    fp8_watch: "Watch | None" = None
    fp8_layout: Tensor  # a tensor on the meta device with the shape, strides and dtype of the logits
    fp8_form: Form | None = None
    # The logits that these are computed from, and the operator that does it. None for the head's own output.
    fp8_source: "tuple[Logits, Step] | None" = None
    fp8_value: Tensor

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device) -> Self:
        logits = compat.wrapper_subclass(cls, like.shape, *_place(like), dtype=like.dtype, device=device)
        compat.refuse_memory_access(logits)
        return logits

    def fp8_read(self) -> Tensor:
        if self.fp8_pending is not None:
            self.fp8_pending.settle()
        return self.fp8_value

    def fp8_take(self, value: Tensor) -> None:
        """Store the value, and drop the references to the sources and to the copy of the weight."""
        self.fp8_value = value
        self.fp8_pending = self.fp8_source = self.fp8_form = None
        if type(value) is Tensor:  # the compiler's fake tensors have no memory to share
            _natively(_SET_DATA, self, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.fp8_read())

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """Compute the logits, since compiled code needs their values."""
        self.fp8_read()
        return ["fp8_value"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "Logits":
        value = tensors["fp8_value"]
        logits = Logits(value, value.device)
        logits.fp8_take(value)
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or func not in _HANDLERS:
            return compat.no_torch_function(func, types, args, kwargs or {})
        return _HANDLERS[func](func, *args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], Logits) and args[0].fp8_pending is not None:
            # Autograd takes composite operators such as `flatten` apart before they get here. Inference mode does not.
            if compat.is_composite(func, args[0].fp8_pending.device):
                return compat.run_composite(func, args, kwargs)
            name = func.overloadpacket.__name__
            if name in _PENDING and (logits := _postponed(func, name, args[0], args[1:], kwargs)) is not None:
                return logits
        values, options = compat.pytree.tree_map_only(Logits, Logits.fp8_read, (args, kwargs))
        result = func(*values, **options)
        for written in compat.written_arguments(func, args, kwargs):
            if isinstance(written, Logits):  # the operator may have changed the value's shape or memory
                written.fp8_take(written.fp8_value)
        return result


def _postponed(func: Any, name: str, logits: Any, args: Any, kwargs: dict[str, Any]) -> Logits | None:
    """An operator's result as pending logits; None if it has to be computed now."""
    pending, before, form = logits.fp8_pending, logits.fp8_layout, logits.fp8_form
    options = dict(kwargs)
    # The fused loss can neither move the logits nor round them, and `out` needs its values now.
    if options.pop("device", pending.device) != pending.device or "rounding_mode" in options or "out" in options:
        return None
    if args and isinstance(args[0], Tensor):
        return None
    # A caller may keep a small slice for long. If it stayed pending, it would keep the copy of the weight alive.
    if name == "slice" and pending.is_sealed:
        return None

    def step(value: Tensor) -> Tensor:
        return func(value, *args, **kwargs)

    after = func(before, *args, **options)
    # Under `no_grad`, as inside an autograd Function, the result's gradient is not this operator's.
    is_followed = form is not None and torch.is_grad_enabled() == pending.is_grad_enabled
    form = form.after(name, step, before, after, args) if is_followed else None
    return pending.add(after, form, (logits, step))


def _natively(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a torch function without going through `Logits.__torch_function__`."""
    return compat.no_torch_function(func, (), args, kwargs)


def _cross_entropy(func: Any, logits: Any, *args: Any, **kwargs: Any) -> Tensor:
    pending = getattr(logits, "fp8_pending", None)
    loss = None if pending is None else pending.loss(logits, *args, **kwargs)
    return _natively(func, logits, *args, **kwargs) if loss is None else loss


def _on_value(func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
    """Call a method on the plain value, because it refuses a subclass or would copy the subclass's attributes."""
    return func(logits.fp8_read(), *args, **kwargs)


def _on_memory(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute the logits, and then call a method that uses their memory without an operator.

    Such a method that is not listed in `_HANDLERS` raises while the logits are pending.
    """
    compat.pytree.tree_map_only(Logits, Logits.fp8_read, args)
    return _natively(func, *args, **kwargs)


def _set_data(func: Any, logits: Logits, value: Any) -> None:
    _on_memory(func, logits, value)
    logits.fp8_value = (value.fp8_value if isinstance(value, Logits) else value).detach()


def _register_hook(func: Any, logits: Logits, hook: Any) -> Any:
    if logits.fp8_watch is not None and not compat.is_engine_hook(hook):
        logits.fp8_watch.wants_gradient = True
    return _natively(func, logits, hook)


def _grad(func: Any, outputs: Any, inputs: Any, **options: Any) -> Any:
    for logits in compat.pytree.tree_leaves(inputs):
        if isinstance(logits, Logits) and logits.fp8_watch is not None:
            logits.fp8_watch.wants_gradient = True
    return _natively(func, outputs, inputs, **options)


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ON_VALUE = ("numpy", "__array__", "tolist", "__dlpack__", "__reduce_ex__", "__deepcopy__")
_ON_MEMORY = ("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared", "apply_")
_HANDLERS: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: _cross_entropy,
    _SET_DATA: _set_data,
    Tensor.register_hook: _register_hook,
    torch.autograd.grad: _grad,
    **{getattr(Tensor, name): _on_value for name in _ON_VALUE},
    **{getattr(Tensor, name): _on_memory for name in _ON_MEMORY if hasattr(Tensor, name)},
}
