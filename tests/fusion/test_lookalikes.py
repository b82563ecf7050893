"""A user's own modules: those that have a known shape are fused, and those that only seem to keep their results."""

import copy
import os
import pickle
import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func.fusion import probe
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
    "norm between": (lambda m, x: m.c(m.norm(m.act(m.a(x)) * m.b(x))), {"2": 1, "1": 1}),
    "dropout between": (lambda m, x: m.c(m.drop(m.act(m.a(x)) * m.b(x))), {"2": 1, "1": 1}),
    "clamp": (lambda m, x: m.c(m.act(m.a(x).clamp(max=1e9)) * m.b(x)), {"2": 1, "1": 1}),
    "soft clamp": (lambda m, x: m.c(m.act(m.a(x)) * (m.b(x) / 3e3).tanh() * 3e3), {"2": 1, "1": 1}),
    "branch": (lambda m, x: m.c(m.act(m.a(x)) * m.b(x)) * (2 if x.max() > 1e9 else 1), {"2": 1, "1": 1}),
    "quick gelu": (lambda m, x: m.c((g := m.a(x)) * (1.702 * g).sigmoid() * m.b(x)), {"quick_gelu": 1}),
    "relu": (lambda m, x: m.c(m.a(x).relu() * m.b(x)), {"relu": 1}),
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
        return self.body(self, x.float()).to(x.dtype)


class NormWithEpsByDtype(Norm):
    def forward(self, x):
        return (unit(x.float(), 1e-2 if x.dtype == torch.bfloat16 else self.eps) * self.weight).to(x.dtype)


