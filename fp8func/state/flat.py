"""States to and from flat dicts of plain tensors. docs/checkpoints.md specifies the format."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8func.recipe import OPERANDS, Recipe, Rule
from fp8func.state.types import LEAVES, LinearState, ScaleState, flatten_states, is_state, tree

State = TypeVar("State")

FORMAT_VERSION = 1
# A checkpoint stores positions in this tuple: append only.
_KINDS = ("dynamic", "static", "delayed e4m3", "delayed e5m2")


def _kind(rule: Rule) -> str:
    return f"delayed {rule.format}" if rule.kind == "delayed" else rule.kind


def header(recipe: Recipe) -> dict[str, int]:
    """The integers that are saved beside a layer's leaves."""
    kinds = {f"{name}.kind": _KINDS.index(_kind(rule)) for name, rule in zip(OPERANDS, recipe.rules, strict=True)}
    return {"format_version": FORMAT_VERSION, **kinds}


def layer_tensors(state: LinearState) -> dict[str, Tensor]:
    """One layer's entries, sharing the state's memory."""
    tensors = {name: torch.tensor(code, dtype=torch.int32, device="cpu") for name, code in header(state.recipe).items()}
    for name in OPERANDS:
        if (operand := getattr(state, name)) is not None:
            tensors |= {f"{name}.{leaf}": getattr(operand, leaf) for leaf in LEAVES}
    return tensors


def _get(tensors: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in tensors:
        raise KeyError(f"the checkpoint has no {key!r}; it is incomplete, or from another model")
    return tensors[key]


def check_header(recipe: Recipe, tensors: Mapping[str, Tensor], key_of: Callable[[str], str]) -> None:
    """Raise unless a saved layer suits `recipe`. `key_of` maps an entry's name to its key.

    In an average of checkpoints each integer may be a float just below itself, or have been rounded down from there.
    """
    key = key_of("format_version")
    if (version := round(float(_get(tensors, key)))) > FORMAT_VERSION:
        raise ValueError(
            f"{key!r} is {version}, but this release reads formats up to {FORMAT_VERSION}; upgrade fp8func"
        )
    for name, rule in zip(OPERANDS, recipe.rules, strict=True):
        key, wanted = key_of(f"{name}.kind"), _KINDS.index(_kind(rule))
        code = round(float(_get(tensors, key)))
        # Only a delayed operand has leaves, and under a guard another format's scale is just a wrong prediction.
        same_leaves = (key_of(f"{name}.scale") in tensors) == (rule.kind == "delayed")
        rounded_down = code == wanted - 1 and same_leaves and (rule.guard or version < 1)
        if code != wanted and not rounded_down:
            raise ValueError(
                f"{key!r} was saved as {dict(enumerate(_KINDS)).get(code, 'unknown')}, but the recipe here is "
                f"{_kind(rule)}; load with the recipe that it was saved with"
            )


def read_layer(template: LinearState, tensors: Mapping[str, Tensor], key_of: Callable[[str], str]) -> LinearState:
    """One layer's state, checked against `template`."""
    check_header(template.recipe, tensors, key_of)

    def read(key: str, like: Tensor) -> Tensor:
        if (tensor := _get(tensors, key)).shape != like.shape:
            raise ValueError(
                f"{key!r} has shape {tuple(tensor.shape)}, not {tuple(like.shape)}; "
                "load with the history_len and stacking that it was saved with"
            )
        return tensor.to(like, copy=True)

    x, w, g = (
        None
        if (operand := getattr(template, name)) is None
        else ScaleState(*(read(key_of(f"{name}.{leaf}"), getattr(operand, leaf)) for leaf in LEAVES))
        for name in OPERANDS
    )
    return LinearState(x, w, g, template.recipe)


def _prefixes(state: Any) -> list[str]:
    prefixes = ["".join(f"{part}." for part in path) for path in tree.paths(state, is_leaf=is_state)]
    if len(set(prefixes)) != len(prefixes):
        clash = next(prefix for prefix in prefixes if prefixes.count(prefix) > 1)
        raise ValueError(f"two layers would both be saved under {clash[:-1]!r}; rename one")
    return prefixes


def state_dict(state: Any) -> dict[str, Tensor]:
    """A copy of a pytree of states as a flat dict, fit for `torch.save` and safetensors."""
    states, _ = flatten_states(state, "state_dict")
    return {
        prefix + name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for prefix, layer in zip(_prefixes(state), states, strict=True)
        for name, tensor in layer_tensors(layer).items()
    }


def load_state_dict(template: State, tensors: Mapping[str, Tensor]) -> State:
    """The state saved in `tensors`, with the structure, recipes and devices of `template`."""
    states, structure = flatten_states(template, "load_state_dict")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"load_state_dict takes the dict that state_dict made, got {type(tensors).__name__}")
    pairs = zip(_prefixes(template), states, strict=True)
    return tree.unflatten(structure, [read_layer(layer, tensors, prefix.__add__) for prefix, layer in pairs])
