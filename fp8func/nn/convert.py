"""Turn a model's linear layers into float8 ones and back.

A layer changes its class in place, so whatever refers to it, its parameters or its hooks stays valid.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from fp8func.nn import torchtitan, wrappers
from fp8func.nn.bases import CONV1D, find_base
from fp8func.nn.candidates import (
    candidates,
    count_elements,
    is_grouped,
    is_linear,
    stack_names,
    stacked_experts,
    stored_weight,
)
from fp8func.nn.experts import (
    Float8Experts,
    FrozenExperts,
    FrozenStack,
    Part,
    Stack,
)
from fp8func.nn.frozen_holder import note_parents, put_weight
from fp8func.nn.frozen_shard import local_weight
from fp8func.nn.frozen_warnings import has_frozen_layer, set_save_warning, watch_training
from fp8func.nn.frozen_weight import FrozenWeight
from fp8func.nn.grouped import GroupedLinear
from fp8func.nn.inference import InferenceLayer
from fp8func.nn.linear import Float8Layer, Linear, StatefulLayer, float8_layers
from fp8func.nn.patch import unfuse
from fp8func.nn.torchtitan import Matrix, TitanExperts, is_titan_experts
from fp8func.recipe import Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)


def is_prepared_head(module: Any) -> bool:
    """Whether `prepare` gave it exact logits and float8 gradients."""
    return (
        isinstance(module, Float8Layer) and "fp8_is_head" in vars(module) and "output" in module.recipe.high_precision
    )


def _blank(original: type, kind: type) -> Any:
    return object.__new__(float8_class(original, kind))


@functools.cache
def float8_class(original: type, kind: type) -> type:
    """A subclass of `original`, so that libraries such as peft still recognize the layer."""
    if original is nn.Linear and kind is Float8Layer:
        return Linear
    members = {
        "fp8_original": original,
        "fp8_transposed": find_base(original, CONV1D) is not None,
        "__reduce_ex__": lambda self, protocol: (_blank, (original, kind), self.__getstate__()),
        "__repr__": nn.Module.__repr__,
    }
    base = Linear if issubclass(original, nn.Linear) and kind is Float8Layer else kind
    name = ("Inference" if kind in (InferenceLayer, FrozenExperts) else "Float8") + original.__name__
    is_placeable = issubclass(kind, StatefulLayer) and torchtitan.is_placeable(original)
    return type(name, (base, torchtitan.Placeable, original) if is_placeable else (base, original), members)


def original_class(layer: nn.Module) -> type:
    return getattr(layer, "fp8_original", nn.Linear)


def _set_class(layer: nn.Module, cls: type) -> None:
    """Change a layer's class. A parametrized layer has a subclass of its own, which has to stay on top."""
    if is_parametrized(layer):
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(layer))))
    old = type(layer).forward
    layer.__class__ = cls
    wrappers.rebind(layer, lambda function: function is old, type(layer).forward)


def _set_fast_paths(model: nn.Module) -> None:
    """In evaluation, torch's encoder reads its layers' weights without calling them. These flags stop that."""
    flags = {
        nn.TransformerEncoderLayer: "activation_relu_or_gelu",
        nn.TransformerEncoder: "use_nested_tensor",
    }
    for module in model.modules():
        for flag in (flag for cls, flag in flags.items() if isinstance(module, cls)):
            if any(isinstance(child, Float8Layer | InferenceLayer) for child in module.modules()):
                vars(module).setdefault("fp8_fast_path", getattr(module, flag))
                setattr(module, flag, False)
            elif "fp8_fast_path" in vars(module):
                setattr(module, flag, vars(module).pop("fp8_fast_path"))


