"""One rank's part of a frozen weight under FSDP2.

A shard holds its share of the bytes, in the model's layout, and all of the weight's scales. So a block of scales may
reach across shards, and only bytes need to be gathered. FSDP2 would not gather a second tensor from a padded shard.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fp8func import compat, scaling
from fp8func.nn.frozen_weight import ALIASES, MERGES, FrozenWeight, Layout
from fp8func.nn.merge import Undo
from fp8func.nn.read_only import COPY, ReadOnly
from fp8func.ops import Float8
from fp8func.ops.spec import pad
from fp8func.runtime.parallel import from_local


@dataclasses.dataclass
class Place:
    """Where a shard lies in its weight. Its aliases share one `Place`, since FSDP2 fills a shard through a view."""

    layout: Layout  # of the whole weight
    axis: int  # the sharded axis, in the model's layout
    start: int  # the shard's first index along that axis
    group: str = ""  # the name of the process group that holds the shards; "" until the shard is assigned to its layer
    device_type: str = ""  # the type of device on which that group communicates


def _stored_bytes(whole: Tensor, layout: Layout) -> Tensor:
    """All of a weight's bytes, from the model's layout to the GEMMs'. No copy is made if the two are the same."""
    return pad(layout.turned(whole), *layout.padded_shape[-2:]).contiguous()


def _model_bytes(weight: FrozenWeight) -> Tensor:
    return weight.fp8_layout.turned(weight.cast().data.view(torch.uint8))


def _extended(tensor: Tensor, axis: int, length: int) -> Tensor:
    """The tensor with zeros appended along an axis, up to this length."""
    if (missing := length - tensor.shape[axis]) <= 0:
        return tensor
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, missing))


