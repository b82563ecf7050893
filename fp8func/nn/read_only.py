"""Tensors that show a frozen weight's values to any operator, and never lose a write in silence."""

import warnings
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from fp8func import compat

# These read only a tensor's shape, dtype and device.
_BLANKS = frozenset(
    f"aten::{name}" for kind in ("empty", "zeros", "ones", "full") for name in (f"new_{kind}", f"{kind}_like")
)
COPY, BROADCAST = "aten::copy_", "c10d::broadcast_"


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "after to_inference a weight is frozen in float8, and can be neither trained nor written in this way; train "
        "an adapter on it, assign a whole matrix to its .data, or call fp8func.revert(model) for trainable layers"
    )


def warn_stays_frozen() -> None:
    """Warn from this very line, so that Python shows the warning once for all of a model's weights."""
    warnings.warn(
        "the weights that to_inference froze in float8 stay frozen, whatever requires_grad is set to; to train them, "
        "call fp8func.revert(model), and then convert",
        stacklevel=1,
    )


def are_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def blank_like(tensor: Tensor) -> Tensor:
    """A plain tensor with this shape, dtype and device, in one element of memory."""
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


class ReadOnly(Tensor):
    """Operators see this tensor's values as a plain tensor. An operator that would change them raises."""

    __torch_function__ = compat.no_torch_function

    def read(self) -> Tensor:
        """The values, which the caller must not write to."""
        raise NotImplementedError

    def overwrite(self, values: Tensor) -> None:
        """Store exactly these values, or raise."""
        refuse_write()

    def dispatch(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The result of an operator that has this tensor as its first argument, or None to run it on the values."""
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode does not decompose `to` before it arrives here. Its schema calls it a view, which it seldom is.
        if func.name().startswith("aten::to."):
            return compat.run_composite(func, args, kwargs)
        # A view of an ordinary tensor must not be an inference tensor, even if made in inference mode.
        is_inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        if is_inference == torch.is_inference_mode_enabled():
            return _run(func, args, kwargs)
        with torch.inference_mode(is_inference):
            return _run(func, args, kwargs)

    def data_ptr(self) -> int:
        """The address of a copy of the values, since trainers send `weight.data` to rollout engines by its address.

        The parameter itself gives 0.
        """
        if isinstance(self, nn.Parameter) or not compat.has_memory(values := self.read()):
            return 0
        sent = vars(self).setdefault("fp8_sent", torch.empty_like(values))  # kept, so that the address stays valid
        return sent.copy_(values).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


class View(ReadOnly):
    """A view of a frozen weight, with the values that the weight had when it was taken."""

    fp8_values: Tensor
    fp8_whole: ReadOnly | None = None  # the weight, if this is all of it in another shape

    @staticmethod
    def __new__(cls, values: Tensor) -> Self:
        view = compat.wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device=values.device)
        view.fp8_values = values
        return view

    def read(self) -> Tensor:
        return self.fp8_values

    def overwrite(self, values: Tensor) -> None:
        """Write through to the weight, since DDP broadcasts a large parameter into a flat view of it."""
        if self.fp8_whole is None:
            refuse_write()
        self.fp8_whole.overwrite(values.view(self.fp8_whole.shape))
        self.fp8_values = values

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.fp8_values)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["fp8_values"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "View":
        return View(tensors["fp8_values"])


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.name()
    if name == "aten::record_stream":  # ZeRO-3 calls it on a GPU before it would free a weight
        return None
    if args and isinstance(args[0], ReadOnly):
        if (result := args[0].dispatch(name, *args[1:], **kwargs)) is not None:
            return result
        if name in _BLANKS:
            return func(blank_like(args[0]), *args[1:], **kwargs)
    # A collective's schema does not say that it writes to its first argument.
    written = args[0] if func.namespace == "c10d" else compat.written_arguments(func, args, kwargs)
    if targets := [leaf for leaf in compat.pytree.tree_leaves(written) if isinstance(leaf, ReadOnly)]:
        return _run_write(func, args, kwargs, targets)
    plain_args, plain_kwargs = compat.pytree.tree_map_only(ReadOnly, lambda each: each.read(), (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    return compat.pytree.tree_map_only(Tensor, View, result) if func.is_view else result


def _run_write(func: Any, args: Any, kwargs: dict[str, Any], targets: list[ReadOnly]) -> Any:
    """Run an operator that writes, on copies of its targets.

    If it changes nothing, as an average of equal weights does, that is all. Only a copy or a broadcast may change a
    target.
    """
    copies = {id(target): target.read().clone() for target in targets}
    if any(compat.is_symbolic(copy) for copy in copies.values()):
        refuse_write()

    def plain(tensor: ReadOnly) -> Tensor:
        return copies[id(tensor)] if id(tensor) in copies else tensor.read()

    plain_args, plain_kwargs = compat.pytree.tree_map_only(ReadOnly, plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func.namespace == "c10d":
        (result[-1] if isinstance(result, tuple) else result).wait()
    for target in targets:
        if not (target.is_meta or are_same(copies[id(target)], target.read())):
            if func.name() not in (COPY, BROADCAST):
                refuse_write()
            target.overwrite(copies[id(target)])
    originals = {id(copies[id(target)]): target for target in targets}
    return compat.pytree.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
