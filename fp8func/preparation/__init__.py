"""`prepare`: choose a model's layers, convert and fuse them, and let its steps end by themselves."""

import collections
import logging
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fp8func.fusion import fuse
from fp8func.nn.candidates import count_weights
from fp8func.nn.convert import convert, freeze_layers, is_prepared_head
from fp8func.nn.experts import Float8Experts
from fp8func.nn.frozen_warnings import has_frozen_layer
from fp8func.nn.linear import Float8Layer, StatefulLayer, float8_layers
from fp8func.nn.steps import end_own_steps
from fp8func.preparation.choice import Survey
from fp8func.preparation.head import convert_head, follow_head
from fp8func.recipe import Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]

MIN_WIDTH = 768  # in `bench widths`, the narrowest model that beats compiled bf16, given enough tokens
_logger = logging.getLogger("fp8func")


def _check(model: Any, filter_fn: Any, min_width: Any, freeze: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"prepare takes a torch.nn.Module, got {type(model).__name__}; of a pipeline, pass its model")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of a module and its name, got {filter_fn!r}")
    if type(min_width) is not int:
        raise TypeError(f"min_width must be an integer, got {min_width!r}")
    if min_width < 0:
        raise ValueError(f"min_width must be 0 or more, got {min_width}")
    if not isinstance(freeze, bool):
        raise TypeError(f"freeze must be True or False, got {freeze!r}")


def _is_float8(module: nn.Module) -> bool:
    return isinstance(module, StatefulLayer | Float8Experts)


def _choose(survey: Survey, filter_fn: Filter | None) -> dict[nn.Module, str | None]:
    """For each layer: why it is left out, or None."""
    reasons = {}
    for name, module, obstacle in survey.candidates:
        reason = survey.reason(module)
        if reason is None and filter_fn is not None and not filter_fn(module, name):
            reason = "filter_fn refused it"
        reasons[module] = reason or obstacle
    return reasons


def _trains(module: nn.Module) -> bool:
    """Whether the weights of a linear layer or of experts train. It does not read `.weight`, which may be computed."""
    return any(each.requires_grad for name, each in module.named_parameters() if not name.endswith("bias"))


def _freeze(model: nn.Module, survey: Survey) -> None:
    """Freeze the layers that do not train. If all still train, the adapters are yet to come, so freeze them all."""
    is_before_adapters = all(map(_trains, survey.layers)) and not has_frozen_layer(model)
    layers = {
        name: layer
        for name, layer in float8_layers(model)
        if not is_prepared_head(layer) and (is_before_adapters or not _trains(layer.fp8_holder()[0]))
    }
    freeze_layers(model, layers)


def _warn_of_nothing(reasons: dict[nn.Module, str | None]) -> None:
    counts = collections.Counter(reasons.values()).most_common(3)
    causes = "".join(f"\n  {count} left out, since {reason}" for reason, count in counts)
    cause = causes or " it has no nn.Linear, Conv1D or module of experts"
    warnings.warn(f"fp8func.prepare converted nothing, so this model runs as it did:{cause}", stacklevel=3)


def _warn_of_obstacles(survey: Survey, reasons: dict[nn.Module, str | None]) -> None:
    """Warn if most of the chosen weights are in layers that cannot be converted."""
    stopped = [
        (name, module)
        for name, module, obstacle in survey.candidates
        if obstacle and reasons[module] is obstacle and not _is_float8(module)
    ]
    body = [module for module in reasons if _is_float8(module) and module not in survey.heads]
    if sum(count_weights(module) for _, module in stopped) > sum(map(count_weights, body)):
        name, module = stopped[0]
        warnings.warn(
            f"fp8func.prepare could not convert most of this model's weights, such as {name}'s: {reasons[module]}. "
            "fp8func.diagnostics.describe(model) lists them",
            stacklevel=3,
        )


def _log_totals(survey: Survey) -> None:
    modules = dict.fromkeys([*(module for _, module, _ in survey.candidates), *survey.stacks])
    taken = [module for module in modules if _is_float8(module)]
    share = sum(map(count_weights, taken)) / max(1, sum(map(count_weights, modules)))
    message = "%d of %d layers are in float8, with %.1f%% of their weights; diagnostics.describe(model) lists them"
    _logger.info(message, len(taken), len(modules), 100 * share)


def prepare(
    model: Model,
    recipe: Recipe | str | None = None,
    *,
    filter_fn: Filter | None = None,
    min_width: int = MIN_WIDTH,
    freeze: bool = False,
) -> Model:
    """Make a model train in float8, in place, and return it. Any trainer or loop then runs it as before.

    It converts the linear layers and experts in the model's repeated blocks, but not routers, adapters, modulation
    layers, or layers narrower than `min_width`. `filter_fn(module, name)` can leave out more. A language model's head
    gets exact logits and float8 gradients. The model is fused, its `state_dict()` stays the plain model's, and its
    steps end by themselves. With `freeze`, weights that do not train are stored in float8, as by `to_inference`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 10))
    >>> [isinstance(layer, fp8func.Linear) for layer in fp8func.prepare(model, min_width=32)]
    [True, False, False]
    """
    _check(model, filter_fn, min_width, freeze)
    chosen_recipe = as_recipe(recipe)
    survey = Survey(model, min_width)
    reasons = _choose(survey, filter_fn)
    taken = {module for module, reason in reasons.items() if reason is None}
    if recipe is None:  # a layer that is in float8 already then keeps its own recipe
        taken = {module for module in taken if not _is_float8(module)}
    if body := taken - survey.heads:
        convert(model, chosen_recipe, filter_fn=lambda module, _: module in body, persistent=False, experts=True)
    for head in taken & survey.heads:
        convert_head(head, chosen_recipe)
    for module, reason in reasons.items():
        if not _is_float8(module):
            vars(module)["fp8_left_out"] = reason
    if not any(map(_is_float8, reasons)):
        _warn_of_nothing(reasons)
        return model
    _warn_of_obstacles(survey, reasons)
    for module in model.modules():
        if isinstance(module, Float8Layer):
            module.fp8_set_persistent(False)
    if freeze:
        _freeze(model, survey)
    fuse(model)
    if any(map(is_prepared_head, survey.heads)):
        follow_head(model)
    end_own_steps(model)
    _log_totals(survey)
    return model
