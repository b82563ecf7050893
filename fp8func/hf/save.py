"""`save_quantized`: a checkpoint that transformers and the inference servers read."""

import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module

from fp8func.hf import folders
from fp8func.hf.export import Export
from fp8func.hf.names import module_of
from fp8func.hf.schemes import BLOCK, write_config


def _ignored(export: Export) -> tuple[list[str], list[str]]:
    """The layers and the experts left in high precision, under the model's names and under the checkpoint's."""
    source, layers, experts = export.source, [], []
    for key, like in source.skeleton.state_dict().items():
        name = module_of(key)
        saved = export.stored[key].keys if key in export.stored else []
        if key in source.layers or isinstance(source.skeleton.get_submodule(name), nn.Embedding):
            continue
        if like.ndim == 3 and "experts" in name:
            experts += [name, *(each.rpartition(".experts.")[0] + ".experts" for each in saved[:1])]
        elif like.ndim == 2 and key.endswith(".weight"):  # routers too, which are linear layers to vLLM
            layers += [name, *map(module_of, saved)]
    return list(dict.fromkeys(layers)), list(dict.fromkeys(experts))


def _ragged(export: Export, key: str) -> str | None:
    """The shape of a weight's stored matrices, if transformers would take the wrong scales for them."""
    *experts, rows, columns = export.source.expected[key].shape
    own = rows * math.prod(experts) // len(export.stored[key].keys)
    straddles = own % 128 and own < rows and rows > 128  # it joins gate and up, and would share a block between them
    return f"{own} x {columns}" if straddles or any(n > 128 and n % 128 for n in (own, columns)) else None


def _check_blocks(export: Export, ignored: list[str]) -> None:
    """Each of these would make transformers compute with wrong weights, in silence."""
    source, inherited = export.source, []
    skipped = [*ignored, *(source.skeleton._keep_in_fp32_modules or ())]
    for key, layer in source.layers.items():
        if not should_convert_module(name := module_of(key), skipped):
            raise ValueError(
                f'with scheme="block", transformers would take {name} for a high-precision layer and drop its scales; '
                'leave it out with convert\'s filter_fn, or pass scheme="channel"'
            )
        if shape := _ragged(export, key):
            if getattr(layer, "fp8_scheme", None) != BLOCK.name:
                raise ValueError(
                    f'{name} is {shape}, and transformers misreads scheme="block" at such a size, which is no multiple '
                    'of 128; pass scheme="channel", or leave it out with convert\'s filter_fn'
                )
            inherited.append(name)
    if inherited:
        warnings.warn(
            f"{inherited[0]} is saved as it was loaded, with a size that is not a multiple of 128. transformers "
            "misreads such a layer when it dequantizes, as it does without a GPU; hf.load_quantized reads it right",
            stacklevel=3,
        )


def _check_replaced(export: Export, method: str) -> None:
    """For some methods transformers swaps a module for one with other weights, as it does Llama 4's experts."""
    replaced: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    for name, module in export.source.skeleton.named_modules():
        if method in replaced.get(type(module).__name__, {}).get("quantization_methods", ()):
            raise ValueError(
                f"with scheme={export.scheme.name!r}, transformers would look for other weights than {name} has, "
                'and fill it at random; pass scheme="block"'
            )


def _check_input_scales(export: Export) -> None:
    for key in export.input_scales:
        if export.how(key) == "experts":
            raise ValueError(
                f'transformers has no place for the input scales of {module_of(key)} in scheme="tensor"; '
                'pass scheme="channel" or "block", or convert without experts=True'
            )


def _warn_of_head(export: Export) -> None:
    head = export.source.skeleton.get_output_embeddings()
    for name in map(module_of, export.source.layers):
        if export.source.skeleton.get_submodule(name) is head:
            warnings.warn(
                f"{name} is saved in float8, and vLLM expects the head in high precision; "
                f"for that, call fp8func.revert(model.{name}) before saving",
                stacklevel=3,
            )


def _is_writer() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def _by_the_writer(action: Callable[[], Any], everyone_waits: bool) -> None:
    """Rank 0 acts. Ranks that wait for it learn how it ended, so that none is left behind in a collective."""
    outcome: list[str | None] = [None]
    try:
        if _is_writer():
            action()
    except Exception as error:
        outcome[0] = f"{type(error).__name__}: {error}"
        raise
    finally:
        if everyone_waits:
            dist.broadcast_object_list(outcome, src=0)
    if outcome[0] is not None:
        raise RuntimeError(f"save_quantized failed on rank 0 with {outcome[0]}")


def _write(export: Export, config: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    model = export.source.skeleton
    model.config.quantization_config = config
    if model.can_generate():
        model.generation_config = export.source.model.generation_config
    with folders.replacing(folder) as draft:
        model.save_pretrained(draft, state_dict=tensors, save_original_format=False)


def save_quantized(model: nn.Module, folder: str | os.PathLike[str], *, scheme: str = "block") -> None:
    """Write a converted transformers model as a float8 checkpoint for serving. The model is left as it is.

    `"block"` is the `fp8` method with 128x128 scales; `"channel"` and `"tensor"` are compressed-tensors' FP8_DYNAMIC
    and FP8. A checkpoint that is in `folder` is replaced only once the new one is complete. Rank 0 writes; under
    FSDP2 every rank must call this.
    """
    folder, export = Path(folder), Export(model, scheme)
    layers, experts = _ignored(export)
    if export.scheme is BLOCK:
        _check_blocks(export, layers + experts)
    sharded, config = export.source.is_sharded, write_config(export.scheme, layers, experts)
    _check_replaced(export, config["quant_method"])
    _check_input_scales(export)
    _warn_of_head(export)
    _by_the_writer(lambda: folders.check(folder), sharded)
    if sharded or _is_writer():
        tensors = {name: tensor.cpu() for name, tensor in export if _is_writer()}
        _by_the_writer(lambda: _write(export, config, tensors, folder), sharded)
