"""One routed layer of SwiGLU experts, with the routing given."""

import functools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8func
from fp8func.cli.bench.harness import LLAMA, Bench, Entry, Outcome, requested, sample
from fp8func.cli.bench.problem import randn
from fp8func.cli.bench.report import Figure, Target, profiles
from fp8func.cli.model import sorted_experts
from fp8func.recipe import GEMMS

Layer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    tokens: int
    width: int
    hidden: int
    experts: int
    top: int


_QWEN = Shape(16384, 2048, 768, 128, 8)
_CASES = {"qwen3": (_QWEN, Target(1.40)), "mixtral": (Shape(16384, 4096, 14336, 8, 2), Target(1.25))}
_PER_EXPERT = (64, 128, 256, 512)
_TINY = Shape(64, 32, 16, 4, 2)
_BF16 = "bf16-compiled"
_PEERS = (_BF16, "liger", "torchao-compiled")
_RECIPES = {
    "ours": fp8func.Recipe(),
    "ours-fast-accum": fp8func.Recipe(fast_accum=tuple(GEMMS)),
    "ours-rowwise": fp8func.Recipe.rowwise(),
    "ours-blockwise": fp8func.Recipe.blockwise(),
}
_OVER_BF16 = {"ours-rowwise": Target(1.20), "ours-blockwise": Target(1.10)}


class Routed:
    """Tensors are made on first use, so that a case which is not selected costs nothing."""

    def __init__(self, bench: Bench, shape: Shape) -> None:
        self.bench, self.shape = bench, shape if bench.sizes == LLAMA else _TINY

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """A `Layer`'s arguments, and the output's cotangent.

        The groups are uneven, the largest about four times the mean among 128, but in multiples of 16 for torchao.
        """
        bench, (tokens, width, hidden, count, top) = self.bench, self.shape
        scores = randn(bench, tokens // 16, count, seed=3).float() + randn(bench, count, seed=4, std=0.3)
        order = randn(bench, tokens, seed=5).argsort() // 16
        weights, index = scores[order].topk(top)
        x, grad = (randn(bench, tokens, width, seed=seed) for seed in (0, 6))
        stacks = (randn(bench, count, *s, seed=1, std=0.02) for s in ((2 * hidden, width), (width, hidden)))
        return x, index, weights.softmax(-1).bfloat16(), *stacks, grad

    def entry(self, layer: Layer) -> Entry:
        x, index, *rest, grad = self.tensors
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *rest)]

        def forward() -> Tensor:
            return layer(leaves[0], index, *leaves[1:])

        def step() -> tuple[Tensor, ...]:
            y = forward()
            return y.detach(), *torch.autograd.grad(y, leaves, grad)

        return Entry(step, model=forward)

    def reference(self) -> list[Tensor]:
        return list(map(sample, self.entry(sorted_experts).step()))

    def ours(self, recipe: fp8func.Recipe) -> Layer:
        x, index, *rest, grad = self.tensors

        def loss(leaves: list[Tensor], state: Any) -> tuple[Tensor, Any]:
            y, state = fp8func.swiglu_experts(leaves[0], index, leaves[1], leaves[2], leaves[3], state)
            return (y * grad).sum(), state

        state: Any = [fp8func.init_state(recipe, device=x.device) for _ in range(2)]
        state = fp8func.update_state(fp8func.value_and_grad(loss)([x, *rest], state)[0][1])

        def layer(x: Tensor, index: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
            return fp8func.swiglu_experts(x, index, weights, first, second, state)[0]

        return layer

    def layer(self, name: str) -> Layer:
        if name == "liger":
            from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

            return lambda x, index, weights, *stacks: LigerFusedMoEFunction.apply(x, *stacks, index.int(), weights)
        if name == "torchao-compiled":
            from torchao.prototype.moe_training.fp8_grouped_mm import _to_fp8_rowwise_then_scaled_grouped_mm

            multiply = partial(_to_fp8_rowwise_then_scaled_grouped_mm, pad_token_groups_for_grouped_mm=False)
            return self.bench.compile(partial(sorted_experts, multiply=multiply))
        return self.bench.compile(sorted_experts) if name == _BF16 else self.ours(_RECIPES[name])


def _measure(bench: Bench, case: str, shape: Shape, names: Iterable[str]) -> Outcome:
    routed = Routed(bench, shape)
    names = [name for name in names if bench.on_gpu or "torchao" not in name]  # it has no emulation
    builders = {name: partial(lambda name: routed.entry(routed.layer(name)), name) for name in names}
    return bench.measure(case, builders, routed.reference, 0.15)


def _held(forward: Callable[[], Tensor]) -> float:
    """MiB that the forward pass leaves for the backward pass."""
    before, y = requested("current"), forward()
    return requested("current") - before - y.nbytes / 2**20


def _figures(bench: Bench, case: str, shape: Shape, target: Target) -> Iterator[Figure]:
    outcome = _measure(bench, case, shape, [*_PEERS, *_RECIPES])
    best = min((name for name in _PEERS if name in outcome.entries), key=outcome.seconds.__getitem__, default=_BF16)
    for name in (*_PEERS, *_RECIPES):
        yield Figure(case, name, outcome.seconds[name] * 1e3, "ms")
    for name in _RECIPES:
        speedup = outcome.speedup(name, best)
        yield Figure(case, f"{name} over the fastest peer", speedup, "x", target if name == "ours" else None)
    for name, wanted in _OVER_BF16.items():
        yield Figure(case, f"{name} over {_BF16}", outcome.speedup(name, _BF16), "x", wanted)
    held = {name: _held(entry.model) for name, entry in outcome.entries.items() if bench.on_gpu and not bench.warm}
    for name, size in held.items():
        yield Figure(case, name, size, "MiB", section="held after the forward pass")
    ratio = held.get("ours", torch.nan) / held.get(_BF16, torch.nan)
    yield Figure(case, f"ours over {_BF16}", ratio, "x", Target(0.6, True), "held after the forward pass")
    yield from profiles(bench, outcome, ["ours", *_OVER_BF16], case)


def experts(bench: Bench) -> Iterable[Figure]:
    """a routed layer on 16384 tokens in uneven groups, forward and backward, no compiler on our side"""
    for case, (shape, target) in _CASES.items():
        yield from _figures(bench, case, shape, target)
    for each in _PER_EXPERT if bench.sizes == LLAMA else _PER_EXPERT[:1]:
        case, shape = f"qwen3-{each}", _QWEN._replace(tokens=each * _QWEN.experts // _QWEN.top)
        speedup = _measure(bench, case, shape, [_BF16, "ours"]).speedup("ours", _BF16)
        yield Figure(case, f"ours over {_BF16}", speedup, "x", section="by tokens for each expert")
