"""A float8 layer whose weight is a DTensor: each rank casts and multiplies its own piece, with its own scales."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8func.runtime import sequence
from fp8func.stages.call import Call, as_tokens
from fp8func.state.types import LinearState

Apply = Callable[[Call, Tensor, Tensor | None], Tensor]  # runs a call that lacks its layer, given a weight and a bias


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


def _is_sendable(x: Any, weight: Any, state: Callable[[], LinearState]) -> bool:
    """Whether it is a sharded sequence that a layer with this weight can gather as float8."""
    from torch.distributed.tensor import Shard

    if weight.placements[-1] != Shard(0) or type(own := x.placements[-1]) is not Shard:
        return False
    return sequence.can_send(state().recipe, "input", x, own.dim)


def gathered_for(x: Any, weights: Sequence[Any], state: LinearState) -> Any:
    """An alias of `x`, with its gathered cast as a note for layers with these weights; None if it cannot be sent."""
    if not (hasattr(x, "placements") and all([_is_sendable(x, weight, lambda: state) for weight in weights])):
        return None
    noted = x.view_as(x)  # the caller's own tensor may change before it comes again
    noted.fp8_gathered = sequence.gather(x, state, any([weight.requires_grad for weight in weights]))
    return noted


def parallel_linear(
    apply: Apply, state: Callable[[], LinearState], x: Any, weight: Any, bias: Any, scatter_axis: int | None = None
) -> Tensor:
    """`F.linear` on DTensors, by `apply` on their local pieces.

    A colwise layer gathers a sharded sequence as float8. A rowwise one with a `scatter_axis` shards its output there,
    if it can then gather grad_output as float8.
    """
    from torch.distributed.tensor import Shard

    mesh = weight.device_mesh
    if not hasattr(x, "placements") or x.device_mesh != mesh:
        raise TypeError(
            "this layer's weight is a DTensor, so its input must be one on the same mesh; "
            "under FSDP2, call the module that fully_shard got, not a layer inside it or its forward method"
        )
    if bias is not None and not hasattr(bias, "placements"):
        raise TypeError("this layer's weight is a DTensor, so its bias must be one too; use distribute_tensor")
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"an input of shape {tuple(x.shape)} does not fit a weight of shape {tuple(weight.shape)}")
    axes = [_placements(w, own, x.ndim - 1) for w, own in zip(weight.placements, x.placements, strict=True)]
    wanted, grad_x, output, grad_weight, grad_bias = zip(*axes, strict=True)
    shape = (*x.shape[:-1], weight.shape[0])
    if _is_sendable(x, weight, state):
        start = sequence.gather(x, state(), weight.requires_grad).start
    else:
        x = x if wanted == x.placements else x.redistribute(placements=wanted)
        start = Call(x.to_local(grad_placements=grad_x), ())
    # Partial sums would each add the bias.
    late = bias is not None and any(placement.is_partial() for placement in output)
    pieces, axis = list(shape[:-1] if start.cast else start.x.shape[:-1]), (scatter_axis or 0) % x.ndim
    scatters = scatter_axis is not None and weight.placements[-1] == Shard(1)
    if scatters and sequence.can_send(state().recipe, "grad_output", x, axis):
        tokens = sequence.in_rank_order(as_tokens(start.x), math.prod(shape[:axis]), mesh.size())
        start, output = Call(tokens, (), scatter=sequence.ranks_of(mesh)), (Shard(axis),)
        pieces[axis] //= mesh.size()
    y = apply(
        start,
        weight.to_local(grad_placements=grad_weight),
        None if late or bias is None else bias.to_local(grad_placements=grad_bias),
    )
    y = from_local(y if y.ndim == x.ndim else y.view(*pieces, y.shape[-1]), mesh, output, shape)
    return y + bias.to(y.dtype) if late else y
