"""`load_quantized`: a float8 checkpoint as a model with frozen layers.

transformers builds the model and loads the high-precision tensors. In place of each float8 weight it gets a blank
without memory, and that layer is then frozen around the file's bytes.
"""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import accelerate as placement
from transformers.utils.hub import cached_file

from fp8func.hf import experts, folders
from fp8func.hf.extras import ATTRIBUTE, Extras
from fp8func.hf.files import HUB_OPTIONS, Files, opened
from fp8func.hf.names import Stored, locate, module_of, skeleton, without_zero3
from fp8func.hf.schemes import INPUT_SCALE, Scheme, read_config
from fp8func.nn.convert import convert, to_inference
from fp8func.nn.experts import form_of, is_experts, weight_names
from fp8func.nn.frozen_holder import weights_as_bytes
from fp8func.ops import Float8
from fp8func.recipe import TENSOR

_FLOATS = ("F32", "BF16", "F16", "F64")
_SCALES = ("weight_scale", "weight_scale_inv", INPUT_SCALE)
_REFUSED = (
    "config", "quantization_config", "state_dict", "key_mapping", "variant", "gguf_file", "output_loading_info",
    "ignore_mismatched_sizes", "distributed_config", "tp_plan", "offload_folder",
)  # fmt: skip


def _model_class(config: Any, options: dict[str, Any]) -> Any:
    """The class that the checkpoint was saved from; or, if that was a user's own, the language model of its type."""
    if options.get("trust_remote_code") and "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        with without_zero3(), torch.device("meta"):
            return type(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True))
    for name in config.architectures or ():
        if (cls := getattr(transformers, name, None)) is not None:
            return cls
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    raise ValueError(f"transformers has no class for architectures={config.architectures}; try trust_remote_code=True")


def _dtype(asked: Any, config: Any) -> torch.dtype:
    dtype = (config.dtype or torch.bfloat16) if asked in (None, "auto") else asked
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise ValueError(f"dtype is that of the activations and the other weights, such as bfloat16; got {dtype!r}")
    return dtype


def _weights(module: nn.Module, name: str) -> list[str]:
    return [f"{name}.{entry}" for entry in (weight_names(module) if is_experts(module) else ["weight"])]