def unit(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


NORMS = {
    "plain": (lambda m, x: unit(x, m.eps) * m.weight, True),
    "one plus": (lambda m, x: unit(x, m.eps) * (1 + m.weight), True),
    "literal eps": (lambda m, x: unit(x, 1e-5) * m.weight, True),
    "eps by dtype": (None, False),
    "the first 512 tokens": (lambda m, x: unit(x[:, :512], m.eps) * m.weight, False),
    "eps by length": (lambda m, x: unit(x, m.eps if x.shape[-2] < 512 else 1) * m.weight, False),
    "other eps": (lambda m, x: unit(x, 3e-7) * m.weight, False),
    "eps outside": (lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps) * m.weight, False),
    "centred": (lambda m, x: unit(x - x.mean(-1, keepdim=True), m.eps) * m.weight, True),
    "clamped": (lambda m, x: unit(x.clamp(-1e9, 1e9), m.eps) * m.weight, False),
    "grouped": (lambda m, x: unit(x.unflatten(-1, (2, 8)), m.eps).flatten(-2) * m.weight, False),
    "detached scale": (lambda m, x: x * (x.detach().square().mean(-1, keepdim=True) + m.eps).rsqrt() * m.weight, False),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    body, is_fused = NORMS[name]
    converted, fused = pair(nn.Sequential((Norm if body else NormWithEpsByDtype)(body), nn.Linear(16, 16)))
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


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_probing_takes_one_thread_and_gives_the_others_back(three_threads, monkeypatch):
    """With several threads each, processes that share their cores would spend minutes in `prepare`."""
    threads, sample = set(), probe.sample

    def watched(*shape, **options):
        threads.add(torch.get_num_threads())
        return sample(*shape, **options)

    monkeypatch.setattr(probe, "sample", watched)
    fp8func.prepare(Custom(BODIES["gated"][0]), min_width=0)
    assert (threads, torch.get_num_threads()) == ({1}, 3)


def test_interrupted_probing_gives_the_threads_back(three_threads, monkeypatch):
    monkeypatch.setattr(probe, "sample", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        fp8func.fuse(fp8func.convert(Custom(BODIES["gated"][0])))
    assert torch.get_num_threads() == 3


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


GAIN = 1.0


def gated(m, x, gain=1.0):
    return m.c(m.act(m.a(x)) * m.b(x) * gain)


class WithClassAttribute(Custom):
    gain = 1.0

    def get_gain(self):
        return 1.0


class Config:
    gain = 1.0


def with_a_closure():
    gain = 1.0

    def change(model, monkeypatch):
        nonlocal gain
        gain = 0.5

    return lambda m, x: gated(m, x, gain), change, False


def set_on(find, name):
    return lambda model, monkeypatch: monkeypatch.setattr(find(model), name, 0.5, raising=False)


# Each reads a value that is 1 until it is changed. The last item says whether the module is fused before that.
READS = {
    "a global": (lambda m, x: gated(m, x, GAIN), set_on(lambda _: sys.modules[__name__], "GAIN"), True),
    "a class attribute": (lambda m, x: gated(m, x, m.gain), set_on(type, "gain"), True),
    "a missing attribute": (lambda m, x: gated(m, x, getattr(m, "new", 1.0)), set_on(lambda m: m, "new"), True),
    "a child's attribute": (lambda m, x: gated(m, x, m.act.gain), set_on(lambda m: m.act, "gain"), True),
    "a configuration": (lambda m, x: gated(m, x, m.config.gain), set_on(lambda m: m.config, "gain"), True),
    "a method": (lambda m, x: gated(m, x, m.get_gain()), lambda m, _: setattr(m, "get_gain", lambda: 0.5), True),
    "a closure": None,
    "a dict": (lambda m, x: gated(m, x, m.options["gain"]), lambda m, _: m.options.update(gain=0.5), False),
    "its own dict": (lambda m, x: gated(m, x, m.__dict__.get("new", 1.0)), set_on(lambda m: m, "new"), False),
    "a buffer": (lambda m, x: gated(m, x, m.factor), lambda m, _: m.factor.fill_(0.5), False),
    "the environment": (
        lambda m, x: gated(m, x, float(os.environ.get("FP8FUNC_TEST_GAIN", 1))),
        lambda _, monkeypatch: monkeypatch.setenv("FP8FUNC_TEST_GAIN", "0.5"),
        False,
    ),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_value_from_anywhere_may_change(name, compiled, monkeypatch):
    body, change, is_fused = with_a_closure() if name == "a closure" else READS[name]
    model = WithClassAttribute(body)
    model.options, model.act.gain, model.config = {"gain": 1.0}, 1.0, Config()
    model.register_buffer("factor", torch.ones(()))
    converted, fused = pair(model)
    call = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled and is_fused else fused
    with stages() as counts:
        before = outcome(fused, call)[0]
    assert bool(counts["silu"]) == is_fused
    change(converted, monkeypatch), change(fused, monkeypatch)
    assert error(outcome(fused, call)[0], before) > 0.1
    assert_alike(converted, fused, call)


def recording(m, x):
    m.hidden = m.act(m.a(x)) * m.b(x)
    return m.c(m.hidden)


def forgiving(m, x):
    try:
        gain = m.options["gain"]
    except Exception:
        gain = 1.0
    return gated(m, x, gain)


NEVER_FUSED = {
    "a branch on the length": lambda m, x: gated(m, x, 0.5 if x.shape[-2] > 512 else 1),
    "a branch on the size": lambda m, x: gated(m, x, 0.5 if x.numel() > 1e6 else 1),
    "a branch on len": lambda m, x: gated(m, x, 0.5 if len(x) > 64 else 1),
    "a branch on the device": lambda m, x: gated(m, x, 0.5 if x.device.type == "cuda" else 1),
    "a branch on is_cuda": lambda m, x: gated(m, x, 0.5 if x.is_cuda else 1),
    "a branch on the dtype": lambda m, x: gated(m, x, 0.5 if x.dtype == torch.float16 else 1),
    "a branch on the grad mode": lambda m, x: gated(m, x, 1 if torch.is_grad_enabled() else 0.5),
    "a branch on the mode": lambda m, x: gated(m, x, 1 if m.training else 0.5),
    "a branch on chance": lambda m, x: gated(m, x, 0.5 if random.random() < 1e-9 else 1),
    "a branch on the type": lambda m, x: gated(m, x, 0.5 if isinstance(x, nn.Parameter) else 1),
    "a slice of the tokens": lambda m, x: m.c((m.act(m.a(x)) * m.b(x))[..., :512, :]),
    "a split of the tokens": lambda m, x: m.c((m.act(m.a(x)) * m.b(x)).split(512, -2)[0]),
    "an attribute that is written": recording,
    "a list that grows": lambda m, x: (m.log.append(1), gated(m, x))[1],
    "an error that is caught": forgiving,
}


@pytest.mark.parametrize("name", NEVER_FUSED)
def test_code_that_a_probe_could_not_tell_from_an_mlp(name):
    model = Custom(NEVER_FUSED[name])
    model.log, model.options = [], {"gain": 1.0}
    with stages() as counts:
        outcome(pair(model)[1])
    assert not counts["silu"] and counts["1"]


def edits_data(m, x):
    first = m.a(x)
    x.data.mul_(2)
    return first + m.b(x)


def edits_through_numpy(m, x):
    first = m.a(x)
    x.detach().numpy()[:] *= 2
    return first + m.b(x)


def edits_long_inputs(m, x):
    first = m.a(x)
    if x.shape[-2] > 5:
        x.data.mul_(2)
    return first + m.b(x)


def edits_a_weight(m, x):
    first = m.a(x)
    with torch.no_grad():
        m.b.weight.mul_(2)
    return first + m.b(x)


@pytest.mark.parametrize("body", [edits_data, edits_through_numpy, edits_long_inputs, edits_a_weight])
def test_an_edit_between_readers_that_moves_no_version(body):
    converted, fused = pair(Custom(body))
    assert_identical(fused.b.weight, converted.b.weight)
    assert_alike(converted, fused)


def test_a_hook_that_edits_the_input_between_readers():
    def edit(module, args):
        args[0].data.mul_(2)

    converted, fused = pair(Custom(lambda m, x: m.a(x) + m.b(x) + m.c(x)))
    for model in (converted, fused):
        model.b.register_forward_pre_hook(edit)
    assert_alike(converted, fused)


def test_an_input_that_the_module_keeps_gets_its_whole_gradient():
    def body(m, x):
        m.kept = x
        return m.a(x) * m.b(x) + m.c(x)

    x, models = torch.randn(2, 8, 16, requires_grad=True), pair(Custom(body))
    with stages() as counts:
        gradients = [torch.autograd.grad(model(x * 1).sum(), model.kept)[0] for model in models]
    assert counts["3"] == 1 and error(*gradients) < 1e-5


@pytest.mark.parametrize("kind", ["gelu", "gelu-approximate", "geglu", "swiglu", "approximate-geglu"])
@pytest.mark.parametrize("compiled", [False, True])
def test_an_mlp_whose_layers_are_nested(kind, compiled):
    attention = pytest.importorskip("diffusers.models.attention")
    options = {"activation_fn": {"approximate-geglu": "geglu-approximate"}.get(kind, kind), "final_dropout": True}
    converted, fused = pair(nn.Sequential(nn.LayerNorm(16), attention.FeedForward(16, **options)))
    call = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused
    with stages() as counts:
        outcome(fused, call)
    fused_as = {"gelu": "norm+gelu", "gelu-approximate": "norm+gelu_tanh", "approximate-geglu": "norm+quick_gelu"}
    fused_as |= {"geglu": "norm+gelu", "swiglu": "norm+silu"}  # their gate is the second half
    assert set(counts) == {fused_as[kind]}
    assert_alike(converted, fused, call)
    for model in (converted, fused):
        model[1].net[1].p = 0.5
    assert_alike(converted, fused, call)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}, {"eps": 100.0}])
