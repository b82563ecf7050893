"""A language model's head with its loss."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8func
from fp8func.cli.bench.harness import Bench, Entry, Outcome, sample
from fp8func.cli.bench.problem import Problem
from fp8func.cli.bench.report import Figure, Target, profiles
from fp8func.recipe import GEMMS

_PEER = "bf16-compiled"
_RECIPES = {
    "exact-logits": fp8func.Recipe(high_precision=("output",)),
    "all-float8": fp8func.Recipe(),
    "high-precision": fp8func.Recipe(high_precision=tuple(GEMMS)),
}
_TARGETS = {"exact-logits": Target(1.35), "all-float8": Target(1.65), "high-precision": Target(0.95)}


def _plain(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w).float(), target)


def _loss(problem: Problem, name: str, target: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if name == _PEER:
        return problem.bench.compile(_plain)
    if name == "liger":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        fused = LigerFusedLinearCrossEntropyLoss()
        return lambda x, w, target: fused(w, x, target)
    warm_up = fp8func.value_and_grad(
        lambda leaves, state: fp8func.linear_cross_entropy(leaves[0], leaves[1], target, state)
    )
    state: Any = fp8func.init_state(_RECIPES[name], device=problem.bench.device)
    state = fp8func.update_state(warm_up((problem.x, problem.w), state)[0][1])
    return lambda x, w, target: fp8func.linear_cross_entropy(x, w, target, state)[0]


def _measure(bench: Bench, tokens: int, width: int, names: Iterable[str]) -> Outcome:
    problem = Problem(bench, tokens, width, bench.sizes.head[1])
    target = torch.randint(problem.outputs, (tokens,), generator=torch.Generator().manual_seed(0)).to(bench.device)

    def build(name: str) -> Entry:
        loss_of, (x, w) = _loss(problem, name, target), problem.leaves()

        def step() -> tuple[Tensor, ...]:
            loss = loss_of(x, w, target)
            return loss.detach()[None], *torch.autograd.grad(loss, (x, w))

        return Entry(step)

    def reference() -> list[Tensor]:
        """Eager bf16, a few tokens at a time."""
        (x, w), total = problem.leaves(), []
        for rows, classes in zip(x.split(4096), target.split(4096), strict=True):
            total.append(_plain(rows, w, classes) * len(rows) / tokens)
            total[-1].backward()
        return [
            sample(result) for result in (torch.stack(total).sum(0, keepdim=True), x.grad, w.grad) if result is not None
        ]

    return bench.measure(f"{tokens}x{width}", {name: partial(build, name) for name in names}, reference)


def _memory(bench: Bench, outcome: Outcome, case: str, bounded: bool) -> Iterator[Figure]:
    peaks = {name: bench.peak(entry.step) for name, entry in outcome.entries.items() if bench.on_gpu}
    for name, peak in peaks.items():
        bound = Target(peaks[_PEER] / 2, True) if bounded and _PEER in peaks and name in _RECIPES else None
        yield Figure(case, f"{name}'s peak", peak, "MiB", bound)


def head(bench: Bench) -> Iterable[Figure]:
    """a head of 128256 classes and its loss (tokens x width), forward and backward, no compiler on our side"""
    (tokens, _, widths), names = bench.sizes.head, [_PEER, "liger", *_RECIPES]
    for count, width in [*((tokens, width) for width in widths), (2 * tokens, widths[0])]:
        case, outcome = f"{count}x{width}", _measure(bench, count, width, names)
        for name in names:
            yield Figure(case, name, outcome.seconds[name] * 1e3, "ms")
        for name in names[1:]:
            target = _TARGETS.get(name) if count == tokens else None
            yield Figure(case, f"{name} over {_PEER}", outcome.speedup(name, _PEER), "x", target)
        yield from _memory(bench, outcome, case, count > tokens)
        yield from profiles(bench, outcome, _RECIPES if (count, width) == (tokens, widths[0]) else (), case)
    yield from _memory(
        bench, _measure(bench, 4 * tokens, widths[0], ["exact-logits"]), f"{4 * tokens}x{widths[0]}", False
    )
