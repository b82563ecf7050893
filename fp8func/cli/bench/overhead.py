"""Where fixed costs count: tiny layers, small layers in a CUDA graph, and FSDP2's gather hooks."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fp8func
from fp8func.cli.bench.block import MLP
from fp8func.cli.bench.decoder import llama_layer
from fp8func.cli.bench.harness import Bench, Entry, sample
from fp8func.cli.bench.problem import Problem, randn, to_torchao
from fp8func.cli.bench.report import Figure, Target

_TOKENS = 128
_WARM_UP_CALLS = 16  # Triton compiles a kernel anew for sizes that 16 divides


def _backward(problem: Problem, forward: Callable[[Tensor], Tensor], w: Tensor) -> Entry:
    """With `.backward()`, as modules are trained: `autograd.grad` would spare them recording their amaxes."""
    x, grad_output = problem.leaves()[0], problem.grad_output

    def step() -> tuple[Any, ...]:
        x.grad = w.grad = None
        y = forward(x)
        y.backward(grad_output)
        return y, x.grad, w.grad

    return Entry(step)


def _host_entry(problem: Problem, name: str) -> Entry:
    model = problem.module()
    w = model.get_parameter("0.weight")
    if name == "function":
        state = problem.warm_state()
        return _backward(problem, lambda x: fp8func.linear(x, w, state)[0], w)
    if name == "module":
        fp8func.convert(model)(problem.x).backward(problem.grad_output)
        fp8func.update_model(model)
    if name.startswith("torchao"):
        to_torchao(problem.bench, model)
    return _backward(problem, problem.bench.compile(model[0].forward) if name == "torchao-compiled" else model[0], w)


def host(bench: Bench) -> Iterable[Figure]:
    """a 128 x 128 layer on 128 tokens, forward and backward, where only the host's time counts"""
    problem = Problem(bench, 128, 128, 128)
    names = ["nn.Linear", "function", "module", "torchao-compiled", "torchao-eager"]
    outcome = bench.measure("host", {name: partial(_host_entry, problem, name) for name in names}, problem.reference)
    for name in names:
        target = Target(2.5, at_most=True) if name in ("function", "module") else None
        yield Figure(name, "time", outcome.seconds[name] * 1e6, "us")
        yield Figure(name, "of nn.Linear's time", outcome.speedup("nn.Linear", name), "x", target)
    yield from _fused_host(bench)
    yield from llama_layer(bench)


def _fused_entry(bench: Bench, name: str, tokens: Tensor, counts: Iterator[int], calls: int | None) -> Entry:
    """A norm and a SwiGLU MLP. Each step takes as many rows of `tokens` as the next of `counts` says."""
    model: Any = MLP(Problem(bench, 0, 128, 256).module()[0], Problem(bench, 0, 128, 128).module()[0], nn.RMSNorm(128))
    model.to(bench.device, torch.bfloat16)
    call: nn.Module = model if name == "bf16" else fp8func.SwiGLUMLP(model.gate_up, model.down, model.norm)
    leaves = list(model.parameters())

    def run(count: int) -> list[Any]:
        grad_output = tokens[:count]
        x = grad_output.detach().requires_grad_()
        for leaf in leaves:
            leaf.grad = None
        y = call(x)
        y.backward(grad_output)
        return [y, x.grad, *(leaf.grad for leaf in leaves)]

    if name != "bf16":
        fp8func.convert(model)
        run(_TOKENS)
        fp8func.update_model(model)
    for _ in range(_WARM_UP_CALLS):
        run(next(counts))
    return Entry(lambda: run(next(counts)), partial(run, _TOKENS), calls=calls)


def _fused_host(bench: Bench) -> Iterable[Figure]:
    section = "an RMSNorm and a SwiGLU MLP; changing: each call has a new token count"
    names = ("bf16", "fp8func")
    changing_calls = bench.calls_in_lap(1.5e-3)  # fewer than would fill a lap, so that the counts stay small
    most = _TOKENS + len(names) * (_WARM_UP_CALLS + (2 + bench.rounds) * changing_calls)
    tokens = randn(bench, most, 128, seed=0)
    # The entries draw on one supply of counts, so neither warms one for the other. The counts fall, so that the
    # allocator already has the memory.
    cases: dict[str, tuple[Iterator[int], int | None]] = {
        "fused": (itertools.repeat(_TOKENS), None),
        "fused-changing": (iter(range(most, _TOKENS, -1)), changing_calls),
    }

    def reference() -> list[Tensor]:
        return list(map(sample, _fused_entry(bench, "bf16", tokens, itertools.repeat(_TOKENS), None).step()))

    for case, (counts, calls) in cases.items():
        builders = {name: partial(_fused_entry, bench, name, tokens, counts, calls) for name in names}
        outcome = bench.measure(case, builders, reference, 0.2)
        for name in names:
            yield Figure(case, f"{name}'s time", outcome.seconds[name] * 1e6, "us", section=section)


def sizes(bench: Bench) -> Iterable[Figure]:
    """one layer with tokens = inputs = outputs, forward and backward, in a CUDA graph"""
    targets = {2048: Target(1.00), 4096: Target(1.40)}
    for size in bench.sizes.cubes:
        problem = Problem(bench, size, size, size)
        eager = {"bf16": problem.bf16, "fp8func": problem.ours}
        builders = {name: partial(lambda build: bench.graphed(build()), build) for name, build in eager.items()}
        outcome = bench.measure(str(size), builders, problem.reference)
        for name in builders:
            yield Figure(str(size), name, outcome.seconds[name] * 1e6, "us")
        yield Figure(str(size), "fp8func over bf16", outcome.speedup("fp8func", "bf16"), "x", targets.get(size))


def _sharded(problem: Problem, mesh: Any, name: str) -> Any:
    from torch.distributed.fsdp import fully_shard

    from fp8func.distributed import float8_all_gather

    model: nn.Module = problem.module()
    precompute = name.endswith("precompute")
    if name.startswith("fp8func"):
        float8_all_gather(fp8func.convert(model), precompute=precompute)
    if name.startswith("torchao"):
        to_torchao(problem.bench, model, enable_fsdp_float8_all_gather=True)
    fully_shard(model, mesh=mesh)
    model(problem.x).backward(problem.grad_output)
    if name.startswith("fp8func"):
        fp8func.update_model(model, group=mesh)
    elif precompute:
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        precompute_float8_dynamic_scale_for_fsdp(model)
    return model


def _gather_entry(problem: Problem, mesh: Any, name: str) -> Entry:
    model = _sharded(problem, mesh, name)

    def step() -> None:
        model.unshard()
        model.reshard()

    def results() -> list[Tensor]:
        step()
        y = model(problem.x)
        y.backward(problem.grad_output)
        return [y]

    return Entry(step, results)


def gather(bench: Bench) -> Iterable[Figure]:
    """FSDP2's unshard and reshard of a 128 x 128 layer on one rank; the excess over bf16 is the two hooks'"""
    problem = Problem(bench, 128, 128, 128)
    names = ["bf16", "fp8func", "fp8func-precompute", "torchao", "torchao-precompute"]
    dist.init_process_group("nccl" if bench.on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh(bench.device.type, (1,))
        builders = {name: partial(_gather_entry, problem, mesh, name) for name in names}
        seconds = bench.measure("gather", builders, lambda: problem.reference()[:1]).seconds
    finally:
        dist.destroy_process_group()
    for name in names:
        yield Figure(name, "unshard and reshard", seconds[name] * 1e6, "us")
        yield Figure(name, "excess over bf16", (seconds[name] - seconds["bf16"]) * 1e6, "us")
