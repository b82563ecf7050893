"""`gather_weight`: sharded training with no module.

DTensors and torch's differentiable all-gather both fail under `torch.func.grad`, so this has Functions of its own.
"""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp8func import compat, scaling
from fp8func.distributed.shard import agree, cast_shard, recipe_obstacle, scale_and_amax
from fp8func.functional.quantize import QuantizedWeight, quantize_weight, scales_of
from fp8func.ops import Float8, required
from fp8func.recipe import resolve
from fp8func.runtime import checks
from fp8func.state.types import LinearState, ScaleState

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class _Exchange(torch.autograd.Function):
    """An all-gather or a reduce-scatter. Each is the other's derivative."""

    @staticmethod
    def forward(tensor: Tensor, group: str, gather: bool) -> Tensor:
        collective = compat.all_gather_rows if gather else compat.reduce_scatter_rows
        return collective(tensor, group, len(compat.group_ranks(group)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.group, ctx.gather = inputs

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        return _Exchange.apply(g, ctx.group, not ctx.gather), None, None


class _Gather(torch.autograd.Function):
    """Returns the whole weight, its float8 data, its scale and its amax. The weight's gradient is the ranks' mean.

    If the weight travels as float8, the first result has one element of memory, and serves only to take the gradient.
    If it travels in high precision, the other three results are None.
    """

    @staticmethod
    def forward(
        shard: Tensor, key: str, group: str, scale: Tensor | None, initialized: Tensor | None
    ) -> tuple[Any, ...]:
        rule, size = resolve(key).weight, len(compat.group_ranks(group))
        if recipe_obstacle(key):
            return compat.all_gather_rows(shard, group, size), None, None, None
        own, statistics = cast_shard(shard, key, len(shard), agree(shard, key, scale, initialized, group))
        data = compat.all_gather_rows(own, group, size).view(rule.dtype)
        return shard.new_zeros(()).expand(data.shape), data, *scale_and_amax(statistics)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Any, ...]) -> None:
        ctx.group = inputs[2]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:  # type: ignore[override]
        if g is not None:
            g = _Exchange.apply(g, ctx.group, False) / len(compat.group_ranks(ctx.group))
        return g, None, None, None, None


# Opaque to Dynamo, which would otherwise ignore the custom backward pass under torch.func.grad.
@torch.compiler.allow_in_graph
def _gather(shard: Tensor, key: str, group: str, scale: Tensor | None, initialized: Tensor | None) -> tuple[Any, ...]:
    if reason := recipe_obstacle(key):
        warnings.warn(f"gather_weight gathers this weight in high precision: {reason}", stacklevel=3)
    return _Gather.apply(shard, key, group, scale, initialized)


def gather_weight(
    shard: Tensor, state: LinearState, *, group: "ProcessGroup | DeviceMesh"
) -> tuple[QuantizedWeight, LinearState]:
    """`quantize_weight` for a weight whose rows are split equally over a process group or mesh, in rank order.

    Each rank casts its own rows and the float8 bytes are gathered. The backward pass gives each rank its rows of
    the mean gradient. Every rank of the group must make the call, and use its result.

    `shard` is `(out / ranks, in)`, and the result stands for a weight of `(out, in)`.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> w, state = gather_weight(torch.ones(2, 16), fp8func.init_state(), group=dist.group.WORLD)
    >>> fp8func.linear(torch.ones(1, 16), w, state)[0]
    tensor([[16., 16.]])
    >>> dist.destroy_process_group()
    """
    checks.state(state, "gather_weight")
    checks.weight(shard)
    recipe, scales = state.recipe, scales_of(state.weight)
    checks.placement(scales, shard.device)
    if hasattr(shard, "placements"):
        raise TypeError("gather_weight takes this rank's rows as a plain tensor; pass shard.to_local()")
    whole, data, scale, amax = _gather(shard, recipe.key, compat.group_name(group), scales.scale, scales.initialized)
    if data is None:
        return quantize_weight(whole, state)
    if amax is not None:
        leaves = scaling.record(amax, recipe.rules[1], *map(required, scales))
        state = LinearState(state.input, ScaleState(*leaves), state.grad_output, recipe)
    return QuantizedWeight(whole, Float8(data, scale), None, None, recipe), state
