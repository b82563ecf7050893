"""A float8 layer whose weight is a DTensor: each rank casts and multiplies its own piece, with its own scales."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def from_local(piece: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """A contiguous DTensor. Its shape is given because shards may be uneven."""
    from torch.distributed.tensor import DTensor  # slow to import

    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return DTensor.from_local(piece, mesh, placements, run_check=False, shape=shape, stride=strides)  # type: ignore[arg-type]


def _placements(weight: Any, x: Any, last: int) -> tuple[Any, ...]:
    """On one axis of the mesh: the input, its gradient, the output, and the weight's and bias's gradients."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if weight == Shard(0):  # colwise: each rank's output features contribute to all of grad_input
        return Replicate(), Partial(), Shard(last), weight, Shard(0)
    if weight == Shard(1):  # rowwise
        return Shard(last), Shard(last), Partial(), weight, Replicate()
    if not weight.is_replicate():
        raise NotImplementedError(f"a float8 layer's weight must be Shard(0), Shard(1) or Replicate, got {weight}")
    if type(x) is Shard and x.dim != last:  # the tokens are split
        return x, x, x, Partial(), Partial()
    return (weight,) * 5


def parallel_linear(apply: Callable[[Tensor, Tensor, Tensor | None], Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """`F.linear` on DTensors, by `apply` on their local pieces."""
    mesh = weight.device_mesh
    if not hasattr(x, "placements") or x.device_mesh != mesh:
        raise TypeError(
            "this layer's weight is a DTensor, so its input must be one on the same mesh; "
            "under FSDP2, call the module that fully_shard got, not a layer inside it or its forward method"
        )
    axes = [_placements(w, own, x.ndim - 1) for w, own in zip(weight.placements, x.placements, strict=True)]
    wanted, grad_x, output, grad_weight, grad_bias = zip(*axes, strict=True)
    if wanted != x.placements:
        x = x.redistribute(placements=wanted)
    # Partial sums would each add the bias.
    late = bias is not None and any(placement.is_partial() for placement in output)
    y = apply(
        x.to_local(grad_placements=grad_x),
        weight.to_local(grad_placements=grad_weight),
        None if late or bias is None else bias.to_local(grad_placements=grad_bias),
    )
    y = from_local(y, mesh, output, (*x.shape[:-1], weight.shape[0]))
    return y + bias.to(y.dtype) if late else y
