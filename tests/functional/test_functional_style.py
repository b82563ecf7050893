"""What a JAX user expects: scan and cond, any pytree, other tensors in the state, and remat when compiled."""

import dataclasses

import optree
import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan

import fp8func
from fp8func import tree
from tests.functional.layer import assert_within, clone, stack
from tests.helpers import assert_identical


def compiled(fn, backend="aot_eager"):
    return torch.compile(fn, fullgraph=True, backend=backend)


def layer(h, stacked):
    y, state = fp8func.linear(h, *stacked)
    return y.tanh(), tree.map(torch.clone, state)  # torch's scan and cond return no input as it is


def floats(state):
    """What a body returns if it is differentiated, since torch then takes no bool."""
    return tree.map(lambda leaf: leaf.to(torch.float32, copy=True), state)


def like(state, given):
    return tree.map(lambda leaf, old: leaf.to(old.dtype), state, given)


def scanned_loss(weights, states, x):
    y, states = scan(layer, x, (weights, states))
    return y.square().sum(), states


def differentiable_scan(weights, states, x):
    def body(h, stacked):
        y, state = layer(h, stacked)
        return y, floats(state)

    y, renewed = scan(body, x, (weights, states))
    return y.square().sum(), like(renewed, states)


def looped_loss(weights, states, x):
    renewed = []
    for i, w in enumerate(weights):
        x, state = layer(x, (w, tree.map(lambda leaf, i=i: leaf[i], states)))
        renewed.append(state)
    return x.square().sum(), stack(renewed)


def stacked_problem(device="cpu"):
    weights, x = torch.randn(4, 32, 32, device=device) / 6, torch.randn(32, 32, device=device)
    return weights, stack([fp8func.init_state(device=device)] * 4), x


@pytest.mark.parametrize("wrap", [lambda fn: fn, compiled], ids=["eager", "compiled"])
def test_scan_over_stacked_layers(device, wrap):
    args = stacked_problem(device)
    assert_identical(wrap(scanned_loss)(*args), looped_loss(*args))


OLD_SCAN = torch.__version__ < "2.14"


@pytest.mark.skipif(not OLD_SCAN, reason="this torch differentiates scan")
def test_an_old_scan_refuses_gradients():
    with pytest.raises(Exception, match=r"before torch 2\.14"):
        fp8func.value_and_grad(differentiable_scan)(*stacked_problem())


@pytest.mark.skipif(OLD_SCAN, reason="needs torch 2.14")
@pytest.mark.parametrize("wrap", [lambda fn: fn, compiled], ids=["eager", "compiled"])
def test_gradients_and_amaxes_through_scan(device, wrap):
    args = stacked_problem(device)
    with pytest.raises(RuntimeError, match="cannot differentiate a body that returns a bool"):
        fp8func.value_and_grad(wrap(scanned_loss))(*args)
    result = fp8func.value_and_grad(wrap(differentiable_scan))(*args)
    assert_identical(result, fp8func.value_and_grad(looped_loss)(*args))
    assert result[0][1].grad_output.amax_history[:, 0].all()


@pytest.mark.skipif(OLD_SCAN, reason="needs torch 2.14")
def test_a_state_as_the_carry_of_scan():
    def cell(carry, x, w):
        y, state = fp8func.linear(carry[0] + x, w, carry[1])
        return (y.tanh(), tree.map(torch.clone, state)), y.sum()

    def scanned(w, state, xs):
        def body(carry, x):
            (h, renewed), y = cell((carry[0], like(carry[1], state)), x, w)
            return (h, floats(renewed)), y

        (_, renewed), ys = scan(body, (xs[0] * 0, floats(state)), xs)
        return ys.sum(), like(renewed, state)

    def looped(w, state, xs):
        carry, total = (xs[0] * 0, state), 0
        for x in xs:
            carry, y = cell(carry, x, w)
            total += y
        return total, carry[1]

    args = torch.randn(16, 16) / 4, fp8func.init_state(), torch.randn(3, 8, 16)
    assert_within(*(fp8func.value_and_grad(fn)(*args) for fn in (scanned, looped)), 1e-6)


