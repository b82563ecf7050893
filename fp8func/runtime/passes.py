"""A stage's two passes as eager autograd runs them. On symbols, these are what a stage's plans are traced from."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8func import tracing
from fp8func.ops import Float8
from fp8func.runtime.packing import Packed, Place, fill
from fp8func.stages.call import Call, Gradients, Renewed, Trainable, as_tokens
from fp8func.stages.stage import Grads, Stage
from fp8func.tracing import Symbol, trees


class Saving:
    """How what a stage saves lies in a list of tensors, and which of those autograd gets to see.

    Checkpointing may run a stage's plan once and its parts the other time, so both must show hooks the same tensors.
    """

    def __init__(self, stage: Stage[Any], template: Any, tensors: Sequence[Any], is_planned: bool) -> None:
        self.stage = stage
        self.template = template
        self.is_planned = is_planned
        # Without saved-tensor hooks, autograd need only watch for writes to what may be the caller's.
        self.watched: list[int] = []
        # A hook costs more than a launch, so it gets only what it could free. Float8 data take their scale along,
        # since a checkpoint may recompute them with another.
        self.hooked: list[int] = []
        for place, is_cast in _places(template):
            tensor = tensors[place.position]
            is_large = tensor.ndim > 0 and place.row is None
            if is_large and not is_cast:
                self.watched.append(place.position)
            if is_cast or (is_large and not _is_parameter(tensor)):
                self.hooked.append(place.position)

    def unpack(self, tensors: Sequence[Any]) -> Any:
        return fill(self.template, tensors)


def _places(template: Any, is_cast: bool = False) -> Iterator[tuple[Place, bool]]:
    """Each place, and whether it is part of a `Float8`."""
    if isinstance(template, Place):
        yield template, is_cast
    elif trees.is_branch(template):
        for child in template:
            yield from _places(child, isinstance(template, Float8))


def _casts(tree: Any) -> list[Float8]:
    if isinstance(tree, Float8):
        return [tree]
    return [cast for child in tree for cast in _casts(child)] if trees.is_branch(tree) else []


def _is_parameter(tensor: Any) -> bool:
    if isinstance(tensor, Symbol):
        return tensor.is_whole() and tensor.storage.kind is nn.Parameter
    return type(tensor) is nn.Parameter


def _pack(saved: Any, results: Any) -> Packed:
    """In a plan, the scales and amaxes that only the backward pass reads are the rows of one tensor."""
    alone = {leaf.storage for leaf in tracing.leaves((results, _casts(saved))) if isinstance(leaf, Symbol)}
    scalars = {
        id(leaf): leaf
        for leaf in tracing.leaves(saved)
        if isinstance(leaf, Symbol) and not leaf.ndim and leaf.storage.origin == "buffer" and leaf.storage not in alone
    }
    if not scalars:
        return Packed(saved)
    trace = next(iter(scalars.values())).trace
    statistics = trace.gather("statistics", [scalar.storage for scalar in scalars.values()])
    return Packed(saved, [statistics], {key: Place(0, row) for row, key in enumerate(scalars)})


class Forward(NamedTuple):
    outputs: list[Tensor]
    renewed: list[Renewed]
    saving: Saving | None = None  # these three are for a stage that has a backward pass
    saved: list[Any] | None = None
    token: Tensor | None = None  # see `general.py`


def _like_tokens(matrix: Tensor, like: Tensor) -> Tensor:
    """A new matrix of tokens, with the leading axes of `like`."""
    return matrix if like.ndim == 2 else tracing.with_shape(matrix, (*like.shape[:-1], matrix.shape[1]))


def forward(stage: Stage[Any], call: Call) -> Forward:
    matrices, renewed, saved = stage.forward(call._replace(x=as_tokens(call.x)))
    outputs = [_like_tokens(y, call.x) for y in matrices]
    if not stage.differentiable:
        return Forward(outputs, renewed)
    packed = _pack(saved, renewed)
    saving = Saving(stage, packed.template, packed.tensors, isinstance(call.x, Symbol))
    token = tracing.empty("token", tracing.dense((1,), outputs[0].dtype), outputs[0])
    return Forward(outputs, renewed, saving, packed.take(), token)


def backward(saving: Saving, grads: Grads, saved: list[Any], totals: Sequence[Trainable] | None) -> Gradients:
    matrices = [None if grad is None else as_tokens(grad) for grad in grads]
    grad_x, grad_gain, layers, _ = saving.stage.backward(matrices, saving.unpack(saved), totals)
    like = next(grad for grad in grads if grad is not None)
    return Gradients(None if grad_x is None else _like_tokens(grad_x, like), grad_gain, layers)


planned_backward = tracing.planned(backward)
