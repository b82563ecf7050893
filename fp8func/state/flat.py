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
    tensors = {name: torch.tensor(code, dtype=torch.int32) for name, code in header(state.recipe).items()}
    for name in OPERANDS:
        if (operand := getattr(state, name)) is not None:
            tensors |= {f"{name}.{leaf}": getattr(operand, leaf) for leaf in LEAVES}
    return tensors


def read_layer(template: LinearState, tensors: Mapping[str, Tensor], key_of: Callable[[str], str]) -> LinearState:
    """One layer's state, checked against `template`. `key_of` maps an entry's name to its key."""

    def get(name: str) -> Tensor:
        if key_of(name) not in tensors:
            raise KeyError(f"the checkpoint has no {key_of(name)!r}; it is incomplete, or from another model")
        return tensors[key_of(name)]

    if (version := int(get("format_version"))) > FORMAT_VERSION:
        raise ValueError(
            f"{key_of('format_version')!r} is {version}, but this release reads formats up to "
            f"{FORMAT_VERSION}; upgrade fp8func"
        )

    def read(name: str, rule: Rule) -> ScaleState | None:
        saved = dict(enumerate(_KINDS)).get(int(get(f"{name}.kind")), "unknown")
        if saved != _kind(rule):
            raise ValueError(
                f"{key_of(f'{name}.kind')!r} was saved as {saved}, but the recipe here is {_kind(rule)}; "
                "load with the recipe that it was saved with"
            )
        operand = getattr(template, name)
        if operand is None:
            return None
        for leaf in LEAVES:
            found, wanted = tuple(get(f"{name}.{leaf}").shape), tuple(getattr(operand, leaf).shape)
            if found != wanted:
                raise ValueError(
                    f"{key_of(f'{name}.{leaf}')!r} has shape {found}, not {wanted}; "
                    "load with the history_len and stacking that it was saved with"
                )
        return ScaleState(*(get(f"{name}.{leaf}").to(getattr(operand, leaf), copy=True) for leaf in LEAVES))

    x, w, g = map(read, OPERANDS, template.recipe.rules)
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
