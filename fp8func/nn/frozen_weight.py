"""The parameter of a frozen layer: float8 bytes and scales, which show the model's dtype and the weight's shape."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fp8func import compat, scaling
from fp8func.nn import merge
from fp8func.nn.read_only import COPY, ReadOnly, View, are_same, blank_like, refuse_write, warn_stays_frozen
from fp8func.nn.zero3 import KeptWhole
from fp8func.ops import Float8, Operand, Source
from fp8func.ops.spec import alignment, round_up
from fp8func.recipe import TENSOR, Block, Rule

ALIASES = frozenset({"aten::detach", "aten::alias"})
# Adapters merge themselves into a weight with these operators.
MERGES = frozenset({"aten::add_.Tensor", "aten::sub_.Tensor", COPY})
_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad


def count_blocks(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """How many blocks a matrix has along each axis. An extent of 0 stands for the whole axis."""
    return tuple(-(-size // extent) if extent else 1 for size, extent in zip(shape, block, strict=True))


def trimmed(cast: Float8, shape: Sequence[int], block: Block) -> Float8:
    """Views of a cast of matrices of this shape, without the padding of its data and scales."""
    rows, columns = shape[-2:]
    if block == TENSOR:
        return Float8(cast.data[..., :rows, :columns], cast.scale)
    down, across = count_blocks((rows, columns), block)
    return Float8(cast.data[..., :rows, :columns], cast.scale[..., :down, :across])


class Layout(NamedTuple):
    """How a weight is stored."""

    shape: tuple[int, ...]  # (out, in), after any number of experts
    transposed: bool  # the model has it as (in, out)
    rule: Rule

    @property
    def model_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    @property
    def padded_shape(self) -> tuple[int, ...]:
        multiple = alignment(self.rule.block)
        return (*self.shape[:-2], round_up(self.shape[-2], multiple), round_up(self.shape[-1], multiple))

    def turned(self, tensor: Tensor) -> Tensor:
        """From the stored order of the axes to the model's, or back."""
        return tensor.mT if self.transposed else tensor


