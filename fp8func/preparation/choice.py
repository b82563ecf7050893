"""Which layers `prepare` takes, by the model's structure and by what it declares about itself."""

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fp8func import compat
from fp8func.fusion.head import copies_of
from fp8func.nn.candidates import candidates, is_linear, stacked_experts
from fp8func.nn.experts import form_of, is_experts
from fp8func.nn.projection import features_of
from fp8func.nn.zero3 import whole_shape
from fp8func.preparation.handed import handed_weights

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# The child in which peft, activation checkpointing, the compiler and FSDP1 keep the module that they stand for.
_WRAPPED = ("base_layer", "_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")
# Nothing in a model's structure tells routers and modulation layers like these from other layers, so names must.
_ROUTER_CLASS = re.compile("Router|Gating$")
_MODULATION_CLASS = re.compile("Norm|Modulation")
_MODULATION_NAME = re.compile("modulation|adaln|time_emb|temb", re.IGNORECASE)


class Place(NamedTuple):
    """Where a module is, as if nothing had been wrapped."""

    names: tuple[str, ...]  # the path from the model down to the module
    owners: tuple[nn.Module, ...]  # for each of those names, the parent that has a child of that name
    is_adapter: bool  # whether the module is in one of peft's wrappers, beside the wrapped layer


def _places(module: nn.Module, place: Place) -> Iterator[tuple[nn.Module, Place]]:
    yield module, place
    is_adapted = "base_layer" in compat.children(module)
    for name, child in module.named_children():
        if name in _WRAPPED:
            yield from _places(child, place)
        else:
            inner = Place((*place.names, name), (*place.owners, module), place.is_adapter or is_adapted)
            yield from _places(child, inner)


def _unwrapped(module: Any) -> Any:
    children = compat.children(module) if isinstance(module, nn.Module) else {}
    return next((_unwrapped(children[name]) for name in _WRAPPED if name in children), module)


def _role_of_parent(place: Place) -> str:
    """The name of the parent's class, without the model's own name, which may be one such as RobertaPreLayerNorm."""
    name = type(place.owners[-1]).__name__
    for owner in place.owners:
        if isinstance(config := getattr(type(owner), "config_class", None), type):
            name = name.removeprefix(config.__name__.removesuffix("Config"))
    return name


def _is_declared(place: Place) -> bool:
    """Whether a model around this place asks to keep it in high precision.

    transformers' and diffusers' models list what must stay in float32. diffusers' also list what float8 would harm.
    """
    for depth, owner in enumerate(place.owners):
        path = ".".join(place.names[depth:])
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            if any(f".{name}." in f".{path}.weight." for name in _declared(owner, attribute)):
                return True
        if any(re.search(pattern, path) for pattern in _declared(owner, "_skip_layerwise_casting_patterns")):
            return True
    return False


def _declared(module: nn.Module, attribute: str) -> Any:
    """The names that a module lists under this attribute. `getattr` would also find those of a wrapped model."""
    names = vars(module).get(attribute, getattr(type(module), attribute, None))
    return names if isinstance(names, list | tuple | set) else ()


def head_owners(model: nn.Module) -> list[Any]:
    """The modules that name their head, as transformers' models do."""
    return [module for module in model.modules() if hasattr(type(module), "get_output_embeddings")]


