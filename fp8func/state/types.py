"""The state of a float8 layer, as a pytree for both optree and torch."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from fp8func import compat
from fp8func.compat import patches
from fp8func.recipe import OPERANDS, Delayed, Recipe, as_recipe

PyTree = Any  # containers of tensors or states, for which Python has no type
NAMESPACE = "fp8func"
LEAVES = ("amax_history", "scale", "initialized")
tree: Any = optree.pytree.reexport(namespace=NAMESPACE, module="fp8func.tree")
# Dynamo replaces any function named `tree_map` with its own, which ignores the namespace and takes states for leaves.
# So these two get other names.
for _name in ("map", "map_with_path"):
    getattr(tree, _name).__name__ = _name


def register(cls: type, children: Callable[[Any], Iterable[str]], static: str | None = None) -> None:
    """Make a dataclass a pytree node: the fields named by `children` are traced, `static` is metadata.

    Its other fields are None. They are left out because torch's pytree would count them as leaves.
    """
    blank = {f.name: None for f in dataclasses.fields(cls)}

    def flatten(node: Any) -> tuple[list[Any], Any]:
        names = tuple(children(node))
        return [getattr(node, name) for name in names], (names, getattr(node, static) if static else None)

    def unflatten(values: Iterable[Any], context: Any) -> Any:
        traced = dict(zip(context[0], values, strict=True))
        return cls(**{**blank, **traced, **({static: context[1]} if static else {})})

    def with_keys(node: Any) -> tuple[list[Any], Any]:
        values, context = flatten(node)
        return list(zip(map(compat.pytree.GetAttrKey, context[0]), values, strict=True)), context

    def with_entries(node: Any) -> tuple[list[Any], Any, Any]:
        values, context = flatten(node)
        return values, context, context[0]

    if not isinstance(compat.pytree, compat.Missing):
        name = f"fp8func.{cls.__name__}"
        compat.pytree.register_pytree_node(
            cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
        )
    optree.register_pytree_node(
        cls,
        with_entries,
        lambda context, values: unflatten(values, context),
        path_entry_type=optree.GetAttrEntry,
        namespace=NAMESPACE,
    )


def _brief(leaf: Any, pick: Callable[[Tensor], Any], ndim: int = 0) -> str:
    """A leaf in a repr: the value that `pick` chooses, or the leaf's shape if it is stacked or traced."""
    if not isinstance(leaf, Tensor):
        return repr(leaf)
    if leaf.ndim != ndim or not compat.is_plain(leaf):
        return f"<{'x'.join(map(str, leaf.shape)) or 'traced'}>"
    value = pick(leaf).item()
    return f"{value:.4g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True, repr=False, eq=False)
class ScaleState:
    """What a `Delayed` operand remembers. `vmap` and stacking add leading axes to every field."""

    amax_history: Tensor
    """float32 `[history_len]`: slot 0 is the step in progress, then newest to oldest."""
    scale: Tensor
    """float32 `[]`: what the next cast tries."""
    initialized: Tensor
    """bool `[]`: if false, the cast takes its scale from the tensor itself."""

    def __repr__(self) -> str:
        amax, scale = _brief(self.amax_history, torch.max, 1), _brief(self.scale, torch.max)
        return f"ScaleState(amax={amax}, scale={scale}, initialized={_brief(self.initialized, torch.any)})"


@dataclass(frozen=True, repr=False, eq=False)
class ProbedState(ScaleState):
    """grad_output's state inside `value_and_grad`. The probe is a leaf so that it follows slicing and vmap."""

    probe: Tensor


@torch.compiler.allow_in_graph
def note_use(probe: Tensor) -> Tensor:
    """Mark a probe as used by a layer, and return it. Each call of `value_and_grad` makes new, unmarked probes."""
    probe.fp8_used = True  # type: ignore[attr-defined]
    return probe


def was_used(probe: Tensor) -> bool:
    return hasattr(probe, "fp8_used")


@dataclass(frozen=True, repr=False, eq=False)
class LinearState:
    """The state of one layer: a `ScaleState` for each `Delayed` operand, None for the others."""

    input: ScaleState | None
    weight: ScaleState | None
    grad_output: ScaleState | None
    recipe: Recipe

    def __repr__(self) -> str:
        lines = "".join(f",\n  {name}={getattr(self, name)!r}" for name in delayed_operands(self.recipe))
        return f"LinearState({self.recipe!r}{lines})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        admit_states()
        vars(self).update(state)

    def __fx_create_arg__(self, tracer: Any) -> Any:
        """In a graph, as in the body of a `scan`, a state is its leaves."""
        return tracer.create_arg(tuple(compat.pytree.tree_leaves(self)))


def delayed_operands(recipe: Recipe) -> list[str]:
    """The names of the operands that have state."""
    return [name for name in OPERANDS if isinstance(getattr(recipe, name), Delayed)]


register(ScaleState, lambda _: LEAVES)
register(ProbedState, lambda _: (*LEAVES, "probe"))
register(LinearState, lambda state: delayed_operands(state.recipe), "recipe")


@torch.compiler.assume_constant_result
def admit_states() -> None:
    """Let states into `scan` and `cond`. Call this when the user is handed a state.

    The first traced layer would be too late: Dynamo checks `cond`'s operands before it runs any code of ours.
    """
    patches.admit_to_control_flow(LinearState)


def init_state(recipe: Recipe | str | None = None, *, device: torch.device | str | int | None = None) -> LinearState:
    """A fresh state for one layer, for a recipe or a preset's name. It suits a layer of any shape.

    Each delayed operand gets a history of shape `(history_len,)`, and two scalars.

    >>> init_state("dynamic")
    LinearState(Recipe.dynamic())
    """
    admit_states()
    return fresh_state(recipe, device=device)


def fresh_state(recipe: Recipe | str | None, *, device: torch.device | str | int | None) -> LinearState:
    """`init_state` for a state that stays inside this package, and so needs no patch to torch."""
    recipe = as_recipe(recipe)

    def fresh(scaling: object) -> ScaleState | None:
        if not isinstance(scaling, Delayed):
            return None
        return ScaleState(
            torch.zeros(scaling.history_len, dtype=torch.float32, device=device),
            torch.zeros((), dtype=torch.float32, device=device),
            torch.zeros((), dtype=torch.bool, device=device),
        )

    return LinearState(fresh(recipe.input), fresh(recipe.weight), fresh(recipe.grad_output), recipe)


def is_state(node: object) -> bool:
    return isinstance(node, LinearState)
