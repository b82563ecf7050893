"""A float8 layer whose weight is a DTensor: each rank casts and multiplies its own piece, with its own scales."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fp8func.ops import required
from fp8func.recipe import resolve
from fp8func.runtime import sequence
from fp8func.stages.call import Call, as_tokens
from fp8func.state.types import LinearState

Apply = Callable[[Call, Tensor, Tensor | None], Tensor]  # runs a call that lacks its layer, given a weight and a bias
Run = Callable[[Call], Tensor]  # the same, with this rank's pieces of those two


def from_local(piece: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """A contiguous DTensor. Its shape is given because shards may be uneven."""
    from torch.distributed.tensor import DTensor  # slow to import

    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return DTensor.from_local(piece, mesh, placements, run_check=False, shape=shape, stride=strides)  # type: ignore[arg-type]


class _Layout(NamedTuple):
    """The placements that a layer's tensors need, given its weight's. Each has one for every axis of the mesh."""

    x: Any
    grad_x: Any
    output: Any
    bias: Any
    grad_weight: Any
    grad_bias: Any


def _on_one_axis(weight: Any, x: Any, last: int) -> tuple[Any, ...]:
    """The fields of `_Layout` on one axis of the mesh, where the weight and the input have these placements."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if weight == Shard(0):  # colwise: each rank's output features contribute to all of grad_input
        return Replicate(), Partial(), Shard(last), Shard(0), weight, Shard(0)
    if weight == Shard(1):  # rowwise
        return Shard(last), Shard(last), Partial(), Replicate(), weight, Replicate()
    if not weight.is_replicate():
        raise NotImplementedError(f"a float8 layer's weight must be Shard(0), Shard(1) or Replicate, got {weight}")
    if type(x) is Shard and x.dim != last:  # the tokens are split
        return x, x, x, Replicate(), Partial(), Partial()
    return (Replicate(),) * 6


def _layout(x: Any, weight: Any) -> _Layout:
    axes = [_on_one_axis(w, own, x.ndim - 1) for w, own in zip(weight.placements, x.placements, strict=True)]
    return _Layout(*zip(*axes, strict=True))


def _piece_of(tensor: Any, placements: Any, grad_placements: Any) -> Tensor:
    """This rank's piece of a DTensor, after it has been brought to these placements."""
    if tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=grad_placements)


def _check(x: Any, weight: Any, bias: Any) -> None:
    mesh = weight.device_mesh
    if not hasattr(x, "placements") or x.device_mesh != mesh:
        raise TypeError(
            "this layer's weight is a DTensor, so its input must be one on the same mesh; "
            "under FSDP2, call the module that fully_shard got, not a layer inside it or its forward method"
        )
    if bias is not None and (not hasattr(bias, "placements") or bias.device_mesh != mesh):
        raise TypeError("this layer's weight is a DTensor, so its bias must be one on that mesh; use distribute_tensor")
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"an input of shape {tuple(x.shape)} does not fit a weight of shape {tuple(weight.shape)}")


def refuse_dtensors(call: Call) -> None:
    """A stage takes only local pieces. Without this check, DTensor would raise about one of the stage's operators.

    A call with no float8 GEMM is all torch's operators, which take DTensors.
    """
    if not any(resolve(layer.recipe).has_float8_gemm for layer in call.layers):
        return
    tensors = {"the input": [call.x], "a weight": [layer.weight for layer in call.layers]}
    tensors["a bias"] = [layer.bias for layer in call.layers]  # type: ignore[misc]
    for name, values in tensors.items():
        if any(hasattr(value, "placements") for value in values):
            raise TypeError(
                f"{name} is a DTensor, which only linear and converted linear layers take, and only if their weight is "
                "one; use those, with distribute_tensor or parallelize_module for the weight, or pass .to_local()"
            )


def _can_gather(x: Any, weight: Any, state: Callable[[], LinearState]) -> bool:
    """Whether `x` is a sharded sequence that a colwise layer with this weight can gather as float8."""
    from torch.distributed.tensor import Shard

    if weight.placements[-1] != Shard(0) or type(own := x.placements[-1]) is not Shard:
        return False
    return sequence.can_send(state().recipe, "input", x, own.dim)


def _can_scatter(x: Any, weight: Any, state: Callable[[], LinearState], axis: int | None) -> bool:
    """Whether a rowwise layer whose output is sharded along `axis` can gather grad_output as float8."""
    from torch.distributed.tensor import Shard

    if axis is None or weight.placements[-1] != Shard(1):
        return False
    return sequence.can_send(state().recipe, "grad_output", x, axis % x.ndim)


def gathered_for(x: Any, weights: Sequence[Any], state: LinearState) -> Any:
    """An alias of `x` that carries its gathered cast, for layers with these weights; None if it cannot be sent."""
    if not (hasattr(x, "placements") and all([_can_gather(x, weight, lambda: state) for weight in weights])):
        return None
    return sequence.with_gathered_cast(x, state, any([weight.requires_grad for weight in weights]))


def _after_gather(run: Run, x: Any, weight: Any, state: LinearState) -> Tensor:
    """This rank's output features for all the tokens, which are gathered as float8 first."""
    y = run(sequence.gather(x, state, weight.requires_grad))
    return y.view(*x.shape[:-1], y.shape[-1])


def _before_scatter(run: Run, piece: Tensor, mesh: Any, axis: int) -> Tensor:
    """The sum of the ranks' outputs, for this rank's share of the tokens along `axis`."""
    sizes = list(piece.shape[:-1])
    tokens = sequence.in_rank_order(as_tokens(piece), math.prod(sizes[:axis]), mesh.size())
    y = run(Call(tokens, (), scatter=sequence.ranks_of(mesh)))
    sizes[axis] //= mesh.size()
    return y.view(*sizes, y.shape[-1])


def parallel_linear(
    apply: Apply, state: Callable[[], LinearState], x: Any, weight: Any, bias: Any, scatter_axis: int | None = None
) -> Tensor:
    """`F.linear` on DTensors, by `apply` on their local pieces.

    A colwise layer gathers a sharded sequence as float8. A rowwise one with a `scatter_axis` shards its output there,
    if it can then gather grad_output as float8.
    """
    from torch.distributed.tensor import Shard

    _check(x, weight, bias)
    mesh, layout = weight.device_mesh, _layout(x, weight)
    # If the ranks' outputs are summed, each would add the bias. It is added to the DTensor at the end instead.
    adds_bias_last = bias is not None and any(placement.is_partial() for placement in layout.output)

    def run(start: Call) -> Tensor:
        own_bias = None if bias is None or adds_bias_last else _piece_of(bias, layout.bias, layout.grad_bias)
        return apply(start, weight.to_local(grad_placements=layout.grad_weight), own_bias)

    placements = layout.output
    if _can_gather(x, weight, state):
        y = _after_gather(run, x, weight, state())
    elif _can_scatter(x, weight, state, scatter_axis):
        axis = required(scatter_axis) % x.ndim
        y = _before_scatter(run, _piece_of(x, layout.x, layout.grad_x), mesh, axis)
        placements = (Shard(axis),)
    else:
        y = run(Call(_piece_of(x, layout.x, layout.grad_x), ()))
    y = from_local(y, mesh, placements, (*x.shape[:-1], weight.shape[0]))
    return y + bias.to(y.dtype) if adds_bias_last else y
