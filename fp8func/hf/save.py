"""`save_quantized`: a checkpoint that transformers and the inference servers read."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from fp8func.hf import folders, vllm
from fp8func.hf.export import Export
from fp8func.hf.extras import ATTRIBUTE, Extras, high_precision_modules
from fp8func.hf.layout import Layout
from fp8func.hf.names import module_of, split_weights
from fp8func.hf.schemes import BLOCK, CHANNEL, as_scheme, write_config
from fp8func.hf.source import Source


def _obstacle(layout: Layout) -> str | None:
    """Why the scheme cannot hold the model, or None. In each of these cases a loader would fail or compute wrongly."""
    for key in layout.float8:
        if (shape := layout.ragged(key)) and not layout.is_as_loaded(key):
            return f"{module_of(key)} is {shape}, and transformers misreads sizes that are no multiple of 128"
    replaced: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION  # such as Llama 4's experts
    for name, module in layout.model.named_modules():
        if layout.scheme.method in replaced.get(type(module).__name__, {}).get("quantization_methods", ()):
            return f"transformers would look for other weights than {name} has, and fill it at random"
    for key in layout.float8:
        if layout.scheme.has_input_scale and layout.how(key) == "experts":
            return f"transformers has no place for the input scales of {module_of(key)}"
    if layout.scheme.has_input_scale and layout.model_type in vllm.NO_INPUT_SCALES:
        return "vLLM has no place for its input scales"
    return None


def _check(layout: Layout) -> None:
    if layout.model_type in vllm.NO_IGNORING:
        decoder, float8 = set(layout.model.get_decoder().modules()), layout.float8
        for name in layout.linears:
            if layout.model.get_submodule(name) in decoder and f"{name}.weight" not in float8:
                raise ValueError(
                    f"vLLM would read {name} as float8, which it is not; convert all of this architecture's language "
                    'model but its head, and pass scheme="channel"'
                )
    if obstacle := _obstacle(layout):
        others = [each.name for each in (CHANNEL, BLOCK) if not _obstacle(Layout(layout.source, each))]
        fix = "pass " + " or ".join(f'scheme="{name}"' for name in others)
        if not others:
            fix = 'leave out the layers whose sizes are no multiple of 128, and pass scheme="block"'
        raise ValueError(f'scheme="{layout.scheme.name}" cannot hold this model: {obstacle}; {fix}')


def _notes(layout: Layout) -> list[str]:
    notes = layout.notes()
    if ragged := list(filter(layout.ragged, layout.float8)):
        notes.append(
            f"{module_of(ragged[0])} is saved as it was loaded, with a size that is not a multiple of 128. "
            "transformers misreads such a layer when it dequantizes, as it does without a GPU; hf.load_quantized "
            "reads it right"
        )
    if split := list(filter(layout.splits_a_block, layout.float8)):
        notes.append(
            f"{module_of(split[0])} is saved as it was loaded, in blocks that vLLM cannot merge; "
            'for vLLM, pass scheme="channel"'
        )
    if layout.unstacked:
        notes.append(
            f"{module_of(layout.unstacked[0])} and its like are saved one by one, as vLLM and hf.load_quantized read "
            "them. transformers' from_pretrained does not, and would give them random weights; for it, keep the "
            "experts in high precision: convert without experts=True, or give prepare a filter_fn that refuses them"
        )
    if patterns := split_weights(layout.model):
        example = patterns[0].replace("\\", "").lstrip(".")
        notes.append(
            "from_pretrained in transformers 5.27 raises on every float8 checkpoint of this architecture, because it "
            f"cuts weights such as {example} while it loads; read this one with hf.load_quantized"
        )
    return notes


def _experts_pattern(name: str, layout: Layout) -> str:
    """A pattern for `ignore` that matches every expert in a module.

    vLLM asks about each expert by itself, under a prefix that need not be the checkpoint's.
    """
    match = re.search(r"\.\w+\.\d+\..*", name)  # from ".layers.0" on
    if match and not any(module_of(key).endswith(match[0]) for key in layout.float8):
        return f"re:.*{re.escape(match[0])}(\\..*)?$"
    return f"re:{re.escape(name)}(\\..*)?$"


def _config(layout: Layout, extra_tensors: dict[str, Tensor]) -> dict[str, Any]:
    layers, experts = layout.ignored()
    extra_layers, extra_experts = high_precision_modules(extra_tensors)
    layers, experts = layers + extra_layers, experts + extra_experts
    for_vllm = vllm.aliases(layout.model.config, layers) + experts
    if layout.scheme.method != BLOCK.method:
        for_vllm += [_experts_pattern(name, layout) for name in experts]
    return write_config(layout.scheme, layers + experts, for_vllm)


def _is_writer() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def _by_the_writer(action: Callable[[], Any], everyone_waits: bool) -> None:
    """Run `action` on rank 0. With `everyone_waits`, its error is raised on all ranks, so that none of them hangs."""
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


def _write(export: Export, tensors: dict[str, Tensor], folder: Path) -> list[str]:
    """Write the checkpoint, and return the warnings for the user."""
    extras: Extras = getattr(export.source.model, ATTRIBUTE, Extras({}, {}))
    extra_tensors, tensor_notes = extras.tensors_for(export.scheme)
    tensors = extra_tensors | tensors
    config, setting_notes = extras.added_to(_config(export.layout, extra_tensors), tensors)
    model = export.source.skeleton
    model.config.quantization_config = config
    if model.can_generate():
        model.generation_config = export.source.model.generation_config

    def write(draft: Path) -> None:
        model.save_pretrained(draft, state_dict=tensors, save_original_format=False)

    return tensor_notes + setting_notes + folders.replace(folder, write, keep=bool(tensor_notes))


def save_quantized(model: nn.Module, folder: str | os.PathLike[str], *, scheme: str = "block") -> None:
    """Write a converted transformers model as a float8 checkpoint for serving. The model is left as it is.

    `"block"` is the `fp8` method with 128x128 scales; `"channel"` and `"tensor"` are compressed-tensors' FP8_DYNAMIC
    and FP8. Layers that servers read only in high precision are saved so, with a warning. A float8 checkpoint in
    `folder` is replaced once the new one is complete, and any other moves to the subfolder `original`. Rank 0
    writes; under FSDP2 and ZeRO-3 every rank must call this.

    >>> import tempfile, transformers
    >>> sizes = dict(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    >>> model = fp8func.convert(model, filter_fn=lambda module, name: name != "lm_head")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_quantized(model, folder, scheme="channel")
    ...     transformers.AutoConfig.from_pretrained(folder).quantization_config["quant_method"]
    'compressed-tensors'
    """
    folder, wanted = Path(folder), as_scheme(scheme)
    export = Export(Source(model), wanted)
    _check(export.layout)
    sharded, notes = export.source.is_sharded, _notes(export.layout)
    _by_the_writer(lambda: folders.check(folder), sharded)
    if sharded or _is_writer():
        tensors = {name: tensor.cpu() for name, tensor in export if _is_writer()}
        _by_the_writer(lambda: notes.extend(_write(export, tensors, folder)), sharded)
    for note in notes:
        warnings.warn(note, stacklevel=2)
