"""The default recipe on one layer, and its cast kernel."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8func
from fp8func import compat, ops, scaling
from fp8func.cli.bench.harness import Bench, Entry, sample
from fp8func.cli.bench.problem import Problem, llama_problems, observe, randn
from fp8func.cli.bench.report import Figure, Target, with_means

_MISS_STEPS = 6


def _gemms_alone(problem: Problem) -> Entry:
    """The limit: the three GEMMs on operands that are cast already."""
    x, w = (fp8func.quantize(t, fp8func.Dynamic()) for t in (problem.x, problem.w))
    grad = fp8func.quantize(problem.grad_output, fp8func.Dynamic(torch.float8_e5m2))
    x_t, w_t, grad_t = (q.data.T.contiguous() for q in (x, w, grad))
    gemms = [
        (x.data, w.data.T, x.scale, w.scale, None, None, torch.bfloat16, True),
        (grad.data, w_t.T, grad.scale, w.scale, None, None, torch.bfloat16, False),
        (grad_t, x_t.T, grad.scale, x.scale, None, None, torch.bfloat16, False),
    ]
    return Entry(lambda: [compat.scaled_mm(*arguments) for arguments in gemms])


def miss_rate(problem: Problem) -> float:
    """The share of casts that the guard repeats, over SGD steps on fresh data after the first step."""
    state, w, misses = problem.warm_state(), problem.w, []
    for step in range(_MISS_STEPS):
        x = randn(problem.bench, *problem.x.shape, seed=100 + step)
        grad_output = randn(problem.bench, *problem.grad_output.shape, seed=200 + step)
        seen, grad = observe(state, x, w, grad_output)
        misses.append(fp8func.diagnostics.metrics(state, seen)["miss_rate"])
        state, w = fp8func.update_state(seen), w - 1e-5 * grad
    return float(torch.stack(misses).float().mean())


def saved_bytes(problem: Problem, forward: Callable[[Tensor, Tensor], object]) -> tuple[int, int]:
    """What backward keeps besides the weight itself: the bytes that grow with the tokens, and the rest."""

    def total(tokens: int) -> int:
        x, w = problem.x[:tokens].clone().requires_grad_(), problem.w.detach().requires_grad_()
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda t: t):
            forward(x, w)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        return sum(size for address, size in storages.items() if address != w.untyped_storage().data_ptr())

    whole = total(problem.tokens)
    activations = 2 * (whole - total(problem.tokens // 2))
    return activations, whole - activations


def _linear_figures(problem: Problem) -> Iterator[Figure]:
    builders: dict[str, Callable[[], Entry]] = {
        "bf16": problem.bf16,
        "fp8func": problem.ours,
        "torchao-compiled": problem.torchao,
        "gemms-alone": partial(_gemms_alone, problem),
        "torchao-eager": partial(problem.torchao, compiled=False),
    }
    figure = partial(Figure, problem.name)
    outcome = problem.bench.measure(problem.name, builders, problem.reference)
    for name in builders:
        yield figure(name, outcome.seconds[name] * 1e3, "ms")
    for name in ("gemms-alone", "torchao-eager", "torchao-compiled", "fp8func"):
        yield figure(f"{name} over bf16", outcome.speedup(name, "bf16"), "x")
    for name in ("torchao-compiled", "torchao-eager"):
        yield figure(f"fp8func over {name}", outcome.speedup("fp8func", name), "x")
    activations = weight = rate = torch.nan
    if "fp8func" in outcome.entries and not problem.bench.warm:
        ours, weight = saved_bytes(problem, partial(fp8func.linear, state=problem.warm_state()))
        activations, rate = ours / saved_bytes(problem, F.linear)[0], miss_rate(problem)
    yield figure("saved activations, of bf16's", activations, "x")
    yield figure("saved copy of the weight", weight / 2**20, "MiB")
    yield figure("guard's miss rate", 100 * rate, "%")


def linear(bench: Bench) -> Iterable[Figure]:
    """one layer (inputs x outputs), forward and backward, default recipe, no compiler on our side"""
    targets = {
        "fp8func over bf16": Target(1.62),
        "fp8func over torchao-compiled": Target(1.05),
        "fp8func over torchao-eager": Target(3.6),
        "saved activations, of bf16's": Target(0.51, at_most=True),
    }
    return with_means((f for problem in llama_problems(bench) for f in _linear_figures(problem)), targets)


def _copy(problem: Problem) -> Entry:
    x, out = problem.x, torch.empty_like(problem.x)
    return Entry(lambda: out.copy_(x), lambda: (out.copy_(x), out.T))


def _cast(problem: Problem, graphed: bool, recipe: str | None = None) -> Entry:
    x, state = problem.x, problem.warm_state(recipe)
    spec = ops.CastSpec(state.recipe.rules[0], rows=True, columns=True)
    scales = ops.Scales() if state.input is None else ops.Scales(None, state.input.scale, state.input.initialized)
    entry = Entry(lambda: ops.cast(spec, ops.Source(x), scales))
    entry = problem.bench.graphed(entry) if graphed else entry

    def results() -> list[Tensor]:
        (height, width), (rows, columns, *_) = x.shape, entry.step()
        values = [scaling.dequantize(each.data, each.scale, spec.rule.block) for each in (rows, columns)]
        return [values[0][:height, :width], values[1][:width, :height]]

    return entry._replace(results=results)


def _cast_figures(problem: Problem) -> Iterator[Figure]:
    case = f"{problem.tokens}x{problem.inputs}"
    builders = {
        "copy": partial(_copy, problem),
        "cast-graphed": partial(_cast, problem, True),
        "cast-eager": partial(_cast, problem, False),
        "mxfp8-graphed": partial(_cast, problem, True, "mxfp8"),
    }
    outcome = problem.bench.measure(case, builders, lambda: [sample(problem.x), sample(problem.x.T)], 0.04)
    moved = 4 * problem.tokens * problem.inputs  # both read two bytes an element and write two
    for name in builders:
        yield Figure(case, name, moved / outcome.seconds[name] / 1e12, "TB/s")
    for name, target in (("cast-graphed", Target(90)), ("cast-eager", None), ("mxfp8-graphed", Target(85))):
        yield Figure(case, f"{name}, of copy's bandwidth", 100 * outcome.speedup(name, "copy"), "%", target)


def cast(bench: Bench) -> Iterable[Figure]:
    """bf16 to both float8 layouts, with amax and guard or with MXFP8's scales; graphed leaves out the host's time"""
    for width in sorted({inputs for inputs, _ in bench.sizes.shapes}):
        yield from _cast_figures(Problem(bench, bench.sizes.tokens, width, 128))
