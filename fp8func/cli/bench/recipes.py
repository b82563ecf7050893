"""The other recipes, their errors, and weights that are cast once."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8func
from fp8func.cli.bench.harness import Bench, Entry, sample
from fp8func.cli.bench.problem import Problem, llama_problems
from fp8func.cli.bench.report import Figure, Target, with_means
from fp8func.recipe import GEMMS, NAMED

_MICROBATCHES = 8
_OUTLIER = 1e6


def _speed(problem: Problem, peers: dict[str, str | None]) -> Iterator[Figure]:
    """`peers` maps our recipes to torchao's names for them."""
    builders: dict[str, Callable[[], Entry]] = {"bf16": problem.bf16}
    for recipe, peer in peers.items():
        builders[recipe] = partial(problem.ours, recipe)
        if peer:
            builders[f"torchao-{recipe}"] = partial(problem.torchao, peer)
    outcome = problem.bench.measure(problem.name, builders, problem.reference)
    for name in builders:
        yield Figure(problem.name, name, outcome.seconds[name] * 1e3, "ms")
    pairs = [(name, "bf16") for name in builders if name != "bf16"] + [(r, f"torchao-{r}") for r in peers]
    for name, baseline in pairs:
        yield Figure(problem.name, f"{name} over {baseline}", outcome.speedup(name, baseline), "x")


def _errors(bench: Bench, recipe: str, data: str) -> Iterator[Figure]:
    """Each GEMM's median error over rows: a norm of the whole result would see only the outlier's."""
    problem = Problem(bench, *[min(bench.sizes.tokens, 1024)] * 3)
    if data == "outlier":
        problem.x[0] *= _OUTLIER
        problem.grad_output[0] *= _OUTLIER
    x, w, grad = (t.double() for t in (problem.x, problem.w, problem.grad_output))
    results = (problem.bf16() if recipe == "bf16" else problem.ours(recipe)).step()
    section = f"error against float64 (outlier: one token is {_OUTLIER:.0e} times the rest)"
    for gemm, actual, expected in zip(GEMMS, results, (x @ w.T, grad @ w, grad.T @ x), strict=True):
        error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()
        yield Figure(recipe, f"{data}, {gemm}", 100 * float(error), "%", section=section)


def _repeated(problem: Problem, forward: Callable[..., Tensor], share: Callable[[Tensor], Any]) -> Entry:
    (x, w), grad_output = problem.leaves(), problem.grad_output

    def step() -> tuple[Tensor, ...]:
        weight = share(w)
        for _ in range(_MICROBATCHES):
            y = forward(x, weight)
            grads = torch.autograd.grad(y, (x, w), grad_output)
        return y.detach(), *grads

    return Entry(step)


def _microbatches(problem: Problem) -> Iterator[Figure]:
    def ours(once: bool) -> Entry:
        state = problem.warm_state()
        share = (lambda w: fp8func.quantize_weight(w, state)[0]) if once else (lambda w: w)
        return _repeated(problem, lambda x, w: fp8func.linear(x, w, state)[0], share)

    builders = {
        "bf16": partial(_repeated, problem, F.linear, lambda w: w),
        "cast-each-time": partial(ours, False),
        "cast-once": partial(ours, True),
    }
    outcome = problem.bench.measure("microbatches", builders, problem.reference)
    section = f"{_MICROBATCHES} microbatches of {problem.tokens} tokens, {problem.name}"
    for name in builders:
        yield Figure(name, "microbatches' time", outcome.seconds[name] * 1e3, "ms", section=section)
        yield Figure(name, "microbatches' speed over bf16", outcome.speedup(name, "bf16"), "x", section=section)


def _inference(problem: Problem) -> Iterator[Figure]:
    def build(convert: bool, graphed: bool) -> Entry:
        model, x = problem.module(), problem.x
        if convert:
            fp8func.convert(model)(x).backward(problem.grad_output)
            fp8func.update_model(model)
            fp8func.to_inference(model)
        entry = Entry(torch.no_grad()(lambda: [model(x)]))
        return problem.bench.graphed(entry) if graphed else entry

    modes = {"eager": False, "graphed": True}
    builders = {
        f"{name}-{mode}": partial(build, name == "fp8func", graphed)
        for mode, graphed in modes.items()
        for name in ("bf16", "fp8func")
    }
    case = f"inference-{problem.tokens}"
    outcome = problem.bench.measure(case, builders, lambda: [sample(problem.x) @ problem.w.float().T])
    figure = partial(Figure, case, section=f"to_inference by tokens, {problem.name}")
    for name in builders:
        yield figure(name, outcome.seconds[name] * 1e6, "us")
    for mode in modes:
        yield figure(f"fp8func-{mode} over bf16-{mode}", outcome.speedup(f"fp8func-{mode}", f"bf16-{mode}"), "x")


def recipes(bench: Bench) -> Iterable[Figure]:
    """one layer, forward and backward; torchao is compiled and fp8func is not"""
    targets = {
        "dynamic over bf16": Target(1.50),
        "rowwise over bf16": Target(1.40),
        "blockwise over bf16": Target(1.30),
        "dynamic over torchao-dynamic": Target(0.96),
        "rowwise over torchao-rowwise": Target(1.14),
    }
    peers = {"dynamic": "tensorwise", "rowwise": "rowwise", "blockwise": None}
    yield from with_means((f for problem in llama_problems(bench) for f in _speed(problem, peers)), targets)
    for recipe in ("bf16", *NAMED):
        if bench.wants("errors", recipe):
            with bench.surviving(f"errors/{recipe}"):
                yield from _errors(bench, recipe, "ordinary")
                yield from _errors(bench, recipe, "outlier")
    largest = max(bench.sizes.shapes, key=lambda shape: shape[0] * shape[1])
    yield from _microbatches(Problem(bench, bench.sizes.tokens // _MICROBATCHES, *largest))
    for tokens in bench.sizes.inference_tokens:
        yield from _inference(Problem(bench, tokens, *largest))
