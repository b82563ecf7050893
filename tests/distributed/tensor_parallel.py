"""torch's tensor-parallel styles on converted layers.

Power-of-two scales move only exponents, so a piece's own scale gives nearly the bytes that the whole tensor's would.
"""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fp8func
from fp8func.distributed import float8_all_gather
from tests.distributed.common import (
    WIDTH,
    assert_same_on_all_ranks,
    batch,
    build,
    mesh_of,
    shard,
    train,
    whole,
)
from tests.distributed.fsdp2 import assert_parity, fused_model
from tests.distributed.launch import case
from tests.helpers import error


def split(model, mesh):
    return parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})


def assert_close_to_whole(model, plain, device, mesh=None, call=None):
    """Outputs and all gradients, over two steps. With a mesh, `model` takes and returns its share of the tokens."""

    def share(tensor):
        return tensor if mesh is None else tensor.chunk(mesh.size(), 1)[mesh.get_local_rank()]

    for step in range(2):
        x, g = batch(device, step, 0).requires_grad_(), batch(device, 5, 0)
        piece = share(x).detach().requires_grad_()
        y, expected = (model if call is None else call)(piece), plain(x)
        y.backward(share(g))
        expected.backward(g)
        pairs = [(y, share(expected)), (piece.grad, share(x.grad))]
        pairs += [(whole(p.grad), q.grad) for p, q in zip(model.parameters(), plain.parameters(), strict=True)]
        assert max(error(*pair) for pair in pairs) < 0.01
        fp8func.update_model(model, group=mesh_of(device))
        fp8func.update_model(plain)
    for own, expected in zip(*(fp8func.get_state(each).values() for each in (model, plain)), strict=True):
        for operand in ("input", "weight", "grad_output"):
            assert error(getattr(own, operand).amax_history, getattr(expected, operand).amax_history) < 0.01
    assert_same_on_all_ranks(fp8func.get_state(model))


@case(1, 2, eager={"backend": None}, compiled={"backend": "aot_eager"})
def colwise_and_rowwise(device, backend):
    model = split(build(device, hidden=(64,)), mesh_of(device))
    call = backend and torch.compile(model, backend=backend, fullgraph=True)
    assert_close_to_whole(model, build(device, hidden=(64,)), device, call=call)


@case(1, 2)
def sequence_parallel(device):
    mesh = mesh_of(device)
    layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 37), nn.Linear(37, WIDTH)
    plain = fp8func.convert(nn.Sequential(*layers).to(device))
    plan = {
        "0": SequenceParallel(),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    assert_close_to_whole(parallelize_module(copy.deepcopy(plain), mesh, plan), plain, device, mesh)


@case(1, 2)
def fused_modules_under_tensor_parallel(device):
    def parallel(**options):
        plan = {
            "0.linear": ColwiseParallel(output_layouts=Replicate()),
            "1.gate_up": ColwiseParallel(**options),
            "1.down": RowwiseParallel(input_layouts=options.get("output_layouts")),
        }
        return parallelize_module(fused_model(device), mesh_of(device), plan)

    assert_close_to_whole(parallel(output_layouts=Replicate()), fused_model(device), device)
    if mesh_of(device).size() > 1:
        with pytest.raises(NotImplementedError, match="separate gate and up"):
            parallel()(batch(device, 0, 0))


@case(1, 4, delayed={"recipe": "delayed"}, dynamic={"recipe": "dynamic"})
def two_dimensional_mesh(device, recipe):
    def run(mode, early=False):
        model = build(device, recipe, (64,))
        model = split(float8_all_gather(model) if early else model, mesh["tp"])
        model = shard(model, mesh["dp"], None if early else mode)
        return train(model, device, mesh, rank=mesh["dp"].get_local_rank())

    mesh = mesh_of(device, "dp", "tp")
    expected = assert_parity(run)
    assert_parity(lambda mode: run(mode, early=True) if mode else expected, ("float8",))
    unsplit = shard(build(device, recipe, (64,)), mesh["dp"])
    losses = train(unsplit, device, mesh, rank=mesh["dp"].get_local_rank())["losses"]
    assert error(torch.stack(expected["losses"]), torch.stack(losses)) < 0.03


@case(slow=(4,))
def two_dimensional_mesh_compiled(device):
    def run(mode):
        model = split(build(device, hidden=(64,)), mesh["tp"])
        if mode:
            model[0].forward = torch.compile(model[0].forward, backend="aot_eager", fullgraph=True)
        return train(shard(model, mesh["dp"], mode), device, mesh, rank=mesh["dp"].get_local_rank())

    mesh = mesh_of(device, "dp", "tp")
    assert_parity(run, ("precompute",))