@pytest.mark.skipif(OLD_SCAN, reason="needs torch 2.14")
@pytest.mark.parametrize("wrap", [lambda fn: fn, compiled], ids=["eager", "compiled"])
def test_scan_differentiates_layers_that_share_an_input(wrap):
    ws, states = tuple(torch.randn(16, 16) / 4 for _ in range(2)), (fp8func.init_state("dynamic"),) * 2
    x = torch.randn(8, 16, requires_grad=True)

    def step(h):
        first, second = fp8func.linear(h, ws, states)[0]
        return first + second.tanh()

    y = wrap(lambda x: scan(lambda h, _: (step(h), h.sum()), x, torch.zeros(2, 1))[0])(x)
    assert_within(torch.autograd.grad(y.sum(), x), torch.autograd.grad(step(step(x)).sum(), x), 1e-6)


@pytest.mark.parametrize("flag", [False, True])
def test_cond(flag):
    def branch(factor, finish):
        def run(x, w, state):
            y, state = layer(x * factor, (w, state))
            return y, finish(state)

        return run

    def loss_fn(w, state, x, choose, finish=floats):
        y, renewed = choose(branch(1, finish), branch(3, finish), (x, w, state))
        return y.sum(), like(renewed, state)

    args = torch.randn(16, 16) / 4, fp8func.init_state(), torch.randn(8, 16)
    ways = (lambda *rest: torch.cond(torch.tensor(flag), *rest), lambda a, b, own: (a if flag else b)(*own))
    assert_identical(*(loss_fn(*args, choose, lambda state: state) for choose in ways))
    assert_identical(*(fp8func.value_and_grad(loss_fn)(*args, choose) for choose in ways))


def test_scan_inside_a_compiled_value_and_grad_names_torchs_limit():
    with pytest.raises(Exception, match=r"torch\.func\.grad.*compile the loss function"):
        compiled(fp8func.value_and_grad(differentiable_scan))(*stacked_problem())


@dataclasses.dataclass
class KnownToTorch:
    w: object


@optree.dataclasses.dataclass(namespace="elsewhere")
class KnownToOptree:
    inner: object


torch.export.register_dataclass(KnownToTorch, serialized_type_name="tests.KnownToTorch")


@pytest.mark.parametrize("wrap", [lambda fn: fn, compiled], ids=["eager", "compiled"])
def test_params_in_classes_that_others_registered(wrap):
    def loss_fn(params, state):
        y, state = fp8func.linear(params["x"], params["deep"].w[0].inner.w, state)
        return y.sum(), state

    params = {"deep": KnownToTorch([KnownToOptree(KnownToTorch(torch.ones(2, 8)))]), "x": torch.ones(4, 8)}
    _, grads = wrap(fp8func.value_and_grad(loss_fn))(params, fp8func.init_state())
    assert_identical((grads["deep"].w[0].inner.w, grads["x"]), (torch.full((2, 8), 4.0), torch.full((4, 8), 2.0)))


def normalized_loss(w, state, x):
    y, own = fp8func.linear(x, w, state["layer"])
    return y.square().sum(), {"layer": own, "mean": state["mean"].lerp(y.mean(0), 0.1), "steps": state["steps"] + 1}