class Checkpoint:
    """Sorts the files' keys into float8 layers and the rest, and checks the layers from the headers alone."""

    def __init__(self, files: Files, scheme: Scheme, model: Any) -> None:
        self.files, self.scheme, self.model, self.expected = files, scheme, model, model.state_dict()
        scales = {key for key in files.holders if key.rpartition(".")[2] in _SCALES}
        stored = locate(model, files.holders.keys() - scales)
        self.quantized: dict[str, Stored] = {}
        self.plain: list[str] = []
        # keys that the model has no place for; transformers decides whether to warn of them
        self.unused: list[str] = []
        for name, own in stored.items():
            if name not in self.expected:
                self.unused += own.keys
            elif any(files.dtype(key).startswith("F8") or self._scale(key) in scales for key in own.keys):
                self._check(name, own)
                self.quantized[name] = own
            else:
                self.plain += own.keys
        self._check_strays(scales)
        used = {module_of(key) for name, own in stored.items() if name in self.expected for key in own.keys}
        self.extra = self.unused + [key for key in sorted(scales) if module_of(key) not in used]
        self.modules = list(dict.fromkeys(map(module_of, self.quantized)))
        for name in self.modules:
            if plain := [key for key in _weights(model.get_submodule(name), name) if key not in self.quantized]:
                raise ValueError(
                    f"the checkpoint has no float8 weights for {plain[0]}, but for others of these experts"
                )

    def _scale(self, key: str) -> str | None:
        return f"{module_of(key)}.{self.scheme.scale}" if key.endswith(".weight") else None

    def _companions(self, key: str) -> dict[str, tuple[int, ...]]:
        """The scales that a weight must have, and their shapes."""
        shapes = {self.scheme.scale: self.scheme.scale_shape(self.files.shape(key))}
        shapes |= {INPUT_SCALE: (1,)} if self.scheme.has_input_scale else {}
        return {f"{module_of(key)}.{entry}": shape for entry, shape in shapes.items()}

    def _check(self, name: str, stored: Stored) -> None:
        module = self.model.get_submodule(module_of(name))
        shape = tuple(self.expected[name].shape)
        if stored.how == "experts" and is_experts(module) and not form_of(module).is_transposed:
            parts = 2 if name.endswith("gate_up_proj") else 1
            if len(stored.keys) != shape[0] * parts:
                raise ValueError(f"the checkpoint does not have {shape[0]} experts for {name}; it is incomplete")
            shape = (shape[1] // parts, shape[2])
        elif not (stored.how == "whole" and name.endswith(".weight") and type(module).forward is nn.Linear.forward):
            raise ValueError(
                f"{stored.keys[0]} is quantized, but in {type(module).__name__} it is not one expert or an ordinary "
                "linear layer's whole weight, so load_quantized cannot read it; start from the high-precision model"
            )
        for key in stored.keys:
            self._check_matrix(key, shape)

    def _check_matrix(self, key: str, shape: tuple[int, ...]) -> None:
        files = self.files
        if (files.dtype(key), files.shape(key)) != ("F8_E4M3", shape):
            raise ValueError(f"{key} is {files.dtype(key)} {files.shape(key)}, but should be F8_E4M3 {shape}")
        for scale, wanted in self._companions(key).items():
            if scale not in files.holders:
                raise ValueError(f"the checkpoint has no {scale}, without which {key} means nothing; it is incomplete")
            if (files.shape(scale) or (1,)) != wanted or files.dtype(scale) not in (*_FLOATS, "F8_E8M0"):
                raise ValueError(
                    f"{scale} is {files.dtype(scale)} {files.shape(scale)}, but a {shape} weight in the scheme "
                    f"{self.scheme.name!r} needs floats of shape {wanted}"
                )

    def _check_strays(self, scales: set[str]) -> None:
        """Raise if a layer has a tensor that the scheme lacks, such as a zero point, which would change its meaning."""
        weights = [key for own in self.quantized.values() for key in own.keys]
        known = {scale for key in weights for scale in self._companions(key)}
        layers = set(map(module_of, weights))
        strays = [key for key in self.unused if module_of(key) in layers]
        layers.update(map(module_of, self.plain))
        if strays := strays + [key for key in sorted(scales - known) if module_of(key) in layers]:
            raise ValueError(f"the checkpoint has {strays[0]}, which the scheme {self.scheme.name!r} has no use for")

    def for_transformers(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors for `from_pretrained`: those in high precision, and a blank without memory for each other."""
        blank = torch.zeros((), dtype=dtype, device="cpu")
        tensors = {key: blank.expand(self.files.shape(key)) for key in self.unused}
        tensors |= {name: blank.expand(self.expected[name].shape) for name in self.quantized}
        return tensors | {key: self.files.read(key) for key in self.plain}

    def read_scale(self, key: str) -> Tensor:
        scale = self.files.read(key).float()
        if not ((scale >= 0) & scale.isfinite()).all():
            raise ValueError(f"{key} has values that are negative or not finite; the checkpoint is damaged")
        return scale.reshape(()) if self.scheme.rule.block == TENSOR else scale

    def read_cast(self, key: str) -> Float8:
        return Float8(self.files.read(key), self.read_scale(f"{module_of(key)}.{self.scheme.scale}"))

    def fill(self, module: Any, name: str) -> None:
        """Freeze a linear layer, or a module of experts, around the weights that are stored for it."""
        scheme, weights = self.scheme, _weights(module, name)
        stored = [self.quantized[key].keys for key in weights]
        for entry in (key.rpartition(".")[2] for key in weights):
            setattr(module, entry, nn.Parameter(torch.empty_like(getattr(module, entry), device="meta")))
        if is_experts(module):
            recipe = experts.loaded_recipe(scheme, module.has_gate, self.files.shape(stored[0][0])[0])
            to_inference(convert(module, recipe, experts=True))
            for stack, keys in zip(module.fp8_stacks, stored, strict=True):
                stack.fp8_allocate()
                experts.put(map(self.read_cast, keys), len(keys), scheme, stack.fp8_cast(), recipe.rules[1].block)
                stack.fp8_scheme = scheme.name
            return
        to_inference(convert(module, scheme.loaded)).fp8_allocate()
        key = stored[0][0]
        module.fp8_set_cast(self.read_cast(key))
        module.fp8_scheme = scheme.name  # the layer can always be saved in this scheme again
        if scheme.has_input_scale:
            module.fp8_input_scale.copy_(self.read_scale(f"{module_of(key)}.{INPUT_SCALE}"))
            module.fp8_input_initialized.fill_(True)


def _settings(config: Any, name: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's `quantization_config`; None if it has float8 weights without one, as ModelOpt's have."""
    for holder in (config, config.get_text_config(decoder=True)):
        if settings := getattr(holder, "quantization_config", None):
            return settings
    with contextlib.suppress(OSError):
        if cached_file(name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub):
            return None
    # The weights are read only to choose the error message, which is not worth a download.
    on_disk = hub | {"local_files_only": True, "force_download": False}
    with contextlib.suppress(OSError), opened(name, on_disk) as files:
        if files.has_float8():
            return None
    raise ValueError(
        "load_quantized cannot read a checkpoint without a quantization_config; load this one with transformers' "
        "from_pretrained, and call fp8func.convert and fp8func.to_inference"
    )


def _build(checkpoint: Checkpoint, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    blank = checkpoint.model
    config, tensors = blank.config, checkpoint.for_transformers(dtype)
    if checkpoint.quantized.keys() & blank.get_expanded_tied_weights_keys(all_submodels=True).keys():
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    options = options | {"output_loading_info": True, "ignore_mismatched_sizes": True}  # both are checked below
    with without_zero3(), torch.device("cpu"):
        model, report = type(blank).from_pretrained(None, config=config, state_dict=tensors, dtype=dtype, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint has no {', '.join(missing[:3])}; it is incomplete, or from another model")
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{key} has shape {tuple(found)} in the checkpoint, but its config needs {tuple(wanted)}")
    return model


def _place(model: Any, device_map: Any, max_memory: Any) -> None:
    with weights_as_bytes(model):
        device_map = placement._get_device_map(model, device_map, max_memory, None)
    places = {str(device).partition(":")[0] for device in device_map.values()}
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError(f"a frozen float8 layer cannot be offloaded, and this device_map would: {device_map}")
    if len(set(device_map.values())) == 1:
        model.to(next(iter(device_map.values())))
    else:
        placement.accelerate_dispatch(model, None, device_map, None, None, False)


def load_quantized(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """A transformers model from a float8 checkpoint, with frozen layers as after `to_inference`.

    The layers hold the file's bytes and scales. The keywords are those of `from_pretrained`, such as `dtype`,
    `device_map`, `revision` and `attn_implementation`.

    >>> import tempfile, transformers
    >>> sizes = dict(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    >>> model = fp8func.convert(model, filter_fn=lambda module, name: name != "lm_head")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fp8func.hf.save_quantized(model, folder, scheme="channel")
    ...     load_quantized(folder)(torch.tensor([[1, 2, 3]])).logits.shape
    torch.Size([1, 3, 8])
    """
    if refused := [key for key in _REFUSED if key in kwargs]:
        raise TypeError(f"load_quantized does not take {refused[0]}; for that, use transformers' from_pretrained")
    name, hub = os.fspath(name_or_folder), {key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs}
    device_map = placement.check_and_set_device_map(kwargs.pop("device_map", None))
    asked = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
    max_memory = kwargs.pop("max_memory", None)
    kernels = {key: kwargs.pop(key) for key in ("attn_implementation", "experts_implementation") if key in kwargs}
    folders.check_finished(Path(name, hub.get("subfolder") or ""))
    config, options = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **hub, **kwargs)
    settings = _settings(config, name, hub)
    scheme = read_config(settings)
    dtype, cls = _dtype(asked, config), _model_class(config, kwargs)
    options = {key: value for key, value in options.items() if key in kwargs}
    with opened(name, hub) as files:
        checkpoint = Checkpoint(files, scheme, skeleton(cls, config, dtype))
        model = _build(checkpoint, dtype, {"attn_implementation": None} | options | kernels)
        for path in checkpoint.modules:
            checkpoint.fill(model.get_submodule(path), path)
        setattr(model, ATTRIBUTE, Extras({key: files.read(key) for key in checkpoint.extra}, settings or {}))
    if checkpoint.modules:
        to_inference(model)  # for its warnings, which concern the whole model
    else:
        warnings.warn(f"{name} has no float8 weight, so this model has no frozen layer", stacklevel=2)
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate():
        with contextlib.suppress(OSError):  # a checkpoint need not have one
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    if device_map is not None:
        _place(model, device_map, max_memory)
    return model