def _warn_of_experts(model: nn.Module, offered: bool) -> None:
    """Warn of experts that stay in high precision, unless they were `offered` to the filter, in a known layout."""
    left = {
        module: own
        for module, own in stacked_experts(model).items()
        if not (isinstance(module, Float8Experts | GroupedLinear) or (offered and stack_names(module)))
    }
    if left:
        total = count_elements(parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
        share = count_elements({each for own in left.values() for each in own}) / total
        way = "pass experts=True to convert them"
        if not all(map(stack_names, left)):
            way = "experts=True takes only transformers' and torchtitan's, so use fp8func.GroupedLinear in others"
        warnings.warn(
            f"fp8func.convert left the experts in high precision, which are {share:.0%} of this model's weights; {way}",
            stacklevel=3,
        )


def _kind(module: nn.Module) -> type:
    """What a trainable module gains as a base class."""
    if is_linear(module) or is_grouped(module):
        return Float8Layer
    return TitanExperts if is_titan_experts(module) else Float8Experts


def _convert_one(module: Any, recipe: Recipe, persistent: bool) -> None:
    kind = _kind(module)
    vars(module).pop("fp8_left_out", None)
    if not isinstance(module, kind):
        _set_class(module, float8_class(type_before_parametrizations(module), kind))
        for child, name in stack_names(module).items():
            stack = Matrix(module, name) if kind is TitanExperts else Stack(module, name)
            module.add_module(child, stack.train(module.training))
    layers: Any = (module,) if kind is Float8Layer else module.fp8_stacks
    for layer in layers:
        if getattr(layer, "recipe", None) == recipe:
            layer.fp8_set_persistent(persistent)
        else:
            layer.fp8_reset(recipe, stored_weight(*layer.fp8_holder()).device, persistent)


def convert(
    model: Model,
    recipe: Recipe | str | None = None,
    *,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    persistent: bool = True,
    experts: bool = False,
) -> Model:
    """Make the model's linear layers compute in float8, in place, and return it.

    `filter_fn(module, name)` picks the layers. One that cannot be converted faithfully is left as it is, with a
    warning. A layer that has another recipe gets this one and a fresh state. With `persistent=False` the state stays
    out of `state_dict()`. With `experts`, transformers' and torchtitan's stacked experts are among the layers.

    >>> model = convert(torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU()))
    >>> isinstance(model[0], fp8func.Linear), model(torch.ones(4, 16)).shape
    (True, torch.Size([4, 32]))
    """
    for name, flag in (("persistent", persistent), ("experts", experts)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    recipe, converted = as_recipe(recipe), list(float8_layers(model))
    picked = [c for c in candidates(model, experts) if filter_fn is None or filter_fn(c[1], c[0])]
    skipped = "".join(f"\n  {name or 'the model'}: {reason}" for name, _, reason in picked if reason)
    layers = [module for _, module, reason in picked if not reason]
    _warn_of_experts(model, experts)
    if not (layers or converted):
        cause = skipped or (" filter_fn accepted no linear layer" if filter_fn else " it has no nn.Linear or Conv1D")
        raise ValueError(f"convert left the model without a float8 layer:{cause}")
    if skipped:
        warnings.warn(f"fp8func.convert left these layers as they were:{skipped}", stacklevel=2)
    for layer in layers:
        _convert_one(layer, recipe, persistent)
    _set_fast_paths(model)
    return model


def _require_own_class(caller: str, name: str, layer: StatefulLayer) -> None:
    module, is_frozen = layer.fp8_holder()[0], isinstance(layer, InferenceLayer)
    if isinstance(layer, GroupedLinear) and (caller != "revert" or module is layer):
        raise ValueError(
            f"{caller} has no other class for the GroupedLinear {name or 'that it got'}; "
            "call it on the other submodules only"
        )
    frozen_kind = FrozenExperts if isinstance(layer, Part) else InferenceLayer
    kind = frozen_kind if is_frozen else _kind(module)
    if (cls := type_before_parametrizations(module)) is not float8_class(original_class(module), kind):
        raise ValueError(
            f"{caller} would lose what the subclass {cls.__name__} adds to {name or 'the model'}; "
            "load its state_dict into a model without that subclass or sharding"
        )


def strip(layer: StatefulLayer) -> None:
    """Give a layer its original class again, without its state."""
    if isinstance(layer, Part):
        owner = layer.fp8_holder()[0]
        if isinstance(owner, Float8Experts):
            for child in stack_names(owner):
                delattr(owner, child)
            _set_class(owner, original_class(owner))
        return
    layer.fp8_remove_buffers()
    for name in ["recipe", *(name for name in vars(layer) if name.startswith("fp8_"))]:
        delattr(layer, name)
    _set_class(layer, original_class(layer))


def _unprepare(module: nn.Module) -> None:
    vars(module).pop("fp8_left_out", None)
    for name in ("fp8_steps", "fp8_head_hooks"):
        if name in vars(module):
            vars(module).pop(name).remove()


def revert(model: Model) -> Model:
    """Undo `prepare`, `convert`, `fuse` and `to_inference`, in place, and return the model.

    A frozen layer gets a trainable weight with its dequantized values.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> type(revert(model)[0]) is torch.nn.Linear
    True
    """
    layers: dict[str, StatefulLayer] = dict(float8_layers(model))
    frozen = {name: module for name, module in model.named_modules() if isinstance(module, InferenceLayer)}
    for name, layer in (layers | frozen).items():
        _require_own_class("revert", name, layer)
    for name, layer in frozen.items():
        weight = layer.fp8_parameter()
        if not isinstance(weight, FrozenWeight) or weight.fp8_merges is None:
            raise ValueError(f"the frozen weight of {name or 'the model'} is sharded or computed; revert before that")
    for module in model.modules():
        unfuse(module)
        _unprepare(module)
    for layer in frozen.values():
        with torch.inference_mode(False):
            put_weight(*layer.fp8_holder(), nn.Parameter(layer.weight.read()))
    for each in (layers | frozen).values():
        strip(each)
    _set_fast_paths(model)
    set_save_warning(model)
    return model


def freeze(layer: Float8Layer) -> None:
    """`to_inference` for one layer. A module of experts changes its class with its second stack."""
    module = layer.fp8_holder()[0]
    InferenceLayer.freeze(layer)
    if module is layer:
        return _set_class(layer, float8_class(original_class(layer), InferenceLayer))
    _set_class(layer, FrozenStack)
    if not any(isinstance(child, Stack) for child in module.children()):
        _set_class(module, float8_class(original_class(module), FrozenExperts))


def to_inference(model: Model) -> Model:
    """Swap each converted layer's weight for its float8 cast, in place, and return the model.

    The outputs stay the same. The high-precision values are lost: save them first if they are still to be trained.
    For a layer that is frozen already, this frees what unmerging an adapter would need. A head that `prepare` has
    converted keeps its weight.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> before = model(torch.ones(4, 16))
    >>> torch.equal(to_inference(model)(torch.ones(4, 16)), before)
    True
    """
    layers = dict(float8_layers(model))
    if not (layers or has_frozen_layer(model)):
        raise ValueError("to_inference found no float8 layer in this model; call fp8func.convert(model) first")
    freeze_layers(model, {name: layer for name, layer in layers.items() if not is_prepared_head(layer)})
    return model


def freeze_layers(model: nn.Module, layers: dict[str, Float8Layer]) -> None:
    """`to_inference` for some of a model's layers."""
    for name, layer in layers.items():
        InferenceLayer.check(name, layer)
        _require_own_class("to_inference", name, layer)
    for layer in layers.values():
        freeze(layer)
    for module in model.modules():
        if isinstance(module, InferenceLayer):
            local_weight(module.weight).forget_merges()
    _set_fast_paths(model)
    note_parents(model)
    set_save_warning(model)
    if not isinstance(model, InferenceLayer | FrozenExperts):  # one layer tells nothing about its model
        watch_training(model)
