"""Which of the tensors that a stage saves are *shown* to autograd, and which are just *held* for the backward pass."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8func.ops import Float8, Operand, Route, Source
from fp8func.runtime.packing import Packed, Place, fill
from fp8func.stages.call import Call, as_tokens
from fp8func.tracing import Sealed, Symbol, trees


class Saving(NamedTuple):
    """How to put a stage's saved values together again."""

    template: Any
    positions: list[int]  # in the template's list, of the shown tensors and then of the held ones
    has_statistics: bool  # the first held tensor has a scale or an amax in each row

    def unpack(self, shown: Sequence[Any], held: Sequence[Any]) -> Any:
        return fill(self.template, dict(zip(self.positions, (*shown, *held), strict=True)))


def _leaves(tree: Any, role: str = "") -> Iterator[tuple[Any, str]]:
    """Each tensor or place, with its role: a "part" of a `Float8` or a `Route`, a norm's "moments", or none."""
    if isinstance(tree, Place | Symbol | Tensor):
        yield tree, role
    elif isinstance(tree, Source):
        yield from _leaves(tuple(tree._replace(moments=None)))
        yield from _leaves(tree.moments, "moments")
    elif trees.is_branch(tree):
        for child in tree:
            yield from _leaves(child, "part" if isinstance(tree, Float8 | Route) else "")


def _is_parameter(tensor: Any) -> bool:
    if isinstance(tensor, Symbol):
        return tensor.is_whole() and type(tensor.storage.example) is nn.Parameter
    return type(tensor) is nn.Parameter


def _is_shown(tensor: Any, role: str, has_hooks: bool) -> bool:
    """A checkpoint may run a stage once by its plan and once without, so both ways must show the same tensors."""
    if role == "part":  # a checkpoint may recompute these with another scale or order, so it needs them all
        return has_hooks
    if role == "moments" or not tensor.ndim:  # these are small, and nothing but an update of the state writes to them
        return False
    return not (has_hooks and _is_parameter(tensor))  # a hook is slow, and cannot free a parameter


def _statistics(saved: Any, renewed: Any, has_hooks: bool) -> dict[int, Symbol]:
    """By id, the scalars that a plan makes for the backward pass alone."""
    shown = [leaf for leaf, role in _leaves(saved) if role == "part" and has_hooks]
    alone = shown + [leaf for leaf, _ in _leaves(renewed)]
    scalars = (leaf for leaf, _ in _leaves(saved) if isinstance(leaf, Symbol) and not leaf.ndim)
    return {id(leaf): leaf for leaf in scalars if leaf.storage.origin == "buffer" and leaf not in alone}


def _scalar_in(row: int, statistics: Tensor) -> Tensor:
    return statistics[row][0]


def _modules_casts(call: Call) -> set[int]:
    """The ids of the tensors in the weights' casts that modules keep. No saved-tensor hook could free those."""
    casts = [(layer.cast.rows, layer.cast.columns) for layer in call.layers if layer.module and layer.cast is not None]
    return {id(leaf) for leaf, _ in _leaves(casts)}


def _leaf_of(index: int, tree: Any) -> Tensor:
    return list(_leaves(tree))[index][0]


def _sealed_casts(call: Call) -> list[Operand]:
    casts = [layer.cast for layer in call.layers if layer.cast is not None]
    return [cast for cast in casts if isinstance(cast, Sealed) and cast.seal is not None]


def save(saved: Any, call: Call, tokens: Tensor, renewed: Any, has_hooks: bool) -> tuple[Saving, Any, Any]:
    """How to unpack `saved`; the tensors to show; and those to hold. `tokens` is the call's input as a matrix."""
    known: list[Any] = []
    places: dict[int, Place] = {}
    if scalars := _statistics(saved, renewed, has_hooks):  # they share one allocation
        symbols = list(scalars.values())
        known.append(symbols[0].trace.gather("statistics", [symbol.storage for symbol in symbols]))
        places = {key: Place(0, functools.partial(_scalar_in, row)) for row, key in enumerate(scalars)}
    for cast in _sealed_casts(call):  # each is held whole, so that the backward pass's plan can test it by its seal
        for index, (leaf, role) in enumerate(_leaves(cast)):
            if role == "part" or not leaf.ndim:  # the others are shown, as they are for a weight that is cast anew
                places[id(leaf)] = Place(len(known), functools.partial(_leaf_of, index))
        known.append(cast)
    always_held = range(len(known))
    if any(leaf is tokens for leaf, _ in _leaves(saved)):  # saving the input itself spares a plan the view
        places[id(tokens)] = Place(len(known), as_tokens)
        known.append(call.x if call.x.is_contiguous() else tokens)
    packed = Packed(saved, known, places)
    tensors, kept = packed.take(), _modules_casts(call)
    shown = [
        position
        for (position, _), role in _leaves(packed.template)
        if position not in always_held and id(tensors[position]) not in kept
        if _is_shown(tensors[position], role, has_hooks)
    ]
    # The first one becomes the token if it is floating-point. One that a plan has made needs no alias for that.
    shown.sort(key=lambda position: (not tensors[position].dtype.is_floating_point, position < len(known)))
    held = [position for position in range(len(tensors)) if position not in shown]
    saving = Saving(packed.template, shown + held, bool(scalars))
    return saving, tuple([tensors[i] for i in shown]), tuple([tensors[i] for i in held])
