"""LoRA on a frozen float8 base: peft's adapters on unmodified transformers layers, with random weights."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8func
from fp8func import Recipe
from fp8func.cli.bench.harness import LLAMA, Bench, Entry, require, sample
from fp8func.cli.bench.report import Figure, Target, profiles

_CASE, _PEER = "llama-8b", "bf16"
_FULL = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}


class Base(NamedTuple):
    recipe: Recipe | None
    trained: bool = False  # it saw a step before it was frozen, and so can predict its inputs' scales
    fused: bool = False


_BASES = {
    _PEER: Base(None),
    "frozen": Base(Recipe.delayed(), trained=True),
    "frozen-fused": Base(Recipe.delayed(), trained=True, fused=True),
    "frozen-fused-fast": Base(Recipe.delayed(fast_accum=("output", "grad_input")), trained=True, fused=True),
    "untrained": Base(Recipe.delayed()),
    "rowwise": Base(Recipe.rowwise()),  # as `hf.load_quantized` gives for the scheme "channel"
    "blockwise": Base(Recipe.blockwise()),  # and for "block"
}
_TARGETED = ("frozen", "frozen-fused")


class Workload:
    """The layers, and a batch. There is no head, which no adapter or recipe would change."""

    def __init__(self, bench: Bench) -> None:
        import transformers

        full = bench.sizes == LLAMA
        sizes = _FULL | {"num_hidden_layers": 4} if full else _TINY | {"num_hidden_layers": 1}
        config = transformers.AutoConfig.for_model("llama", **sizes, vocab_size=16, use_cache=False)
        with torch.random.fork_rng(), bench.device:
            torch.manual_seed(0)
            self.model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
            self.x, self.grad = torch.randn(2, *(4, 2048) if full else (2, 16), config.hidden_size).bfloat16()
        self.bench = bench


class Tuning:
    """As under `Trainer(bf16=True)`: float32 adapters, and autocast."""

    def __init__(self, workload: Workload, base: Base, compiled: bool) -> None:
        import peft

        self.workload = workload
        self.model = model = copy.deepcopy(workload.model, {id(p): p for p in workload.model.parameters()})
        if base.recipe is not None:
            fp8func.convert(model, base.recipe)
            if base.trained:
                self.backward()
                fp8func.update_model(model)
            fp8func.to_inference(model)
        self.bytes = sum(tensor.nbytes for tensor in model.layers.state_dict().values())
        with torch.random.fork_rng():
            torch.manual_seed(0)
            config = peft.LoraConfig(r=16, target_modules=r".*_proj", init_lora_weights=False)
            peft.get_peft_model(model, config)  # in place
        self.adapters = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.adapters, lr=1e-7, fused=True)
        if base.fused:
            fp8func.fuse(model)
        for layer in model.layers if compiled else ():
            layer.compile(**workload.bench.compiler_options)

    def backward(self) -> Tensor:
        """The input needs a gradient, as it does for all layers but a model's first."""
        with torch.autocast(self.workload.bench.device.type, torch.bfloat16):
            y = self.model(inputs_embeds=self.workload.x.detach().requires_grad_()).last_hidden_state
        y.backward(self.workload.grad)
        return y.detach()

    def step(self) -> None:
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def results(self) -> list[Any]:
        """The output, and gradients from both ends of the model."""
        results = [self.backward(), self.adapters[0].grad, self.adapters[-1].grad]
        self.optimizer.zero_grad()
        return results


def lora(bench: Bench) -> Iterable[Figure]:
    """a step of 4 x 2048 tokens through 4 layers, each compiled, with rank 16 on every projection and fused AdamW"""
    require("the lora suite", "transformers", "peft")
    if not any([bench.wants(_CASE, name) for name in _BASES]):
        return
    workload = Workload(bench)

    def build(base: Base) -> Entry:
        tuning = Tuning(workload, base, bench.sizes == LLAMA or base == _BASES["frozen-fused"])  # one is a fair trial
        return Entry(tuning.step, tuning.results, model=tuning)

    def reference() -> list[Tensor]:
        return list(map(sample, Tuning(workload, _BASES[_PEER], compiled=False).results()))

    # Float8's error grows through the layers of a random model; a wrong gradient is off by 1 or more.
    outcome = bench.measure(_CASE, {name: partial(build, base) for name, base in _BASES.items()}, reference, 0.6)
    plain = sum(tensor.nbytes for tensor in workload.model.layers.state_dict().values())
    for name, entry in outcome.entries.items():
        speed, size = Target(1.25) if name in _TARGETED else None, None if name == _PEER else Target(0.52, True)
        yield Figure(_CASE, name, outcome.seconds[name] * 1e3, "ms")
        yield Figure(_CASE, name, outcome.speedup(name, _PEER), "x", speed, f"over {_PEER}")
        yield Figure(_CASE, name, entry.model.bytes / plain, "x", size, f"the base's bytes over {_PEER}'s")
        if bench.on_gpu and not bench.warm:
            yield Figure(_CASE, name, bench.peak(entry.step), "MiB", section="peak above weights and optimizer")
    yield from profiles(bench, outcome, [_PEER, *_TARGETED, "blockwise"], _CASE)
    bench.free()
