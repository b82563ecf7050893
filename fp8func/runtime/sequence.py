"""Gather a layer's input as float8, from ranks that each have a piece of every sequence."""

import math
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import compat
from fp8func.ops import CastSpec, Float8, Operand, Scales, Source, required
from fp8func.recipe import TENSOR, Recipe, family, resolve
from fp8func.runtime import checks
from fp8func.stages.call import Call, Ranks, as_tokens
from fp8func.stages.operands import cast_call
from fp8func.stages.sequence import gathered_cast
from fp8func.state.types import LinearState


@torch.compiler.assume_constant_result
def refuse(reason: str) -> bool:
    """False, with a warning. The compiler runs this too, where it could not trace a warning."""
    warnings.warn(f"a sharded sequence is gathered in high precision, because {reason}", stacklevel=2)
    return False


@torch.compiler.assume_constant_result
def _allows(key: str, operand: str) -> bool:
    recipe = resolve(key)
    if (block := getattr(recipe, operand).block) != TENSOR:
        return refuse(f"a layer's {operand} has {family(block)} scales")
    if recipe.high_precision or recipe.higher_order:
        return refuse("a layer's recipe has high_precision or higher_order")
    return True


def can_send(recipe: Recipe, operand: str, x: Any, axis: int) -> bool:
    """Whether an operand with the tokens of this DTensor, split along `axis`, can travel as float8."""
    mesh = x.device_mesh
    if axis == x.ndim - 1 or not x.numel() or recipe.observer is not None:  # diagnostics read the values
        return False
    if mesh.ndim > 1:
        return refuse("its mesh has several axes")
    if x.shape[axis] % mesh.size():
        return refuse("its length is no multiple of the number of ranks")
    return _allows(recipe.key, operand)


def ranks_of(mesh: Any) -> Ranks:
    return Ranks(compat.group_name(mesh), mesh.size())


class _Gather(torch.autograd.Function):
    """A matrix of all the tokens, and then its casts, its scale and this rank's amax.

    The matrix has one element of memory, and serves only as the gradient's handle.
    """

    @staticmethod
    def forward(
        piece: Tensor, axis: int, ranks: Ranks, spec: CastSpec, scale: Tensor | None, initialized: Tensor | None
    ) -> tuple[Any, ...]:
        tokens = as_tokens(piece)
        call = cast_call(spec, Source(tokens), Scales(None, scale, initialized))
        cast = gathered_cast(call, ranks, math.prod(piece.shape[:axis]))
        handle = piece.new_zeros(()).expand(len(tokens) * ranks.size, tokens.shape[1])
        return handle, required(cast.rows).data, cast.columns and cast.columns.data, cast.scale, cast.seen

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Any, ...]) -> None:
        ctx.shape, ctx.axis, ctx.ranks = inputs[0].shape, inputs[1], inputs[2]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:  # type: ignore[override]
        if g is not None:
            by_rank = in_rank_order(g, math.prod(ctx.shape[: ctx.axis]), ctx.ranks.size)
            g = compat.reduce_scatter_rows(by_rank, *ctx.ranks).view(ctx.shape)
        return g, None, None, None, None, None


def in_rank_order(tokens: Tensor, sequences: int, ranks: int) -> Tensor:
    """A matrix of whole sequences, with each rank's pieces of them together. One sequence needs no copy."""
    return tokens.unflatten(0, (sequences, ranks, -1)).transpose(0, 1).flatten(0, 2)


# Opaque to Dynamo, which cannot trace a cast.
@torch.compiler.allow_in_graph
def _gather(piece: Tensor, axis: int, group: str, size: int, key: str, columns: bool, *prediction: Any) -> Any:
    recipe = resolve(key)
    spec = CastSpec(recipe.input, True, columns, "amax", recipe.emulate)
    return _Gather.apply(piece, axis, Ranks(group, size), spec, *prediction)


class Gathered(NamedTuple):
    """A DTensor's `fp8_gathered`, if it has been gathered for several layers."""

    start: Call  # without its layers
    kind: Hashable


def _kind(recipe: Recipe) -> Hashable:
    """Layers can share a cast if they agree in this."""
    return recipe.rules[0], recipe.emulate


def gather(x: Any, state: LinearState, trains: bool) -> Gathered:
    """A DTensor that `can_send`, cast for a layer with this state. If a weight `trains`, it is transposed too."""
    known = getattr(x, "fp8_gathered", None)
    if known is not None and known.kind == _kind(state.recipe):
        return known
    piece, own = x.to_local(), state.input
    prediction = (None, None) if own is None else (own.scale, own.initialized)
    checks.floating("the input", piece)
    checks.placement(Scales(None, *prediction), piece.device)
    group, size = ranks_of(x.device_mesh)
    columns = trains and torch.is_grad_enabled()
    handle, data, data_t, scale, seen = _gather(
        piece, x.placements[0].dim, group, size, state.recipe.key, columns, *prediction
    )
    cast = Operand(Float8(data, scale), None if data_t is None else Float8(data_t, scale), scale, seen)
    return Gathered(Call(handle, (), cast=cast), _kind(state.recipe))
