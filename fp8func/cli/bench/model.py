"""Whole training steps of unmodified transformers models, with random weights."""

import contextlib
import copy
import importlib.util
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fp8func
from fp8func.cli.bench.harness import LLAMA, Bench, Entry, Outcome, sample
from fp8func.cli.bench.problem import to_torchao
from fp8func.cli.bench.report import Figure, Target, profiles

_BF16, _PEER = "bf16-compiled", "torchao-compiled"
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_MODELS: dict[str, dict[str, Any]] = {
    "llama-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8},
    "qwen3-moe": {
        "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768,
        "num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
    },
}  # fmt: skip
_TINY = {
    "vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16,
    "num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 16, "num_experts": 8,
}  # fmt: skip
# KIND-MODE, and then "head" if that is in float8 too. The targets are multiples of the peer's speed.
_ENTRIES: dict[str, dict[str, float]] = {
    "bf16-eager": {},
    "liger-eager": {},
    _BF16: {},
    _PEER: {},
    "converted-eager": {},
    "converted-compiled": {"llama-1b": 1.00, "llama-8b": 1.02},
    "fused-eager": {"llama-1b": 1.00, "llama-8b": 1.00},
    "fused-eager-head": {"llama-1b": 1.08},
    "fused-compiled": {"llama-1b": 1.10, "llama-8b": 1.07},
    "fused-compiled-head": {"llama-1b": 1.20, "llama-8b": 1.20, "qwen3-moe": 1.20},
}


def with_liger(model: Any) -> Any:
    """Liger also replaces globals of the model's Python module. They hold only inside the context that this makes."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    scope = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(scope):
        before = dict(scope)
        _apply_liger_kernel_to_instance(model)
        changed = {name: value for name, value in scope.items() if before.get(name) is not value}
    return lambda: mock.patch.multiple(sys.modules[type(model).__module__], **changed)


class Workload:
    """One model's weights, optimizer and batch. All entries share them, or no GPU would hold them all."""

    def __init__(self, bench: Bench, options: dict[str, Any]) -> None:
        import transformers

        full = bench.sizes == LLAMA
        config = transformers.AutoConfig.for_model(**options if full else options | _TINY, use_cache=False)
        with torch.random.fork_rng(), bench.device:
            torch.manual_seed(0)
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            if "num_experts" in options:
                self.model.set_experts_implementation("grouped_mm")
            self.ids = torch.randint(config.vocab_size, (4, 2048) if full else (2, 16))
        # The rate is small so that every entry is timed on much the same weights, however many steps it takes.
        self.bench, self.optimizer = bench, torch.optim.AdamW(self.model.parameters(), lr=1e-7, fused=True)


class Training:
    def __init__(self, workload: Workload, name: str) -> None:
        (kind, mode, *head), bench = name.split("-"), workload.bench
        self.workload, self.has_state = workload, kind in ("converted", "fused")
        self.model = model = copy.deepcopy(workload.model, {id(p): p for p in workload.model.parameters()})
        self.context = with_liger(model) if kind == "liger" else contextlib.nullcontext
        if kind == "torchao":
            to_torchao(bench, model.model.layers)
        if self.has_state:
            fp8func.convert(model if head else model.model.layers, experts=True)
        if kind == "fused":
            fp8func.fuse(model)
        if mode == "compiled":
            model.loss_function = bench.compile(model.loss_function)
            for layer in model.model.layers:
                layer.compile(**bench.compiler_options)

    def forward(self) -> Tensor:
        with self.context():
            return self.model(self.workload.ids, labels=self.workload.ids).loss

    def update(self, weights: bool = True) -> None:
        if weights:
            self.workload.optimizer.step()
        if self.has_state:
            fp8func.update_model(self.model)
        self.workload.optimizer.zero_grad()

    def step(self) -> None:
        self.forward().backward()
        self.update()

    def results(self) -> list[Tensor]:
        """The loss, and gradients from both ends of the model."""
        (loss := self.forward()).backward()
        first, last = self.model.model.layers[0], self.model.model.layers[-1]
        grads = [each.weight.grad for each in (self.model.model.norm, last.self_attn.o_proj, first.self_attn.v_proj)]
        self.update(weights=False)
        return [loss.detach()[None], *grads]

    def host_seconds(self) -> float:
        """Each part is issued to an idle GPU, so that a full queue of launches seldom holds the host up."""
        spent, loss = 0.0, []
        for part in (lambda: loss.append(self.forward()), lambda: loss[0].backward(), self.update):
            start = self.workload.bench.clock()
            part()
            spent += time.perf_counter() - start
        return spent


def _costs(bench: Bench, outcome: Outcome, case: str) -> Iterator[Figure]:
    peaks = {name: bench.peak(entry.step) for name, entry in outcome.entries.items()}
    for name, entry in outcome.entries.items():
        bound = Target(0.9, True) if name.startswith("fused") and case.startswith("llama") else None
        yield Figure(case, name, peaks[name], "MiB", section="peak above weights and optimizer")
        yield Figure(case, name, peaks[name] / peaks.get(_PEER, torch.nan), "x", bound, f"peak over {_PEER}'s")
        host = statistics.median(entry.model.host_seconds() for _ in range(3))
        yield Figure(case, name, host * 1e3, "ms", section="host time")
    for name, entry in outcome.entries.items():  # last, since the profiler leaves every later launch slower
        yield Figure(case, name, bench.idle(entry.step) * 1e3, "ms", section="the GPU's idle time")


def _figures(bench: Bench, case: str) -> Iterator[Figure]:
    workload = Workload(bench, _MODELS[case])

    def build(name: str) -> Entry:
        training = Training(workload, name)
        return Entry(training.step, training.results, model=training)

    def reference() -> list[Tensor]:
        return list(map(sample, Training(workload, "bf16-eager").results()))

    # Float8's error grows through the layers of a random model; a wrong gradient is off by 1 or more.
    outcome = bench.measure(case, {name: partial(build, name) for name in _ENTRIES}, reference, 0.75)
    peer = _BF16 if outcome.seconds[_BF16] < outcome.seconds[_PEER] else _PEER
    for name, targets in _ENTRIES.items():
        target = Target(targets[case]) if case in targets else None
        yield Figure(case, name, outcome.seconds[name] * 1e3, "ms")
        yield Figure(case, name, outcome.speedup(name, peer), "x", target, f"over {_PEER}, or {_BF16} if faster")
    if bench.on_gpu and not bench.warm:
        yield from _costs(bench, outcome, case)
    yield from profiles(bench, outcome, [name for name, targets in _ENTRIES.items() if case in targets], case)


def model(bench: Bench) -> Iterable[Figure]:
    """a step of 4 x 2048 tokens, with fused AdamW and the state update; compiled means each layer and the loss"""
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError("the model suite needs transformers: pip install transformers")
    for case in _MODELS:
        if any([bench.wants(case, name) for name in _ENTRIES]):
            yield from _figures(bench, case)
            bench.free()
