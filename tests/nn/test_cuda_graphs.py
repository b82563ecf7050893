"""Modules under torch's ways of making CUDA graphs, and a captured update whose model changes."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import fp8func
from fp8func.ops import step
from tests.fusion.models import stages
from tests.helpers import assert_identical
from tests.nn.models import batch, converted, gradients, loss_of, mlp, sgd, snapshot, train
from tests.nn.pickles import Mixer

pytestmark = pytest.mark.gpu


def fused(device):
    torch.manual_seed(0)
    feed_forward = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    model = fp8func.fuse(fp8func.convert(nn.Sequential(Mixer(), feed_forward).to(device)))
    with stages() as counts:
        model(batch(0, device))
    assert counts == {"norm+2": 1, "norm+gelu": 1}, counts
    return model


def assert_learned(model, steps):
    """Each operand has recorded an amax in every step."""
    for state in fp8func.get_state(model).values():
        for operand in (state.input, state.weight, state.grad_output):
            assert operand.initialized and operand.amax_history.count_nonzero() == steps


def one_step(model, optimizer, x):
    """The output and the gradients, as copies: a graph reuses their memory."""
    y = model(x)
    loss_of(y).backward()
    results = y.detach().clone(), gradients(model), [x.grad.clone()] if x.requires_grad else []
    optimizer.step()
    optimizer.zero_grad()
    return results


@pytest.mark.parametrize("input_grad", [False, True])
@pytest.mark.parametrize("build", [converted, fused])
def test_make_graphed_callables_trains_as_eager_code_does(build, input_grad):
    graphed, eager = build("cuda"), build("cuda")
    torch.cuda.make_graphed_callables(graphed, (batch(9, "cuda").requires_grad_(input_grad),))
    fp8func.set_state(graphed, fp8func.get_state(eager))  # the warm-up has recorded uninitialized gradients
    runs = [(model, sgd(model)) for model in (graphed, eager)]
    for i in range(4):
        with stages() as counts:
            actual = one_step(*runs[0], batch(i, "cuda").requires_grad_(input_grad))
        assert not counts  # it was a replay
        assert_identical(actual, one_step(*runs[1], batch(i, "cuda").requires_grad_(input_grad)))
    assert_identical(snapshot(graphed), snapshot(eager))
    assert_learned(graphed, 4)


def test_reduce_overhead_trains_and_learns_its_scales():
    model, skips = converted("cuda"), counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")

    def forward(x):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(x)

    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
        train(model, range(4), forward)
    assert replays.call_count >= 4  # both passes, in each step after the warm-up and the capture
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert_learned(model, 4)
    torch.testing.assert_close(snapshot(model), snapshot(train(converted("cuda"), range(4))), rtol=1e-3, atol=1e-4)


def fill_freed_memory(value):
    """Take every small block that the allocator has free on this stream."""
    gc.collect()
    junk, reserved = [], torch.cuda.memory_reserved()
    while torch.cuda.memory_reserved() == reserved:
        junk += [torch.full((64,), value, dtype=torch.int64, device="cuda") for _ in range(256)]
    return junk


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "torch"])
@pytest.mark.parametrize("change", ["convert another layer", "drop the wrapper"])
def test_a_captured_update_owns_what_it_uses(monkeypatch, change, kernels):
    if not kernels:
        monkeypatch.setattr(step, "has_kernels", lambda like: False)
    model, eager = converted("cuda"), converted("cuda")
    decoy = torch.ones(4096, device="cuda")  # the junk is its address, since a fault would fail all later tests too
    wrapper = nn.ModuleList([model, mlp("cuda")])
    loss_of(model(batch(0, "cuda"))).backward()
    fp8func.update_model(wrapper)  # the capture reuses the table and the staging buffers that this makes
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fp8func.update_model(wrapper)

    if change == "convert another layer":
        fp8func.update_model(fp8func.convert(wrapper))  # no layer has run, so no state changes
    else:
        del wrapper
    junk = fill_freed_memory(decoy.data_ptr())
    for i in range(1, 3):
        loss_of(model(batch(i, "cuda"))).backward()
        graph.replay()
    assert torch.cat(junk).eq(decoy.data_ptr()).all() and decoy.eq(1).all()

    for i in range(3):
        loss_of(eager(batch(i, "cuda"))).backward()
        fp8func.update_model(eager)
    assert_identical(fp8func.get_state(model), fp8func.get_state(eager))
    assert_learned(model, 3)
