"""Which leaves of `params` a transformed function takes for weights, and with which recipes."""

import functools
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from fp8func.recipe import Recipe, as_recipe

Rules = Recipe | str | Mapping[str, Recipe | str | None] | None


def read_rules(rules: Rules) -> dict[str, Recipe | None]:
    """A recipe or None for each pattern, in order."""
    if not isinstance(rules, Mapping):
        if not isinstance(rules, Recipe | str | None):
            raise TypeError(f"rules must be a recipe, or a dict from patterns to recipes or None; got {rules!r}")
        return {"*": as_recipe(rules)}
    if not all([isinstance(pattern, str) for pattern in rules]):
        raise TypeError(f"the keys of rules must be patterns such as 'blocks.*', got {list(rules)}")
    return {pattern: None if recipe is None else as_recipe(recipe) for pattern, recipe in rules.items()}


def is_weight(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim >= 2 and leaf.is_floating_point()


@functools.lru_cache(maxsize=64)
def _first_matches(patterns: tuple[str, ...], paths: tuple[str, ...]) -> tuple[int, ...]:
    if len(set(paths)) != len(paths):
        clash = next(path for path in paths if paths.count(path) > 1)
        raise ValueError(f"two weights of params are both called {clash!r}; rename one")
    for pattern in patterns:
        if not any(fnmatchcase(path, pattern) for path in paths):
            some = ", ".join(map(repr, paths[:8])) + ", ..." * (len(paths) > 8)
            raise ValueError(
                f"the pattern {pattern!r} matches no weight, which is a floating-point leaf of params with two axes "
                f"or more; {f'their paths are {some}' if paths else 'params, the first argument, has none'}"
            )
    return tuple(next((i for i, each in enumerate(patterns) if fnmatchcase(path, each)), -1) for path in paths)


@torch.compiler.assume_constant_result
def first_matches(patterns: tuple[str, ...], paths: tuple[str, ...]) -> tuple[int, ...]:
    """For each path, the position of the first pattern that matches it, or -1."""
    return _first_matches(patterns, paths)