def test_layer_norms(options):
    model = nn.Sequential(nn.LayerNorm(16, **options), nn.Linear(16, 16))
    for parameter in model[0].parameters():
        nn.init.normal_(parameter)
    converted, fused = pair(model)
    with stages() as counts:
        outcome(fused)
    assert counts == {"norm+1": 1}
    assert_alike(converted, fused)


def test_a_layer_norm_over_two_axes_is_left_alone():
    with stages() as counts:
        outcome(pair(nn.Sequential(nn.LayerNorm((8, 16), elementwise_affine=False), nn.Linear(16, 16)))[1])
    assert counts == {"1": 1}


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def update(self, x):
        self.seen.append(x)


def test_probing_changes_no_buffer_no_child_and_no_helper():
    def bodies(m, x):
        yield lambda: m.steps.add_(1)
        yield lambda: m.steps[None].mul_(2)
        yield lambda: torch.add(m.steps, 1, out=m.steps)
        yield lambda: m.cache.update(x)
        yield lambda: m.cache.seen.append(x)
        yield lambda: m.helper.seen.append(x)
        yield lambda: setattr(m.helper, "length", 4)

    for i in range(7):
        model = fp8func.convert(Custom(lambda m, x, i=i: (m.a(x), list(bodies(m, x))[i](), m.b(x))[0]))
        model.register_buffer("steps", torch.ones(()))
        model.cache, model.helper = Cache(), Config()
        model.helper.seen = []
        fp8func.fuse(model)
        assert (model.steps, model.cache.seen, vars(model.helper)) == (1, [], {"seen": []})