class FrozenShard(ReadOnly):
    """One rank's part of a frozen weight, which any operator can read. Every rank must take part in a merge into it."""

    fp8_bytes: Tensor
    fp8_scales: Tensor
    fp8_place: Place
    fp8_merges: list[Undo]

    @staticmethod
    def __new__(cls, cast: Float8, place: Place, dtype: torch.dtype, merges: list[Undo], shape: Any = None) -> Self:
        shape = cast.data.shape if shape is None else shape
        shard = compat.wrapper_subclass(cls, shape, dtype=dtype, device=cast.data.device)
        shard.fp8_bytes, shard.fp8_scales = cast
        shard.fp8_place, shard.fp8_merges = place, merges
        return shard

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["fp8_bytes", "fp8_scales"], (self.fp8_place, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, shape: Any, _: Any) -> "FrozenShard":
        place, dtype = context
        return FrozenShard(Float8(tensors["fp8_bytes"], tensors["fp8_scales"]), place, dtype, [], shape)

    def read(self) -> Tensor:
        place, layout = self.fp8_place, self.fp8_place.layout
        spread = scaling.spread(scaling.unpacked(self.fp8_scales), layout.rule.block, torch.Size(layout.shape))
        index = torch.arange(self.fp8_bytes.shape[place.axis], device=self.device) + place.start
        index = index.clamp(max=layout.model_shape[place.axis] - 1)  # FSDP2's padding lies beyond the weight
        scales = layout.turned(spread.expand(layout.shape)).index_select(place.axis, index)
        return (self.fp8_bytes.view(layout.rule.dtype).float() * scales).to(self.dtype).reshape(self.shape)

    def _alias(self, data: Tensor, shape: Any = None) -> "FrozenShard":
        return FrozenShard(Float8(data, self.fp8_scales), self.fp8_place, self.dtype, self.fp8_merges, shape)

    def _mapped(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "FrozenShard":
        cast = Float8(function(self.fp8_bytes), function(self.fp8_scales))
        place = dataclasses.replace(self.fp8_place)
        return FrozenShard(cast, place, dtype or self.dtype, list(self.fp8_merges), self.shape)

    def padded_blank(self, shape: Any) -> "FrozenShard | None":
        """A shard of zeros, which FSDP2 asks for to copy this one into. None unless `shape` is this one's, padded."""
        axis, own = self.fp8_place.axis, list(self.fp8_bytes.shape)
        if len(shape) != len(own) or [*shape[:axis], own[axis], *shape[axis + 1 :]] != own:
            return None
        cast = Float8(self.fp8_bytes.new_zeros(shape), self.fp8_scales.clone())
        return FrozenShard(cast, dataclasses.replace(self.fp8_place), self.dtype, list(self.fp8_merges))

    def dispatch(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in ALIASES:
            return self._alias(self.fp8_bytes, self.shape)
        if name == "aten::view":
            return self._alias(self.fp8_bytes, torch.empty(self.shape, device="meta").view(*args).shape)
        if name == "aten::_to_copy" and (kwargs.get("dtype") or self.dtype).is_floating_point:
            device = kwargs.get("device") or self.device
            options = {"copy": True, "non_blocking": kwargs.get("non_blocking", False)}
            return self._mapped(lambda tensor: tensor.to(device, **options), kwargs.get("dtype"))
        if name == "aten::empty_like" and (kwargs.get("dtype") or self.dtype) == self.dtype:  # for `to_empty`
            return self._mapped(lambda tensor: torch.empty_like(tensor, device=kwargs.get("device")))
        if name == "aten::_pin_memory":
            return self._mapped(Tensor.pin_memory)
        if name == "aten::is_pinned":
            return self.fp8_bytes.is_pinned()
        return self._dispatch_on_rows(name, *args, **kwargs) if self.shape == self.fp8_bytes.shape else None

    def _dispatch_on_rows(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The operators that need the shard in its own shape, and not as a flat view."""
        place = self.fp8_place
        if name == "aten::new_zeros":
            return self.padded_blank(args[0])
        if name == "aten::slice.Tensor" and len(args) == 3 and args[0] == place.axis and not args[1]:
            return self._alias(torch.ops.aten.slice(self.fp8_bytes, *args))
        other = args[0] if args else None
        if name not in MERGES or not isinstance(other, Tensor) or other.shape != self.shape:
            return None
        if name == COPY and isinstance(other, FrozenShard) and other.fp8_place.layout == place.layout:
            self.fp8_bytes.copy_(other.fp8_bytes)
            self.fp8_scales.copy_(other.fp8_scales)
            self.fp8_merges[:] = other.fp8_merges
            place.start = other.fp8_place.start
            return self
        if not place.group or compat.is_symbolic(self.fp8_bytes):
            return None
        # The ranks must agree on the scales, so each merges into the whole weight, and gets the same bytes.
        whole = self.whole()
        whole.write(name, self._gathered(other.clone()), kwargs.get("alpha", 1))
        self.copy_part_of(whole)
        return self

    def _gathered(self, part: Tensor) -> Tensor:
        """The whole tensor, of which each rank passes the part that matches its shard."""
        place = self.fp8_place
        if part.is_meta:
            return part.new_empty(place.layout.model_shape)
        ranks = len(compat.group_ranks(place.group))
        length = place.layout.model_shape[place.axis]
        padded = _extended(part.to(place.device_type), place.axis, -(-length // ranks))
        rows = compat.all_gather_rows(padded.movedim(place.axis, 0), place.group, ranks)
        return rows[:length].movedim(0, place.axis)

    def whole(self) -> FrozenWeight:
        """A gathered copy of the whole weight. Every rank must call this."""
        layout = self.fp8_place.layout
        data = _stored_bytes(self._gathered(self.fp8_bytes), layout)
        cast = Float8(data, self.fp8_scales.to(data.device, copy=True))
        return FrozenWeight.of(cast, layout, self.dtype, list(self.fp8_merges))

    def copy_part_of(self, whole: FrozenWeight) -> None:
        """Copy in this shard's part of a weight."""
        axis = self.fp8_place.axis
        self.fp8_bytes.copy_(_model_bytes(whole).narrow(axis, self.fp8_place.start, self.fp8_bytes.shape[axis]))
        self.fp8_scales.copy_(whole.fp8_scales)
        self.fp8_merges[:] = whole.fp8_merges or ()

    def forget_merges(self) -> None:
        self.fp8_merges.clear()

    def saved_bytes(self, mesh: Any, placements: Any) -> Tensor:
        """The bytes in a checkpoint's layout, as a DTensor.

        If the checkpoint pads the sharded axis, rows would move between ranks, so the bytes are gathered instead.
        """
        from torch.distributed.tensor import Shard  # slow to import

        layout, axis = self.fp8_place.layout, self.fp8_place.axis
        shape = layout.padded_shape
        last = len(shape) - 1
        if layout.transposed:  # the checkpoint has the last two axes the other way round
            axis = {last - 1: last, last: last - 1}.get(axis, axis)
        if shape[axis] != layout.shape[axis]:
            return self.whole().stored().data
        own = layout.turned(self.fp8_bytes)
        for other in {last - 1, last} - {axis}:
            own = _extended(own, other, shape[other])
        placements = [Shard(axis) if placement.is_shard() else placement for placement in placements]
        return from_local(own.contiguous(), mesh, placements, torch.Size(shape))

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], None]:
        axis = self.fp8_place.axis
        return (_extended(self.fp8_bytes, axis, -(-outer_size[axis] // mesh.size())).contiguous(),), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], metadata: None, param_dtype: torch.dtype, *, out: Any = None
    ) -> tuple[FrozenWeight, list[Tensor]] | None:
        """The gathered weight, and those of its tensors that FSDP2 must free and allocate beside its own buffer."""
        layout = self.fp8_place.layout
        gathered = outputs[0].view(-1)[: math.prod(layout.shape)].view(layout.model_shape)
        data = _stored_bytes(gathered, layout)
        is_copy = data.data_ptr() != gathered.data_ptr()
        if out is None:
            scales = self.fp8_scales.to(data.device, copy=True)
            weight = FrozenWeight.of(Float8(data, scales), layout, param_dtype, None)
            return weight, [scales, data] if is_copy else [scales]
        # Autograd has saved these very tensors. Write into them through `.data`, so that their versions do not change.
        out.fp8_scales.data.copy_(self.fp8_scales, non_blocking=True)
        if is_copy:
            out.fp8_rows.data.view(torch.uint8).copy_(data)
        return None


def for_sharding(weight: FrozenWeight, name: str, size: Any, axis: int = 0) -> Any:
    """Run the two operators with which FSDP2 shards a frozen weight.

    FSDP2 first splits the parameter. Then it calls `new_zeros` with the shape of the first part, and copies this rank's
    part into the result.
    """
    if name == "aten::new_zeros":
        first, weight.fp8_split = weight.fp8_split, None
        return first.padded_blank(size) if first is not None and first.shape == tuple(size) else None
    axis %= weight.ndim
    merges = weight.fp8_merges or []
    shards = [
        FrozenShard(Float8(part, weight.fp8_scales), Place(weight.fp8_layout, axis, i * size), weight.dtype, merges)
        for i, part in enumerate(_model_bytes(weight).split(size, axis))
    ]
    weight.fp8_split = shards[0]._alias(shards[0].fp8_bytes)
    return shards


def shard_of(weight: Any) -> FrozenShard | None:
    """The shard inside a DTensor, or None if `weight` is no DTensor of a frozen weight."""
    if not hasattr(weight, "placements"):
        return None
    with torch.no_grad():
        local = weight.to_local()
    return local if isinstance(local, FrozenShard) else None


def local_weight(weight: Any) -> Any:
    """This rank's part of a frozen weight: its shard, or else all of it."""
    shard = shard_of(weight)
    return weight if shard is None else shard


def note_ranks(shard: FrozenShard, mesh: Any, placements: Any) -> None:
    """Tell a shard its process group, which only the DTensor around it knows."""
    if not shard.fp8_place.group:
        axis = next((i for i, placement in enumerate(placements) if placement.is_shard()), None)
        shard.fp8_place.group = "" if axis is None else mesh.get_group(axis).group_name
        shard.fp8_place.device_type = mesh.device_type
