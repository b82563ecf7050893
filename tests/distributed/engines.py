"""DDP and FSDP1. The reference is an unwrapped model whose gradients are averaged by hand."""

import contextlib

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import fp8func
from tests.distributed.common import Block, batch, build, loss_of
from tests.distributed.launch import case
from tests.helpers import assert_identical, error


def run(model, device, *, group, micro=1, together=False, call=None):
    """Three steps under autocast. `together` runs all of a step's forward passes before one backward pass."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.125), []
    fp8func.update_after_step(model, optimizer, group=group)
    wrapped = hasattr(model, "no_sync")
    for step in range(3):
        for part in range(micro):
            quiet = wrapped and part < micro - 1 and not together
            with model.no_sync() if quiet else contextlib.nullcontext():
                with torch.autocast(device, torch.bfloat16):
                    losses.append(loss_of((model if call is None else call)(batch(device, step * micro + part))))
                if not together:
                    losses[-1].backward()
        if together:
            sum(losses[-micro:]).backward()
        for parameter in () if wrapped else model.parameters():
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        optimizer.step()
        optimizer.zero_grad()
    state = list(fp8func.get_state(model).values())
    assert all(layer.grad_output.initialized for layer in state)
    return torch.stack(losses).detach(), state


@case(
    1, 2,
    eager={}, no_sync={"micro": 2}, two_forwards={"micro": 2, "together": True},
    compiled={"micro": 2, "backend": "aot_eager"},
    compiled_two_forwards={"micro": 2, "together": True, "backend": "aot_eager", "broadcast": False},
)  # fmt: skip
def ddp(device, backend=None, broadcast=True, **options):
    hidden = (8192,) if backend else (64, 64)  # a bucket for each weight, where the compiler splits its graph
    model = DistributedDataParallel(build(device, hidden=hidden), bucket_cap_mb=1, broadcast_buffers=broadcast)
    call = backend and torch.compile(model, backend=backend)
    actual = run(model, device, group=dist.group.WORLD, call=call, **options)
    assert_identical(actual, run(build(device, hidden=hidden), device, group=dist.group.WORLD, **options))


@case(2)
def ddp_without_a_group(device):
    """DDP then copies rank 0's state over the others', whose data are larger. The guard keeps them right."""
    losses, _ = run(DistributedDataParallel(build(device)), device, group=None)
    assert error(losses, run(build(device), device, group=dist.group.WORLD)[0]) < 0.01


def fsdp1_model(device, **options):
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    return FullyShardedDataParallel(
        build(device), auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=place, use_orig_params=True, **options
    )


@case(1, 2, eager={"backend": None}, compiled={"backend": "aot_eager"})
def fsdp1(device, backend):
    model = fsdp1_model(device)
    actual = run(model, device, group=dist.group.WORLD, call=backend and torch.compile(model, backend=backend))
    assert_identical(actual, run(build(device), device, group=dist.group.WORLD))


@case(1, 2)
def fsdp1_mixed_precision(device):
    losses, state = run(fsdp1_model(device, mixed_precision=MixedPrecision(torch.bfloat16)), device, group=None)
    assert error(losses, run(build(device), device, group=None)[0]) < 0.03
    assert all(layer.input.scale.dtype == torch.float32 for layer in state)
    model = fsdp1_model(device, mixed_precision=MixedPrecision(buffer_dtype=torch.bfloat16))
    assert_identical(run(model, device, group=None), run(fsdp1_model(device), device, group=None))
