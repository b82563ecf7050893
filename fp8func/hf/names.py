"""How a model's tensors are named in a checkpoint. transformers renames some, and stores experts one by one."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping


def skeleton(cls: Any, config: Any, dtype: torch.dtype) -> Any:
    """The model that transformers builds before it loads a checkpoint, on the meta device."""
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config(decoder=True)):
        for name in ("quantization_config", "distributed_config"):
            vars(each).pop(name, None)
    with torch.device("meta"):
        return cls._from_config(config, dtype=dtype, attn_implementation="eager")


class Stored(NamedTuple):
    """The keys under which one of a model's tensors is stored."""

    keys: list[str]
    # "whole": just renamed. "experts": cut into equal matrices, expert by expert and then from the top.
    # "rearranged": anything else that transformers does while it loads, which may involve other tensors.
    how: str


def _stacks(converter: Any) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])


def locate(model: Any, keys: Iterable[str]) -> dict[str, Stored]:
    """A checkpoint's keys, by the tensor that transformers would load them into, which the model may lack."""
    transforms, expected = get_model_conversion_mapping(model), model.state_dict()
    renamings: list[Any] = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters: list[Any] = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    owners = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, dict[str | None, list[str]]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        found.setdefault(name, {}).setdefault(pattern, []).append(key)

    def stored(parts: dict[str | None, list[str]]) -> Stored:
        every = [key for own in parts.values() for key in own]
        if None in parts:
            return Stored(every, "whole" if len(every) == 1 else "rearranged")
        if not _stacks(converter := owners[next(iter(parts))]):
            return Stored(every, "rearranged")
        columns = [parts.get(pattern, []) for pattern in converter.source_patterns]
        if len(set(map(len, columns))) > 1:
            raise ValueError(f"the checkpoint lacks some weights of the experts beside {every[0]}; it is incomplete")
        return Stored([key for row in zip(*columns, strict=True) for key in row], "experts")

    return {name: stored(parts) for name, parts in found.items()}


def as_saved(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's tensors, as `save_pretrained` would write them."""
    return loading.revert_weight_conversion(model, tensors)


def module_of(key: str) -> str:
    return key.rpartition(".")[0]
