"""States to and from flat dicts of plain tensors. docs/checkpoints.md specifies the format."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from fp8func.formats import FORMATS
from fp8func.recipe import OPERANDS, Recipe, Rule
from fp8func.state.foreign import Structure, flatten_states
from fp8func.state.types import LEAVES, LinearState, ScaleState, is_state

State = TypeVar("State")

FORMAT_VERSION = 1
# The integer that a checkpoint stores for each kind of operand.
_KINDS = {"dynamic": 0, "static": 1} | {f"delayed {name}": 2 + row.code for name, row in FORMATS.items()}


def _kind(rule: Rule) -> str:
    return f"delayed {rule.format}" if rule.kind == "delayed" else rule.kind


def header(recipe: Recipe) -> dict[str, int]:
    """The integers that are saved beside a layer's leaves."""
    kinds = {f"{name}.kind": _KINDS[_kind(rule)] for name, rule in zip(OPERANDS, recipe.rules, strict=True)}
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


def _read(tensors: Mapping[str, Tensor], key: str, like: Tensor) -> Tensor:
    if (tensor := _get(tensors, key)).shape != like.shape:
        raise ValueError(
            f"{key!r} has shape {tuple(tensor.shape)}, not {tuple(like.shape)}; "
            "load with the sizes, history_len and stacking that it was saved with"
        )
    return tensor.to(like, copy=True)


def check_header(recipe: Recipe, tensors: Mapping[str, Tensor], key_of: Callable[[str], str]) -> None:
    """Raise unless a saved layer suits `recipe`. `key_of` maps an entry's name to its key.

    Tools that average checkpoints also average these integers. Each may then be a float just below its value, or may
    have been rounded down from there.
    """
    key = key_of("format_version")
    if (version := round(float(_get(tensors, key)))) > FORMAT_VERSION:
        raise ValueError(
            f"{key!r} is {version}, but this release reads formats up to {FORMAT_VERSION}; upgrade fp8func"
        )
    for name, rule in zip(OPERANDS, recipe.rules, strict=True):
        key, wanted = key_of(f"{name}.kind"), _KINDS[_kind(rule)]
        code = round(float(_get(tensors, key)))
        # A code that is 1 too small is accepted if the saved leaves fit, and if either the version was rounded down
        # too or there is a guard. To a guard, a scale for another format is only a wrong prediction.
        same_leaves = (key_of(f"{name}.scale") in tensors) == (rule.kind == "delayed")
        rounded_down = code == wanted - 1 and same_leaves and (rule.guard or version < 1)
        if code != wanted and not rounded_down:
            saved = next((kind for kind in _KINDS if _KINDS[kind] == code), "unknown")
            raise ValueError(
                f"{key!r} was saved as {saved}, but the recipe here is "
                f"{_kind(rule)}; load with the recipe that it was saved with"
            )


def read_layer(template: LinearState, tensors: Mapping[str, Tensor], key_of: Callable[[str], str]) -> LinearState:
    """One layer's state, checked against `template`."""
    check_header(template.recipe, tensors, key_of)

    x, w, g = (
        None
        if (operand := getattr(template, name)) is None
        else ScaleState(*(_read(tensors, key_of(f"{name}.{leaf}"), getattr(operand, leaf)) for leaf in LEAVES))
        for name in OPERANDS
    )
    return LinearState(x, w, g, template.recipe)


def _prefixes(structure: Structure) -> list[str]:
    return ["".join(f"{part}." for part in path) for path in structure.paths()]


def state_dict(state: object) -> dict[str, Tensor]:
    """A copy of a pytree of states as a flat dict, fit for `torch.save` and safetensors.

    A key is a dotted path. Each leaf keeps its shape, and each layer gets four integer scalars that describe it.

    >>> state_dict({"up": fp8func.init_state()})["up.input.amax_history"].shape
    torch.Size([16])
    """
    saved: dict[str, Tensor] = {}
    leaves, structure = flatten_states(state, "state_dict")
    for prefix, leaf in zip(_prefixes(structure), leaves, strict=True):
        entries = (
            {prefix + name: t for name, t in layer_tensors(leaf).items()} if is_state(leaf) else {prefix[:-1]: leaf}
        )
        if not saved.keys().isdisjoint(entries):
            raise ValueError(f"two parts of the state would both be saved under {prefix[:-1]!r}; rename one")
        saved |= {key: t.detach().clone(memory_format=torch.contiguous_format) for key, t in entries.items()}
    return saved


def load_state_dict(template: State, tensors: Mapping[str, Tensor]) -> State:
    """The state saved in `tensors`, with the structure, recipes and devices of `template`, whose shapes must match.

    >>> _, state = fp8func.linear(torch.full((1, 2), 3.0), torch.ones(1, 2), fp8func.init_state())
    >>> load_state_dict(fp8func.init_state(), state_dict(state)).input.amax_history[0]
    tensor(3.)
    """
    leaves, structure = flatten_states(template, "load_state_dict")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"load_state_dict takes the dict that state_dict made, got {type(tensors).__name__}")
    loaded = [
        read_layer(leaf, tensors, prefix.__add__) if is_state(leaf) else _read(tensors, prefix[:-1], leaf)
        for prefix, leaf in zip(_prefixes(structure), leaves, strict=True)
    ]
    return structure.unflatten(loaded)
