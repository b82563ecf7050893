"""Named tuples of tensors that a plan tests all at once, and not tensor by tensor.

That is sound only for tensors that one plan has made for other plans, and that no other code is given. Nothing can then
change their layouts or their addresses.
"""

import sys
from typing import Any, NamedTuple

from torch import Tensor

from fp8func.tracing import trees
from fp8func.tracing.symbols import Symbol, pin


class Seal(NamedTuple):
    """All that a plan needs to know of a tree of tensors."""

    form: str  # the tree's structure, with the layout and the device of each tensor
    addresses: tuple[Any, ...]  # in the order of the leaves; they are symbolic while a plan is traced


class Sealed:
    """A base class for a named tuple that can have a seal. A copy that `_replace` makes of it has none."""

    seal: Seal | None = None


def seal_for(tree: Any) -> Seal:
    """In a planned function this costs the plan nothing: the form is a constant, and it has the addresses already."""
    pin(tree)

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | Symbol):
            return leaf
        return tuple(leaf.shape), leaf.stride(), leaf.dtype, leaf.device

    addresses = [leaf.data_ptr() for leaf in trees.leaves(tree) if isinstance(leaf, Tensor | Symbol)]
    return Seal(sys.intern(repr(trees.map_leaves(describe, tree))), tuple(addresses))