def test_a_cast_back_to_the_input_s_dtype_is_kept_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert pair(Custom(lambda m, x: gated(m, x).to(x.dtype)))[1](torch.randn(2, 8, 16)).dtype == torch.float32


def test_a_shared_input_is_the_caller_s_own_tensor_and_keeps_no_note():
    fused, x = pair(Custom(lambda m, x: (x.requires_grad_(), m.a(x) * m.b(x))))[1], torch.randn(2, 8, 16)
    returned, y = fused(x)
    y.sum().backward()
    assert returned is x and x.grad is not None and not vars(x)


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(Norm(NORMS["plain"][0]), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))

    def forward(self, x, mask=None):
        x += self.mlp(x) * mask[0]
        return x


def test_a_residual_that_is_added_in_place_around_a_nested_norm():
    models = pair(AddsInPlace().bfloat16())
    ours, theirs = (outcome(each, lambda x, each=each: each(x.bfloat16(), [1.0])) for each in models)
    assert max(map(error, ours, theirs)) < 0.03


squash = lambda x: F.silu(x)  # noqa: E731 - it cannot be pickled


def with_numpy(m, x):
    return gated(m, x, np.pi / np.pi)


def with_a_lambda(m, x):
    return m.c(squash(m.a(x)) * m.b(x))


@pytest.mark.parametrize("body, stays_fused", [(with_numpy, True), (with_a_lambda, False)])
def test_a_fused_model_can_be_pickled_whatever_its_code_has_read(body, stays_fused):
    converted, fused = pair(Custom(body))
    for twin, is_fused in [(copy.deepcopy(fused), True), (pickle.loads(pickle.dumps(fused)), stays_fused)]:
        with stages() as counts:
            outcome(twin)
        assert counts["silu"] == is_fused
        assert_alike(converted, twin)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script a module")
def test_a_scripted_child():
    model = nn.Sequential(nn.RMSNorm(16), torch.jit.script(nn.Tanh()), nn.Linear(16, 16), torch.jit.script(nn.SiLU()))
    converted, fused = pair(model.append(nn.Linear(16, 16)))
    assert_alike(converted, fused)
    assert fp8func.diagnostics.describe(fused).totals["float8"] == 1


def test_a_layer_norm_that_reads_its_weight_s_shape():
    norm = Norm(lambda m, x: F.layer_norm(x, m.weight.shape, m.weight.float(), None, 1e-5))
    converted, fused = pair(nn.Sequential(norm, nn.Linear(16, 16)))
    with stages() as counts:
        outcome(fused)
    assert counts == {"norm+1": 1}
    assert_alike(converted, fused)
