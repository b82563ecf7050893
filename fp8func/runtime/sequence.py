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
    """Warn that a sequence cannot travel as float8, and return False. The compiler runs this while it traces."""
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
    """Returns a matrix of all the tokens, its cast, its transposed cast, its scale, and this rank's amax.

    The matrix has one element of memory. It serves only to take the gradient, which is reduce-scattered.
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
    """Reorder the rows of whole sequences for a reduce-scatter: all of rank 0's pieces, then all of rank 1's."""
    return tokens.unflatten(0, (sequences, ranks, -1)).transpose(0, 1).flatten(0, 2)


# Opaque to Dynamo, which cannot trace a cast.
@torch.compiler.allow_in_graph
def _gather(piece: Tensor, axis: int, group: str, size: int, key: str, columns: bool, *prediction: Any) -> Any:
    recipe = resolve(key)
    spec = CastSpec(recipe.input, True, columns, "amax", recipe.emulate)
    return _Gather.apply(piece, axis, Ranks(group, size), spec, *prediction)


def _cast_and_gather(x: Any, state: LinearState, trains: bool) -> Call:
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
    return Call(handle, (), cast=cast)


class _Note(NamedTuple):
    """A DTensor's `fp8_gathered`, if it has been gathered once for several layers."""

    start: Call  # the call with the gathered cast, without its layers
    fits: Hashable  # what `_circumstances` gave then


# Dynamo cannot read a version, but it runs this on its fake tensors, and can read the result's size.
@torch.compiler.allow_in_graph
def _version_in_graph(x: Tensor) -> Tensor:
    return torch.empty(0 if x.is_inference() else compat.versions([x])[0])


def _circumstances(x: Tensor, recipe: Recipe) -> Hashable:
    """A layer can use a gathered cast if it would cast alike, and no hook has written to the input since."""
    version = _version_in_graph(x).shape[0] if torch.compiler.is_compiling() else compat.versions([x])[0]
    return recipe.rules[0], recipe.emulate, version


def with_gathered_cast(x: Any, state: LinearState, trains: bool) -> Any:
    """An alias of `x` in which `gather` finds its result. The caller's own tensor keeps no note, and so no memory."""
    if torch.compiler.is_compiling() or not x.is_inference():
        noted = x.view_as(x)
    else:
        with torch.inference_mode(False):  # an inference tensor has no version
            noted = x.clone()
    noted.fp8_gathered = _Note(gather(x, state, trains), _circumstances(noted, state.recipe))
    return noted


def gather(x: Any, state: LinearState, trains: bool) -> Call:
    """A call without layers, whose input is all the tokens of a DTensor that `can_send`, cast by this state.

    If a weight `trains`, its gradient needs the transposed cast, so that is made too.
    """
    note = getattr(x, "fp8_gathered", None)
    if note is not None and note.fits == _circumstances(x, state.recipe):
        return note.start
    return _cast_and_gather(x, state, trains)
