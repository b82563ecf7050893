"""A fused transformers model under DDP and FSDP2."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8func
from fp8func.distributed import float8_all_gather
from tests.distributed.common import mesh_of, whole
from tests.distributed.launch import case
from tests.fusion.models import batch, build, pair, stages
from tests.helpers import assert_identical, error


def steps(model, call, device, group):
    """The losses, the first step's gradient, and its logits as they are read after the last."""
    optimizer, outputs, grads = torch.optim.SGD(model.parameters(), 0.01), [], []
    with fp8func.update_after_step(model, optimizer, group=group):
        for step in range(2):
            outputs.append(call(**batch(length=9 + step, device=device, seed=dist.get_rank()), use_cache=False))
            outputs[-1].loss.backward()
            grads.append(torch.cat([whole(p.grad).flatten() for p in model.parameters()]))
            optimizer.step()
            optimizer.zero_grad()
    return [torch.stack([each.loss.detach() for each in outputs]), grads[0], outputs[0].logits.detach() + 0]


def assert_alike(ours, theirs, device):
    for actual, expected in zip(ours, theirs, strict=True):
        assert error(actual, expected) < (0.03 if device == "cuda" else 5e-3)


@case(1, 2, plain={"unused": False}, unused={"unused": True})
def fused_ddp(device, unused):
    results = []
    for model in pair(build("llama").to(device)):
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
        with stages() as counts:
            results.append(steps(model, wrapped, device, dist.group.WORLD))
    assert counts["loss"] == 2
    assert_alike(*results, device)


def sharded(model, mesh, gather, parts):
    if gather:
        float8_all_gather(model, precompute=gather == "precompute")
    for layer in model.model.layers:
        for module in (*(layer.children() if parts else ()), layer):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


@case(1, 2, layers={"parts": False}, parts={"parts": True})
def fused_fsdp2(device, parts):
    def run(fused, gather):
        model = sharded(pair(build("gemma2", tie_word_embeddings=False).to(device))[fused], mesh, gather, parts)
        return steps(model, model, device, mesh)

    mesh = mesh_of(device)
    with stages() as counts:
        expected = run(True, None)
    assert (counts["loss"], counts["gelu_tanh" if parts else "norm+gelu_tanh"]) == (2, 4)
    assert_alike(expected, run(False, None), device)
    assert_identical(run(True, "precompute"), expected)


def with_a_sharded_head(model, mesh, grouped, **options):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    fully_shard([model.model.norm, model.lm_head] if grouped else model.lm_head, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


@case(1, 2, grouped={"grouped": True}, alone={"grouped": False})
def fused_fsdp2_with_a_sharded_head(device, grouped):
    mesh, results = mesh_of(device), []
    for model in pair(build("gemma2", tie_word_embeddings=False).to(device)):
        with stages() as counts:
            results.append(steps(with_a_sharded_head(model, mesh, grouped), model, device, mesh))
    assert counts["loss"] == 2
    assert_alike(*results, device)


def read_for_metrics(output):
    return output.loss + output.logits.detach().max()


def penalised(output):
    return output.loss + 0.1 * output.logits.float().logsumexp(-1).square().mean()


@case(1, 2, metrics={"objective": read_for_metrics}, penalty={"objective": penalised})
def fused_fsdp2_with_readers_of_a_sharded_head(device, objective):
    def run(model):
        with_a_sharded_head(model, mesh_of(device), True, mp_policy=MixedPrecisionPolicy(output_dtype=torch.float32))
        grads = []
        for _ in range(2):
            objective(model(**batch(device=device, seed=dist.get_rank()), use_cache=False)).backward()
            grads.append(torch.cat([whole(p.grad).flatten() for p in model.parameters()]))
        return grads

    assert_alike(*map(run, pair(build("llama").to(device))), device)


@case(1, 2)
def fused_fsdp2_with_a_gathered_head_in_a_group(device):
    mesh, results = mesh_of(device), []
    for is_grouped in (False, True):
        model = float8_all_gather(pair(build("llama").to(device), filter_fn=None)[1])
        model = with_a_sharded_head(model, mesh, True) if is_grouped else sharded(model, mesh, None, False)
        with stages() as counts:
            results.append(steps(model, model, device, mesh))
        assert counts["loss"] == 2
    assert_alike(*results, device)


@case(1, 2)
def fused_fsdp2_with_a_gathered_head(device):
    results = []
    for gather in (None, "float8"):
        model = sharded(pair(build("llama").to(device), filter_fn=None)[1], mesh_of(device), gather, False)
        with stages() as counts:
            results.append(steps(model, model, device, mesh_of(device)))
    assert counts["loss"] == 2
    assert_identical(results[0][2], results[1][2])
    assert error(results[1][1], results[0][1]) < 0.15  # a gathered weight is not centred
