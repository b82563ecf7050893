"""A live model's modules and tensors, under the names that they have without any wrapper."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fp8func import scaling
from fp8func.hf.names import keep_prefixes, module_of, skeleton
from fp8func.nn.buffers import PREFIX
from fp8func.nn.experts import Part
from fp8func.nn.inference import InferenceLayer
from fp8func.nn.projection import Projection
from fp8func.nn.zero3 import gathered, is_partitioned, whole_shape

# What the compiler, activation checkpointing and peft put into a name.
_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|base_layer)(?=\.|$)")


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name).lstrip(".")


def _unwrapped(model: Any) -> PreTrainedModel:
    """DDP, DeepSpeed, the compiler and peft each hold a model as their only child."""
    inner = model
    while isinstance(inner, nn.Module) and not isinstance(inner, PreTrainedModel):
        inner = children[0] if len(children := list(inner.children())) == 1 else None
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(
            f"a serving checkpoint needs a transformers model, got {type(model).__name__}; "
            "for any other, save the state_dict after fp8func.to_inference"
        )
    return inner


def whole(tensor: Any) -> Tensor:
    """A tensor, gathered if it is sharded. Every rank must call this."""
    if is_partitioned(tensor):
        return gathered(tensor)
    if not hasattr(tensor, "placements"):
        return tensor.detach()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded to the CPU


def _adapter_keys(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of the keys of peft's adapters. Raises if an active adapter is not merged into its weight."""
    prefixes = []
    for name, module in model.named_modules():
        if hasattr(module, "merged_adapters") and hasattr(module, "base_layer"):
            own = {key for part in module.adapter_layer_names for key in getattr(module, part)}
            if own & set(module.active_adapters) - set(module.merged_adapters):
                raise ValueError(
                    f"{_plain(name)} has an adapter that is not merged; call merge_and_unload() or merge_adapter() "
                    "first, or save the adapter by itself with save_pretrained"
                )
            prefixes += [f"{_plain(name)}.{part}." for part in module.adapter_layer_names]
    return tuple(prefixes)


class Source:
    """The model that is being saved, with its tensors and float8 layers by their plain keys.

    `skeleton` is the model that transformers will build from the checkpoint, and `expected` has the keys it will read.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model = _unwrapped(model)
        adapters = _adapter_keys(model)
        # A wrapper and the module inside it have the same plain name. The inner one comes later, and so is kept.
        modules = model.named_modules(remove_duplicate=False)
        self.modules: dict[str, Any] = {_plain(name): module for name, module in modules}
        # A `state_dict` has only empty tensors for ZeRO-3's parameters.
        partitioned = {key: p for key, p in model.named_parameters(remove_duplicate=False) if is_partitioned(p)}
        tensors = {_plain(key): partitioned.get(key, tensor) for key, tensor in model.state_dict().items()}
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(adapters)}
        if absent := [key for key, tensor in tensors.items() if tensor.is_meta]:
            raise ValueError(f"{absent[0]} is on the meta device; load the model, and do not offload it")
        self.is_sharded = bool(partitioned) or any(hasattr(tensor, "placements") for tensor in tensors.values())
        self.tensors = {key: tensor for key, tensor in tensors.items() if PREFIX not in key.rpartition(".")[2]}
        config: Any = copy.deepcopy(model.config)
        self._build(config)
        self._check_keys()
        if not all(self._is_tied(*pair) for pair in self.tied.items()):
            config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
            self._build(config)
        # A tied head is stored once, as the embedding, whether or not it was converted.
        tied = {key for pair in self.tied.items() for key in pair}
        self.expected = {key: like for key, like in self.skeleton.state_dict().items() if key not in self.tied}
        self.layers = {key: layer for key, layer in self._layers().items() if key in self.expected and key not in tied}
        if not self.layers:
            raise ValueError("this model has no float8 layer to save; call fp8func.convert(model) first")

    def _layers(self) -> dict[str, Any]:
        """The float8 layers and stacks of experts, by the keys of their weights."""
        return {
            f"{module_of(name)}.{module.fp8_name}" if isinstance(module, Part) else f"{name}.weight": module
            for name, module in self.modules.items()
            if isinstance(module, Projection)
        }

    def _build(self, config: Any) -> None:
        # Skip the subclass that FSDP2 makes of the model's class.
        cls = next(each for each in type(self.model).__mro__ if not each.__module__.startswith("torch."))
        self.skeleton = skeleton(cls, config, self.model.dtype)
        keep_prefixes(self.skeleton, self.model)
        self.tied: dict[str, str] = self.skeleton.get_expanded_tied_weights_keys(all_submodels=True)

    def _held(self, key: str) -> Tensor | None:
        return getattr(self.modules.get(module_of(key)), key.rpartition(".")[2], None)

    def _is_tied(self, key: str, other: str) -> bool:
        """Whether two weights that the config ties still have the same values.

        A frozen head has a cast of its own, which differs once an adapter is merged into it or the embedding is
        trained.
        """
        if isinstance(layer := self.modules[module_of(key)], InferenceLayer) and key.endswith(".weight"):
            (data, scale), rule = layer.fp8_cast(), layer.recipe.rules[1]
            values = scaling.as_seen(whole(self.tensors[other]).to(data.device), rule)
            cast = scaling.to_float8(values, scaling.spread(scale, rule.block, data.shape), rule)
            return torch.equal(cast.view(torch.uint8), data.view(torch.uint8))
        return self._held(key) is self._held(other) or torch.equal(whole(self.tensors[key]), whole(self.tensors[other]))

    def _check_keys(self) -> None:
        frozen = {key: layer.weight for key, layer in self._layers().items() if isinstance(layer, InferenceLayer)}
        own, wanted = self.tensors | frozen, self.skeleton.state_dict()
        problems = [f"it has no {key}" for key in wanted if key not in own]
        problems += [f"it also has {key}" for key in self.tensors if key not in wanted]
        problems += [
            f"{key} is {tuple(whole_shape(own[key]))}, not {tuple(like.shape)}"
            for key, like in wanted.items()
            if key in own and whole_shape(own[key]) != like.shape
        ]
        if problems:
            raise ValueError(
                f"this is not the model that transformers would build from its config: {'; '.join(problems[:3])}. "
                "Merge or remove what was added, or correct the config"
            )
