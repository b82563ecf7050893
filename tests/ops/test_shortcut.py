"""A repeated call skips the dispatcher, and no call that differs from it may take its place."""

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

import fp8func
from fp8func.ops import shortcut
from tests.helpers import error


def test_a_matcher_tells_apart_all_but_addresses():
    x, scale = torch.ones(4, 8), torch.ones(())
    matches = shortcut.matcher(("spec", 4, x, None, scale))
    assert matches(("spec", 4, x.clone(), None, scale.clone()))
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    others = [x.double(), x[:2], torch.ones(8, 4).T, torch.ones(33)[1:].view(4, 8), x.to("meta"), freed, None]
    assert not any(matches(("spec", 4, other, None, scale)) for other in others)
    assert not any(matches((*literals, x, None, scale)) for literals in [("other", 4), ("spec", 5)])
    assert not matches(("spec", 4, x, x.clone(), scale))
    with torch.no_grad():
        trained = shortcut.matcher((x.clone().requires_grad_(),))
        assert not trained((x,))
    assert not trained((x,))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_layers_on_one_input_add_their_gradients_on_every_call(backend):
    device = "cuda" if backend == "inductor" else "cpu"
    ws = tuple(torch.randn(rows, 64, device=device, dtype=torch.bfloat16) for rows in (64, 32, 32))
    state = (fp8func.init_state(device=device),) * 3
    layers = torch.compile(lambda x: fp8func.linear(x, ws, state)[0], fullgraph=True, backend=backend)
    for _ in range(3):
        x = torch.randn(48, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
        grads = [torch.randn_like(y) for y in layers(x)]
        (got,), (eager,) = (torch.autograd.grad(ys, x, grads) for ys in (layers(x), fp8func.linear(x, ws, state)[0]))
        assert torch.equal(got, eager)
        assert error(got, torch.cat(grads, 1).float() @ torch.cat(ws).float()) < 0.1


def test_the_compiler_gets_the_sum_in_place():
    ws, state = (torch.randn(16, 16), torch.randn(16, 16)), (fp8func.init_state(),) * 2
    layers = torch.compile(lambda x: fp8func.linear(x, ws, state)[0], backend=(backend := AotEagerAndRecordGraphs()))
    sum(layers(torch.randn(8, 16, requires_grad=True))).sum().backward()
    assert backend.bw_graphs[0].code.count("add_matmul_") == 1


def test_a_weight_cast_once_is_matched_too(monkeypatch):
    w, state = fp8func.quantize_weight(torch.randn(16, 16, requires_grad=True), fp8func.init_state())
    x = torch.randn(8, 16, requires_grad=True)
    first = fp8func.linear(x, w, state)[0]
    monkeypatch.setattr(shortcut, "matcher", None)
    assert torch.equal(fp8func.linear(x, w, state)[0], first)
