"""Whole training steps of unmodified transformers models, with random weights."""

import statistics
import time
from collections.abc import Iterable, Iterator

import torch

from fp8func.cli.bench.harness import Bench, Outcome, require
from fp8func.cli.bench.language import LLAMA_1B, LLAMA_8B, QWEN3_MOE, LanguageModel
from fp8func.cli.bench.report import Figure, Target, profiles
from fp8func.cli.bench.training import Training, measure

_BF16, _PEER = "bf16-compiled", "torchao-compiled"
_MODELS = {"llama-1b": LLAMA_1B, "llama-8b": LLAMA_8B, "qwen3-moe": QWEN3_MOE}
# `Training` explains the names. The targets are multiples of the peer's speed.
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


def _host_seconds(training: Training) -> float:
    """Each part is issued to an idle GPU, so that a full queue of launches seldom holds the host up."""
    (batch,) = training.workload.batches
    spent, loss = 0.0, []
    for part in (lambda: loss.append(training.forward(batch)), lambda: loss[0].backward(), training.update):
        start = training.workload.bench.clock()
        part()
        spent += time.perf_counter() - start
    return spent


def _costs(bench: Bench, outcome: Outcome, case: str) -> Iterator[Figure]:
    peaks = {name: bench.peak(entry.step) for name, entry in outcome.entries.items()}
    for name, entry in outcome.entries.items():
        bound = Target(0.9, True) if name.startswith("fused") and case.startswith("llama") else None
        yield Figure(case, name, peaks[name], "MiB", section="peak above weights and optimizer")
        yield Figure(case, name, peaks[name] / peaks.get(_PEER, torch.nan), "x", bound, f"peak over {_PEER}'s")
        host = statistics.median(_host_seconds(entry.model) for _ in range(3))
        yield Figure(case, name, host * 1e3, "ms", section="host time")
    for name, entry in outcome.entries.items():  # last, since the profiler leaves every later launch slower
        yield Figure(case, name, bench.idle(entry.step) * 1e3, "ms", section="the GPU's idle time")


def _figures(bench: Bench, case: str) -> Iterator[Figure]:
    workload = LanguageModel(bench, _MODELS[case], shape=(4, 2048))
    outcome = measure(case, workload, _ENTRIES)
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
    require("the model suite", "transformers")
    for case in _MODELS:
        if any([bench.wants(case, name) for name in _ENTRIES]):
            yield from _figures(bench, case)
            bench.free()
