"""A language model's head: exact logits and float8 gradients, also after its vocabulary is resized."""

import dataclasses
import functools
from typing import Any

from torch import nn

from fp8func.fusion.trl import take_trl_gradients
from fp8func.nn.convert import convert, is_prepared_head
from fp8func.preparation.choice import head_owners
from fp8func.recipe import GEMMS, Recipe


def convert_head(head: nn.Module, recipe: Recipe) -> None:
    exact = tuple(name for name in GEMMS if name == "output" or name in recipe.high_precision)
    convert(head, dataclasses.replace(recipe, high_precision=exact), persistent=False)
    vars(head)["fp8_is_head"] = True


def _set_output_embeddings(model: Any, head: nn.Module) -> Any:
    """Convert the new head as the old one was, and then set it. Pickles refer to this function by its name."""
    old = model.get_output_embeddings()
    if type(head) is nn.Linear and is_prepared_head(old):
        convert_head(head, old.recipe)
    return type(model).set_output_embeddings(model, head)


class HeadHooks:
    """What `prepare` installs on a model for its head. It is kept as `fp8_head_hooks`, for `revert` to remove."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # Resizing makes a new head. transformers has no hook for that, so the model gets a method of its own.
        if hasattr(type(model), "set_output_embeddings"):
            vars(model).setdefault("set_output_embeddings", functools.partial(_set_output_embeddings, model))
        # This hook goes first, since FSDP's hook must see the output that the backward pass will start from.
        self.handle = model.register_forward_hook(take_trl_gradients, prepend=True)

    def remove(self) -> None:
        self.handle.remove()
        if getattr(vars(self.model).get("set_output_embeddings"), "func", None) is _set_output_embeddings:
            del self.model.set_output_embeddings


def follow_head(model: nn.Module) -> None:
    """Keep a transformers model's head in float8 through resizing, and under TRL.

    A wrapper such as peft's gets hooks, since it may not run those of the model inside. That model gets its own, since
    it may outlive the wrapper.
    """
    owners = [owner for owner in head_owners(model) if owner.get_output_embeddings() is not None]
    if not owners:
        return
    for module in (model, *owners):
        if "fp8_head_hooks" not in vars(module):
            vars(module)["fp8_head_hooks"] = HeadHooks(module)
