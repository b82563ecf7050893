"""The tensor that a transformed function gets in place of a weight. It sends its products to float8 layers.

A `TorchFunctionMode` would not do: it does not compile, and it is not active when `remat` recomputes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.functional.transform.products import PRODUCTS, Operands, Result, arguments_of
from fp8func.functional.transform.weight import Weight
from fp8func.state.foreign import Rebuild, flatten_any
from fp8func.state.types import LinearState

# Functions and methods, by name, whose result is still the weight.
_CONVERSIONS = ("to", "type", "type_as", "bfloat16", "half", "float", "double", "contiguous", "clone", "detach")
_TRANSPOSES = ("t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis")
_RESHAPES = ("reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze")
# Operators that trace a body with new tensors in place of these arguments, so a stand-in cannot pass through them.
_CONTROL_FLOW = {"scan": slice(1, 3), "map_impl": slice(1, 2), "cond": slice(3, 4), "while_loop": slice(2, 3)}


class Place:
    """Which of a weight's layers a tensor belongs to."""

    def __init__(self, weight: Weight, name: str, start: int = 0) -> None:
        self.weight = weight
        self.name = name
        self.start = start  # for a slice of a stack, the index of its first matrix

    def at(self, index: int) -> "Place":
        return Place(self.weight, join(self.name, str(self.start + index)))


def join(path: str, part: str) -> str:
    return f"{path}.{part}" if path else part


class StandIn(Tensor):
    """A leaf of `params`, or a view or a conversion of one. Whatever is not a product gets the plain tensor."""

    fp8_plain: Tensor
    fp8_place: Place

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.permute(list(range(self.dim()))[::-1])

    @property
    def mT(self) -> Tensor:  # type: ignore[override]
        return self.transpose(-2, -1)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _CONTROL_FLOW:
            _refuse_operands(name, args[_CONTROL_FLOW[name]])
        args, use = tuple([_restored(each) for each in args]), name
        if name in PRODUCTS:
            outcome = _multiply(name, args, kwargs)
            if not isinstance(outcome, str):
                return outcome
            use = outcome
        places: list[Place] = []
        result = func(*_unwrapped(args, places), **_unwrapped(kwargs, places))
        if args and isinstance(args[0], StandIn):
            kept = _still_weight(name, args[0], args[1:], kwargs, result)
            if kept is not None:
                return kept
        if isinstance(result, Tensor | tuple | list) and name not in ("size", "stride", "__get__"):
            for place in places:
                place.weight.note(use)
        return result


