"""How a model's tensors are named in a checkpoint. transformers renames some, and stores experts one by one."""

import contextlib
import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations import deepspeed

_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.weight")


@contextlib.contextmanager
def without_zero3() -> Iterator[None]:
    """Hide the ZeRO-3 config in this context. While one exists, transformers partitions each model that it builds."""
    if not deepspeed.is_deepspeed_zero3_enabled():
        yield
        return
    config = deepspeed._hf_deepspeed_config_weak_ref()
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed.set_hf_deepspeed_config(config)


def skeleton(cls: Any, config: Any, dtype: torch.dtype) -> Any:
    """The model that transformers builds before it loads a checkpoint, on the meta device."""
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config(decoder=True)):
        for name in ("quantization_config", "distributed_config"):
            vars(each).pop(name, None)
    with without_zero3(), torch.device("meta"):
        return cls._from_config(config, dtype=dtype, attn_implementation="eager")


def keep_prefixes(blank: Any, model: Any) -> None:
    """Let `as_saved` put back the prefixes that transformers took from a checkpoint's names when it loaded `model`.

    The prefix of a CLIP-like tower always comes back, since vLLM reads such a tower under no other names.
    """

    def identity(transform: Any) -> tuple[Any, ...]:
        return transform.scope_prefix, *transform.source_patterns

    def is_kept(transform: Any) -> bool:
        if not isinstance(transform, loading.PrefixChange) or identity(transform) in used:
            return True
        tower = transform.scope_prefix
        return transform.prefix_to_remove == "vision_model" and bool(tower) and not tower.endswith("vision_model")

    used = set(map(identity, getattr(model, "_weight_conversions", None) or ()))
    blank._weight_conversions = list(filter(is_kept, get_model_conversion_mapping(blank, add_legacy=False)))


class Stored(NamedTuple):
    """The keys under which one of a model's tensors is stored."""

    keys: list[str]
    # "whole": just renamed. "experts": cut into equal matrices, expert by expert and then from the top.
    # "rearranged": anything else that transformers does while it loads, which may involve other tensors.
    how: str


def _stacks(converter: Any) -> bool:
    """Whether a converter only stacks the experts' matrices, and perhaps joins gate and up."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])


def one_by_one(stack: str, count: int) -> list[str]:
    """The keys of a stack's matrices, for a model whose experts transformers stores only as stacks."""
    module, _, name = stack.rpartition(".")
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    return [f"{module}.{expert}.{part}.weight" for expert in range(count) for part in parts]


def _stack_for(key: str) -> str | None:
    """The inverse of `one_by_one`."""
    match = _ONE_EXPERT.fullmatch(key)
    return match and f"{match[1]}.{'down_proj' if match[2] == 'down_proj' else 'gate_up_proj'}"


def locate(model: Any, keys: Iterable[str]) -> dict[str, Stored]:
    """A checkpoint's keys, by the tensor that transformers would load them into, which the model may lack."""
    transforms, expected = get_model_conversion_mapping(model), model.state_dict()
    renamings: list[Any] = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters: list[Any] = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    owners = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, dict[str | None, list[str]]] = {}
    unstacked: dict[str, list[str]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if name not in expected and (stack := _stack_for(name)) and stack in expected:
            unstacked.setdefault(stack, []).append(key)  # "gate_proj" sorts before "up_proj"
        else:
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

    located = {name: stored(parts) for name, parts in found.items()}
    return located | {name: Stored(own, "experts") for name, own in unstacked.items()}


def split_weights(model: Any) -> list[str]:
    """The patterns of the stored `.weight` tensors that transformers cuts into several when it loads this model."""
    return [
        each.source_patterns[0]
        for each in get_model_conversion_mapping(model)
        if isinstance(each, loading.WeightConverter)
        and len(each.source_patterns) == 1 < len(each.target_patterns)
        and each.source_patterns[0].endswith(".weight")
    ]


def as_saved(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's tensors, as `save_pretrained` would write them."""
    return loading.revert_weight_conversion(model, tensors)


def experts_of(key: str) -> str | None:
    """The module of experts that a stored tensor belongs to, if any."""
    parent, found, _ = key.rpartition(".experts.")
    return f"{parent}.experts" if found else None


def module_of(key: str) -> str:
    return key.rpartition(".")[0]