class FrozenWeight(ReadOnly, KeptWhole):
    """A weight that is stored in float8, and that any operator can read.

    Its `.data` also takes a whole matrix by `=`, `+=`, `-=` or `copy_`.

    `.data` and `detach()` share its memory, and assigning `.data` leaves the old memory as it was, as in torch.
    """

    fp8_rows: Tensor  # float8, (out, in), padded as the GEMMs need
    fp8_scales: Tensor
    fp8_layout: Layout
    # What undoes each merge. Aliases share the list. FSDP2's gathered copy has None, and refuses every write.
    fp8_merges: list[merge.Undo] | None
    fp8_is_data = False  # whether this alias came from `.data`
    fp8_operand: Operand | None = None  # the result of `operand`, kept once eager code has asked for it
    fp8_parent: tuple[weakref.ref[nn.Module], str] | None = None  # its module's parent, and its module's name there
    fp8_adapter: weakref.ref[nn.Module] | None = None  # the module that had that name at the last merge
    fp8_split: Any = None  # the first of the shards that FSDP2 has just cut the weight into

    @staticmethod
    def __new__(cls, weight: "FrozenWeight", requires_grad: bool = False) -> "FrozenWeight":  # type: ignore[misc]
        """Take the arguments of `nn.Parameter`, since accelerate calls a parameter's class when it moves it."""
        if weight.is_meta:
            raise ValueError(
                "accelerate cannot offload a frozen float8 weight together with a module around its layer, since the "
                "state_dict has it under other keys; take that module's class out of preload_module_classes"
            )
        return nn.Parameter(weight, False).requires_grad_(requires_grad)  # type: ignore[return-value]

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def of(cls, cast: Float8, layout: Layout, dtype: torch.dtype, merges: list[merge.Undo] | None) -> Self:
        """A frozen weight that shares the memory of a padded cast, whose data may be given as uint8."""
        weight = compat.wrapper_subclass(cls, layout.model_shape, dtype=dtype, device=cast.data.device)
        weight.fp8_rows = cast.data if cast.data.dtype == layout.rule.dtype else cast.data.view(layout.rule.dtype)
        weight.fp8_scales, weight.fp8_layout, weight.fp8_merges = cast.scale, layout, merges
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Layout, torch.dtype]]:
        return ["fp8_rows", "fp8_scales"], (self.fp8_layout, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, *_: Any) -> "FrozenWeight":
        layout, dtype = context
        return FrozenWeight.of(Float8(tensors["fp8_rows"], tensors["fp8_scales"]), layout, dtype, [])

    def stored(self) -> Float8:
        """The padded cast in the weight's own memory, with the data as uint8."""
        return Float8(self.fp8_rows.view(torch.uint8), self.fp8_scales)

    def cast(self) -> Float8:
        """The cast as `(out, in)`, without padding. It shares the weight's memory, but MXFP8's scales are a copy."""
        return self._trimmed(scaling.unpacked(self.fp8_scales))

    def _trimmed(self, scales: Tensor) -> Float8:
        return trimmed(Float8(self.fp8_rows, scales), self.fp8_layout.shape, self.fp8_layout.rule.block)

    def set_cast(self, cast: Float8) -> None:
        scales = scaling.unpacked(self.fp8_scales)
        for own, new in zip(self._trimmed(scales), cast, strict=True):
            own.copy_(new)
        if scales is not self.fp8_scales:  # MXFP8's scales were unpacked into a copy
            # The padding's exponents are 0, and `unpacked` read them as 1. They must stay 0.
            packed = scaling.packed(scales)
            self.fp8_scales.copy_(torch.where((self.fp8_scales == 0) & (packed == 1), 0, packed))

    def read(self) -> Tensor:
        return self.fp8_layout.turned(dequantized(self)).contiguous()

    def alias(self, dtype: torch.dtype | None = None) -> "FrozenWeight":
        cast = Float8(self.fp8_rows, self.fp8_scales)
        return FrozenWeight.of(cast, self.fp8_layout, dtype or self.dtype, self.fp8_merges)

    def mapped(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "FrozenWeight":
        """A new frozen weight, made of `function` applied to the bytes and to the scales, such as a copy or a move."""
        cast = Float8(*map(function, self.stored()))
        return FrozenWeight.of(cast, self.fp8_layout, dtype or self.dtype, list(self.fp8_merges or ()))

    def become(self, other: "FrozenWeight") -> None:
        """Take over the memory, the dtype and the device of another frozen weight."""
        if (other.dtype, other.device) != (self.dtype, self.device):
            _DATA.__set__(self, other)
        self.fp8_rows, self.fp8_scales, self.fp8_merges = other.fp8_rows, other.fp8_scales, other.fp8_merges
        self.fp8_operand = None
        self._tie_merges_to_adapter()

    def _tie_merges_to_adapter(self) -> None:
        """Free what undoes the merges once the adapter is deleted, as in `merge_and_unload`. Only it could unmerge."""
        adapter = None if self.fp8_parent is None else getattr(self.fp8_parent[0](), self.fp8_parent[1], None)
        merges = self.fp8_merges or []
        self.fp8_adapter = None if adapter is None else weakref.ref(adapter, lambda _: merges.clear())

    def forget_merges(self) -> None:
        if self.fp8_merges:
            self.fp8_merges.clear()

    def is_like(self, other: Any) -> bool:
        return isinstance(other, FrozenWeight) and other.fp8_layout == self.fp8_layout

    def _writable_merges(self) -> list[merge.Undo]:
        if self.fp8_merges is None:
            raise RuntimeError(
                "FSDP2 has this frozen weight gathered, and a write to that copy would be lost; "
                "call reshard() on its module first"
            )
        return self.fp8_merges

    def overwrite(self, values: Tensor) -> None:
        merges, layout = self._writable_merges(), self.fp8_layout
        if (cast := merge.exact_cast(layout.turned(values), self.cast().scale, layout.rule, self.dtype)) is None:
            refuse_write()
        self.set_cast(cast)
        merges.clear()

    def copy_from(self, other: "FrozenWeight") -> None:
        self._writable_merges()[:] = other.fp8_merges or ()
        for own, new in zip(self.stored(), other.stored(), strict=True):
            own.copy_(new)

    def write(self, name: str, other: Tensor, alpha: float = 1) -> None:
        """Run one of `MERGES` with a whole matrix."""
        merges, layout = self._writable_merges(), self.fp8_layout
        other = layout.turned(other.read() if isinstance(other, ReadOnly) else other.detach()).to(self.device)
        if name != COPY:
            other = other.float() * (alpha if name == "aten::add_.Tensor" else -alpha)
        if not self.is_meta:
            old = self.cast()
            new, merges[:] = merge.written(old, merges, other, name == COPY, layout.rule, self.dtype)
            if new is not old:
                self.set_cast(new)

    def _takes(self, other: Any) -> bool:
        """Whether `other` is a whole matrix of this weight's shape, and can be written into it now."""
        is_whole = isinstance(other, Tensor) and other.shape == self.shape and not hasattr(other, "placements")
        return is_whole and not compat.is_symbolic(self.fp8_rows)

    def dispatch(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in ALIASES or (name == "aten::as_strided" and _is_whole(self, *args)):
            return self.alias()
        if name == "aten::view":
            view = View(self.read().view(*args))
            view.fp8_whole = self
            return view
        if name == "aten::_to_copy" and isinstance(self, nn.Parameter):  # FSDP2 and accelerate move parameters so
            device, dtype = kwargs.get("device") or self.device, kwargs.get("dtype") or self.dtype
            if device != self.device and dtype == self.dtype:
                return self.mapped(lambda tensor: tensor.to(device))
        if name == COPY and self.is_like(args[0]) and self._takes(args[0]):
            self.copy_from(args[0])
            return self
        if name in MERGES and self.fp8_is_data and self._takes(args[0]):
            self.write(name, args[0], kwargs.get("alpha", 1))
            return self
        if name in ("aten::split.Tensor", "aten::new_zeros") and _may_be_sharded(self):
            from fp8func.nn.frozen_shard import for_sharding  # which imports this module

            return for_sharding(self, name, *args)
        return None

    @property
    def data(self) -> Tensor:
        data = self.alias()
        data.fp8_is_data = True
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.is_from_zero3(value):
            return
        with torch.inference_mode(self.is_inference()), torch.no_grad():
            self.become(self._assigned(value))

    def _assigned(self, value: Any) -> "FrozenWeight":
        """The weight that `self.data = value` results in.

        It takes the dtype and device of a plain `value` only if that has the weight's present values, as the result of
        `.to()` does. Any other values are merged into a copy of the weight.
        """
        if self.is_like(value):
            if value.fp8_rows is not self.fp8_rows:
                self._writable_merges()
            return value
        if not self._takes(value) or self.is_meta or value.is_meta:
            refuse_write()
        if value.dtype.itemsize > 1 and value.is_floating_point() and are_same(self.read().to(value), value):
            same = self.alias(value.dtype)
            return same if value.device == self.device else same.mapped(lambda tensor: tensor.to(value.device))
        self._writable_merges()
        copy = self.mapped(Tensor.clone)
        copy.write(COPY, value)
        return copy

    @property
    def requires_grad(self) -> bool:
        return _REQUIRES_GRAD.__get__(self)

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, mode: bool = True) -> Self:  # type: ignore[override]
        """The parameter stays frozen, with a warning. An alias may require grad, which `value_and_grad` needs."""
        if mode and isinstance(self, nn.Parameter):
            warn_stays_frozen()
        else:
            _REQUIRES_GRAD.__set__(self, mode)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self, nn.Parameter):
            return super().__reduce_ex__(protocol)
        return frozen_parameter, (self.stored(), self.fp8_layout, self.dtype, self.fp8_merges or [])

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not isinstance(self, nn.Parameter):
            return super().__deepcopy__(memo)
        return nn.Parameter(self.mapped(Tensor.clone), False)


