"""Per-sample gradients, and the state update of many layers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8func
from fp8func import scaling
from fp8func.cli.bench.harness import Bench, Entry, Outcome, sample
from fp8func.cli.bench.problem import Problem, randn
from fp8func.cli.bench.report import Figure, Target
from fp8func.recipe import OPERANDS


def vmap(bench: Bench) -> Iterable[Figure]:
    """per-sample weight gradients through one square layer (samples x tokens x width)"""
    samples, tokens, width = bench.sizes.vmap
    problem = Problem(bench, samples * tokens, width, width)
    xs, grads = (t.unflatten(0, (samples, tokens)) for t in (problem.x, problem.grad_output))

    def build(convert: bool, looped: bool) -> Entry:
        state = problem.warm_state() if convert else None
        forward: Callable[..., Tensor] = (lambda x, w: fp8func.linear(x, w, state)[0]) if state else F.linear
        one = partial(torch.func.grad(lambda w, x, grad: (forward(x, w) * grad).sum()), problem.w)
        if looped:
            return Entry(lambda: [torch.stack([one(x, grad) for x, grad in zip(xs, grads, strict=True)])], slow=True)
        return Entry(lambda: [torch.func.vmap(one)(xs, grads)])

    builders = {
        "bf16-vmap": partial(build, False, False),
        "fp8func-vmap": partial(build, True, False),
        "fp8func-loop": partial(build, True, True),
    }
    case = f"{samples}x{tokens}x{width}"
    outcome = bench.measure(case, builders, lambda: [sample(grads.float().mT @ xs.float())])
    for name in builders:
        yield Figure(case, name, outcome.seconds[name] * 1e3, "ms")
    for baseline, target in (("fp8func-loop", Target(10)), ("bf16-vmap", None)):
        yield Figure(case, f"fp8func-vmap over {baseline}", outcome.speedup("fp8func-vmap", baseline), "x", target)


def _summary(states: Iterable[Any]) -> list[Tensor]:
    """Each operand's amax of the previous step, and its scale."""
    operands = [getattr(state, name) for state in states for name in OPERANDS]
    return [torch.stack([o.amax_history[1] for o in operands]), torch.stack([o.scale for o in operands])]


def _measure_update(bench: Bench, layers: int, names: list[str]) -> Outcome:
    """Every operand of a layer is filled with one value, which the update must then report as its amax."""
    amaxes = (randn(bench, layers, seed=0).abs() + 0.1).float()

    def reference() -> list[Tensor]:
        scales = torch.stack([scaling.scale_of(amaxes, rule) for rule in fp8func.Recipe().rules], 1)
        return [sample(amaxes.repeat_interleave(len(OPERANDS))), sample(scales.flatten())]

    def functional(compiled: bool) -> Entry:
        states = [fp8func.init_state(device=bench.device) for _ in range(layers)]
        for state, amax in zip(states, amaxes, strict=True):
            for name in OPERANDS:
                getattr(state, name).amax_history[0] = amax
        update = bench.compile(fp8func.update_state) if compiled else fp8func.update_state
        return Entry(lambda: update(states), lambda: _summary(update(states)))

    builders = {
        "update_state": partial(functional, False),
        "update_state-compiled": partial(functional, True),
        "update_model": partial(_update_model, amaxes),
    }
    return bench.measure(f"{layers}-layers", {name: builders[name] for name in names}, reference, 0)


def _update_model(amaxes: Tensor) -> Entry:
    values = list(amaxes.bfloat16()[:, None, None].repeat(1, 16, 16))
    model = nn.ModuleList(nn.Linear(16, 16, bias=False, device="meta") for _ in values)
    for layer, value in zip(model, values, strict=True):
        layer.weight = nn.Parameter(value.clone())
    fp8func.convert(model)

    def backward() -> None:
        """Without a backward pass before it, an update has no amaxes to read."""
        torch.autograd.backward([layer(value) for layer, value in zip(model, values, strict=True)], values)

    def results() -> list[Tensor]:
        backward()
        fp8func.update_model(model)
        return _summary(fp8func.get_state(model).values())

    return Entry(lambda: fp8func.update_model(model), results, slow=True, prepare=backward)


def update(bench: Bench) -> Iterable[Figure]:
    """ending a step, eager"""
    for layers in bench.sizes.layers:
        names = ["update_state", "update_model"]
        outcome = _measure_update(bench, layers, names)
        for name in names:
            yield Figure(f"{layers}-layers", name, outcome.seconds[name] * 1e3, "ms")


def update_compiled(bench: Bench) -> Iterable[Figure]:
    """ending a step, compiled; the first call is the compile time only if the disk caches are empty"""
    name = "update_state-compiled"
    for layers in bench.sizes.layers:
        outcome = _measure_update(bench, layers, [name])
        yield Figure(f"{layers}-layers", name, outcome.seconds[name] * 1e3, "ms")
        yield Figure(f"{layers}-layers", "first call", outcome.first_call[name], "s")
