"""A prepared model ends its own steps on each rank, which sees amaxes of its own."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fp8func
from fp8func.nn import steps
from tests.distributed.common import Block, assert_same_on_all_ranks, batch, loss_of, mesh_of, shard, silence, whole
from tests.distributed.launch import case
from tests.fusion import models
from tests.helpers import assert_identical, error

STEPS, MICRO = 4, 3


def _blocks(device):
    torch.manual_seed(0)
    model = nn.Sequential(Block(64), Block(64)).to(device)
    model[0].recompute = True
    return model


def _train(model, device, unsynced, by_hand=False, set_to_none=True):
    """The weights, and the passes with which a step ended by itself."""
    optimizer, ended = torch.optim.AdamW(model.parameters(), 0.02), []

    def update(model):
        ended.append(position)
        with silence():
            fp8func.update_model(model)

    with mock.patch.object(steps, "update_model", update):
        for position in range(STEPS * MICRO):
            is_last = position % MICRO == MICRO - 1
            with contextlib.nullcontext() if is_last else unsynced(model):
                loss_of(model(batch(device, position))).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
                if by_hand and position >= MICRO:
                    fp8func.update_model(model)
    return [whole(parameter) for parameter in model.parameters()], ended


def _check_steps(wrap, device, unsynced, **options):
    """Gives the trained weights."""
    weights, ended = _train(wrap(fp8func.prepare(_blocks(device), min_width=16)), device, unsynced, **options)
    assert ended == [5, 8, 11]
    reference = wrap(fp8func.fuse(fp8func.convert(_blocks(device))))
    assert_identical(weights, _train(reference, device, unsynced, by_hand=True, **options)[0])
    return weights


def _check(wrap, device, unsynced, **options):
    assert_same_on_all_ranks(_check_steps(wrap, device, unsynced, **options))


@case(1, 2, synced={}, no_sync={"no_sync": True}, views={"views": True}, zeros={"set_to_none": False})
def prepared_ddp(device, no_sync=False, views=False, **options):
    def wrap(model):
        return DistributedDataParallel(model, gradient_as_bucket_view=views)

    _check(wrap, device, DistributedDataParallel.no_sync if no_sync else contextlib.nullcontext, **options)


@contextlib.contextmanager
def _without_reduction(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


@case(1, 2, synced={}, no_sync={"no_sync": True}, float8={"gather": "float8"}, zeros={"set_to_none": False})
def prepared_fsdp2(device, no_sync=False, gather=None, **options):
    def wrap(model):
        return shard(model, mesh_of(device), gather)

    _check(wrap, device, _without_reduction if no_sync else contextlib.nullcontext, **options)


@case(2, original={"original": True}, flat={"original": False})
def prepared_fsdp1(device, original):
    def wrap(model):
        place = torch.empty(0, device=device).device
        return FullyShardedDataParallel(model, device_id=place, use_orig_params=original)

    _check_steps(wrap, device, FullyShardedDataParallel.no_sync)


@case(2)
def prepared_tensor_parallel(device):
    def wrap(model):
        return parallelize_module(model, mesh_of(device), {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})

    _check_steps(wrap, device, contextlib.nullcontext)


@case(1, 2)
def prepared_after_sharding(device):
    model = fp8func.prepare(shard(_blocks(device), mesh_of(device)), min_width=16)
    assert len(fp8func.get_state(model)) == 4 and _train(model, device, contextlib.nullcontext)[1] == [5, 8, 11]


@case(2)
def prepared_ranks_may_take_different_numbers_of_passes(device):
    model = DistributedDataParallel(fp8func.prepare(_blocks(device), min_width=16), broadcast_buffers=False)
    for step in range(STEPS):
        with model.no_sync():
            for _ in range(step * torch.distributed.get_rank()):
                loss_of(model(batch(device, step))).backward()
        loss_of(model(batch(device, step))).backward()
        assert_same_on_all_ranks([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
    assert fp8func.get_state(model)["module.0.up"].input.amax_history[1:].count_nonzero() == STEPS - 1


@case(1, 2)
def prepared_precompute_needs_the_user(device):
    model = shard(fp8func.prepare(_blocks(device), min_width=16), mesh_of(device), "precompute")
    loss_of(model(batch(device, 0))).backward()
    model.zero_grad()
    with pytest.raises(ValueError, match=r"update_after_step\(model, optimizer, group=mesh\)"):
        loss_of(model(batch(device, 1))).backward()


@case(slow=(2,), before={}, after={"after": True}, own_group={"head": True})
def prepared_head_under_trl(device, after=False, head=False):
    """FSDP2 frees and gathers the head's weight around our loss. The reference is TRL's own backward pass."""
    from trl.trainer.utils import add_fused_lm_head

    exact = fp8func.Recipe(high_precision=("output", "grad_input", "grad_weight"))

    def gradients(change):
        model = models.build("llama").to(device)
        model = model if after else change(model)
        for module in (*model.model.layers, *[model.lm_head] * head, model):
            fully_shard(module, mesh=mesh_of(device), reshard_after_forward=True)
        add_fused_lm_head(change(model) if after else model)
        inputs = models.batch(device=device, seed=torch.distributed.get_rank())
        model(**inputs, fused_lm_head=True).log_probs.sum().backward()
        return torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()])

    with models.stages() as counts:
        actual = gradients(lambda model: fp8func.prepare(model, exact, min_width=16))
    assert counts["loss"] == 1 and error(actual, gradients(lambda model: model)) < 1e-4
