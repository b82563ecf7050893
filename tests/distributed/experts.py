"""Experts under FSDP2, and spread over the ranks."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import fp8func
from fp8func.distributed import float8_all_gather
from tests.distributed.common import Collectives, mesh_of
from tests.distributed.fused import steps
from tests.distributed.launch import case
from tests.functional.test_experts import differentiate, layer, looped_experts
from tests.helpers import assert_identical, error
from tests.nn.test_experts import converted, experts_of, moe, routed


@case(1, 2, float8={"gather": "float8"}, precompute={"gather": "precompute"})
def experts_fsdp2(device, gather):
    """Three experts do not divide among the ranks."""
    mesh, results, sent = mesh_of(device), [], []
    for gathers in (False, True):
        model = converted(moe("mixtral", num_local_experts=3).to(device))
        if gathers:
            float8_all_gather(model, precompute=gather == "precompute")
        for module in (*(block.mlp.experts for block in model.model.layers), model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        results.append([*steps(model, model, device, mesh), fp8func.get_state(model)])
        x, index, weights = routed(device, torch.bfloat16)
        with Collectives() as seen, torch.no_grad():
            experts_of(model)(x, index, weights)
        sent.append(sum(seen.all_gather))
        assert not any("Sharded" in repr(tensor) for tensor in model.state_dict().values())
    assert_identical(*results)
    assert sent[0] == 2 * sent[1]
    assert sent[1] == (2 * 3 * 48 * 32 if dist.get_world_size() > 1 else 0)


def run_on_local_pieces(experts):
    """As the wrappers of transformers' tensor and expert parallelism do."""
    inner = experts.forward

    def forward(*args):
        pieces = {name: stack.to_local() for name, stack in experts.named_parameters()}
        with mock.patch.dict(experts._parameters, pieces):
            return inner(*args)

    experts.forward = forward


@case(2)
def split_experts_under_fsdp2(device):
    """The stacks are DTensors before FSDP2 shards them. Each must still be gathered with its own scale."""

    def output(gathers, axes):
        experts = experts_of(converted(moe("mixtral", intermediate_size=32).to(device)))
        for name, axis, factor in zip(("gate_up_proj", "down_proj"), axes, (1.0, 1000.0), strict=True):
            piece = distribute_tensor(getattr(experts, name).detach() * factor, mesh["tp"], [Shard(axis)])
            setattr(experts, name, nn.Parameter(piece))
        run_on_local_pieces(experts)
        fully_shard(float8_all_gather(experts, precompute=True) if gathers else experts, mesh=mesh["dp"])
        fp8func.update_model(experts, group=mesh)
        return experts(*inputs)

    mesh, inputs = mesh_of(device, "dp", "tp"), routed(device)
    # By expert; and by hidden feature, where a piece of the first stack has the shape of the whole second one.
    for axes in ((0, 0), (1, 2)):
        assert_identical(output(True, axes), output(False, axes))


def expert_parallel(x, index, weights, w_gate_up, w_down, state, group):
    """The example in docs/distributed.md."""
    ranks, own = group.size(), len(w_gate_up)
    order = index.flatten().argsort(stable=True)
    experts = index.flatten()[order]
    sending = torch.bincount(experts // own, minlength=ranks)
    arriving = torch.empty_like(sending)
    dist.all_to_all_single(arriving, sending, group=group)
    there = arriving.tolist(), sending.tolist()
    tokens, local, shares = (
        all_to_all_single_autograd(each, *there, group) + 0
        for each in (x[order // index.shape[1]], experts % own, weights.flatten()[order])
    )
    y, state = fp8func.swiglu_experts(tokens, local[:, None], shares[:, None], w_gate_up, w_down, state)
    y = all_to_all_single_autograd(y, *there[::-1], group)
    return y[order.argsort()].view(*index.shape, -1).sum(1), state


@case(1, 2)
def experts_in_parallel(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    leaves, index, g = layer(device, tokens=200, experts=6)
    expected = differentiate(lambda *own: looped_experts(*own, index), g, *leaves)
    *leaves, index, g = (each.chunk(ranks)[rank] for each in (*leaves, index, g))
    for recipe, bound in ((fp8func.Recipe(high_precision=("output", "grad_input", "grad_weight")), 1e-5), (None, 0.12)):
        state = [fp8func.init_state(recipe, device=device)] * 2

        def run(x, *rest, state=state):
            return expert_parallel(x, index, *rest, state, dist.group.WORLD)[0]

        for got, wanted in zip(differentiate(run, g, *leaves), expected, strict=True):
            assert error(got, wanted.chunk(ranks)[rank]) < bound
