"""What layers and recipes are called in tables and plots."""

import re
from typing import Any

from fp8func.recipe import NAMED, Recipe, as_recipe
from fp8func.state.foreign import flatten_states
from fp8func.state.types import LinearState


def label_of(recipe: Recipe) -> str:
    return next((name for name in NAMED if as_recipe(name) == recipe), repr(recipe))


def named_states(state: Any, caller: str) -> dict[str, LinearState]:
    """Each layer's state under its dotted path, as in `state_dict`."""
    states, structure = flatten_states(state, caller)
    names = structure.names()
    if len(set(names)) != len(names):
        clash = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two layers of the state are both called {clash!r}; rename one")
    return {name: leaf for name, leaf in zip(names, states, strict=True) if isinstance(leaf, LinearState)}


def counted(name: str) -> list[str | int]:
    """A sort key that compares the numbers in a name as numbers, so that layer 2 comes before layer 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def shown(layer: str) -> str:
    """A layer's name for display. The name is empty if the model is itself a layer, or the state is in no container."""
    return layer or "(root)"