class Survey:
    """A model's linear layers and modules of experts, and the reason for each that `prepare` leaves out."""

    def __init__(self, model: nn.Module, min_width: int) -> None:
        self.min_width = min_width
        # A module with several places is judged by its first, so that one must be written last.
        self.places = dict(reversed(list(_places(model, Place((), (), False)))))
        self.candidates = candidates(model, experts=True)
        self.layers = [module for _, module, _ in self.candidates if not self.places[module].is_adapter]
        self.inside: dict[nn.Module, list[nn.Module]] = collections.defaultdict(list)  # the layers below a module
        for layer in self.layers:
            for owner in self.places[layer].owners:
                self.inside[owner].append(layer)
        self.stacks = stacked_experts(model)
        self.blocks = {block for module in model.modules() for block in self._blocks_in(module)}
        self.heads = self._heads(model)

    def _blocks_in(self, container: nn.Module) -> list[nn.Module]:
        """The repeated blocks in a container: children that have layers inside, and a sibling of their class.

        In a `ModuleList`, a child with two or more layers is a block even without such a sibling.
        """
        if not isinstance(container, _CONTAINERS):
            return []
        children = [child for child in map(_unwrapped, container.children()) if child in self.inside]
        # Classes are compared by name, since FSDP2 makes a new class for each module that it shards.
        counts = collections.Counter(type(child).__name__ for child in children)
        is_list = isinstance(container, nn.ModuleList)
        return [
            child for child in children if counts[type(child).__name__] > 1 or (is_list and len(self.inside[child]) > 1)
        ]

    def _heads(self, model: nn.Module) -> set[nn.Module]:
        """The heads that the model names; or, if it names none, its last layer if that has an embedding's shape."""
        if owners := head_owners(model):
            named = [_unwrapped(owner.get_output_embeddings()) for owner in owners]
            heads = [_unwrapped(each) for head in named for each in copies_of(head) or [head]]
            return {head for head in heads if isinstance(head, nn.Linear)}
        shapes = {(m.num_embeddings, m.embedding_dim) for m in model.modules() if isinstance(m, nn.Embedding)}
        lasts = [layer for layer in self.layers[-1:] if isinstance(layer, nn.Linear) and not self._is_in_block(layer)]
        return {layer for layer in lasts if features_of(layer) in shapes}

    def _is_in_block(self, layer: nn.Module) -> bool:
        return not self.blocks.isdisjoint(self.places[layer].owners)

    def _expert_counts(self, module: nn.Module) -> set[int]:
        """The numbers of experts in a module or its children, whether they are in a stack or in a list of blocks."""
        children = list(map(_unwrapped, module.children()))
        shapes = [whole_shape(stack) for each in (module, *children) for stack in self.stacks.get(each, ())]
        lists = [each for each in children if isinstance(each, nn.ModuleList | nn.ModuleDict) and self._blocks_in(each)]
        return {shape[0] for shape in shapes if len(shape) == 3} | set(map(len, lists))

    def _is_router(self, layer: nn.Module) -> bool:
        """Whether a layer is a router or a gate: it has one output, one for each expert, or one or two for each head.

        So is any layer of a module that is named as a router, unless that module holds the experts too.
        """
        owners = self.places[layer].owners
        if not owners:
            return False
        parent = owners[-1]
        outputs, _ = features_of(layer)
        counts = {1, *self._expert_counts(parent)}
        sizes = {name: value for name, value in vars(parent).items() if type(value) is int and value > 0}
        may_be_key = "head_dim" in sizes and outputs % sizes["head_dim"] == 0  # a key of few heads is as narrow
        if not may_be_key:
            counts |= {factor * value for name, value in sizes.items() if name.endswith("heads") for factor in (1, 2)}
        if len(owners) > 1 and self.inside[parent] == [layer]:  # the parent only wraps it, so look one level up
            counts |= self._expert_counts(owners[-2])
        has_experts = parent in self.stacks or self._expert_counts(parent)
        return outputs in counts or bool(_ROUTER_CLASS.search(_role_of_parent(self.places[layer])) and not has_experts)

    def _is_modulation(self, layer: nn.Module) -> bool:
        """Whether a layer turns a conditioning vector into scales and shifts. It sees too few rows for float8."""
        names, owners, _ = self.places[layer]
        if not owners:
            return False
        parent = owners[-1]
        if isinstance(parent, nn.Sequential):
            return isinstance(parent[0], nn.SiLU) or any(map(_MODULATION_NAME.search, names[-2:]))
        is_alone = self.inside[parent] == [layer]
        is_in_norm = is_alone and _MODULATION_CLASS.search(_role_of_parent(self.places[layer]))
        return bool(is_in_norm or _MODULATION_NAME.search(names[-1]))

    def _width(self, layer: Any) -> int:
        """The size that is compared with `min_width`: the smaller of a layer's inputs and outputs.

        Siblings with as many inputs may share an input, so their outputs count together. Experts are as wide as their
        tokens, since all of them run in one GEMM.
        """
        if is_experts(layer):
            return whole_shape(layer.down_proj)[-1 if form_of(layer).is_transposed else -2]
        if not is_linear(layer):  # a GroupedLinear, or torchtitan's experts
            return whole_shape(next(layer.parameters()))[-1]
        outputs, inputs = features_of(layer)
        owners = self.places[layer].owners
        if owners and not isinstance(owners[-1], _CONTAINERS) and layer not in self.heads:
            siblings = [features_of(each) for each in map(_unwrapped, owners[-1].children()) if is_linear(each)]
            outputs = sum(gives for gives, takes in siblings if takes == inputs)
        return min(inputs, outputs)

    def reason(self, layer: nn.Module) -> str | None:
        """Why a layer is left out, or None."""
        place = self.places[layer]
        if place.is_adapter:
            return "it is part of an adapter"
        if layer not in self.heads:
            if self.blocks and not self._is_in_block(layer):
                return "it is outside the model's repeated blocks"
            if not self.blocks and layer is self.layers[-1] and is_linear(layer):
                return "it is the model's last layer"
            if is_linear(layer) and self._is_router(layer):
                return "it is a router or a gate"
            if is_linear(layer) and self._is_modulation(layer):
                return "it is a modulation layer"
            if place.owners and place.names[-1] in handed_weights(place.owners[-1]):
                return "the model hands its weight to other code instead of calling it"
        if _is_declared(place):
            return "the model asks to keep it in high precision"
        if (width := self._width(layer)) < self.min_width:
            return f"it is {width} wide, and min_width is {self.min_width}"
        return None
