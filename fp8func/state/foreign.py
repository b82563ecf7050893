"""Flatten a pytree whose classes may be registered with torch, or with optree in any namespace."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch

from fp8func import compat
from fp8func.state.types import tree

Rebuild = Callable[[Sequence[Any]], Any]


@torch.compiler.assume_constant_result
def _namespace(cls: type) -> str:
    """optree has no public way to ask where a class is registered."""
    keys = getattr(optree.registry, "_NODETYPE_REGISTRY", ())
    return next((key[0] for key in keys if isinstance(key, tuple) and key[1] is cls), "")


def _open(node: Any) -> tuple[list[Any], Rebuild] | None:
    """The children of a node that `fp8func.tree` takes for a leaf."""
    if type(node) in compat.pytree.SUPPORTED_NODES:
        children, spec = compat.pytree.tree_flatten(node, is_leaf=lambda other: other is not node)
        return children, lambda values: compat.pytree.tree_unflatten(values, spec)
    if namespace := _namespace(type(node)):
        children, metadata, _, unflatten = optree.tree_flatten_one_level(node, namespace=namespace)
        return children, lambda values: unflatten(metadata, values)
    return None


def flatten_any(node: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> tuple[list[Any], Rebuild]:
    """The leaves, and the function that builds the same tree from others."""
    outer, structure = tree.flatten(node, is_leaf=is_leaf)
    leaves: list[Any] = []
    parts: list[Any] = []  # for each outer leaf, its start, and how to rebuild it if it is a tree itself
    for leaf in outer:
        opened = None if isinstance(leaf, torch.Tensor) or is_leaf(leaf) else _open(leaf)
        inner, rebuild = ([leaf], None) if opened is None else flatten_any(list(opened[0]), is_leaf)
        parts.append((slice(len(leaves), len(leaves) + len(inner)), rebuild, opened))
        leaves += inner

    def build(values: Sequence[Any]) -> Any:
        built = [
            values[at.start] if opened is None else opened[1](rebuild(values[at])) for at, rebuild, opened in parts
        ]
        return tree.unflatten(structure, built)

    return leaves, build
