"""vLLM's own loader, on the CPU, must get exactly the weights that were saved.

The first run installs vLLM in pytest's cache. FP8FUNC_VLLM_PYTHON can name a Python that has it already.
"""

import copy
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import fp8func
from fp8func import Dynamic, Recipe, Static, hf
from tests.hf.architectures import ARCHITECTURES, save_as_published, tiny
from tests.hf.vllm_environment import python_with_vllm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# The options of `convert`, and the schemes. Converting a part shows whether vLLM finds the rest among the ignored.
CONVERSIONS = {
    "all": ({"experts": True}, ("block", "channel")),
    "dense": ({}, ("block", "channel", "tensor")),
    "part": (
        {"experts": True, "filter_fn": lambda _, name: ".0." not in name and not name.endswith(("k_proj", "key"))},
        ("block", "channel"),
    ),
}
# Their Mamba layers and latent attention have sizes that are no multiple of 128.
RAGGED = ("FalconH1ForCausalLM", "GraniteMoeHybridForCausalLM", "Zamba2ForCausalLM", "MiniCPM3ForCausalLM")
# from_pretrained renames these checkpoints' tensors, when it loads them as these classes.
RELOADED = {
    "Gemma3ForConditionalGeneration": "Gemma3ForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeForCausalLM",
}
BLOCKWISE = {
    "blockwise": Recipe.blockwise(),
    "powers of two": Recipe.blockwise(weight=Dynamic(granularity=(128, 128), power_of_two=True)),
    "cast anew": Recipe.delayed(),
}


def save_each_way(model, folder):
    save_as_published(model, folder / "plain")
    for conversion, (options, schemes) in CONVERSIONS.items():
        converted = fp8func.convert(copy.deepcopy(model), Recipe(input=Static(amax=8.0)), **options)
        for scheme in schemes:
            if scheme != "block" or type(model).__name__ not in RAGGED:
                hf.save_quantized(converted, folder / f"{conversion}-{scheme}", scheme=scheme)


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    """What vLLM made of each checkpoint, by its model and its name. vLLM starts slowly, so one process reads all."""
    import transformers

    python = os.environ.get("FP8FUNC_VLLM_PYTHON") or python_with_vllm(request.config.cache.mkdir("vllm"))
    root = tmp_path_factory.mktemp("vllm")
    for name, options in ARCHITECTURES.items():
        save_each_way(tiny(name, **options), root / name)
    for name, cls in RELOADED.items():
        save_each_way(getattr(transformers, cls).from_pretrained(root / name / "plain"), root / f"{cls} from {name}")
    save_as_published(model := tiny("LlamaForCausalLM"), root / "recipes" / "plain")
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    for name, recipe in BLOCKWISE.items():
        hf.save_quantized(fp8func.convert(model, recipe), root / "recipes" / name)

    jobs = {str(own / "plain"): [str(each) for each in own.iterdir() if each.name != "plain"] for own in root.iterdir()}
    (root / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("in_vllm.py")
    subprocess.run([python, "-I", script, root / "jobs.json", root / "results.json"], check=True)
    results = {}
    for folder, result in json.loads((root / "results.json").read_text()).items():
        results.setdefault(Path(folder).parent.name, {})[Path(folder).name] = result
    return results


@pytest.mark.parametrize("name", [*ARCHITECTURES, *(f"{cls} from {name}" for name, cls in RELOADED.items())])
def test_vllm_gets_the_weights(loaded, name):
    faults = {way: result.get("error") or result["wrong"] or result["recast"] for way, result in loaded[name].items()}
    assert len(faults) >= 4 and not any(faults.values()), faults
    for way, result in loaded[name].items():
        if not way.startswith("part"):
            assert bool(result["float8"]) == (name != "GPT2LMHeadModel"), way


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if "Moe" in name or name == "Gemma4ForCausalLM"])
def test_converted_experts_arrive_in_float8(loaded, name):
    for way, result in loaded[name].items():
        assert any(key.endswith("w13_weight") for key in result["float8"]) != way.startswith("dense"), way


def test_only_power_of_two_scales_survive_its_second_cast_of_blocks(loaded):
    recast = {name: len(result["recast"]) for name, result in loaded["recipes"].items()}
    assert recast == {"blockwise": 8, "powers of two": 0, "cast anew": 0}
