"""Trees of named values, taken apart for what accepts only a list of tensors."""

from collections.abc import Sequence
from typing import Any

import optree
from torch import Tensor


class Packed:
    """A tree without its tensors, in an object that transforms do not look into."""

    def __init__(self, tree: Any, known: Sequence[Tensor | None] = ()) -> None:
        """`tensors` are `known`, and then each other tensor of the tree once."""
        leaves, self.structure = optree.tree_flatten(tree)
        self.tensors = list(known)
        places = {id(tensor): i for i, tensor in enumerate(known)}
        for leaf in leaves:
            if isinstance(leaf, Tensor) and places.setdefault(id(leaf), len(self.tensors)) == len(self.tensors):
                self.tensors.append(leaf)
        self.leaves = [(places[id(leaf)], None) if isinstance(leaf, Tensor) else (None, leaf) for leaf in leaves]

    def take(self) -> list[Tensor | None]:
        tensors, self.tensors = self.tensors, []
        return tensors

    def unpack(self, tensors: Sequence[Tensor | None]) -> Any:
        return self.structure.unflatten([leaf if place is None else tensors[place] for place, leaf in self.leaves])
