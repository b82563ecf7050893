"""A user's own modules: those that have a known shape are fused, and those that only seem to keep their results."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from tests.fusion.models import Block, gradient, pair, stages
from tests.helpers import assert_identical, error


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.norm, self.drop, self.act, self.body = nn.RMSNorm(16), nn.Dropout(0.5), nn.SiLU(), body
        self.a, self.b, self.c, self.limit = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16), 0.0
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        return self.body(self, x)


def outcome(model, call=None):
    torch.manual_seed(1)
    x = (torch.randn(2, 8, 16) * 100).requires_grad_()
    y = (model if call is None else call)(x * 1)
    y.square().sum().backward()
    return y, x.grad, gradient(model)


def assert_alike(converted, fused, call=None):
    for ours, theirs in zip(outcome(fused, call), outcome(converted), strict=True):
        assert error(ours, theirs) < 1e-5


def scaled_in_place(m, x):
    first = m.a(x)
    x *= 2
    return first + m.b(x) + m.c(x)


def normed_then_written(m, x):
    h = m.norm(x)
    h += 1
    return m.a(h) + m.b(h)


def one_without_grad(m, x):
    first = m.a(x)
    with torch.no_grad():
        second = m.b(x)
    return first * second


def hooked(m, x):
    h = m.norm(x)
    h.register_hook(lambda g: g * 3)
    return m.a(h) * m.b(h)


def without_autocast(m, x):
    with torch.autocast("cuda", enabled=False):
        return m.c(m.act(m.a(x)) * m.b(x))


BODIES = {
    "its own precision": (without_autocast, {"2": 1, "1": 1}),
    "gated": (lambda m, x: m.c(m.act(m.a(x)) * m.b(x)), {"silu": 1}),
    "up first": (lambda m, x: m.c(m.a(x) * F.gelu(m.b(x))), {"gelu": 1}),
    "norm and dropout": (lambda m, x: m.drop(m.c(m.b(h := m.norm(x)) * m.a(h).relu().square())), {"norm+relu2": 1}),
    "norm after": (lambda m, x: m.norm(m.c(m.act(m.a(x)) * m.b(x))), {"silu": 1}),
    "norm between": (lambda m, x: m.c(m.norm(m.act(m.a(x)) * m.b(x))), {"2": 1, "norm+1": 1}),
    "dropout between": (lambda m, x: m.c(m.drop(m.act(m.a(x)) * m.b(x))), {"2": 1, "1": 1}),
    "clamp": (lambda m, x: m.c(m.act(m.a(x).clamp(max=1e9)) * m.b(x)), {"2": 1, "1": 1}),
    "soft clamp": (lambda m, x: m.c(m.act(m.a(x)) * (m.b(x) / 3e3).tanh() * 3e3), {"2": 1, "1": 1}),
    "branch": (lambda m, x: m.c(m.act(m.a(x)) * m.b(x)) * (2 if x.max() > 1e9 else 1), {"2": 1, "1": 1}),
    "quick gelu": (lambda m, x: m.c((g := m.a(x)) * (1.702 * g).sigmoid() * m.b(x)), {"2": 1, "1": 1}),
    "residual": (lambda m, x: x + m.c(m.act(m.a(x)) * m.b(x)), {"2": 1, "1": 1}),
    "scaled after": (lambda m, x: m.c(m.act(m.a(x)) * m.b(x)).mul_(2), {"2": 1, "1": 1}),
    "detached gate": (lambda m, x: m.c(m.act(m.a(x)).detach() * m.b(x)), None),
    "called twice": (lambda m, x: m.a(x) * m.b(x) + m.a(x), {"2": 1, "1": 1}),
    "written between": (scaled_in_place, None),
    "normed, then written": (normed_then_written, {"1": 2}),
    "one without grad": (one_without_grad, None),
    "hook on the norm's result": (hooked, {"1": 2}),
    "checkpoints": (lambda m, x: sum(checkpoint(f, m.norm(x), use_reentrant=False) for f in (m.a, m.b)), None),
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies(name):
    body, calls = BODIES[name]
    converted, fused = pair(Custom(body))
    with stages() as counts:
        outcome(fused)
    assert calls is None or counts == calls
    assert_alike(converted, fused)


@pytest.mark.parametrize("name", ["gated", "norm after", "called twice", "normed, then written"])
def test_bodies_compiled(name):
    converted, fused = pair(Custom(BODIES[name][0]))
    assert_alike(converted, fused, torch.compile(fused, fullgraph=True, backend="aot_eager"))


def test_a_write_before_a_graph_break_is_not_forgotten():
    def body(m, x):
        h = m.norm(x)
        h += 1
        torch._dynamo.graph_break()
        return m.a(h) + m.b(h)

    converted, fused = pair(Custom(body))
    assert_alike(converted, fused, torch.compile(fused, backend="aot_eager"))


class Norm(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.weight, self.eps, self.body = nn.Parameter(torch.randn(16)), 1e-3, body

    def forward(self, x):
        self.dtype = x.dtype
        return self.body(self, x.float()).to(x.dtype)


def unit(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


NORMS = {
    "plain": (lambda m, x: unit(x, m.eps) * m.weight, True),
    "one plus": (lambda m, x: unit(x, m.eps) * (1 + m.weight), True),
    "literal eps": (lambda m, x: unit(x, 1e-5) * m.weight, True),
    "eps by dtype": (lambda m, x: unit(x, torch.finfo(m.dtype).eps) * m.weight, False),
    "other eps": (lambda m, x: unit(x, 3e-7) * m.weight, False),
    "eps outside": (lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps) * m.weight, False),
    "centred": (lambda m, x: unit(x - x.mean(-1, keepdim=True), m.eps) * m.weight, False),
    "clamped": (lambda m, x: unit(x.clamp(-1e9, 1e9), m.eps) * m.weight, False),
    "grouped": (lambda m, x: unit(x.unflatten(-1, (2, 8)), m.eps).flatten(-2) * m.weight, False),
    "detached scale": (lambda m, x: x * (x.detach().square().mean(-1, keepdim=True) + m.eps).rsqrt() * m.weight, False),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    body, is_fused = NORMS[name]
    converted, fused = pair(nn.Sequential(Norm(body), nn.Linear(16, 16)))
    with stages() as counts:
        outcome(fused)
    assert counts == {"norm+1" if is_fused else "1": 1}
    assert_alike(converted, fused)


CHANGES = {
    "a setting": lambda m: setattr(m, "limit", 1.0),
    "the activation": lambda m: setattr(m, "act", nn.Tanh()),
    "dropout": lambda m: setattr(m.drop, "p", 0.5),
    "eps": lambda m: setattr(m.norm, "eps", 1e4),
    "a layer": lambda m: setattr(m, "b", nn.Tanh()),
    "a layer's forward": lambda m: setattr(m.b, "forward", torch.tanh),
    "a layer's hook": lambda m: m.b.register_forward_hook(lambda module, args, y: y * 2),
    "a layer's pre-hook": lambda m: m.a.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "a layer's backward hook": lambda m: m.a.register_full_backward_hook(lambda module, g, _: (g[0] * 2,)),
    "the activation's hook": lambda m: m.act.register_forward_hook(lambda module, args, y: y * 2),
    "the norm's hook": lambda m: m.norm.register_forward_hook(lambda module, args, y: y * 2),
    "the recipe": lambda m: fp8func.convert(m, "rowwise", filter_fn=lambda layer, name: name == "b"),
    "a frozen layer": lambda m: m.a.requires_grad_(False),
    "to_inference": fp8func.to_inference,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_takes_effect(name):
    def body(m, x):
        hidden = m.drop(m.act(m.a(h := m.norm(x))) * m.b(h))
        return m.c(hidden.clamp(max=m.limit) if m.limit else hidden)

    model = Custom(body)
    model.drop.p = 0.0
    converted, fused = pair(model)
    with stages() as counts:
        outcome(fused)
    assert counts == {"norm+silu": 1}
    CHANGES[name](converted), CHANGES[name](fused)
    assert_alike(converted, fused)


def test_a_global_hook_sees_every_module():
    fused, seen = pair(Block())[1], set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        fused(torch.randn(1, 4, 32))
    assert seen == set(fused.modules())


def test_a_class_that_is_patched_later_takes_effect(monkeypatch):
    converted, fused = pair(Custom(BODIES["gated"][0]))
    monkeypatch.setattr(Custom, "forward", lambda self, x: self.a(x) + 1)
    assert_alike(converted, fused)


def test_probing_leaves_no_trace():
    def body(m, x):
        m.log.append(x)
        m.limit += 1
        return m.c(m.drop(m.a(x))) + torch.rand(())

    model = fp8func.convert(Custom(body))
    model.log, before, generator = [], copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fp8func.fuse(model)
    assert (model.log, model.limit) == ([], 0.0)
    assert_identical((model.state_dict(), torch.get_rng_state()), (before, generator))


def channels_first(body):
    return lambda m, x: body(m, x.movedim(1, -1)).movedim(-1, 1) if x.ndim == 4 else body(m, x)


@pytest.mark.parametrize("kind", ["mlp", "norm"])
def test_a_module_that_treats_images_in_its_own_way(kind):
    norm = nn.Sequential(Norm(channels_first(NORMS["plain"][0])), nn.Linear(16, 16))
    converted, fused = pair(norm if kind == "norm" else Custom(channels_first(BODIES["gated"][0])))
    for shape, calls in (((2, 16, 16, 16), 0), ((2, 16, 16), 1)):
        with stages() as counts:
            y = fused(x := torch.randn(shape))
        assert error(y, converted(x)) < 1e-5 and counts["norm+1"] + counts["silu"] == calls


class Configured(Custom):
    def forward(self, x):
        hidden = self.act(self.a(x)) * self.b(x)
        return self.c(hidden * self.config.gain * self._gain)


@pytest.mark.parametrize("change", [lambda m: setattr(m.config, "gain", 2), lambda m: setattr(m, "_gain", 2)])
def test_a_later_change_of_a_nested_or_private_setting(change):
    model = Configured(None)
    model.config, model._gain = SimpleNamespace(gain=1), 1
    converted, fused = pair(model)
    with stages() as counts:
        outcome(fused)
    assert counts == {"silu": 1}
    change(converted), change(fused)
    assert_alike(converted, fused)


def test_a_residual_that_is_added_in_place():
    def body(m, x):
        x += m.a(m.norm(x))
        return x

    model = Custom(body)
    model.norm = Norm(NORMS["plain"][0])
    converted, fused = pair(model.bfloat16())
    assert_identical(*(outcome(each, lambda x, each=each: each(x.bfloat16())) for each in (converted, fused)))


def test_a_replica_for_data_parallel_runs_its_own_layers():
    converted, fused = pair(Custom(BODIES["gated"][0]))
    replica, x = fused._replicate_for_data_parallel(), torch.randn(2, 8, 16)
    replica.c = converted.c = nn.Tanh()
    assert_identical(replica(x), converted(x))
