"""The host's time for one of transformers' Llama layers, so small that the GPU waits."""

import itertools
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fp8func
from fp8func.cli.bench.harness import Bench, Entry, require, sample, without_cudnn_attention
from fp8func.cli.bench.problem import randn
from fp8func.cli.bench.report import Figure, Target
from fp8func.cli.bench.training import seeded

_CASE = "llama-layer"
# No GEMM here has the widths of another case's, which would have warmed its lengths.
_CONFIG = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
_LENGTH = 128
_WARM_UP_CALLS = 16  # Triton compiles a kernel anew for sizes that 16 divides
_ENTRIES = (
    "bf16-eager",
    "bf16-compiled",
    "fused-eager",
    "fused-eager-new-lengths",
    "bf16-eager-checkpointed",
    "fused-eager-checkpointed",
)
# The most time that an entry may take, as a multiple of another's.
_LIMITS = {
    ("fused-eager", "bf16-compiled"): 1.2,
    ("fused-eager-new-lengths", "fused-eager"): 1.1,
    ("fused-eager-checkpointed", "bf16-eager-checkpointed"): 0.87,
}


def _model(bench: Bench, name: str) -> Any:
    import transformers

    options = _CONFIG | {"num_hidden_layers": 16} if bench.full_size else _TINY | {"num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model("llama", **options, vocab_size=16, use_cache=False)
    with seeded(bench):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).train()
    if name.startswith("fused"):
        fp8func.fuse(fp8func.convert(model))
    if name.endswith("checkpointed"):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if name.endswith("compiled"):
        for layer in model.layers:
            layer.compile(**bench.compiler_options)
    return model


class Stack:
    """One entry's layers, called as `LlamaModel` calls them. Gradients add up in `.grad`, as between microbatches."""

    def __init__(self, bench: Bench, name: str) -> None:
        self.model = _model(bench, name)
        self.calls = bench.calls_in_lap(0.03)
        longest = _LENGTH + _WARM_UP_CALLS + (2 + bench.rounds) * self.calls
        self.lengths: Iterator[int] = itertools.repeat(_LENGTH)
        if name.endswith("new-lengths"):
            self.lengths = iter(range(longest, _LENGTH, -1))  # falling, so that the allocator already has the memory
        self.x = randn(bench, longest, self.model.config.hidden_size, seed=0)
        self.grad_output = randn(bench, *self.x.shape, seed=1)
        cos, sin = self.model.rotary_emb(self.x, torch.arange(longest, device=bench.device)[None])
        self.cos, self.sin = cos[0], sin[0]
        self.seconds: dict[str, list[float]] = {"forward": [], "backward": []}

    def run(self, length: int) -> list[Any]:
        x, grad_output, cos, sin = (rows[:length][None] for rows in (self.x, self.grad_output, self.cos, self.sin))
        x = x.detach().requires_grad_()
        start = time.perf_counter()
        y = x
        for layer in self.model.layers:
            y = layer(y, position_embeddings=(cos, sin))
        middle = time.perf_counter()
        y.backward(grad_output)
        self.seconds["backward"].append(time.perf_counter() - middle)
        self.seconds["forward"].append(middle - start)
        return [y, x.grad]

    def step(self) -> None:
        self.run(next(self.lengths))

    def results(self) -> list[Any]:
        self.model.zero_grad()
        y, grad_input = self.run(_LENGTH)
        return [y, grad_input, self.model.layers[0].self_attn.v_proj.weight.grad]


def _entry(bench: Bench, name: str) -> Entry:
    stack = Stack(bench, name)
    if name.startswith("fused"):
        stack.run(_LENGTH)
        fp8func.update_model(stack.model)
    if name.endswith("new-lengths"):
        for _ in range(_WARM_UP_CALLS):
            stack.step()
    return Entry(stack.step, stack.results, model=stack, calls=stack.calls)


def _figures(bench: Bench) -> Iterator[Figure]:
    def reference() -> list[Tensor]:
        return list(map(sample, Stack(bench, "bf16-eager").results()))

    with without_cudnn_attention():
        # Float8's error grows through the layers of a random model; a wrong gradient is off by 1 or more.
        outcome = bench.measure(_CASE, {name: partial(_entry, bench, name) for name in _ENTRIES}, reference, 0.75)
    if bench.warm:
        return
    for name, entry in outcome.entries.items():
        stack = entry.model
        timed = bench.rounds * stack.calls
        parts = {part: statistics.median(seconds[-timed:]) for part, seconds in stack.seconds.items()}
        for part, seconds in (parts | {"total": outcome.seconds[name]}).items():
            yield Figure(part, name, seconds / len(stack.model.layers) * 1e3, "ms", section="a Llama layer")
    for (name, other), limit in _LIMITS.items():
        ratio = outcome.seconds[name] / outcome.seconds[other]
        yield Figure(_CASE, f"{name}, of {other}'s time", ratio, "x", Target(limit, at_most=True), "its ratios")


def llama_layer(bench: Bench) -> Iterable[Figure]:
    if any([bench.wants(_CASE, name) for name in _ENTRIES]):
        with bench.surviving(_CASE):
            require(f"the {_CASE} case", "transformers")
            yield from _figures(bench)
        bench.free()