class _Surveyed(StandIn):
    """A stand-in for a fake tensor. It is a wrapper, because `as_subclass` does not work on fake tensors."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        places: list[Place] = []
        result = func(*_unwrapped(args, places), **_unwrapped(kwargs or {}, places))
        for place in places:
            place.weight.note("vmap or another transform of torch's")
        return result


def stand_in(plain: Tensor, place: Place) -> Tensor:
    if place.weight.is_surveyed:
        layout = {"strides": plain.stride(), "dtype": plain.dtype, "device": plain.device}
        tensor = compat.wrapper_subclass(_Surveyed, plain.shape, **layout)
    else:  # `_restored` finds a stand-in by its node in the compiler's graph, so each needs its own
        tensor = (plain.view_as(plain) if torch.compiler.is_compiling() else plain).as_subclass(StandIn)
    tensor.fp8_plain = plain
    tensor.fp8_place = place
    return tensor


def _restored(value: Any) -> Any:
    """Give a stand-in its attributes back, if it lacks them. Any other value is returned as it is.

    Dynamo iterates over a stand-in without calling its `__torch_function__`, and the items are stand-ins without
    attributes.
    """
    if not isinstance(value, StandIn) or hasattr(value, "fp8_place"):
        return value
    origin = compat.iterated_from(value)
    if not origin:
        raise NotImplementedError(
            "torch.compile lost track of a stack of weights in a loop over it; loop over stack.unbind(), or index it"
        )
    stack, key = origin[0], tuple(origin[1:])
    place = _indexed(stack.fp8_place, stack.fp8_plain.shape, key)
    return stack.fp8_plain[key] if place is None else stand_in(stack.fp8_plain[key], place)


def _refuse_operands(operator: str, operands: Any) -> None:
    places: list[Place] = []
    _unwrapped(operands, places)
    if places:
        raise NotImplementedError(
            f"transform cannot follow the weight {places[0].name!r} as an operand of torch's {operator}; use "
            "Python's loop or branch, or give that weight the rule None, or call fp8func.linear in the body yourself"
        )


def _unwrapped(value: Any, places: list[Place]) -> Any:
    """An argument with plain tensors in place of stand-ins, whose places are added to `places`."""
    if isinstance(value, StandIn):
        value = _restored(value)
    if isinstance(value, StandIn):
        places.append(value.fp8_place)
        return value.fp8_plain
    if isinstance(value, Tensor):
        return value
    if isinstance(value, dict):
        return {key: _unwrapped(each, places) for key, each in value.items()}
    if isinstance(value, list | tuple) and any([isinstance(each, Tensor | list | tuple) for each in value]):
        items = [_unwrapped(each, places) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _multiply(name: str, args: Any, kwargs: Any) -> Result:
    product, named = PRODUCTS[name], arguments_of(name, args, kwargs)
    if named is None:
        return f"{name} has more than two operands, or an argument such as out"
    left, right = [_restored(named.pop(factor)) for factor in product.factors]
    is_weight_first = isinstance(left, StandIn)
    if is_weight_first == isinstance(right, StandIn):
        return "it is multiplied by a weight, not by an activation" if is_weight_first else "it is added to a product"
    x, w = (right, left) if is_weight_first else (left, right)
    if not (x.is_floating_point() and x.ndim and x.layout in (torch.strided, torch.jagged)):
        return "its product's other operand is not a dense floating-point tensor"
    layer = functools.partial(w.fp8_place.weight.multiply, w.fp8_place.name)
    return product.function(Operands(x, w.fp8_plain, is_weight_first, layer), **_unwrapped(named, []))


def _indexed(place: Place, shape: torch.Size, key: Any) -> Place | None:
    """The place of `tensor[key]`. Integers pick from a stack, and one slice picks a shorter stack.

    Any other index is a lookup, whose result is no longer the weight, and gives None.
    """
    parts = list(key) if isinstance(key, tuple) else [key]
    while parts and (parts[-1] is Ellipsis or _is_whole(parts[-1])):
        parts.pop()
    if len(parts) > max(0, len(shape) - 2):
        return None
    if len(parts) == 1 and isinstance(parts[0], slice):
        start, _, step = parts[0].indices(int(shape[0]))
        return Place(place.weight, place.name, place.start + start) if step == 1 else None
    for axis, part in enumerate(parts):
        if not isinstance(part, int) or isinstance(part, bool):
            return None
        place = place.at(int(compat.concrete(part % shape[axis])))
    return place


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is None and part.stop is None and part.step is None


def _still_weight(name: str, weight: StandIn, args: Any, kwargs: Any, result: Any) -> Any:
    """`result` as stand-ins, if the function `name` gave the weight itself or matrices of it; otherwise None."""
    place, shape = weight.fp8_place, weight.fp8_plain.shape
    if name in _CONVERSIONS or name in _TRANSPOSES or name in _RESHAPES:
        return stand_in(result, place) if isinstance(result, Tensor) and result.is_floating_point() else None
    if name == "__getitem__":
        found = _indexed(place, shape, args[0])
    elif name not in ("unbind", "__iter__", "select") or len(shape) < 3:
        return None
    elif name != "select":
        matrices = tuple([stand_in(matrix, place.at(i)) for i, matrix in enumerate(result)])
        return matrices if name == "unbind" else iter(matrices)
    else:
        axis = args[0] if args else kwargs["dim"]
        found = _indexed(place, shape[axis:], args[1] if args[1:] else kwargs["index"])
    return None if found is None else stand_in(result, found)


def _flatten(tree: Any) -> tuple[list[Any], Rebuild]:
    """This uses torch's pytree first, since Dynamo cannot trace optree on a dict of constants, such as keywords."""
    outer, spec = compat.pytree.tree_flatten(tree)
    leaves, structure = flatten_any(outer)
    return [_restored(leaf) for leaf in leaves], lambda new: compat.pytree.tree_unflatten(
        structure.unflatten(new), spec
    )


def without_stand_ins(result: Any) -> Any:
    """A function's result, in which any weight is a plain tensor again."""
    if isinstance(result, Tensor):
        return _unwrapped(result, [])
    leaves, rebuild = _flatten(result)
    if not any([isinstance(leaf, StandIn) for leaf in leaves]):
        return result
    return rebuild([leaf.fp8_plain if isinstance(leaf, StandIn) else leaf for leaf in leaves])


def is_within(name: str, path: str) -> bool:
    """Whether a state's name is this path, or this path with indices."""
    return name == path or not path or name.startswith(path + ".")


def call_through(run: Callable[..., Any], fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`run(fn, args, kwargs)`, for a `run` that must see all of a pure function's tensors, as `remat` must.

    The states of any stand-ins go in as arguments, and come out as results.
    """
    leaves, rebuild = _flatten((args, kwargs))
    places = {i: leaf.fp8_place for i, leaf in enumerate(leaves) if isinstance(leaf, StandIn)}
    if not places:
        return run(fn, args, kwargs)
    if any([place.weight.is_surveyed for place in places.values()]):
        return fn(*args, **kwargs)
    positions = [(i, place.name, place.start) for i, place in places.items()]

    def pure(plain: list[Any], states: list[dict[str, LinearState]]) -> Any:
        inner, weights = list(plain), [Weight(own) for own in states]
        for (i, name, start), weight in zip(positions, weights, strict=True):
            inner[i] = stand_in(plain[i], Place(weight, name, start))
        args, kwargs = rebuild(inner)
        result = without_stand_ins(fn(*args, **kwargs))
        return result, [weight.renewed() for weight in weights]

    plain = [leaf.fp8_plain if i in places else leaf for i, leaf in enumerate(leaves)]
    states = [
        {name: state for name, state in place.weight.states.items() if is_within(name, place.name)}
        for place in places.values()
    ]
    result, renewed = run(pure, (plain, states), {})
    for place, own in zip(places.values(), renewed, strict=True):
        for name, state in own.items():
            place.weight.record(name, state)
    return result
