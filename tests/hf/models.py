"""Tiny models, and float8 checkpoints written and read by plain torch code, as the references."""

import copy
import json

import pytest
import safetensors.torch
import torch

import fp8func
from tests.fusion.models import batch, body, build

SCHEMES = ["block", "channel", "tensor"]
SCALE = {"block": "weight_scale_inv", "channel": "weight_scale", "tensor": "weight_scale"}
Q = "model.layers.0.self_attn.q_proj"


def llama(**options):
    """Its MLP has several blocks of scales. Its queries, keys and values are whole blocks, as vLLM needs them."""
    return build("llama", **{"num_hidden_layers": 1, "intermediate_size": 256, "head_dim": 64} | options).eval()


def trained(model, recipe=None, filter_fn=body, **options):
    """Converted, and with a state from one step."""
    fp8func.convert(model, recipe, filter_fn=filter_fn, **options)
    model(**batch(device=model.device)).loss.backward()
    model.zero_grad()
    fp8func.update_model(model)
    return model


@torch.no_grad()
def logits(model):
    return model(batch(device=model.device)["input_ids"]).logits.float()


def read(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in safetensors.torch.load_file(file).items()}


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else contents(path) for path in folder.iterdir()}


def values(data, scale):
    """What a stored weight stands for. A scale covers 128 elements of an axis, unless it covers one or all."""
    scale = scale.float().reshape(scale.shape if scale.ndim == 2 else (1, 1))
    for axis in (0, 1):
        if scale.shape[axis] not in (1, data.shape[axis]):
            scale = scale.index_select(axis, torch.arange(data.shape[axis], device=data.device) // 128)
    return data.float() * scale


def by_transformers(folder, **options):
    import transformers

    if quantization_config(folder)["quant_method"] == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    elif torch.cuda.is_available():  # its kernels would come from the hub
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def publish(model, folder, scale_dtype=torch.float32, shard="1GB"):
    """Write a model as DeepSeek and Qwen publish theirs. Returns the tensors, and the model that they stand for."""
    model.save_pretrained(folder / "plain")
    plain, tensors = read(folder / "plain"), {}
    for key, weight in plain.items():
        tensors[key] = weight
        if "_proj" in key and key.endswith(".weight") and weight.ndim == 2:
            rows = [[part.abs().max() / 448 for part in band.split(128, 1)] for band in weight.float().split(128)]
            scale = tensors[key + "_scale_inv"] = torch.tensor(rows).to(scale_dtype)
            tensors[key] = (weight / values(torch.ones_like(weight), scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
            plain[key] = values(tensors[key], scale).to(weight.dtype)
    safetensors.torch.save_file(plain, folder / "plain" / "model.safetensors", {"format": "pt"})
    twin = copy.deepcopy(model)
    twin.config.quantization_config = {
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    }  # fmt: skip
    twin.save_pretrained(folder, state_dict=dict(tensors), max_shard_size=shard, save_original_format=False)
    return tensors, type(model).from_pretrained(folder / "plain")
