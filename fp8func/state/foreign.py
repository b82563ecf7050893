"""Flatten a pytree whose classes may be registered with torch, or with optree in any namespace."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree
import torch

from fp8func import compat
from fp8func.state.types import LinearState, is_state, tree

Rebuild = Callable[[Sequence[Any]], Any]
Path = tuple[Any, ...]


class _Opened(NamedTuple):
    children: list[Any]
    keys: Sequence[Any]
    rebuild: Rebuild


@torch.compiler.assume_constant_result
def _namespace(cls: type) -> str:
    """optree has no public way to ask where a class is registered."""
    keys = getattr(optree.registry, "_NODETYPE_REGISTRY", ())
    return next((key[0] for key in keys if isinstance(key, tuple) and key[1] is cls), "")


def _torch_keys(node: Any, count: int) -> Sequence[Any]:
    """The children's names, or their positions if the class was registered without names."""
    with_keys = compat.pytree.SUPPORTED_NODES[type(node)].flatten_with_keys_fn
    if with_keys is None:
        return range(count)
    keys = [key for key, _ in with_keys(node)[0]]
    return [getattr(key, "name", getattr(key, "key", i)) for i, key in enumerate(keys)]


def _open(node: Any) -> _Opened | None:
    """The children of a node that only torch or another optree namespace knows; None for a true leaf."""
    if type(node) in compat.pytree.SUPPORTED_NODES:
        children, spec = compat.pytree.tree_flatten(node, is_leaf=lambda other: other is not node)
        keys = _torch_keys(node, len(children))
        return _Opened(children, keys, lambda values: compat.pytree.tree_unflatten(values, spec))
    if namespace := _namespace(type(node)):
        children, metadata, entries, unflatten = optree.tree_flatten_one_level(node, namespace=namespace)
        return _Opened(children, entries, lambda values: unflatten(metadata, values))
    return None


class _Foreign(NamedTuple):
    """A leaf of `fp8func.tree` that is a tree itself."""

    keys: Sequence[Any]
    rebuild: Rebuild
    children: "Structure"
    size: int  # its number of leaves


class Structure:
    """A tree without its leaves."""

    def __init__(self, outer: Any, foreign: dict[int, _Foreign]) -> None:
        self.outer = outer  # as `fp8func.tree` sees it
        self.foreign = foreign  # by position among the leaves of `outer`

    def __repr__(self) -> str:
        return f"leaves at {self.names()}" if self.foreign else repr(self.outer)

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        built = list(leaves)
        for i, node in self.foreign.items():
            value = node.rebuild(node.children.unflatten(built[i : i + node.size]))
            built = [*built[:i], value, *built[i + node.size :]]
        return tree.unflatten(self.outer, built)

    def paths(self) -> list[Path]:
        paths = []
        for i, path in enumerate(self.outer.paths()):
            if (node := self.foreign.get(i)) is None:
                paths.append(path)
            else:
                paths += [(*path, node.keys[inner[0]], *inner[1:]) for inner in node.children.paths()]
        return paths

    def names(self) -> list[str]:
        """Each leaf's dotted path."""
        return [".".join([str(part) for part in path]) for path in self.paths()]


def flatten_any(node: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> tuple[list[Any], Structure]:
    """A tree's leaves, and a `Structure` that builds the same tree from other leaves."""
    outer, structure = tree.flatten(node, is_leaf=is_leaf)
    leaves, foreign = [], {}
    for i, leaf in enumerate(outer):
        opened = None if isinstance(leaf, torch.Tensor) or is_leaf(leaf) else _open(leaf)
        if opened is None:
            leaves.append(leaf)
        else:
            inner, children = flatten_any(list(opened.children), is_leaf)
            foreign[i] = _Foreign(opened.keys, opened.rebuild, children, len(inner))
            leaves += inner
    return leaves, Structure(structure, foreign)


def flatten_states(state: Any, caller: str, tensors: bool = True) -> tuple[list[Any], Structure]:
    """The leaves and the structure of a pytree of layer states. With `tensors`, it may hold plain tensors too."""
    leaves, structure = flatten_any(state, is_state)
    allowed = (LinearState, torch.Tensor) if tensors and any(is_state(leaf) for leaf in leaves) else LinearState
    for leaf in leaves:
        if not isinstance(leaf, allowed):
            others = ", with any other tensors beside them" if tensors else ""
            raise TypeError(
                f"{caller} takes a state from init_state(), or dicts, lists and tuples of them{others}, "
                f"but found a {type(leaf).__name__} there"
            )
    return leaves, structure
