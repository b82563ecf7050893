"""Trees of named values, taken apart for what accepts only a list of tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fp8func import tracing
from fp8func.tracing import Symbol, trees


class Place(NamedTuple):
    """Where a tree's tensor is in the list. If there is a `view`, it gives the tensor from the entry there."""

    position: int
    view: Callable[[Any], Any] | None = None


class Packed:
    """A tree without its tensors, in an object that transforms do not look into."""

    def __init__(self, tree: Any, known: Sequence[Any] = (), places: dict[int, Place] | None = None) -> None:
        """`tensors` lists `known`, and then each other tensor of the tree once. `places` may place some, by id."""
        self.tensors = list(known)
        places = {id(tensor): Place(i) for i, tensor in enumerate(known)} | (places or {})

        def place(leaf: Any) -> Any:
            if isinstance(leaf, tracing.Size):
                return int(leaf)
            if not isinstance(leaf, Tensor | Symbol):
                return leaf
            if id(leaf) not in places:
                places[id(leaf)] = Place(len(self.tensors))
                self.tensors.append(leaf)
            return places[id(leaf)]

        self.template = tracing.map_leaves(place, tree)

    def take(self) -> list[Any]:
        tensors, self.tensors = self.tensors, []
        return tensors

    def unpack(self, tensors: Sequence[Any]) -> Any:
        return fill(self.template, tensors)


def fill(template: Any, tensors: Any) -> Any:
    """The tree with these tensors in its places."""
    if isinstance(template, Place):
        tensor = tensors[template.position]
        return tensor if template.view is None else template.view(tensor)
    if not trees.is_branch(template):
        return template
    return trees.with_children(template, [fill(child, tensors) for child in template])


def places_in(template: Any) -> list[Place]:
    if isinstance(template, Place):
        return [template]
    return [place for child in template for place in places_in(child)] if trees.is_branch(template) else []
