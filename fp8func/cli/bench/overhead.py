"""Where fixed costs count: tiny layers, small layers in a CUDA graph, and FSDP2's gather hooks."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fp8func
from fp8func.cli.bench.block import MLP
from fp8func.cli.bench.harness import Bench, Entry, sample
from fp8func.cli.bench.problem import Problem, randn, to_torchao
from fp8func.cli.bench.report import Figure, Target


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


def _fused_entry(bench: Bench, name: str, counts: Sequence[int]) -> Entry:
    """A norm and a SwiGLU MLP, whose token count goes round `counts`."""
    model: Any = MLP(Problem(bench, 0, 128, 256).module()[0], Problem(bench, 0, 128, 128).module()[0], nn.RMSNorm(128))
    model.to(bench.device, torch.bfloat16)
    call: nn.Module = model if name == "bf16" else fp8func.SwiGLUMLP(model.gate_up, model.down, model.norm)
    batches = itertools.cycle([randn(bench, count, 128, seed=0).requires_grad_() for count in counts])
    leaves = list(model.parameters())

    def step() -> list[Any]:
        x = next(batches)
        for leaf in (x, *leaves):
            leaf.grad = None
        y = call(x)
        y.backward(x.detach())
        return [y, x.grad, *(leaf.grad for leaf in leaves)]

    if name != "bf16":
        fp8func.convert(model)
    for _ in counts:
        step()
    if name != "bf16":
        fp8func.update_model(model)
    return Entry(step)


def _fused_host(bench: Bench) -> Iterable[Figure]:
    section = "an RMSNorm and a SwiGLU MLP; changing: each call has another of 64 token counts"
    for case, counts in {"fused": [128], "fused-changing": range(128, 64, -1)}.items():
        builders = {name: partial(_fused_entry, bench, name, counts) for name in ("bf16", "fp8func")}
        outcome = bench.measure(
            case, builders, partial(lambda build: list(map(sample, build().step())), builders["bf16"]), 0.2
        )
        for name in builders:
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
