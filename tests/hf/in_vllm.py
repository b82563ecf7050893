"""Run by the Python that has vLLM: `in_vllm.py JOBS RESULTS`, both JSON files. It imports nothing of ours.

A job is a high-precision folder and some float8 folders that stand for exactly the same weights. vLLM builds its own
model for each and loads it, on the CPU. No kernel is chosen and no forward pass runs.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

SCRATCH = tempfile.TemporaryDirectory()
os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CACHE_ROOT": SCRATCH.name,
    "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "CUDA_VISIBLE_DEVICES": "",
}  # fmt: skip

import torch  # noqa: E402
import vllm.config  # noqa: E402
import vllm.distributed  # noqa: E402

LAYERS = "vllm.model_executor.layers"
COMPRESSED = f"{LAYERS}.quantization.compressed_tensors"


def without_a_gpu():
    """Patches that answer vLLM's questions about the hardware. None touches how it names or loads weights."""
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
    from vllm.platforms import current_platform

    float8_experts = Fp8MoeBackend.TRITON, TritonExperts
    plain_experts = UnquantizedMoeBackend.TRITON, TritonExperts
    answers = {
        f"{LAYERS}.fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend": plain_experts,
        f"{LAYERS}.quantization.fp8.select_fp8_moe_backend": float8_experts,
        f"{LAYERS}.quantization.fp8.init_fp8_linear_kernel": mock.MagicMock(),
        f"{COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8.select_fp8_moe_backend": float8_experts,
        f"{COMPRESSED}.schemes.compressed_tensors_w8a8_fp8.init_fp8_linear_kernel": mock.MagicMock(),
        f"{COMPRESSED}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported": True,
    }
    yield mock.patch.object(type(current_platform), "check_and_update_config")
    yield mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    yield from (mock.patch(name, return_value=answer) for name, answer in answers.items())
    yield from (mock.patch.object(torch.ops._C, f"gelu_{kind}", create=True) for kind in ("new", "fast", "quick"))


def load(folder):
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = vllm.config.VllmConfig(
        model_config=vllm.config.ModelConfig(
            folder, dtype="bfloat16", max_model_len=32, skip_tokenizer_init=True, enforce_eager=True
        ),
        load_config=vllm.config.LoadConfig(use_tqdm_on_load=False),
        compilation_config=vllm.config.CompilationConfig(mode=0),
    )
    with vllm.config.set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            vllm.distributed.init_distributed_environment(1, 0, f"file://{SCRATCH.name}/ranks", 0, "gloo")
        vllm.distributed.destroy_model_parallel()
        vllm.distributed.initialize_model_parallel()
        model = initialize_model(config)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data.fill_(torch.nan)  # which stays wherever the loader writes nothing
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def scale_of(module, name):
    return getattr(module, f"{name}_scale_inv" if hasattr(module, f"{name}_scale_inv") else f"{name}_scale").data


def dequantized(module, name):
    data, scale = getattr(module, name).data.float(), scale_of(module, name)
    if scale.ndim == 1:  # merged layers, with one scale each
        return torch.cat([part * own for part, own in zip(data.split(module.logical_widths), scale, strict=True)])
    if getattr(module, "weight_block_size", None):
        scale = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : data.shape[-2], : data.shape[-1]]
    return data * scale


def weights(model):
    """The values that the model's parameters stand for, and the names of those in float8."""
    values, float8 = {}, []
    for key, parameter in model.named_parameters():
        path, _, name = key.rpartition(".")
        if parameter.dtype == torch.float8_e4m3fn:
            values[key] = dequantized(model.get_submodule(path), name)
            float8.append(key)
        else:
            values[key] = parameter.data.float()
    return values, float8


def is_changed_by_second_cast(model, key):
    """Whether vLLM's cast of block weights to power-of-two scales, on Hopper and Blackwell, changes their values."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    if not getattr(module, "weight_block_size", None):
        return False
    before = dequantized(module, name)
    requant_weight_ue8m0_inplace(getattr(module, name).data, scale_of(module, name))
    return not torch.equal(dequantized(module, name), before)


def is_same(a, b):
    return a is not None and a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def compare(folder, wanted):
    model = load(folder)
    values, float8 = weights(model)
    wrong = [key for key in wanted if not is_same(values.get(key), wanted[key])]
    wrong += [key for key in values if key.endswith("input_scale") and not (values[key] > 0).all()]
    return {"wrong": wrong, "float8": float8, "recast": [k for k in float8 if is_changed_by_second_cast(model, k)]}


def run(plain, folders):
    try:
        wanted, _ = weights(load(plain))
    except Exception as error:
        return {folder: {"error": f"in high precision: {error!r}"} for folder in folders}
    results = {}
    for folder in folders:
        try:
            results[folder] = compare(folder, wanted)
        except Exception as error:
            results[folder] = {"error": repr(error)}
    return results


if __name__ == "__main__":
    jobs, results = json.loads(Path(sys.argv[1]).read_text()), {}
    with contextlib.ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for patch in without_a_gpu():
            stack.enter_context(patch)
        for plain, folders in jobs.items():
            results |= run(plain, folders)
            Path(sys.argv[2]).write_text(json.dumps(results))