@pytest.mark.parametrize("wrap", [lambda fn: fn, compiled], ids=["eager", "compiled"])
def test_other_tensors_ride_in_the_state(wrap):
    def step(w, state, x):
        (_, state), _ = fp8func.value_and_grad(normalized_loss)(w, state, x)
        return fp8func.update_state(state)

    w, x = torch.randn(2, 8), torch.randn(4, 8)
    fresh = {"layer": fp8func.init_state(), "mean": torch.zeros(2), "steps": torch.tensor(0)}
    state = wrap(step)(w, fresh, x)
    assert state["steps"] == 1 and state["layer"].grad_output.amax_history[1] > 0 and not state["mean"].requires_grad
    torch.testing.assert_close(state["mean"], 0.1 * fp8func.linear(x, w, fresh["layer"])[0].mean(0))
    saved = fp8func.state_dict(state)
    assert saved["steps"] == 1
    assert_identical(fp8func.load_state_dict(fresh, saved), state)
    assert [row["layer"] for row in fp8func.diagnostics.diagnose_fn(normalized_loss, w, state, x).rows] == ["layer"] * 4
    with pytest.raises(TypeError, match="merge_state"):
        fp8func.merge_state(state, state)


def deep_loss(weights, states, x, wrap, dropout=0.0):
    def block(x, up, down, pair):
        h, first = fp8func.linear(x, up, pair[0])
        y, second = fp8func.linear(F.dropout(F.gelu(h), dropout), down, pair[1])
        return x + y, (first, second)

    renewed = []
    for (up, down), pair in zip(weights, states, strict=True):
        x, pair = wrap(block)(x, up, down, pair)
        renewed.append(pair)
    return x.square().mean(), renewed


def deep_problem(depth, tokens=16):
    weights = [(torch.randn(256, 16) / 4, torch.randn(16, 256) / 16) for _ in range(depth)]
    return weights, [(fp8func.init_state("delayed"), fp8func.init_state("dynamic"))] * depth, torch.randn(tokens, 16)


def peak_bytes(fn):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        fn()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_remat_saves_memory_inside_a_compiled_value_and_grad(backend):
    args, peaks, results = clone(deep_problem(8, 1024)), [], []
    for wrap in (lambda fn: fn, fp8func.remat):
        step = compiled(lambda *args, wrap=wrap: fp8func.value_and_grad(deep_loss)(*args, wrap), backend)
        results.append(step(*args))
        peaks.append(peak_bytes(lambda step=step: step(*args)))
    assert_identical(*results)
    assert peaks[1] < 0.6 * peaks[0]


@pytest.mark.parametrize("tracked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_remat_replays_dropout(tracked):
    args, results = clone(deep_problem(2)), []
    tree.map(lambda w: w.requires_grad_(tracked), args[0])
    for wrap in (lambda fn: fn, fp8func.remat):
        torch.manual_seed(0)
        results.append(compiled(lambda *args, wrap=wrap: fp8func.value_and_grad(deep_loss)(*args, wrap, 0.5))(*args))
    assert_identical(*results)


def test_compiled_remat_replays_an_operator_that_writes_its_noise():
    def loss_fn(w, state):
        y = fp8func.remat(lambda w: F.rrelu(w * 1, training=True))(w)
        return y.sum(), (state, y)

    w = torch.randn(8, 8)
    (_, (_, y)), grad = compiled(fp8func.value_and_grad(loss_fn, has_aux=True))(w, fp8func.init_state())
    assert_within([grad], [y / w], 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_compiled_remat_of_attention(backend, dropout):
    """Attention is linear in its values, so whatever was dropped, `sum(v * grad)` is the sum of the outputs."""

    def loss_fn(v, state):
        return fp8func.remat(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=dropout))(
            q, v
        ).float().sum(), state

    q, v = torch.rand(2, 2, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        (loss, _), grad = compiled(fp8func.value_and_grad(loss_fn))(v, fp8func.init_state(device="cuda"))
    assert_within([(v.float() * grad).sum()], [loss], 2e-3)


def test_remat_takes_any_pytree():
    def loss_fn(params, state):
        y, state = fp8func.linear(torch.ones(2, 4), params.inner, state)
        return y.sum(), state

    args = KnownToOptree(torch.randn(4, 4)), fp8func.init_state()
    assert_identical(*(fp8func.value_and_grad(fn)(*args)[1].inner for fn in (loss_fn, fp8func.remat(loss_fn))))
