"""A forward pass that is played from a tape, or compiled as one operator, must give the bits of its parts."""

import ctypes
import gc
import math
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Recipe, compat
from fp8func.functional import plan, whole
from fp8func.ops import Amaxes, Float8, Scales, Source, gemm, library, reference, tape
from fp8func.ops.producers import buffers_for
from fp8func.ops.spec import Buffer, Routine, allocate, dense
from tests.helpers import assert_identical, randn
from tests.ops.faked import forget


def at_address(address, buffer):
    memory = (ctypes.c_char * (math.prod(buffer.shape) * buffer.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=buffer.dtype).as_strided(buffer.shape, buffer.strides)


def by_address(like, buffers, compute):
    """Like a kernel, this knows only the layouts of the tensors that it was bound to, and is given only addresses."""
    layouts = [None if t is None else Buffer(t.shape, t.stride(), t.dtype) for t in like]

    def issue(at, stream):
        at = iter(at)
        results = compute(*[layout and at_address(next(at), layout) for layout in layouts])
        for name, buffer in buffers.items():
            at_address(next(at), buffer).copy_(results[name])

    def run(tensors):
        made = allocate(buffers, "cpu").values()
        issue([t.data_ptr() for t in (*tensors, *made) if t is not None], 0)
        return *made, None

    return run, list(buffers.values()), issue


def bind_cast(spec, source, scales, earlier):
    def compute(*tensors):
        return reference.cast(spec, Source(*tensors[:-5]), Scales(*tensors[-5:-2]), Amaxes(*tensors[-2:]))

    buffers = buffers_for(spec, source.shape, scales.length)
    return Routine(*by_address(source + scales + earlier, buffers, compute)), tuple(buffers)


def bind_matmul(spec, a, b, extent, bias):
    def compute(*tensors):
        return {"out": gemm.matmul(spec, Float8(*tensors[:2]), Float8(*tensors[2:4]), extent, tensors[4])}

    run, *rest = by_address((*a, *b, bias), {"out": dense(extent[:2], getattr(torch, spec.dtype))}, compute)
    return Routine(lambda a, b, bias: run((*a, *b, bias))[0], *rest)


@pytest.fixture
def plays(device, monkeypatch):
    """A list that grows whenever a tape is played. On the CPU, the reference stands for the kernels."""
    if device == "cpu":
        monkeypatch.setattr(tape, "library", mock.Mock(wraps=library, bind_cast=bind_cast))
        monkeypatch.setattr(tape, "gemm", mock.Mock(bind=bind_matmul))
        monkeypatch.setattr(compat, "empty_on_current_gpu", lambda *b: allocate({0: Buffer(*b)}, "cpu")[0])
        monkeypatch.setattr(compat, "current_device", lambda: -1)
        monkeypatch.setattr(compat, "raw_stream", lambda index: 0)
    played, make = [], tape._tape

    def counting(*args):
        replay = make(*args)
        return lambda given: played.append(1) or replay(given)

    monkeypatch.setattr(tape, "_tape", counting)
    forget()
    yield played
    forget()


def compare(run):
    """Against a run in which every cast and GEMM is called by itself."""
    with mock.patch.object(plan, "signature", lambda call: None), mock.patch.object(whole, "takes", lambda *_: False):
        torch.manual_seed(0)
        expected = run()
    torch.compiler.reset()
    torch.manual_seed(0)
    assert_identical(run(), expected)


def block(device, recipe=None, dtype=torch.bfloat16):
    mlp = fp8func.SwiGLUMLP(nn.Linear(64, 192, False), nn.Linear(96, 64), nn.RMSNorm(64))
    return fp8func.convert(nn.Sequential(mlp, nn.Linear(64, 48), nn.Linear(48, 64, False)).to(device, dtype), recipe)


def train(model, inputs, forward=None):
    results = []
    for x in inputs:
        y = (forward or model)(x.requires_grad_())
        results.append((y, torch.autograd.grad(y, (x, *model.parameters()), y)))
        fp8func.update_model(model)
    return results, fp8func.get_state(model)


@pytest.mark.parametrize("recipe", ["delayed", "dynamic"])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_modules(plays, device, recipe, backend):
    def run():
        model, inputs = block(device, recipe), [randn(3, 11, 64, device=device) * f for f in (1, 1, 1, 1000, 1e-3)]
        return train(model, inputs, backend and torch.compile(model, backend=backend, fullgraph=True))

    compare(run)
    assert len(plays) == (0 if backend and recipe == "dynamic" else 3 * 3)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_functions_renew_their_states(plays, device, backend):
    def forward(p, states):
        (q, k), first = fp8func.rms_norm_linear(p["x"], p["gain"], (p["q"], p["k"]), states[0])
        y, second = fp8func.linear(q * k, p["o"], states[1])
        return y.float().square().sum(), (first, second)

    def run():
        shapes = {"x": (32, 64), "gain": (64,), "q": (48, 64), "k": (48, 64), "o": (16, 48)}
        q, k, o = (fp8func.init_state(device=device) for _ in range(3))
        states, results = ((q, k), o), []
        step = fp8func.value_and_grad(torch.compile(forward, backend=backend, fullgraph=True) if backend else forward)
        for factor in (1, 1, 1, 1000):
            results.append(step({name: randn(*s, device=device) * factor for name, s in shapes.items()}, states))
            states = fp8func.update_state(results[-1][0][1])
        return results

    compare(run)
    assert plays


def test_inputs_that_a_tape_was_not_made_for(plays, device):
    def run():
        usual = [randn(32, 64, device=device) for _ in range(3)]
        unaligned, strided = randn(32 * 64 + 1, device=device)[1:].view(32, 64), randn(64, 32, device=device).T
        odd = [unaligned, strided, randn(31, 64, device=device)]
        return train(block(device), usual + [x.detach() for x in odd for _ in range(5)] + usual)

    compare(run)
    assert plays


def test_a_tensor_that_comes_twice_is_not_taken_for_one(plays, device):
    def run():
        x, a, b = (randn(32, 32, device=device) for _ in range(3))
        states = tuple(fp8func.init_state(device=device) for _ in range(2))
        return [fp8func.linear(x, weights, states) for weights in [(a, a)] * 5 + [(a, b)] * 5 + [(b, b), (x, a)]]

    compare(run)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_tape_is_not_kept_from_an_input_that_is_its_own_weight(plays, device):
    def run():
        x, w, state = randn(32, 32, device=device), randn(32, 32, device=device), fp8func.init_state(device=device)
        return [fp8func.linear(x, weight, state) for weight in [x] * 2 + [w] * 4]

    compare(run)
    assert len(plays) == 2


@pytest.mark.parametrize("recipe, dtype", [(Recipe(high_precision=("output",)), torch.bfloat16), (None, torch.float32)])
def test_what_torch_computes_is_never_left_out(plays, device, recipe, dtype):
    """Here a GEMM in high precision, or a bias that autocast rounds."""

    def run():
        layer = fp8func.Linear(64, 48, True, device, dtype, recipe=recipe)
        return train(
            layer, [randn(32, 64, device=device) for _ in range(5)], torch.autocast(device, torch.bfloat16)(layer)
        )

    compare(run)
    assert not plays


def test_a_tape_holds_no_tensor_and_little_memory(plays, device, monkeypatch):
    def run(tokens):
        layer, x = fp8func.Linear(64, 48, False, device, torch.bfloat16), randn(tokens, 64, device=device)
        return [weakref.ref(t.untyped_storage()) for t in (x, layer.weight, *[layer(x) for _ in range(3)])]

    gc.disable()
    try:
        held = [each() is not None for each in run(32)]
    finally:
        gc.enable()
    assert len(plays) == 1 and not any(held)
    monkeypatch.setattr(tape, "_MOST_BYTES", 64 * 64)
    run(64)
    assert len(plays) == 1


def forward_operators(function, *args):
    found = []

    def note(graph, inputs):
        found.extend(node.target.__name__ for node in graph.graph.nodes if str(node.target).startswith("fp8func"))
        return graph

    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    torch.compile(function, backend=backend, fullgraph=True)(*args)
    return [name.partition(".")[0] for name in found]


@pytest.mark.parametrize("grad", [True, False])
def test_the_compiler_keeps_one_operator_for_each_stage(grad):
    with torch.set_grad_enabled(grad):
        assert forward_operators(block("cpu").eval(), randn(32, 64, device="cpu")) == ["forward"] * 3


def test_a_checkpoint_s_policy_still_sees_each_gemm():
    model = block("cpu")
    found = forward_operators(lambda x: checkpoint(model, x, use_reentrant=False), randn(32, 64, device="cpu"))
    assert found.count("matmul") == 4 and "forward" not in found


def test_the_compiler_merges_the_casts_of_a_weight_that_comes_again():
    layer = fp8func.Linear(64, 64, False, dtype=torch.bfloat16)
    found = forward_operators(nn.Sequential(*[layer] * 5), randn(32, 64, device="cpu"))
    assert [found.count(name) for name in ("forward", "matmul", "cast")] == [1, 4, 4 + 1]


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs torch 2.14")
def test_a_region_s_memory_budget_sees_each_gemm():
    model = block("cpu")

    def forward(x):
        with torch.autograd.graph.region_activation_memory_budget(0.5):
            return model(x)

    assert forward_operators(forward, randn(32, 64, device="cpu")).count("matmul") == 4


def test_a_spec_s_text_can_stand_in_a_c_string():
    text = library.as_text(((Recipe().key, torch.bfloat16), 1e-6, None))
    assert not {'"', "\\"} & set(text)
    assert library.from_text(text) == ((Recipe().key, "bfloat16"), 1e-6, None)
