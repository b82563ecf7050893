"""Trees of tuples, lists and dicts. Unlike a pytree's, their leaves include None, and dicts keep their order."""

from collections.abc import Callable, Iterator
from typing import Any


def is_branch(node: Any) -> bool:
    return type(node) in (tuple, list, dict) or (isinstance(node, tuple) and hasattr(node, "_fields"))


def children(branch: Any) -> list[Any]:
    return list(branch.values() if isinstance(branch, dict) else branch)


def with_children(branch: Any, new: list[Any]) -> Any:
    if isinstance(branch, dict):
        return dict(zip(branch, new, strict=True))
    return branch._make(new) if hasattr(branch, "_fields") else type(branch)(new)


def leaves(tree: Any) -> Iterator[Any]:
    if is_branch(tree):
        for child in children(tree):
            yield from leaves(child)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if is_branch(tree):
        return with_children(tree, [map_leaves(function, child) for child in children(tree)])
    return function(tree)