compat.hide_from_fsdp1(FrozenWeight)


def frozen_parameter(cast: Float8, layout: Layout, dtype: torch.dtype, merges: Sequence[merge.Undo] = ()) -> Any:
    """A frozen weight as a parameter. Pickles refer to this function by its name."""
    return nn.Parameter(FrozenWeight.of(cast, layout, dtype, list(merges)), False)


def _is_whole(weight: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> bool:
    return tuple(size) == tuple(weight.shape) and tuple(stride) == weight.stride() and not offset


def _may_be_sharded(weight: FrozenWeight) -> bool:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_distributed and isinstance(weight, nn.Parameter) and not compat.is_symbolic(weight.fp8_rows)


# Dynamo can trace a subclass's inner tensors, but not its methods. So a layer's call uses the functions below.


def dequantized(weight: FrozenWeight) -> Tensor:
    """The values as `(out, in)`."""
    shape, _, rule = weight.fp8_layout
    values = scaling.dequantize(weight.fp8_rows, weight.fp8_scales, rule.block)
    return values[..., : shape[-2], : shape[-1]].to(weight.dtype)


def operand(weight: FrozenWeight) -> Operand:
    """The cast as a stage takes it, in plain tensors. Its source has only the weight's shape, dtype and device."""
    handle = weight.fp8_layout.turned(blank_like(weight))
    return Operand(Float8(weight.fp8_rows, weight.fp8_scales), None, weight.fp8_scales, source=Source(handle))


def kept_operand(weight: FrozenWeight) -> Operand:
    """`operand(weight)`, which is kept for the next call unless this one is being traced."""
    if not compat.is_eager() or compat.is_symbolic(weight.fp8_rows):
        return operand(weight)
    with torch.inference_mode(False):
        weight.fp8_operand = operand(weight)
    return weight.fp8_operand
