"""Training jobs as people run them: short microbatches, ragged fine-tunes, LoRA, FSDP2 and image models."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from fp8func.cli.bench import trainer
from fp8func.cli.bench.finetune import FineTune, LoRA
from fp8func.cli.bench.harness import Bench, Outcome
from fp8func.cli.bench.language import LLAMA_1B, LanguageJob
from fp8func.cli.bench.report import Figure, Target, profiles
from fp8func.cli.bench.sharded import Sharded
from fp8func.cli.bench.training import Workload, measure
from fp8func.cli.bench.vision import Flux, ViT

JOBS: dict[str, Callable[[Bench], Workload]] = {
    "short": partial(LanguageJob, options=LLAMA_1B, shape=(1, 2048), microbatches=4),
    "sft": FineTune,
    "lora": LoRA,
    "fsdp": Sharded,
    "vit": ViT,
    "flux": Flux,
    "trainer": FineTune,
    "trl": FineTune,
}
_PEERS = ("bf16-eager", "bf16-compiled", "torchao-compiled")
ENTRIES = (*_PEERS, "fused-eager", "fused-compiled")
_REUSE = "fused-eager-reuse"
_TARGETS = {
    "fused-eager": {
        "short": Target(1.00),
        "sft": Target(1.10),
        "lora": Target(1.25),
        "fsdp": Target(1.12),
        "vit": Target(1.20),
        "trainer": Target(1.00),
        "trl": Target(1.00),
    },
    _REUSE: {"short": Target(1.15), "sft": Target(1.30)},
    "fused-compiled": {"flux": Target(1.05)},
}


def entries(case: str) -> tuple[str, ...]:
    if case in trainer.CASES:
        return trainer.ENTRIES
    return (*ENTRIES, _REUSE) if case in _TARGETS[_REUSE] else ENTRIES


def _peer_of_target(case: str) -> str:
    return "torchao-compiled" if case == "fsdp" else "bf16-compiled"


def _speeds(case: str, outcome: Outcome) -> Iterator[Figure]:
    peers = [name for name in _PEERS if name in outcome.entries]
    best = min(peers, key=lambda name: outcome.seconds[name], default=_PEERS[0])
    for name in outcome.entries:
        # Beating eager bf16 alone meets no target.
        target = _TARGETS.get(name, {}).get(case) if _peer_of_target(case) in peers else None
        yield Figure(case, name, outcome.seconds[name] * 1e3, "ms")
        yield Figure(case, name, outcome.speedup(name, best), "x", target, "over the best peer that ran")


def _costs(bench: Bench, case: str, outcome: Outcome) -> Iterator[Figure]:
    if bench.on_gpu and not bench.warm:
        for name, entry in outcome.entries.items():
            yield Figure(case, name, bench.peak(entry.step), "MiB", section="peak above weights and optimizer")
    for name in outcome.entries:  # last, since the profiler leaves every later launch slower
        if kernels := list(profiles(bench, outcome, [name], case)):
            yield Figure(case, name, sum(kernel.value for kernel in kernels), "ms", section="time in kernels")
            yield from kernels


def _figures(bench: Bench, case: str) -> Iterator[Figure]:
    workload = JOBS[case](bench)
    with workload.running():
        if case in trainer.CASES:
            yield from _speeds(case, trainer.measure(case, workload))
            return
        outcome = measure(case, workload, entries(case))
        yield from _speeds(case, outcome)
        yield from _costs(bench, case, outcome)


def job(bench: Bench) -> Iterable[Figure]:
    """whole steps of eight jobs, with fused AdamW and the state update; compiled means each block, and a peer's loss"""
    for case in JOBS:
        if any([bench.wants(case, name) for name in entries(case)]):
            with bench.surviving(case):
                yield from _figures(bench, case)
            bench.free()
