"""Parameters that DeepSpeed's ZeRO-3 has partitioned. Between its gathers, each is an empty tensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class KeptWhole:
    """A base class for frozen weights, which stay whole on every rank under ZeRO-3.

    ZeRO-3 partitions a parameter by setting its `.data`, and cannot be told to leave one out. It notes each parameter's
    size in `ds_shape` and `ds_numel`. Here those always report one element, so ZeRO-3 partitions and gathers only that.
    """

    def is_from_zero3(self, data: Tensor) -> bool:
        """Whether a new `.data` is ZeRO-3's one gathered element, or the empty tensor that it sets between gathers."""
        return hasattr(self, "ds_id") and type(data) is Tensor and data.shape in ((0,), (1,))

    @property
    def ds_shape(self) -> torch.Size:
        if "ds_status" not in vars(self):
            raise AttributeError("ds_shape")
        return torch.Size([1])

    @ds_shape.setter
    def ds_shape(self, _: torch.Size) -> None:
        pass

    @property
    def ds_numel(self) -> int:
        return self.ds_shape.numel()

    @ds_numel.setter
    def ds_numel(self, _: int) -> None:
        pass


def is_partitioned(tensor: object) -> bool:
    """Whether ZeRO-3 manages this parameter's memory, even if it is gathered just now."""
    return hasattr(tensor, "ds_id") and not isinstance(tensor, KeptWhole)


def whole_shape(tensor: Tensor) -> torch.Size:
    """A tensor's shape before any partitioning."""
    return tensor.ds_shape if is_partitioned(tensor) else tensor.shape  # type: ignore[attr-defined]


def gathered(parameter: Any) -> Tensor:
    """A copy of a partitioned parameter's values, which leaves the parameter as it was. Every rank must call this."""
    import deepspeed

    status, part, group = parameter.ds_status.name, parameter.ds_tensor, parameter.ds_process_group
    if status == "INFLIGHT" and part.dtype == parameter.dtype:  # DeepSpeed cannot gather what it is prefetching
        parts = [torch.empty_like(part, device=parameter.device) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, part.to(parameter.device), group)
        return torch.cat(parts)[: parameter.ds_numel].view(parameter.ds_shape)
    with deepspeed.zero.GatheredParameters(parameter, enabled=status != "AVAILABLE"):
        return parameter.detach().clone()
