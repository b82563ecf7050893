"""A Llama-3-8B block, and a training step of four."""

import gc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8func
from fp8func.cli.bench.harness import Bench, Entry, Outcome, requested, sample
from fp8func.cli.bench.problem import randn, to_torchao
from fp8func.cli.bench.report import Figure, Target, profiles

_PEER = "torchao-compiled"


class MLP(nn.Module):
    def __init__(self, gate_up: nn.Module, down: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.gate_up, self.down, self.norm = gate_up, down, norm

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(x)).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Block(nn.Module):
    """RMSNorm, fused qkv, causal grouped-query attention, fused gate and up, SwiGLU; no RoPE."""

    def __init__(self, bench: Bench, seed: int) -> None:
        super().__init__()
        width, hidden, heads, kv_heads = bench.sizes.block[2:]
        self.heads, self.head_size = [heads, kv_heads, kv_heads], width // heads

        def linear(inputs: int, outputs: int, index: int) -> nn.Linear:
            layer = nn.Linear(inputs, outputs, bias=False, device="meta")
            layer.weight = nn.Parameter(randn(bench, outputs, inputs, seed=4 * seed + index, std=(3 * inputs) ** -0.5))
            return layer

        norm = partial(nn.RMSNorm, width, eps=1e-5, device=bench.device, dtype=torch.bfloat16)
        self.qkv: Any = nn.Sequential(norm(), linear(width, sum(self.heads) * self.head_size, 0))
        self.out = linear(width, width, 1)
        self.mlp: Any = MLP(linear(width, 2 * hidden, 2), linear(hidden, width, 3), norm())

    def fuse(self) -> None:
        self.qkv = fp8func.RMSNormLinear(*self.qkv)
        self.mlp = fp8func.SwiGLUMLP(self.mlp.gate_up, self.mlp.down, self.mlp.norm)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.head_size)).split(self.heads, 2)
        q, k, v = (t.transpose(1, 2) for t in heads)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Stack:
    """Blocks with their data. `name` is KIND-MODE: bf16, torchao, converted or fused; eager or compiled."""

    def __init__(self, bench: Bench, name: str, depth: int) -> None:
        kind, mode = name.split("-")
        blocks = [Block(bench, seed + 1) for seed in range(depth)]
        self.model, self.has_state = nn.ModuleList(blocks), kind in ("converted", "fused")
        self.x = randn(bench, *bench.sizes.block[:3], seed=0).requires_grad_()
        self.grad_output = randn(bench, *self.x.shape, seed=1)
        self.parameters = list(self.model.parameters())  # before fusing reorders them
        if kind == "torchao":
            to_torchao(bench, self.model)
        if self.has_state:
            fp8func.convert(self.model)
        if kind == "fused":
            for block in blocks:
                block.fuse()
        self.blocks = [bench.compile(block) if mode == "compiled" else block for block in blocks]
        if self.has_state:
            self.step()
            fp8func.update_model(self.model)

    def forward(self) -> Tensor:
        x = self.x
        for block in self.blocks:
            x = block(x)
        return x

    def zero_grad(self) -> None:
        for leaf in (self.x, *self.parameters):
            leaf.grad = None

    def step(self, use_grads: Callable[[], object] = lambda: None) -> None:
        self.forward().backward(self.grad_output)
        use_grads()
        self.zero_grad()

    def results(self) -> list[Any]:
        y = self.forward()
        y.backward(self.grad_output)
        grads = [leaf.grad for leaf in (self.x, *self.parameters)]
        self.zero_grad()
        return [y.detach(), *grads]

    def memory(self) -> tuple[float, float]:
        """MiB above the model and its data: held after forward, the output included, and the peak."""
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = requested("current")
        y = self.forward()
        held = requested("current")
        y.backward(self.grad_output)
        self.zero_grad()
        return round(held - before, 1), round(requested("peak") - before, 1)


def _measure(bench: Bench, case: str, names: Iterable[str], depth: int, build: Callable[[Stack], Entry]) -> Outcome:
    """The reference is eager bf16, because attention in float32 would take tens of gigabytes."""
    builders = {name: partial(lambda name: build(Stack(bench, name, depth)), name) for name in names}
    return bench.measure(case, builders, lambda: list(map(sample, Stack(bench, "bf16-eager", depth).results())), 0.2)


def _speeds(outcome: Outcome, names: Iterable[str], targets: dict[tuple[str, str], Target]) -> Iterator[Figure]:
    for name in names:
        yield Figure(name, "time", outcome.seconds[name] * 1e3, "ms")
        for baseline in ("bf16-compiled", _PEER):
            yield Figure(name, f"over {baseline}", outcome.speedup(name, baseline), "x", targets.get((name, baseline)))


def _memory(outcome: Outcome) -> Iterator[Figure]:
    used = {name: entry.model.memory() for name, entry in outcome.entries.items()}
    for name, amounts in used.items():
        bound = _PEER in used and name in ("converted-compiled", "fused-compiled", "fused-eager")
        for index, label in enumerate(("held after forward", "peak")):
            yield Figure(name, label, amounts[index], "MiB", Target(used[_PEER][index], True) if bound else None)


def block(bench: Bench) -> Iterable[Figure]:
    """one Llama-3-8B block, forward and backward; memory targets are compiled torchao's figures"""
    names = ["bf16-compiled", _PEER, "converted-eager", "converted-compiled", "fused-eager", "fused-compiled"]
    targets = {
        ("fused-compiled", "bf16-compiled"): Target(1.50),
        ("fused-compiled", _PEER): Target(1.08),
        ("fused-eager", _PEER): Target(1.00),
        ("converted-compiled", _PEER): Target(1.00),
    }
    outcome = _measure(bench, "block", names, 1, lambda stack: Entry(stack.step, stack.results, model=stack))
    yield from _speeds(outcome, names, targets)
    if bench.on_gpu:
        yield from _memory(outcome)
    yield from profiles(bench, outcome, ("fused-compiled", "converted-compiled"))


def _training(stack: Stack) -> Entry:
    # The rate is small so that every entry is timed on much the same weights, however many steps it takes.
    optimizer = torch.optim.AdamW(stack.parameters, lr=1e-6, fused=True)
    if stack.has_state:
        fp8func.update_after_step(stack.model, optimizer)

    def results() -> list[Tensor]:
        checked = stack.results()
        stack.step(optimizer.step)
        return checked

    return Entry(partial(stack.step, optimizer.step), results)


def step(bench: Bench) -> Iterable[Figure]:
    """four blocks, each compiled alone, with fused AdamW and the state update"""
    names = [_PEER, "converted-compiled", "fused-compiled"]
    outcome = _measure(bench, "step", names, 4, _training)
    return _speeds(outcome, names, {("fused-compiled", _PEER): Target(1.05)})
